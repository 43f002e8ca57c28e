"""A function of a batch whose examples are padded to one size, as if none of them were.

Their true sizes are arguments of the program, as in `inference.padded`. So padding reaches no
window and no statistic, and a few programs serve every size.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxseg._utils import private_jax
from jaxseg.engine.padded import Outline, PaddedGraph, Sizing, stacked
from jaxseg.engine.runtime import Runtime
from jaxseg.engine.tiled.program import recorded
from jaxseg.engine.whole import Problem
from jaxseg.errors import JaxsegError
from jaxseg.graph.fingerprint import fingerprint
from jaxseg.graph.placeholder import recording_gradients
from jaxseg.ops.row_tables import keeping_row_tables
from jaxseg.sharding.annotate import replicate
from jaxseg.training import batch
from jaxseg.training.batch import Part, Size
from jaxseg.training.network import Tensors


class RaggedFunction:
    """`function(tensors, part, flat)`, for parts that are padded to the shapes of `part`.

    Attributes:
        version: It grows when sizes come that need a program with more room for their tables.
    """

    def __init__(
        self, function: Callable[..., Any], tensors: Tensors, part: Part, runtime: Runtime
    ) -> None:
        self._function = function
        self._tensors = tensors
        self._part = part
        self._runtime = runtime
        # Each example has tables of its own, so the devices split space and not the batch.
        self.mesh: Mesh = runtime.mesh_for((1, *batch.image(part).shape[1:]))
        self.size: Size = batch.image(part).shape[1:-1]
        self._outline = lru_cache(maxsize=8)(self._new_outline)
        self._samples = [self._outline(self.size)]
        self._graph = PaddedGraph(self._samples, self.mesh.shape)
        self._sizings: dict[Size, Sizing | None] = {}
        self.version = 0

    def sizing(self, sizes: Sequence[Size]) -> Sizing | None:
        """What to tell the program of its examples. None if it cannot serve one of them."""
        while unknown := [size for size in sizes if size not in self._sizings]:
            self._sizings[unknown[0]] = self._new_sizing(unknown[0])
        found = [self._sizings[size] for size in sizes]
        return None if any(each is None for each in found) else stacked(found)

    def __call__(self, tensors: Tensors, part: Part, sizing: Sizing) -> Any:
        weights = [replicate(tensors[name]) for name in self._tensors]
        with recording_gradients(True):
            return self._graph.run(weights, jax.tree.leaves(part), sizing)

    def _new_sizing(self, size: Size) -> Sizing | None:
        try:
            outline = self._outline(size)
        except JaxsegError:  # It is too small for the network, or has no graph.
            return None
        if (found := self._graph.sizing(outline)) is None and self._graph.could_hold(outline):
            roomier = PaddedGraph([*self._samples, outline], self.mesh.shape)
            if (found := roomier.sizing(outline)) is not None:
                self._samples.append(outline)
                self._graph = roomier
                self._sizings = {}
                self.version = self.version + 1
        return found

    def _new_outline(self, size: Size) -> Outline:
        part = batch.cropped(batch.blanks(self._part), size)
        flat = batch.flat(part)

        def of_maps(tensors: Tensors, *maps: np.ndarray) -> Any:
            return self._function(tensors, batch.joined(part, {}, maps), flat), ()

        problem = Problem(of_maps, self._tensors, batch.split(part)[1], trained=list(self._tensors))
        with keeping_row_tables():
            traced, preparation = recorded(problem, self._runtime)
        graph = replace(traced.graph, outputs=traced.graph.outputs[0])
        return Outline(replace(traced, graph=graph), fingerprint(private_jax.as_data(preparation)))
