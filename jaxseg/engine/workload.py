"""A problem, with what the engine has learnt of it by tracing. Each thing is learnt when needed."""

import json
from dataclasses import asdict
from functools import cached_property

import jax

from jaxseg._utils.digests import digest
from jaxseg._utils.formatting import summarise_error
from jaxseg.engine.disk_cache import software_digest
from jaxseg.engine.estimate import Estimate
from jaxseg.engine.padded import Outline, outline_of
from jaxseg.engine.problem import Problem
from jaxseg.engine.trace import Traced, trace
from jaxseg.engine.trace_digests import trace_digests


class Workload:
    """`estimate` is given for a problem that was made from another's graph, and has none itself.

    Attributes:
        no_graph: Why the problem has no graph, once that is known.
        wasted: The operations that it has spent on padding, in programs that it shares.
    """

    def __init__(self, problem: Problem, estimate: Estimate | None = None) -> None:
        self.problem = problem
        self.no_graph = problem.no_graph
        self.wasted = 0.0
        if estimate is not None:
            self.estimate = estimate

    @cached_property
    def traced(self) -> Traced | None:
        """Its graph, if it has one."""
        if self.no_graph:
            return None
        try:
            return trace(self.problem)
        except Exception as error:
            # A user's loss may need the mesh, and so run only whole. Any real mistake is raised
            # again when the whole program is traced.
            self.no_graph = f"it cannot be traced as a graph of ops ({summarise_error(error)})"
            return None

    @cached_property
    def outline(self) -> Outline | None:
        """Its graph, in the form that other sizes may share."""
        return outline_of(self.problem)

    @cached_property
    def estimate(self) -> Estimate | None:
        """It is kept on disk beside the programs, so that a later run need not trace."""
        cache = self.problem.runtime.disk_cache
        key = self.disk_key("estimate")
        if cache and key and (stored := cache.get(key)):
            return Estimate(**json.loads(stored))
        if self.traced is None:
            return None
        estimate = Estimate.of(self.traced)
        if cache and key:
            cache.put(key, json.dumps(asdict(estimate)).encode())
        return estimate

    @cached_property
    def output_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each of its outputs. Nothing is compiled."""
        if self.estimate:
            return list(map(tuple, self.estimate.output_shapes))
        problem = self.problem
        with problem.runtime.tracing(problem.mesh):
            outputs, _ = jax.eval_shape(problem.function, problem.unpacked_specs(), *problem.maps)
        return [y.shape for y in jax.tree.leaves(outputs)]

    def disk_key(self, *details: str) -> str | None:
        """The key of something of this problem's on disk. None if nothing of it is kept there."""
        return self._digest and digest([self._digest, *details])

    @cached_property
    def _digest(self) -> str | None:
        """A digest of the graph, and of all else that decides its programs."""
        problem = self.problem
        runtime = problem.runtime
        if runtime.disk_cache is None or jax.process_count() > 1:
            return None
        graph = problem.digest or self._digest_of_trace()
        if graph is None:
            return None
        arguments = problem.tensors, problem.maps, problem.packed, bool(problem.sharded)
        gradients = problem.trained, problem.varied_maps
        devices = problem.mesh.shape, runtime.devices[0].device_kind
        numerics = runtime.precision, runtime.tf32
        return digest(repr((graph, arguments, gradients, devices, numerics, software_digest())))

    def _digest_of_trace(self) -> str | None:
        """A trace shows what a function computes, but not the rules of a custom gradient."""
        problem = self.problem
        if problem.no_graph or problem.has_backward:
            return None

        def results(*arguments: object) -> list[object]:
            outputs = problem.function(*arguments)
            structures.append(str(jax.tree.structure(outputs)))
            return [outputs]

        structures: list[str] = []
        try:
            digests = trace_digests(results, problem.unpacked_specs(), *problem.maps)
        except Exception:  # As in `traced`.
            return None
        return digest([digests, structures])
