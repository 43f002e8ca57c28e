"""The rule of a `custom_jvp` or a `custom_vjp`, as a jaxpr of its own."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxseg._utils.jaxprs import body_of, type_of, walk
from jaxseg._utils.private_jax import bind_equation

# Primitives that are linear in all their operands together, and those that are in any one of them.
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type", "copy"}
_SUMS |= {"reshape", "squeeze", "transpose", "broadcast_in_dim"}
_SUMS |= {"slice", "rev", "split", "concatenate", "stack", "unstack"}
_PRODUCTS = frozenset(["mul", "dot_general", "conv_general_dilated"])


def varied_operands(equation: JaxprEqn) -> tuple[int, ...]:
    """The positions of the operands that its rule gives a gradient."""
    operands = list(enumerate(equation.invars))[equation.params["num_consts"] :]
    return tuple(n for n, atom in operands if jnp.issubdtype(type_of(atom).dtype, jnp.inexact))


def jvp_of(equation: JaxprEqn) -> ClosedJaxpr | None:
    """It takes the operands and the varied ones' tangents, and gives results and tangents."""
    count = len(equation.invars)
    varied = varied_operands(equation)

    def jvp(*arrays: jax.Array) -> Any:
        function, primals = _of_varied(equation, arrays[:count])
        return jax.jvp(function, (primals,), (list(arrays[count:]),))

    return _traced(jvp, [*equation.invars, *(equation.invars[n] for n in varied)])


def forward_of(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The function as its rule computes it when a gradient is taken, which may be another way."""
    return _traced(lambda *arrays: jax.vjp(*_of_varied(equation, arrays))[0], equation.invars)


def backward_of(equation: JaxprEqn) -> ClosedJaxpr | None:
    """It takes the operands and the results' cotangents, and gives the varied ones' gradients."""
    count = len(equation.invars)

    def backward(*arrays: jax.Array) -> Any:
        return jax.vjp(*_of_varied(equation, arrays[:count]))[1](list(arrays[count:]))[0]

    return _traced(backward, [*equation.invars, *equation.outvars])


def _of_varied(equation: JaxprEqn, operands: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The equation as a function of its varied operands, and those."""
    varied = varied_operands(equation)

    def function(arrays: Sequence[Any]) -> list[Any]:
        by_position = dict(zip(varied, arrays, strict=True))
        return bind_equation(equation, [by_position.get(n, x) for n, x in enumerate(operands)])

    return function, [operands[n] for n in varied]


def _traced(function: Callable[..., Any], atoms: Sequence[Any]) -> ClosedJaxpr | None:
    specs = [jax.ShapeDtypeStruct(type_of(atom).shape, type_of(atom).dtype) for atom in atoms]
    try:
        with jax.sharding.use_abstract_mesh(_mesh_of(atoms)):
            return jax.make_jaxpr(function)(*specs)
    except Exception:  # A rule that fails is an error only if a gradient is taken, as in JAX.
        return None


def _mesh_of(atoms: Sequence[Any]) -> Any:
    meshes = (atom.aval.sharding.mesh for atom in atoms)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


class Dependence(Enum):
    """How a value depends on a cotangent."""

    ZERO = "it is zero"
    NONE = "it does not"
    LINEAR = "linearly, so that the gradients of the cotangent's parts add up to that of the whole"
    OTHER = "in another way, or one that cannot be told"


def dependences(backward: ClosedJaxpr, linear_in: int) -> list[Dependence]:
    """How each result of a backward pass depends on its operand at the position `linear_in`."""
    given = [Dependence.NONE] * len(backward.jaxpr.invars)
    given[linear_in] = Dependence.LINEAR
    return walk(backward, given, _of_results, _of_constant)


def _of_constant(array: Any) -> Dependence:
    is_zero = isinstance(array, np.ndarray) and not array.any()
    return Dependence.ZERO if is_zero else Dependence.NONE


def _of_results(equation: JaxprEqn, operands: list[Dependence]) -> list[Dependence]:
    if equation.primitive.name == "jit":
        return walk(body_of(equation), operands, _of_results, _of_constant)
    return [_of_result(equation, operands) for _ in equation.outvars]


def _of_result(equation: JaxprEqn, operands: list[Dependence]) -> Dependence:
    name = equation.primitive.name
    kinds = set(operands)
    if name in _SUMS and kinds == {Dependence.ZERO}:
        return Dependence.ZERO
    if kinds <= {Dependence.ZERO, Dependence.NONE}:
        return Dependence.NONE
    if Dependence.OTHER in kinds or not jnp.issubdtype(
        type_of(equation.outvars[0]).dtype, jnp.inexact
    ):
        return Dependence.OTHER
    if name in _PRODUCTS:
        is_linear = operands.count(Dependence.LINEAR) == 1
    elif name == "div":
        is_linear = operands[1] is not Dependence.LINEAR
    elif name == "select_n":
        is_linear = Dependence.NONE not in operands[1:]
    else:
        is_linear = name in _SUMS and Dependence.NONE not in kinds
    return Dependence.LINEAR if is_linear else Dependence.OTHER
