"""Batch, instance and group norm. Statistics cover the whole input, on whatever mesh."""

import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.errors import JaxsegError
from jaxseg.ops.numerics import widened
from jaxseg.ops.pointwise import affine, apply, pointwise
from jaxseg.ops.reduce import moments, reduce_space
from jaxseg.ops.row_tables import keeps_row_tables

Vector = jax.Array | None


def normalise(
    x: jax.Array, stats: jax.Array, weight: Vector, bias: Vector, eps: float
) -> jax.Array:
    """Normalise by `stats`, which holds means and then variances, as `moments` gives them."""
    return pointwise([x, stats], weight, bias, fn=_normaliser(eps))


@cache
def _normaliser(eps: float) -> Any:
    def fn(x: jax.Array, stats: jax.Array, weight: Vector, bias: Vector) -> jax.Array:
        mean, variance = jnp.split(stats, 2, axis=-1)
        scale = jax.lax.rsqrt(variance + eps) * (1 if weight is None else weight)
        # The mean's gradient goes by way of the shift, so that it needs no sum of its own over the
        # map. With a third sum, XLA would store the cotangent rather than compute it again.
        centre = jax.lax.stop_gradient(mean)
        shift = (centre - mean) * scale + (0 if bias is None else bias)
        return ((x - centre) * scale + shift).astype(x.dtype)

    return fn


def _pooled(
    mean: jax.Array, variance: jax.Array, axis: int, weights: Any = 1
) -> tuple[jax.Array, jax.Array]:
    """The moments of some parts, taken together. `weights` are their sizes over the mean size."""
    overall = (weights * mean).mean(axis, keepdims=True)
    return overall, (weights * (variance + jnp.square(mean - overall))).mean(axis, keepdims=True)


def _over_batch(stats: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    mean, variance = jnp.split(stats, 2, axis=-1)
    if positions is None:
        return jnp.concatenate(_pooled(mean, variance, axis=0), axis=-1)
    sizes = positions.astype(stats.dtype)
    return jnp.concatenate(_pooled(mean, variance, 0, sizes / sizes.mean()), axis=-1)


def _over_groups(stats: jax.Array, groups: int) -> jax.Array:
    halves = stats.reshape(len(stats), 2, groups, -1)
    pooled = jnp.stack(_pooled(halves[:, 0], halves[:, 1], axis=-1), axis=1)
    return jnp.broadcast_to(pooled, halves.shape).reshape(stats.shape)


def batch_moments(x: jax.Array) -> jax.Array:
    """Each channel's mean and variance over the batch and space."""
    if math.prod(x.shape[:-1]) == 1:
        raise JaxsegError(
            f"Batch norm in training needs more than one value a channel, but a map is {x.shape}. "
            "Use a larger batch or input, or put the model in eval mode."
        )
    if keeps_row_tables(x):
        return apply(moments(x), _positions(x), fn=_over_batch)
    return apply(moments(x), fn=_over_batch)


def batch_count(x: jax.Array) -> Any:
    """How many values those are taken from."""
    return apply(_positions(x), fn=jnp.sum) if keeps_row_tables(x) else math.prod(x.shape[:-1])


def _positions(x: jax.Array) -> jax.Array:
    """Each example's, counted in the graph, for a program that serves many sizes."""
    ones = pointwise([x], fn=lambda x: jnp.ones((*x.shape[:-1], 1), jnp.int32))
    return reduce_space(ones, axes=tuple(range(1, x.ndim - 1)), how="sum")


def running_averages(
    mean: jax.Array, variance: jax.Array, stats: jax.Array, count: Any, momentum: Any
) -> tuple[jax.Array, jax.Array]:
    """Update running statistics from moments of `count` values. As in PyTorch, it is unbiased."""

    # The count and the momentum may be arrays, which an op must be given as arguments.
    factors = {"count": count, "momentum": momentum}
    arrays = {name: value for name, value in factors.items() if hasattr(value, "shape")}
    numbers = {name: value for name, value in factors.items() if name not in arrays}

    def new(old: jax.Array, half: int) -> jax.Array:
        def update(old: jax.Array, stats: jax.Array, arrays: dict[str, Any]) -> jax.Array:
            return _running_average(old, stats, half=half, **numbers, **arrays)

        return apply(old, stats, arrays, fn=update)

    return new(mean, half=0), new(variance, half=1)


def _running_average(
    old: jax.Array, stats: jax.Array, *, half: int, count: Any, momentum: Any
) -> jax.Array:
    count = count if isinstance(count, int) else count.astype(stats.dtype)
    gain = count / (count - 1) if half else 1
    seen = jax.lax.stop_gradient(stats).reshape(-1, 2, len(old)).mean(axis=0)[half]
    return ((1 - momentum) * old + momentum * seen * gain).astype(old.dtype)


def frozen_norm(
    x: jax.Array, mean: jax.Array, variance: jax.Array, weight: Vector, bias: Vector, eps: float
) -> jax.Array:
    """Batch norm in eval mode: an `affine`, which can be folded into the conv before it."""
    return affine(x, *_scale_and_shift(mean, variance, weight, bias, eps))


@partial(jax.jit, static_argnames="eps")  # So that layers of one width are traced once.
def _scale_and_shift(
    mean: jax.Array, variance: jax.Array, weight: Vector, bias: Vector, eps: float
) -> tuple[jax.Array, jax.Array]:
    scale = jax.lax.rsqrt(widened(variance) + eps) * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def group_norm(x: jax.Array, groups: int, weight: Vector, bias: Vector, eps: float) -> jax.Array:
    """Normalise each example over space and groups of channels. Instance norm has one a channel."""
    stats = moments(x)
    if groups != x.shape[-1]:
        stats = pointwise([stats], fn=partial(_over_groups, groups=groups))
    return normalise(x, stats, weight, bias, eps)
