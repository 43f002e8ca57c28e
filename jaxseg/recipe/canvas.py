"""An image on its way to the network, and the way back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from jaxseg.display import by
from jaxseg.errors import JaxsegError, notice

T = TypeVar("T")
Mapper = Callable[[np.ndarray], np.ndarray]

MAX_PIXELS = 2**32  # Of an image that is held in memory: 65,536 x 65,536, or 1,625 cubed.


@dataclass(frozen=True)
class Move:
    """A change of grid. The functions take arrays with a last axis of channels.

    Attributes:
        onto: Takes labels to the new grid.
        back: Takes the network's values to the old one.
        back_labels: The same for labels. None if `back` does not interpolate, and so serves.
    """

    onto: Mapper
    back: Mapper
    back_labels: Mapper | None = None


@dataclass
class Canvas:
    """Pixels, with what the steps need to know about them.

    Attributes:
        pixels: `(*spatial, channels)`.
        directions: Column i is one step along axis i, in RAS millimetres.
        spacing: As the header gives it, which can differ from `directions` in the last digits.
        slice_axis: The axis along which a 2-D model will go through this volume.
        medical: Values have a meaning of their own, so their type says nothing of their range.
        alpha: The last channel is opacity.
        filled: The foreground that the last crop found.
        moves: The changes of grid so far.
    """

    pixels: np.ndarray
    directions: np.ndarray | None = None
    spacing: np.ndarray | None = None
    slice_axis: int | None = None
    medical: bool = False
    alpha: bool = False
    filled: np.ndarray | None = None
    moves: list[Move] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[:-1]

    def move(self, move: Move, pixels: np.ndarray | None = None) -> None:
        """Change grid. Pixels move as labels do, unless they are given."""
        self.pixels = move.onto(self.pixels) if pixels is None else pixels
        if self.filled is not None:
            self.filled = move.onto(self.filled[..., None])[..., 0]
        self.moves.append(move)

    def stretch(self, factors: np.ndarray) -> None:
        """Note that pixels have become so much larger along each axis."""
        if self.spacing is not None:
            self.spacing = self.spacing * factors
        if self.directions is not None:
            self.directions = self.directions * factors

    def known_spacing(self, wanted: Sequence[float]) -> np.ndarray:
        if self.spacing is None:
            if set(wanted) != {1}:
                notice("The image gives no spacing, so it is taken to be 1 on every axis.")
            self.spacing = np.ones(len(self.shape))
        return self.spacing

    def onto(self, labels: np.ndarray) -> np.ndarray:
        """Bring labels `(*spatial, channels)` from the first grid to the present one."""
        for move in self.moves:
            labels = move.onto(labels)
        return labels


def per_axis(values: Sequence[T], keep: Sequence[T], slice_axis: int | None = None) -> list[T]:
    """One value for each axis. `keep` holds, for each, the value that would change nothing."""
    if len(values) == len(keep):
        return list(values)
    within = [axis for axis in range(len(keep)) if axis != slice_axis]
    if len(values) not in (1, len(within)):
        raise JaxsegError(
            f"The recipe gives {len(values)} sizes or spacings, {tuple(values)}, for a "
            f"{len(keep)}-D image. Give one for each axis."
        )
    given = {axis: values[i % len(values)] for i, axis in enumerate(within)}
    return [given.get(axis, kept) for axis, kept in enumerate(keep)]


def checked_size(sizes: Sequence[float] | np.ndarray, old: Sequence[int]) -> tuple[int, ...]:
    """Refuse a new grid that is empty or absurd, before it is allocated."""
    if not (min(sizes) >= 1 and math.prod(map(float, sizes)) <= MAX_PIXELS):
        raise JaxsegError(
            f"The recipe would turn {by(old)} pixels into "
            f"{'x'.join(f'{size:.0f}' for size in sizes)}, and the limits are 1 to {MAX_PIXELS:,}. "
            "Check the scale, or the spacing and its units."
        )
    return tuple(int(size) for size in sizes)
