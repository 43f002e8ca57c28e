"""Shifting a map so that a few rows wrap around from one end to the other, in tiles too.

On a mesh that is a row map, and the last device is a neighbour of the first. But a tile at one end
cannot reach the other. So the rows that wrap are also collected in a rim, which tiles are given
as they are given a norm's statistics. A program for the whole input never computes it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.graph.locality import BoundOp, Keywords, Local, Reduction, Size, Span, Tile
from jaxseg.ops.declare import op
from jaxseg.ops.row_tables import pick
from jaxseg.sharding.halo import along


@dataclass(frozen=True)
class Shift:
    """Row `i` of the result is row `rows[i]`, or zeros for -1. Most are row `i + by`."""

    rows: tuple[int, ...]
    by: int

    @property
    def is_near(self) -> np.ndarray:
        rows = np.array(self.rows)
        return (rows >= 0) & (rows == np.arange(len(rows)) + self.by)

    @property
    def is_wrapped(self) -> np.ndarray:
        return (np.array(self.rows) >= 0) & ~self.is_near

    @property
    def wrapped(self) -> tuple[int, ...]:
        """The rows of the input that wrap around."""
        return tuple(np.array(self.rows)[self.is_wrapped].tolist())


def shift(x: jax.Array, shifts: Mapping[int, Shift]) -> jax.Array:
    """Shift along each of some array axes."""
    if not shifts:
        return x
    (axis, last), *others = shifts.items()
    if not last.wrapped:
        return pick(shift(x, dict(others)), axis, last.rows)
    # Each rim is taken before any axis is shifted, so that one pass over the tiles finds them all.
    rim = _rim(x, axis=axis, rows=last.wrapped)
    return _shifted([shift(x, dict(others)), shift(rim, dict(others))], axis=axis, how=last)


def _in_channels(x: jax.Array, axis: int) -> jax.Array:
    """All the rows along an axis as one, with channels laid out `(rows, channels)`."""
    x = jnp.moveaxis(x, axis, -2)
    return jnp.expand_dims(x.reshape(*x.shape[:-2], -1), axis)


def _where(is_kept: jax.Array | np.ndarray, x: jax.Array, axis: int) -> jax.Array:
    return jnp.where(along(is_kept, axis, x.ndim), x, x.dtype.type(0))


class _Collecting(Reduction):
    """A tile gives the rows that it owns, and zeros for the others."""

    can_be_padded = False

    def axes(self, ndim: int, options: Keywords) -> Sequence[int]:
        return (options["axis"],)

    def partial_result(self, x: jax.Array, options: Keywords, tile: Tile) -> jax.Array:
        axis = options["axis"]
        cut = options["axis"] - 1
        if cut not in tile.given:
            return _rim(x, **options)
        within = np.array(options["rows"]) - tile.given[cut].start[:, None]
        is_owned = (within >= 0) & (within < tile.counted[cut].sum(axis=1, keepdims=True))
        rows = jnp.take(x, tile.entry(within, cut), axis, mode="clip")
        return _in_channels(_where(tile.entry(is_owned, cut), rows, axis), axis)


@op(locality=_Collecting())
def _rim(x: jax.Array, *, axis: int, rows: tuple[int, ...]) -> jax.Array:
    return _in_channels(jnp.take(x, np.array(rows), axis, mode="clip"), axis)


class _Shifting(Local):
    """It reads the map and its rim, whose one row stands for every row."""

    can_be_padded = False

    def size(self, extents: Sequence[Size], options: Keywords) -> Size:
        rows = len(options["how"].rows)
        axes = enumerate(extents[0], start=1)
        return tuple(rows if axis == options["axis"] else n for axis, n in axes)

    def reads(self, wanted: Span, axis: int, options: Keywords) -> Span:
        by = options["how"].by if options["axis"] == axis + 1 else 0
        return Span(wanted.start + by, wanted.length)

    def on_tile(
        self, call: BoundOp, maps: Sequence[jax.Array], options: Keywords, tile: Tile
    ) -> jax.Array:
        x, rim = maps
        how = options["how"]
        axis = options["axis"]
        cut = options["axis"] - 1
        if cut not in tile.wanted:
            return call(maps, options)
        wanted = tile.wanted[cut].rows.clip(0, len(how.rows) - 1)
        places = np.cumsum(how.is_wrapped) - 1
        rim = rim.squeeze(axis)
        rim = jnp.moveaxis(rim.reshape(*rim.shape[:-1], -1, x.shape[-1]), -2, axis)
        wrapped = jnp.take(rim, tile.entry(places[wanted], cut), axis, mode="clip")
        near = _where(tile.entry(how.is_near[wanted], cut), x, axis)
        return near + _where(tile.entry(how.is_wrapped[wanted], cut), wrapped, axis)


@op(locality=_Shifting())
def _shifted(maps: Sequence[jax.Array], *, axis: int, how: Shift) -> jax.Array:
    return pick(maps[0], axis, how.rows)
