"""Sums of products, on maps that stay split."""

import itertools
import string
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxseg.aten.context import current
from jaxseg.aten.lowerings.table import lowers
from jaxseg.aten.tensor import (
    Group,
    Map,
    Tensor,
    conform,
    elementwise,
    for_sums,
    is_float,
    is_local,
    local,
    plain,
)
from jaxseg.ops.numerics import precision
from jaxseg.ops.pointwise import apply, pointwise


def contract(terms: Sequence[str], tensors: Sequence[Tensor], result: str) -> Tensor:
    """Einsum. Maps stay split unless one spatial axis would have to play two parts."""
    maps = [x for x in tensors if isinstance(x, Map)]
    if not any(map(is_float, tensors)):
        tensors = [for_sums(x) for x in tensors]
        dtype = jnp.int64
    else:
        dtype = current.get().dtype if maps else current.get().wide

    def multiply(*operands: Any) -> Any:
        cast = (a if isinstance(a, list) else a.astype(dtype) for a in operands)
        return jnp.einsum(*cast, precision=precision())

    pattern = _pattern(terms, tensors)
    if pattern is None:
        numbered = [[ord(letter) for letter in term] for term in (*terms, result)]
        return apply(*map(plain, tensors), fn=lambda *a: multiply(*_woven(a, numbered)))

    # One label for each factor. The batch and the spatial axes are labelled by their places.
    lead = maps[0].lead
    fresh = itertools.count(lead)
    labels = {
        letter: [next(fresh) if f.axis is None else f.axis for f in group]
        for letter, group in pattern.items()
    }
    arrays = []
    shapes = []
    numbered = []
    is_map = []
    for term, x in zip(terms, tensors, strict=True):
        groups = [pattern[c] if size > 1 else () for c, size in zip(term, x.shape, strict=True)]
        named = [
            (f, n)
            for c, g in zip(term, groups, strict=True)
            if g
            for f, n in zip(g, labels[c], strict=True)
        ]
        is_map.append(isinstance(x, Map) or any(f.axis for f, _ in named))
        if is_map[-1]:
            x = conform(x, groups, lead).data
            named = [(f, n) for f, n in named if f.axis is None]
        arrays.append(x)
        shapes.append([f.size for f, _ in named])
        numbered.append([*(range(lead) if is_map[-1] else ()), *(n for _, n in named)])
    kept = [n for letter in result for n in labels[letter]]
    summed = [n for c in pattern if c not in result for n in labels[c] if n < lead]
    order = sorted(range(len(arrays)), key=lambda i: not is_map[i])
    final = [*(n for n in range(lead) if n not in summed), *(n for n in kept if n >= lead)]

    def fn(*operands: Any) -> Any:
        split = [
            a.reshape(*(a.shape[:-1] if is_map[i] else ()), *shapes[i])
            for i, a in zip(order, operands, strict=True)
        ]
        y = jnp.expand_dims(
            multiply(*_woven(split, [*(numbered[i] for i in order), final])), summed
        )
        return y.reshape(*y.shape[:lead], -1)

    ordered = [arrays[i] for i in order]
    count = sum(is_map)
    data = (
        apply(*ordered, fn=fn)
        if any(summed)
        else pointwise(ordered[:count], *ordered[count:], fn=fn)
    )
    return Map(data, tuple(pattern[letter] for letter in result))


def _woven(arrays: Sequence[Any], labels: Sequence[list[int]]) -> list[Any]:
    """Einsum's arguments as each array and then its labels, with the result's labels last."""
    return [*itertools.chain(*zip(arrays, labels[:-1], strict=True)), labels[-1]]


def _pattern(terms: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Group] | None:
    """The factors of each letter, or None if there are no maps, or they cannot stay maps."""
    pairs = list(zip(terms, tensors, strict=True))
    if len({x.lead for x in tensors if isinstance(x, Map)}) != 1:
        return None
    if any(len(set(term)) < len(term) for term in terms):
        return None
    pattern: dict[str, Group] = {}
    for term, x in sorted(pairs, key=lambda pair: not isinstance(pair[1], Map)):
        groups = x.groups if isinstance(x, Map) else map(local, x.shape)
        for letter, group in zip(term, groups, strict=True):
            known = pattern.get(letter) or ()
            pattern[letter] = group if is_local(known) and not is_local(group) else known or group
    placed = [f.axis for group in pattern.values() for f in group if f.axis is not None]
    return pattern if len(set(placed)) == len(placed) else None


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    batch = string.ascii_uppercase[: max(a.ndim, b.ndim, 2) - 2]
    rows = "i" if a.ndim > 1 else ""
    columns = "j" if b.ndim > 1 else ""
    terms = [(batch + rows + "k")[-a.ndim :], (batch + "k" + columns)[-b.ndim :]]
    return contract(terms, [a, b], batch + rows + columns)


@lowers("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    batch = string.ascii_uppercase[: x.ndim - 1]
    y = contract([batch + "i", "oi"], [x, weight], batch + "o")
    return y if bias is None else elementwise(jnp.add, y, bias, dtype=y.dtype)
