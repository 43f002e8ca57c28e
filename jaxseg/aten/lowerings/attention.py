"""Attention on tensors in PyTorch's layout, `(..., heads, tokens, depth)`.

Usually the tokens are the flattened positions of a feature map. The queries then stay sharded, and
`ops.attention` gathers only the keys and values. In any other layout all three are gathered.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp

from jaxseg.aten.positionwise import for_products
from jaxseg.aten.tensor import Factor, Map, Tensor, is_local, local, move, plain, reshape, tidy
from jaxseg.aten.tokens import Tokens, is_spatial
from jaxseg.ops.attention import attend, attend_from_tokens, attention
from jaxseg.ops.pointwise import apply


class Term(NamedTuple):
    """A bias that is added to the scores. With a `fill`, a mask of the scores that it replaces."""

    values: Tensor
    fill: float | None


def lower_attention(q: Any, k: Any, v: Any, scale: float, terms: Sequence[Term]) -> Any:
    """`softmax(scale * q @ k.T) @ v`, with `terms` applied to the scores before the softmax.

    Each of `q`, `k` and `v` is a tensor or `Tokens`, and the result is in the form of `q`.
    """
    queries = _parts(q)
    keys = _parts(k)
    values = _parts(v)
    options: dict[str, Any] = {"scale": scale, "fills": tuple(term.fill for term in terms)}
    arrays = [plain(term.values) for term in terms]
    # `grid` is the part of the queries that is a feature map, and not a class token.
    grid = next(filter(is_spatial, queries), queries[0])
    is_by_key = all(term.shape[-2] == 1 for term in arrays)
    has_same_heads = q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
    if not (_is_by_head(grid) and is_by_key and has_same_heads):
        whole = [plain(for_products(x.value if isinstance(x, Tokens) else x)) for x in (q, k, v)]
        return apply(*whole, arrays, fn=partial(attend, **options))

    outer = grid.shape[:-2]
    batch = grid.data.shape[0]
    heads = math.prod(outer) // batch
    options["heads"] = heads

    def by_key(term: jax.Array) -> jax.Array:
        """A term as `(batch, heads, 1, keys)`."""
        return jnp.broadcast_to(term, (*outer, *term.shape[-2:])).reshape(batch, heads, 1, -1)

    def by_position(x: Tensor) -> Any:
        """A tensor as a plain array of `(batch, tokens, heads * depth)`."""
        by_head = reshape(plain(x), (batch, heads, *x.shape[-2:]))
        return reshape(move(by_head, 1, 2), (batch, x.shape[-2], -1))

    # A feature map's array may hold its positions in another order than PyTorch's. A term is in
    # PyTorch's order, so with terms the array can be used as it is only if the two agree.
    key_arrays = []
    value_arrays = []
    for key, value in _paired(keys, values):
        if (
            _is_by_head(key)
            and _is_by_head(value)
            and _are_alike(key, value, grid)
            and (not terms or _is_in_order(key))
        ):
            key_arrays.append(key.data)
            value_arrays.append(value.data)
        else:
            key_arrays.append(by_position(key))
            value_arrays.append(by_position(value))
    term_arrays = [apply(term, fn=by_key) for term in arrays]
    operands = (key_arrays, value_arrays, term_arrays)

    def result(query: Tensor) -> Tensor:
        if query is grid:
            data = attention(grid.data, *operands, **options)
            return Map(data, (*grid.groups[:-1], local(v.shape[-1])))
        y: Tensor = apply(by_position(query), *operands, fn=partial(attend_from_tokens, **options))
        y = move(reshape(y, (batch, query.shape[-2], heads, -1)), 1, 2)
        return reshape(y, (*query.shape[:-1], -1))

    results = tuple(map(result, queries))
    return results[0] if len(results) == 1 else Tokens(results, q.axis)


def _parts(x: Tensor | Tokens) -> list[Tensor]:
    """The runs of tokens that make up `x`, in the type of matrix products."""
    if isinstance(x, Tokens) and x.axis != x.ndim - 2:
        x = x.value
    return [for_products(part) for part in (x.parts if isinstance(x, Tokens) else [x])]


def _paired(keys: Sequence[Tensor], values: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each part of the keys with its values. If they are cut differently, both are joined."""
    if [x.shape[-2] for x in keys] == [x.shape[-2] for x in values]:
        return list(zip(keys, values, strict=True))
    axis = keys[0].ndim - 2
    return [(Tokens(tuple(keys), axis).value, Tokens(tuple(values), axis).value)]


def _is_by_head(x: Tensor) -> TypeGuard[Map]:
    """Whether `x` is a feature map that is laid out `(batch and heads, positions, channels)`."""
    if not isinstance(x, Map):
        return False
    *outer, tokens, depth = x.groups
    usual = tidy([Factor(0, x.data.shape[0]), Factor(None, x.data.shape[-1] // x.shape[-1])])
    is_usual = tidy(itertools.chain(*outer)) == usual
    return is_usual and all(factor.axis for factor in tokens) and is_local(depth)


def _are_alike(key: Map, value: Map, query: Map) -> bool:
    """Whether the keys and values are laid out as the queries, so their arrays need no change."""
    has_same_heads = key.groups[:-2] == value.groups[:-2] == query.groups[:-2]
    return has_same_heads and key.groups[-2] == value.groups[-2]


def _is_in_order(x: Map) -> bool:
    """Whether the tokens run through the spatial axes in the array's own order."""
    return list(x.groups[-2]) == sorted(x.groups[-2])
