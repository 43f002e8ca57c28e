"""Trading channels for positions. A plain reshape of a split axis gathers at uneven sizes."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jaxseg.errors import JaxsegError
from jaxseg.ops.record import op
from jaxseg.ops.slide import slide
from jaxseg.ops.window import Sizes, Window, per_axis
from jaxseg.sharding.annotate import shard_counts
from jaxseg.sharding.halo import deal, on_blocks, take_rows


@op
def depth_to_space(x: jax.Array, *, factors: tuple[int, ...], groups: int) -> jax.Array:
    """Spread channels, laid out as `(groups, *factors, rest)`, over a finer grid."""
    size = [extent * factor for extent, factor in zip(x.shape[1:-1], factors, strict=True)]
    counts = shard_counts(x.ndim)
    dims = len(factors)

    def work(blocks: Sequence[jax.Array]) -> jax.Array:
        batch, *spatial, _ = blocks[0].shape
        y = blocks[0].reshape(batch, *spatial, groups, *factors, -1)
        pairs = [i for axis in range(1, dims + 1) for i in (axis, axis + dims + 1)]
        y = y.transpose(0, *pairs, dims + 1, y.ndim - 1)
        y = y.reshape(batch, *np.multiply(spatial, factors), -1)
        for axis, extent in enumerate(size, start=1):
            y = take_rows(y, axis, deal(np.arange(extent), counts[axis]))
        return y

    return on_blocks(work, size, [x])


def pixel_shuffle(x: jax.Array, factor: Sizes) -> jax.Array:
    """PyTorch's pixel shuffle, in any number of spatial axes."""
    factors = per_axis(factor, x.ndim - 2)
    if x.shape[-1] % math.prod(factors):
        raise JaxsegError(f"{x.shape[-1]} channels do not divide into a shuffle by {factors}.")
    return depth_to_space(x, factors=factors, groups=x.shape[-1] // math.prod(factors))


@op
def space_to_depth(x: jax.Array, *, window: Window) -> jax.Array:
    """Move each window, as large as its stride, into channels laid out `(channels, *window)`."""

    def kernel(blocks: Sequence[jax.Array], local: Window) -> jax.Array:
        batch, *spatial, channels = blocks[0].shape
        pairs = list(zip(local.output(spatial), local.size, strict=True))
        y = lax.slice(blocks[0], (0,) * x.ndim, (batch, *(n * k for n, k in pairs), channels))
        y = y.reshape(batch, *(n for pair in pairs for n in pair), channels)
        y = y.transpose(0, *range(1, y.ndim, 2), *range(2, y.ndim, 2))
        return y.reshape(*y.shape[: x.ndim - 1], -1)

    return slide(kernel, [x], window)
