"""Convolution and its transpose. Weights are in PyTorch's layout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxseg.errors import JaxsegError
from jaxseg.ops import cpu
from jaxseg.ops.direct import direct
from jaxseg.ops.record import op
from jaxseg.ops.rows import pad, pick
from jaxseg.ops.shuffle import depth_to_space
from jaxseg.ops.slide import mends_edges, slide
from jaxseg.ops.window import Sizes, Window, per_axis
from jaxseg.sharding.annotate import constrain, shard_counts

Activation = Callable[[jax.Array], jax.Array]

# Shards thinner than this have halos that cost little, whatever the dilation.
_THIN = 16


@op
def conv(
    parts: Sequence[jax.Array],
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    window: Window,
    groups: int = 1,
    after: Activation | None = None,
) -> jax.Array:
    """Convolve the concatenation of `parts` without building it, add `bias`, and apply `after`."""
    channels = sum(x.shape[-1] for x in parts)
    if channels != weight.shape[1] * groups:
        raise JaxsegError(f"A conv for {weight.shape[1] * groups} channels was given {channels}.")
    window.output(parts[0].shape[1:-1])
    dtype = jnp.result_type(*parts)
    parts = [constrain(x.astype(dtype)) for x in parts]
    if groups > 1:
        parts = [jnp.concatenate(parts, axis=-1)]
    kernel = jnp.moveaxis(weight, (0, 1), (-1, -2)).astype(dtype)

    def finish(y: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = y if bias is None else y + bias.astype(dtype)
        return y if after is None else after(y)

    def on_block(
        blocks: Sequence[jax.Array], local: Window, kernel: jax.Array, bias: jax.Array | None
    ) -> jax.Array:
        if cpu.in_use():
            return cpu.convolve(blocks, kernel, bias, local, groups, finish)
        return finish(direct(blocks, kernel, local, groups), bias)

    if groups == 1 and (axis := _wide_axis(parts[0], window)) is not None:
        return constrain(finish(_tap_by_tap(parts, weight, window, axis), bias))
    by_hand = cpu.in_use() or mends_edges(parts, window)
    if _annotations_suffice(parts[0], window, groups) and not by_hand:
        return constrain(finish(direct(parts, kernel, window, groups), bias))
    return slide(on_block, parts, window, (kernel, bias))


def _annotations_suffice(x: jax.Array, window: Window, groups: int) -> bool:
    """Whether XLA's partitioner can be left to insert the halos.

    It gathers for grouped convs, and for dilated or tiny ones whose halos cover the axis. On jax
    0.10 it also gives wrong values when an extent is smaller than the kernel.
    """
    if groups > 1 or max(window.dilation) > 1 or min(map(min, window.padding)) < 0:
        return False
    axes = zip(x.shape[1:-1], shard_counts(x.ndim)[1:-1], window.reach, window.stride, strict=True)
    return all(
        stride <= reach and (reach == 1 or extent >= 2 * reach * count)
        for extent, count, reach, stride in axes
    )


def _wide_axis(x: jax.Array, window: Window) -> int | None:
    """A split axis along which dilation makes the halo a large part of the shard."""
    for axis, count in enumerate(shard_counts(x.ndim)[1:-1]):
        rows = x.shape[axis + 1] // count
        spread = window.dilation[axis] > 1 and window.stride[axis] == 1
        if count > 1 and spread and rows >= _THIN and 4 * (window.reach[axis] - 1) > rows:
            return axis
    return None


def _tap_by_tap(
    parts: Sequence[jax.Array], weight: jax.Array, window: Window, axis: int
) -> jax.Array:
    """Convolve with one slice of the kernel at a time and shift the results, so no halo is held."""
    extent = parts[0].shape[axis + 1]
    rows = np.arange(window.output(parts[0].shape[1:-1])[axis]) - window.padding[axis][0]
    size = tuple(1 if i == axis else taps for i, taps in enumerate(window.size))
    flat = replace(window.padded(axis, 0, 0), size=size)
    terms = []
    for tap, piece in enumerate(jnp.split(weight, window.size[axis], axis + 2)):
        source = rows + tap * window.dilation[axis]
        y = conv(parts, piece, None, window=flat)
        terms.append(pick(y, axis + 1, np.where((source >= 0) & (source < extent), source, -1)))
    return reduce(jnp.add, terms)


def conv_transpose(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    window: Window,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> jax.Array:
    """The transposed conv, as a plain conv with one output for each phase, then a pixel shuffle.

    XLA's own form, by `lhs_dilation`, gathers for the weight's gradient, and on jax 0.10 has
    wrong gradients on tiny maps.
    """
    dims, stride = x.ndim - 2, window.stride
    taps = [-(-reach // step) for reach, step in zip(window.reach, stride, strict=True)]
    spread = zip(taps, stride, window.reach, window.dilation, strict=True)
    zeros = [(0, count * step - reach, gap - 1) for count, step, reach, gap in spread]
    kernel = lax.pad(weight, jnp.zeros((), weight.dtype), [(0, 0, 0), (0, 0, 0), *zeros])
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    kernel = kernel.reshape(groups, inputs, outputs, *np.ravel([taps, stride], order="F"))
    tap_axes, phase_axes = range(3, kernel.ndim, 2), range(4, kernel.ndim, 2)
    kernel = jnp.flip(kernel, tap_axes).transpose(0, *phase_axes, 2, 1, *tap_axes)
    if bias is not None:
        bias = jnp.tile(bias.reshape(groups, 1, outputs), (1, math.prod(stride), 1)).ravel()

    sides, crops = [], []
    for axis, extra in enumerate(per_axis(output_padding, dims)):
        (first, cut), step, extent = window.padding[axis], stride[axis], x.shape[axis + 1]
        stop = (extent - 1) * step + window.reach[axis] - cut + extra
        sides.append((taps[axis] - 1 - first // step, -(-stop // step) - extent))
        crops.append((-(first % step), -(-stop % step)))
    plain = Window.of(dims, taps, padding=sides)
    y = conv([x], kernel.reshape(-1, inputs, *taps), bias, window=plain, groups=groups)
    return pad(depth_to_space(y, factors=stride, groups=groups), crops) if max(stride) > 1 else y
