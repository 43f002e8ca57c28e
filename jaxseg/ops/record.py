"""How an op runs, or records itself when it is given a placeholder in place of an array."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from inspect import Parameter, signature
from typing import Any, TypeVar, cast

import jax

from jaxseg.sharding.annotate import eager_safe

F = TypeVar("F", bound=Callable[..., Any])
_clock = itertools.count()

# Whether to use the CPU's own forms: "auto", "never" (as accelerators) or "always" (at any size).
forms = jax.make_user_context("auto")


@dataclass(frozen=True, eq=False)
class Placeholder:
    """An array that is not computed yet: `op(*args, **options)`, or the input if it has no op."""

    shape: tuple[int, ...]
    dtype: Any
    op: Callable[..., Any] | None = None
    args: tuple[Any, ...] = field(default=(), repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    serial: int = field(default_factory=lambda: next(_clock), repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)


def op(function: F) -> F:
    """Declare an op. Positional arguments hold arrays, and keyword-only ones are static."""
    parameters = signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is Parameter.KEYWORD_ONLY]
    return higher_order_op(eager_safe(function, static))


def higher_order_op(function: F) -> F:
    """Declare an op that is given a function, for each of which a jit would compile anew."""

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if not any(isinstance(leaf, Placeholder) for leaf in jax.tree.leaves(args)):
            return function(*args, **options)
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
        # Tracing the plain form for no mesh is quicker, and gives the same shape.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), forms("never"):
            result = jax.eval_shape(partial(function, **options), *shapes)
        return Placeholder(result.shape, result.dtype, call, args, options)

    return cast(F, call)
