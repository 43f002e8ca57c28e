"""The functions behind `jaxseg.layers`, in a form that can be traced with open sizes.

Ops make their row tables in NumPy, and so need a size that is known. While a model is being saved,
each of these functions is one equation instead, which holds its name and its arguments. All that it
needs then is the shape of its result. The names and the arguments are part of the model folder.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxseg._utils.arithmetic import ceil_div
from jaxseg.ops import conv as convs
from jaxseg.ops import norm, pool, row_tables, shuffle
from jaxseg.ops import resize as resizes
from jaxseg.ops.stencil import Sizes, Stencil, per_axis

F = TypeVar("F", bound=Callable[..., Any])
Shape = tuple[Any, ...]

is_naming = jax.make_user_context(False)
LAYERS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Position:
    """Among a layer's arguments, it stands for the equation's operand at this position."""

    index: int


@dataclass(frozen=True, eq=False)
class LayerCall:
    name: str
    arguments: dict[str, Any]
    results: Sequence[jax.core.ShapedArray]


layer_primitive = Primitive("jaxseg_layer")
layer_primitive.multiple_results = True
layer_primitive.def_abstract_eval(lambda *operands, call: call.results)


def _named(function: F, shape_of: Callable[..., Shape], updates: Sequence[str] = ()) -> F:
    """Make a function a layer. `shape_of` takes its arguments, and gives its result's shape.

    A function that `updates` some of its arguments gives their new values after that result.
    """
    LAYERS[function.__name__] = function

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_naming.value:
            return function(*args, **kwargs)
        bound = signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        operands = []

        def position(leaf: Any) -> Any:
            if not (isinstance(leaf, jax.Array | np.ndarray)):
                return leaf
            operands.append(leaf)
            return Position(len(operands) - 1)

        given = bound.arguments
        arguments = {name: jax.tree.map(position, value) for name, value in given.items()}
        results = [jax.core.ShapedArray(shape_of(**given), operands[0].dtype)]
        results += [jax.core.ShapedArray(given[name].shape, given[name].dtype) for name in updates]
        y = layer_primitive.bind(*operands, call=LayerCall(function.__name__, arguments, results))
        return y if updates else y[0]

    return cast(F, call)


def _unchanged(x: jax.Array, **_: Any) -> Shape:
    return x.shape


def _with_size(x: jax.Array, size: Any, **_: Any) -> Shape:
    return x.shape[0], *per_axis(size, x.ndim - 2), x.shape[-1]


def _slid(x: jax.Array, stencil: Stencil, ceil_mode: bool = False) -> list[Any]:
    size = []
    for axis, extent in enumerate(x.shape[1:-1]):
        before, after = stencil.padding[axis]
        stride = stencil.stride[axis]
        span = extent + before + after - stencil.reach[axis]
        rows = span // stride + 1
        if ceil_mode:  # The last bin must start inside.
            rows = jax.core.min_dim(ceil_div(span, stride) + 1, ceil_div(extent + before, stride))
        size.append(rows)
    return size


def _convolved(parts: Sequence[jax.Array], weight: jax.Array, stencil: Stencil, **_: Any) -> Shape:
    return parts[0].shape[0], *_slid(parts[0], stencil), weight.shape[0]


def _transposed(
    x: jax.Array, weight: jax.Array, stencil: Stencil, output_padding: Sizes, groups: int, **_: Any
) -> Shape:
    extra = per_axis(output_padding, x.ndim - 2)
    size = [
        (extent - 1) * stencil.stride[axis]
        + stencil.reach[axis]
        - sum(stencil.padding[axis])
        + extra[axis]
        for axis, extent in enumerate(x.shape[1:-1])
    ]
    return x.shape[0], *size, weight.shape[1] * groups


def _pooled(
    x: jax.Array, size: Sizes, stride: Any, padding: Sizes, ceil_mode: bool, **others: Any
) -> Shape:
    stencil = Stencil.of(x.ndim - 2, size, stride or size, padding, others.get("dilation", 1))
    return _with_size(x, _slid(x, stencil, ceil_mode))


def _resized(x: jax.Array, size: Any, scale: Any, **_: Any) -> Shape:
    if size is None:
        factors = (Fraction(each).limit_denominator(1000) for each in per_axis(scale, x.ndim - 2))
        pairs = zip(x.shape[1:-1], factors, strict=True)
        size = [extent * factor.numerator // factor.denominator for extent, factor in pairs]
    return _with_size(x, size)


def _padded(x: jax.Array, sides: Sequence[tuple[int, int]], **_: Any) -> Shape:
    return _with_size(x, [n + sum(pair) for n, pair in zip(x.shape[1:-1], sides, strict=True)])


def _shuffled(x: jax.Array, factor: Sizes) -> Shape:
    factors = per_axis(factor, x.ndim - 2)
    size = (extent * each for extent, each in zip(x.shape[1:-1], factors, strict=True))
    return x.shape[0], *size, x.shape[-1] // math.prod(factors)


adaptive_avg_pool = _named(pool.adaptive_avg_pool, _with_size)
avg_pool = _named(pool.avg_pool, _pooled)
batch_norm = _named(norm.batch_norm, _unchanged, updates=("mean", "variance"))
centre = _named(row_tables.centre, _with_size)
conv = _named(convs.conv, _convolved)
conv_transpose = _named(convs.conv_transpose, _transposed)
frozen_norm = _named(norm.frozen_norm, _unchanged)
group_norm = _named(norm.group_norm, _unchanged)
max_pool = _named(pool.max_pool, _pooled)
pad = _named(row_tables.pad, _padded)
pixel_shuffle = _named(shuffle.pixel_shuffle, _shuffled)
resize = _named(resizes.resize, _resized)
