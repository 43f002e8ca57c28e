"""From a raw image to the network's input: carrying out a recipe's steps on a `Canvas`.

Steps that change values are in `intensity.py`. Those that change the grid are in `crop_pad.py` and
`resample/steps.py`. Lazy pixels stay lazy, unless a step needs the whole image.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxseg._utils.lazy_array import dtype_of, in_memory, iter_chunks, mapped
from jaxseg.recipe import crop_pad, intensity, nodata, steps
from jaxseg.recipe.canvas import Canvas
from jaxseg.recipe.recipe import Recipe
from jaxseg.recipe.resample.steps import resample, resize, respace
from jaxseg.recipe.units import Units

_GRID_STEPS: dict[type[steps.Step], Callable[[Any, Canvas], None]] = {
    steps.Transpose: crop_pad.transpose,
    steps.Orient: crop_pad.orient,
    steps.Crop: crop_pad.crop,
    steps.Pad: crop_pad.pad,
    steps.Centre: crop_pad.centre,
    steps.Resize: resize,
    steps.Resample: resample,
    steps.Respace: respace,
}


def needs_whole_image(step: steps.Step) -> bool:
    """Whether a step cannot work a box at a time, so that an image that meets it is read whole."""
    return isinstance(step, steps.Crop | steps.Resample)


def apply_steps(recipe: Recipe, canvas: Canvas) -> None:
    """Carry out the recipe's steps on the canvas, in place.

    It ends with float32 pixels, and with the `moves` and `units` that lead back to the image.
    """
    dtype = dtype_of(canvas.pixels)  # Resampling makes floats, but leaves the range of values.
    units = Units.own(dtype, canvas.pixels.shape[-1])
    for step in recipe.steps:
        _pin_slice_axis(recipe, canvas)
        if intensity.changes_values(step):
            change = intensity.bind(step, _image_values(step, canvas, dtype))
            canvas.pixels = nodata.cleared(mapped(change.apply, canvas.pixels), canvas.gaps)
            if isinstance(step, steps.Channels):
                units = units.picked(list(step.order))
            else:
                units = units.scaled(change.gain, change.offset)
                dtype = dtype_of(canvas.pixels)
        else:
            _GRID_STEPS[type(step)](step, canvas)
    _pin_slice_axis(recipe, canvas)
    canvas.pixels = mapped(partial(np.ascontiguousarray, dtype=np.float32), canvas.pixels)
    canvas.filled = None
    canvas.gaps = None
    canvas.units = units


def _pin_slice_axis(recipe: Recipe, canvas: Canvas) -> None:
    """Apply the recipe's slice axis, if it names one. Unlike the file's z, it ignores any turns."""
    if canvas.slice_axis is not None and recipe.slice_axis is not None:
        canvas.slice_axis = recipe.slice_axis


def _image_values(step: steps.Step, canvas: Canvas, dtype: np.dtype) -> intensity.ImageValues:
    """Describe the image for a step to measure, leaving out the pixels that hold no data."""
    pixels = canvas.pixels
    needs_filled = isinstance(step, steps.Normalize) and step.over == "filled"
    # nnU-Net holds a 2-D image as a volume of one slice, in which no hole is enclosed.
    if needs_filled and canvas.filled is not None and canvas.filled.ndim == 3:
        from scipy.ndimage import binary_fill_holes

        canvas.filled = binary_fill_holes(canvas.filled)
    measured = partial(iter_chunks, pixels)
    if canvas.gaps is not None and needs_filled and canvas.filled is not None:
        canvas.filled = canvas.filled & (in_memory(canvas.gaps)[..., 0] == 0)
    elif canvas.gaps is not None:
        measured = partial(nodata.valid_chunks, pixels, canvas.gaps)
    return intensity.ImageValues(
        chunks=measured,
        dtype=dtype,
        channels=pixels.shape[-1],
        medical=canvas.medical,
        filled=canvas.filled,
    )
