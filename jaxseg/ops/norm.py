"""Batch, instance and group norm. Statistics cover the whole input, on whatever mesh.

A norm is two ops, so that it can run in tiles: `moments` reduces over space, and `normalise`
applies the result at each position. Their `stats` are one array, with the means of all the channels
and then their variances along the last axis.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.errors import JaxsegError
from jaxseg.ops.numerics import at_least_float32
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
def _normaliser(eps: float) -> Callable[..., jax.Array]:
    def fn(x: jax.Array, stats: jax.Array, weight: Vector, bias: Vector) -> jax.Array:
        mean, variance = jnp.split(stats, 2, axis=-1)
        scale = jax.lax.rsqrt(variance + eps) * (1 if weight is None else weight)
        # The mean's gradient goes by way of the shift, so that it needs no sum of its own over
        # space. With a third sum, XLA would store the output's gradient rather than recompute it.
        centre = jax.lax.stop_gradient(mean)
        shift = (centre - mean) * scale + (0 if bias is None else bias)
        return ((x - centre) * scale + shift).astype(x.dtype)

    return fn


def _pooled(
    mean: jax.Array, variance: jax.Array, axis: int, weights: jax.Array | int = 1
) -> tuple[jax.Array, jax.Array]:
    """Merge the moments of the parts along `axis`. `weights` are their sizes over the mean size."""
    overall = (weights * mean).mean(axis, keepdims=True)
    return overall, (weights * (variance + jnp.square(mean - overall))).mean(axis, keepdims=True)


def _over_batch(stats: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    """Merge the examples' statistics. `positions` has the size of each, if they differ."""
    mean, variance = jnp.split(stats, 2, axis=-1)
    if positions is None:
        return jnp.concatenate(_pooled(mean, variance, axis=0), axis=-1)
    sizes = positions.astype(stats.dtype)
    return jnp.concatenate(_pooled(mean, variance, 0, sizes / sizes.mean()), axis=-1)


def _over_groups(stats: jax.Array, groups: int) -> jax.Array:
    """Give each channel the statistics of its whole group."""
    halves = stats.reshape(len(stats), 2, groups, -1)
    pooled = jnp.stack(_pooled(halves[:, 0], halves[:, 1], axis=-1), axis=1)
    return jnp.broadcast_to(pooled, halves.shape).reshape(stats.shape)


def batch_moments(x: jax.Array) -> jax.Array:
    """Each channel's mean and variance over the batch and space."""
    if math.prod(x.shape[:-1]) == 1:
        raise JaxsegError(
            "Batch norm in training needs more than one value a channel, but its input is "
            f"{x.shape}. Use a larger batch or input, or put the model in eval mode."
        )
    if keeps_row_tables():
        return apply(moments(x), positions(x), fn=_over_batch)
    return apply(moments(x), fn=_over_batch)


def batch_count(x: jax.Array) -> jax.Array | int:
    """Count the values behind each of `batch_moments`."""
    return apply(positions(x), fn=jnp.sum) if keeps_row_tables() else math.prod(x.shape[:-1])


def positions(x: jax.Array) -> jax.Array:
    """Count each example's positions in the graph, for a program that serves many sizes."""
    ones = pointwise([x], fn=lambda x: jnp.ones((*x.shape[:-1], 1), jnp.int32))
    return reduce_space(ones, axes=tuple(range(1, x.ndim - 1)), how="sum")


def running_averages(
    mean: jax.Array,
    variance: jax.Array,
    stats: jax.Array,
    count: jax.Array | int,
    momentum: jax.Array | float,
) -> tuple[jax.Array, jax.Array]:
    """Update running statistics from moments of `count` values.

    As in PyTorch, the variance is unbiased.
    """
    # The count and the momentum may be arrays, which an op must be given as arguments.
    factors: dict[str, Any] = {"count": count, "momentum": momentum}
    arrays = {name: value for name, value in factors.items() if hasattr(value, "shape")}
    numbers = {name: value for name, value in factors.items() if name not in arrays}

    def new(old: jax.Array, half: int) -> jax.Array:
        def update(old: jax.Array, stats: jax.Array, arrays: dict[str, Any]) -> jax.Array:
            return _running_average(old, stats, half=half, **numbers, **arrays)

        return apply(old, stats, arrays, fn=update)

    return new(mean, half=0), new(variance, half=1)


def _running_average(
    old: jax.Array,
    stats: jax.Array,
    *,
    half: int,
    count: jax.Array | int,
    momentum: jax.Array | float,
) -> jax.Array:
    """Update the running mean (`half=0`) or variance (`half=1`) from that half of `stats`."""
    count = count if isinstance(count, int) else count.astype(stats.dtype)
    unbiasing = count / (count - 1) if half else 1
    observed = jax.lax.stop_gradient(stats).reshape(-1, 2, len(old)).mean(axis=0)[half]
    return ((1 - momentum) * old + momentum * observed * unbiasing).astype(old.dtype)


def batch_norm(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    weight: Vector,
    bias: Vector,
    eps: float,
    momentum: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Batch norm in train mode, and its running mean and variance afterwards."""
    stats = batch_moments(x)
    averages = running_averages(mean, variance, stats, batch_count(x), momentum)
    return normalise(x, stats, weight, bias, eps), *averages


def frozen_norm(
    x: jax.Array, mean: jax.Array, variance: jax.Array, weight: Vector, bias: Vector, eps: float
) -> jax.Array:
    """Batch norm in eval mode: an `affine`, which can be folded into the conv before it."""
    return affine(x, *_scale_and_shift(mean, variance, weight, bias, eps))


@partial(jax.jit, static_argnames="eps")  # So that layers of one width are traced once.
def _scale_and_shift(
    mean: jax.Array, variance: jax.Array, weight: Vector, bias: Vector, eps: float
) -> tuple[jax.Array, jax.Array]:
    scale = jax.lax.rsqrt(at_least_float32(variance) + eps) * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def group_norm(x: jax.Array, groups: int, weight: Vector, bias: Vector, eps: float) -> jax.Array:
    """Normalise each example over space and groups of channels. In instance norm, each is one."""
    stats = moments(x)
    if groups != x.shape[-1]:
        stats = pointwise([stats], fn=partial(_over_groups, groups=groups))
    return normalise(x, stats, weight, bias, eps)
