"""From a raw image to the network's input."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxseg.recipe import framing, intensity, resampling, steps
from jaxseg.recipe.canvas import Canvas
from jaxseg.recipe.recipe import Recipe

_MOVES: dict[type[steps.Step], Callable[[Any, Canvas], None]] = {
    steps.Transpose: framing.transpose,
    steps.Orient: framing.orient,
    steps.Crop: framing.crop,
    steps.Pad: framing.pad,
    steps.Resize: resampling.resize,
    steps.Resample: resampling.resample,
    steps.Respace: resampling.respace,
}


def before(recipe: Recipe, canvas: Canvas) -> None:
    """Carry out the recipe's steps. The canvas ends with float32 pixels, and the way back."""
    for step in recipe.steps:
        _pin_slice_axis(recipe, canvas)
        if intensity.changes_values(step):
            canvas.pixels = intensity.bind(step, _values(step, canvas))(canvas.pixels)
        else:
            _MOVES[type(step)](step, canvas)
    _pin_slice_axis(recipe, canvas)
    canvas.pixels = np.ascontiguousarray(canvas.pixels, np.float32)
    canvas.filled = None


def _pin_slice_axis(recipe: Recipe, canvas: Canvas) -> None:
    """The file's z follows the axes as they turn. An axis that the recipe names does not."""
    if canvas.slice_axis is not None and recipe.slice_axis is not None:
        canvas.slice_axis = recipe.slice_axis


def _values(step: steps.Step, canvas: Canvas) -> intensity.Values:
    pixels = canvas.pixels
    needs_filled = isinstance(step, steps.Normalize) and step.over == "filled"
    # nnU-Net holds a 2-D image as a volume of one slice, in which no hole is enclosed.
    if needs_filled and canvas.filled is not None and canvas.filled.ndim == 3:
        from scipy.ndimage import binary_fill_holes

        canvas.filled = binary_fill_holes(canvas.filled)
    return intensity.Values(
        lambda: [pixels], pixels.dtype, pixels.shape[-1], canvas.medical, canvas.filled
    )
