"""Values that are known while tracing, such as the indices of a crop or the count of a mean.

A known value is a NumPy array. JAX itself computes each, so it rounds as the model's own code does.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

# Larger arrays are left to the compiled program.
LARGEST = 2**18


def is_known(value: object) -> bool:
    return isinstance(value, np.ndarray)


def scalar(value: object) -> Any:
    """The one number of a known value, or None."""
    return value.reshape(()) if isinstance(value, np.ndarray) and value.size == 1 else None


def as_known(constant: Any) -> Any:
    """A jaxpr's constant, on the host unless it is being traced or is likely to be a weight."""
    if isinstance(constant, jax.core.Tracer) or not has_numpy_type(constant):
        return constant
    if isinstance(constant, jax.Array):
        is_index = constant.size == 1 or constant.dtype.kind in "iub"
        if not (is_index and constant.size <= LARGEST and constant.is_fully_addressable):
            return constant
    return np.asarray(constant)


def has_numpy_type(array: Any) -> bool:
    """Random keys have none."""
    return isinstance(getattr(array, "dtype", None), np.dtype)


def compute_now(function: Callable[..., Any], *arguments: Any) -> Any:
    """A JAX function's results, on the host.

    It runs in another thread, which is in no trace and has no mesh, so devices that are only
    described are not asked to compute.
    """
    has_64_bits = jax.enable_x64.value

    def compute() -> Any:
        with jax.enable_x64(has_64_bits):
            return jax.tree.map(np.asarray, function(*arguments))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compute).result()
