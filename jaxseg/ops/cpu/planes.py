"""Any convolution, in terms of the dense 2-D one that XLA's CPU backend does well.

A 3-D convolution is a sum of 2-D ones, one for each plane of its kernel. A grouped one is a few
dense ones, and a depthwise one is a sum of shifted products. Every kernel is laid out as
`(*size, inputs, outputs)`.
"""

import itertools
from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax

from jaxseg.ops.direct import direct, pieces
from jaxseg.ops.numerics import at_least_float32, precision
from jaxseg.ops.stencil import Stencil, taps

# Groups are merged into dense convolutions of about this many channels.
_MERGED_CHANNELS = 64


def plain(
    parts: Sequence[jax.Array], kernel: jax.Array, stencil: Stencil, groups: int = 1
) -> jax.Array:
    """XLA's own convolution or, for a kernel of one tap, a matrix product."""
    if groups > 1 or stencil != Stencil.of(len(stencil.size), 1):
        return direct(parts, kernel, stencil, groups)
    products = [
        jnp.tensordot(x, piece.reshape(piece.shape[-2:]), 1, precision=precision())
        for x, piece in pieces(parts, kernel)
    ]
    return reduce(jnp.add, products)


def dense(parts: Sequence[jax.Array], kernel: jax.Array, stencil: Stencil) -> jax.Array:
    """Convolve with no groups.

    A volume's planes become a batch of images, for each kernel plane.
    """
    if len(stencil.size) == 2:
        return _conv2d(parts, kernel, stencil)
    plane_stencil = Stencil(
        stencil.size[1:], stencil.stride[1:], stencil.dilation[1:], stencil.padding[1:]
    )
    terms = []
    for x, piece in pieces(parts, kernel):
        images = [tap.reshape(-1, *tap.shape[2:]) for tap in taps(x, stencil, 0, 0)]
        if len(images) * x.shape[-1] <= 2 * kernel.shape[-1]:  # Few enough to stack as channels.
            terms.append(
                _conv2d(
                    [jnp.concatenate(images, -1)], jnp.concatenate(list(piece), -2), plane_stencil
                )
            )
        else:
            terms += [
                _conv2d([image], plane, plane_stencil)
                for image, plane in zip(images, piece, strict=True)
            ]
    y = reduce(jnp.add, terms)
    return y.reshape(len(parts[0]), -1, *y.shape[1:])


def _conv2d(parts: Sequence[jax.Array], kernel: jax.Array, stencil: Stencil) -> jax.Array:
    """Convolve in 2-D. On jax 0.10 an unpadded conv is up to five times slower, so pad and crop."""
    if any(map(any, stencil.padding)) or max(stencil.size) == 1:
        return reduce(
            jnp.add, (_convolved(x, piece, stencil) for x, piece in pieces(parts, kernel))
        )
    height, _ = stencil.output(parts[0].shape[1:-1])
    return _conv2d(parts, kernel, stencil.padded(0, 0, 1))[:, :height]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolved(x: jax.Array, kernel: jax.Array, stencil: Stencil) -> jax.Array:
    """A 2-D convolution whose gradients are channels-last convolutions too.

    JAX's have other layouts. XLA reorders those only outside a `cond`, where recomputing puts them,
    and otherwise runs them as plain loops, a hundred times as slowly.
    """
    return plain([x], kernel, stencil)


def _gradients(
    stencil: Stencil, residuals: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = residuals
    convolve = partial(
        lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"), precision=precision()
    )
    dy_padding = []
    x_padding = []
    for axis, (before, _) in enumerate(stencil.padding):
        reach = (stencil.size[axis] - 1) * stencil.dilation[axis]
        unread = before + x.shape[axis + 1] - 1 - (dy.shape[axis + 1] - 1) * stencil.stride[axis]
        dy_padding.append((reach - before, unread))
        x_padding.append((before, reach - unread))
    flipped = jnp.flip(kernel, (0, 1)).swapaxes(2, 3)
    dx = convolve(dy, flipped, (1, 1), dy_padding, stencil.stride, stencil.dilation)
    # The channels of `x` act as a batch, and `dy` as a kernel.
    as_kernel = jnp.moveaxis(dy, 0, 2)
    d_kernel = convolve(
        x.swapaxes(0, 3), as_kernel, stencil.dilation, x_padding, None, stencil.stride
    )
    return dx, jnp.moveaxis(d_kernel, 0, 2)


_convolved.defvjp(
    lambda x, kernel, stencil: (_convolved(x, kernel, stencil), (x, kernel)), _gradients
)


def grouped(x: jax.Array, kernel: jax.Array, stencil: Stencil, groups: int) -> jax.Array:
    """Convolve in groups.

    Unless it is depthwise, groups merge into block-diagonal dense kernels.
    """
    inputs = kernel.shape[-2]
    outputs = kernel.shape[-1] // groups
    if inputs == 1:
        return _depthwise(x, kernel[..., 0, :], stencil, outputs)
    divisors = [n for n in range(1, groups + 1) if groups % n == 0]
    merged = max(n for n in divisors if n == 1 or n * inputs <= _MERGED_CHANNELS)
    diagonal = jnp.eye(merged, dtype=kernel.dtype).repeat(inputs, 0).repeat(outputs, 1)
    x_parts = jnp.split(x, groups // merged, -1)
    kernel_parts = jnp.split(kernel, groups // merged, -1)
    results = [
        dense([x_part], jnp.tile(kernel_part, (merged, 1)) * diagonal, stencil)
        for x_part, kernel_part in zip(x_parts, kernel_parts, strict=True)
    ]
    return jnp.concatenate(results, -1)


def _depthwise(x: jax.Array, kernel: jax.Array, stencil: Stencil, multiplier: int) -> jax.Array:
    """Add up a shifted view of the input times a weight, for each position in the kernel."""
    size = stencil.output(x.shape[1:-1])
    padded = lax.pad(
        x, jnp.zeros((), x.dtype), [(0, 0, 0), *((*p, 0) for p in stencil.padding), (0, 0, 0)]
    )
    padded = jnp.repeat(padded, multiplier, -1) if multiplier > 1 else padded
    # Fused into every tap, the padding would keep the sum from being vectorised.
    padded = lax.optimization_barrier(padded)
    terms = []
    for tap in itertools.product(*map(range, stencil.size)):
        starts = [t * gap for t, gap in zip(tap, stencil.dilation, strict=True)]
        stops = [
            s + (n - 1) * step + 1 for s, n, step in zip(starts, size, stencil.stride, strict=True)
        ]
        view = lax.slice(
            padded, (0, *starts, 0), (len(x), *stops, kernel.shape[-1]), (1, *stencil.stride, 1)
        )
        terms.append(at_least_float32(view) * kernel[tap])
    return reduce(jnp.add, terms).astype(x.dtype)
