"""Matrix products, put off until it is clear whether they are attention."""

import itertools
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp

from jaxseg.graph.lowerings.contraction import contract, multiply_matrices
from jaxseg.graph.lowerings.creation import dropout
from jaxseg.graph.lowerings.reductions import softmax
from jaxseg.graph.lowerings.table import lowers
from jaxseg.graph.tensor import (
    Factor,
    Map,
    Tensor,
    elementwise,
    is_local,
    local,
    move,
    permute,
    plain,
    reshape,
    tidy,
)
from jaxseg.ops.attention import attend, attention
from jaxseg.ops.pointwise import apply


@dataclass(frozen=True)
class Product:
    """`scale * left @ right`, then a softmax along `axis` if it has one, not yet computed.

    If the next op multiplies it by values, the three steps are attention, and the matrix of all
    pairs is never built.
    """

    left: Tensor
    right: Tensor
    scale: float = 1
    axis: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.left.shape[:-1], self.right.shape[-1])

    @property
    def ndim(self) -> int:
        return int(self.left.ndim)

    def scaled(self, factor: float) -> "Product":
        return replace(self, scale=self.scale * factor)

    def transposed(self) -> "Product":
        axis = None if self.axis is None else -3 - self.axis
        return Product(move(self.right, -1, -2), move(self.left, -1, -2), self.scale, axis)

    @cached_property
    def value(self) -> Tensor:
        y, scale = multiply_matrices(self.left, self.right), self.scale
        y = y if scale == 1 else elementwise(lambda a: a * scale, y)
        return y if self.axis is None else softmax(y, self.axis)


def forced(value: Any) -> Any:
    """A value, computed if it was put off."""
    return value.value if isinstance(value, Product) else value


@lowers("matmul", "bmm", "mm", "mv", "dot", "vdot", lazy=True)
def matmul(a: Any, b: Any) -> Any:
    if a.ndim < 3 or a.shape[:-2] != b.shape[:-2]:
        return multiply_matrices(forced(a), forced(b))
    if isinstance(a, Product) and a.axis == -1:
        return _attention(a.left, move(a.right, -1, -2), forced(b), a.scale)
    if isinstance(b, Product) and b.axis == -2:
        return move(matmul(b.transposed(), move(forced(a), -1, -2)), -1, -2)
    a, b = forced(a), forced(b)
    # A sum over positions, as in attention between channels, gives a small matrix.
    over_space = isinstance(a, Map) and not is_local(a.groups[-1])
    return multiply_matrices(a, b) if over_space else Product(a, b)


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
    inner, rows, columns = first - set(result), first - second, second - first
    if len(result) < 3 or not len(inner) == len(rows) == len(columns) == 1 or inner == rows:
        return None
    (k,), (i,), (j,) = inner, rows, columns
    lazy = [t for t, x in zip(terms, operands, strict=True) if isinstance(x, Product)]
    batch = "".join(c for c in (*lazy, result)[0] if c not in (i, j, k))
    wanted = (batch + i + k, batch + k + j)
    a, b = (
        reorder(x, [t.index(c) for c in w]) for x, t, w in zip(operands, terms, wanted, strict=True)
    )
    return reorder(matmul(a, b), [(batch + i + j).index(c) for c in result])


@lowers("permute", lazy=True)
def reorder(x: Any, order: Sequence[int]) -> Any:
    order, rank = [axis % x.ndim for axis in order], x.ndim
    if isinstance(x, Product) and order[:-2] == list(range(rank - 2)):
        return x if order[-1] == rank - 1 else x.transposed()
    return permute(forced(x), order)


@lowers("scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if enable_gqa:
        copies = q.shape[-3] // k.shape[-3]
        k, v = (apply(plain(x), fn=lambda a: jnp.repeat(a, copies, -3)) for x in (k, v))
    if is_causal:
        mask = jnp.tri(q.shape[-2], k.shape[-2], dtype=bool)
    if mask is not None and mask.dtype == bool:
        mask = elementwise(lambda seen: jnp.where(seen, 0, -jnp.inf), mask)
    if rate:
        scores = Product(q, move(k, -1, -2), scale).value
        scores = scores if mask is None else elementwise(jnp.add, scores, mask)
        return multiply_matrices(dropout(softmax(scores, -1), rate, True), v)
    return _attention(q, k, v, scale, mask)


def _attention(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """Queries stay split when they are laid out `(batch and heads, positions, channels)`."""
    if bias is None and isinstance(q, Map) and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        *outer, tokens, depth = q.groups
        batch, heads = q.data.shape[0], q.data.shape[-1] // q.shape[-1]
        usual = tidy([Factor(0, batch), Factor(None, heads)])
        if (
            tidy(itertools.chain(*outer)) == usual
            and all(f.axis for f in tokens)
            and is_local(depth)
        ):
            alike = all(
                isinstance(x, Map)
                and x.groups[:-2] == q.groups[:-2]
                and x.groups[-2] == k.groups[-2]
                and all(f.axis for f in x.groups[-2])
                and is_local(x.groups[-1])
                for x in (k, v)
            )
            keys, values = (x.data if alike else _by_position(x, batch, heads) for x in (k, v))
            data = attention(q.data, keys, values, heads=heads, scale=scale)
            return Map(data, (*outer, tokens, local(v.shape[-1])))
    arrays = [plain(x) for x in (q, k, v, bias)]
    return apply(*arrays, fn=lambda q, k, v, bias: attend(q, k, v, scale, bias))


def _by_position(x: Tensor, batch: int, heads: int) -> Any:
    by_head = reshape(plain(x), (batch, heads, *x.shape[-2:]))
    return reshape(move(by_head, 1, 2), (batch, x.shape[-2], heads * x.shape[-1]))


@lowers("softmax", "_softmax", "_safe_softmax", lazy=True)
def softmax_of_product(x: Any, axis: int, dtype: Any = None) -> Any:
    if isinstance(x, Product) and x.axis is None and axis % x.ndim >= x.ndim - 2:
        return replace(x, axis=axis % x.ndim - x.ndim)
    return softmax(forced(x), axis)
