"""A transform that makes one program serve inputs of many sizes, each with exactly its own answer.

The program is compiled for a padded size. Every map holds its true rows first, and then padding,
which no stencil reads and no statistic counts. The true sizes, and the row tables of resizes and
crops, are further tensors of the program: its *sizing*.

The sizing is read from the network's graph at the true size, and that graph must have the same
`form` as the program's. So nothing is assumed of how a network depends on its input's size: one
that divides by its height has another form at each height, and shares nothing.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxseg._utils import private_jax
from jaxseg.engine.problem import Problem, Spec, spec_of
from jaxseg.engine.trace import Traced, is_float, trace
from jaxseg.graph.fingerprint import fingerprint
from jaxseg.graph.graph import Arrays, Value
from jaxseg.graph.locality import FINITE_FILL, Local, Locality, Padded, Size
from jaxseg.ops.numerics import keeping_64_bits
from jaxseg.ops.row_tables import keeping_row_tables, pick
from jaxseg.sharding.annotate import counts_on

# A program's tensors that tell it the true size, by name. Their first axis is over the examples,
# or has length 1 if all the examples have one size.
Sizing = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Outline:
    """A graph at one size, traced so that it can be compared with those at other sizes.

    An ordinary trace drops a pad or a crop that changes nothing at its size. This one keeps them.
    """

    traced: Traced

    @property
    def values(self) -> Sequence[Value]:
        return self.traced.graph.values

    @property
    def size(self) -> Size:
        return self.values[0].shape[1:-1]

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [self.values[n].shape for n in jax.tree.leaves(self.traced.graph.outputs[0])]

    @cached_property
    def paddable_ops(self) -> dict[int, Locality]:
        """The ops that can run on padded maps, by the numbers of their values."""
        rank = len(self.values[0].shape)
        return {
            number: value.locality
            for number, value in enumerate(self.values)
            if value.locality
            and value.locality.can_be_padded
            and all(len(self.values[n].shape) == rank for n in value.maps)
        }

    @cached_property
    def paddable_values(self) -> set[int]:
        """The maps that only such ops make and read, and which may therefore hold padding."""
        graph = self.traced.graph
        numbers = {*graph.inputs, *self.paddable_ops} - set(jax.tree.leaves(graph.outputs[1]))
        for number, value in enumerate(self.values):
            numbers -= set(value.others if number in self.paddable_ops else value.inputs)
        return numbers

    @cached_property
    def form(self) -> Hashable:
        """All that a program fixes, which is everything but the extents of those maps."""
        preparation = private_jax.as_data(self.traced.preparation)
        outputs, structure = jax.tree.flatten(self.traced.graph.outputs)
        parts: list[Hashable] = [fingerprint(preparation), tuple(outputs), structure]
        for number, value in enumerate(self.values):
            shape = value.shape
            options = value.options
            if number in self.paddable_values:
                # An extent of 1 is broadcast, so it cannot be padded.
                shape = (shape[0], *(min(n, 2) for n in shape[1:-1]), shape[-1])
            if number in self.paddable_ops:
                options = self.paddable_ops[number].form(options)
            parts.append((value.op, shape, value.dtype, fingerprint((value.args, options))))
        return tuple(parts)

    def can_hold(self, other: "Outline") -> bool:
        """Whether another outline has this one's form, with no map that is larger."""
        if other.form != self.form:
            return False
        pairs = zip(other.values, self.values, strict=True)
        return all(n <= room for a, b in pairs for n, room in zip(a.shape, b.shape, strict=True))


def outline_of(problem: Problem) -> Outline | None:
    """None if the problem has no graph, or its network does not take its size."""
    if problem.no_graph:
        return None
    try:
        with keeping_row_tables():
            return Outline(trace(problem))
    except Exception:  # The problem then gets a program of its own, which raises any real mistake.
        return None


