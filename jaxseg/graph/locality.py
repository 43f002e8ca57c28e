"""What an op tells the tiler: which rows it reads, how it runs on a tile, and how shares combine.

An op that can be tiled is declared as `@op(locality=...)`, with a `Local` or a `Reduction`. Its
first argument is the map, or the list of maps, that it reads by rows. It reads the others whole.
Axes are counted from the first spatial one.

The same declaration says how the op runs on padded maps, in a program that serves many sizes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.sharding.halo import along

# An op's keyword arguments.
Keywords = Mapping[str, Any]
Size = tuple[int, ...]
# The op, with its other arguments bound.
Call = Callable[[Sequence[jax.Array], Keywords], jax.Array]


@dataclass(frozen=True)
class Span:
    """Along one axis, tile `t` has the rows from `start[t]`. Some may be outside the image."""

    start: np.ndarray
    length: int

    @staticmethod
    def between(start: np.ndarray, stop: np.ndarray) -> "Span":
        return Span(start, max(1, int((stop - start).max())))

    @property
    def rows(self) -> np.ndarray:
        """`(tiles, length)`."""
        return self.start[:, None] + np.arange(self.length)

    def inside(self, extent: int) -> np.ndarray:
        """Which of `rows` lie in an image that has so many."""
        return (self.rows >= 0) & (self.rows < extent)

    def __or__(self, other: "Span") -> "Span":
        stop = np.maximum(self.start + self.length, other.start + other.length)
        return Span.between(np.minimum(self.start, other.start), stop)


# For each axis that is cut.
Spans = Mapping[int, Span]


@dataclass(frozen=True)
class Tile:
    """One tile, as an op sees it. One program serves every tile, so `index` is traced.

    Attributes:
        index: Its number along each axis.
        extents: The spatial size of the op's whole input.
        given: The rows of the input that the op is handed.
        counted: For each cut axis, `(tiles, rows)`: which given rows count. The others hold junk,
            being outside the image or, for a reduction, another tile's.
        wanted: The rows of its result that the op must give.
    """

    index: jax.Array
    extents: tuple[int, ...]
    given: Spans
    counted: Mapping[int, np.ndarray]
    wanted: Spans

    def entry(self, table: np.ndarray, axis: int) -> jax.Array | np.ndarray:
        return tile_entry(table, self.index, axis)

    def masked(self, x: jax.Array, fill: float) -> jax.Array:
        """The given rows, with `fill` in place of the junk."""
        for axis, table in self.counted.items():
            if not table.all():
                counts = along(self.entry(table, axis), axis + 1, x.ndim)
                x = jnp.where(counts, x, x.dtype.type(fill))
        return x


def tile_entry(table: np.ndarray, index: jax.Array, axis: int) -> jax.Array | np.ndarray:
    """A tile's entry in a table with one for each tile along an axis. Static if all agree."""
    return table[0] if (table == table[0]).all() else jnp.asarray(table)[index[axis]]


def narrowed(x: jax.Array, have: Spans, want: Spans, index: jax.Array) -> jax.Array:
    """The rows that the tile at `index` wants, out of those that it has."""
    for axis, span in want.items():
        offset = tile_entry(span.start - have[axis].start, index, axis)
        x = jax.lax.dynamic_slice_in_dim(x, offset, span.length, axis + 1)
    return x


@dataclass(frozen=True)
class Padded:
    """An op's input in a program for many sizes: along each axis its true rows, and then junk.

    Attributes:
        extents: The true spatial size of the input, which is traced.
        layout: What the op's `table_layout` gave.
        tables: What its `tables` gave for the true size, traced.
    """

    extents: jax.Array
    layout: Any
    tables: Any

    def masked(self, x: jax.Array, fill: Any) -> jax.Array:
        """The input, with `fill` in place of the junk."""
        inside = [below(self.extents[axis - 1], x, axis) for axis in range(1, x.ndim - 1)]
        return jnp.where(reduce(jnp.logical_and, inside), x, x.dtype.type(fill))

    def count(self, axes: Sequence[int], dtype: Any) -> Any:
        """The true positions over some array axes."""
        return math.prod(self.extents[axis - 1].astype(dtype) for axis in axes)


