"""Which rows a resize reads along one axis, and their weights, as PyTorch's `interpolate` has them.

The ops apply these tables on the devices, and the recipe applies them on the host. A "row" is a
position along the axis, and a "tap" is one of the input rows that an output row reads. A table is
an index and a weight, both `(output rows, taps)`. For example, a linear resize from 4 rows to 2 has
the index `[[0, 1], [2, 3]]`, and every weight is 0.5.
"""

import math

import numpy as np

from jaxseg._utils.arithmetic import ceil_div

Table = tuple[np.ndarray, np.ndarray]


def row_step(
    input_rows: int,
    output_rows: int,
    float_type: type,
    scale: float | None = None,
    align_corners: bool = False,
) -> np.floating:
    """How many input rows lie between two output rows.

    PyTorch rounds coordinates to the tensor's type, `float_type`, which shows on a 4K image.
    """
    if align_corners:
        return (
            float_type(input_rows - 1) / float_type(output_rows - 1)
            if output_rows > 1
            else float_type(0)
        )
    return float_type(1 / scale) if scale else float_type(input_rows) / float_type(output_rows)


def nearest(input_rows: int, output_rows: int, step: np.floating, exact: bool) -> np.ndarray:
    """The one row that each output row reads. `exact` measures from the pixels' centres."""
    rows = np.arange(output_rows)
    if not exact and output_rows == 2 * input_rows:
        return rows // 2
    source = ((rows + 0.5 * exact) * float(step)).astype(np.float32)
    return np.minimum(np.floor(source).astype(np.int64), input_rows - 1)


def interpolated(
    input_rows: int, output_rows: int, step: np.floating, mode: str, align_corners: bool
) -> Table:
    """Linear or cubic interpolation, which repeats the edge."""
    rows = np.arange(output_rows) * 1.0
    # One rounding, as PyTorch's fused multiply-add has.
    source = (rows * step if align_corners else (rows + 0.5) * step - 0.5).astype(type(step))
    if mode == "linear":
        source = np.clip(source, 0, input_rows - 1)
    taps = np.floor(source)[:, None] + ([0, 1] if mode == "linear" else [-1, 0, 1, 2])
    weight = _weight(taps - source[:, None], mode, sharpness=-0.75)
    return np.clip(taps, 0, input_rows - 1).astype(np.int64), weight


def antialiased(input_rows: int, output_rows: int, step: np.floating, mode: str) -> Table:
    """Pillow's filters too: they widen as the image shrinks, and are cut off at its edges."""
    width = max(float(step), 1.0)
    support = width * (1 if mode == "linear" else 2)
    centres = ((np.arange(output_rows)[:, None] + 0.5) * step).astype(type(step))
    taps = np.floor(centres - support + 0.5) + np.arange(math.ceil(2 * support))
    weight = _weight((taps + 0.5 - centres) / width, mode, sharpness=-0.5)
    weight *= (taps >= 0) & (taps < input_rows)
    return np.clip(taps, 0, input_rows - 1).astype(np.int64), weight / weight.sum(1, keepdims=True)


def area(input_rows: int, output_rows: int) -> Table:
    """The bins of adaptive pooling. A short one repeats its last row, with no weight."""
    edges = np.arange(output_rows + 1)[:, None] * input_rows
    starts = edges[:-1] // output_rows
    stops = ceil_div(edges[1:], output_rows)
    rows = starts + np.arange((stops - starts).max())
    return np.minimum(rows, stops - 1), (rows < stops) / (stops - starts)


def _weight(distance: np.ndarray, mode: str, sharpness: float) -> np.ndarray:
    """Evaluate the filter at some distances: a triangle if linear, or else Keys's cubic."""
    t = np.abs(distance)
    a = sharpness
    if mode == "linear":
        return np.maximum(1 - t, 0)
    near = ((a + 2) * t - (a + 3)) * t * t + 1
    far = a * (((t - 5) * t + 8) * t - 4)
    return np.where(t < 1, near, np.where(t < 2, far, 0))
