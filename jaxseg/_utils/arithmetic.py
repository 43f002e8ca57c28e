"""Whole-number arithmetic that Python lacks."""

from typing import TypeVar

import numpy as np

Whole = TypeVar("Whole", int, np.ndarray)


def ceil_div(dividend: Whole, divisor: int | np.integer | np.ndarray) -> Whole:
    """The quotient, rounded up. It is exact for integers of any size, and for arrays of them."""
    return -(-dividend // divisor)  # type: ignore[return-value]
