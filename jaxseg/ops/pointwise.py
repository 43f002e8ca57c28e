"""Ops that treat each position on its own, and the way out for work that is not spatial."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.ops.record import op
from jaxseg.sharding.annotate import constrain, replicate


@op
def pointwise(maps: Sequence[jax.Array], *shared: Any, fn: Callable[..., jax.Array]) -> jax.Array:
    """`fn(*maps, *shared)`, where `fn` may mix channels but not positions. Maps may broadcast."""
    return constrain(fn(*maps, *shared))


@op
def activate(x: jax.Array, *, fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`fn(x)`, where `fn` treats each number on its own and keeps its type."""
    return constrain(fn(x))


@op
def affine(x: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    """Scale and shift each channel by constants."""
    return constrain((x * scale + shift).astype(x.dtype))


@op
def concat(maps: Sequence[jax.Array]) -> jax.Array:
    """Join along the channels."""
    return constrain(jnp.concatenate(maps, axis=-1))


@op
def apply(*arrays: Any, fn: Callable[..., jax.Array]) -> jax.Array:
    """`fn(*arrays)`, on arrays that are not split in space."""
    return fn(*arrays)


@op
def gather(x: jax.Array, *, why: str) -> jax.Array:
    """Give every device a whole map, for work that has no sharded form. `why` is for the user."""
    return replicate(x)


@op
def dropout(x: jax.Array, key: jax.Array, *, rate: float, channels: bool = False) -> jax.Array:
    """Drop numbers, or whole channels. JAX's random bits do not depend on the mesh."""
    shape = (x.shape[0], *(1,) * (x.ndim - 2), x.shape[-1]) if channels else x.shape
    keep = constrain(jax.random.bernoulli(key, 1 - rate, shape))
    return constrain(jnp.where(keep, x / (1 - rate), 0)) if rate < 1 else jnp.zeros_like(x)
