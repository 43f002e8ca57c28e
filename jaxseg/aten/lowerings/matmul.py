"""Matrix products, put off until it is clear whether they are attention."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp

from jaxseg.aten.context import current
from jaxseg.aten.lowerings.attention import Term, attended
from jaxseg.aten.lowerings.contraction import contract, multiply_matrices
from jaxseg.aten.lowerings.creation import converted, dropout
from jaxseg.aten.lowerings.reductions import reduce, softmax, zero_where
from jaxseg.aten.lowerings.table import lowers
from jaxseg.aten.tensor import (
    Map,
    Tensor,
    cast,
    elementwise,
    is_local,
    is_tensor,
    move,
    permute,
    plain,
    reshape,
)
from jaxseg.aten.tokens import Tokens
from jaxseg.ops.attention import adjusted
from jaxseg.ops.pointwise import apply


@dataclass(frozen=True)
class Product:
    """`scale * left @ right`, its `terms`, then a softmax along `axis` if any, not yet computed.

    If the next op multiplies it by values, the steps are attention, and the matrix of all
    pairs is never built.

    Attributes:
        dtype: The float type of the op that multiplied. A later op may have another.
        result_dtype: The type that the graph gives the latest of the steps, if it gives one.
    """

    left: Tensor
    right: Tensor
    scale: float = 1
    axis: int | None = None
    terms: tuple[Term, ...] = ()
    dtype: Any = field(default_factory=lambda: current.get().dtype)
    result_dtype: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.left.shape[:-1], self.right.shape[-1])

    @property
    def ndim(self) -> int:
        return int(self.left.ndim)

    @property
    def is_bare(self) -> bool:
        return self.axis is None and not self.terms

    def can_scale(self, factor: Any) -> bool:
        """Whether this is one number, which can be applied before the product is computed."""
        if not is_tensor(factor):
            return self.is_bare
        is_number = factor.ndim == 0 and not isinstance(factor, Map)
        return self.is_bare and is_number and not isinstance(self.left, Tokens)

    def scaled(self, factor: Any) -> "Product":
        if is_tensor(factor):
            return replace(self, left=elementwise(jnp.multiply, self.left, factor))
        return replace(self, scale=self.scale * factor)

    def takes(self, term: Any) -> bool:
        """Whether this can be a bias or a mask: it comes before the softmax, and adds no size."""
        if self.axis is not None or not is_tensor(term) or term.ndim > self.ndim:
            return False
        pairs = zip(term.shape[::-1], self.shape[::-1], strict=False)
        return all(given in (1, own) for given, own in pairs)

    def with_term(self, values: Tensor, fill: float | None = None) -> "Product":
        values = reshape(values, (1,) * (self.ndim - values.ndim) + tuple(values.shape))
        return replace(self, terms=(*self.terms, Term(values, fill)))

    def transposed(self) -> "Product":
        axis = None if self.axis is None else -3 - self.axis
        terms = tuple(Term(_swapped(values), fill) for values, fill in self.terms)
        left = _swapped(self.right)
        return replace(self, left=left, right=_swapped(self.left), axis=axis, terms=terms)

    @cached_property
    def value(self) -> Tensor:
        with replace(current.get(), op_dtype=self.dtype).as_current():
            y = multiply_matrices(forced(self.left), forced(self.right))
        y = y if self.result_dtype is None else cast(y, self.result_dtype)
        scale = self.scale
        y = y if scale == 1 else elementwise(lambda a: a * scale, y)
        for values, fill in self.terms:
            y = elementwise(partial(adjusted, fill=fill), y, values)
        return y if self.axis is None else softmax(y, self.axis)


def forced(value: Any) -> Any:
    """A value, computed or joined if that was put off."""
    return value.value if isinstance(value, Product | Tokens) else value


def _computed(value: Any) -> Any:
    """The same, except that tokens stay apart."""
    return value.value if isinstance(value, Product) else value


def _swapped(x: Any) -> Any:
    """With its last two axes exchanged."""
    if not isinstance(x, Tokens):
        return move(x, -1, -2)
    return x.each(_swapped, {x.ndim - 1: -2, x.ndim - 2: -1}.get(x.axis, x.axis))


@lowers("matmul", "bmm", "mm", "mv", "dot", "vdot", lazy=True)
def matmul(a: Any, b: Any) -> Any:
    if a.ndim < 3 or a.shape[:-2] != b.shape[:-2]:
        return multiply_matrices(forced(a), forced(b))
    if isinstance(a, Product) and a.axis == -1:
        # Models compute their scores in float32 where 16 bits would overflow.
        context = current.get()
        with replace(context, op_dtype=jnp.promote_types(a.dtype, context.dtype)).as_current():
            return attended(a.left, _swapped(a.right), _computed(b), a.scale, a.terms)
    if isinstance(b, Product) and b.axis == -2:
        return _swapped(matmul(b.transposed(), _swapped(_computed(a))))
    a = _computed(a)
    b = _computed(b)
    # A sum over positions, as in attention between channels, gives a small matrix.
    over_space = isinstance(a, Map) and not is_local(a.groups[-1])
    return multiply_matrices(a, forced(b)) if over_space else Product(a, b)


@lowers("addmm", "baddbmm")
def addmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if beta == 0 and a.ndim == 3:
        return Product(a, b, alpha)
    return elementwise(
        lambda x, y: alpha * y + (beta * x if beta else 0), x, multiply_matrices(a, b)
    )


@lowers("einsum", lazy=True)
def einsum(equation: str, operands: Sequence[Any], path: Any = None) -> Any:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [
        x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)
    ]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    result = result.replace("...", spare)
    product = _as_matmul(terms, operands, result)
    return contract(terms, list(map(forced, operands)), result) if product is None else product


def _as_matmul(terms: Sequence[str], operands: Sequence[Any], result: str) -> Any:
    """A batched matrix product in other letters, through `matmul`, which can spot attention."""
    if len(terms) != 2 or any(len(set(t)) != len(result) or len(t) != len(result) for t in terms):
        return None
    first, second = map(set, terms)
    inner = first - set(result)
    rows = first - second
    columns = second - first
    if len(result) < 3 or not len(inner) == len(rows) == len(columns) == 1 or inner == rows:
        return None
    (k,) = inner
    (i,) = rows
    (j,) = columns
    lazy = [t for t, x in zip(terms, operands, strict=True) if isinstance(x, Product)]
    batch = "".join(c for c in (*lazy, result)[0] if c not in (i, j, k))
    wanted = (batch + i + k, batch + k + j)
    a, b = (
        reorder(x, [t.index(c) for c in w]) for x, t, w in zip(operands, terms, wanted, strict=True)
    )
    return reorder(matmul(a, b), [(batch + i + j).index(c) for c in result])


@lowers("permute", lazy=True)
def reorder(x: Any, order: Sequence[int]) -> Any:
    order = [axis % x.ndim for axis in order]
    rank = x.ndim
    if isinstance(x, Product) and order[:-2] == list(range(rank - 2)):
        return x if order[-1] == rank - 1 else x.transposed()
    if isinstance(x, Tokens):
        return x.each(partial(permute, order=order), order.index(x.axis))
    return permute(forced(x), order)


@lowers("scaled_dot_product_attention", lazy=True)
def scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    rate: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q = _computed(q)
    k = _computed(k)
    v = _computed(v)
    mask = forced(mask)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if enable_gqa and (copies := q.shape[-3] // k.shape[-3]) > 1:
        k, v = (apply(plain(forced(x)), fn=lambda a: jnp.repeat(a, copies, -3)) for x in (k, v))
    scores = Product(q, _swapped(k), scale)
    sees_nothing = None
    if is_causal:
        scores = scores.with_term(~jnp.tri(q.shape[-2], k.shape[-2], dtype=bool), -math.inf)
    elif mask is not None:
        is_bias = mask.dtype != bool
        is_hidden = elementwise(jnp.isneginf if is_bias else jnp.logical_not, mask)
        sees_nothing = reduce("min", is_hidden, -1, True)
        term = zero_where(sees_nothing, mask if is_bias else is_hidden)
        scores = scores.with_term(term, None if is_bias else -math.inf)
    if rate:
        y = multiply_matrices(dropout(softmax(scores.value, -1), rate, True), forced(v))
    else:
        y = attended(q, k, v, scale, scores.terms)
    if sees_nothing is None:
        return y
    # PyTorch gives zeros to a query whose keys are all masked.
    zeroed = partial(zero_where, sees_nothing)
    return y.each(zeroed, y.axis) if isinstance(y, Tokens) else zeroed(y)


@lowers("softmax", lazy=True)
def softmax_of_product(x: Any, axis: int, dtype: Any = None) -> Any:
    if isinstance(x, Product) and x.axis is None and axis % x.ndim >= x.ndim - 2:
        return replace(x, axis=axis % x.ndim - x.ndim)
    return softmax(converted(forced(x), dtype), axis)


lowers("_softmax", lazy=True)(lambda x, axis, half_to_float: softmax_of_product(x, axis))
