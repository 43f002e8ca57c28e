"""What a device computes for one tile of a pass, and how the host combines the tiles' shares.

One program serves every tile, so a tile is as large at the image's edge as inside it. Its rows
outside the image hold junk, which no window reads and no statistic counts.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg._utils.lazy_array import Box
from jaxseg.engine.tiled.passes import Pass
from jaxseg.engine.tiled.spans import rows_read
from jaxseg.graph.graph import Value
from jaxseg.graph.locality import Local, Reduction, Spans, Tile, narrowed, tile_entry
from jaxseg.ops.numerics import keeping_64_bits


class TileComputation:
    """The tile at `index`, which is traced. `whole` has the constants and the given values."""

    def __init__(self, plan: Pass, index: jax.Array, whole: Mapping[int, jax.Array]) -> None:
        self._plan = plan
        self._values = plan.graph.values
        self._index = index
        self._spans = {axis: plan.spans(axis, n) for axis, n in enumerate(plan.counts) if n > 1}
        self._whole = dict(whole)
        self._tiles: dict[int, jax.Array] = {}

    def run(self, loaded: Sequence[jax.Array]) -> list[jax.Array]:
        """For each target, the rows that this tile owns, or its share of a reduction."""
        self._tiles = dict(zip(self._plan.loaded, loaded, strict=True))
        for number in self._plan.small:
            self._whole[number] = self._values[number].run(self._whole)
        for number in self._plan.computed:
            with self._keeping_64_bits(number):
                self._tiles[number] = self._compute(self._values[number], self._held(number))
        results = []
        for target in self._plan.targets:
            with self._keeping_64_bits(target):
                results.append(self._result(target))
        return results

    def _keeping_64_bits(self, number: int) -> AbstractContextManager[Any]:
        return keeping_64_bits(self._values[n] for n in (number, *self._values[number].inputs))

    def _held(self, number: int) -> Spans:
        """The rows of a value that this tile holds."""
        return {axis: spans[number] for axis, spans in self._spans.items()}

    def _compute(self, value: Value, wanted: Spans) -> jax.Array:
        assert isinstance(value.locality, Local)

        def rows_of(source: int) -> Spans:
            return {a: rows_read(value, self._values[source], s, a) for a, s in wanted.items()}

        given = rows_of(value.maps[0])
        extents = self._values[value.maps[0]].shape[1:-1]
        inside = {a: span.inside(extents[a]) for a, span in given.items()}
        tile = Tile(self._index, extents, given, counted=inside, wanted=wanted)
        maps = [self._read(source, rows_of(source)) for source in value.maps]
        return value.locality.on_tile(value.bound(self._whole), maps, value.options, tile)

    def _read(self, number: int, rows: Spans) -> jax.Array:
        if number in self._tiles:
            return narrowed(self._tiles[number], self._held(number), rows, self._index)
        x = self._whole[number]
        for axis, span in rows.items():
            x = jnp.take(x, tile_entry(span.rows, self._index, axis), axis + 1, mode="clip")
        return x

    def _result(self, target: int) -> jax.Array:
        plan = self._plan
        value = self._values[target]
        subject = self._plan.subject(target)
        owned = {axis: plan.owned(subject, axis, plan.counts[axis]) for axis in self._spans}
        x = self._read(subject, owned)
        if not isinstance(value.locality, Reduction):
            return x
        # Spans are all as long as the longest, so a short one runs on into the next tile.
        ends = {axis: plan.edges(subject, axis, plan.counts[axis])[1:, None] for axis in owned}
        counted = {axis: span.rows < ends[axis] for axis, span in owned.items()}
        tile = Tile(self._index, self._values[subject].shape[1:-1], owned, counted, wanted={})
        return value.locality.share(x, value.options, tile)


class Total:
    """A reduction of `source` over the whole input, combined on the host in float64."""

    def __init__(self, value: Value, source: Value) -> None:
        assert isinstance(value.locality, Reduction)
        self._value = value
        self._reduction = value.locality
        self._axes = self._reduction.axes(len(source.shape), value.options)
        self._count = math.prod(source.shape[axis] for axis in self._axes)
        self._join, nothing = self._reduction.combiner(value.options)
        self._total = np.full(value.shape, nothing)

    def add(self, box: Box, share: np.ndarray) -> None:
        """Take the share of the tile that owns this box of the source."""
        term = self._reduction.term(share.astype(np.float64), self._positions(box))
        total = self._total[self._place(box)]
        self._join(total, term[tuple(map(slice, total.shape))], out=total)

    def _positions(self, box: Box) -> int:
        """How many of a box's positions go into each number of its share."""
        return math.prod(box[axis - 1].stop - box[axis - 1].start for axis in self._axes)

    def _place(self, box: Box) -> Box:
        """The part of the total that a box adds to."""
        cuts = enumerate((slice(None), *box))
        return tuple(slice(None) if axis in self._axes else cut for axis, cut in cuts)

    def result(self) -> np.ndarray:
        value = self._value
        return self._reduction.result(self._total, self._count, value.options).astype(value.dtype)
