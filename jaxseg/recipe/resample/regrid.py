"""Changes of grid that can be made a box at a time, so that they serve images of any size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jaxseg._utils.lazy_array import Box, Lazy, Pixels, in_memory

# Takes `(*spatial, channels)` to another grid.
Mapper = Callable[[np.ndarray], np.ndarray]

_MOST_READ = 2**23  # Pixels. A box that shrinks from more than this is made in halves.


@runtime_checkable
class Regrid(Protocol):
    """A `Mapper` that knows where each box of its output comes from."""

    def __call__(self, array: np.ndarray) -> np.ndarray: ...

    def new_shape(self, old: Sequence[int]) -> tuple[int, ...]:
        """The spatial size of the output."""

    def reads(self, box: Box) -> Box:
        """The box of the input that a box of the output comes from."""

    def part(self, box: Box, given: Box) -> Mapper:
        """What makes a box of the output from a `given` box of the input."""


def regridded(mapper: Mapper, pixels: Pixels) -> Pixels:
    """`mapper(pixels)`. Lazy pixels stay lazy, if the mapper is a `Regrid`."""
    if isinstance(pixels, np.ndarray) or not isinstance(mapper, Regrid):
        return mapper(in_memory(pixels))

    def read(box: Box) -> np.ndarray:
        given = mapper.reads(box)
        sizes = _size(box)
        if math.prod(_size(given)) <= _MOST_READ or max(sizes) == 1:
            return mapper.part(box, given)(pixels[given])
        axis = sizes.index(max(sizes))
        start = box[axis].start
        middle = box[axis].start + sizes[axis] // 2
        stop = box[axis].stop
        halves = (slice(start, middle), slice(middle, stop))
        return np.concatenate([read((*box[:axis], cut, *box[axis + 1 :])) for cut in halves], axis)

    return Lazy((*mapper.new_shape(pixels.shape[:-1]), pixels.shape[-1]), read)


@dataclass(frozen=True)
class Turn:
    """Flip some axes of a grid of size `old`, and then put the axes in this order."""

    old: tuple[int, ...]
    order: tuple[int, ...]
    flipped: tuple[int, ...]

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array, self.flipped).transpose(*self.order, -1)

    def inverse(self) -> "Turn":
        return Turn(
            old=self.new_shape(self.old),
            order=tuple(self.order.index(axis) for axis in range(len(self.old))),
            flipped=tuple(self.order.index(axis) for axis in self.flipped),
        )

    def new_shape(self, old: Sequence[int]) -> tuple[int, ...]:
        return tuple(old[axis] for axis in self.order)

    def reads(self, box: Box) -> Box:
        cuts = [box[self.order.index(axis)] for axis in range(len(box))]
        for axis in self.flipped:
            cuts[axis] = slice(self.old[axis] - cuts[axis].stop, self.old[axis] - cuts[axis].start)
        return tuple(cuts)

    def part(self, box: Box, given: Box) -> Mapper:
        return self


@dataclass(frozen=True)
class Reframe:
    """The box of `size` at `start` of a grid of size `old`. Beyond that grid lies `value`."""

    old: tuple[int, ...]
    start: np.ndarray
    size: tuple[int, ...]
    value: float = 0

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return frame(array, self.start, self.size, value=self.value)

    def inverse(self) -> "Reframe":
        return Reframe(old=self.size, start=-self.start, size=self.old)

    def new_shape(self, old: Sequence[int]) -> tuple[int, ...]:
        return self.size

    def reads(self, box: Box) -> Box:
        """A box that is all padding still reads a pixel, which gives it its type."""
        cuts = []
        for cut, start, extent in zip(box, self.start.tolist(), self.old, strict=True):
            first = min(max(cut.start + start, 0), extent - 1)
            cuts.append(slice(first, min(max(cut.stop + start, first + 1), extent)))
        return tuple(cuts)

    def part(self, box: Box, given: Box) -> Mapper:
        start = self.start + [cut.start - had.start for cut, had in zip(box, given, strict=True)]
        return Reframe(_size(given), start, _size(box), self.value)


def frame(
    array: np.ndarray,
    start: Sequence[int] | np.ndarray,
    size: Sequence[int] | np.ndarray,
    border: Any = "constant",
    value: float = 0,
) -> np.ndarray:
    """The box of `size` at `start`, padded where it leaves the array, in one of NumPy's modes."""
    box = tuple(slice(max(a, 0), max(a + n, 0)) for a, n in zip(start, size, strict=True))
    inside = array[box]
    before = np.negative(start).clip(0, size)
    after = size - before - inside.shape[:-1]
    if not (before.any() or after.any()):
        return inside
    widths = [*zip(before, after, strict=True), (0, 0)]
    if border != "constant":
        return np.pad(inside, widths, border)
    return np.pad(inside.astype(np.float32) if value else inside, widths, constant_values=value)


def _size(box: Box) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in box)
