"""Any convolution, in terms of the dense 2-D one that XLA's CPU backend does well."""

import itertools
from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from jaxseg.ops.direct import direct, pieces
from jaxseg.ops.numerics import widened
from jaxseg.ops.window import Window, taps

# Groups are merged into dense blocks of about this many channels.
_BLOCK = 64


def dense(parts: Sequence[jax.Array], kernel: jax.Array, window: Window) -> jax.Array:
    """A volume's planes become a batch of images, for each of the kernel's planes."""
    if len(window.size) == 2:
        return _flat(parts, kernel, window)
    flat = Window(window.size[1:], window.stride[1:], window.dilation[1:], window.padding[1:])
    terms = []
    for x, piece in pieces(parts, kernel):
        images = [tap.reshape(-1, *tap.shape[2:]) for tap in taps(x, window, 0, 0)]
        if len(images) * x.shape[-1] <= 2 * kernel.shape[-1]:  # Few enough to stack as channels.
            terms.append(
                _flat([jnp.concatenate(images, -1)], jnp.concatenate(list(piece), -2), flat)
            )
        else:
            terms += [
                _flat([image], plane, flat) for image, plane in zip(images, piece, strict=True)
            ]
    y = reduce(jnp.add, terms)
    return y.reshape(len(parts[0]), -1, *y.shape[1:])


def _flat(parts: Sequence[jax.Array], kernel: jax.Array, window: Window) -> jax.Array:
    """On jax 0.10, a conv with no padding is up to five times slower. So pad, and crop."""
    if any(map(any, window.padding)) or max(window.size) == 1:
        return direct(parts, kernel, window)
    height, _ = window.output(parts[0].shape[1:-1])
    return direct(parts, kernel, window.padded(0, 0, 1))[:, :height]


def grouped(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """Depthwise, as shifted products. Otherwise a few dense convs with zeros in their kernels."""
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    if inputs == 1:
        return _depthwise(x, kernel[..., 0, :], window, outputs)
    merged = max(
        n for n in range(1, groups + 1) if groups % n == 0 and (n == 1 or n * inputs <= _BLOCK)
    )
    diagonal = jnp.eye(merged, dtype=kernel.dtype).repeat(inputs, 0).repeat(outputs, 1)
    blocks = zip(
        jnp.split(x, groups // merged, -1), jnp.split(kernel, groups // merged, -1), strict=True
    )
    spread = [
        dense([part], jnp.tile(block, (merged, 1)) * diagonal, window) for part, block in blocks
    ]
    return jnp.concatenate(spread, -1)


def _depthwise(x: jax.Array, kernel: jax.Array, window: Window, multiplier: int) -> jax.Array:
    size = window.output(x.shape[1:-1])
    padded = lax.pad(
        x, jnp.zeros((), x.dtype), [(0, 0, 0), *((*p, 0) for p in window.padding), (0, 0, 0)]
    )
    padded = jnp.repeat(padded, multiplier, -1) if multiplier > 1 else padded
    # Fused into every tap, the padding would keep the sum from being vectorised.
    padded = lax.optimization_barrier(padded)
    terms = []
    for tap in itertools.product(*map(range, window.size)):
        starts = [t * gap for t, gap in zip(tap, window.dilation, strict=True)]
        stops = [
            s + (n - 1) * step + 1 for s, n, step in zip(starts, size, window.stride, strict=True)
        ]
        view = lax.slice(
            padded, (0, *starts, 0), (len(x), *stops, kernel.shape[-1]), (1, *window.stride, 1)
        )
        terms.append(widened(view) * kernel[tap])
    return reduce(jnp.add, terms).astype(x.dtype)
