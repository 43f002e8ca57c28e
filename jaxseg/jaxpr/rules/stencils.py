"""Rules for convolutions, transposed convolutions and pools."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.aten.positionwise import locally
from jaxseg.aten.spatial_view import Spatial, with_rows
from jaxseg.aten.tensor import Map, is_float, is_local, local, permute, plain
from jaxseg.jaxpr import known
from jaxseg.jaxpr.formula import Arithmetic
from jaxseg.jaxpr.layout import MAP_RANKS, spatial_axis
from jaxseg.jaxpr.rules.arithmetic import cast, combined
from jaxseg.jaxpr.rules.table import Site, reads
from jaxseg.jaxpr.values import Value, compact, tensor
from jaxseg.ops.conv import conv, conv_transpose
from jaxseg.ops.pointwise import activate
from jaxseg.ops.pool import sliding_max, sliding_mean
from jaxseg.ops.reduce import identity_value
from jaxseg.ops.row_tables import keeps_row_tables, padded_rows, pick
from jaxseg.ops.stencil import Stencil
from jaxseg.sharding.halo import along


@reads("conv_general_dilated", reads_any=True)
def convolution(site: Site, value: Value, kernel: Value) -> Value | None:
    """What a convolution reads is a feature map, even if nothing before has shown that."""
    params = site.params
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]
    dims = len(input_axes) - 2
    x = tensor(value)
    if params["batch_group_count"] > 1 or not is_float(x) or not dims:
        return None
    x = permute(cast(x, site.product_dtype), input_axes)
    if Spatial.in_place(x, dims) is None and dims + 2 not in MAP_RANKS:
        return None
    image = Spatial.of(x, dims)
    weight = image.kernel(jnp.transpose(plain(tensor(kernel)), kernel_axes))
    spread = image.in_array_order(params["lhs_dilation"], 1)
    stencil = Stencil.of(
        len(spread),
        weight.shape[2:],
        image.in_array_order(params["window_strides"], 1),
        image.in_array_order(_pairs(params["padding"]), (0, 0)),
        image.in_array_order(params["rhs_dilation"], 1),
    )
    groups = params["feature_group_count"]
    if max(spread) == 1:
        data, stencil = _same_at_any_size(image.data, stencil, 0)
        data = conv([data], weight, None, stencil=stencil, groups=groups)
    else:
        data = _transposed(image.data, weight, stencil, spread, groups)
    return cast(permute(image.with_data(data), np.argsort(output_axes).tolist()), site.dtype)


def _pairs(padding: Sequence[Sequence[Any]]) -> list[tuple[int, int]]:
    return [(int(before), int(after)) for before, after in padding]


def _transposed(
    x: jax.Array, weight: jax.Array, stencil: Stencil, spread: Sequence[int], groups: int
) -> jax.Array:
    """JAX puts zeros between the input's rows, and convolves. That is a transposed convolution."""
    outputs, inputs, *size = weight.shape
    weight = weight.reshape(groups, outputs // groups, inputs, *size).swapaxes(1, 2)
    weight = jnp.flip(weight.reshape(groups * inputs, -1, *size), range(2, x.ndim))
    sides = zip(stencil.padding, stencil.reach, strict=True)
    crops = tuple((reach - 1 - before, reach - 1 - after) for (before, after), reach in sides)
    transposed = replace(stencil, stride=tuple(spread), padding=crops)
    y = conv_transpose(x, weight, None, transposed, groups=groups)
    for axis, stride in enumerate(stencil.stride, start=1):
        if stride > 1:
            y = pick(y, axis, np.arange(0, y.shape[axis], stride))
    return y


def _same_at_any_size(x: jax.Array, stencil: Stencil, fill: float) -> tuple[jax.Array, Stencil]:
    """With a stride, "SAME" pads by the size's remainder. Sizes that share a program cannot differ
    in a stencil, so there a row table does that padding.
    """
    if not keeps_row_tables():
        return x, stencil
    for axis, (before, after) in enumerate(stencil.padding):
        if stencil.stride[axis] > 1 and stencil.reach[axis] > 2:
            x = pick(x, axis + 1, padded_rows(x.shape[axis + 1], before, after, "constant"), fill)
            stencil = stencil.padded(axis, 0, 0)
    return x, stencil


@reads("reduce_window_max", "reduce_window_min", "reduce_window_sum", reads_any=True)
def pool(site: Site, value: Value) -> Value | None:
    params = site.params
    is_sum = site.name == "reduce_window_sum"
    if max(params["base_dilation"]) > 1 or (is_sum and max(params["window_dilation"]) > 1):
        return None
    windows = Stencil(
        tuple(params["window_dimensions"]),
        tuple(params["window_strides"]),
        tuple(params["window_dilation"]),
        tuple(_pairs(params["padding"])),
    )
    if is_sum and (number := known.scalar(compact(value))) is not None:
        return _counted(site, number, value.shape, windows)
    x = tensor(value)
    if not isinstance(x, Map):
        return None
    sides = zip(windows.size, windows.stride, windows.padding, strict=True)
    pooled = [axis for axis, window in enumerate(sides) if window != (1, 1, (0, 0))]
    array_axes = {spatial_axis(x, axis): axis for axis in pooled}
    if all(x.groups[axis] and is_local(x.groups[axis]) for axis in pooled):
        groups = [
            local(site.shape[n]) if n in pooled else group for n, group in enumerate(x.groups)
        ]
        return locally(partial(_pooled_channels, Arithmetic.of(site.equation)), [x], groups)
    if None in array_axes or not (is_float(x) or site.name == "reduce_window_max"):
        return None
    sources = [array_axes.get(array_axis) for array_axis in range(1, x.lead)]

    def in_array_order(values: Sequence[Any], neutral: Any) -> tuple[Any, ...]:
        return tuple(neutral if axis is None else values[axis] for axis in sources)

    stencil = Stencil(
        in_array_order(windows.size, 1),
        in_array_order(windows.stride, 1),
        in_array_order(windows.dilation, 1),
        in_array_order(windows.padding, (0, 0)),
    )
    data = _pooled(site.name, x.data, stencil)
    y = Map(data, x.groups)
    for array_axis, axis in array_axes.items():
        y = with_rows(y, axis, array_axis or 0, data)
    return y


def _pooled_channels(pool: Arithmetic, x: jax.Array) -> jax.Array:
    """A pool along channels, as in local response norm. `x` has the array's axes before its own."""
    parameters = dict(pool.parameters)
    added = x.ndim - len(parameters["padding"])
    return pool.primitive.bind(
        x,
        **{
            name: ((0, 0) if name == "padding" else 1,) * added + tuple(values)
            for name, values in parameters.items()
        },
    )


def _pooled(name: str, x: jax.Array, stencil: Stencil) -> jax.Array:
    if name == "reduce_window_min":
        negated = activate(x, fn=jnp.negative)
        return activate(_pooled("reduce_window_max", negated, stencil), fn=jnp.negative)
    if name == "reduce_window_max":
        fill = identity_value(x.dtype, "max")
        x, stencil = _same_at_any_size(x, stencil, fill)
        return sliding_max(x, stencil=stencil, fill=fill)
    x, stencil = _same_at_any_size(x, stencil, 0)
    mean = sliding_mean(x, stencil=stencil)
    return activate(mean, fn=partial(jnp.multiply, math.prod(stencil.size)))


def _counted(site: Site, number: np.ndarray, shape: Sequence[int], windows: Stencil) -> Value:
    """A sliding sum of one number, by which an average pool counts the rows that are no padding."""
    result: Value = number
    for axis, extent in enumerate(shape):
        starts = np.arange(site.shape[axis]) * windows.stride[axis] - windows.padding[axis][0]
        counts = np.clip(starts + windows.size[axis], 0, extent) - np.clip(starts, 0, extent)
        counts = along(counts[:1] if np.ptp(counts) == 0 else counts, axis, len(shape))
        result = combined(jnp.multiply, [result, counts.astype(site.dtype)], site.shape, site.dtype)
    return result
