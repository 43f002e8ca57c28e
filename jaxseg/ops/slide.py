"""Running a window on each device's block, with its halo."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxseg.ops.numerics import zero_after
from jaxseg.ops.window import Window
from jaxseg.sharding.annotate import shard_counts
from jaxseg.sharding.devices import platform
from jaxseg.sharding.halo import on_blocks, take_rows

Kernel = Callable[..., jax.Array]

# From this many numbers in a block, a second copy of it costs more than a few more kernels. A
# CPU copies more slowly, so there it is half.
_LARGE = 2**24


@dataclass(frozen=True)
class _Split:
    """A window along a spatial axis of `extent` rows, with `rows` of output on each device."""

    window: Window
    axis: int
    count: int
    extent: int
    rows: int

    def read(self, first: int, rows: int) -> np.ndarray:
        """The input rows behind `rows` of each device's output, from its row `first`."""
        stride, (before, _) = self.window.stride[self.axis], self.window.padding[self.axis]
        starts = (np.arange(self.count)[:, None] * self.rows + first) * stride - before
        wanted = starts + np.arange((rows - 1) * stride + self.window.reach[self.axis])
        return np.where((wanted >= 0) & (wanted < self.extent), wanted, -1)

    @property
    def halo(self) -> tuple[int, int]:
        """The rows that a block lacks before and after, if it lines up with its output."""
        before = self.window.padding[self.axis][0]
        return before, self.window.reach[self.axis] - self.window.stride[self.axis] - before

    @property
    def edge(self) -> int:
        """The output rows that depend on the halo, at whichever end has more."""
        return -(-max(self.halo) // self.window.stride[self.axis])

    @property
    def lines_up(self) -> bool:
        owned = -(-self.extent // self.count)
        return owned == self.rows * self.window.stride[self.axis] and min(self.halo) >= 0


def _splits(shape: Sequence[int], window: Window) -> list[_Split]:
    axes = zip(shard_counts(len(shape))[1:-1], shape[1:-1], window.output(shape[1:-1]), strict=True)
    return [_Split(window, a, k, n, -(-out // k)) for a, (k, n, out) in enumerate(axes) if k > 1]


def mends_edges(maps: Sequence[jax.Array], window: Window, fill: float = 0) -> bool:
    """Whether to run on each block as it is, and then compute its edges again with the halo.

    Joining a halo to a block, as XLA's partitioner does, copies the block. On large maps that
    raised memory per device on 4 GPUs from a quarter of one GPU's to as much as a half.
    """
    splits = _splits(maps[0].shape, window)
    numbers = sum(x.size for x in maps) / math.prod(shard_counts(maps[0].ndim))
    # The rows that even out the last block are zeros.
    padded_right = fill == 0 or not any(split.extent % split.count for split in splits)
    thin = all(split.lines_up and 4 * split.edge <= split.rows for split in splits)
    large = _LARGE / 2 if platform() == "cpu" else _LARGE
    return numbers >= large and padded_right and thin and any(split.edge for split in splits)


def slide(
    kernel: Kernel, maps: Sequence[jax.Array], window: Window, shared: Any = (), fill: float = 0
) -> jax.Array:
    """Run `kernel(blocks, local window, *shared)` on each device."""
    splits = _splits(maps[0].shape, window)
    work = _then_edges if mends_edges(maps, window, fill) else _with_halos

    def on_device(blocks: Sequence[jax.Array], *arrays: Any) -> jax.Array:
        return work(kernel, blocks, arrays, window, splits, fill)

    return on_blocks(on_device, window.output(maps[0].shape[1:-1]), maps, shared)


def _with_halos(
    kernel: Kernel,
    blocks: Sequence[jax.Array],
    shared: Any,
    window: Window,
    splits: Sequence[_Split],
    fill: float,
) -> jax.Array:
    for split in splits:
        blocks = [take_rows(x, split.axis + 1, split.read(0, split.rows), fill) for x in blocks]
        window = window.padded(split.axis, 0, 0)
    return kernel(blocks, window, *shared)


def _then_edges(
    kernel: Kernel,
    blocks: Sequence[jax.Array],
    shared: Any,
    window: Window,
    splits: Sequence[_Split],
    fill: float,
) -> jax.Array:
    for split in splits:
        # cuDNN copies its input unless both ends are padded alike, which a stride may allow.
        before, after = split.halo
        alike = 0 < before - after < window.stride[split.axis]
        window = window.padded(split.axis, before, before if alike else after)
    places, patches = [], []
    for done, split in enumerate(splits):
        firsts = [
            first for first, n in zip((0, split.rows - split.edge), split.halo, strict=True) if n
        ]
        if not firsts:
            continue
        # Both edges go through as one batch. Halos along the axes mended before get the corners.
        wanted = [split.read(first, split.edge) for first in firsts]
        strips = [
            jnp.concatenate([take_rows(x, split.axis + 1, w, fill) for w in wanted]) for x in blocks
        ]
        edges = _with_halos(
            kernel, strips, shared, window.padded(split.axis, 0, 0), splits[:done], fill
        )
        places += [(first, split.axis + 1) for first in firsts]
        patches += jnp.split(edges, len(firsts))
    # The edges come first, so that the blocks are free as soon as the main pass has read them.
    zero = reduce(jnp.add, map(zero_after, patches))
    y = kernel(blocks, window, *jax.tree.map(lambda a: a + zero.astype(a.dtype), shared))
    for patch, place in zip(patches, places, strict=True):
        y = lax.dynamic_update_slice_in_dim(y, patch, *place)
    return y
