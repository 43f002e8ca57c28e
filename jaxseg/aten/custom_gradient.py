"""Gradients that a model's own code defines, in an `autograd.Function` or a hook.

Capture stores such a backward pass as ordinary nodes of the graph. Here it becomes a
`jax.custom_vjp`, whose forward pass is the identity and whose backward pass runs those nodes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxseg.aten.context import current
from jaxseg.aten.tensor import Map, Tensor, conform, is_tensor, plain
from jaxseg.ops.own_gradient import apply_in_one_piece

Backward = Callable[[Tensor, Mapping[Any, Any]], list[Tensor]]


def with_gradient(
    result: Tensor, inputs: Sequence[Tensor], saved: Mapping[Any, Any], backward: Backward
) -> Tensor:
    """Give a value a custom gradient.

    Args:
        result: The value, which is returned unchanged.
        inputs: The only tensors that its gradient flows to.
        saved: The values of the forward pass that `backward` reads.
        backward: Takes the result's gradient and `saved`, and returns a gradient for each input.
    """
    context = current.get()
    # Sizes and NumPy's arrays are known while tracing, so they need not pass through JAX.
    traced = [key for key, v in saved.items() if is_tensor(v) and not isinstance(v, np.ndarray)]

    def backward_on_arrays(arrays: Sequence[jax.Array], cotangent: jax.Array) -> Any:
        residuals = {key: _with_array(saved[key], a) for key, a in zip(traced, arrays, strict=True)}
        gradients = backward(_with_array(result, cotangent), {**saved, **residuals})
        with context.as_current():
            return None, [_in_layout_of(g, x) for g, x in zip(gradients, inputs, strict=True)], None

    function = jax.custom_vjp(lambda y, inputs, arrays: y)
    function.defvjp(lambda y, inputs, arrays: (y, arrays), backward_on_arrays)
    arrays = [_array(saved[key]) for key in traced]
    return _with_array(
        result, apply_in_one_piece(_array(result), [_array(x) for x in inputs], arrays, fn=function)
    )


def _array(x: Tensor) -> Any:
    """The array that holds a tensor, without moving any data."""
    return x.data if isinstance(x, Map) else x


def _with_array(x: Tensor, array: jax.Array) -> Tensor:
    """A tensor that is laid out as `x`, with another array."""
    return replace(x, data=array) if isinstance(x, Map) else array


def _in_layout_of(gradient: Tensor, x: Tensor) -> jax.Array:
    """The gradient's array, in the layout and type of the array of `x`."""
    array = conform(gradient, x.groups, x.lead).data if isinstance(x, Map) else plain(gradient)
    return array.astype(x.dtype)
