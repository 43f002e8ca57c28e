"""The types that arithmetic is done in: PyTorch's, and under 16 bits those of its autocast.

JAX would narrow int64 and float64 to 32 bits. Here integers are held as int32 until arithmetic
makes them int64. Coordinates, which are values that depend on neither the image nor a parameter,
keep float64 where the model asks for it, until they meet the image.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxseg.aten.context import current


@dataclass(frozen=True)
class Promotion:
    """The types of one elementwise op.

    Attributes:
        working: What floats are computed in. It has at least 32 bits, as in PyTorch's kernels.
        rounded: What a float result is rounded to.
        has_floats: Whether a float is among the operands, so that integers become floats.
        asked: The result's type, if the op names one.
        needs_64_bits: Whether JAX's 64-bit types must be on.
    """

    working: DTypeLike
    rounded: DTypeLike
    has_floats: bool
    asked: DTypeLike | None
    needs_64_bits: bool

    def enabled(self) -> AbstractContextManager[Any]:
        """The context that the op must run in."""
        return jax.enable_x64(True) if self.needs_64_bits else nullcontext()

    def operand(self, array: ArrayLike) -> jax.Array:
        """An operand in the type that the op computes in."""
        array = jnp.asarray(array)
        if array.dtype == bool:
            return array
        if self.has_floats:
            return array.astype(self.working)
        return array.astype(jnp.int64) if array.dtype == jnp.int32 else array

    def result(self, value: ArrayLike) -> jax.Array:
        """What the op computed, in the type that it gives."""
        array = jnp.asarray(value)
        if self.asked is not None:
            return array.astype(self.asked)
        return array.astype(self.rounded if _is_float(array.dtype) else array.dtype)


def of(
    dtypes: Sequence[DTypeLike], numbers: Sequence[object], asked: DTypeLike | None = None
) -> Promotion:
    """The promotion for an op on tensors of these `dtypes` and on these Python `numbers`."""
    context = current.get()
    floats = [np.dtype(dtype) for dtype in dtypes if _is_float(dtype)]
    widest = max(floats, key=lambda dtype: dtype.itemsize, default=context.wide)
    rounded = context.wide if widest == np.float64 and not context.is_coordinates else widest
    working = widest if widest == np.float64 else context.wide
    has_floats = bool(floats) or any(isinstance(number, float) for number in numbers)
    named = [np.dtype(dtype) for dtype in (*dtypes, asked) if dtype is not None]
    needs_64_bits = not has_floats or any(dtype.itemsize == 8 for dtype in named)
    return Promotion(working, rounded, has_floats, asked, needs_64_bits)


def _is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))
