"""Rules for slices, pads, flips and indexing. Each picks rows that are known while tracing."""

import itertools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jaxseg.jaxpr import known
from jaxseg.jaxpr.rules.arithmetic import combined
from jaxseg.jaxpr.rules.lookups import look_up
from jaxseg.jaxpr.rules.shapes import inside, reshaped, spread_over, transposed, where
from jaxseg.jaxpr.rules.table import Site, reads
from jaxseg.jaxpr.values import Selection, Value, compact, has_map, tensor

_UPDATES = {"scatter-add": jnp.add, "scatter-sub": jnp.subtract, "scatter-mul": jnp.multiply}


def selected(x: Value, rows: Mapping[int, np.ndarray], fill: float | None = None) -> Value:
    """Pick rows along some axes. A table that changes nothing is left out."""
    selection = Selection.of(x)
    for axis, table in rows.items():
        if not np.array_equal(table, np.arange(x.shape[axis])):
            selection = selection.at(axis, np.asarray(table), fill)
    return selection


def _known_indices(value: Value) -> np.ndarray | None:
    indices = None if has_map(value) else tensor(value)
    return indices.astype(np.int64) if isinstance(indices, np.ndarray) else None


@reads("slice")
def slice_(site: Site, x: Value) -> Value:
    strides = site.params["strides"] or [1] * len(x.shape)
    bounds = zip(site.params["start_indices"], site.params["limit_indices"], strides, strict=True)
    return selected(x, dict(enumerate(np.arange(*bound) for bound in bounds)))


@reads("rev")
def rev(site: Site, x: Value) -> Value:
    return selected(x, {axis: np.arange(x.shape[axis])[::-1] for axis in site.params["dimensions"]})


@reads("tile")
def tile(site: Site, x: Value) -> Value:
    pairs = zip(site.shape, x.shape, strict=True)
    return selected(x, dict(enumerate(np.arange(new) % old for new, old in pairs)))


@reads("split")
def split(site: Site, x: Value) -> list[Value]:
    edges = itertools.pairwise([0, *itertools.accumulate(site.params["sizes"])])
    return [selected(x, {site.params["axis"]: np.arange(*edge)}) for edge in edges]


@reads("unstack")
def unstack(site: Site, x: Value) -> list[Value]:
    axis = site.params["axis"]
    rows = np.arange(x.shape[axis])[:, None]
    return [reshaped(selected(x, {axis: row}), site.shape) for row in rows]


@reads("pad")
def pad(site: Site, x: Value, fill: Value) -> Value | None:
    tables = {}
    for axis, (before, _, between) in enumerate(site.params["padding_config"]):
        rows, offset = np.divmod(np.arange(site.shape[axis]) - before, between + 1)
        tables[axis] = np.where((offset == 0) & (rows >= 0) & (rows < x.shape[axis]), rows, -1)
    number = known.scalar(compact(fill))
    if number is not None and number.dtype.kind != "c":
        return selected(x, tables, number.item())
    return _written(fill, x, tables)


def _written(background: Value, x: Value, tables: Mapping[int, np.ndarray]) -> Value:
    """The rows of `x` that the tables name, and the background where any table has -1."""
    result = selected(x, tables, 0)
    for axis, rows in tables.items():
        if (rows < 0).any():
            result = where(inside(rows, axis, result), result, background)
    return result


def _window(x: Value, starts: Sequence[Value], sizes: Sequence[int]) -> list[int] | None:
    """Where a window begins along each axis. As in XLA, it is moved to lie inside."""
    indices = list(map(_known_indices, starts))
    if any(index is None for index in indices):
        return None
    return np.clip(np.array(indices), 0, np.subtract(x.shape, sizes)).tolist()


@reads("dynamic_slice")
def dynamic_slice(site: Site, x: Value, *starts: Value) -> Value | None:
    corner = _window(x, starts, site.shape)
    if corner is None:
        return None
    return selected(x, {axis: corner[axis] + np.arange(n) for axis, n in enumerate(site.shape)})


