"""A picture of a mask over its image, for people to look at."""

import colorsys

import numpy as np

_GOLDEN = 0.61803398875  # Hues this far apart stay distinct however many there are.
_OPACITY = 0.4


def overlay(image: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Tint and outline each class except 0, and give an RGB picture of bytes.

    `image` is `(*spatial, channels)`. `classes` is `(*spatial,)`, or has a last axis with one mask
    for each class. Of a volume, the slice along the first axis with most foreground is shown.
    """
    if classes.ndim == image.ndim:
        count = classes.shape[-1]
        if count > 1:  # Where masks overlap, the last one shows.
            classes = ((classes > 0) * np.arange(1, count + 1)).max(-1)
        else:
            classes = classes[..., 0]
    if classes.ndim == 3:
        fullest = np.count_nonzero(classes, axis=(1, 2)).argmax()
        image = image[fullest]
        classes = classes[fullest]
    picture = _bytes(image[..., :3] if image.shape[-1] > 2 else image[..., :1].repeat(3, -1))
    edge = np.zeros(classes.shape, bool)
    width = 1 + max(classes.shape) // 1500
    for lines, marks in ((classes, edge), (classes.T, edge.T)):
        differs = lines[width:] != lines[:-width]
        marks[width:] |= differs
        marks[:-width] |= differs
    inside = classes > 0
    hues = (0.33 + _GOLDEN * np.arange(-1, int(classes.max()))) % 1
    palette = 255 * np.array([colorsys.hsv_to_rgb(hue, 0.9, 1) for hue in hues], np.float32)
    opacity = np.where(edge[inside], 1, np.float32(_OPACITY))[:, None]
    picture[inside] = picture[inside] * (1 - opacity) + palette[classes[inside]] * opacity
    return picture


def _bytes(image: np.ndarray) -> np.ndarray:
    """Return a copy in bytes, stretched between the 0.5th and 99.5th percentiles if it is not."""
    if image.dtype == np.uint8:
        return image.copy()
    low, high = np.percentile(image[:: 1 + len(image) // 512], (0.5, 99.5))
    scaled = (image.astype(np.float32) - float(low)) * float(255 / (high - low or 1))
    return scaled.clip(0, 255).astype(np.uint8)
