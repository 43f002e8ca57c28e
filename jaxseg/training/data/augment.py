"""Data augmentation on the host: random rotation, scale and intensity.

All that is random comes from the generator that is given, so a resumed run sees the same examples.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

# How often each change is made.
_CHANCE = 0.4
# The largest turn in degrees, by the number of axes. A volume turns about each of its three.
_DEGREES = {2: 30, 3: 15}
# The largest factors, up or down.
_SCALE = 1.25
_CONTRAST = 1.3
_GAMMA = 1.5
# The largest amounts, in standard deviations of the example.
_BRIGHTNESS = 0.25
_NOISE = 0.1


def random_warp(rng: np.random.Generator, spacing: Sequence[float]) -> np.ndarray | None:
    """Draw a rotation and a scale, as the `matrix` for `warped`, or None for no change.

    The rotation is rigid in physical space, whatever the `spacing` of the pixels along each axis.
    """
    dims = len(spacing)
    turns, scales = rng.random(2) < _CHANCE
    if not (turns or scales):
        return None
    angles = rng.uniform(-1, 1, 3) * _DEGREES[dims] * turns * (1, dims == 3, dims == 3)
    turn = Rotation.from_euler("zyx", angles, degrees=True).as_matrix()[:dims, :dims]
    return _factor(rng, _SCALE) ** scales * turn * spacing / np.array(spacing)[:, None]


def warped(
    array: np.ndarray,
    matrix: np.ndarray,
    corner: np.ndarray,
    size: np.ndarray,
    outside: float | None = None,
) -> np.ndarray:
    """Take a box of an array, warped about the box's centre.

    Args:
        array: `(*spatial, channels)`. Floats are interpolated, and integers take the nearest value.
        matrix: It takes a step in the result to a step in the array.
        corner: Where the box starts.
        size: The box's size.
        outside: The value beyond the array's edges. By default the array is reflected.
    """
    half = (size - 1) / 2
    planes = [
        ndimage.affine_transform(
            plane,
            matrix,
            offset=corner + half - matrix @ half,
            output_shape=tuple(size),
            order=int(array.dtype.kind == "f"),
            mode="reflect" if outside is None else "grid-constant",
            cval=outside or 0,
        )
        for plane in np.moveaxis(array, -1, 0)
    ]
    return np.stack(planes, -1)


def random_intensity(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change gamma, contrast and brightness and add noise, each by chance, in any units."""
    gamma, contrast, brightness, noise = rng.random(4) < _CHANCE
    axes = tuple(range(x.ndim - 1))
    mean = x.mean(axes)
    spread = x.std(axes)
    if gamma:
        low = x.min(axes)
        span = np.ptp(x, axes)
        x = low + span * ((x - low) / np.where(span > 0, span, 1)) ** _factor(rng, _GAMMA)
    if contrast:
        x = mean + (x - mean) * _factor(rng, _CONTRAST)
    if brightness:
        x = x + spread * rng.uniform(-_BRIGHTNESS, _BRIGHTNESS)
    if noise:
        x = x + spread * rng.uniform(0, _NOISE) * rng.standard_normal(x.shape, np.float32)
    return x


def _factor(rng: np.random.Generator, largest: float) -> float:
    return largest ** rng.uniform(-1, 1)
