"""Matching an image's channels to those that a model takes."""

from typing import Any

import numpy as np

from jaxseg.errors import JaxsegError, notice
from jaxseg.io.image import Image


def fit_channels(image: Image, pixels: np.ndarray, wanted: int, at_least: bool = False) -> Any:
    """Give a model the channels that it takes, where the picture means the same either way."""
    have = pixels.shape[-1]
    if have == wanted or (at_least and have > wanted):
        return pixels
    if image.kind != "medical":
        top = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else None
        opaque = have == 4 and top is not None and pixels[..., 3].min() == top
        if image.alpha or opaque:
            if not opaque and np.ptp(pixels[..., -1]):
                notice("Ignoring transparency: the model sees the colours under it.")
                if image.place and have == 4:
                    notice("If a map's fourth band is data, train with --channel-order 0,1,2,3.")
            pixels = pixels[..., :-1]
        if pixels.shape[-1] == 3 and wanted == 1 and (pixels == pixels[..., :1]).all():
            pixels = pixels[..., :1]
    if pixels.shape[-1] == 1 and wanted == 3 and image.kind != "medical":
        notice("The model takes three channels, so a grey image is repeated in each.")
        return pixels.repeat(3, -1)
    if pixels.shape[-1] == wanted:
        return pixels
    if have > wanted:
        fix = f"Pick some with --channel-order {','.join(map(str, range(wanted)))}"
    else:
        fix = "Give an image that has them all"
    raise JaxsegError(
        f"{image.name} has {have} channel(s), but the model takes {wanted}. {fix}, or name the "
        "file's axes with --axes if they were misread."
    )
