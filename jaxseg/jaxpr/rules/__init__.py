"""The rule for each of JAX's primitives that can stay split. Importing a module registers its."""

from jax.extend.core import JaxprEqn

from jaxseg.jaxpr.rules import (  # noqa: F401
    arithmetic,
    calls,
    gradients,
    indexing,
    products,
    reductions,
    shapes,
    stencils,
)
from jaxseg.jaxpr.rules.table import RULES, Rule


def find(equation: JaxprEqn) -> Rule | None:
    return RULES.get(equation.primitive.name)
