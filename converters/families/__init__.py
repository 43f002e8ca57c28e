"""The kinds of source that convert. Adding one takes a file here and its name in `FAMILIES`.

A family is a module with two functions:

    def recognises(source: Source) -> bool
    def load(source: Source) -> Rebuilt
"""

from importlib import import_module

from jaxseg.converters.source import Rebuilt, Source
from jaxseg.display import few
from jaxseg.errors import JaxsegError

# The first to recognise a source takes it.
FAMILIES = (
    "bundle",
    "nnunet",
    "transformers",
    "torchscript",
    "pt2",
    "pickled",
    "custom",
    "milesial",
    "smp",
    "fastai",
)


def load(source: Source) -> tuple[str, Rebuilt]:
    """Rebuild a source in PyTorch, and name its family."""
    for name in FAMILIES:
        family = import_module(f"{__name__}.{name}")
        if family.recognises(source):
            if source.options.postprocessing and name != "nnunet":
                raise JaxsegError("--postprocessing is only for nnU-Net's results. Leave it out.")
            return name, family.load(source)
    if source.checkpoint is None:
        raise JaxsegError(
            f"The folder {source.path} is not an smp or Hugging Face model, an nnU-Net result or a "
            "MONAI bundle. Give the checkpoint file inside it."
        )
    raise JaxsegError(
        f"{source.path} holds weights ({few(source.checkpoint.weights(), 3)}) but does not say "
        "which network they belong to. Name its class and the arguments it was built with:\n"
        f"  jaxseg convert {source.path} --model FILE.py:CLASS --model-args '{{\"classes\": 2}}'"
    )
