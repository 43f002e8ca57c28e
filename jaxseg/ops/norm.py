"""Batch, instance and group norm. Statistics cover the whole input, on whatever mesh."""

import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.errors import JaxsegError
from jaxseg.ops.numerics import widened
from jaxseg.ops.pointwise import affine, apply, pointwise
from jaxseg.ops.reduce import moments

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
        return ((x - mean) * scale + (0 if bias is None else bias)).astype(x.dtype)

    return fn


def _pooled(mean: jax.Array, variance: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """The moments of equal parts, taken together."""
    overall = mean.mean(axis, keepdims=True)
    return overall, (variance + jnp.square(mean - overall)).mean(axis, keepdims=True)


def _over_batch(stats: jax.Array) -> jax.Array:
    mean, variance = jnp.split(stats, 2, axis=-1)
    return jnp.concatenate(_pooled(mean, variance, axis=0), axis=-1)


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
    return apply(moments(x), fn=_over_batch)


def running_average(
    mean: jax.Array, variance: jax.Array, stats: jax.Array, count: int, momentum: Any
) -> tuple[jax.Array, jax.Array]:
    """Update running statistics from moments of `count` values. As in PyTorch, it is unbiased."""
    seen = jax.lax.stop_gradient(stats).reshape(-1, 2, len(mean)).mean(axis=0)
    new_mean = (1 - momentum) * mean + momentum * seen[0]
    new_variance = (1 - momentum) * variance + momentum * seen[1] * (count / (count - 1))
    return new_mean.astype(mean.dtype), new_variance.astype(variance.dtype)


def frozen_norm(
    x: jax.Array, mean: jax.Array, variance: jax.Array, weight: Vector, bias: Vector, eps: float
) -> jax.Array:
    """Batch norm in eval mode: an `affine`, which can be folded into the conv before it."""
    scale = jax.lax.rsqrt(widened(variance) + eps) * (1 if weight is None else weight)
    return affine(x, scale, (0 if bias is None else bias) - mean * scale)


def group_norm(x: jax.Array, groups: int, weight: Vector, bias: Vector, eps: float) -> jax.Array:
    """Normalise each example over space and groups of channels. Instance norm has one a channel."""
    stats = moments(x)
    if groups != x.shape[-1]:
        stats = pointwise([stats], fn=partial(_over_groups, groups=groups))
    return normalise(x, stats, weight, bias, eps)