def below(count: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """Which numbers of `x` lie in its first `count` rows along an array axis."""
    return jax.lax.broadcasted_iota(np.int32, x.shape, axis) < count


class Locality:
    """What `Local` and `Reduction` share: how an op follows the size of its input."""

    can_be_padded = True  # If not, its network is compiled for each size.

    def size(self, extents: Sequence[Size], options: Keywords) -> Size:
        """The spatial size of the result, from that of each map."""
        raise NotImplementedError

    def form(self, options: Keywords) -> Keywords:
        """The options that inputs of two sizes must agree in, to share a program."""
        return options

    def table_layout(self, samples: Sequence[Keywords], shape: Size, counts: Size) -> Any:
        """What a program fixes of the op's tables, given its options at the sizes to be served.

        The first sample is for the padded input, of `shape`, which is split into `counts` blocks.
        """
        return None

    def tables(self, options: Keywords, extents: Size, layout: Any) -> Any:
        """The arrays that tell a program the rest of the options. None if they outgrow `layout`."""
        return ()

    def on_padded(
        self, call: Call, maps: Sequence[jax.Array], options: Keywords, padded: Padded
    ) -> jax.Array:
        """A result whose first rows are the true ones. `options` are those of the padded size."""
        raise NotImplementedError


class Local(Locality):
    """Each row of the result depends on a few rows of the input: by default, on the same one."""

    broadcasts = True  # An input of one row stands for every row.
    slides = False  # It has a window, so it adds overlap and holds its input beside its result.

    def reads(self, wanted: Span, axis: int, options: Keywords) -> Span:
        """The rows of the input that some rows of the result depend on."""
        return wanted

    def on_tile(
        self, call: Call, maps: Sequence[jax.Array], options: Keywords, tile: Tile
    ) -> jax.Array:
        """The rows `tile.wanted`, from the rows that `reads` asked for."""
        return call(maps, options)

    def size(self, extents: Sequence[Size], options: Keywords) -> Size:
        return np.broadcast_shapes(*extents)

    def on_padded(
        self, call: Call, maps: Sequence[jax.Array], options: Keywords, padded: Padded
    ) -> jax.Array:
        return call(maps, options)

    def flops(self, others: Sequence[tuple[int, ...]]) -> int:
        """Operations for each number of the result, given the shapes of the other arguments."""
        return 0


class Sliding(Local):
    """The op has the option `stencil`, and pads with its option `fill`, or with zeros."""

    broadcasts = False
    slides = True

    def reads(self, wanted: Span, axis: int, options: Keywords) -> Span:
        return options["stencil"].reads(wanted, axis)

    def on_tile(
        self, call: Call, maps: Sequence[jax.Array], options: Keywords, tile: Tile
    ) -> jax.Array:
        # Along a cut axis, the rows outside the image take the place of the window's padding.
        stencil = options["stencil"]
        for axis in tile.given:
            stencil = stencil.padded(axis, 0, 0)
        padded = [tile.masked(x, options.get("fill", 0)) for x in maps]
        return call(padded, {**options, "stencil": stencil})

    def size(self, extents: Sequence[Size], options: Keywords) -> Size:
        return options["stencil"].output(super().size(extents, options))

    def form(self, options: Keywords) -> Keywords:
        # Masked rows stand for the padding at the end, whose length `ceil_mode` varies.
        stencil = options["stencil"]
        before = [first for first, _ in stencil.padding]
        return {**options, "stencil": (stencil.unpadded(), before, _reads_past_the_end(stencil))}

    def on_padded(
        self, call: Call, maps: Sequence[jax.Array], options: Keywords, padded: Padded
    ) -> jax.Array:
        if _reads_past_the_end(options["stencil"]):
            maps = [padded.masked(x, options.get("fill", 0)) for x in maps]
        return call(maps, options)


def _reads_past_the_end(stencil: Any) -> bool:
    """Whether it may, at some size."""
    return max(stencil.reach) > 1 or any(after > 0 for _, after in stencil.padding)


class Reduction(Locality):
    """The result depends on whole axes. Each tile gives a share, and the host combines them."""

    def axes(self, ndim: int, options: Keywords) -> Sequence[int]:
        """The array axes that are reduced."""
        return range(1, ndim - 1)

    def size(self, extents: Sequence[Size], options: Keywords) -> Size:
        axes = self.axes(len(extents[0]) + 2, options)
        return tuple(1 if axis in axes else n for axis, n in enumerate(extents[0], start=1))

    def share(self, x: jax.Array, options: Keywords, tile: Tile) -> jax.Array:
        """On a device, the reduction of the rows that count."""
        raise NotImplementedError

    def combiner(self, options: Keywords) -> tuple[np.ufunc, float]:
        """What joins two terms, and the total of none."""
        return np.add, 0.0

    def term(self, share: np.ndarray, count: int) -> np.ndarray:
        """A share of `count` positions, in the form that is joined."""
        return share

    def result(self, total: np.ndarray, count: int, options: Keywords) -> np.ndarray:
        """From the joined terms of all `count` positions."""
        return total

    def stake(self, share: np.ndarray, result: np.ndarray, count: int, options: Keywords) -> Any:
        """How many of a tile's `count` positions bear on the result."""
        return count

    def share_cotangent(
        self,
        cotangent: np.ndarray,
        *,
        share: np.ndarray,
        result: np.ndarray,
        part: np.ndarray,
        count: int,
        options: Keywords,
    ) -> np.ndarray:
        """From the result's, of all `count` positions. `part` is the tile's of all the stakes."""
        return cotangent
