"""What the tests of a source's own procedure share."""

import numpy as np

from jaxseg.recipe.canvas import Canvas
from jaxseg.recipe.preprocess import apply_steps

# 49 is a side that fastai's rounding shortens by one.
SIZES = [(96, 96), (49, 49), (70, 131), (203, 88), (21, 30)]


def noise(size):
    return np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)


def network_input(recipe, picture):
    """What the network is given. Of several crops, the one in the middle."""
    canvas = Canvas(picture)
    apply_steps(recipe, canvas)
    if recipe.window is None:
        return canvas.pixels
    middle = np.zeros((*picture.shape[:2], 1), np.float32)
    middle[picture.shape[0] // 2, picture.shape[1] // 2] = 1
    for move in canvas.moves:  # Blurred, so that no resize can miss it.
        middle = move.onto(np.maximum.reduce([np.roll(middle, n, (0, 1)) for n in _NEIGHBOURS]))
    position = np.argwhere(middle[..., 0]).mean(0)
    top, left = (position // recipe.window.size * recipe.window.size).astype(int)
    return canvas.pixels[top : top + recipe.window.size[0], left : left + recipe.window.size[1]]


_NEIGHBOURS = [(rows, columns) for rows in range(-3, 4) for columns in range(-3, 4)]
