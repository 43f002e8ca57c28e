"""Reading a mask file as one integer for each pixel, however it was saved.

That integer is the pixel's "code": its grey value or palette index, or its colour packed into one
number. Masks come as floats, as RGB, as Slicer segments, on another grid, or blurred by JPEG, and
each is handled here. `labels.py` then turns codes into classes.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import ndimage

from jaxseg.errors import JaxsegError, notice
from jaxseg.io import Image, open_image
from jaxseg.io.axes import Reading, ReadRequest
from jaxseg.io.channels import fit_channels
from jaxseg.recipe import Recipe
from jaxseg.training.data import segments
from jaxseg.training.data.grids import regridding
from jaxseg.training.data.pairing import Pair

# A colour is held as one number above every grey value, so that the two kinds are treated alike.
COLOUR = 2**32
NO_DATA = -(2**40)  # The code of a pixel for which the mask or its image holds no data.
_GREY_SPREAD = 24  # How far JPEG may move the channels of a grey pixel apart.


def read_codes(
    pair: Pair,
    image: Image,
    recipe: Recipe,
    wanted: ReadRequest,
    channels: int,
    known: Collection[int],
    background: int,
) -> np.ndarray:
    """Read a pair's mask as `(*spatial, channels)` codes, on its image's grid.

    Args:
        pair: The files.
        image: The pair's image, already open.
        recipe: It says whether classes are known by their colours, or by the names of segments.
        wanted: What the image was opened with.
        channels: 1, or for a multilabel model its number of outputs.
        known: Codes that are expected, and so are never taken for blur.
        background: The code beyond the mask's edge, unless the mask has a nodata value.
    """
    mask = _open(pair.open_mask, image, wanted, channels)
    regrid = regridding(mask, image, pair.align)
    if mask.nodata == 0:  # As rasterising tools declare by default.
        notice("A mask declares 0 as nodata, but it is taken as a class. --ignore 0 leaves it out.")
        mask = replace(mask, nodata=None)
    # A palette's indices are the classes, unless the recipe knows classes by their colours.
    is_raw = not (recipe.labels and isinstance(recipe.labels[0], tuple))
    values, gaps = replace(mask, is_cut_out=False).read_with_gaps(raw=is_raw)
    if segments.numbers(mask, recipe):
        codes = segments.codes(mask, values, recipe, channels)
    else:
        codes = _codes(mask, _as_integers(mask, values), channels)
        present = np.unique(codes)
        if not set(present.tolist()) <= set(known) and _is_blurred(mask, codes, present):
            codes = _thresholded(mask, codes)
    codes = regrid(_with_nodata(codes, gaps), background if gaps is None else NO_DATA)
    return _with_nodata(codes, image.read_with_gaps()[1] if image.has_nodata else None)


def segment_numbers(
    pair: Pair, image: Image, recipe: Recipe, wanted: ReadRequest
) -> dict[str, int]:
    """What `read_codes` calls each of a Slicer mask's segments, by their names."""
    if not pair.mask.name.lower().endswith((".nrrd", ".nhdr")):
        return {}
    mask = _open(pair.open_mask, image, wanted, 1)
    names = (segment.name for segment in mask.header["segments"])
    return dict(zip(names, segments.numbers(mask, recipe), strict=False))


def _with_nodata(codes: np.ndarray, gaps: np.ndarray | None) -> np.ndarray:
    if gaps is None or not gaps.any():
        return codes
    return np.where(gaps[..., None], np.int64(NO_DATA), codes)


def read_weights(pair: Pair, image: Image, wanted: ReadRequest) -> np.ndarray:
    """A weight map's stored values as `(*spatial, 1)` floats. Beyond its edge they are 0."""
    assert pair.weights is not None
    weights = _open(partial(open_image, pair.weights), image, wanted, 1)
    regrid = regridding(weights, image, pair.align)
    values = fit_channels(weights, weights.read(raw=True), 1).astype(np.float32)
    if values.min() < 0:
        raise JaxsegError(
            f"{weights.name} holds {values.min():g}, but a weight cannot be negative."
        )
    return regrid(values, 0, order=1)


