"""The parts of a tiled function that run whole: what follows its passes, and what precedes them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxseg.engine.runtime import Runtime
from jaxseg.engine.tiled.backward import Arrays
from jaxseg.engine.tiled.compiled_pass import Traced
from jaxseg.engine.weights import Weights
from jaxseg.graph.graph import Graph
from jaxseg.sharding import transfer


class Tail:
    """Computes `targets` from the weights and from what the passes leave on the host.

    Running statistics are such targets, and so is a loss.

    Attributes:
        given: What it reads from the host. Maps among them are split over the mesh.
        constants: What it makes from the weights.
    """

    def __init__(self, graph: Graph, targets: Sequence[int], from_tiles: Collection[int]) -> None:
        self.graph = graph
        self.targets = targets
        needed = set(targets)
        for number in reversed(range(len(graph.values))):
            if number in needed and number not in from_tiles:
                needed.update(graph.values[number].inputs)
        self.given = sorted(needed.intersection(from_tiles))
        own = sorted(needed.difference(from_tiles))
        self.constants = [number for number in own if not graph.values[number].op]
        self._computed = [number for number in own if graph.values[number].op]

    def __call__(self, arrays: Arrays) -> Arrays:
        arrays = dict(arrays)
        for number in self._computed:
            arrays[number] = self.graph.values[number].run(arrays)
        return {number: arrays[number] for number in self.targets}

    def pull_back(self, varied: Collection[int], arrays: Arrays, cotangents: Arrays) -> Arrays:
        """The cotangents of the varied values that it reads, from those of some targets."""

        def results(some: Arrays) -> Arrays:
            found = self(arrays | some)
            return {number: found[number] for number in cotangents}

        some = {n: arrays[n] for n in (*self.given, *self.constants) if n in varied}
        return jax.vjp(results, some)[1](cotangents)[0]


class WholePart:
    """`work(weights, *arrays)`, compiled. Each argument is a dict of values from the host."""

    def __init__(
        self,
        work: Callable[..., Any],
        traced: Traced,
        arguments: Sequence[dict[int, jax.ShapeDtypeStruct]],
        maps: Collection[int],
        runtime: Runtime,
    ) -> None:
        self._values = traced.graph.values
        self._maps = maps
        self._mesh: Mesh = runtime.mesh_for(self._values[0].shape)

        def program(weights: Sequence[jax.Array], *given: Arrays) -> Arrays:
            found = work(weights, *({n: self._trimmed(n, a) for n, a in g.items()} for g in given))
            return {n: transfer.pad(a) if n in maps else a for n, a in found.items()}

        blanks = [{n: self._blank(n, shape) for n, shape in each.items()} for each in arguments]
        jitted = jax.jit(program, keep_unused=True)
        self.executable = runtime.lower(
            jitted, (traced.weights.shapes(self._mesh), *blanks), self._mesh
        )
        self._blanks = blanks

    def __call__(self, weights: Weights, *arguments: Arrays) -> Arrays:
        placed = [
            {n: self._placed(n, np.asarray(arrays[n], blank.dtype)) for n, blank in blanks.items()}
            for arrays, blanks in zip(arguments, self._blanks, strict=True)
        ]
        found = self.executable.compiled(weights.on(self._mesh), *placed)
        return {
            n: transfer.fetch(a, self._values[n].shape if n in self._maps else None)
            for n, a in found.items()
        }

    def _blank(self, number: int, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        describe = transfer.padded if number in self._maps else transfer.whole
        return describe(like.shape, like.dtype, self._mesh)

    def _placed(self, number: int, array: np.ndarray) -> jax.Array:
        return (transfer.place if number in self._maps else transfer.replicated)(array, self._mesh)

    def _trimmed(self, number: int, array: jax.Array) -> jax.Array:
        return transfer.trim(array, self._values[number].shape) if number in self._maps else array
