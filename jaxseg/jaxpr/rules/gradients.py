"""Rules for functions whose gradient is their own: `jax.custom_jvp` and `jax.custom_vjp`.

JAX holds such a function and its rule for one shape alone. So both are read too, which gives the
same pair for a tile or a padded map. Which op they become depends on what they do:

| The function and its rule | The op |
| --- | --- |
| An elementwise `custom_jvp`, such as ReLU | A step of a formula |
| Work at each position, with a rule that is linear in the cotangent | `pointwise` |
| The same with any other rule, such as a clip, and no weights | `pointwise_in_one_piece` |
| Anything else | `apply_in_one_piece`, which stays split but has no tiles |
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxseg._utils.private_jax import as_data
from jaxseg.aten.tensor import Map, Tensor, conform, is_float, plain
from jaxseg.graph.fingerprint import fingerprint
from jaxseg.graph.graph import Graph
from jaxseg.graph.locality import Local
from jaxseg.jaxpr.derivatives import (
    Dependence,
    backward_of,
    dependences,
    tangent_of,
    varied_operands,
)
from jaxseg.jaxpr.formula import Arithmetic, Formula, Operand, Step, WithDerivative, is_elementwise
from jaxseg.jaxpr.rules.arithmetic import combined
from jaxseg.jaxpr.rules.table import Reading, Site, reads
from jaxseg.jaxpr.values import Value, tensor
from jaxseg.ops.emit import GraphFunction
from jaxseg.ops.own_gradient import apply_in_one_piece, pointwise_in_one_piece
from jaxseg.ops.pointwise import gather, pointwise
from jaxseg.ops.recording import may_differentiate
from jaxseg.ops.reduce import reduce_space


@reads("custom_jvp_call", "custom_vjp_call")
def custom_gradient(site: Site, *operands: Value) -> Value | list[Value] | None:
    equation = site.equation
    if not may_differentiate.value or not varied_operands(equation):
        return site.reader.read(site.params["call_jaxpr"], operands)
    if len(equation.outvars) > 1 or not is_float(equation.outvars[0].aval):
        return None
    if site.name == "custom_jvp_call" and (function := _elementwise(equation)):
        return combined(function, operands, site.shape, site.dtype)
    backward = backward_of(equation)
    return backward and _with_rule(site, list(map(tensor, operands)), backward)


def _elementwise(equation: JaxprEqn) -> WithDerivative | None:
    value = _as_formula(equation.params["call_jaxpr"])
    rule = value and tangent_of(equation)
    tangent = rule and _as_formula(rule)
    return WithDerivative(value, tangent, varied_operands(equation)) if value and tangent else None


def _as_formula(closed: ClosedJaxpr) -> Formula | None:
    """A jaxpr with one result as a formula, if it is one."""
    count = len(closed.jaxpr.invars)
    steps: list[Step] = []

    def add(closed: Any, operands: Sequence[Operand]) -> list[Operand] | None:
        jaxpr = closed.jaxpr
        if any(np.ndim(c) or isinstance(c, jax.core.Tracer) for c in closed.consts):
            return None
        given = [*map(np.asarray, closed.consts), *operands]
        by_variable = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def operand(atom: Any) -> Operand:
            is_variable = isinstance(atom, Var)
            return by_variable[atom] if is_variable else np.asarray(atom.val, atom.aval.dtype)

        for equation in jaxpr.eqns:
            name = equation.primitive.name
            arguments = list(map(operand, equation.invars))
            results: list[Operand] | None = None
            if is_elementwise(equation):
                steps.append((Arithmetic.of(equation), tuple(arguments)))
                results = [count + len(steps) - 1]
            elif name == "broadcast_in_dim" and equation.invars[0].aval.ndim in _same_rank(
                equation
            ):
                results = arguments
            elif name in ("jit", "custom_jvp_call"):
                results = add(
                    equation.params.get("jaxpr") or equation.params["call_jaxpr"], arguments
                )
            if results is None:
                return None
            by_variable.update(zip(equation.outvars, results, strict=True))
        return list(map(operand, jaxpr.outvars))

    results = add(closed, range(count))
    return Formula(steps, results[0]) if results else None


def _same_rank(broadcast: JaxprEqn) -> tuple[int, ...]:
    """The ranks of an operand that needs no new axes to broadcast."""
    return 0, broadcast.outvars[0].aval.ndim


def _with_rule(site: Site, operands: list[Tensor], backward: ClosedJaxpr) -> Map | None:
    """Read a function and its backward pass as two graphs, and make one op of them."""
    on_maps = [n for n, x in enumerate(operands) if isinstance(x, Map) and _positions(x.data) > 1]
    if not on_maps:
        return None
    varied = varied_operands(site.equation)
    on_cotangent = dependences(backward, linear_in=len(operands))
    wanted = [n for n, how in zip(varied, on_cotangent, strict=True) if how is not Dependence.ZERO]
    # What the rule closes over is passed to it, as further weights.
    arguments: list[Any] = [x if n in on_maps else plain(x) for n, x in enumerate(operands)]
    arguments += backward.consts
    on_others = [n for n in range(len(arguments)) if n not in on_maps]
    maps = [arguments[n].data for n in on_maps]
    others = [arguments[n] for n in on_others]
    results: list[Tensor] = []

    def values(others: Sequence[Any], maps: Sequence[Any]) -> list[Any]:
        by_position = dict(zip(on_others, others, strict=True))
        by_position |= {n: Map(x, arguments[n].groups) for n, x in zip(on_maps, maps, strict=False)}
        return [by_position[n] for n in range(len(arguments))]

    def forward_pass(reader: Reading, others: Sequence[Any], *maps: Any) -> Any:
        (result,) = reader.read(site.params["call_jaxpr"], values(others, maps)[: len(operands)])
        results.append(y := tensor(result))
        return y.data if isinstance(y, Map) else y

    def backward_pass(reader: Reading, others: Sequence[Any], *maps: Any) -> Any:
        given = values(others, maps)
        closed = ClosedJaxpr(backward.jaxpr, given[len(operands) :])
        cotangent = Map(maps[-1], result.groups)
        gradients = reader.read(closed, [*given[: len(operands)], cotangent])
        by_position = {n: tensor(g) for n, g in zip(varied, gradients, strict=True) if n in wanted}
        return [
            [_laid_out_as(by_position[n], arguments[n]) if n in wanted else None for n in positions]
            for positions in (on_maps, on_others)
        ]

    forward = _graph_function(site.reader, forward_pass, others, maps)
    result = results[0]
    if not isinstance(result, Map):
        return None
    reverse = _graph_function(site.reader, backward_pass, others, [*maps, result.data])
    if any(value.op is gather for each in (forward, reverse) for value in each.graph.values):
        return None

    function = _WithRule(forward, reverse, len(maps))
    has_one_size = len({x.shape[:-1] for x in (*maps, result.data)}) == 1
    is_local = has_one_size and _is_by_position(forward.graph) and _is_by_position(reverse.graph)
    if is_local and set(on_cotangent) <= {Dependence.ZERO, Dependence.LINEAR}:
        return Map(pointwise(maps, *others, fn=function), result.groups)
    if is_local and set(wanted) <= set(on_maps):
        return Map(pointwise_in_one_piece(maps, *others, fn=function), result.groups)
    return Map(apply_in_one_piece(*maps, *others, fn=function), result.groups)


def _positions(x: Any) -> int:
    return math.prod(x.shape[1:-1])


def _laid_out_as(gradient: Tensor, x: Tensor) -> Any:
    return conform(gradient, x.groups, x.lead).data if isinstance(x, Map) else plain(gradient)


def _graph_function(
    parent: Reading, function: Callable[..., Any], others: Sequence[Any], maps: Sequence[Any]
) -> GraphFunction:
    def read(*arguments: Any) -> Any:
        reader = parent.anew()
        with reader.context.as_current(), may_differentiate(False):
            return function(reader, *arguments)

    return GraphFunction.of(read, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in others], maps)


def _is_by_position(graph: Graph) -> bool:
    """Whether a graph works on each position alone, but for the sums that give weights' gradients.

    Only the last input, which in a backward pass is the cotangent, may lead to those sums.
    """
    values = graph.values
    follows_last = {graph.inputs[-1]}
    summed = set[int]()
    for number, value in enumerate(values):
        is_map = len(value.shape) == len(values[0].shape) and _positions(value) > 1
        if not follows_last.isdisjoint(value.inputs):
            follows_last.add(number)
        if value.op is reduce_space:
            if value.options["how"] != "sum" or is_map or number not in follows_last:
                return False
            summed.add(number)
        elif not summed.isdisjoint(value.inputs):
            if any(values[n].shape[1:-1] == values[0].shape[1:-1] for n in value.inputs):
                return False
            summed.add(number)
        elif value.op is None:
            if is_map and number in graph.constants:
                return False
        elif type(value.locality) is not Local:
            return False
    return not (graph.outputs == graph.results[0] and summed) if graph.results else True


class _WithRule:
    """A function of maps and then weights, whose gradient is another graph."""

    def __init__(self, forward: GraphFunction, backward: GraphFunction, map_count: int) -> None:
        self.forward = forward
        self.backward = backward
        self.map_count = map_count

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        function = jax.custom_vjp(lambda maps, others: self.forward(others, maps))

        def backward(saved: Any, cotangent: jax.Array) -> Any:
            maps, others = saved
            return tuple(self.backward(others, [*maps, cotangent]))

        function.defvjp(lambda *saved: (function(*saved), saved), backward)
        return function(list(arrays[: self.map_count]), list(arrays[self.map_count :]))

    @cached_property
    def _key(self) -> Hashable:
        """All that it does, at whatever size."""
        parts = []
        for each in (self.forward, self.backward):
            parts += [fingerprint(as_data(each.preparation)), fingerprint(each.graph.outputs)]
            parts += [(v.op, fingerprint((v.args, v.options))) for v in each.graph.values]
        return tuple(parts)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WithRule) and self._key == other._key
