"""Indexing by computed values, where each position reads its own channels or a table."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.aten.positionwise import along
from jaxseg.aten.tensor import Map, Tensor, local, reshape
from jaxseg.jaxpr.rules.shapes import reshaped, spread_over
from jaxseg.jaxpr.rules.table import Site
from jaxseg.jaxpr.values import Selection, Value, has_map, tensor
from jaxseg.ops.pointwise import pointwise_on_shards


def look_up(site: Site, x: Value, indices: Value) -> Tensor | None:
    """The rule for a `gather` along one axis."""
    numbers = site.params["dimension_numbers"]
    axes = numbers.start_index_map
    if len(axes) != 1 or axes != numbers.collapsed_slice_dims:
        return None
    (axis,) = axes
    sizes = enumerate(zip(site.params["slice_sizes"], x.shape, strict=True))
    sliced = {each for each, (size, extent) in sizes if size != extent}
    if not sliced <= {axis, *numbers.operand_batching_dims}:
        return None
    fills = site.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    options = {"mode": "fill" if fills else "clip", "fill_value": site.params["fill_value"]}
    rule = _among_channels if has_map(x) else _in_table
    return rule(site, x, indices, axis, partial(_take, **options))


def _take(x: jax.Array, indices: jax.Array, axis: int, **options: Any) -> jax.Array:
    return jnp.take_along_axis(x, indices, axis, wrap_negative_indices=False, **options)


def _among_channels(site: Site, x: Value, indices: Value, axis: int, take: Any) -> Tensor | None:
    """`x[..., indices]` or `take_along_axis`. The result's axes must be those of `x`."""
    numbers = site.params["dimension_numbers"]
    others = [each for each in range(len(x.shape)) if each != axis]
    batching = numbers.operand_batching_dims
    if len(site.shape) != len(x.shape) or sorted([*numbers.offset_dims, *batching]) != others:
        return None
    listed = [each for each in range(len(x.shape)) if each not in numbers.offset_dims]
    if [listed[each] for each in numbers.start_indices_batching_dims] != list(batching):
        return None
    shape = [extent if each in listed else 1 for each, extent in enumerate(site.shape)]
    at_each_position = spread_over(
        reshaped(indices, shape), Selection.of(x).at(axis, np.zeros(1, int))
    )
    operands = [tensor(x), tensor(at_each_position)]
    return along(take, operands, axis, site.shape[axis], pointwise_on_shards)


def _in_table(site: Site, table: Value, value: Value, axis: int, take: Any) -> Tensor | None:
    """`table[labels]`, as an embedding does."""
    numbers = site.params["dimension_numbers"]
    labels = reshape(tensor(value), value.shape[:-1])
    is_trailing = numbers.offset_dims == tuple(range(labels.ndim, len(site.shape)))
    if not isinstance(labels, Map) or axis or numbers.operand_batching_dims or not is_trailing:
        return None
    rows = reshape(tensor(table), [table.shape[0], math.prod(table.shape[1:])])
    data = pointwise_on_shards([labels.data], rows, fn=partial(_rows, take))
    return Map(data, (*labels.groups, *map(local, table.shape[1:])))


def _rows(take: Any, labels: jax.Array, table: jax.Array) -> jax.Array:
    return take(table, labels.reshape(-1, 1), axis=0).reshape(*labels.shape[:-1], -1)
