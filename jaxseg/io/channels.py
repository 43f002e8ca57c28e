"""Matching an image's channels to those that a model takes."""

import numpy as np

from jaxseg.errors import JaxsegError, notice
from jaxseg.io.image import Image


def fit_channels(
    image: Image, pixels: np.ndarray, wanted: int, at_least: bool = False
) -> np.ndarray:
    """Adapt pixels to the channels that a model takes, where the picture means the same either way.

    That is by dropping alpha, by repeating grey as RGB, or by taking grey from RGB that has no
    colour. Any other mismatch is an error.

    Args:
        image: The image that the pixels are from.
        pixels: All or some of it, as `(*spatial, channels)`.
        wanted: The number of channels that the model takes.
        at_least: More channels are fine, because the recipe picks among them.
    """
    channels = pixels.shape[-1]
    if channels == wanted or (at_least and channels > wanted):
        return pixels
    if image.kind != "medical":
        largest = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else None
        opaque = channels == 4 and largest is not None and pixels[..., 3].min() == largest
        if image.alpha or opaque:
            if not opaque and np.ptp(pixels[..., -1]):
                notice("Ignoring transparency: the model sees the colours under it.")
                if image.place and channels == 4:
                    notice("If a raster's fourth band is data, train with --channel-order 0,1,2,3.")
            pixels = pixels[..., :-1]
        if pixels.shape[-1] == 3 and wanted == 1 and (pixels == pixels[..., :1]).all():
            pixels = pixels[..., :1]
    if pixels.shape[-1] == 1 and wanted == 3 and image.kind != "medical":
        notice("The model takes three channels, so a grey image is repeated in each.")
        return pixels.repeat(3, -1)
    if pixels.shape[-1] == wanted:
        return pixels
    if channels > wanted:
        fix = f"Pick some with --channel-order {','.join(map(str, range(wanted)))}"
    else:
        fix = "Give an image that has them all"
    raise JaxsegError(
        f"{image.name} has {channels} channel(s), but the model takes {wanted}. {fix}, or name the "
        "file's axes with --axes if they were misread."
    )
