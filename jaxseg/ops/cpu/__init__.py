"""The CPU's kernels for convolution, chosen by shape. Accelerators never come here.

XLA's CPU convolution nears the machine's peak only for a dense, padded 2-D forward pass. It gets a
fifth of that in 3-D and for a kernel's gradient, and a hundredth with groups.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.ops.cpu import planes, winograd
from jaxseg.ops.direct import pieces
from jaxseg.ops.stencil import Stencil

Finish = Callable[[jax.Array, jax.Array | None], jax.Array]

# Below this many multiplications, a kernel would take longer to compile than it could save.
_WORTH_IT = 2**22
# The same for Winograd's forward pass in 2-D, where XLA's own is good already.
_WORTH_A_LOOP = 2**30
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
    """`finish(convolution, bias)` of one device's block, with the best kernel."""
    dims = len(stencil.size)
    forced = at_any_size.value
    positions = len(parts[0]) * math.prod(stencil.output(parts[0].shape[1:-1]))
    work = positions * kernel.size
    if (
        dims == 1
        or (stencil == Stencil.of(dims, 1) and groups == 1)
        or not (forced or work >= _WORTH_IT)
    ):
        return finish(planes.plain(parts, kernel, stencil, groups), bias)
    if groups > 1:
        return finish(planes.grouped(parts[0], kernel, stencil, groups), bias)
    roomy = positions >= 64 * 4**dims and min(kernel.shape[-2:]) >= 8 and work >= 16 * _WORTH_IT
    if stencil.unpadded() == Stencil.of(dims, 3) and (forced or roomy):
        return _three_wide(tuple(parts), kernel, bias, stencil, finish, forced)
    return finish(planes.dense(parts, kernel, stencil), bias)


def _forward(
    parts: Sequence[jax.Array],
    kernel: jax.Array,
    bias: jax.Array | None,
    stencil: Stencil,
    finish: Finish,
    forced: bool,
) -> Any:
    """Winograd's transforms cost by the channel and its products by the pair, so it needs many."""
    inputs, outputs = kernel.shape[-2:]
    is_wide = inputs * outputs / (inputs + outputs) >= (40 if kernel.ndim == 4 else 10)
    is_long = kernel.ndim == 5 or math.prod(parts[0].shape[:-1]) * kernel.size >= _WORTH_A_LOOP
    if forced or (is_wide and is_long):
        return winograd.convolve(parts, kernel, stencil, lambda y: finish(y, bias))
    return finish(planes.dense(parts, kernel, stencil), bias)


_three_wide = jax.custom_vjp(_forward, nondiff_argnums=(3, 4, 5))


def _as_is(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y


def _saving(
    parts: Sequence[jax.Array],
    kernel: jax.Array,
    bias: jax.Array | None,
    stencil: Stencil,
    finish: Finish,
    forced: bool,
) -> Any:
    y, unfinish = jax.vjp(finish, _forward(parts, kernel, None, stencil, _as_is, forced), bias)
    return y, (parts, kernel, unfinish)


def _backward(
    stencil: Stencil, finish: Finish, forced: bool, saved: Any, cotangent: jax.Array
) -> Any:
    parts, kernel, unfinish = saved
    dy, d_bias = unfinish(cotangent)
    dims = len(stencil.size)
    back = Stencil.of(
        dims, 3, padding=[(2 - before, 2 - after) for before, after in stencil.padding]
    )

    d_parts = tuple(
        _forward([dy], jnp.flip(piece, range(dims)).swapaxes(-1, -2), None, back, _as_is, forced)
        for _, piece in pieces(parts, kernel)
    )
    return d_parts, winograd.kernel_gradient(parts, dy, stencil).astype(kernel.dtype), d_bias


_three_wide.defvjp(_saving, _backward)
