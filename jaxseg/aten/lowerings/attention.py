"""Attention on PyTorch's `(..., tokens, depth)`, with the queries left split wherever they are."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxseg.aten.tensor import (
    Factor,
    Map,
    Tensor,
    for_products,
    is_local,
    local,
    move,
    plain,
    reshape,
    tidy,
)
from jaxseg.aten.tokens import Tokens, is_spatial
from jaxseg.ops.attention import attend, attend_from_tokens, attention
from jaxseg.ops.pointwise import apply


class Term(NamedTuple):
    """A bias of the scores, or with a `fill`, a mask of those that become it."""

    values: Tensor
    fill: float | None


def attended(q: Any, k: Any, v: Any, scale: float, terms: Sequence[Term]) -> Any:
    """`softmax(scale * q @ k.T) @ v`, with `terms` on the scores. Each may be `Tokens`."""
    queries, keys, values = map(_parts, (q, k, v))
    options: dict[str, Any] = {"scale": scale, "fills": tuple(term.fill for term in terms)}
    arrays = [plain(term.values) for term in terms]
    grid = next(filter(is_spatial, queries), queries[0])
    is_by_key = all(term.shape[-2] == 1 for term in arrays)
    if not (_is_by_head(grid) and is_by_key and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]):
        whole = [plain(for_products(x.value if isinstance(x, Tokens) else x)) for x in (q, k, v)]
        return apply(*whole, arrays, fn=partial(attend, **options))

    outer = grid.shape[:-2]
    batch = grid.data.shape[0]
    heads = options["heads"] = math.prod(outer) // batch

    def by_key(term: Any) -> Any:
        return jnp.broadcast_to(term, (*outer, *term.shape[-2:])).reshape(batch, heads, 1, -1)

    def by_position(x: Tensor) -> Any:
        by_head = reshape(plain(x), (batch, heads, *x.shape[-2:]))
        return reshape(move(by_head, 1, 2), (batch, x.shape[-2], -1))

    # A map's array has its positions in an order of its own, which a term does not follow.
    arranged = [
        (key.data, value.data)
        if _are_alike(key, value, grid) and (not terms or _is_in_order(key))
        else (by_position(key), by_position(value))
        for key, value in _paired(keys, values)
    ]
    given = (*map(list, zip(*arranged, strict=True)), [apply(t, fn=by_key) for t in arrays])

    def result(query: Tensor) -> Tensor:
        if query is grid:
            data = attention(grid.data, *given, **options)
            return Map(data, (*grid.groups[:-1], local(v.shape[-1])))
        y = apply(by_position(query), *given, fn=partial(attend_from_tokens, **options))
        y = move(reshape(y, (batch, query.shape[-2], heads, -1)), 1, 2)
        return reshape(y, (*query.shape[:-1], -1))

    results = tuple(map(result, queries))
    return results[0] if len(results) == 1 else Tokens(results, q.axis)


def _parts(x: Any) -> list[Tensor]:
    if isinstance(x, Tokens) and x.axis != x.ndim - 2:
        x = x.value
    return [for_products(part) for part in (x.parts if isinstance(x, Tokens) else [x])]


def _paired(keys: Sequence[Tensor], values: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each part of the keys with its values. If they are cut differently, both are joined."""
    if [x.shape[-2] for x in keys] == [x.shape[-2] for x in values]:
        return list(zip(keys, values, strict=True))
    axis = keys[0].ndim - 2
    return [(Tokens(tuple(keys), axis).value, Tokens(tuple(values), axis).value)]


def _is_by_head(x: Tensor) -> bool:
    """Whether it is a map that is laid out `(batch and heads, positions, channels)`."""
    if not isinstance(x, Map):
        return False
    *outer, tokens, depth = x.groups
    usual = tidy([Factor(0, x.data.shape[0]), Factor(None, x.data.shape[-1] // x.shape[-1])])
    is_usual = tidy(itertools.chain(*outer)) == usual
    return is_usual and all(factor.axis for factor in tokens) and is_local(depth)


def _are_alike(key: Tensor, value: Tensor, query: Map) -> bool:
    """Whether their arrays can be used as they are."""
    if not all(_is_by_head(x) and x.groups[:-2] == query.groups[:-2] for x in (key, value)):
        return False
    return bool(key.groups[-2] == value.groups[-2])


def _is_in_order(x: Map) -> bool:
    return list(x.groups[-2]) == sorted(x.groups[-2])
