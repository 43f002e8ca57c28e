"""Tracing: recording a problem's function as a graph of ops, without computing anything.

Tiles, programs for many sizes and estimates of memory are all made from that graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from jaxseg.engine.problem import Problem
from jaxseg.graph.graph import Arrays
from jaxseg.ops.emit import GraphFunction


@dataclass(frozen=True, eq=False)
class Traced(GraphFunction):
    """A problem's graph, whose outputs are the function's `(outputs, extras)`."""

    problem: Problem

    def numbered_constants(self, tensors: Mapping[str, Any]) -> Arrays:
        """Inside jit, the graph's constants, made from the unpacked tensors."""
        arrays = self.constants({name: tensors[name] for name in self.problem.tensors})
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
    """Record a problem's function on abstract tensors and maps."""
    with problem.runtime.tracing(mesh=None):
        recorded = GraphFunction.of(problem.function, problem.unpacked_specs(), problem.maps)
    return Traced(recorded.graph, recorded.preparation, problem)


def is_float(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, np.inexact)
