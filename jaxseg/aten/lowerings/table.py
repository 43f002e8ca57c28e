"""The table of lowerings, by the name of the PyTorch op, such as "add" or "max.dim"."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxseg.errors import JaxsegError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """How one PyTorch op is computed.

    Attributes:
        function: Takes the op's arguments in the order of PyTorch's schema, with defaults filled
            in.
        is_lazy: Whether it accepts deferred values as they are: a `Product`, or `Tokens`.
        is_random: Whether it may draw random numbers.
    """

    function: Callable[..., Any]
    is_lazy: bool = False
    is_random: bool = False


TABLE: dict[str, Lowering] = {}


def lowers(*names: str, lazy: bool = False, random: bool = False) -> Callable[[F], F]:
    """Register a function for ops. A name covers every overload that has no entry of its own."""

    def register(function: F) -> F:
        TABLE.update(dict.fromkeys(names, Lowering(function, lazy, random)))
        return function

    return register


def knows(op: str) -> bool:
    """Whether an op has a lowering."""
    return op in TABLE or op.partition(".")[0] in TABLE


def find(op: str) -> Lowering:
    """An op's lowering. Raises JaxsegError if it has none."""
    if not knows(op):
        raise JaxsegError(f"The graph uses the op {op!r}, which this jaxseg lacks. Upgrade jaxseg.")
    return TABLE.get(op) or TABLE[op.partition(".")[0]]
