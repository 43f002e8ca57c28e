"""The EXIF and TIFF orientation tag, which says how a viewer turns a picture."""

from dataclasses import replace

import numpy as np

from jaxseg._utils.lazy_array import Lazy, whole_box
from jaxseg.errors import notice
from jaxseg.io.image import Image


def upright(pixels: np.ndarray, orientation: int, y: int = 0) -> np.ndarray:
    """Apply an EXIF or TIFF orientation to rows on axis `y` and columns on the next."""
    if orientation > 4:
        pixels = pixels.swapaxes(y, y + 1)
    flips = {2: (y + 1,), 3: (y, y + 1), 4: (y,), 6: (y + 1,), 7: (y, y + 1), 8: (y,)}
    return np.flip(pixels, flips.get(orientation, ()))


def turned(image: Image, orientation: int | None) -> Image:
    """The image as a viewer would show it."""
    if orientation is None or orientation not in range(2, 9):
        return image
    notice("Applying the EXIF rotation: the model sees the picture upright, and so is the mask.")
    stored = image.stored
    y = image.axes.index("Y")
    whole = whole_box(stored.shape)
    shape = upright(np.broadcast_to(0, stored.shape), orientation, y).shape
    pixels = Lazy(shape, lambda box: upright(stored[whole], orientation, y)[box])
    swap = {"X": "Y", "Y": "X"} if orientation > 4 else {}
    spacing = {swap.get(axis, axis): size for axis, size in image.spacing.items()}
    return replace(image, stored=pixels, chunked=False, spacing=spacing, header={}, levels=())
