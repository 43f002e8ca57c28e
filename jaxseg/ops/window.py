"""Sliding windows: their geometry, and running one on each device's block with its halo."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxseg.display import by
from jaxseg.errors import JaxsegError
from jaxseg.sharding.annotate import shard_counts
from jaxseg.sharding.halo import on_blocks, take_rows

Sizes = int | Sequence[int]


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
        return Window(sizes, per_axis(stride, dims), dilations, pairs)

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
        if min(size) < 1:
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


def slide(
    kernel: Callable[..., jax.Array],
    maps: Sequence[jax.Array],
    window: Window,
    shared: Any = (),
    fill: float = 0,
) -> jax.Array:
    """Run `kernel(blocks, local window, *shared)` on each device.

    Along a split axis the blocks come with their halo and padding, so the local window has none.
    """
    spatial = maps[0].shape[1:-1]
    size = window.output(spatial)
    local, wanted = window, {}
    for axis, count in enumerate(shard_counts(maps[0].ndim)[1:-1]):
        if count > 1:
            step = -(-size[axis] // count) * window.stride[axis]
            span = step - window.stride[axis] + window.reach[axis]
            rows = np.arange(count)[:, None] * step + np.arange(span) - window.padding[axis][0]
            wanted[axis + 1] = np.where((rows >= 0) & (rows < spatial[axis]), rows, -1)
            local = local.padded(axis, 0, 0)

    def work(blocks: Sequence[jax.Array], *arrays: Any) -> jax.Array:
        for axis, rows in wanted.items():
            blocks = [take_rows(block, axis, rows, fill) for block in blocks]
        return kernel(blocks, local, *arrays)

    return on_blocks(work, size, maps, shared)
