"""Scores of how far a mask's border lies from the true one, as MONAI defines them."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree


def surface_scores(
    ours: np.ndarray, theirs: np.ndarray, spacing: Sequence[float], tolerance: float
) -> dict[str, float]:
    """Of two boolean masks. If one is empty, HD95 is NaN. If both are, so is surface Dice."""
    first, second = _border(ours, spacing), _border(theirs, spacing)
    if not (len(first) and len(second)):
        return {"hd95": np.nan, "surface_dice": 0.0 if len(first) or len(second) else np.nan}
    both_ways = [KDTree(b).query(a)[0] for a, b in ((first, second), (second, first))]
    return {
        "hd95": max(np.percentile(distances, 95) for distances in both_ways),
        # A distance of just the tolerance is within it, however its positions were rounded.
        "surface_dice": np.mean(np.concatenate(both_ways) <= tolerance * (1 + 1e-6)),
    }


def _border(mask: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """The positions of its pixels that have a face to the outside, or to the image's edge."""
    axes = [axis for axis, size in enumerate(mask.shape) if size > 1] or [0]
    mask = mask.reshape([mask.shape[axis] for axis in axes])
    if not mask.any():
        return np.empty((0, len(axes)))
    (box,) = ndimage.find_objects(mask.view(np.uint8))
    found = np.argwhere(mask[box] ^ ndimage.binary_erosion(mask[box]))
    return (found + [cut.start for cut in box]) * np.take(spacing, axes)
