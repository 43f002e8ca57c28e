"""The kinds of source that convert. Adding one takes a file here and its name in `FAMILIES`.

A family is a module with two functions:

    def recognises(source: Source) -> bool
    def load(source: Source) -> Network
"""

from importlib import import_module

from jaxseg.converters.messages import few
from jaxseg.converters.source import Network, Source
from jaxseg.errors import JaxsegError

# The first to recognise a source takes it.
FAMILIES = (
    "bundle",
    "nnunet",
    "torchscript",
    "pt2",
    "pickled",
    "custom",
    "milesial",
    "smp",
    "fastai",
)


def load(source: Source) -> tuple[str, Network]:
    """Rebuild a source in PyTorch, and name its family."""
    for name in FAMILIES:
        family = import_module(f"{__name__}.{name}")
        if family.recognises(source):
            return name, family.load(source)
    if source.checkpoint is None:
        raise JaxsegError(
            f"The folder {source.path} is not an smp model, an nnU-Net result or a MONAI bundle. "
            "Give the checkpoint file inside it."
        )
    raise JaxsegError(
        f"{source.path} holds weights ({few(source.checkpoint.weights(), 3)}) but does not say "
        "which network they belong to. Name its class and the arguments it was built with:\n"
        f"  jaxseg convert {source.path} --model FILE.py:CLASS --model-args '{{\"classes\": 2}}'"
    )
