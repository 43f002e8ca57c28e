"""Interpolation on the host, one axis at a time, with each source library's conventions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PILLOW_BITS = 22  # Pillow resizes bytes in fixed point.
SPLINE_MARGIN = 12  # SciPy repeats the edge this far before it fits a spline.


@dataclass(frozen=True)
class Taps:
    """For each output position, the input positions that it reads, and their weights."""

    index: np.ndarray  # (outputs, taps)
    weight: np.ndarray

    def along(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Interpolate. Unless it only picks values, the result is floating point."""
        if self.index.shape[1] == 1 and (self.weight == 1).all():
            return array.take(self.index[:, 0], axis)
        return self._sum(array, axis, self.weight.astype(np.result_type(array, np.float32)))

    def along_as_pillow(self, array: np.ndarray, axis: int) -> np.ndarray:
        """Interpolate, and round unsigned pixels back to their type as Pillow does."""
        if array.dtype == np.uint8:
            fixed = np.trunc(self.weight * 2**_PILLOW_BITS + np.copysign(0.5, self.weight))
            total = self._sum(array, axis, fixed.astype(np.int32)) + 2 ** (_PILLOW_BITS - 1)
            return (total >> _PILLOW_BITS).clip(0, 255).astype(np.uint8)
        if array.dtype.kind == "u":
            total = self._sum(array, axis, self.weight) + 0.5
            return total.clip(0, np.iinfo(array.dtype).max).astype(array.dtype)
        return self.along(array, axis)

    def _sum(self, array: np.ndarray, axis: int, weight: np.ndarray) -> np.ndarray:
        shape = [-1 if other == axis else 1 for other in range(array.ndim)]
        total = array.take(self.index[:, 0], axis) * weight[:, 0].reshape(shape)
        for tap in range(1, weight.shape[1]):
            total += array.take(self.index[:, tap], axis) * weight[:, tap].reshape(shape)
        return total


@dataclass(frozen=True)
class Resizing:
    """One of the recipe's filters from one size to another, for a whole array or a box of one."""

    taps: dict[int, Taps]  # For each axis that changes, in the order in which they are done.
    is_pillow: bool

    @classmethod
    def of(
        cls, name: str, old: Sequence[int], new: Sequence[int], align_corners: bool = False
    ) -> "Resizing":
        axes = [axis for axis in reversed(range(len(new))) if old[axis] != new[axis]]
        # Pillow rounds after each axis, and does the columns first unless rows go much faster.
        if axes == [1, 0] and old[0] - new[0] > 2 * max(old[1] - new[1], 0):
            axes = [0, 1]
        taps = {axis: _filter(name, old[axis], new[axis], align_corners) for axis in axes}
        return cls(taps, name.startswith("pillow"))

    def __call__(self, array: np.ndarray) -> np.ndarray:
        for axis, taps in self.taps.items():
            array = taps.along_as_pillow(array, axis) if self.is_pillow else taps.along(array, axis)
        return array

    def reads(self, box: Sequence[slice]) -> tuple[slice, ...]:
        """The box of the input that a box of the output comes from."""
        spans = list(box)
        for axis, taps in self.taps.items():
            index = taps.index[box[axis]]
            spans[axis] = slice(int(index.min()), int(index.max()) + 1)
        return tuple(spans)

    def part(self, box: Sequence[slice], given: Sequence[slice]) -> "Resizing":
        """What makes a box of the output from a `given` box of the input."""
        taps = {
            axis: Taps(one.index[box[axis]] - given[axis].start, one.weight[box[axis]])
            for axis, one in self.taps.items()
        }
        return Resizing(taps, self.is_pillow)


def centres(old: int, new: int) -> np.ndarray:
    """Where the centres of `new` pixels lie among `old` pixels that cover the same extent."""
    return old / new * (np.arange(new) + 0.5) - 0.5


def pick(index: np.ndarray, size: int, zeros: bool = False) -> Taps:
    """Read these positions. Beyond the ends is the edge's value, or zero."""
    return _bounded(index[:, None], np.ones((len(index), 1)), size, zeros)


def linear(at: np.ndarray, size: int, zeros: bool = False) -> Taps:
    """Interpolate linearly at these positions."""
    index = np.floor(at)[:, None] + np.arange(2)
    return _bounded(index, abs(index - at[:, None])[:, ::-1], size, zeros)


def spline(array: np.ndarray, axis: int, new: int, order: int) -> np.ndarray:
    """Resize one axis as `scipy.ndimage.zoom` does on a pixel grid, repeating the edge."""
    old = array.shape[axis]
    if old == new:
        return array
    at = centres(old, new)
    if order < 2:
        return (linear(at, old) if order else pick(np.floor(at + 0.5), old)).along(array, axis)
    from scipy.interpolate import BSpline
    from scipy.ndimage import spline_filter1d

    margins = [(SPLINE_MARGIN * (other == axis),) * 2 for other in range(array.ndim)]
    padded = np.pad(array, margins, "edge")
    knots = spline_filter1d(padded, order, axis, output=np.float32, mode="nearest")
    at = at + SPLINE_MARGIN
    index = np.floor(at - (order - 1) / 2)[:, None] + np.arange(order + 1)
    basis = BSpline.basis_element(np.arange(order + 2) - (order + 1) / 2)
    return Taps(index.astype(np.intp), basis(index - at[:, None])).along(knots, axis)


def _filter(name: str, old: int, new: int, align_corners: bool) -> Taps:
    steps = np.arange(new)
    if name.startswith("nearest"):
        # PyTorch finds the position in float32, which decides the pixel where it is a tie.
        offset = np.float32(0.5 if name == "nearest-exact" else 0)
        at = (steps.astype(np.float32) + offset) * (np.float32(old) / np.float32(new))
        return pick(np.floor(at), old)
    if name == "area":
        start, stop = steps * old // new, -(-(steps + 1) * old // new)
        index = start[:, None] + np.arange((stop - start).max())
        return _bounded(index, (index < stop[:, None]) / (stop - start)[:, None], old)
    at = steps * (old - 1) / max(new - 1, 1) if align_corners else centres(old, new)
    if name == "linear":
        return linear(at, old)
    if name == "cubic":
        index = np.floor(at)[:, None] + np.arange(-1, 3)
        return _bounded(index, _cubic(abs(index - at[:, None]), -0.75), old)
    # Pillow widens its kernel to shrink, and renormalises it where it leaves the picture.
    at, width = centres(old, new), max(old / new, 1)
    reach = width * (2 if name == "pillow-bicubic" else 1)
    index = np.floor(at - reach + 1)[:, None] + np.arange(int(np.ceil(2 * reach)))
    distance = abs(index - at[:, None]) / width
    weight = _cubic(distance, -0.5) if name == "pillow-bicubic" else (1 - distance).clip(0)
    taps = _bounded(index, weight, old, zeros=True)
    return Taps(taps.index, taps.weight / taps.weight.sum(1, keepdims=True))


def _cubic(x: np.ndarray, a: float) -> np.ndarray:
    """Keys's cubic convolution kernel."""
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _bounded(index: np.ndarray, weight: np.ndarray, size: int, zeros: bool = False) -> Taps:
    inside = index.clip(0, size - 1)
    return Taps(inside.astype(np.intp), weight * (inside == index) if zeros else weight)
