"""How a Swin block cuts a map into windows, by the rule of each library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxseg._utils.arithmetic import ceil_div

# A map is padded to whole windows and then shifted. Each rule says what is different.
ALWAYS = "always"  # Nothing.
SHIFT_FIRST = "shift first"  # It is shifted and then padded.
AXIS_UNSHIFTED = "axis unshifted"  # An axis that one window covers is not shifted.
ALL_UNSHIFTED = "all unshifted"  # If one window covers an axis, no axis is shifted.
SHRUNK = "shrunk"  # An axis that one window covers is not shifted, and its window shrinks to it.
_RULES = (ALWAYS, SHIFT_FIRST, AXIS_UNSHIFTED, ALL_UNSHIFTED, SHRUNK)


@dataclass(frozen=True)
class Partition:
    """The windows over a map of one size. A slot is a row of the padded and shifted map."""

    size: tuple[int, ...]
    window: tuple[int, ...]
    shift: tuple[int, ...]
    shifts_first: bool

    @staticmethod
    def of(
        size: Sequence[int], window: Sequence[int], shift: Sequence[int], rule: str
    ) -> "Partition":
        if rule not in _RULES:
            raise ValueError(f"there is no rule {rule!r} for windows")
        covered = np.less_equal(size, window)
        if rule in (AXIS_UNSHIFTED, SHRUNK):
            shift = np.where(covered, 0, shift).tolist()
        if rule == ALL_UNSHIFTED and covered.any():
            shift = [0] * len(size)
        if rule == SHRUNK:
            window = np.minimum(size, window).tolist()
        return Partition(tuple(size), tuple(window), tuple(shift), rule == SHIFT_FIRST)

    @property
    def counts(self) -> tuple[int, ...]:
        """Of windows along each axis."""
        return tuple(ceil_div(n, side) for n, side in zip(self.size, self.window, strict=True))

    @property
    def tokens(self) -> int:
        """In one window."""
        return math.prod(self.window)

    def rows(self, axis: int) -> np.ndarray:
        """The map's row in each slot, or -1 for padding."""
        rows = np.arange(self.size[axis])
        padding = (0, -self.size[axis] % self.window[axis])
        if self.shifts_first:
            return np.pad(np.roll(rows, -self.shift[axis]), padding, constant_values=-1)
        return np.roll(np.pad(rows, padding, constant_values=-1), -self.shift[axis])

    def slots(self, axis: int) -> np.ndarray:
        """The slot of each of the map's rows."""
        return np.argsort(self.rows(axis))[-self.size[axis] :]

    def sides(self, axis: int) -> np.ndarray:
        """`(windows along the axis, tokens)`: which side of the shift's seam each token is on.

        The mask keeps tokens apart if their sides differ along any axis.
        """
        slots = np.arange(self.counts[axis] * self.window[axis])
        is_beyond = (slots >= len(slots) - self.shift[axis]).reshape(-1, self.window[axis])
        return is_beyond[:, np.indices(self.window)[axis].ravel()]
