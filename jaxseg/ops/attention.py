"""Attention in chunks of queries, so that the matrix of all pairs is never built."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxseg.graph.locality import Local
from jaxseg.ops.declare import op
from jaxseg.ops.numerics import precision, widened
from jaxseg.sharding.annotate import constrain
from jaxseg.sharding.halo import on_shards

# The most scores to hold at once.
_CHUNK = 2**24


def adjusted(scores: jax.Array, term: jax.Array, fill: float | None) -> jax.Array:
    """With no `fill` the term is a bias. Otherwise it is a mask of the scores that become that."""
    return (
        scores + term if fill is None else jnp.where(term, jnp.asarray(fill, scores.dtype), scores)
    )


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    terms: Sequence[jax.Array] = (),
    *,
    scale: float,
    fills: Sequence[float | None] = (),
) -> jax.Array:
    """`softmax(scale * q @ k.T) @ v` over the last two axes, on one device.

    Before the softmax, the scores are `adjusted` by each term with its fill.
    """

    def rows(query: jax.Array, by_query: dict[int, jax.Array]) -> jax.Array:
        scores = widened(jnp.einsum("...qd,...kd->...qk", query, k, precision=precision())) * scale
        for number, (term, fill) in enumerate(zip(terms, fills, strict=True)):
            scores = adjusted(scores, by_query.get(number, term), fill)
        weights = jax.nn.softmax(scores, axis=-1)
        return jnp.matmul(weights.astype(v.dtype), v, precision=precision())

    queries = q.shape[-2]
    count = min(queries, -(-math.prod(q.shape[:-1]) * k.shape[-2] // _CHUNK))
    if count == 1:
        return rows(q, {})

    def chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -queries % count), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], count, -1, x.shape[-1]), -3, 0)

    by_query = {number: chunks(term) for number, term in enumerate(terms) if term.shape[-2] > 1}
    # The checkpoint keeps the backward pass from saving every chunk's scores.
    step = jax.checkpoint(lambda pair: rows(*pair))
    y = jnp.moveaxis(jax.lax.map(step, (chunks(q), by_query)), 0, -3)
    return y.reshape(*y.shape[:-3], -1, y.shape[-1])[..., :queries, :]


def attend_by_heads(
    q: jax.Array,
    keys: Sequence[jax.Array],
    values: Sequence[jax.Array],
    terms: Sequence[jax.Array],
    *,
    heads: int,
    scale: float,
    fills: Sequence[float | None],
) -> jax.Array:
    """`attend` on arrays of `(batch, ..., channels)`, whose channels are laid out head by head.

    The keys and the values come in parts. A term is `(batch, heads, 1, keys)`.
    """

    def by_head(*parts: jax.Array) -> jax.Array:
        split = [x.reshape(len(x), -1, heads, x.shape[-1] // heads) for x in parts]
        return jnp.concatenate(split, axis=1).swapaxes(1, 2)

    y = attend(by_head(q), by_head(*keys), by_head(*values), terms, scale=scale, fills=fills)
    return y.swapaxes(1, 2).reshape(*q.shape[:-1], -1)


def attend_from_tokens(
    q: jax.Array,
    keys: Sequence[jax.Array],
    values: Sequence[jax.Array],
    terms: Sequence[jax.Array],
    *,
    heads: int,
    scale: float,
    fills: Sequence[float | None],
) -> jax.Array:
    """`attend_by_heads` for the few queries that ride beside a map, such as a class token.

    No map is flattened, so the keys and values stay split, and devices exchange only sums.
    """

    def by_head(x: jax.Array) -> jax.Array:
        return (constrain(x) if x.ndim > 3 else x).reshape(*x.shape[:-1], heads, -1)

    def over_keys(x: jax.Array) -> tuple[int, ...]:
        return tuple(range(3, x.ndim))

    ends = list(itertools.accumulate((math.prod(k.shape[1:-1]) for k in keys), initial=0))
    parts = []  # Of the scores, each `(batch, heads, queries, *positions)`.
    for k, (start, stop) in zip(keys, itertools.pairwise(ends), strict=True):
        scores = jnp.einsum("bqhd,b...hd->bhq...", by_head(q), by_head(k), precision=precision())
        scores = widened(scores) * scale
        for term, fill in zip(terms, fills, strict=True):
            own = jnp.broadcast_to(term, (*term.shape[:3], ends[-1]))[..., start:stop]
            scores = adjusted(scores, own.reshape(*term.shape[:3], *k.shape[1:-1]), fill)
        parts.append(scores)

    # One softmax over all the parts.
    top = jax.lax.stop_gradient(jnp.stack([x.max(over_keys(x)) for x in parts]).max(0))
    parts = [jnp.exp(x - jnp.expand_dims(top, over_keys(x))) for x in parts]
    total = jnp.stack([x.sum(over_keys(x)) for x in parts]).sum(0)
    shares = [
        jnp.einsum("bhq...,b...hd->bhqd", x, widened(by_head(v)), precision=precision())
        for x, v in zip(parts, values, strict=True)
    ]
    y = jnp.stack(shares).sum(0) / total[..., None]
    return y.swapaxes(1, 2).reshape(*q.shape[:-1], -1).astype(values[0].dtype)


class _Attending(Local):
    def flops(self, others: Sequence[tuple[int, ...]]) -> int:
        return 4 * max(math.prod(shape[1:-1]) for shape in others)


@op(locality=_Attending())
def attention(
    q: jax.Array,
    keys: Sequence[jax.Array],
    values: Sequence[jax.Array],
    terms: Sequence[jax.Array] = (),
    *,
    heads: int,
    scale: float,
    fills: tuple[float | None, ...] = (),
) -> jax.Array:
    """`attend_by_heads` for each position of the map `q`. Every device gets the rest whole."""
    # Otherwise XLA gathers earlier, and has every device compute all the keys and values.
    keys, values = ([constrain(x) if x.ndim == q.ndim else x for x in xs] for xs in (keys, values))
    whole, structure = jax.tree.flatten((keys, values, terms))

    def work(blocks: Sequence[jax.Array], *whole: jax.Array) -> jax.Array:
        given = jax.tree.unflatten(structure, whole)
        return attend_by_heads(blocks[0], *given, heads=heads, scale=scale, fills=fills)

    with jax.named_scope("attention"):
        return on_shards(work, q.shape[1:-1], [q], per_example=whole)


@op(locality=Local())
def window_attention(
    maps: Sequence[jax.Array], bias: jax.Array, *, scale: float, penalty: float
) -> jax.Array:
    """Attention within each position, whose channels are laid out `(tokens, heads, depth)`.

    `maps` are the queries, the keys, the values, and any number of truth values for each token. A
    score loses `penalty` if its two tokens differ in one. `bias` is `(heads, tokens, tokens)`.
    """
    heads, tokens, _ = bias.shape
    q, k, v, *sides = maps
    code = jnp.zeros((*q.shape[:-1], tokens), jnp.int8)
    for side in sides:
        code = 2 * code + side

    def work(blocks: Sequence[jax.Array], bias: jax.Array) -> jax.Array:
        @jax.checkpoint  # So that the backward pass does not save every window's scores.
        def one_window(parts: Sequence[jax.Array]) -> jax.Array:
            *qkv, code = parts
            offset = bias - penalty * (code[:, None] != code) if sides else bias
            q, k, v = (x.reshape(tokens, heads, -1).swapaxes(0, 1) for x in qkv)
            return attend(q, k, v, [offset], scale=scale, fills=[None]).swapaxes(0, 1).ravel()

        count = math.prod(blocks[0].shape[:-1])
        chunks = min(count, -(-count * bias.size // _CHUNK))
        rows = [jnp.pad(x.reshape(count, -1), [(0, -count % chunks), (0, 0)]) for x in blocks]
        y = jax.lax.map(one_window, rows, batch_size=len(rows[0]) // chunks)
        return y[:count].reshape(blocks[2].shape)

    return on_shards(work, q.shape[1:-1], [q, k, v, code], [bias])
