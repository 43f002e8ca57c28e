"""A formula: arithmetic that treats each number on its own, and so runs on arrays of any shape.

An activation such as GELU is eight equations in a jaxpr, each for one shape. As a formula it is one
op, which can be fused into a convolution and run on a tile.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from jaxseg._utils.jaxprs import body_of, type_of, walk
from jaxseg.graph.fingerprint import fingerprint

# The primitives that treat each number on its own.
_NAMES = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh cospi digamma div eq erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2
    logistic lt max min mul name ne neg nextafter not or polygamma population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sinpi sqrt square stop_gradient sub tan tanh xor zeta
"""
ELEMENTWISE = frozenset(_NAMES.split())


def is_elementwise(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "bitcast_convert_type":
        return bool(type_of(equation.invars[0]).shape == type_of(equation.outvars[0]).shape)
    return equation.primitive.name in ELEMENTWISE


@dataclass(frozen=True)
class Arithmetic:
    """An elementwise primitive with its parameters, as a function of arrays that broadcast."""

    primitive: Primitive
    parameters: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(equation: JaxprEqn) -> "Arithmetic":
        return Arithmetic(equation.primitive, tuple(equation.params.items()))

    def __call__(self, *operands: Any) -> jax.Array:
        if self.primitive.name in (
            "select_n",
            "clamp",
            "add_any",
        ):  # The others broadcast by themselves.
            operands = tuple(jnp.broadcast_arrays(*operands))
        return self.primitive.bind(*operands, **dict(self.parameters))


# An operand of a step: a constant, or the position of an argument or of an earlier step's result.
# The arguments come first.
Operand = np.ndarray | int
Step = tuple[Callable[..., jax.Array], tuple[Operand, ...]]


class Formula:
    """Steps to take in order. Formulas with the same steps are equal."""

    def __init__(self, steps: Sequence[Step], *results: Operand) -> None:
        self._steps = steps
        self._results = results
        self._key: Hashable = tuple(map(fingerprint, (*steps, *results)))
        self._hash = hash(self._key)

    def __call__(self, *arguments: Any) -> jax.Array:
        return self.results(*arguments)[0]

    def results(self, *arguments: Any) -> tuple[jax.Array, ...]:
        values: list[Any] = list(arguments)

        def value_of(operand: Operand) -> Any:
            return values[operand] if isinstance(operand, int) else operand

        for function, operands in self._steps:
            values.append(function(*map(value_of, operands)))
        shape = jnp.broadcast_shapes(*(argument.shape for argument in arguments))
        return tuple(jnp.broadcast_to(value_of(result), shape) for result in self._results)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key


class _NoFormula(Exception):
    """A jaxpr does more than elementwise arithmetic."""


def formula_of(closed: ClosedJaxpr) -> Formula | None:
    """A jaxpr as a formula, if it is one. Any inner gradient rules are left out."""
    count = len(closed.jaxpr.invars)
    steps: list[Step] = []

    def constant(array: Any) -> Operand:
        if np.ndim(array) or isinstance(array, jax.core.Tracer):
            raise _NoFormula
        return np.asarray(array)

    def add(equation: JaxprEqn, operands: list[Operand]) -> list[Operand]:
        name = equation.primitive.name
        if is_elementwise(equation):
            steps.append((Arithmetic.of(equation), tuple(operands)))
            return [count + len(steps) - 1]
        if name in ("jit", "custom_jvp_call"):
            return walk(body_of(equation), operands, add, constant)
        # A formula's operands broadcast by themselves, unless they need new axes.
        if name == "broadcast_in_dim":
            rank = type_of(equation.invars[0]).ndim
            if rank in (0, type_of(equation.outvars[0]).ndim):
                return operands
        raise _NoFormula

    try:
        results = walk(closed, list[Operand](range(count)), add, constant)
    except _NoFormula:
        return None
    return Formula(steps, *results)


@dataclass(frozen=True)
class WithDerivative:
    """A formula whose derivative is the user's, or JAX's own as for ReLU.

    Attributes:
        rule: Takes the operands, and then the tangents of those at the positions `varied`. It gives
            the value and its tangent.
    """

    value: Formula
    rule: Formula
    varied: tuple[int, ...]

    def __call__(self, *operands: Any) -> jax.Array:
        function = jax.custom_jvp(lambda *operands: self.value(*operands))

        @function.defjvp
        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            return self.rule.results(*primals, *(tangents[i] for i in self.varied))

        return function(*operands)