def _open(
    open_file: Callable[[ReadRequest], Image], image: Image, wanted: ReadRequest, channels: int
) -> Image:
    """Open a mask or a weight map with the axes, and at the pyramid level, of its image."""
    axes = wanted.axes
    axes = axes if axes is None or channels > 1 else axes.upper().replace("C", "")
    axes = axes if len(image.shape) == 3 or channels > 1 else None
    stored = wanted.stored or image.is_time_lapse  # Either way, frames pass for slices.
    wanted = ReadRequest(len(image.shape), channels, axes, slices=True, stored=stored)
    mask = open_file(wanted)
    for number, level in enumerate(mask.levels, 1):  # The image may be one level of a pyramid.
        if level.shape == image.shape != mask.shape:
            mask = open_file(replace(wanted, reading=Reading(level=number)))
    return mask


def _as_integers(mask: Image, values: np.ndarray) -> np.ndarray:
    """Round floats to integers. Labels stored with a scale factor may be off by half of it."""
    if values.dtype.kind != "f":
        return values
    quantum = mask.header.get("quantum", 1)
    rounded = values.round()
    if abs(values - rounded).max() > 0.01 + (quantum / 2 if quantum < 0.5 else 0):
        raise JaxsegError(
            f"{mask.name} holds fractions, so it is not a mask of classes. Threshold it, or "
            "resample the original with nearest neighbours."
        )
    return rounded.astype(np.int64)


def _codes(mask: Image, values: np.ndarray, channels: int) -> np.ndarray:
    """Reduce grey with alpha, or RGB, to one code for each pixel."""
    if values.shape[-1] == channels:
        return values
    if channels == 1 and mask.alpha and values.shape[-1] == 2:
        return values[..., :1]
    if channels > 1 or values.shape[-1] not in (3, 4) or values.dtype != np.uint8:
        raise JaxsegError(f"{mask.name} has {values.shape[-1]} channels, and not {channels}.")
    red, green, blue = (values[..., i : i + 1].astype(np.int64) for i in range(3))
    if mask.is_lossy and np.ptp(values[..., :3], axis=-1).max() <= _GREY_SPREAD:
        return green
    return np.where((red == green) & (red == blue), red, COLOUR + (red << 16 | green << 8 | blue))


def _neighbours(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value among each pixel and the eight around it."""
    size = (*[1] * (codes.ndim - 3), 3, 3, 1)
    return ndimage.minimum_filter(codes, size), ndimage.maximum_filter(codes, size)


def _is_blurred(mask: Image, codes: np.ndarray, present: np.ndarray) -> bool:
    """Whether some values are only the soft edges of others.

    Such values never fill an area, and lie between a lower and a higher neighbour. A thin class
    does the first, but seldom the second.
    """
    if len(present) < (3 if mask.is_lossy else 4):
        return False
    if not mask.is_lossy and present[-1] < (255 if mask.kind == "medical" else 64):
        return False
    low, high = _neighbours(codes)
    solid = np.unique(codes[low == high])
    if mask.is_lossy:
        return len(solid) < len(present) or np.diff(present).min() < 8
    stray = ~np.isin(codes, [*solid, present[0], present[-1]])
    count = len(np.unique(codes[stray]))
    if count < 2 or (low == high).mean() < 0.1:  # The second is noise, and has no edges.
        return False
    # Sharper filters overshoot, which adds many values that are not between their neighbours.
    return ((low < codes) & (codes < high))[stray].mean() > (0.4 if count > 16 else 0.6)


def _thresholded(mask: Image, codes: np.ndarray) -> np.ndarray:
    """Restore a blurred black and white mask. One with a third class cannot be, so that raises."""
    low, high = _neighbours(codes)
    has_third = ((low >= 32) & (high < 224) & (high - low <= 8)).any()
    if has_third or not (codes.min() >= 0 and 128 <= codes.max() <= 255):
        cause = "lossy compression, such as JPEG" if mask.is_lossy else "smoothing"
        raise JaxsegError(
            f"{mask.name} has been blurred by {cause}, and is not just black and white, so its "
            "classes are lost. Save the original as PNG, and resize it with nearest neighbours. "
            "If every value is a class, list them with --label-values."
        )
    notice("Thresholding masks that JPEG or smoothing has blurred: from 128 is 255, the rest 0.")
    return (codes >= 128) * np.uint8(255)
