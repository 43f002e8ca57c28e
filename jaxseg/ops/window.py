"""The geometry of a sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxseg.display import by
from jaxseg.errors import JaxsegError

Sizes = int | Sequence[int]


# Far beyond any real image's side. Row tables are made in NumPy, so this bounds their memory.
_MOST_ROWS = 2**26


def checked(rows: Any) -> int:
    """A number of rows that is safe to make a table of."""
    if not abs(rows) <= _MOST_ROWS:
        raise JaxsegError(f"The network asks for {rows} rows. The limit is {_MOST_ROWS:,}.")
    return int(rows)


def per_axis(value: Any, dims: int) -> tuple[Any, ...]:
    """One value for each spatial axis, from one for all."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, dims):
        raise JaxsegError(f"Expected one value or {dims}, one for each spatial axis: got {value}.")
    return values * (dims // len(values))


@dataclass(frozen=True)
class Window:
    """Output row `i` reads the input rows `i * stride - before + dilation * range(size)`."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @staticmethod
    def of(
        dims: int, size: Sizes, stride: Sizes = 1, padding: Any = 0, dilation: Sizes = 1
    ) -> "Window":
        """A window from PyTorch's arguments. `padding` may be "same", "valid", or hold pairs."""
        sizes, dilations = per_axis(size, dims), per_axis(dilation, dims)
        if padding == "same":
            totals = [d * (k - 1) for k, d in zip(sizes, dilations, strict=True)]
            padding = [(total // 2, total - total // 2) for total in totals]
        sides = per_axis(0 if padding == "valid" else padding, dims)
        pairs = tuple(per_axis(side, 2) for side in sides)
        window = Window(sizes, per_axis(stride, dims), dilations, pairs)
        if min(map(checked, (*sizes, *window.stride, *dilations, *window.reach))) < 1:
            raise JaxsegError(f"A window's size, stride and dilation must be positive: {window}.")
        return window

    @property
    def reach(self) -> tuple[int, ...]:
        """How many input rows one output row spans."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def padded(self, axis: int, before: int, after: int) -> "Window":
        """This window with other padding on one spatial axis."""
        sides = (*self.padding[:axis], (before, after), *self.padding[axis + 1 :])
        return replace(self, padding=sides)

    def unpadded(self) -> "Window":
        return replace(self, padding=((0, 0),) * len(self.size))

    def output(self, spatial: Sequence[int]) -> tuple[int, ...]:
        """The output's size for an input of this size."""
        axes = zip(spatial, self.padding, self.reach, self.stride, strict=True)
        size = tuple((n + sum(sides) - reach) // stride + 1 for n, sides, reach, stride in axes)
        if min(map(checked, size)) < 1:
            raise JaxsegError(
                f"The input is too small for this network: a {by(self.reach)} window meets a map "
                f"of {by(spatial)}. Use a larger input."
            )
        return size


def taps(x: jax.Array, window: Window, axis: int, fill: float) -> list[jax.Array]:
    """One strided slice for each position in the window along a spatial axis."""
    sides = [(*window.padding[axis], 0) if i == axis + 1 else (0, 0, 0) for i in range(x.ndim)]
    x = lax.pad(x, jnp.asarray(fill, x.dtype), sides)
    last = x.shape[axis + 1] - window.reach[axis] + 1
    offsets = range(0, window.reach[axis], window.dilation[axis])
    return [lax.slice_in_dim(x, i, i + last, window.stride[axis], axis + 1) for i in offsets]
