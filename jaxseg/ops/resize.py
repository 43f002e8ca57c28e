"""Resizing, with the coordinates of `torch.nn.functional.interpolate`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg._utils import resize_tables as tables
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
        raise JaxsegError("The input is too small for this network: a map is resized to nothing.")
    if mode == "area":
        return adaptive_avg_pool(x, size)
    real = np.float64 if x.dtype == jnp.float64 else np.float32
    # Shrink first, and grow the outermost axis last, to keep the map in between small.
    order = sorted(range(len(size)), key=lambda i: (size[i] / spatial[i], -i))
    for axis in reversed(range(len(size))) if keeps_row_tables(x) else order:
        have = spatial[axis]
        want = size[axis]
        if have == want and mode != "cubic":
            x = unchanged(x, axis + 1)
            continue
        if have == 1 or mode.startswith("nearest"):
            step = tables.row_step(have, want, real, scales[axis])
            x = pick(x, axis + 1, tables.nearest(have, want, step, exact=mode != "nearest"))
            continue
        step = tables.row_step(have, want, real, scales[axis], align_corners)
        if have == want and step == 1:
            x = unchanged(x, axis + 1)
            continue
        if antialias:
            table = tables.antialiased(have, want, step, mode)
        else:
            table = tables.interpolated(have, want, step, mode, align_corners)
        x = apply_row_table(x, axis=axis + 1, rows=RowTable(*table))
    return x