class PaddedGraph:
    """The graph of `largest`, which can also run the smaller inputs of the same form.

    Args:
        largest: The outline at the padded size.
        samples: Outlines at some true sizes. The program has room for their row tables.
        mesh: The size of each axis over which the program splits its maps.
    """

    def __init__(
        self, largest: Outline, samples: Sequence[Outline], mesh: Mapping[str, int]
    ) -> None:
        self.largest = largest
        self.samples = samples
        values = largest.values
        self._layouts = {
            number: locality.table_layout(
                [outline.values[number].options for outline in (largest, *samples)],
                values[values[number].maps[0]].shape,
                counts_on(mesh, len(values[0].shape)),
            )
            for number, locality in largest.paddable_ops.items()
        }

    def sizing(self, outline: Outline) -> Sizing | None:
        """What the program must be told of a true size. None if it cannot serve that size."""
        if not self.largest.can_hold(outline):
            return None
        tree = self._sizing_tree(outline)
        if any(tables is None for tables in tree["tables"].values()):
            return None
        arrays = map(np.asarray, jax.tree.leaves(tree))
        narrowed = (a.astype(jax.dtypes.canonicalize_dtype(a.dtype)) for a in arrays)
        return {f"<sizing {position}>": array[None] for position, array in enumerate(narrowed)}

    def _sizing_tree(self, outline: Outline) -> dict[str, Any]:
        """The true spatial size of each value that may be padded, and each op's tables."""
        values = outline.values
        rank = len(values[0].shape)
        extents = [v.shape[1:-1] if len(v.shape) == rank else outline.size for v in values]
        tables = {
            number: locality.tables(
                values[number].options, extents[values[number].maps[0]], self._layouts[number]
            )
            for number, locality in outline.paddable_ops.items()
        }
        return {"extents": np.array(extents, np.int32), "tables": tables}

    def as_problem(self, mesh: Mesh, examples: int) -> Problem:
        """The problem at the padded size, whose further tensors are a sizing.

        Args:
            mesh: The mesh to run it on.
            examples: 1 if the examples of a batch have one size, or else how many there are.
        """
        traced = self.largest.traced
        sizing = self.sizing(self.samples[0])
        assert sizing is not None
        structure = jax.tree.structure(self._sizing_tree(self.samples[0]))

        def function(tensors: dict[str, Any], *maps: jax.Array) -> tuple[Any, Any]:
            tree = jax.tree.unflatten(structure, [tensors[name] for name in sizing])

            def apply(number: int, arrays: Arrays) -> jax.Array:
                if number not in self._layouts:
                    return traced.graph.values[number].run(arrays)
                return self._run_op(number, arrays, tree["extents"], tree["tables"][number])

            return traced.graph.run(maps, traced.numbered_constants(tensors).values(), apply)

        specs = {name: Spec((examples, *a.shape[1:]), a.dtype) for name, a in sizing.items()}
        return replace(
            traced.problem,
            function=function,
            tensors={**traced.problem.tensors, **specs},
            maps=[spec_of(self.largest.values[number]) for number in traced.graph.inputs],
            fixed_mesh=mesh,
            no_graph="it takes the true sizes as inputs",
            digest=None,
        )

    def _run_op(self, number: int, arrays: Arrays, extents: jax.Array, tables: Any) -> jax.Array:
        """Run one op on padded maps, for every example at its own size."""
        value = self.largest.values[number]
        maps = _at_one_size([arrays[source] for source in value.maps])
        # The true size of the op's first map and of its result: `(examples, 2, spatial axes)`.
        extents = jnp.stack([extents[:, value.maps[0]], extents[:, number]], axis=1)

        def run(maps: Sequence[jax.Array], extents: jax.Array, tables: Any) -> jax.Array:
            source = Padded(extents[0], self._layouts[number], tables)
            result = Padded(extents[1], None, None)
            return self._with_finite_padding(value, arrays, maps, source, result)

        with keeping_64_bits([array for array in maps if not isinstance(array, np.ndarray)]):
            if len(extents) == 1 or value.shape[0] == 1:
                return run(maps, *jax.tree.map(lambda array: array[0], (extents, tables)))
            if jax.tree.leaves(tables):
                return jax.vmap(run)([x[:, None] for x in maps], extents, tables)[:, 0]
            # Along each axis, the examples' extents broadcast against a map.
            by_axis = jnp.moveaxis(extents, 0, -1)
            return run(maps, jnp.expand_dims(by_axis, range(3, len(value.shape) + 2)), tables)

    def _with_finite_padding(
        self,
        value: Value,
        arrays: Arrays,
        maps: Sequence[jax.Array],
        source: Padded,
        result: Padded,
    ) -> jax.Array:
        """Run an op. If it gets a gradient, it reads padding as `FINITE_FILL`.

        Padding has a cotangent of zero, but zero times infinity is NaN, and a max pool leaves -inf.
        """
        locality = value.locality
        assert locality is not None
        call = value.bound(arrays)
        if not self.largest.traced.problem.has_backward:
            return locality.on_padded(call, maps, value.options, source)
        # A pointwise op's maps may be broadcast, so it is the result that has their true size.
        padded = result if type(locality) is Local else source
        batch = max(map(len, maps))
        maps = [_finite(x, padded) if len(x) == batch else x for x in maps]
        activation = value.options.get("after")
        if activation is None:
            return locality.on_padded(call, maps, value.options, source)
        y = locality.on_padded(call, maps, {**value.options, "after": None}, source)
        return activation(_finite(y, result))


def _finite(x: jax.Array, padded: Padded) -> jax.Array:
    has_padding = isinstance(x, jax.Array) and max(x.shape[1:-1]) > 1
    return padded.masked(x, FINITE_FILL) if has_padding and is_float(x.dtype) else x


def _at_one_size(maps: Sequence[jax.Array]) -> list[jax.Array]:
    """Crop the maps that one op reads to their `common_size`. That cuts off only padding."""
    size = common_size([x.shape[1:-1] for x in maps])

    def cropped(x: jax.Array) -> jax.Array:
        for axis, extent in enumerate(size, start=1):
            x = pick(x, axis, np.arange(min(extent, x.shape[axis])))
        return x

    return list(map(cropped, maps))


def common_size(sizes: Sequence[Size]) -> Size:
    """Along each axis, the least extent that is not broadcast."""
    return tuple(min((n for n in axis if n > 1), default=1) for axis in zip(*sizes, strict=True))


def stacked(sizings: Sequence[Sizing]) -> Sizing:
    """The sizing of several examples together."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *sizings)
