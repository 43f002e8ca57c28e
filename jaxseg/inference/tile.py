"""What a device computes for one tile of a pass. One program serves every tile.

A tile is as large at the image's edge as inside it. Its rows outside the image hold junk, which is
replaced by each window's own padding as the window reads them, and which no statistic counts.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.graph.graph import Step
from jaxseg.graph.regions import REDUCERS, Span, reads
from jaxseg.inference.stages import Stage
from jaxseg.ops.numerics import widened
from jaxseg.ops.reduce import contract, dense, moments, project
from jaxseg.ops.rows import mix, remap
from jaxseg.ops.shuffle import depth_to_space
from jaxseg.sharding.halo import along

Spans = Mapping[int, Span]  # By spatial axis, for the axes that are cut.


class Tile:
    """The tile at `index`, which is traced. `whole` has the constants and the given values."""

    def __init__(self, stage: Stage, index: jax.Array, whole: Mapping[int, Any]) -> None:
        self.stage, self.steps, self.index, self.whole = (
            stage,
            stage.graph.steps,
            index,
            dict(whole),
        )
        self.spans = {axis: stage.spans(axis, n) for axis, n in enumerate(stage.counts) if n > 1}
        self.held: dict[int, jax.Array] = {}

    def compute(self, loaded: Sequence[jax.Array]) -> list[jax.Array]:
        """For each target, the rows that this tile owns, or its share of a reduction."""
        self.held = dict(zip(self.stage.loaded, loaded, strict=True))
        for value in self.stage.small:
            self.whole[value] = self.steps[value].run(self.whole)
        for value in self.stage.computed:
            self.held[value] = self._run(self.steps[value], self._spans_of(value))
        results = []
        for target in self.stage.targets:
            value = self.stage.subject(target)
            owned = {a: self.stage.owned(value, a, self.stage.counts[a]) for a in self.spans}
            x = self._cut(self.held[value], self._spans_of(value), owned)
            step = self.steps[target]
            results.append(self._share(step, x, value, owned) if step.op in REDUCERS else x)
        return results

    def _spans_of(self, value: int) -> Spans:
        return {axis: spans[value] for axis, spans in self.spans.items()}

    def _mine(self, table: np.ndarray, axis: int) -> Any:
        """This tile's entry in a table with one for each tile along an axis."""
        return table[0] if (table == table[0]).all() else jnp.asarray(table)[self.index[axis]]

    def _cut(self, x: jax.Array, have: Spans, want: Spans) -> jax.Array:
        for axis, span in want.items():
            offset = self._mine(span.start - have[axis].start, axis)
            x = jax.lax.dynamic_slice_in_dim(x, offset, span.length, axis + 1)
        return x

    def _masked(self, x: jax.Array, keep: Mapping[int, np.ndarray], fill: float) -> jax.Array:
        for axis, table in keep.items():
            if not table.all():
                x = jnp.where(
                    along(self._mine(table, axis), axis + 1, x.ndim), x, x.dtype.type(fill)
                )
        return x

    def _read(self, step: Step, source: int, spans: Spans) -> tuple[jax.Array, Spans]:
        """The rows of one input that a step needs, and where they are."""
        extents = self.steps[source].shape[1:-1]
        want = {axis: reads(step, extents[axis], axis, span) for axis, span in spans.items()}
        if source in self.held:
            x = self._cut(self.held[source], self._spans_of(source), want)
        else:
            x = self.whole[source]
            for axis, span in want.items():
                x = jnp.take(x, self._mine(span.rows, axis), axis + 1, mode="clip")
        if step.option("window") is not None:
            inside = {a: (span.rows >= 0) & (span.rows < extents[a]) for a, span in want.items()}
            x = self._masked(x, inside, step.option("fill", 0))
        return x, want

    def _run(self, step: Step, spans: Spans) -> jax.Array:
        assert step.op is not None
        sources, structure = jax.tree.flatten(step.args[0])
        maps, places = zip(*(self._read(step, source, spans) for source in sources), strict=True)
        options = dict(step.options or {})
        if step.op is remap and (axis := options["axis"] - 1) in spans:
            rows = options["rows"]
            wanted = spans[axis].rows.clip(0, len(rows.index) - 1)
            index = rows.index[wanted]
            index = np.where(index < 0, -1, index - places[0][axis].start[:, None, None])
            weight = None if rows.weight is None else self._mine(rows.weight[wanted], axis)
            return mix(maps[0], axis + 1, self._mine(index, axis), weight, rows.fill)
        for axis in spans if "window" in options else ():
            options["window"] = options["window"].padded(axis, 0, 0)
        others = jax.tree.map(self.whole.__getitem__, step.args[1:])
        y = step.op(jax.tree.unflatten(structure, maps), *others, **options)
        if step.op is depth_to_space:
            factors = options["factors"]
            made = {a: Span(span.start * factors[a], 0) for a, span in places[0].items()}
            y = self._cut(y, made, spans)
        return y

    def _share(self, step: Step, x: jax.Array, value: int, owned: Spans) -> jax.Array:
        """A reduction over the rows that this tile owns. `Total` joins the shares."""
        keep = {}
        for axis, span in owned.items():
            edges = self.stage.edges(value, axis, self.stage.counts[axis])
            keep[axis] = span.rows < edges[1:, None]
        how = step.option("how", "sum")
        if how in ("max", "min"):
            limits: Any = jnp.finfo if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo
            x = self._masked(x, keep, limits(x.dtype).min if how == "max" else limits(x.dtype).max)
            return getattr(jnp, how)(x, step.option("axes"), keepdims=True)
        x = self._masked(widened(x), keep, 0)
        if step.op is project:
            matrices = [
                dense(t, n)
                for t, n in zip(step.option("tables"), self.steps[value].shape[1:-1], strict=True)
            ]
            for axis, span in owned.items():
                by_tile = np.moveaxis(matrices[axis].take(span.rows, 1, mode="clip"), 1, 0)
                matrices[axis] = self._mine(by_tile, axis)
            return contract(x, matrices)
        if step.op is not moments:
            return x.sum(step.option("axes"), keepdims=True)
        axes = tuple(range(1, x.ndim - 1))
        counts = (
            self._mine(keep[a].sum(1), a) if a in keep else n for a, n in enumerate(x.shape[1:-1])
        )
        mean = x.sum(axes, keepdims=True) / jnp.maximum(math.prod(counts), 1).astype(x.dtype)
        squares = self._masked(jnp.square(x - mean), keep, 0).sum(axes, keepdims=True)
        return jnp.concatenate([mean, squares], axis=-1)


