"""The sizes at which a captured graph is valid, as arithmetic that is read but never executed."""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from jaxseg.errors import JaxsegError
from jaxseg.sharding.mesh import spatial_axes

Sizes = Mapping[str, int]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # In floats, so that it overflows at once instead of filling the memory.
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f.__name__: f
    for f in (min, max, abs, int, float, round, math.floor, math.ceil, math.trunc, math.sqrt)
}
_LONGEST = 20_000
# How much padding is worth looking through, and the strides that networks are built on.
_MOST_PADDING = 1024
_STRIDES = [2**power for power in range(10)]


def names(dims: int) -> tuple[str, ...]:
    """What guards call the batch and each spatial size."""
    return ("batch", *spatial_axes(dims))


@lru_cache(maxsize=4096)
def parse(text: str) -> Callable[[Sizes], Any]:
    """A guard such as `height % 16 == 0`, as a function of the sizes."""
    try:
        if len(text) > _LONGEST:
            raise ValueError("too long")
        return _build(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
        raise JaxsegError(f"The size condition {text[:80]!r} is not plain arithmetic.") from None


def _build(node: ast.expr) -> Callable[[Sizes], Any]:
    def call(function: Callable[..., Any], operands: Sequence[ast.expr]) -> Callable[[Sizes], Any]:
        parts = [_build(operand) for operand in operands]
        return lambda sizes: function(*[part(sizes) for part in parts])

    match node:
        case ast.Constant(value=int() | float() as value):
            return lambda sizes: value
        case ast.Name(id=name) if name in names(3):
            return lambda sizes: sizes.get(name, 1)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return call(_OPERATORS[type(op)], [left, right])
        case ast.UnaryOp(unary, operand):
            return call(_OPERATORS[type(unary)], [operand])
        case ast.BoolOp(word, values):
            return call(lambda *v: all(v) if isinstance(word, ast.And) else any(v), values)
        case ast.IfExp(test, body, orelse):
            return call(lambda choice, yes, no: yes if choice else no, [test, body, orelse])
        case ast.Call(ast.Name(id=name), args, []):
            return call(_FUNCTIONS[name], args)
    raise ValueError(type(node).__name__)


def failing(guards: Sequence[str], batch: int, spatial: Sequence[int]) -> list[str]:
    """The guards that do not hold."""
    sizes = dict(zip(names(len(spatial)), (batch, *spatial), strict=True))
    return [guard for guard in guards if not _holds(guard, sizes)]


def _holds(guard: str, sizes: Sizes) -> bool:
    check = parse(guard)
    try:
        return bool(check(sizes))
    except (ArithmeticError, TypeError, ValueError):
        return False


def fit(
    guards: Sequence[str], spatial: Sequence[int], traced: Sequence[int]
) -> tuple[int, ...] | None:
    """The smallest valid size that is no smaller than `spatial`. `traced` starts with a batch."""
    batch, *known = traced
    axes = names(len(known))

    def is_valid(size: Sequence[int]) -> bool:
        sizes = dict(zip(axes, (batch, *size), strict=True))
        return all(_holds(guard, sizes) for guard in guards)

    if is_valid(spatial):
        return tuple(spatial)
    # Most guards concern one axis, so each is searched with the others at sizes known to work.
    apart = []
    for axis, extent in enumerate(spatial):
        trials = [*range(extent, extent + _MOST_PADDING), max(extent, known[axis])]
        works = (n for n in trials if is_valid([*known[:axis], n, *known[axis + 1 :]]))
        apart.append(next(works, extent))
    rounded = [[n + -n % stride for n in spatial] for stride in _STRIDES]
    squares = [[max(size)] * len(size) for size in rounded]
    options = [apart, *rounded, *squares, list(map(max, spatial, known))]
    return min((tuple(size) for size in options if is_valid(size)), key=math.prod, default=None)
