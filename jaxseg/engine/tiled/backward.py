"""A pass in reverse: the `vjp` of each tile's program, from cotangents that the host holds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg._utils.lazy_array import Box
from jaxseg.engine.tiled.compiled_pass import CompiledPass, Index, by_tile, is_empty
from jaxseg.engine.tiled.passes import Pass
from jaxseg.engine.tiled.tile import TileComputation, Total
from jaxseg.engine.weights import Weights
from jaxseg.graph.graph import Value
from jaxseg.graph.locality import Reduction, Spans, Tile

# By the numbers of values.
Arrays = dict[int, Any]
# A number at which roots, logarithms, quotients and their slopes are all finite.
_HARMLESS = 0.5


class ReversibleTotal(Total):
    """Keeps each tile's share, so as to give it its part of the total's cotangent."""

    def __init__(self, value: Value, source: Value) -> None:
        super().__init__(value, source)
        self._shares: list[tuple[Box, np.ndarray]] = []

    def add(self, box: Box, share: np.ndarray) -> None:
        super().add(box, share)
        self._shares.append((box, share.astype(np.float64)))

    def cotangents(self, cotangent: np.ndarray) -> dict[tuple[int, ...], np.ndarray]:
        """That of each share, by where its tile's box starts."""
        reduction: Reduction = self._reduction
        options = self._value.options
        result = reduction.result(self._total, self._count, options)
        stakes = np.zeros(result.shape)
        found = []
        for box, share in self._shares:
            place = self._place(box)
            share = share[tuple(map(slice, result[place].shape[:-1]))]
            stake = reduction.stake(share, result[place], self._positions(box), options)
            stakes[place] += stake
            found.append((box, place, share, stake))
        return {
            _corner(box): reduction.share_cotangent(
                cotangent[place].astype(np.float64),
                share=share,
                result=result[place],
                part=stake / np.maximum(stakes[place], 1),
                count=self._count,
                options=options,
            )
            for box, place, share, stake in found
        }


def _corner(box: Box) -> tuple[int, ...]:
    return tuple(cut.start for cut in box)


class _FiniteTile(TileComputation):
    """Junk has no cotangent, but 0 times an infinite slope is NaN. So ops read it as a number."""

    def _read(self, number: int, rows: Spans) -> jax.Array:
        return self._without_junk(super()._read(number, rows), self._values[number], rows)

    def _compute(self, value: Value, wanted: Spans) -> jax.Array:
        if (after := value.options.get("after")) is None:
            return super()._compute(value, wanted)
        bare = replace(value, options={**value.options, "after": None})
        return after(self._without_junk(super()._compute(bare, wanted), value, wanted))

    def _without_junk(self, x: jax.Array, value: Value, rows: Spans) -> jax.Array:
        extents = value.shape[1:-1]
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        inside = {a: span.inside(extents[a]) for a, span in rows.items()}
        return Tile(self._index, extents, rows, inside, wanted={}).masked(x, _HARMLESS)


class ReversedPass:
    """Takes the cotangents of a pass's targets to those of the `varied` values that it reads."""

    def __init__(self, forward: CompiledPass, varied: Collection[int]) -> None:
        self._forward = forward
        plan = forward.plan
        self._varied = varied
        self.targets = [number for number in plan.targets if number in varied]
        # The statistics of a map that the host holds are reversed from that map, which spares
        # computing it again.
        direct = [
            n for n in self.targets if n != plan.subject(n) and plan.subject(n) in self.targets
        ]
        subjects = sorted(set(map(plan.subject, direct)))
        self._statistics = replace(plan, targets=tuple(direct), loaded=tuple(subjects), computed=())
        self._rest = replace(plan, targets=tuple(n for n in plan.targets if n not in direct))
        results = dict(zip(plan.targets, forward.result_shapes(), strict=True))
        self._cotangents = {number: results[number] for number in self.targets}
        own = forward.loaded_shapes, {n: results[n] for n in subjects}, self._cotangents
        self.executable, self.in_flight = forward.lowered(self._on_tile, own)

    @property
    def bytes_per_device(self) -> int:
        return self.executable.bytes_per_device + self.in_flight

    def _on_tile(self, index: jax.Array, whole: Arrays, own: Any) -> tuple[Arrays, Arrays]:
        """The cotangents of the tile's loaded values, and its part of those of the whole ones."""
        loaded, subjects, cotangents = own
        plan = self._forward.plan
        cotangents = dict(cotangents)
        if subjects:
            found, _ = self._pulled_back(self._statistics, index, whole, subjects, cotangents)
            cotangents |= {number: cotangents[number] + more for number, more in found.items()}
        tiles = dict(zip(plan.loaded, loaded, strict=True))
        of_tiles, of_whole = self._pulled_back(self._rest, index, whole, tiles, cotangents)
        return of_tiles, {number: cotangent[None] for number, cotangent in of_whole.items()}

    def _pulled_back(
        self, plan: Pass, index: jax.Array, whole: Arrays, tiles: Arrays, cotangents: Arrays
    ) -> tuple[Arrays, Arrays]:
        def results(some_tiles: Arrays, some_whole: Arrays) -> Arrays:
            loaded = [(tiles | some_tiles)[number] for number in plan.loaded]
            found = _FiniteTile(plan, index, whole | some_whole).run(loaded)
            return {n: y for n, y in zip(plan.targets, found, strict=True) if n in self._varied}

        found, pull_back = jax.vjp(
            results,
            {n: tiles[n] for n in plan.loaded if n in self._varied},
            {n: whole[n] for n in (*plan.given, *plan.constants) if n in self._varied},
        )
        return pull_back({number: cotangents[number] for number in found})

    def run(
        self,
        weights: Weights,
        held: Arrays,
        totals: Mapping[int, ReversibleTotal],
        cotangents: Arrays,
    ) -> None:
        """Add to `cotangents`, which has an array for every varied value that the pass touches."""
        forward = self._forward
        shares = {n: totals[n].cotangents(cotangents[n]) for n in self.targets if n in totals}

        def fill(number: int, source: Arrays, tile: np.ndarray, index: Index) -> None:
            """With the rows that the tile owns. The rest stay zero, so each row counts once."""
            if not is_empty(box := forward.box(forward.plan.subject(number), index)):
                part = shares[number][_corner(box)] if number in shares else source[number][:, *box]
                tile[tuple(map(slice, part.shape))] = part

        def owned(source: Arrays, numbers: Sequence[int], group: Sequence[Index]) -> Arrays:
            return {
                n: forward.stacked(self._cotangents[n], group, partial(fill, n, source))
                for n in numbers
            }

        def place(group: Sequence[Index]) -> Any:
            subjects = owned(held, self._statistics.loaded, group)
            return forward.loaded(held, group), subjects, owned(cotangents, self.targets, group)

        shared = forward.shared(weights, held)
        for group, results in forward.in_turn(self.executable, shared, forward.tiles(), place):
            self._add(group, results, cotangents)
            del results

    def _add(self, group: Sequence[Index], results: tuple[Arrays, Arrays], total: Arrays) -> None:
        """Where tiles overlap, their cotangents add up."""
        of_tiles, of_whole = results
        for number, result in of_tiles.items():
            for index, data in by_tile(result, group):
                of_source, of_tile = self._forward.overlap(number, index)
                if not is_empty(of_source):
                    total[number][:, *of_source] += data[:, *of_tile]
        for number, result in of_whole.items():
            for _, data in by_tile(result, group):
                total[number] += data[0]
