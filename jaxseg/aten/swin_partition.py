"""How a Swin block cuts a feature map into attention windows, by the rule of each library.

This is arithmetic on one size alone. The JAX lowerings and the PyTorch forms of the Swin ops both
use it. With 5 rows, attention windows of 4 and a shift of 2, the padded and shifted rows are `[2,
3, 4, -1 | -1, -1, 0, 1]`, where -1 is padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxseg._utils.arithmetic import ceil_div

# A feature map is padded to whole attention windows and then shifted. Each rule says what differs.
# An axis is "covered" if it is no longer than one attention window.
ALWAYS = "always"  # Nothing differs.
SHIFT_FIRST = "shift first"  # The feature map is shifted first, and then padded.
AXIS_UNSHIFTED = "axis unshifted"  # A covered axis is not shifted.
ALL_UNSHIFTED = "all unshifted"  # If any axis is covered, no axis is shifted.
SHRUNK = "shrunk"  # A covered axis is not shifted, and the attention window shrinks to it.
_RULES = (ALWAYS, SHIFT_FIRST, AXIS_UNSHIFTED, ALL_UNSHIFTED, SHRUNK)


@dataclass(frozen=True)
class Partition:
    """The attention windows over a feature map of one size.

    A slot is a row of the feature map once it is padded and shifted.
    """

    size: tuple[int, ...]
    window: tuple[int, ...]
    shift: tuple[int, ...]
    shifts_first: bool

    @staticmethod
    def of(
        size: Sequence[int], window: Sequence[int], shift: Sequence[int], rule: str
    ) -> "Partition":
        """The partition that a library's `rule` makes of its attention window and shift."""
        if rule not in _RULES:
            raise ValueError(f"{rule!r} is not a rule for attention windows")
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
        """The number of attention windows along each axis."""
        return tuple(ceil_div(n, side) for n, side in zip(self.size, self.window, strict=True))

    @property
    def tokens(self) -> int:
        """The number of tokens in one attention window."""
        return math.prod(self.window)

    def rows(self, axis: int) -> np.ndarray:
        """The feature map's row in each slot, or -1 for padding."""
        rows = np.arange(self.size[axis])
        padding = (0, -self.size[axis] % self.window[axis])
        if self.shifts_first:
            return np.pad(np.roll(rows, -self.shift[axis]), padding, constant_values=-1)
        return np.roll(np.pad(rows, padding, constant_values=-1), -self.shift[axis])

    def slots(self, axis: int) -> np.ndarray:
        """The slot of each of the feature map's rows."""
        return np.argsort(self.rows(axis))[-self.size[axis] :]

    def sides(self, axis: int) -> np.ndarray:
        """Which side of the shift's seam each token is on, as `(attention windows, tokens)`.

        The mask keeps tokens apart if their sides differ along any axis.
        """
        slots = np.arange(self.counts[axis] * self.window[axis])
        is_beyond = (slots >= len(slots) - self.shift[axis]).reshape(-1, self.window[axis])
        return is_beyond[:, np.indices(self.window)[axis].ravel()]
