"""The three ops that capture puts in the place of a Swin block's windows.

Between them, the array has one position for each window, with its tokens in the channels.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxseg.aten.lowerings.contraction import contract
from jaxseg.aten.lowerings.creation import dropout
from jaxseg.aten.lowerings.indexing import slice_
from jaxseg.aten.lowerings.reductions import softmax
from jaxseg.aten.lowerings.table import lowers
from jaxseg.aten.swin_partition import Partition
from jaxseg.aten.tensor import (
    Factor,
    Group,
    Map,
    Tensor,
    conform,
    elementwise,
    for_products,
    local,
    move,
    plain,
    reshape,
    tidy,
)
from jaxseg.ops.attention import window_attention
from jaxseg.ops.roll import Shift, shift
from jaxseg.ops.shuffle import depth_to_space, space_to_depth
from jaxseg.ops.stencil import Stencil


def _channels_last(shape: Sequence[int]) -> tuple[Group, ...]:
    """The groups of a tensor that PyTorch lays out as the array is."""
    return (*(tidy([Factor(axis, n)]) for axis, n in enumerate(shape[:-1])), local(shape[-1]))


def _windows(batch: int, counts: Sequence[int]) -> Group:
    """PyTorch's axis that counts the windows of all examples."""
    return tidy(Factor(axis, n) for axis, n in enumerate((batch, *counts)))


def _by_window(x: Tensor, cut: Partition) -> Map:
    windows = _windows(x.shape[0] // math.prod(cut.counts), cut.counts)
    return conform(x, (windows, *map(local, x.shape[1:])), 1 + len(cut.size))


@lowers("jaxseg::to_windows")
def to_windows(x: Tensor, *layout: Any) -> Tensor:
    """`(batch, *spatial, channels)` as `(windows, tokens, channels)`."""
    batch, *size, channels = x.shape
    cut = Partition.of(size, *layout)
    data = conform(x, _channels_last(x.shape), x.ndim - 1).data
    shifts = {a + 1: Shift(tuple(cut.rows(a).tolist()), by) for a, by in enumerate(cut.shift)}
    data = space_to_depth(
        shift(data, shifts), stencil=Stencil.of(len(size), cut.window, cut.window)
    )
    return move(Map(data, (_windows(batch, cut.counts), local(channels), local(cut.tokens))), 1, 2)


@lowers("jaxseg::from_windows")
def from_windows(x: Tensor, size: Sequence[int], *layout: Any) -> Tensor:
    cut = Partition.of(size, *layout)
    data = depth_to_space(_by_window(x, cut).data, factors=cut.window, groups=1)
    shifts = {a + 1: Shift(tuple(cut.slots(a).tolist()), -by) for a, by in enumerate(cut.shift)}
    data = shift(data, shifts)
    return Map(data, _channels_last(data.shape))


@lowers("jaxseg::window_attention", random=True)
def attend_in_windows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    scale: float,
    penalty: float,
    rate: float,
    *layout: Any,
) -> Tensor:
    """Of `(windows, tokens, heads, depth)`. The mask takes `penalty` off a score."""
    cut = Partition.of(*layout)
    q, k, v = (_by_window(for_products(x), cut) for x in (q, k, v))
    bias = slice_(slice_(plain(bias), 1, 0, cut.tokens), 2, 0, cut.tokens)
    sides: list[Any] = [_sides(cut, axis) for axis, by in enumerate(cut.shift) if by]
    if not rate:
        data = window_attention(
            [q.data, k.data, v.data, *sides], bias, scale=scale, penalty=penalty
        )
        return Map(data, v.groups)

    # Dropout draws a number for every score, so all of them are built.
    scores = contract(["wqhd", "wkhd"], [q, k], "whqk")
    scores = elementwise(lambda a, bias: a * scale + bias, scores, bias)
    if sides:
        batch = q.data.shape[0]
        tokens = cut.tokens
        code = reduce(lambda known, side: 2 * known + side, sides)
        code = np.broadcast_to(code, (batch, *cut.counts, tokens))
        of_keys = Map(code, (q.groups[0], (), (), local(tokens)))
        of_queries = reshape(of_keys, (-1, 1, tokens, 1))
        scores = elementwise(
            lambda a, i, j: jnp.where(i == j, a, a - penalty), scores, of_queries, of_keys
        )
    return contract(["whqk", "wkhd"], [dropout(softmax(scores, -1), rate, True), v], "wqhd")


def _sides(cut: Partition, axis: int) -> np.ndarray:
    """As a map that broadcasts along the other axes."""
    others = [other for other in range(1 + len(cut.size)) if other != axis + 1]
    return np.expand_dims(cut.sides(axis), others)
