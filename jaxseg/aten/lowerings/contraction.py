"""Sums of products (einsum, matrix products and `linear`), on feature maps that stay sharded.

A letter of an einsum names a PyTorch axis, which in a `Map` is a group of factors. So the einsum is
rewritten with one numeric label for each factor, and then runs on the arrays as they lie. In
"bchw,oc->bohw", b, h and w become the array's axes 0, 1 and 2, and c and o get the new labels 3 and
4.
"""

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
    """Compute an einsum. Feature maps stay sharded unless two letters need the same spatial axis.

    Args:
        terms: The letters of each operand, such as `["bchw", "oc"]`.
        tensors: The operands.
        result: The letters of the result.
    """
    maps = [x for x in tensors if isinstance(x, Map)]
    if not any(map(is_float, tensors)):
        tensors = [for_sums(x) for x in tensors]
        dtype = jnp.int64
    else:
        dtype = current.get().dtype if maps else current.get().wide

    def multiply(*operands: Any) -> Any:
        cast = (a if isinstance(a, list) else a.astype(dtype) for a in operands)
        return jnp.einsum(*cast, precision=precision())

    pattern = _letter_groups(terms, tensors)
    if pattern is None:
        numbered = [[ord(letter) for letter in term] for term in (*terms, result)]
        return apply(*map(plain, tensors), fn=lambda *a: multiply(*_interleaved(a, numbered)))

    # Each factor gets a label. That of the batch or a spatial axis is its axis in the array.
    lead = maps[0].lead
    channel_labels = itertools.count(lead)
    labels = {
        letter: [next(channel_labels) if f.axis is None else f.axis for f in group]
        for letter, group in pattern.items()
    }
    # For each operand: its array, the sizes that its channels split into, and its labels.
    arrays: list[Any] = []
    shapes = []
    numbered = []
    is_map = []
    for term, x in zip(terms, tensors, strict=True):
        groups = [pattern[c] if size > 1 else () for c, size in zip(term, x.shape, strict=True)]
        labelled = [
            (factor, label)
            for letter, group in zip(term, groups, strict=True)
            if group
            for factor, label in zip(group, labels[letter], strict=True)
        ]
        is_map.append(isinstance(x, Map) or any(f.axis for f, _ in labelled))
        if is_map[-1]:
            x = conform(x, groups, lead).data
            labelled = [(f, n) for f, n in labelled if f.axis is None]
        arrays.append(x)
        shapes.append([f.size for f, _ in labelled])
        numbered.append([*(range(lead) if is_map[-1] else ()), *(n for _, n in labelled)])
    result_labels = [n for letter in result for n in labels[letter]]
    # The batch and spatial axes that are summed over stay in the array, with size 1.
    summed = [n for c in pattern if c not in result for n in labels[c] if n < lead]
    order = sorted(range(len(arrays)), key=lambda i: not is_map[i])
    output_labels = [
        *(n for n in range(lead) if n not in summed),
        *(n for n in result_labels if n >= lead),
    ]

    def fn(*operands: Any) -> Any:
        split = [
            a.reshape(*(a.shape[:-1] if is_map[i] else ()), *shapes[i])
            for i, a in zip(order, operands, strict=True)
        ]
        operand_labels = [numbered[i] for i in order]
        y = multiply(*_interleaved(split, [*operand_labels, output_labels]))
        y = jnp.expand_dims(y, summed)
        return y.reshape(*y.shape[:lead], -1)

    ordered = [arrays[i] for i in order]
    map_count = sum(is_map)
    if any(summed):  # A sum over a spatial axis reaches across devices.
        data = apply(*ordered, fn=fn)
    else:
        data = pointwise(ordered[:map_count], *ordered[map_count:], fn=fn)
    return Map(data, tuple(pattern[letter] for letter in result))


def _interleaved(arrays: Sequence[Any], labels: Sequence[list[int]]) -> list[Any]:
    """Einsum's arguments as each array and then its labels, with the result's labels last."""
    return [*itertools.chain(*zip(arrays, labels[:-1], strict=True)), labels[-1]]


def _letter_groups(terms: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Group] | None:
    """The factors of each letter, or None if no operand is a `Map`, or one must be gathered."""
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
    """`a @ b`, with PyTorch's rules for vectors and for batch axes."""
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
