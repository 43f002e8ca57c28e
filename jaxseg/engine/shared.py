"""A program that inputs of several sizes share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxseg.engine.choose import Builder, Choice
from jaxseg.engine.estimate import Estimate
from jaxseg.engine.padded import Outline, PaddedGraph, Sizing
from jaxseg.engine.problem import Problem, Spec
from jaxseg.engine.workload import Workload
from jaxseg.sharding.halo import on_each_device
from jaxseg.sharding.mesh import make_mesh


class SharedProgram:
    """It is always a whole program: tiles are planned for one size.

    Args:
        largest: The outline at the padded size.
        samples: Outlines at sizes that it should serve.
        builder: Makes its candidates.
        lanes: 1 to split each input over the mesh. Otherwise the number of devices, each of which
            then runs an input of its own. Small images are quicker that way.
        examples: 1 if the examples of a batch have one size, or else how many there are.
    """

    def __init__(
        self,
        largest: Outline,
        samples: Sequence[Outline],
        builder: Builder,
        lanes: int = 1,
        examples: int = 1,
    ) -> None:
        problem = largest.traced.problem
        self.family = problem.family
        # It stands for this program in keys, which would otherwise keep the program alive.
        self.token = object()
        self.largest = largest
        self.lanes = lanes
        self._examples = examples
        self._builder = builder
        # Where examples have tables of their own, the devices split space and not the batch.
        batch, *others = largest.values[0].shape
        self._mesh = problem.runtime.mesh_for((batch if examples == 1 else 1, *others))
        self.graph = PaddedGraph(largest, samples, self._mesh.shape if lanes == 1 else {})
        # Lanes for inputs that all have one size need no masks.
        self._is_unpadded = lanes > 1 and all(sample.size == largest.size for sample in samples)
        self._choice: Choice | None = None

    def sizing(self, outline: Outline) -> Sizing | None:
        """What the program must be told of a true size. None if it cannot serve that size."""
        if not self._is_unpadded:
            return self.graph.sizing(outline)
        return {} if outline.size == self.largest.size and self.largest.can_hold(outline) else None

    @property
    def choice(self) -> Choice:
        """The search for its program. It must be able to serve its first sample."""
        if self._choice is None:
            self._choice = Choice(self._workload(), self._builder)
        return self._choice

    def _workload(self) -> Workload:
        traced = self.largest.traced
        estimate = Estimate.of(traced)
        problem = self.graph.as_problem(self._mesh, self._examples)
        if self.lanes == 1:
            return Workload(problem, estimate)
        if self._is_unpadded:
            problem = traced.problem
        sizing = [name for name in problem.tensors if name not in traced.problem.tensors]
        estimate = replace(
            estimate,
            layer_bytes=estimate.layer_bytes * self.lanes,
            total_bytes=estimate.total_bytes * self.lanes,
            largest_tensor=estimate.largest_tensor * self.lanes,
        )
        return Workload(_side_by_side(problem, sizing, self.lanes), estimate)


def program_serving(
    largest: Outline,
    samples: Sequence[Outline],
    builder: Builder,
    lanes: int = 1,
    examples: int = 1,
) -> SharedProgram | None:
    """A program for the samples that `largest` can hold. None unless it serves the first."""
    if not largest.can_hold(samples[0]):
        return None
    shared = SharedProgram(
        largest, list(filter(largest.can_hold, samples)), builder, lanes, examples
    )
    return None if shared.sizing(samples[0]) is None else shared


def _side_by_side(problem: Problem, sizing: Sequence[str], lanes: int) -> Problem:
    """The problem in which each device runs the function alone, on its own maps and sizing."""

    def on_device(shared: dict[str, Any], own: tuple[dict[str, Any], Sequence[jax.Array]]) -> Any:
        tensors, maps = own
        return problem.function(shared | tensors, *maps)[0]

    def function(tensors: dict[str, Any], *maps: jax.Array) -> tuple[Any, tuple[()]]:
        shared = {name: array for name, array in tensors.items() if name not in sizing}
        own = {name: tensors[name] for name in sizing}
        return on_each_device(on_device)(shared, (own, maps)), ()

    def for_all_lanes(spec: Spec) -> Spec:
        return Spec((lanes * spec.shape[0], *spec.shape[1:]), spec.dtype)

    return replace(
        problem,
        function=function,
        tensors={
            **problem.tensors,
            **{name: for_all_lanes(problem.tensors[name]) for name in sizing},
        },
        maps=list(map(for_all_lanes, problem.maps)),
        fixed_mesh=make_mesh(batch=lanes, devices=problem.runtime.devices),
        no_graph="each device has an input of its own",
        digest=None,
    )
