"""One program for inputs of many sizes, each of which gets exactly its own answer.

The program is compiled for a padded size. Every map holds its true rows first, and then junk, which
no window reads and no statistic counts. The true sizes, and the tables of resizes and paddings, are
arguments. They are read from the network's graph at the true size, and that graph must have the
program's `form`: so nothing is assumed of how a network depends on its input's size.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg.engine.runtime import Executable, Runtime
from jaxseg.engine.tiled.compiled_pass import Traced
from jaxseg.graph.fingerprint import fingerprint
from jaxseg.graph.graph import Value
from jaxseg.graph.locality import Local, Locality, Padded
from jaxseg.graph.placeholder import recording_gradients
from jaxseg.ops.numerics import keeping_64_bits
from jaxseg.sharding import transfer
from jaxseg.sharding.annotate import counts_on
from jaxseg.sharding.halo import on_each_device
from jaxseg.sharding.mesh import make_mesh

# The spatial size of each op's first map, and each op's tables.
Sizing = tuple[np.ndarray, list[Any]]


@dataclass(frozen=True, eq=False)
class Outline:
    """A network at one size, with even the row maps that change nothing there.

    Attributes:
        preparation: The fingerprint of how the constants are made from the weights.
    """

    traced: Traced
    preparation: Hashable

    @property
    def values(self) -> Sequence[Value]:
        return self.traced.graph.values

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.values[self.traced.graph.outputs].shape

    @cached_property
    def elastic(self) -> dict[int, Locality]:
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
    def form(self) -> Hashable:
        """All that a program fixes: everything but the extents of maps that only such ops read."""
        stretching = {*self.traced.graph.inputs, *self.elastic}
        for number, value in enumerate(self.values):
            stretching -= set(value.others if number in self.elastic else value.inputs)
        parts: list[Hashable] = [self.preparation, fingerprint(self.traced.graph.outputs)]
        for number, value in enumerate(self.values):
            shape = value.shape
            options = value.options
            if number in stretching:  # An extent of 1 is broadcast, so it cannot be padded.
                shape = (shape[0], *(min(n, 2) for n in shape[1:-1]), shape[-1])
            if number in self.elastic:
                options = self.elastic[number].form(options)
            parts.append((value.op, shape, value.dtype, fingerprint((value.args, options))))
        return tuple(parts)


class PaddedGraph:
    """The graph of `samples[0]`, with room for the tables of the other samples on a mesh."""

    def __init__(self, samples: Sequence[Outline], mesh: Mapping[str, int]) -> None:
        self._outline = samples[0]
        values = samples[0].values
        self._layouts = {
            number: locality.table_layout(
                [sample.values[number].options for sample in samples],
                values[values[number].maps[0]].shape,
                counts_on(mesh, len(values[0].shape)),
            )
            for number, locality in self._outline.elastic.items()
        }

    def could_hold(self, outline: Outline) -> bool:
        """Whether it is the same graph, with no map that is larger."""
        if outline.form != self._outline.form:
            return False
        pairs = zip(outline.values, self._outline.values, strict=True)
        return all(n <= room for a, b in pairs for n, room in zip(a.shape, b.shape, strict=True))

    def sizing(self, outline: Outline) -> Sizing | None:
        """What `run` must know of an input's size. None if it cannot serve that size."""
        if not self.could_hold(outline):
            return None
        extents = []
        tables = []
        for number, locality in outline.elastic.items():
            value = outline.values[number]
            extents.append(outline.values[value.maps[0]].shape[1:-1])
            tables.append(locality.tables(value.options, extents[-1], self._layouts[number]))
        is_served = all(found is not None for found in tables)
        return (np.array(extents, np.int32), tables) if is_served else None

    def run(self, weights: Sequence[jax.Array], inputs: Sequence[jax.Array], sizing: Sizing) -> Any:
        """`sizing` is stacked: one for the whole batch, or one for each example."""
        traced = self._outline.traced
        extents, tables = sizing
        arrays = dict(enumerate(traced.constants(weights), start=1))
        arrays |= zip(traced.graph.inputs, inputs, strict=True)
        places = {number: place for place, number in enumerate(self._layouts)}
        for number, value in enumerate(traced.graph.values):
            if (place := places.get(number)) is not None:
                padded = Padded(
                    jnp.asarray(extents[:, place]), self._layouts[number], tables[place]
                )
                arrays[number] = _on_padded(value, arrays, padded)
            elif value.op:
                arrays[number] = value.run(arrays)
        return jax.tree.map(arrays.__getitem__, traced.graph.outputs)


