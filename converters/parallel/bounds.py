"""Finding labels and indices that are out of range. PyTorch raises an error, and XLA cannot.

So the minimum and maximum of each such tensor are recorded beside the op that reads it. They are
checked after the run, and the error is raised then.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from jaxseg.aten.schema import Ref
from jaxseg.converters.parallel.tape import Number, Op, mapped

_LOSSES = ("cross_entropy_loss", "nll_loss", "nll_loss2d", "nll_loss_nd")
_ALONG_AN_AXIS = ("gather", "scatter", "index_select")
OPS = {*_LOSSES, *_ALONG_AN_AXIS, "one_hot", "embedding", "index", "index_put"}


@dataclass(frozen=True)
class Bounds:
    """The indices that an op accepts, and PyTorch's error for any other.

    Attributes:
        ignores: A value outside `allowed` that is accepted too, as a loss's `ignore_index` is.
    """

    allowed: range
    error: type[Exception]
    message: str
    ignores: int | None = None

    def check(self, value: int) -> None:
        if value not in self.allowed:
            raise self.error(self.message.format(value=value, size=self.allowed.stop))

    def extremes(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The least and the greatest index, leaving out the ignored one."""
        indices = indices.long()
        if self.ignores is not None:
            indices = indices.masked_fill(indices == self.ignores, 0)
        return indices.min(), indices.max()


def of(op: Op, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, Bounds]]:
    """Each tensor of labels or indices among an op's inputs, with its bounds."""

    def value_of(argument: Any) -> Any:
        if isinstance(argument, Number):
            return op.numbers[argument.position]
        return tensors[argument.to] if isinstance(argument, Ref) else argument  # type: ignore[index]

    name = op.name.partition(".")[0]
    x, *args = mapped(value_of, op.args)
    beyond = "index {value} is out of bounds for a dimension with size {size}"
    if name in _LOSSES and not args[0].is_floating_point():
        classes = range(x.shape[min(1, x.dim() - 1)])
        yield args[0], Bounds(classes, IndexError, "Target {value} is out of bounds.", args[3])
    elif name == "one_hot":
        message = "Class values must be smaller than num_classes, and non-negative, not {value}."
        yield x, Bounds(range(args[0]), RuntimeError, message)
    elif name == "embedding":
        yield args[0], Bounds(range(len(x)), IndexError, beyond)
    elif name in _ALONG_AN_AXIS and x.dim():
        error = IndexError if name == "index_select" else RuntimeError
        yield args[1], Bounds(range(x.shape[args[0]]), error, beyond)
    elif name in ("index", "index_put"):
        for size, indices in zip(x.shape, args[0], strict=False):
            if indices is not None and indices.dtype != torch.bool:
                yield indices, Bounds(range(-size, size), IndexError, beyond)
