"""Faster convolutions for CPU devices, and the choice among them. Accelerators never come here.

XLA's CPU convolution nears the machine's peak only for a dense, padded 2-D forward pass. It gets a
fifth of that in 3-D and for a kernel's gradient, and a hundredth with groups. So large 3×3 and
3×3×3 convolutions go to `winograd`, and the others to `planes`.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxseg.ops.cpu import planes, winograd
from jaxseg.ops.direct import pieces
from jaxseg.ops.stencil import Stencil

# What follows the convolution: it adds the bias, which is its second argument, and activates.
Finish = Callable[[jax.Array, jax.Array | None], jax.Array]
# The inputs, the kernel, and the backward function of `Finish`.
_Residuals = tuple[Sequence[jax.Array], jax.Array, Callable[[jax.Array], tuple[jax.Array, ...]]]

# Below this many multiplications, a kernel would take longer to compile than it could save.
_MIN_WORK = 2**22
# This is the same threshold for Winograd's forward pass in 2-D, where XLA's own is good already.
_MIN_WINOGRAD_2D_WORK = 2**30
# Tests turn this on, to reach every kernel with small inputs.
at_any_size = jax.make_user_context(False)


def convolve(
    parts: Sequence[jax.Array],
    kernel: jax.Array,
    bias: jax.Array | None,
    stencil: Stencil,
    groups: int,
    finish: Finish,
) -> jax.Array:
    """Return `finish(convolution, bias)` for one device's shard, by the fastest method."""
    dims = len(stencil.size)
    forced = at_any_size.value
    positions = len(parts[0]) * math.prod(stencil.output(parts[0].shape[1:-1]))
    work = positions * kernel.size
    is_pointwise = stencil == Stencil.of(dims, 1) and groups == 1
    if dims == 1 or is_pointwise or not (forced or work >= _MIN_WORK):
        return finish(planes.plain(parts, kernel, stencil, groups), bias)
    if groups > 1:
        return finish(planes.grouped(parts[0], kernel, stencil, groups), bias)
    is_large = positions >= 64 * 4**dims and min(kernel.shape[-2:]) >= 8 and work >= 16 * _MIN_WORK
    if stencil.unpadded() == Stencil.of(dims, 3) and (forced or is_large):
        return _conv3(tuple(parts), kernel, bias, stencil, finish, forced)
    return finish(planes.dense(parts, kernel, stencil), bias)


def _forward(
    parts: Sequence[jax.Array],
    kernel: jax.Array,
    bias: jax.Array | None,
    stencil: Stencil,
    finish: Finish,
    forced: bool,
) -> jax.Array:
    """Run a convolution of size 3, by Winograd's method if it has enough channels.

    The transforms cost in proportion to the channels, and the products that they save in proportion
    to pairs of channels.
    """
    inputs, outputs = kernel.shape[-2:]
    is_wide = inputs * outputs / (inputs + outputs) >= (40 if kernel.ndim == 4 else 10)
    is_long = (
        kernel.ndim == 5 or math.prod(parts[0].shape[:-1]) * kernel.size >= _MIN_WINOGRAD_2D_WORK
    )
    if forced or (is_wide and is_long):
        return winograd.convolve(parts, kernel, stencil, lambda y: finish(y, bias))
    return finish(planes.dense(parts, kernel, stencil), bias)


# The gradients are our own, so that the kernel's is always computed by Winograd's method.
_conv3 = jax.custom_vjp(_forward, nondiff_argnums=(3, 4, 5))


def _no_finish(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y


def _forward_with_residuals(
    parts: Sequence[jax.Array],
    kernel: jax.Array,
    bias: jax.Array | None,
    stencil: Stencil,
    finish: Finish,
    forced: bool,
) -> tuple[jax.Array, _Residuals]:
    y, finish_vjp = jax.vjp(
        finish, _forward(parts, kernel, None, stencil, _no_finish, forced), bias
    )
    return y, (parts, kernel, finish_vjp)


def _backward(
    stencil: Stencil, finish: Finish, forced: bool, residuals: _Residuals, cotangent: jax.Array
) -> tuple[tuple[jax.Array, ...], jax.Array, jax.Array | None]:
    parts, kernel, finish_vjp = residuals
    dy, d_bias = finish_vjp(cotangent)
    dims = len(stencil.size)
    transposed = Stencil.of(
        dims, 3, padding=[(2 - before, 2 - after) for before, after in stencil.padding]
    )
    # The input's gradient is a convolution too, with the kernel flipped and transposed.
    d_parts = tuple(
        _forward(
            [dy],
            jnp.flip(piece, range(dims)).swapaxes(-1, -2),
            None,
            transposed,
            _no_finish,
            forced,
        )
        for _, piece in pieces(parts, kernel)
    )
    return d_parts, winograd.kernel_gradient(parts, dy, stencil).astype(kernel.dtype), d_bias


_conv3.defvjp(_forward_with_residuals, _backward)
