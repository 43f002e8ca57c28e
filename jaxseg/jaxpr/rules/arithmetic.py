"""Rules for elementwise arithmetic, and for the ranges and random bits that it starts from."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.aten.tensor import Map, Tensor, is_float, local
from jaxseg.jaxpr import known
from jaxseg.jaxpr.formula import ELEMENTWISE, Arithmetic, is_elementwise
from jaxseg.jaxpr.rules.reductions import mean_of_sum
from jaxseg.jaxpr.rules.table import Site, reads
from jaxseg.jaxpr.values import Deferred, Draw, Expression, Value, broadcast, compact, tensor
from jaxseg.ops.pointwise import affine


@reads(*ELEMENTWISE, "bitcast_convert_type", reads_any=True)
def elementwise(site: Site, *operands: Value) -> Value | None:
    if not is_elementwise(site.equation) or not known.has_numpy_type(site):
        return None
    compacts = list(map(compact, operands))
    if site.name == "convert_element_type" and operands[0].dtype == site.dtype:
        return operands[0]  # It only changes whether the type is weak.
    if site.name == "div" and (mean := mean_of_sum(site.reader, *compacts)):
        return broadcast(mean, site.shape)
    if site.name in ("add", "sub", "mul") and (scaled := _by_channel(site, *compacts)):
        return broadcast(scaled, site.shape)
    return combined(Arithmetic.of(site.equation), operands, site.shape, site.dtype)


def combined(
    function: Callable[..., jax.Array], operands: Sequence[Value], shape: Sequence[int], dtype: Any
) -> Value:
    """An elementwise function's result, which is deferred unless it is plain and small."""
    operands = list(map(compact, operands))
    expression = Expression.of(function, operands, dtype)
    size = math.prod(expression.shape)
    is_plain = not any(isinstance(x, Deferred | Map) for x in operands)
    if not is_plain or size > max(math.prod(x.shape) for x in operands):
        return broadcast(expression, shape)
    if all(map(known.is_known, operands)) and size <= known.LARGEST:
        return broadcast(known.compute_now(function, *operands), shape)
    return broadcast(function(*operands), shape)


def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x` in another type."""
    if x.dtype == dtype:
        return x
    convert = partial(jax.lax.convert_element_type, new_dtype=jnp.dtype(dtype))
    return tensor(combined(convert, [x], x.shape, jnp.dtype(dtype)))


def _by_channel(site: Site, x: Value, vector: Value) -> Map | None:
    """A bias or a step of a norm, as the op that can be folded into the convolution before it."""
    if site.name != "sub" and not isinstance(x, Map):
        x, vector = vector, x
    if not isinstance(x, Map) or isinstance(vector, Deferred | Map) or not is_float(x):
        return None
    channels = x.data.shape[-1]
    by_channel = tuple(channels if group == local(channels) else 1 for group in x.groups)
    is_by_channel = vector.shape == by_channel and math.prod(by_channel) == channels
    if not is_by_channel or known.scalar(vector) is not None or x.dtype != site.dtype:
        return None
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    vector = jnp.reshape(vector, channels).astype(dtype)
    if site.name == "mul":
        return Map(affine(x.data, vector, np.zeros(channels, dtype)), x.groups)
    shift = vector if site.name == "add" else -vector
    return Map(affine(x.data, np.ones(channels, dtype), shift), x.groups)


@reads("iota", reads_any=True)
def iota(site: Site) -> Value:
    axis = site.params["dimension"]
    shape = [extent if each == axis else 1 for each, extent in enumerate(site.shape)]
    return broadcast(np.arange(shape[axis]).astype(site.dtype).reshape(shape), site.shape)


@reads("random_bits", reads_any=True)
def random_bits(site: Site, key: Any) -> Value | None:
    """Only Threefry, in its partitionable form, lets a tile draw just its own numbers."""
    key = tensor(key)
    is_partitionable = jax.threefry_partitionable.value and site.params.get("num_streams", 1) == 1
    if isinstance(key, Map) or key.ndim > 1 or not is_partitionable:
        return None
    return Draw(site.shape, site.dtype, key) if jax.random.key_impl(key) == "threefry2x32" else None