class Total:
    """A reduction over the whole input, joined from the tiles' shares on the host in float64."""

    def __init__(self, step: Step, source: Step) -> None:
        self.step, self.how = step, step.option("how", "sum")
        self.axes = step.option("axes", range(1, len(source.shape) - 1))
        self.count = math.prod(source.shape[axis] for axis in self.axes)
        self.total = np.full(step.shape, {"max": -np.inf, "min": np.inf}.get(self.how, 0.0))

    def add(self, region: Sequence[slice], share: np.ndarray) -> None:
        """Take the share of the tile that owns `region` of the reduced map."""
        share = share.astype(np.float64)
        if self.step.op is moments:
            count = math.prod(part.stop - part.start for part in region)
            mean, squares = np.split(share, 2, axis=-1)
            share = np.concatenate([count * mean, squares + count * mean**2], axis=-1)
        place = [slice(None) if axis in self.axes else part for axis, part in enumerate(region, 1)]
        total = self.total[:, *place]
        join = {"max": np.maximum, "min": np.minimum}.get(self.how, np.add)
        join(total, share[tuple(map(slice, total.shape))], out=total)

    def result(self) -> np.ndarray:
        total = (
            self.total / self.count if self.step.op is moments or self.how == "mean" else self.total
        )
        if self.step.op is moments:
            mean, power = np.split(total, 2, axis=-1)
            total = np.concatenate([mean, np.maximum(power - mean**2, 0)], axis=-1)
        return total.astype(self.step.dtype)
