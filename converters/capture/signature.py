"""How a module is called: with an image, perhaps further tensors, and arguments that are fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from jaxseg.aten import guards
from jaxseg.aten.io_structure import OtherInput
from jaxseg.converters import nested
from jaxseg.errors import JaxsegError

# So much of a further image is kept along each axis, to make examples from.
_SAMPLE = 61


@dataclass(frozen=True)
class Signature:
    """The arguments of a module's `forward`. Its tensors are numbered, and the image is 0.

    Attributes:
        template: `(args, kwargs)`, with slots for the tensors.
        names: The slot of each input.
        others: The inputs after the image.
        samples: Real values of the others, which examples repeat. Random ones would not do for an
            input that is an index.
    """

    template: Any = ((nested.Slot("0.0", torch.float32),), {})
    names: tuple[str, ...] = ("0.0",)
    others: tuple[OtherInput, ...] = ()
    samples: tuple[torch.Tensor, ...] = field(default=(), compare=False)

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Signature":
        """The signature of one call. Its first image or volume decides the sizes."""
        arguments = tuple(args), dict(kwargs)
        tensors = nested.tensors(arguments)
        images = [n for n, t in tensors.items() if t.dim() in (4, 5) and t.is_floating_point()]
        if not images:
            described = ", ".join(f"{t.dtype} {tuple(t.shape)}" for t in tensors.values())
            raise JaxsegError(
                "One input must be floats of shape (batch, channels, 2 or 3 spatial axes). The "
                f"model was given {described or 'no tensor'}."
            )
        names = (images[0], *(name for name in tensors if name != images[0]))
        x, *others = [tensors[name] for name in names]
        return Signature(
            template=nested.emptied(arguments),
            names=names,
            others=tuple(_described(other, x) for other in others),
            samples=tuple(_sample(other, x) for other in others),
        )

    def inputs(self, x: torch.Tensor) -> list[torch.Tensor]:
        """`x`, and examples of the other inputs to go with it."""
        inputs = [x]
        for other, sample in zip(self.others, self.samples, strict=True):
            for axis, extent in enumerate(other.shape_for((len(x), *x.shape[2:]))):
                sample = sample.index_select(axis, torch.arange(extent) % sample.shape[axis])
            inputs.append(sample.to(x.dtype if sample.is_floating_point() else None, copy=True))
        return inputs

    def call(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Any:
        """Call the module with these tensors in their slots."""
        args, kwargs = nested.filled(self.template, dict(zip(self.names, inputs, strict=True)))
        return module(*args, **kwargs)


def _described(other: torch.Tensor, x: torch.Tensor) -> OtherInput:
    """Describe a further input by how its shape follows that of the image `x`.

    A first axis as long as the image's is taken for the batch, and last axes of the image's size
    for its spatial axes.
    """
    shape: list[int | str] = list(other.shape)
    batch, *spatial = guards.names(x.dim() - 2)
    if _is_spatial(other, x):
        shape[-len(spatial) :] = spatial
    if shape[:1] == [len(x)]:
        shape[0] = batch
    kind = "float32" if other.is_floating_point() else "int32"
    return OtherInput(tuple(shape), np.dtype(bool if other.dtype == torch.bool else kind))


def _is_spatial(other: torch.Tensor, x: torch.Tensor) -> bool:
    return other.shape[2 - x.dim() :] == x.shape[2:]


def _sample(other: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """A CPU copy of a further input, cropped to its centre if it has spatial axes."""
    sample = other.detach().as_subclass(torch.Tensor)
    if _is_spatial(other, x):
        for axis, extent in enumerate(x.shape[2:], start=2 - x.dim()):
            sample = sample.narrow(axis, max(extent - _SAMPLE, 0) // 2, min(extent, _SAMPLE))
    return sample.to("cpu", copy=True)
