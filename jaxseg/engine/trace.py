"""Tracing: recording a problem's function as a graph of ops, without computing anything.

Tiles, programs for many sizes and estimates of memory are all made from that graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Var

from jaxseg.engine.problem import Problem
from jaxseg.graph.graph import Arrays, Graph
from jaxseg.graph.placeholder import Placeholder, recording_gradients
from jaxseg.ops.rewrites import emit


@dataclass(frozen=True, eq=False)
class Traced:
    """A problem's graph, whose outputs are the function's `(outputs, extras)`.

    Attributes:
        preparation: How the graph's constants are made from the tensors, as when a batch norm is
            folded into a convolution's weight.
    """

    problem: Problem
    graph: Graph
    preparation: ClosedJaxpr

    def constants(self, tensors: Mapping[str, Any]) -> Arrays:
        """Inside jit, the graph's constants, made from the unpacked tensors."""
        leaves = jax.tree.leaves({name: tensors[name] for name in self.problem.tensors})
        arrays = jax.core.eval_jaxpr(self.preparation.jaxpr, self.preparation.consts, *leaves)
        return dict(zip(self.graph.constants, arrays, strict=True))

    @cached_property
    def varied(self) -> set[int]:
        """The values that get a gradient: those that depend on a trained tensor or a varied map."""
        varied = {*self.problem.varied_maps, *self._varied_constants()}
        for number, value in enumerate(self.graph.values):
            if is_float(value.dtype) and not varied.isdisjoint(value.inputs):
                varied.add(number)
        return varied

    def _varied_constants(self) -> list[int]:
        jaxpr = self.preparation.jaxpr
        structure = jax.tree.structure(self.problem.unpacked_specs())
        variables = jax.tree.unflatten(structure, jaxpr.invars)
        reached = set(jax.tree.leaves([variables[name] for name in self.problem.trained]))
        for equation in jaxpr.eqns:
            if any(isinstance(var, Var) and var in reached for var in equation.invars):
                reached.update(equation.outvars)
        return [
            number
            for number, var in zip(self.graph.constants, jaxpr.outvars, strict=True)
            if is_float(self.graph.values[number].dtype) and isinstance(var, Var) and var in reached
        ]


def trace(problem: Problem) -> Traced:
    """Call a problem's function on placeholders for its maps, and on abstract tensors."""
    graphs = []

    def record(tensors: dict[str, Any]) -> list[jax.Array]:
        graph, constants = emit(partial(problem.function, tensors), *problem.maps)
        graphs.append(graph)
        return constants

    with problem.runtime.tracing(mesh=None), recording_gradients(problem.has_backward):
        preparation = jax.make_jaxpr(record)(problem.unpacked_specs())
    return Traced(problem, graphs[0], preparation)


def with_rewrites(problem: Problem) -> Problem:
    """The problem whose whole program runs its graph too, with norms folded and activations fused.

    Tiles and padded programs are made from the graph anyway.
    """
    if problem.no_graph:
        return problem

    def function(tensors: dict[str, Any], *maps: jax.Array) -> tuple[Any, Any]:
        network = partial(problem.function, tensors)
        if isinstance(maps[0], Placeholder):
            return network(*maps)
        try:
            graph, constants = emit(network, *maps)
        except Exception:  # A layer of the user's own may need real arrays, or raises again.
            return network(*maps)
        return graph.run(maps, constants)

    return replace(problem, function=function)


def is_float(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, np.inexact)
