"""Rules for sums and extremes over any axes, and for ops along one axis of channels."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.aten.positionwise import along, locally
from jaxseg.aten.tensor import Map, Tensor, is_float, reshape
from jaxseg.jaxpr import known
from jaxseg.jaxpr.formula import Arithmetic
from jaxseg.jaxpr.rules.table import Reading, Site, reads
from jaxseg.jaxpr.values import Value, tensor
from jaxseg.ops.norm import positions
from jaxseg.ops.pointwise import cast, pointwise, pointwise_on_shards
from jaxseg.ops.recording import may_differentiate
from jaxseg.ops.reduce import reduce_space
from jaxseg.ops.row_tables import keeps_row_tables

_REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_and": "min",
}


@reads(*_REDUCTIONS)
def reduce(site: Site, value: Value) -> Value | None:
    x = tensor(value)
    is_bitwise = site.name in ("reduce_or", "reduce_and") and site.dtype != bool
    if not isinstance(x, Map) or is_bitwise or site.dtype.kind == "c":
        return None
    axes = list(map(int, site.params["axes"]))
    y = reduced(x, axes, _REDUCTIONS[site.name])
    y = Map(cast(y.data, site.dtype, is_map=True), y.groups)
    if site.name == "reduce_sum" and is_float(x):
        site.reader.sums[id(y.data)] = y.data, x, axes
    return reshape(y, site.shape)


def reduced(x: Map, axes: Sequence[int], how: str) -> Map:
    """Reduce over space first, and then over the batch and the channels. The axes stay."""
    factors = [factor for axis in axes for factor in x.groups[axis]]
    spatial = tuple(sorted(factor.axis for factor in factors if factor.axis))
    data = reduce_space(x.data, axes=spatial, how=how) if spatial else x.data
    groups = tuple(() if axis in axes else group for axis, group in enumerate(x.groups))
    if len(spatial) == len(factors):
        return Map(data, groups)
    batch = [0] if any(factor.axis == 0 for factor in factors) else []
    array_axes = (*batch, *(x.lead + axis for axis in axes))
    if how in ("max", "min") and spatial and is_float(x) and may_differentiate.value:
        ties = reduce_space(pointwise([x.data, data], fn=_is_tie), axes=spatial, how="sum")
        extreme = partial(_extreme, how, array_axes)
        return locally(extreme, [Map(data, x.groups), Map(ties, x.groups)], groups)
    at_each_position = partial(getattr(jnp, how), axis=array_axes, keepdims=True)
    return locally(at_each_position, [Map(data, x.groups)], groups)


def _is_tie(x: jax.Array, extreme: jax.Array) -> jax.Array:
    return (x == extreme).astype(jnp.int32)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(how: str, axes: tuple[int, ...], extremes: jax.Array, ties: jax.Array) -> jax.Array:
    """The extreme of extremes. As in JAX, all the numbers that tie share its gradient evenly."""
    return getattr(jnp, how)(extremes, axes, keepdims=True)


@_extreme.defjvp
def _extreme_jvp(how: str, axes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    extremes, ties = primals
    y = _extreme(how, axes, extremes, ties)
    counts = jnp.where(extremes == y, ties, 0)
    shares = counts.astype(y.dtype) / counts.sum(axes, keepdims=True).astype(y.dtype)
    return y, (tangents[0] * shares).sum(axes, keepdims=True)


def mean_of_sum(reader: Reading, total: Value, divisor: Value) -> Map | None:
    """JAX writes a mean as a sum over its count. As a mean it is the same op at every size."""
    if not isinstance(total, Map) or id(total.data) not in reader.sums:
        return None
    _, x, axes = reader.sums[id(total.data)]
    count = known.scalar(divisor)
    if count is None or count != count.dtype.type(math.prod(x.shape[axis] for axis in axes)):
        return None
    in_array = {factor.axis for axis in axes for factor in x.groups[axis]}
    mean = reduced(x, axes, "mean").data
    if keeps_row_tables() and in_array >= set(range(x.lead)):
        # The examples of a batch may differ in size, and each then counts by its own.
        per_example = reduce_space(x.data, axes=tuple(range(1, x.lead)), how="mean")
        weighted = pointwise([per_example, positions(x.data)], fn=_weighted)
        spatial = [[f for f in group if not f.axis] for group in x.groups]
        mean = reduced(Map(weighted, tuple(map(tuple, spatial))), axes, "mean").data
    return Map(mean, total.groups)


def _weighted(means: jax.Array, counts: jax.Array) -> jax.Array:
    sizes = counts.astype(jnp.promote_types(means.dtype, jnp.float32))
    return (means * (sizes / sizes.mean())).astype(means.dtype)


@reads("argmax", "argmin", "reduce_prod")
def reduce_along(site: Site, value: Value) -> Value | None:
    if len(site.params["axes"]) != 1:
        return None
    fn = partial(_reduced_along, Arithmetic.of(site.equation))
    return reshape(along(fn, [tensor(value)], int(site.params["axes"][0]), 1), site.shape)


def _reduced_along(op: Arithmetic, x: jax.Array, axis: int) -> jax.Array:
    options = dict(op.parameters) | {"axes": (axis % x.ndim,)}
    return jnp.expand_dims(op.primitive.bind(x, **options), axis)


@reads("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort")
def along_one_axis(site: Site, *operands: Value) -> list[Tensor]:
    name = "dimension" if site.name == "sort" else "axis"
    axis = site.params[name]
    arrays = list(map(tensor, operands))
    results = range(len(site.equation.outvars))
    fns = (partial(_along_one_axis, Arithmetic.of(site.equation), name, index) for index in results)
    op = pointwise_on_shards if site.name == "sort" else pointwise
    return [along(fn, arrays, axis, site.shape[axis], op) for fn in fns]


def _along_one_axis(op: Arithmetic, name: str, index: int, *arrays: Any, axis: int) -> jax.Array:
    results = op.primitive.bind(*arrays, **dict(op.parameters) | {name: axis % arrays[0].ndim})
    return results[index] if op.primitive.multiple_results else results


@reads("top_k")
def top_k(site: Site, value: Value) -> list[Tensor]:
    count = site.params["k"]
    fns = (partial(_top_k, count=count, index=index) for index in range(2))
    return [
        along(fn, [tensor(value)], site.params["axis"], count, pointwise_on_shards) for fn in fns
    ]


def _top_k(x: jax.Array, axis: int, count: int, index: int) -> jax.Array:
    return jax.lax.top_k(x, count, axis=axis)[index]
