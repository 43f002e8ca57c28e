"""Lowerings of sums, extremes, variances, softmax and sorting, along any axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.aten.lowerings.creation import converted
from jaxseg.aten.lowerings.table import lowers
from jaxseg.aten.positionwise import along, cast, elementwise, for_sums, locally
from jaxseg.aten.tensor import Map, Tensor, is_local, plain, reshape
from jaxseg.ops.numerics import at_least_float32
from jaxseg.ops.pointwise import apply
from jaxseg.ops.reduce import reduce_space

Dims = int | Sequence[int] | None


def axes_of(x: Tensor, axes: Dims) -> list[int]:
    """The axes as sorted, non-negative numbers. None, or an empty list, means all."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []


def _squeezed(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    return x if keepdim else reshape(x, [n for i, n in enumerate(x.shape) if i not in axes])


def reduce(
    how: str, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: str | None = None
) -> Tensor:
    """The "sum", "mean", "max" or "min" along `dim`, without gathering a feature map.

    A PyTorch axis may be made of several factors. Those that are spatial are reduced across the
    devices first. The rest, in the batch or the channels, are then reduced at each position.
    """
    axes = axes_of(x, dim)
    fn = getattr(jnp, how)
    x = converted(x, dtype)
    x = for_sums(x) if how == "sum" else x
    if not isinstance(x, Map):
        return apply(x, fn=lambda a: fn(a, tuple(axes), keepdims=keepdim))
    factors = [factor for axis in axes for factor in x.groups[axis]]
    spatial = tuple(sorted(factor.axis for factor in factors if factor.axis))
    y = Map(reduce_space(x.data, axes=spatial, how=how), x.groups) if spatial else x
    groups = tuple(() if axis in axes else group for axis, group in enumerate(x.groups))
    if len(spatial) < len(factors):
        batch = [0] if any(factor.axis == 0 for factor in factors) else []
        array_axes = (*batch, *(x.lead + axis for axis in axes))
        y = locally(lambda a: fn(a, array_axes, keepdims=True), [y], groups)
    return _squeezed(Map(y.data, groups), axes, keepdim)


lowers("sum")(partial(reduce, "sum"))
lowers("mean")(partial(reduce, "mean"))
lowers("amax", "max")(partial(reduce, "max"))
lowers("amin", "min")(partial(reduce, "min"))


@lowers("sum_to_size")
def sum_to_size(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo a broadcast."""
    padded = [1] * (x.ndim - len(shape)) + list(shape)
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return reshape(reduce("sum", x, axes, True) if axes else x, shape)


def _truth(how: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`any` or `all`, as the "max" or "min" of zeros and ones."""
    extreme = reduce(how, elementwise(lambda a: a != 0, x, dtype=jnp.int32), dim, keepdim)
    return elementwise(lambda a: a != 0, extreme)


lowers("any")(partial(_truth, "max"))
lowers("all")(partial(_truth, "min"))


def _one_axis(
    fn: Callable[..., Any], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    """Reduce with `fn` along one axis, or over everything. It gathers if the axis is sharded."""
    if dim is None:
        return apply(plain(x), fn=partial(fn, keepdims=keepdim))
    axis = dim % x.ndim
    return _squeezed(along(partial(fn, keepdims=True), [x], axis, 1), [axis], keepdim)


lowers("argmax")(partial(_one_axis, jnp.argmax))
lowers("argmin")(partial(_one_axis, jnp.argmin))


@lowers("prod")
def prod(
    x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: str | None = None
) -> Tensor:
    return _one_axis(jnp.prod, for_sums(converted(x, dtype)), dim, keepdim)


def _extreme_with_indices(how: str, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The extreme along an axis, and its first index.

    Of equal extremes, the first gets the whole gradient, whereas `amax` shares it out.
    """
    axis = dim % x.ndim
    extreme = elementwise(jax.lax.stop_gradient, reduce(how, x, axis, True), dtype=x.dtype)
    indices = np.arange(x.shape[axis], dtype=np.int32).reshape(-1, *(1,) * (x.ndim - axis - 1))
    last = x.shape[axis] - 1

    def candidates(a: jax.Array, best: jax.Array, index: jax.Array) -> jax.Array:
        return jnp.where((a == best) | (a != a), index, last)

    first = reduce("min", elementwise(candidates, x, extreme, indices, dtype=jnp.int32), axis, True)
    chosen = elementwise(
        lambda a, keep: jnp.where(keep, a, 0), x, elementwise(jnp.equal, indices, first)
    )
    value = cast(reduce("sum", chosen, axis, keepdim), x.dtype)
    return value, _squeezed(first, [axis], keepdim)


lowers("max.dim")(partial(_extreme_with_indices, "max"))
lowers("min.dim")(partial(_extreme_with_indices, "min"))


def mean_and_variance(x: Tensor, axes: Dims) -> tuple[Tensor, Tensor]:
    """The mean and variance, in two passes and at least float32. The axes stay, with size 1."""
    wide = for_sums(x)
    mean = reduce("mean", wide, axes, True)
    return mean, reduce("mean", elementwise(lambda a, m: jnp.square(a - m), wide, mean), axes, True)


@lowers("var_mean.correction")
def var_mean(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = axes_of(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    degrees_of_freedom = count - (1 if correction is None else correction)
    mean, variance = mean_and_variance(x, axes)
    variance = elementwise(lambda v: v * float(count) / float(max(degrees_of_freedom, 0)), variance)
    return _squeezed(variance, axes, keepdim), _squeezed(mean, axes, keepdim)


def _flat_at_zero(fn: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """A root or a power that is zero at zero. As in PyTorch, so is its gradient there."""
    return jnp.where(x == 0, 0, fn(jnp.where(x == 0, 1, x)))


def _var_or_std(
    root: bool, with_mean: bool, overload: str, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """`var`, `std`, `var_mean` or `std_mean`, whose overloads order their arguments differently."""
    if overload == "default":
        kwargs = {"correction": int(args[0])}
        args = ()
    elif overload == "dim":
        args = (args[0], int(args[1]), args[2])
    variance, mean = var_mean(x, *args, **kwargs)
    spread = elementwise(partial(_flat_at_zero, jnp.sqrt), variance) if root else variance
    return (spread, mean) if with_mean else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    for _overload in ("default", "dim", "correction"):
        _traits = ("std" in _name, "mean" in _name, _overload)
        lowers(f"{_name}.{_overload}")(partial(_var_or_std, *_traits))


@lowers("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
def vector_norm(
    x: Tensor,
    order: float | None,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: str | None = None,
) -> Tensor:
    power = 2 if order is None else order
    x = for_sums(converted(x, dtype))
    if math.isinf(power):
        return reduce("max" if power > 0 else "min", elementwise(jnp.abs, x), dim, keepdim)
    if power == 0:
        return reduce("sum", elementwise(lambda a: (a != 0).astype(a.dtype), x), dim, keepdim)

    def raised(a: jax.Array) -> jax.Array:
        return jnp.abs(a) ** power

    terms = elementwise(partial(_flat_at_zero, raised) if 0 < power <= 1 else raised, x)
    total = reduce("sum", terms, dim, keepdim)
    return elementwise(partial(_flat_at_zero, lambda t: t ** (1 / power)), total)


@lowers("logsumexp")
def logsumexp(x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    x = for_sums(x)
    peak = elementwise(
        lambda p: jax.lax.stop_gradient(jnp.where(jnp.isinf(p), 0, p)), reduce("max", x, dim, True)
    )
    total = reduce("sum", elementwise(lambda a, p: jnp.exp(a - p), x, peak), dim, True)
    result = elementwise(lambda t, p: jnp.log(t) + p, total, peak)
    return _squeezed(result, axes_of(x, dim), keepdim)


def _is_sharded(x: Tensor, axis: int) -> bool:
    return isinstance(x, Map) and not is_local(x.groups[axis])


def softmax(x: Tensor, dim: int) -> Tensor:
    axis = dim % x.ndim
    if _is_sharded(x, axis):
        return elementwise(jnp.exp, log_softmax(x, axis))
    return along(
        lambda a, axis: jax.nn.softmax(at_least_float32(a), axis).astype(a.dtype),
        [x],
        axis,
        x.shape[axis],
    )


@lowers("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: str | None = None) -> Tensor:
    """A softmax that gives zeros, and not NaN, where all scores are masked."""
    x = converted(x, dtype)
    is_masked = elementwise(jnp.isneginf, reduce("max", x, dim, True))
    return zero_where(is_masked, softmax(zero_where(is_masked, x), dim))


def zero_where(mask: Tensor, x: Tensor) -> Tensor:
    return elementwise(lambda a, is_set: jnp.where(is_set, 0, a), x, mask, dtype=x.dtype)


@lowers("log_softmax")
def log_softmax(x: Tensor, dim: int, dtype: str | None = None) -> Tensor:
    axis = dim % x.ndim
    x = converted(x, dtype)
    if _is_sharded(x, axis):
        return elementwise(jnp.subtract, x, logsumexp(x, axis, True))
    return along(jax.nn.log_softmax, [for_sums(x)], axis, x.shape[axis])


lowers("_log_softmax")(lambda x, dim, half_to_float: log_softmax(x, dim))


def _cumulative(fn: Callable[..., Any], x: Tensor, dim: int, dtype: str | None = None) -> Tensor:
    axis = dim % x.ndim
    return along(fn, [for_sums(converted(x, dtype))], axis, x.shape[axis])


lowers("cumsum")(partial(_cumulative, jnp.cumsum))
lowers("cumprod")(partial(_cumulative, jnp.cumprod))


@lowers("topk")
def topk(
    x: Tensor, count: int, dim: int, largest: bool, ordered: bool = True
) -> tuple[Tensor, ...]:
    """The top values, picked by their indices.

    The gradient of JAX's own sort has 64-bit indices, at which XLA's partitioner aborts.
    """

    def indices(a: jax.Array, axis: int) -> jax.Array:
        order = jnp.argsort(a, axis, descending=largest).astype(np.int32)
        return jax.lax.slice_in_dim(order, 0, count, axis=axis)

    def values(a: jax.Array, axis: int) -> jax.Array:
        return jnp.take_along_axis(a, indices(a, axis), axis)

    return tuple(along(fn, [x], dim % x.ndim, count) for fn in (values, indices))


@lowers("sort")
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, ...]:
    return topk(x, x.shape[dim], dim, descending)


@lowers("median.dim")
def median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    """Of two middle values, PyTorch takes the lower. A NaN, which sorts last, wins."""
    middle = partial(jax.lax.index_in_dim, index=(x.shape[dim] - 1) // 2)
    last = partial(jax.lax.index_in_dim, index=x.shape[dim] - 1)
    values, indices = sort(x, dim)
    has_nan = elementwise(jnp.isnan, _one_axis(last, values, dim, keepdim))

    def chosen(y: Tensor) -> Tensor:
        choices = (_one_axis(pick, y, dim, keepdim) for pick in (last, middle))
        return elementwise(jnp.where, has_nan, *choices, dtype=y.dtype)

    return chosen(values), chosen(indices)