@reads("dynamic_update_slice")
def dynamic_update_slice(site: Site, x: Value, update: Value, *starts: Value) -> Value | None:
    corner = _window(x, starts, update.shape)
    return None if corner is None else _updated(x, update, corner)


def _updated(x: Value, update: Value, corner: Sequence[int]) -> Value:
    """`x` with a window replaced."""
    tables = {}
    for axis, extent in enumerate(x.shape):
        rows = np.arange(extent) - corner[axis]
        tables[axis] = np.where((rows >= 0) & (rows < update.shape[axis]), rows, -1)
    if compact(update).shape:
        return _written(x, update, tables)
    result = compact(update)
    for axis, rows in tables.items():
        result = where(inside(rows, axis, x), result, x) if (rows < 0).any() else result
    return spread_over(result, x)


@reads("scatter", *_UPDATES)
def scatter(site: Site, x: Value, indices: Value, update: Value) -> Value | None:
    """One window that lies inside, as `x.at[:, 2:5].set(y)` writes."""
    numbers = site.params["dimension_numbers"]
    starts = _known_indices(indices)
    if starts is None or starts.ndim != 1 or numbers.operand_batching_dims:
        return None
    if site.name == "scatter" and site.params["update_jaxpr"] is not None:
        return None
    extents = iter(update.shape)
    sizes = [1 if a in numbers.inserted_window_dims else next(extents) for a in range(len(x.shape))]
    corner = np.zeros(len(sizes), int)
    corner[list(numbers.scatter_dims_to_operand_dims)] = starts
    if (corner < 0).any() or (corner + sizes > x.shape).any():
        return None
    update = reshaped(update, sizes)
    if site.name in _UPDATES:
        old = selected(x, {axis: corner[axis] + np.arange(n) for axis, n in enumerate(sizes)})
        update = combined(_UPDATES[site.name], [old, update], sizes, x.dtype)
    return _updated(x, update, corner.tolist())


@reads("gather")
def gather(site: Site, x: Value, indices: Value) -> Value | None:
    """Indexing in which each axis has a list of rows of its own, as in `x[:, rows][:, :, cols]`."""
    numbers = site.params["dimension_numbers"]
    sizes = site.params["slice_sizes"]
    starts = _known_indices(indices)
    if starts is None or numbers.operand_batching_dims:
        return look_up(site, x, indices)
    tables = {axis: np.arange(size) for axis, size in enumerate(sizes)}
    # For each axis of the indices that has more than one, the axis of `x` whose rows it lists.
    listed: dict[int, int] = {}
    for axis, index in zip(numbers.start_index_map, np.moveaxis(starts, -1, 0), strict=True):
        if index.min() < 0 or index.max() + sizes[axis] > x.shape[axis]:
            return None
        varying = [each for each in range(index.ndim) if np.diff(index, axis=each).any()]
        if not varying:
            tables[axis] += index.flat[0]
        elif (
            len(varying) == 1 and varying[0] not in listed and axis in numbers.collapsed_slice_dims
        ):
            listed[varying[0]] = axis
            tables[axis] = np.moveaxis(index, varying[0], 0).reshape(index.shape[varying[0]], -1)[
                :, 0
            ]
        else:
            return None
    # An index that is the same all along an axis repeats one row.
    constant = [axis for axis in numbers.collapsed_slice_dims if axis not in listed.values()]
    for each, count in enumerate(starts.shape[:-1]):
        if count > 1 and each not in listed:
            if not constant:
                return None
            listed[each] = constant.pop(0)
            tables[listed[each]] = np.repeat(tables[listed[each]], count)

    whole = iter(axis for axis in tables if axis not in numbers.collapsed_slice_dims)
    lists = iter(range(starts.ndim - 1))
    sources = [
        next(whole) if axis in numbers.offset_dims else listed.get(next(lists))
        for axis in range(len(site.shape))
    ]
    order = [axis for axis in sources if axis is not None]
    y = selected(x, tables)
    if order != sorted(order):
        y = transposed(y, [*order, *(axis for axis in tables if axis not in order)])
    return reshaped(y, site.shape)
