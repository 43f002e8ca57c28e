"""Resizing, with the coordinates of `torch.nn.functional.interpolate`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.errors import JaxsegError
from jaxseg.ops.pool import adaptive_avg_pool
from jaxseg.ops.rows import RowMap, pick, remap
from jaxseg.ops.window import checked, per_axis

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
    if min(map(checked, size)) < 1:
        raise JaxsegError("The input is too small for this network: a map is resized to nothing.")
    if mode == "area":
        return adaptive_avg_pool(x, size)
    # PyTorch rounds coordinates to the tensor's type, which shows on a 4K image.
    real = np.float64 if x.dtype == jnp.float64 else np.float32
    # Shrink first, and grow the outermost axis last, to keep the map in between small.
    for axis in sorted(range(len(size)), key=lambda i: (size[i] / spatial[i], -i)):
        have, want = spatial[axis], size[axis]
        if have == want and mode != "cubic":
            continue
        step = real(1 / scales[axis]) if scales[axis] else real(have) / real(want)
        if have == 1 or mode.startswith("nearest"):
            x = pick(x, axis + 1, _nearest(have, want, step, exact=mode != "nearest"))
            continue
        if align_corners:
            step = real(have - 1) / real(want - 1) if want > 1 else real(0)
        if have != want or step != 1:
            table = _filtered if antialias else partial(_interpolated, aligned=align_corners)
            x = remap(x, axis=axis + 1, rows=table(have, want, step, mode))
    return x


def _nearest(have: int, want: int, step: Any, exact: bool) -> np.ndarray:
    rows = np.arange(want)
    if not exact and want == 2 * have:
        return rows // 2
    source = ((rows + 0.5 * exact) * float(step)).astype(np.float32)
    return np.minimum(np.floor(source).astype(np.int64), have - 1)


def _interpolated(have: int, want: int, step: Any, mode: str, aligned: bool) -> RowMap:
    rows = np.arange(want) * 1.0
    # One rounding, as PyTorch's fused multiply-add has.
    source = (rows * step if aligned else (rows + 0.5) * step - 0.5).astype(type(step))
    if mode == "linear":
        source = np.clip(source, 0, have - 1)
    taps = np.floor(source)[:, None] + ([0, 1] if mode == "linear" else [-1, 0, 1, 2])
    weight = _filter(mode, sharpness=-0.75)(taps - source[:, None])
    return RowMap(np.clip(taps, 0, have - 1).astype(np.int64), weight)


def _filtered(have: int, want: int, step: Any, mode: str) -> RowMap:
    """With antialiasing, the filter widens as the map shrinks, and is cut off at the edges."""
    width = max(float(step), 1.0)
    support = width * (1 if mode == "linear" else 2)
    centres = ((np.arange(want)[:, None] + 0.5) * step).astype(type(step))
    taps = np.floor(centres - support + 0.5) + np.arange(math.ceil(2 * support) + 1)
    weight = _filter(mode, sharpness=-0.5)((taps + 0.5 - centres) / width)
    weight *= (taps >= 0) & (taps < have)
    weight /= weight.sum(axis=1, keepdims=True)
    return RowMap(np.clip(taps, 0, have - 1).astype(np.int64), weight)


def _filter(mode: str, sharpness: float) -> Callable[[np.ndarray], np.ndarray]:
    """The weight at a distance: a triangle, or Keys's cubic."""

    def cubic(distance: np.ndarray) -> np.ndarray:
        t, a = np.abs(distance), sharpness
        near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
        return np.where(t < 1, near, np.where(t < 2, far, 0))

    return cubic if mode == "cubic" else lambda distance: np.maximum(1 - np.abs(distance), 0)
