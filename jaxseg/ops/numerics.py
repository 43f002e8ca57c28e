"""The number formats that ops compute in, and small tricks that steer XLA's scheduling."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.errors import JaxsegError

# For each choice: the type of the activations, and how GPUs multiply float32.
_PRECISIONS = {
    "float32": ("float32", "highest"),
    "tf32": ("float32", "high"),
    "bfloat16": ("bfloat16", "highest"),
    "float16": ("float16", "highest"),
}
_WIDE_TYPES = {np.dtype(np.int64), np.dtype(np.float64)}
# How GPUs convolve float32, where that differs from how they multiply matrices.
convolving_with = jax.make_user_context(None)


def resolve_precision(name: str) -> tuple[np.dtype, str]:
    """The input's type, which ops follow, and the value for `jax.default_matmul_precision`."""
    if name not in _PRECISIONS:
        raise JaxsegError(f"There is no precision {name!r}. Use {', '.join(_PRECISIONS)}.")
    dtype, matmul = _PRECISIONS[name]
    return jnp.dtype(dtype), matmul


def precision() -> jax.lax.Precision | None:
    """Full float32, which is not JAX's default on GPUs, unless the user has chosen otherwise."""
    return None if jax.default_matmul_precision.value else jax.lax.Precision.HIGHEST


def convolution_precision() -> jax.lax.Precision | None:
    """As `precision`, unless convolutions have been given one of their own."""
    name = convolving_with.value
    return precision() if name is None else jax.lax.Precision(name)


def at_least_float32(x: jax.Array) -> jax.Array:
    """`x` in at least float32, for sums."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def keeping_64_bits(arrays: Iterable[object]) -> AbstractContextManager[object]:
    """A context in which JAX leaves these arrays their types. By default it narrows to 32 bits."""
    is_wide = any(getattr(array, "dtype", None) in _WIDE_TYPES for array in arrays)
    return jax.enable_x64(True) if is_wide else nullcontext()


def zero_after(x: jax.Array) -> jax.Array:
    """A zero that is not known until `x` is. Adding it puts off work, and so saves memory.

    An optimisation barrier does not do that: it is gone by the time that XLA schedules.
    """
    return jax.lax.stop_gradient(jnp.nan_to_num(x[(0,) * x.ndim]) * 0)


def opaque_true(x: jax.Array) -> jax.Array:
    """Return True in a way that XLA cannot see through, so that a branch on it survives."""
    return jax.lax.abs(x[(0,) * x.ndim]) != -1


@jax.custom_jvp
def storing_gradient(x: jax.Array) -> jax.Array:
    """Return `x`, but make XLA compute its gradient once and store it.

    A branch does that. The CPU compiler would drop an optimisation barrier.
    """
    return x


storing_gradient.defjvps(
    lambda tangent, _, x: jax.lax.cond(opaque_true(x), lambda: tangent, lambda: -tangent)
)
