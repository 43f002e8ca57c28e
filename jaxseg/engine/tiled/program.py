"""A function of maps that runs in tiles both ways, with the gradient of the whole input.

    problem = Problem(function, tensors, [x], trained=names, varied_maps=[0])
    tiled = fit_function(problem, runtime)  # None if nothing fits.
    outputs, extras, saved = tiled.forward(tensors, x)
    gradients, [x_gradient] = tiled.backward(saved, cotangents_of_outputs)

The forward passes are those of inference. The backward passes are the same ones in reverse, from
what the forward ones left on the host. No device keeps anything in between but the tensors.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Var
from jax.sharding import Mesh

from jaxseg._utils.formatting import format_shape
from jaxseg.engine.memory import format_bytes, least_over_hosts
from jaxseg.engine.runtime import Executable, Runtime
from jaxseg.engine.tiled import host_buffers
from jaxseg.engine.tiled.backward import Arrays, ReversedPass, ReversibleTotal
from jaxseg.engine.tiled.compiled_pass import CompiledPass, Traced
from jaxseg.engine.tiled.epilogue import Tail, WholePart
from jaxseg.engine.tiled.fitting import fit_passes
from jaxseg.engine.tiled.passes import Limits, Pass, host_bytes, repeated_share, still_needed
from jaxseg.engine.tiled.spans import reductions_of, tiled_values
from jaxseg.engine.weights import Weights
from jaxseg.engine.whole import Named, Problem
from jaxseg.graph.graph import Graph
from jaxseg.graph.placeholder import Placeholder, recording_gradients
from jaxseg.ops.rewrites import optimise


def recorded(problem: Problem, runtime: Runtime) -> tuple[Traced, ClosedJaxpr]:
    """A function's graph, and how its constants are made from the tensors."""
    graphs = []

    def record(*arrays: jax.Array) -> list[jax.Array]:
        blanks = [Placeholder(tuple(x.shape), jnp.dtype(x.dtype)) for x in problem.maps]
        tensors = problem.unpacked(dict(zip(problem.tensors, arrays, strict=True)))
        results = problem.function(tensors, *blanks)
        graph, constants = Graph.of(blanks[0], optimise((blanks, results)))
        graphs.append(graph)
        return constants

    shapes: list[Any] = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in problem.tensors.values()]
    weights = Weights(shapes)
    with runtime.tracing(mesh=None), recording_gradients(problem.has_backward):
        made = jax.make_jaxpr(record)(*weights.shapes())
    inputs, outputs = graphs[0].outputs
    traced = Traced(
        graph=replace(graphs[0], inputs=tuple(inputs), outputs=outputs),
        weights=weights,
        constants=lambda arrays: jax.core.eval_jaxpr(made.jaxpr, made.consts, *arrays),
    )
    return traced, made


class TracedFunction:
    """A problem's graph.

    Attributes:
        traced: Its graph's outputs are what the passes must leave on the host.
        varied: The values that get a cotangent.
    """

    def __init__(self, problem: Problem, runtime: Runtime) -> None:
        self.names = list(problem.tensors)
        self.trained = list(problem.trained)
        traced, made = recorded(problem, runtime)
        self.outputs, self.extras = traced.graph.outputs
        graph = replace(traced.graph, outputs=())
        self.maps = tiled_values(graph)
        from_tiles = self.maps | reductions_of(graph, self.maps)
        results = set(jax.tree.leaves((self.outputs, self.extras)))
        self.tail = Tail(graph, sorted(results - from_tiles), from_tiles)
        left = sorted({*self.tail.given, *(results & from_tiles)})
        self.traced = replace(traced, graph=replace(graph, outputs=left))
        self.varied_maps = [graph.inputs[position] for position in problem.varied_maps]
        self.varied_constants = _depending_on(made.jaxpr, map(self.names.index, self.trained))
        self.varied = {*self.varied_maps, *self.varied_constants}
        for number, value in enumerate(graph.values):
            if _is_float(value.dtype) and not self.varied.isdisjoint(value.inputs):
                self.varied.add(number)

    def shapes(self, numbers: Collection[int]) -> dict[int, jax.ShapeDtypeStruct]:
        values = self.traced.graph.values
        return {n: jax.ShapeDtypeStruct(values[n].shape, values[n].dtype) for n in numbers}


