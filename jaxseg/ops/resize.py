"""Resizing, with the coordinates of `torch.nn.functional.interpolate`.

Each axis is resized in turn by a row table, so a device fetches only the rows that it reads.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg._utils import resize_tables
from jaxseg.errors import JaxsegError
from jaxseg.ops.pool import adaptive_avg_pool
from jaxseg.ops.row_tables import RowTable, apply_row_table, keeps_row_tables, pick, unchanged
from jaxseg.ops.stencil import checked_rows, per_axis

_MODES = ("nearest", "nearest-exact", "linear", "cubic", "area")


def resize(
    x: jax.Array,
    size: int | Sequence[int] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
) -> jax.Array:
    """Resize the spatial axes to `size`, or by `scale`, as PyTorch's `interpolate` does.

    `mode` is "nearest", "nearest-exact", "linear", "cubic" or "area", in any number of axes.
    """
    if mode not in _MODES:
        raise JaxsegError(f"There is no resize mode {mode!r}. Use {', '.join(_MODES)}.")
    if size is None and scale is None:
        raise JaxsegError("Give resize a size or a scale.")
    spatial = x.shape[1:-1]
    scales = per_axis(scale, len(spatial))
    if size is None:
        size = [math.floor(n * factor) for n, factor in zip(spatial, scales, strict=True)]
    size = per_axis(size, len(spatial))
    if min(map(checked_rows, size)) < 1:
        raise JaxsegError(
            "The input is too small for this network: a feature map is resized to nothing. "
            "Use a larger input."
        )
    if mode == "area":
        return adaptive_avg_pool(x, size)
    float_type = np.float64 if x.dtype == jnp.float64 else np.float32
    # Shrink first, and grow the outermost axis last, to keep the intermediate results small.
    order = sorted(range(len(size)), key=lambda i: (size[i] / spatial[i], -i))
    # Sizes that share a program must resize their axes in one order, so there it is fixed.
    for axis in reversed(range(len(size))) if keeps_row_tables() else order:
        input_rows = spatial[axis]
        output_rows = size[axis]
        if input_rows == output_rows and mode != "cubic":
            x = unchanged(x, axis + 1)
            continue
        if input_rows == 1 or mode.startswith("nearest"):
            step = resize_tables.row_step(input_rows, output_rows, float_type, scales[axis])
            x = pick(
                x,
                axis + 1,
                resize_tables.nearest(input_rows, output_rows, step, exact=mode != "nearest"),
            )
            continue
        step = resize_tables.row_step(
            input_rows, output_rows, float_type, scales[axis], align_corners
        )
        if input_rows == output_rows and step == 1:
            x = unchanged(x, axis + 1)
            continue
        if antialias:
            table = resize_tables.antialiased(input_rows, output_rows, step, mode)
        else:
            table = resize_tables.interpolated(input_rows, output_rows, step, mode, align_corners)
        x = apply_row_table(x, axis=axis + 1, rows=RowTable(*table))
    return x
