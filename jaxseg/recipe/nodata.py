"""Keeping pixels that hold no data out of a recipe's statistics and interpolation.

`gaps` are `(*spatial, 1)`, and not zero where there is no data. Each step leaves those pixels at 0.
"""

from collections.abc import Iterator

import numpy as np

from jaxseg._utils.lazy_array import Pixels, blocks, combined, dtype_of, mapped
from jaxseg.recipe.resample.regrid import Mapper, regridded

_LEAST_WEIGHT = 1e-2


def cleared(pixels: Pixels, gaps: Pixels | None) -> Pixels:
    """The pixels, with 0 in the gaps."""
    if gaps is None:
        return pixels
    return combined(lambda block, holes: np.where(holes, block.dtype.type(0), block), pixels, gaps)


def valid_blocks(pixels: Pixels, gaps: Pixels) -> Iterator[np.ndarray]:
    """The pixels that hold data, as `(count, channels)`. If none does, one pixel of zeros."""
    is_empty = True
    for block, holes in zip(blocks(pixels), blocks(gaps), strict=True):
        if len(valid := block[holes[..., 0] == 0]):
            is_empty = False
            yield valid
    if is_empty:
        yield np.zeros((1, block.shape[-1]), block.dtype)


def interpolated(mapper: Mapper, pixels: Pixels, gaps: Pixels) -> Pixels:
    """`mapper(pixels)`, with the weight that fell on gaps shared among the other pixels."""
    dtype = dtype_of(pixels)

    def reweighted(block: np.ndarray, lost: np.ndarray) -> np.ndarray:
        result = block / np.maximum(1 - lost, np.float32(_LEAST_WEIGHT))
        if dtype.kind == "u":  # They keep their type, which says what their range is.
            result = result.round().clip(0, np.iinfo(dtype).max).astype(dtype)
        return result

    # In floats, because Pillow's filters would clip the overshoot at a gap's edge.
    floats = (mapped(lambda block: block.astype(np.float32), one) for one in (pixels, gaps))
    return combined(reweighted, *(regridded(mapper, one) for one in floats))
