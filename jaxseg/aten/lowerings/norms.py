"""Lowerings of normalisation layers.

Those with running statistics give `(output, running mean, running variance)`. PyTorch updates the
statistics in place, and a stored graph writes them with nodes of their own.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.aten.lowerings.reductions import mean_and_variance, reduce, vector_norm
from jaxseg.aten.lowerings.table import lowers
from jaxseg.aten.positionwise import elementwise, for_sums
from jaxseg.aten.spatial_view import Spatial
from jaxseg.aten.tensor import Map, Tensor, local, plain, reshape
from jaxseg.ops import norm
from jaxseg.ops.reduce import moments


def _by_channel(x: Tensor, per_example: bool) -> Map:
    """`x` as a `Map` whose array has PyTorch's axis 1 as its channels, and the rest before them.

    With `per_example`, the array's first axis must also be exactly PyTorch's batch.
    """
    if isinstance(x, Map) and x.groups[1] == local(x.data.shape[-1]):
        same_examples = all(f.axis == 0 for f in x.groups[0]) and x.shape[0] == x.data.shape[0]
        if same_examples or not per_example:
            return x
    spatial = x.shape[2:] if 3 <= x.ndim <= 5 else (-1,)
    image = Spatial.of(reshape(plain(x), (*x.shape[:2], *spatial)), len(spatial))
    return image.with_data(image.data)


def _updated(stats: Any, mean: Any, variance: Any, count: Any, momentum: float) -> list[Any]:
    """The running mean and variance after this batch, or Nones if the layer keeps none."""
    if mean is None:
        return [None, None]
    return list(norm.running_averages(mean, variance, stats, count, momentum))


@lowers("batch_norm")
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Any, variance: Any, *options: Any
) -> Any:
    """Batch norm. `options` are the training flag, the momentum and epsilon."""
    train, momentum, eps = options[:3]
    view = _by_channel(x, per_example=False)
    weight = plain(weight)
    bias = plain(bias)
    if train:
        stats = norm.batch_moments(view.data)
        data = norm.normalise(view.data, stats, weight, bias, eps)
        mean, variance = _updated(stats, mean, variance, norm.batch_count(view.data), momentum)
    else:
        data = norm.frozen_norm(view.data, mean, variance, weight, bias, eps)
    return reshape(Map(data, view.groups), x.shape), mean, variance


@lowers("instance_norm")
def instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Any, variance: Any, *options: Any
) -> Any:
    """Instance norm. `options` begin with whether to use the input's own statistics."""
    from_input, momentum, eps = options[:3]
    if not from_input:
        return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    view = _by_channel(x, per_example=True)
    stats = moments(view.data)
    data = norm.normalise(view.data, stats, plain(weight), plain(bias), eps)
    running = _updated(stats, mean, variance, math.prod(x.shape[2:]), momentum)
    return reshape(Map(data, view.groups), x.shape), *running


@lowers("group_norm")
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *unused: Any
) -> Tensor:
    view = _by_channel(x, per_example=True)
    data = norm.group_norm(view.data, groups, plain(weight), plain(bias), eps)
    return reshape(Map(data, view.groups), x.shape)


def _scaled(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> Any:
    y = (x - mean) * jax.lax.rsqrt(variance + eps) * (1 if weight is None else weight)
    return y + (0 if bias is None else bias)


@lowers("layer_norm")
def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *unused: Any,
) -> Any:
    mean, variance = mean_and_variance(x, range(-len(shape), 0))
    return elementwise(_scaled, x, mean, variance, weight, bias, eps, dtype=x.dtype)


@lowers("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    power = reduce("mean", elementwise(jnp.square, for_sums(x)), range(-len(shape), 0), True)
    eps = float(jnp.finfo(power.dtype).eps) if eps is None else eps
    return elementwise(_scaled, x, 0, power, weight, None, eps, dtype=x.dtype)


@lowers("_weight_norm")
def weight_norm(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    size = vector_norm(direction, 2, others, True)
    return elementwise(lambda v, g, n: v * (g / n), direction, length, size)
