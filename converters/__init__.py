"""Everything that imports torch. This file does not, so that jaxseg's names work without it.

A conversion (`convert.py`) goes through these packages:

- `loading` reads checkpoints, and `families` rebuilds the PyTorch module that they belong to.
- `capture` turns that module into a stored graph, with the help of `compat`.
- `checks` compares the result with the module.
- `isolation` keeps all of this from changing the caller's module or disturbing its threads.

`weights_export` gives the weights back to PyTorch. `parallel` is `SpatialParallel`, which runs a
live module on the mesh and converts nothing.
"""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from jaxseg.errors import JaxsegError

if TYPE_CHECKING:
    import torch


def require(package: str, purpose: str, install: str) -> None:
    """Raise a JaxsegError unless an optional package is installed.

    Args:
        package: Its name, as it is imported.
        purpose: What needs it. This begins the message.
        install: What to give to `pip install`.
    """
    if find_spec(package) is None:
        raise JaxsegError(
            f"{purpose} needs {package}, which is not installed. Run: pip install {install}"
        )


def require_torch() -> None:
    """Refuse to go on without the `convert` extra."""
    for package in ("torch", "safetensors"):
        require(package, "Converting to or from PyTorch", "'jaxseg[convert]'")


def from_torch(
    module: "torch.nn.Module",
    input_shape: Sequence[Any],
    *,
    output: str | int | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Convert a PyTorch module to a Flax NNX model, in eval mode. The module is left as it was.

    The result is checked against the module on the devices present, at another size than
    `input_shape` where the model allows one.

    >>> import numpy as np, torch, jaxseg
    >>> model = jaxseg.from_torch(torch.nn.Conv2d(3, 2, 3, padding=1), input_shape=(3, 96, 160))
    >>> model(np.ones((1, 9, 13, 3), np.float32)).shape
    (1, 9, 13, 2)

    Args:
        module: Takes `(batch, channels, *spatial)`, in 2-D or 3-D.
        input_shape: `(channels, *spatial)` of one input that the module accepts. For several
            inputs, a list of their shapes with the image's first, such as `[(3, 96, 160), (8,)]`.
            An input of integers is given as a tensor, without a batch axis.
        output: The index or key of the output to keep, or "all". Default: the main one.
        kwargs: Keyword arguments of `forward` that are no tensors. They stay fixed.

    Raises:
        JaxsegError: The module cannot be converted, or the result differs from it.
    """
    require_torch()
    from jaxseg.converters.convert import convert_module

    return convert_module(module, input_shape, output, kwargs or {})


def to_torch(model: Any, *, fold: int | None = None) -> dict[str, "torch.Tensor"]:
    """A model's weights as a state dict that its original PyTorch class loads strictly.

    >>> import torch, jaxseg
    >>> module = torch.nn.Conv2d(3, 2, 3, padding=1)
    >>> model = jaxseg.from_torch(module, input_shape=(3, 96, 160))
    >>> module.load_state_dict(jaxseg.to_torch(model))
    <All keys matched successfully>

    Args:
        model: A converted model, or a `UNet`, which keeps its own names if it was not converted.
        fold: For a model with several sets of weights, the position of the one to give, from 0.
    """
    require_torch()
    from jaxseg.converters.weights_export import state_dict

    return state_dict(model, fold)