def _on_padded(value: Value, arrays: dict[int, jax.Array], stack: Padded) -> jax.Array:
    """The extents and tables of `stack` have a first axis of 1, or one as long as the batch."""
    locality = value.locality
    call = value.bound(arrays)
    maps = [arrays[n] for n in value.maps]
    assert locality is not None

    def run(maps: Sequence[jax.Array], extents: jax.Array, tables: Any) -> jax.Array:
        padded = Padded(extents, stack.layout, tables)
        if recording_gradients.value and type(locality) is Local:
            maps = [_harmless(x, padded) if x.shape[:-1] == maps[0].shape[:-1] else x for x in maps]
        return locality.on_padded(call, maps, value.options, padded)

    with keeping_64_bits([array for array in maps if not isinstance(array, np.ndarray)]):
        if len(stack.extents) == 1 or len(maps[0]) == 1:
            return run(maps, *jax.tree.map(lambda a: a[0], (stack.extents, stack.tables)))
        if jax.tree.leaves(stack.tables):
            return jax.vmap(run)([x[:, None] for x in maps], stack.extents, stack.tables)[:, 0]
        # Along each axis, the examples' extents broadcast against a map.
        extents = jnp.expand_dims(stack.extents.T, range(2, maps[0].ndim + 1))
        return run(maps, extents, stack.tables)


def _harmless(x: jax.Array, padded: Padded) -> jax.Array:
    """Junk has no cotangent, but 0 times the slope of a root at 0 is NaN."""
    is_varied = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
    return padded.masked(x, 0.5) if is_varied and min(x.shape[1:-1]) > 1 else x


class PaddedProgram:
    """A program at the size of `samples[0]`, with room for the tables of the other samples.

    It splits one input over the mesh or, with `one_each`, gives each device an input of its own.
    """

    def __init__(self, samples: Sequence[Outline], runtime: Runtime, one_each: bool) -> None:
        self.outline = samples[0]
        self.one_each = one_each
        self._runtime = runtime
        x = self.outline.values[0]
        devices = runtime.devices
        self.size = x.shape[1:-1]
        # Made for one size alone, it needs no masks.
        self._is_snug = all(sample.values[0].shape == x.shape for sample in samples)
        self.inputs = len(devices) if one_each else 1
        self._mesh: Mesh = (
            make_mesh(batch=len(devices), devices=devices)
            if one_each
            else runtime.mesh_for(x.shape)
        )
        self._graph = PaddedGraph(samples, {} if one_each else self._mesh.shape)
        self._x = transfer.padded((self.inputs * x.shape[0], *x.shape[1:]), x.dtype, self._mesh)

    def sizing(self, outline: Outline) -> Sizing | None:
        """What to tell the program of an input's size. None if it cannot serve that size."""
        if self._is_snug and outline.values[0].shape[1:-1] != self.size:
            return None
        return self._graph.sizing(outline)

    @cached_property
    def executable(self) -> Executable:
        weights = self.outline.traced.weights
        mesh = self._mesh
        shape = self.outline.values[0].shape

        def split(weights: Sequence[jax.Array], given: tuple[jax.Array, Sizing]) -> jax.Array:
            return transfer.pad(self._forward(weights, transfer.trim(given[0], shape), given[1]))

        sharding = NamedSharding(mesh, PartitionSpec("batch") if self.one_each else PartitionSpec())
        sizing = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(
                a.shape, jax.dtypes.canonicalize_dtype(a.dtype), sharding=sharding
            ),
            stacked([self.sizing(self.outline)] * self.inputs),
        )
        with jax.set_mesh(mesh):
            jitted = jax.jit(on_each_device(split) if self.one_each else split, keep_unused=True)
        return self._runtime.lower(jitted, (weights.shapes(mesh), (self._x, sizing)), mesh)

    def _forward(self, weights: Sequence[jax.Array], x: jax.Array, sizing: Sizing) -> jax.Array:
        traced = self.outline.traced
        if self._is_snug:
            return traced.graph.run(x, traced.constants(weights))
        return self._graph.run(weights, [x], sizing)

    def __call__(self, inputs: Sequence[tuple[np.ndarray, Outline]]) -> list[np.ndarray]:
        """The results of up to `self.inputs` inputs, whose sizes it must serve."""
        batch = len(inputs[0][0])
        mesh = self._mesh
        padded = transfer.aligned_zeros(self._x.shape, self._x.dtype)
        for i, (x, _) in enumerate(inputs):
            padded[i * batch :][tuple(map(slice, x.shape))] = x
        sizings = [self.sizing(outline) for _, outline in inputs]
        sizing = stacked(sizings + sizings[-1:] * (self.inputs - len(inputs)))
        if self.one_each:
            sizing = jax.tree.map(lambda array: transfer.place(array, mesh), sizing)
        else:
            sizing = transfer.replicated(sizing, mesh)
        weights = self.outline.traced.weights.on(mesh)
        y = self.executable.compiled(weights, (transfer.place(padded, mesh), sizing))
        shapes = [outline.output_shape for _, outline in inputs]
        if not self.one_each:
            return [transfer.fetch(y, shapes[0])]
        parts = zip(np.split(transfer.fetch(y), self.inputs), shapes, strict=False)
        return [part[tuple(map(slice, shape))].copy() for part, shape in parts]


def stacked(sizings: Sequence[Sizing | None]) -> Sizing:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *sizings)