def _depending_on(jaxpr: Any, arguments: Iterable[int]) -> list[int]:
    """The numbers of the constants, which are the jaxpr's results, that vary with these."""
    reached = {jaxpr.invars[position] for position in arguments}
    for eqn in jaxpr.eqns:
        if any(isinstance(var, Var) and var in reached for var in eqn.invars):
            reached.update(eqn.outvars)
    return [
        number
        for number, var in enumerate(jaxpr.outvars, start=1)
        if _is_float(var.aval.dtype) and isinstance(var, Var) and var in reached
    ]


def _is_float(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, np.inexact)


class _BothWays:
    """A pass, and its reverse if any of its targets gets a cotangent."""

    def __init__(
        self, varied: Collection[int], plan: Pass, traced: Traced, runtime: Runtime, mesh: Mesh
    ) -> None:
        self.plan = plan
        self._varied = varied
        self._rest = (traced, runtime, mesh)
        self.is_measured = False
        self.bytes_per_device = 0  # Of the program that did not fit.

    @cached_property
    def forward(self) -> CompiledPass:
        return CompiledPass(self.plan, *self._rest)

    @cached_property
    def backward(self) -> ReversedPass | None:
        is_varied = any(number in self._varied for number in self.plan.targets)
        return ReversedPass(self.forward, self._varied) if is_varied else None

    @property
    def ways(self) -> list[CompiledPass | ReversedPass]:
        """The larger first, so that the smaller is not compiled in vain."""
        return [way for way in (self.backward, self.forward) if way]

    def fits(self, room: int) -> bool:
        self.is_measured = True
        for way in self.ways:
            if not way.executable.fits(room - way.in_flight, is_likely=True):
                self.bytes_per_device = way.bytes_per_device
                return False
        return True


@dataclass(frozen=True)
class Saved:
    """What a forward call leaves for the backward one. All but the weights is on the host."""

    weights: Weights
    held: Arrays
    totals: dict[int, ReversibleTotal]


class TiledFunction:
    """The programs of a function that fits a budget in tiles. `fit_function` makes one.

    Attributes:
        host_bytes: The most that waits between passes, in memory and on disk together.
        repeated: The share of the convolutions' work that a whole step would not do.
    """

    def __init__(
        self, function: TracedFunction, passes: Sequence[_BothWays], ends: "_Ends"
    ) -> None:
        self._function = function
        self._passes = passes
        self._ends = ends
        self._values = function.traced.graph.values
        self._shelf = host_buffers.HostBuffers()
        self.plans = [each.plan for each in passes]
        measured = self._programs([each for each in passes if each.is_measured])
        self.executable, self.bytes_per_device = max(measured, key=lambda found: found[1])
        self.host_bytes = host_bytes(self.plans, backward=bool(function.varied))
        self.repeated = repeated_share(self.plans)

    def describe(self) -> str:
        most = max((plan.counts for plan in self.plans), key=math.prod)
        ways = " each way" if self._function.varied else ""
        text = (
            f"{len(self.plans)} pass(es){ways}, in up to {format_shape(most)} overlapping "
            "tiles, one a device"
        )
        if (on_disk := self.host_bytes - host_buffers.memory_room()) > 0:
            text += f". Of what the host holds, {format_bytes(on_disk)} or more is on disk"
        return text

    @property
    def programs(self) -> list[tuple[Executable, int]]:
        """Each, with the bytes that a device holds while it runs."""
        return self._programs(self._passes)

    def _programs(self, passes: Sequence[_BothWays]) -> list[tuple[Executable, int]]:
        return [
            *((way.executable, way.bytes_per_device) for each in passes for way in each.ways),
            *((end.executable, end.executable.bytes_per_device) for end in self._ends.parts),
        ]

    @np.errstate(over="ignore", invalid="ignore")  # The caller sees what is not finite.
    def forward(self, tensors: Mapping[str, Any], *maps: np.ndarray) -> tuple[Any, Any, Saved]:
        """The outputs and extras as NumPy arrays, and what `backward` needs."""
        function = self._function
        graph = self._function.traced.graph
        weights = Weights([tensors[name] for name in function.names])
        held: Arrays = dict(zip(graph.inputs, maps, strict=True))
        totals: dict[int, ReversibleTotal] = {}
        for done, each in enumerate(self._passes, start=1):
            plan = each.forward.plan
            for target in plan.targets:
                value = self._values[target]
                if value.is_reduction:
                    totals[target] = ReversibleTotal(value, self._values[plan.subject(target)])
                else:
                    held[target] = self._shelf.zeros(value.shape, value.dtype)
            each.forward.fill(held, totals, each.forward.tiles(), weights)
            if not function.varied:
                needed = {*graph.results, *still_needed(self.plans[done:])}
                held = {number: array for number, array in held.items() if number in needed}
        found = held | self._ends.forward(weights, held)
        outputs, extras = jax.tree.map(found.__getitem__, (function.outputs, function.extras))
        return outputs, extras, Saved(weights, held, totals)

    @np.errstate(over="ignore", invalid="ignore")
    def backward(self, saved: Saved, cotangents: Any) -> tuple[Named, list[np.ndarray]]:
        """The gradients of the trained tensors and of the varied maps.

        `cotangents` is a tree like the outputs.
        """
        function = self._function
        ends = self._ends
        held = dict(saved.held)
        found: Arrays = {}

        def start(numbers: Collection[int]) -> None:
            for number in function.varied.intersection(numbers).difference(found):
                shape = self._values[number].shape
                dtype = self._values[number].dtype
                if number in function.maps:
                    found[number] = self._shelf.zeros(shape, dtype)
                else:  # Every tile adds to all of it, which 16 bits would not bear.
                    found[number] = np.zeros(shape, jnp.promote_types(dtype, np.float32))

        def add(number: int, cotangent: Any) -> None:
            start([number])
            if number in found:
                found[number] += np.asarray(cotangent, found[number].dtype)

        jax.tree.map(add, function.outputs, cotangents)
        arriving = {n: found.pop(n) for n in function.tail.targets if n in found}
        for number, cotangent in ends.backward(saved.weights, held, arriving).items():
            add(number, cotangent)
        for each in reversed(self._passes):
            plan = each.forward.plan
            if each.backward:
                start([*plan.targets, *plan.loaded, *plan.given, *plan.constants])
                each.backward.run(saved.weights, held, saved.totals, found)
            for target in plan.targets:
                del held[target]
                found.pop(target, None)
        start([*function.varied_constants, *function.varied_maps])
        return ends.to_weights(saved.weights, found), [
            found[number] for number in function.varied_maps
        ]


