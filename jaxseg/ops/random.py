"""Random numbers that depend on a key and a position alone, and so on neither mesh nor tiles."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from jaxseg.graph.locality import BoundOp, Keywords, Local, Padded, Tile
from jaxseg.ops.declare import op
from jaxseg.ops.pointwise import activate
from jaxseg.sharding.annotate import constrain
from jaxseg.sharding.halo import along


class _Drawing(Local):
    """JAX hashes the key with each number's place in the flat array.

    A tile or a padded map works out the places that its numbers have in the true array, as the
    high and the low 32 bits of each, and so draws the same numbers.
    """

    def _axes(self, ndim: int, options: Keywords) -> Sequence[int]:
        """The array axes after the batch, from the slowest in the flat array to the fastest."""
        return options.get("axes") or range(1, ndim)

    def on_padded(
        self, call: BoundOp, maps: Sequence[jax.Array], options: Keywords, padded: Padded
    ) -> jax.Array:
        (x,) = maps
        is_long = x.size > 2**32
        with jax.enable_x64(is_long or jax.enable_x64.value):
            dtype = np.uint64 if is_long else np.uint32
            extents = [*padded.extents.astype(dtype), dtype(x.shape[-1])]
            place = jnp.zeros(x.shape, dtype)
            for axis in self._axes(x.ndim, options):
                place = place * extents[axis - 1] + jax.lax.broadcasted_iota(dtype, x.shape, axis)
            # The examples lie end to end, each with its own size.
            sizes = jnp.broadcast_to(math.prod(extents), (len(x), *(1,) * (x.ndim - 1)))
            if not options.get("has_key_each"):
                place += jnp.cumsum(sizes, axis=0, dtype=dtype) - sizes
            high = (place >> 32).astype(np.uint32) if is_long else jnp.zeros_like(place)
            low = place.astype(np.uint32)
        return call(maps, {**options, "places": (high, low)})

    def on_tile(
        self, call: BoundOp, maps: Sequence[jax.Array], options: Keywords, tile: Tile
    ) -> jax.Array:
        (x,) = maps
        shape = (len(x), *tile.extents, x.shape[-1])
        high = low = jnp.zeros(x.shape, np.uint32)
        order = [*([] if options.get("has_key_each") else [0]), *self._axes(x.ndim, options)]
        for position, axis in enumerate(order):
            span = tile.given.get(axis - 1)
            rows = np.arange(shape[axis]) if span is None else span.rows.clip(0)
            stride = math.prod(shape[later] for later in order[position + 1 :])
            offsets = rows.astype(np.uint64) * np.uint64(stride)
            words = [(offsets >> np.uint64(32)).astype(np.uint32), offsets.astype(np.uint32)]
            if span is not None:
                words = [tile.entry(table, axis - 1) for table in words]  # type: ignore[misc]
            more_high, more_low = (along(word, axis, x.ndim) for word in words)
            low += more_low
            # The sum of the low words has wrapped around if it is less than one of its terms.
            high += more_high + (low < more_low)
        return call(maps, {**options, "places": (high, low)})


@op(locality=_Drawing(), jit=False)
def uniform_like(x: jax.Array, key: jax.Array, *, dtype: Any, places: Any = None) -> jax.Array:
    """`jax.random.uniform` in the shape of a map, in 32 or 64 bits. `_Drawing` gives `places`."""
    if places is None:
        return jax.random.uniform(key, x.shape, dtype)
    halves = [jnp.broadcast_to(word, x.shape) for word in jax.random.key_data(key)[:2]]
    first, second = threefry2x32_p.bind(*halves, *places)
    if dtype == np.float64:
        return ((first.astype(np.uint64) << 32 | second) >> 12).astype(dtype) * 2.0**-52
    return ((first ^ second) >> 9).astype(dtype) * 2.0**-23


@op(locality=_Drawing(), jit=False)
def bits_like(
    x: jax.Array,
    keys: jax.Array,
    *,
    dtype: Any,
    axes: tuple[int, ...],
    has_key_each: bool,
    places: Any = None,
) -> jax.Array:
    """`jax.random.bits` in the shape of a map, drawn as if its axes after the batch were `axes`.

    `keys` is the data of a Threefry key or, if it `has_key_each`, of one for each example.
    """
    if places is None:
        key = jax.random.wrap_key_data(keys, impl="threefry2x32")
        shape = [x.shape[axis] for axis in axes]
        if has_key_each:
            bits = jax.vmap(partial(jax.random.bits, shape=shape, dtype=dtype))(key)
        else:
            bits = jax.random.bits(key, (len(x), *shape), dtype)
        return constrain(bits.transpose(np.argsort([0, *axes])))
    halves = [jnp.broadcast_to(along(keys[..., half], 0, x.ndim), x.shape) for half in range(2)]
    first, second = threefry2x32_p.bind(*halves, *places)
    return (
        first.astype(dtype) << 32 | second if dtype == np.uint64 else (first ^ second).astype(dtype)
    )


def normal_like(x: jax.Array, key: jax.Array, *, dtype: Any) -> jax.Array:
    """`jax.random.normal` in the shape of a map."""
    return activate(uniform_like(x, key, dtype=dtype), fn=_normal)


def _normal(uniform: jax.Array) -> jax.Array:
    least = np.nextafter(np.array(-1, uniform.dtype), np.array(0, uniform.dtype))
    return math.sqrt(2) * jax.lax.erf_inv(jnp.maximum(uniform * (1 - least) + least, least))
