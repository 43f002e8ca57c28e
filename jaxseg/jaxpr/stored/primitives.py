"""The primitives that a model folder may hold, and the public JAX function that replays each.

A primitive's own parameters change between versions of JAX, and those functions' do not. Nothing
else is ever called for a stored graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxseg.jaxpr.formula import ELEMENTWISE


@dataclass(frozen=True)
class Replay:
    """`function` takes the operands, and then these parameters in order."""

    function: Callable[..., Any]
    parameters: tuple[str, ...] = ()


def _replay(function: Callable[..., Any], parameters: str = "") -> Replay:
    return Replay(function, tuple(parameters.split()))


def _identity(x: Any) -> Any:
    return x


def _conv(x: Any, kernel: Any, numbers: Any, strides: Any, padding: Any, *options: Any) -> Any:
    spread, dilation, groups, batch_groups, dtype = options
    return lax.conv_general_dilated(
        x,
        kernel,
        strides,
        padding,
        spread,
        dilation,
        lax.ConvDimensionNumbers(*numbers),
        groups,
        batch_groups,
        preferred_element_type=dtype,
    )


def _pool(combine: Callable[..., Any], x: Any, *window: Any) -> Any:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    least, most = (
        (-np.inf, np.inf) if is_float else (jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    )
    identity = {lax.add: 0, lax.max: least, lax.min: most}[combine]
    return lax.reduce_window(x, np.array(identity, x.dtype), combine, *window)


def _gather(x: Any, indices: Any, numbers: Any, sizes: Any, mode: str, fill: Any) -> Any:
    numbers = lax.GatherDimensionNumbers(*numbers)
    return lax.gather(x, indices, numbers, sizes, mode=lax.GatherScatterMode[mode], fill_value=fill)


def _scatter(function: Callable[..., Any], x: Any, indices: Any, update: Any, *options: Any) -> Any:
    numbers, mode, is_unique = options
    numbers = lax.ScatterDimensionNumbers(*numbers)
    mode = lax.GatherScatterMode[mode]
    return function(x, indices, update, numbers, mode=mode, unique_indices=is_unique)


def _sort(*arguments: Any) -> Any:
    *operands, axis, is_stable, keys = arguments
    return lax.sort(operands, axis, is_stable, keys)


def _for_each_key(function: Callable[..., Any], *batched: Any) -> Any:
    """JAX's random primitives take arrays of keys, and its functions take one."""
    shape = jnp.broadcast_shapes(*(x.shape for x in batched))
    for _ in shape:
        function = jax.vmap(function)
    return function(*(jnp.broadcast_to(x, shape) for x in batched))


def _bits(keys: Any, width: int, shape: Any) -> Any:
    return _for_each_key(partial(jax.random.bits, shape=shape, dtype=f"uint{width}"), keys)


def _fft(x: Any, kind: str, lengths: Any) -> Any:
    return lax.fft(x, lax.FftType[kind], lengths)


_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_SCATTER = "dimension_numbers mode unique_indices"

