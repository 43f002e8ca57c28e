"""Sampling through an affine transform, at the very positions that MONAI would use.

MONAI calls `grid_sample`, whose positions go to -1..1 and back, and the rounding errors on the way
matter. Between spacings such as 1 and 2 they decide which of two pixels is nearest. They also leak
a trace of foreground into the next pixel, which moves a later crop and every window after it. So
this does the same arithmetic in the same order.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from jaxseg.recipe.resample import separable
from jaxseg.recipe.resample.regrid import Mapper


@dataclass(frozen=True)
class Sampler:
    """A resampling whose output at index `i` is its input at `matrix @ i + offset`.

    Attributes:
        old: The input's spatial size.
        new: The output's.
        filter: "linear" or "nearest".
        zeros: Whether zeros lie beyond the edges. Otherwise the edge repeats.
        align_corners: As in `grid_sample`.
        shear: A drift of fewer pixels than this, across the whole grid, is ignored. That lets the
            axes be done one at a time, which is many times quicker.
    """

    matrix: np.ndarray
    offset: np.ndarray
    old: tuple[int, ...]
    new: tuple[int, ...]
    filter: str
    zeros: bool
    align_corners: bool
    shear: float = 1e-4

    def mapper(self) -> Mapper:
        """The function that samples an array. Unless the grids are oblique, it is a `Regrid`."""
        drift = abs(self.matrix - np.diag(np.diag(self.matrix))) @ self.new
        if drift.max() > self.shear:
            return self._oblique
        return separable.Resizing({axis: self._taps(axis) for axis in range(len(self.old))})

    def _taps(self, axis: int) -> separable.Taps:
        old = self.old[axis]
        positions = self._to_pixels(
            self._output_coordinates[axis] * self._theta[axis, axis] + self._theta[axis, -1], old
        )
        if self.filter == "linear":
            return separable.linear(positions, old, self.zeros)
        return separable.pick(np.rint(positions), old, self.zeros)

    def _oblique(self, array: np.ndarray) -> np.ndarray:
        """Sample on a grid that is not aligned with the input's axes, one plane at a time."""
        from scipy.ndimage import map_coordinates

        result = np.empty((*self.new, array.shape[-1]), array.dtype)
        is_linear = self.filter == "linear"
        mode = "grid-constant" if self.zeros else "nearest"
        for plane, first in zip(result, self._output_coordinates[0], strict=True):
            lines = [first, *np.ix_(*self._output_coordinates[1:])]
            positions = []
            for row, old in zip(self._theta, self.old, strict=False):
                terms = [line * factor for line, factor in zip(lines, row, strict=False)]
                positions.append(self._to_pixels(sum(reversed(terms)) + row[-1], old))
            coordinates = np.array(positions) if is_linear else np.rint(positions)
            for channel in range(array.shape[-1]):
                values = array[..., channel]
                plane[..., channel] = map_coordinates(
                    values, coordinates, order=is_linear, mode=mode
                )
        return result

    @cached_property
    def _output_coordinates(self) -> list[np.ndarray]:
        """The coordinates of the output's pixels along each axis, in -1..1."""
        lines = []
        for n in self.new:
            stride = Fraction(2 / max(n - 1, 1))  # `linspace` rounds once: a fused multiply-add.
            exact = [stride * i - 1 if i < n // 2 else 1 - stride * (n - 1 - i) for i in range(n)]
            line = np.array(exact, float)
            lines.append(line if self._aligned else line * (n - 1) / n)
        return lines

    @cached_property
    def _theta(self) -> np.ndarray:
        """The affine matrix from the output's -1..1 to the input's, as `affine_grid` takes it."""
        affine = np.eye(len(self.old) + 1)
        affine[:-1, :-1] = self.matrix
        affine[:-1, -1] = self.offset
        to_pixels = np.linalg.inv(self._normaliser(self.new))
        return _product(_product(self._normaliser(self.old), affine), to_pixels)

    @property
    def _aligned(self) -> bool:
        return self.align_corners and min(*self.old, *self.new) > 1

    def _normaliser(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the affine matrix from pixel indices to -1..1."""
        sizes = np.array(shape, float)
        matrix = np.diag([*(2 / (sizes - self._aligned)), 1])
        matrix[:-1, -1] = -1 if self._aligned else 1 / sizes - 1
        return matrix

    def _to_pixels(self, grid: np.ndarray, size: int) -> np.ndarray:
        return (grid + 1) / 2 * (size - 1) if self._aligned else ((grid + 1) * size - 1) / 2


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Term by term, as PyTorch multiplies small matrices. BLAS would round differently."""
    return np.add.reduce([np.outer(column, row) for column, row in zip(a.T, b, strict=True)])
