"""The part of a tiled function that runs whole, after its passes.

Some outputs are no maps, such as a loss or a norm's running statistics. They are computed from what
the passes leave on the host, which is usually a few reductions. Going backward, this part comes
first, and a last step takes the gradients of the graph's constants back to the trained tensors.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxseg.engine.executable import Executable, compile_sharded
from jaxseg.engine.problem import Tensors, spec_of
from jaxseg.engine.tiled.spans import reductions_of, tiled_values
from jaxseg.engine.trace import Traced
from jaxseg.graph.graph import Arrays
from jaxseg.sharding import transfer


class Epilogue:
    """Divides a graph between the passes and itself, and compiles its own programs.

    Attributes:
        tiled_graph: The graph for the passes. Its outputs are what they must leave on the host.
        maps: The values that are computed a tile at a time.
        targets: The outputs and extras that the epilogue computes.
        executables: Those of its three programs that have any work.
    """

    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        graph = traced.graph
        self.maps = tiled_values(graph)
        from_tiles = self.maps | reductions_of(graph, self.maps)
        results = set(graph.results)
        self.targets = sorted(results - from_tiles)

        needed = set(self.targets)
        for number in reversed(range(len(graph.values))):
            if number in needed and number not in from_tiles:
                needed.update(graph.values[number].inputs)
        self._from_host = sorted(needed & from_tiles)
        self._constants = sorted(needed.intersection(graph.constants))
        self._computed = sorted(needed.difference(from_tiles, graph.constants))
        self.tiled_graph = replace(
            graph, outputs=sorted({*self._from_host, *(results & from_tiles)})
        )

        self._varied_outputs = sorted(
            traced.varied.intersection(self.targets, jax.tree.leaves(graph.outputs[0]))
        )
        self._varied_constants = sorted(traced.varied.intersection(graph.constants))
        self.executables: list[Executable] = []
        if self.targets:
            self._forward = self._compile(self._trace_forward, self._from_host)
        if self._varied_outputs:
            self._backward = self._compile(
                self._trace_backward, self._from_host, self._varied_outputs
            )
        if traced.problem.trained:
            self._to_tensors = self._compile(self._trace_to_tensors, self._varied_constants)

    @property
    def has_rule_for_whole_maps(self) -> bool:
        """Whether every tile would apply a user's gradient rule to its own part of a cotangent."""
        graph = self._traced.graph
        read = set(self.tiled_graph.results)
        for number in reversed(range(len(graph.values))):
            if number in read:
                read.update(graph.values[number].inputs)
        whole = read.intersection(self._traced.varied) - self.maps
        return any(graph.values[number].needs_whole_cotangent for number in whole)

    def forward(self, tensors: Tensors, on_host: Arrays) -> Arrays:
        """Compute the targets."""
        if not self.targets:
            return {}
        return transfer.to_host(self._forward(tensors, self._select(on_host, self._from_host)))

    def backward(self, tensors: Tensors, on_host: Arrays, cotangents: Arrays) -> Arrays:
        """The gradients of the varied values that it reads, from the cotangents of its outputs."""
        if not self._varied_outputs:
            return {}
        given = self._select(on_host, self._from_host)
        cotangents = self._select(cotangents, self._varied_outputs)
        return transfer.to_host(self._backward(tensors, given, cotangents))

    def to_tensors(self, tensors: Tensors, cotangents: Arrays) -> Tensors:
        """The gradients of the trained tensors, from the cotangents of the varied constants."""
        if not self._traced.problem.trained:
            return {}
        cotangents = self._select(cotangents, self._varied_constants)
        return transfer.to_host(self._to_tensors(tensors, cotangents))

    def _select(self, arrays: Arrays, numbers: Collection[int]) -> Arrays:
        """Some of the host's arrays, in their values' own types. A cotangent's may be wider."""
        values = self._traced.graph.values
        return {number: np.asarray(arrays[number], values[number].dtype) for number in numbers}

    def _compile(self, function: Callable[..., Any], *groups: Collection[int]) -> Executable:
        """`function(tensors, *arrays)`, where each group of values is one dict of arrays."""
        problem = self._traced.problem
        values = self._traced.graph.values

        def spec(number: int) -> Any:
            value = values[number]
            return (
                transfer.split_spec(value, problem.mesh) if number in self.maps else spec_of(value)
            )

        arguments = dict(problem.tensors), *({n: spec(n) for n in group} for group in groups)
        executable = compile_sharded(function, arguments, problem.runtime, problem.mesh)
        executable.extra_bytes = problem.reserved
        self.executables.append(executable)
        return executable

    def _evaluate(self, arrays: Arrays, wanted: Collection[int]) -> Arrays:
        arrays = self._traced.graph.evaluate(arrays, self._computed)
        return {number: arrays[number] for number in wanted}

    def _constants_from(self, tensors: dict[str, jax.Array]) -> Arrays:
        return self._traced.numbered_constants(self._traced.problem.unpacked(tensors))

    def _trace_forward(self, tensors: dict[str, jax.Array], given: Arrays) -> Arrays:
        return self._evaluate(self._constants_from(tensors) | given, self.targets)

    def _trace_backward(
        self, tensors: dict[str, jax.Array], given: Arrays, cotangents: Arrays
    ) -> Arrays:
        arrays = self._constants_from(tensors) | given
        sources = self._traced.varied.intersection([*self._from_host, *self._constants])
        _, vjp = jax.vjp(
            lambda varied: self._evaluate(arrays | varied, cotangents),
            {number: arrays[number] for number in sources},
        )
        (gradients,) = vjp(cotangents)
        return {n: transfer.split_result(g) if n in self.maps else g for n, g in gradients.items()}

    def _trace_to_tensors(
        self, tensors: dict[str, jax.Array], cotangents: Arrays
    ) -> dict[str, jax.Array]:
        problem = self._traced.problem
        unpacked = problem.unpacked(tensors)

        def varied_constants(trained: dict[str, Any]) -> Arrays:
            constants = self._traced.numbered_constants(unpacked | trained)
            return {number: constants[number] for number in cotangents}

        _, vjp = jax.vjp(varied_constants, {name: unpacked[name] for name in problem.trained})
        return problem.repacked(vjp(cotangents)[0])
