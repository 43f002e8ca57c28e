"""Rules for reshapes, transposes, broadcasts and joins."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.aten import tensor as tensors
from jaxseg.aten.lowerings.indexing import cat
from jaxseg.aten.tensor import Map, Tensor, is_local
from jaxseg.jaxpr.layout import has_channels_in_space, spatial_axis
from jaxseg.jaxpr.rules.arithmetic import combined
from jaxseg.jaxpr.rules.table import Site, reads
from jaxseg.jaxpr.values import (
    Broadcast,
    Reshape,
    Selection,
    Shape,
    Value,
    broadcast,
    compact,
    has_map,
    tensor,
)
from jaxseg.ops.row_tables import keeps_row_tables
from jaxseg.sharding.halo import along


def _unshuffled(value: Value) -> Tensor:
    """Its tensor, without carrying out a pixel shuffle that the next reshape may undo."""
    return value.regrouped if isinstance(value, Reshape) else tensor(value)


def _shuffled_later(x: Tensor) -> Value:
    is_shuffle = isinstance(x, Map) and has_channels_in_space(x.groups)
    return Reshape(x.shape, x.dtype, x) if is_shuffle else x


def reshaped(value: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if isinstance(value, Reshape) and isinstance(value.source, Selection):
        value = value.source
    if shape == value.shape:
        return value
    if isinstance(value, Selection):
        return Reshape(shape, value.dtype, value)
    if isinstance(value, Broadcast) and (smaller := _before_broadcast(value, shape)) is not None:
        return broadcast(reshaped(value.source, smaller), shape)
    x = _unshuffled(value)
    return _shuffled_later(tensors.reshape(x, shape)) if isinstance(x, Map) else x.reshape(shape)


def _before_broadcast(value: Broadcast, shape: Shape) -> Shape | None:
    """What to reshape a broadcast's source to, unless `shape` mixes repeated axes with others."""
    if not value.source.shape:
        return ()
    pairs = zip(value.shape, value.source.shape, strict=True)
    runs = itertools.groupby((pair for pair in pairs if pair[0] > 1), key=lambda pair: pair[1] == 1)
    pending = [(repeats, math.prod(extent for extent, _ in run)) for repeats, run in runs]
    smaller = []
    for extent in shape:
        if extent == 1:
            smaller.append(1)
            continue
        repeats, left = pending.pop(0)
        if left % extent:
            return None
        smaller.append(1 if repeats else extent)
        if left > extent:
            pending.insert(0, (repeats, left // extent))
    return tuple(smaller)


@reads("reshape", "squeeze", reads_any=True)
def reshape(site: Site, x: Value) -> Value:
    order = site.params["dimensions"] if site.name == "reshape" else None
    return reshaped(x if order is None else transposed(x, order), site.shape)


def transposed(value: Value, order: Sequence[int]) -> Value:
    shape = [value.shape[axis] for axis in order]
    if not compact(value).shape:
        return broadcast(value, shape)
    x = _unshuffled(compact(value))
    y = _shuffled_later(tensors.permute(x, order)) if isinstance(x, Map) else x.transpose(order)
    return broadcast(y, shape)


@reads("transpose", reads_any=True)
def transpose(site: Site, x: Value) -> Value:
    return transposed(x, list(map(int, site.params["permutation"])))


@reads("broadcast_in_dim", reads_any=True)
def broadcast_in_dim(site: Site, x: Value) -> Value | None:
    source = compact(x)
    axes = list(site.params["broadcast_dimensions"])
    if axes != sorted(axes):
        return None
    if not source.shape:
        return broadcast(source, site.shape)
    extents = dict(zip(axes, source.shape, strict=True))
    shape = [extents.get(axis, 1) for axis in range(len(site.shape))]
    return broadcast(reshaped(source, shape), site.shape)


@reads("concatenate")
def concatenate(site: Site, *parts: Value) -> Value | None:
    return joined(parts, site.params["dimension"])


@reads("stack")
def stack(site: Site, *parts: Value) -> Value | None:
    return stacked(parts, site.params["axis"])


def stacked(parts: Sequence[Value], axis: int) -> Value | None:
    shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
    return joined([reshaped(part, shape) for part in parts], axis)


def joined(parts: Sequence[Value], axis: int) -> Value | None:
    """Concatenate values, of which at least one is made from a feature map."""
    parts = [part for part in parts if part.shape[axis]]
    selections = [Selection.of(part) for part in parts if not _is_spread(part)]
    if len(selections) == len(parts) and (selection := _one_selection(selections, axis)):
        return selection
    maps = [x.source for x in selections if isinstance(x.source, Map)]
    groups = [x.groups[axis] for x in maps]
    if any(len(group) > 1 and not is_local(group) for group in groups):
        return None
    if not all(map(is_local, groups)):
        return _joined_by_masks(parts, axis)
    like = next((x for x in selections if has_map(x.source)), None)
    if like is not None:
        one_channel = like.at(axis, np.zeros(1, int))
        parts = [
            spread_over(x, one_channel) if _is_spread(x) and not has_map(x) else x for x in parts
        ]
    return cat([tensor(_with_row_tables(part)) for part in parts], axis)


def spread_over(value: Value, like: Value) -> Value:
    """A value that was broadcast, as a map like another, so that it is never built whole."""
    return combined(
        _first, [value, like], np.broadcast_shapes(value.shape, like.shape), value.dtype
    )


def _first(x: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, like.shape))


def _is_spread(part: Value) -> bool:
    return isinstance(part, Broadcast) and not isinstance(part.source, Selection)


def _one_selection(parts: Sequence[Selection], axis: int) -> Selection | None:
    """Rows of one map that are joined again, as in a reflection or a roll."""
    first = parts[0]
    fills = {part.fill for part in parts} - {None}
    others = {each for part in parts for each in part.rows} - {axis}
    if len(fills) > 1 or any(part.source is not first.source for part in parts):
        return None
    for part, other in itertools.product(parts, others):
        if not np.array_equal(part.rows_along(other), first.rows_along(other)):
            return None
    rows = np.concatenate([part.rows_along(axis) for part in parts])
    return first.with_rows(axis, rows, next(iter(fills), None))


def _with_row_tables(part: Value) -> Value:
    """Models crop or pad what they join only at some sizes. All sizes must have one graph."""
    if not keeps_row_tables() or _is_spread(part):
        return part
    selection = Selection.of(part)
    for axis in range(len(part.shape)):
        if spatial_axis(selection.source, axis):
            selection = selection.with_rows(axis, selection.rows_along(axis), selection.fill)
    return selection


def _joined_by_masks(parts: Sequence[Value], axis: int) -> Value:
    """XLA joins along a split axis through a buffer of the whole result, so pad each and select."""
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    result: Value | None = None
    for part, start in zip(parts, edges, strict=False):
        rows = np.arange(edges[-1]) - start
        rows = np.where((rows >= 0) & (rows < part.shape[axis]), rows, -1)
        padded = Selection.of(part).at(axis, rows, 0)
        result = padded if result is None else where(inside(rows, axis, result), padded, result)
    assert result is not None
    return result


def inside(rows: np.ndarray, axis: int, like: Value) -> Any:
    """Which rows of a table have a source, shaped to broadcast against a value."""
    return along(rows >= 0, axis, len(like.shape))


def where(mask: Value, chosen: Value, other: Value) -> Value:
    shape = np.broadcast_shapes(mask.shape, chosen.shape, other.shape)
    return combined(jnp.where, [mask, chosen, other], shape, chosen.dtype)
