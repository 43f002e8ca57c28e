"""Ops that treat each position on its own, and the way out for work that is not spatial."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.ops.record import higher_order_op, op
from jaxseg.sharding.annotate import constrain, replicate


@higher_order_op
def pointwise(maps: Sequence[jax.Array], *shared: Any, fn: Callable[..., jax.Array]) -> jax.Array:
    """`fn(*maps, *shared)`, where `fn` may mix channels but not positions. Maps may broadcast."""
    return constrain(fn(*maps, *shared))


@higher_order_op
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


@higher_order_op
def apply(*arrays: Any, fn: Callable[..., jax.Array]) -> jax.Array:
    """`fn(*arrays)`, on arrays that are not split in space."""
    return fn(*arrays)


@op
def gather(x: jax.Array, *, why: str) -> jax.Array:
    """Give every device a whole map, for work that has no sharded form. `why` is for the user."""
    return replicate(x)