class _Ends:
    """The programs that run whole: the tail, its reverse, and that of making the constants."""

    def __init__(self, function: TracedFunction, runtime: Runtime) -> None:
        traced = function.traced
        tail = function.tail
        varied = function.varied
        outputs = set(jax.tree.leaves(function.outputs))
        given = function.shapes(tail.given)
        arriving = function.shapes(varied & outputs.intersection(tail.targets))

        def constants(weights: Sequence[jax.Array]) -> Arrays:
            return dict(enumerate(traced.constants(weights), start=1))

        def forward(weights: Sequence[jax.Array], given: Arrays) -> Arrays:
            return tail(constants(weights) | given)

        def backward(weights: Sequence[jax.Array], given: Arrays, cotangents: Arrays) -> Arrays:
            return tail.pull_back(varied, constants(weights) | given, cotangents)

        def to_weights(weights: Sequence[jax.Array], cotangents: Arrays) -> Named:
            named = dict(zip(function.names, weights, strict=True))

            def made(trained: Named) -> Arrays:
                found = constants(list((named | trained).values()))
                return {number: found[number] for number in cotangents}

            return jax.vjp(made, {name: named[name] for name in function.trained})[1](cotangents)[0]

        self.parts: list[WholePart] = []

        def compiled(is_needed: object, work: Any, *arguments: Any) -> Callable[..., Any]:
            if not is_needed:
                return lambda *unused: {}
            self.parts.append(WholePart(work, traced, arguments, function.maps, runtime))
            return self.parts[-1]

        self.forward = compiled(tail.targets, forward, given)
        self.backward = compiled(arriving, backward, given, arriving)
        made = function.shapes(function.varied_constants)
        self.to_weights = compiled(function.trained, to_weights, made)


def fit_function(
    problem: Problem, runtime: Runtime, budget: float = math.inf
) -> TiledFunction | None:
    """Programs that each hold no more than `budget`, tensors included. Default: the runtime's."""
    function = TracedFunction(problem, runtime)
    budget = int(min(budget, runtime.budget))
    ends = _Ends(function, runtime)
    if not all(end.executable.fits(budget) for end in ends.parts):
        return None
    limits = Limits(
        device=budget - function.traced.weights.nbytes,
        host=least_over_hosts(
            host_buffers.memory_room() + host_buffers.disk_room(), runtime.devices
        ),
        devices=len(runtime.devices),
        on_cpu=runtime.on_cpu,
        backward=bool(function.varied),
    )
    passes = fit_passes(function.traced, runtime, limits, partial(_BothWays, function.varied))
    return TiledFunction(function, passes, ends) if passes else None
