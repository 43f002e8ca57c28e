"""Attention in chunks of queries, so that the matrix of all pairs is never built."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxseg.ops.numerics import precision, widened
from jaxseg.ops.record import op
from jaxseg.sharding.annotate import constrain
from jaxseg.sharding.halo import on_blocks

# The most scores to hold at once.
_CHUNK = 2**24


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, scale: float, bias: jax.Array | None = None
) -> jax.Array:
    """`softmax(scale * q @ k.T + bias) @ v` over the last two axes, on one device."""

    def rows(query: jax.Array, offset: jax.Array | None) -> jax.Array:
        scores = widened(jnp.einsum("...qd,...kd->...qk", query, k, precision=precision())) * scale
        weights = jax.nn.softmax(scores if offset is None else scores + offset, axis=-1)
        return jnp.matmul(weights.astype(v.dtype), v, precision=precision())

    queries = q.shape[-2]
    count = min(queries, -(-math.prod(q.shape[:-1]) * k.shape[-2] // _CHUNK))
    if count == 1:
        return rows(q, bias)

    def chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -queries % count), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], count, -1, x.shape[-1]), -3, 0)

    by_query = chunks(bias) if bias is not None and bias.shape[-2] > 1 else None
    # The checkpoint keeps the backward pass from saving every chunk's scores.
    step = jax.checkpoint(lambda pair: rows(pair[0], bias if by_query is None else pair[1]))
    y = jnp.moveaxis(jax.lax.map(step, (chunks(q), by_query)), 0, -3)
    return y.reshape(*y.shape[:-3], -1, y.shape[-1])[..., :queries, :]


@op
def attention(q: jax.Array, k: jax.Array, v: jax.Array, *, heads: int, scale: float) -> jax.Array:
    """Each position of the map `q` attends to all of `k` and `v`, which every device gets whole.

    `k` and `v` are `(batch, ..., channels)`. Channels are laid out head by head.
    """

    def by_head(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1, heads, x.shape[-1] // heads).swapaxes(1, 2)

    def work(blocks: Sequence[jax.Array], keys: jax.Array, values: jax.Array) -> jax.Array:
        y = attend(by_head(blocks[0]), by_head(keys), by_head(values), scale)
        return y.swapaxes(1, 2).reshape(*blocks[0].shape[:-1], -1)

    # Otherwise XLA gathers earlier, and has every device compute all the keys and values.
    k, v = (constrain(x) if x.ndim == q.ndim else x for x in (k, v))
    with jax.named_scope("attention"):
        return on_blocks(work, q.shape[1:-1], [q], per_example=[k, v])
