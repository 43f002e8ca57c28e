"""The table of rules. A rule computes one kind of equation from `ops`.

It takes the equation's `Site` and a value for each operand. It gives the result, a list if there
are several, or None if this equation has no form that stays split.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from jax.extend.core import JaxprEqn

from jaxseg._utils.jaxprs import type_of
from jaxseg.aten.context import Context
from jaxseg.jaxpr.values import Shape, Value

F = TypeVar("F", bound=Callable[..., Any])


class Reading(Protocol):
    """What rules use of a `reader.Reader`."""

    dtype: Any
    keeps_checkpoints: bool
    has_borrowed_mesh: bool
    context: Context
    sums: dict[int, Any]

    def anew(self) -> "Reading": ...

    def read(self, closed: Any, operands: Sequence[Value]) -> list[Value]: ...


@dataclass(frozen=True)
class Site:
    """An equation that is being read, and the one that follows it."""

    reader: Reading
    equation: JaxprEqn
    following: JaxprEqn | None

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params

    @property
    def shape(self) -> Shape:
        """That of the first result."""
        return tuple(type_of(self.equation.outvars[0]).shape)

    @property
    def dtype(self) -> Any:
        """That of the first result."""
        return type_of(self.equation.outvars[0]).dtype

    @property
    def product_dtype(self) -> Any:
        """The type that a convolution or a product computes in."""
        is_narrowed = self.dtype == "float32" and self.reader.dtype.itemsize == 2
        return self.reader.dtype if is_narrowed else self.dtype


@dataclass(frozen=True)
class Rule:
    """Unless it `reads_any` equation, it is asked only about those that read a feature map."""

    function: Callable[..., Any]
    reads_any: bool


RULES: dict[str, Rule] = {}


def reads(*names: str, reads_any: bool = False) -> Callable[[F], F]:
    """Register a function as the rule for the primitives with these names."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, reads_any)))
        return function

    return register
