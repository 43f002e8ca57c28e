"""Which rows a resize reads along one axis, and their weights, as PyTorch's `interpolate` has them.

The ops apply these tables on the devices, and the recipe applies them on the host. A table is an
index and a weight, both `(output rows, taps)`.
"""

import math

import numpy as np

from jaxseg._utils.arithmetic import ceil_div

Table = tuple[np.ndarray, np.ndarray]


def row_step(
    have: int, want: int, real: type, scale: float | None = None, align_corners: bool = False
) -> np.floating:
    """How many input rows lie between two output rows.

    PyTorch rounds coordinates to the tensor's type, `real`, which shows on a 4K image.
    """
    if align_corners:
        return real(have - 1) / real(want - 1) if want > 1 else real(0)
    return real(1 / scale) if scale else real(have) / real(want)


def nearest(have: int, want: int, step: np.floating, exact: bool) -> np.ndarray:
    """The one row that each output row reads. `exact` measures from the pixels' centres."""
    rows = np.arange(want)
    if not exact and want == 2 * have:
        return rows // 2
    source = ((rows + 0.5 * exact) * float(step)).astype(np.float32)
    return np.minimum(np.floor(source).astype(np.int64), have - 1)


def interpolated(have: int, want: int, step: np.floating, mode: str, align_corners: bool) -> Table:
    """Linear or cubic interpolation, which repeats the edge."""
    rows = np.arange(want) * 1.0
    # One rounding, as PyTorch's fused multiply-add has.
    source = (rows * step if align_corners else (rows + 0.5) * step - 0.5).astype(type(step))
    if mode == "linear":
        source = np.clip(source, 0, have - 1)
    taps = np.floor(source)[:, None] + ([0, 1] if mode == "linear" else [-1, 0, 1, 2])
    weight = _weight(taps - source[:, None], mode, sharpness=-0.75)
    return np.clip(taps, 0, have - 1).astype(np.int64), weight


def antialiased(have: int, want: int, step: np.floating, mode: str) -> Table:
    """Pillow's filters too: they widen as the image shrinks, and are cut off at its edges."""
    width = max(float(step), 1.0)
    support = width * (1 if mode == "linear" else 2)
    centres = ((np.arange(want)[:, None] + 0.5) * step).astype(type(step))
    taps = np.floor(centres - support + 0.5) + np.arange(math.ceil(2 * support))
    weight = _weight((taps + 0.5 - centres) / width, mode, sharpness=-0.5)
    weight *= (taps >= 0) & (taps < have)
    return np.clip(taps, 0, have - 1).astype(np.int64), weight / weight.sum(1, keepdims=True)


def area(have: int, want: int) -> Table:
    """The bins of adaptive pooling. A short one repeats its last row, with no weight."""
    edges = np.arange(want + 1)[:, None] * have
    starts = edges[:-1] // want
    stops = ceil_div(edges[1:], want)
    rows = starts + np.arange((stops - starts).max())
    return np.minimum(rows, stops - 1), (rows < stops) / (stops - starts)


def _weight(distance: np.ndarray, mode: str, sharpness: float) -> np.ndarray:
    """A triangle, or Keys's cubic."""
    t = np.abs(distance)
    a = sharpness
    if mode == "linear":
        return np.maximum(1 - t, 0)
    near = ((a + 2) * t - (a + 3)) * t * t + 1
    far = a * (((t - 5) * t + 8) * t - 4)
    return np.where(t < 1, near, np.where(t < 2, far, 0))
