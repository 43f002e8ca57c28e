"""Lowerings of the three ops that capture puts in the place of a Swin block's window attention.

`to_windows` cuts a feature map into attention windows, `window_attention` attends within each, and
`from_windows` joins them again. In between, the array has one position for each attention window,
with its tokens in the channels, so it stays sharded. An op's last arguments, `layout`, are those of
`Partition.of`.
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
from jaxseg.aten.positionwise import elementwise, for_products
from jaxseg.aten.swin_partition import Partition
from jaxseg.aten.tensor import (
    Factor,
    FactorGroup,
    Map,
    Tensor,
    conform,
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


def _channels_last(shape: Sequence[int]) -> tuple[FactorGroup, ...]:
    """The groups of a tensor that PyTorch lays out as the array is."""
    return (*(tidy([Factor(axis, n)]) for axis, n in enumerate(shape[:-1])), local(shape[-1]))


def _windows(batch: int, counts: Sequence[int]) -> FactorGroup:
    """The group of PyTorch's axis that counts the attention windows of all examples."""
    return tidy(Factor(axis, n) for axis, n in enumerate((batch, *counts)))


def _by_window(x: Tensor, partition: Partition) -> Map:
    """`x`, which is `(windows, ...)`, as a `Map` with one position for each attention window."""
    windows = _windows(x.shape[0] // math.prod(partition.counts), partition.counts)
    return conform(x, (windows, *map(local, x.shape[1:])), 1 + len(partition.size))


@lowers("jaxseg::to_windows")
def to_windows(x: Tensor, *layout: Any) -> Tensor:
    """Rearrange `(batch, *spatial, channels)` as `(attention windows, tokens, channels)`."""
    batch, *size, channels = x.shape
    partition = Partition.of(size, *layout)
    data = conform(x, _channels_last(x.shape), x.ndim - 1).data
    shifts = {
        a + 1: Shift(tuple(partition.rows(a).tolist()), by) for a, by in enumerate(partition.shift)
    }
    stencil = Stencil.of(len(size), partition.window, partition.window)
    data = space_to_depth(shift(data, shifts), stencil=stencil)
    groups = (_windows(batch, partition.counts), local(channels), local(partition.tokens))
    return move(Map(data, groups), 1, 2)


@lowers("jaxseg::from_windows")
def from_windows(x: Tensor, size: Sequence[int], *layout: Any) -> Tensor:
    """The reverse of `to_windows`, for a feature map of this spatial `size`."""
    partition = Partition.of(size, *layout)
    data = depth_to_space(_by_window(x, partition).data, factors=partition.window, groups=1)
    shifts = {
        a + 1: Shift(tuple(partition.slots(a).tolist()), -by)
        for a, by in enumerate(partition.shift)
    }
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
    """Attention within each attention window, on tensors of `(windows, tokens, heads, depth)`.

    `penalty` is taken off the score of two tokens that the shift brought together from opposite
    edges. `rate` is that of the dropout on the attention weights.
    """
    partition = Partition.of(*layout)
    q = _by_window(for_products(q), partition)
    k = _by_window(for_products(k), partition)
    v = _by_window(for_products(v), partition)
    # A shrunk attention window uses the first rows and columns of the bias.
    bias = slice_(plain(bias), 1, 0, partition.tokens)
    bias = slice_(bias, 2, 0, partition.tokens)
    sides: list[Any] = [_sides(partition, axis) for axis, by in enumerate(partition.shift) if by]
    if not rate:
        data = window_attention(
            [q.data, k.data, v.data, *sides], plain(bias), scale=scale, penalty=penalty
        )
        return Map(data, v.groups)

    # Dropout draws a number for every score, so all of them are built.
    scores = contract(["wqhd", "wkhd"], [q, k], "whqk")
    scores = elementwise(lambda a, bias: a * scale + bias, scores, bias)
    if sides:
        batch = q.data.shape[0]
        tokens = partition.tokens
        # Tokens attend to each other only within a region: the same side of every axis's seam.
        region: Any = reduce(lambda known, side: 2 * known + side, sides)
        region = np.broadcast_to(region, (batch, *partition.counts, tokens))
        of_keys = Map(region, (q.groups[0], (), (), local(tokens)))
        of_queries = reshape(of_keys, (-1, 1, tokens, 1))
        scores = elementwise(
            lambda a, i, j: jnp.where(i == j, a, a - penalty), scores, of_queries, of_keys
        )
    return contract(["whqk", "wkhd"], [dropout(softmax(scores, -1), rate, True), v], "wqhd")


def _sides(partition: Partition, axis: int) -> np.ndarray:
    """`Partition.sides`, as a feature map that broadcasts along the other axes."""
    others = [other for other in range(1 + len(partition.size)) if other != axis + 1]
    return np.expand_dims(partition.sides(axis), others)
