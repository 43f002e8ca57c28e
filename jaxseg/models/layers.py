"""PyTorch's layers for Flax models. They stay split on any mesh, without `jaxseg.spatial`.

They take `(batch, *spatial, channels)` arrays, in 2-D or 3-D, and compute in the input's type.
Arguments, defaults, parameter names and parameter layouts are PyTorch's. They mix freely with
Flax's own layers.

>>> import jax, numpy as np
>>> from flax import nnx
>>> from jaxseg import layers
>>> class Small(nnx.Module):
...     def __init__(self, rngs):
...         self.conv = layers.Conv(3, 8, 3, padding="same", rngs=rngs)
...         self.norm = layers.BatchNorm(8)
...
...     def __call__(self, x):
...         return jax.nn.relu(self.norm(self.conv(x)))
>>> Small(nnx.Rngs(0))(np.ones((2, 5, 7, 3), np.float32)).shape
(2, 5, 7, 8)
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec

from jaxseg.errors import JaxsegError
from jaxseg.jaxpr.named_layers import (
    adaptive_avg_pool,
    avg_pool,
    batch_norm,
    centre,
    conv,
    conv_transpose,
    frozen_norm,
    group_norm,
    max_pool,
    pad,
    pixel_shuffle,
    resize,
)
from jaxseg.ops.pointwise import annotate
from jaxseg.ops.stencil import Sizes, Stencil
from jaxseg.sharding.annotate import axis_names

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "GroupNorm",
    "InstanceNorm",
    "adaptive_avg_pool",
    "avg_pool",
    "centre",
    "constrain",
    "max_pool",
    "pad",
    "pixel_shuffle",
    "resize",
]


# In place of `rngs`, for a model whose weights are about to be replaced. Drawing them takes time.
UNDRAWN: Any = object()


def constrain(x: jax.Array, spec: PartitionSpec | None = None) -> jax.Array:
    """Tell XLA how an activation is split over the mesh's axes.

    It is `jax.lax.with_sharding_constraint`, at any size, and does nothing with no mesh set. The
    default `spec` of an image is `P("batch", "height", "width", None)`.
    """
    return annotate(x, PartitionSpec(*axis_names(x.ndim)) if spec is None else spec)


def _filled(shape: Sequence[int], value: float, dtype: type = np.float32) -> jax.Array:
    return jax.device_put(np.full(shape, value, dtype))


def _uniform(shape: Sequence[int], fan_in: int, rngs: nnx.Rngs) -> nnx.Param:
    """Initialise a weight as PyTorch does."""
    if rngs is UNDRAWN:
        return nnx.Param(np.broadcast_to(np.float32(0), shape))
    if rngs is None:
        raise JaxsegError("A layer needs rngs to draw its weights from, such as nnx.Rngs(0).")
    bound = fan_in**-0.5
    # The draw is flat and a power of two long, so that a model's many shapes share a few programs.
    count = math.prod(shape)
    drawn = jax.random.uniform(rngs.params(), (max(2**16, 1 << count.bit_length()),), jnp.float32)
    flat = drawn if isinstance(drawn, jax.core.Tracer) else np.asarray(drawn)
    return nnx.Param(jax.device_put((flat[:count].reshape(shape) - 0.5) * np.float32(2 * bound)))


def _value(variable: nnx.Variable | None) -> Any:
    return None if variable is None else variable.get_value()


def _check_groups(groups: int, *channels: int) -> None:
    if groups < 1 or any(count < 1 or count % groups for count in channels):
        raise JaxsegError(f"The channels {channels} must be positive multiples of {groups} groups.")


def _check_input(layer: nnx.Module, x: jax.Array, dims: int) -> None:
    if x.ndim != dims + 2 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise JaxsegError(
            f"A {dims}-D {type(layer).__name__} takes floats of shape (batch, *spatial, channels), "
            f"with {dims + 2} axes. It was given {x.dtype} of shape {x.shape}."
        )


class Conv(nnx.Module):
    """A convolution. Given several inputs, it convolves their concatenation without building it.

    `padding` is a size, one for each axis, "same" or "valid". `padding_mode` is "zeros", "reflect",
    "replicate" or "circular".
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        spatial_dims: int = 2,
        rngs: nnx.Rngs,
    ) -> None:
        _check_groups(groups, in_channels, out_channels)
        self.stencil = Stencil.of(spatial_dims, kernel_size, stride, padding, dilation)
        self.groups = groups
        self.padding_mode = padding_mode
        shape = (out_channels, in_channels // groups, *self.stencil.size)
        self.weight = _uniform(shape, math.prod(shape[1:]), rngs)
        self.bias = _uniform([out_channels], math.prod(shape[1:]), rngs) if bias else None

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        stencil = self.stencil
        _check_input(self, inputs[0], len(stencil.size))
        if self.padding_mode != "zeros":
            inputs = tuple(pad(x, stencil.padding, self.padding_mode) for x in inputs)
            stencil = stencil.unpadded()
        weight = _value(self.weight)
        bias = _value(self.bias)
        return conv(inputs, weight, bias, stencil=stencil, groups=self.groups)


class ConvTranspose(nnx.Module):
    """A transposed convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        spatial_dims: int = 2,
        rngs: nnx.Rngs,
    ) -> None:
        _check_groups(groups, in_channels, out_channels)
        self.stencil = Stencil.of(spatial_dims, kernel_size, stride, padding, dilation)
        self.groups = groups
        self.output_padding = output_padding
        shape = (in_channels, out_channels // groups, *self.stencil.size)
        self.weight = _uniform(shape, math.prod(shape[1:]), rngs)
        self.bias = _uniform([out_channels], math.prod(shape[1:]), rngs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        _check_input(self, x, len(self.stencil.size))
        weight = _value(self.weight)
        bias = _value(self.bias)
        return conv_transpose(x, weight, bias, self.stencil, self.output_padding, self.groups)


class BatchNorm(nnx.Module):
    """Batch norm, with statistics over the whole batch on all devices.

    It follows `model.train()` and `model.eval()`. `momentum` is the weight of the new value.
    """

    def __init__(self, channels: int, *, eps: float = 1e-5, momentum: float = 0.1) -> None:
        self.eps = eps
        self.momentum = momentum
        self.use_running_average = False
        self.weight = nnx.Param(_filled([channels], 1))
        self.bias = nnx.Param(_filled([channels], 0))
        self.running_mean = nnx.BatchStat(_filled([channels], 0))
        self.running_var = nnx.BatchStat(_filled([channels], 1))
        self.num_batches_tracked = nnx.BatchStat(_filled([], 0, np.int32))

    def __call__(self, x: jax.Array) -> jax.Array:
        weight = _value(self.weight)
        bias = _value(self.bias)
        mean = _value(self.running_mean)
        variance = _value(self.running_var)
        if self.use_running_average:
            return frozen_norm(x, mean, variance, weight, bias, self.eps)
        y, mean, variance = batch_norm(x, mean, variance, weight, bias, self.eps, self.momentum)
        self.running_mean.set_value(mean)
        self.running_var.set_value(variance)
        self.num_batches_tracked.set_value(_value(self.num_batches_tracked) + 1)
        return y

    def set_view(self, use_running_average: bool | None = None, **others: Any) -> dict[str, Any]:
        """Follow `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average
        return others


class GroupNorm(nnx.Module):
    """Group norm, with statistics over the whole image."""

    def __init__(
        self, groups: int, channels: int, *, eps: float = 1e-5, affine: bool = True
    ) -> None:
        _check_groups(groups, channels)
        self.groups = groups
        self.eps = eps
        self.weight = nnx.Param(_filled([channels], 1)) if affine else None
        self.bias = nnx.Param(_filled([channels], 0)) if affine else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return group_norm(x, self.groups, _value(self.weight), _value(self.bias), self.eps)


class InstanceNorm(GroupNorm):
    """Instance norm, with statistics over the whole image."""

    def __init__(self, channels: int, *, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(channels, channels, eps=eps, affine=affine)
