"""Gradients that a model's own code defines, in an `autograd.Function` or a hook."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxseg.aten.context import current
from jaxseg.aten.tensor import Map, Tensor, conform, is_tensor, plain
from jaxseg.ops.pointwise import apply

Backward = Callable[[Tensor, Mapping[Any, Any]], list[Tensor]]


def with_gradient(
    result: Tensor, inputs: Sequence[Tensor], saved: Mapping[Any, Any], backward: Backward
) -> Tensor:
    """`result`, whose gradient goes to `inputs` alone, as `backward(cotangent, saved)` gives it."""
    context = current.get()
    # Sizes and NumPy's arrays are known while tracing, so they need not pass through JAX.
    traced = [key for key, v in saved.items() if is_tensor(v) and not isinstance(v, np.ndarray)]

    def backward_on_arrays(arrays: Sequence[jax.Array], cotangent: jax.Array) -> Any:
        kept = {key: _holding(saved[key], a) for key, a in zip(traced, arrays, strict=True)}
        gradients = backward(_holding(result, cotangent), {**saved, **kept})
        with context.as_current():
            return None, [_laid_out(g, x) for g, x in zip(gradients, inputs, strict=True)], None

    function = jax.custom_vjp(lambda y, inputs, arrays: y)
    function.defvjp(lambda y, inputs, arrays: (y, arrays), backward_on_arrays)
    arrays = [_array(saved[key]) for key in traced]
    return _holding(result, apply(_array(result), [_array(x) for x in inputs], arrays, fn=function))


def _array(x: Tensor) -> Any:
    return x.data if isinstance(x, Map) else x


def _holding(x: Tensor, array: Any) -> Tensor:
    """A tensor that is laid out as `x`, with another array."""
    return replace(x, data=array) if isinstance(x, Map) else array


def _laid_out(gradient: Tensor, x: Tensor) -> Any:
    """The gradient's array, in the layout and type of the array of `x`."""
    array = conform(gradient, x.groups, x.lead).data if isinstance(x, Map) else plain(gradient)
    return array.astype(x.dtype)