PRIMITIVES = {
    **{name: Replay(getattr(lax, name)) for name in ELEMENTWISE if hasattr(lax, name)},
    **{name: Replay(getattr(lax, f"bitwise_{name}")) for name in ("and", "or", "xor", "not")},
    **{name: Replay(_identity) for name in ("copy", "name", "reshard", "sharding_constraint")},
    # Some versions of JAX have these, and a model that they saved must open in the others.
    "sinpi": Replay(getattr(lax, "sinpi", lambda x: jnp.sin(np.pi * x))),
    "cospi": Replay(getattr(lax, "cospi", lambda x: jnp.cos(np.pi * x))),
    "log2": Replay(jnp.log2),
    "optimization_barrier": Replay(lambda *operands: operands),
    "add_any": Replay(lax.add),
    "integer_pow": _replay(lax.integer_pow, "y"),
    "round": _replay(lambda x, how: lax.round(x, lax.RoundingMethod[how]), "rounding_method"),
    "reduce_precision": _replay(lax.reduce_precision, "exponent_bits mantissa_bits"),
    "convert_element_type": _replay(lax.convert_element_type, "new_dtype"),
    "bitcast_convert_type": _replay(lax.bitcast_convert_type, "new_dtype"),
    "dim_as_value": _replay(np.int32, "dim"),
    "iota": _replay(lax.broadcasted_iota, "dtype shape dimension"),
    "broadcast_in_dim": _replay(lax.broadcast_in_dim, "shape broadcast_dimensions"),
    "reshape": _replay(lax.reshape, "new_sizes dimensions"),
    "squeeze": _replay(lax.squeeze, "dimensions"),
    "transpose": _replay(lax.transpose, "permutation"),
    "rev": _replay(lax.rev, "dimensions"),
    "slice": _replay(lax.slice, "start_indices limit_indices strides"),
    "pad": _replay(lax.pad, "padding_config"),
    "tile": _replay(jnp.tile, "reps"),
    "split": _replay(lax.split, "sizes axis"),
    "unstack": _replay(lambda x, axis: jnp.unstack(x, axis=axis), "axis"),
    "stack": _replay(lambda *a: jnp.stack(a[:-1], a[-1]), "axis"),
    "concatenate": _replay(lambda *a: lax.concatenate(a[:-1], a[-1]), "dimension"),
    "dynamic_slice": _replay(lambda x, *a: lax.dynamic_slice(x, a[:-1], a[-1]), "slice_sizes"),
    "dynamic_update_slice": Replay(lambda x, y, *starts: lax.dynamic_update_slice(x, y, starts)),
    "gather": _replay(_gather, "dimension_numbers slice_sizes mode fill_value"),
    "scatter": _replay(partial(_scatter, lax.scatter), _SCATTER),
    **{
        f"scatter-{how}": _replay(partial(_scatter, getattr(lax, f"scatter_{how}")), _SCATTER)
        for how in ("add", "sub", "mul", "min", "max")
    },
    **{
        f"reduce_{how}": _replay(getattr(lax, f"reduce_{how}"), "axes")
        for how in ("sum", "prod", "max", "min", "and", "or", "xor")
    },
    **{
        f"cum{how}": _replay(getattr(lax, f"cum{how}"), "axis reverse")
        for how in ("sum", "prod", "max", "min", "logsumexp")
    },
    "argmax": _replay(lambda x, axes, dtype: lax.argmax(x, axes[0], dtype), "axes index_dtype"),
    "argmin": _replay(lambda x, axes, dtype: lax.argmin(x, axes[0], dtype), "axes index_dtype"),
    "sort": _replay(_sort, "dimension is_stable num_keys"),
    "top_k": _replay(lambda x, count, axis: lax.top_k(x, count, axis=axis), "k axis"),
    "fft": _replay(_fft, "fft_type fft_lengths"),
    "dot_general": _replay(
        lambda x, y, numbers, dtype: lax.dot_general(x, y, numbers, preferred_element_type=dtype),
        "dimension_numbers preferred_element_type",
    ),
    "conv_general_dilated": _replay(
        _conv,
        "dimension_numbers window_strides padding lhs_dilation rhs_dilation feature_group_count "
        "batch_group_count preferred_element_type",
    ),
    "reduce_window_sum": _replay(partial(_pool, lax.add), _WINDOW),
    "reduce_window_max": _replay(partial(_pool, lax.max), _WINDOW),
    "reduce_window_min": _replay(partial(_pool, lax.min), _WINDOW),
    "random_seed": _replay(
        lambda x, impl: _for_each_key(partial(jax.random.key, impl=impl), x), "impl"
    ),
    "random_wrap": _replay(lambda x, impl: jax.random.wrap_key_data(x, impl=impl), "impl"),
    "random_unwrap": Replay(jax.random.key_data),
    "random_clone": Replay(_identity),
    "random_fold_in": Replay(partial(_for_each_key, jax.random.fold_in)),
    "random_split": _replay(
        lambda x, num: _for_each_key(partial(jax.random.split, num=num), x), "shape"
    ),
    "random_bits": _replay(_bits, "bit_width shape"),
}
