"""The steps that move whole pixels, with no interpolation: turning, cropping and padding.

`preprocess.py` calls the function that is named after each step. It changes the canvas in place.
The steps' own docstrings, in `steps.py`, say what they mean.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxseg._utils.lazy_array import in_memory
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe.canvas import Canvas, Move, expand_to_axes
from jaxseg.recipe.intensity import existing
from jaxseg.recipe.resample.regrid import Mapper, Reframe, Turn, frame
from jaxseg.recipe.resample.separable import Resizing, Taps, pick
from jaxseg.recipe.steps import Border, Centre, Crop, Orient, Pad, Transpose


def turn(canvas: Canvas, order: Sequence[int], flipped: Sequence[int] = ()) -> None:
    """Flip some axes, and then put the axes in this order."""
    order = list(order)
    onto = Turn(canvas.shape, tuple(order), tuple(flipped))
    canvas.move(Move(onto, onto.inverse()))
    if canvas.directions is not None:
        signs = [-1 if axis in flipped else 1 for axis in range(len(order))]
        canvas.directions = (canvas.directions * signs)[:, order]
    if canvas.spacing is not None:
        canvas.spacing = canvas.spacing[order]
    if canvas.slice_axis is not None:
        canvas.slice_axis = order.index(canvas.slice_axis)


def transpose(step: Transpose, canvas: Canvas) -> None:
    if len(step.order) != len(canvas.shape):
        raise JaxsegError(
            f"This model's recipe is for {len(step.order)}-D images, not {len(canvas.shape)}-D."
        )
    turn(canvas, step.order)


def orient(step: Orient, canvas: Canvas) -> None:
    from nibabel import orientations

    rank = len(canvas.shape)
    affine = np.eye(rank + 1)
    if canvas.directions is None:
        notice("The image gives no orientation, so its axes are taken to point R, A and S.")
    else:
        affine[:rank, :rank] = canvas.directions
    try:
        change = orientations.ornt_transform(
            orientations.io_orientation(affine), orientations.axcodes2ornt(step.codes[:rank])
        )
    except ValueError:
        raise JaxsegError(
            f"The image's axes cannot be turned to {step.codes}. Check the affine in its header."
        ) from None
    turn(canvas, np.argsort(change[:, 0]).tolist(), np.flatnonzero(change[:, 1] < 0).tolist())


def crop(step: Crop, canvas: Canvas) -> None:
    pixels = in_memory(canvas.pixels)
    shape = np.array(canvas.shape)
    rank = len(canvas.shape)
    if step.channels:
        pixels = pixels[..., existing(step.channels, pixels.shape[-1])]
    is_foreground = pixels != 0 if step.foreground == "nonzero" else pixels > step.threshold
    foreground = np.asarray(is_foreground.any(-1))
    start = np.zeros(rank, int)
    stop = shape
    if foreground.any():
        margin = expand_to_axes(step.margin, [0] * rank, canvas.slice_axis)
        occupied_rows = []
        for axis in range(rank):
            other_axes = tuple(other for other in range(rank) if other != axis)
            occupied_rows.append(np.flatnonzero(foreground.any(other_axes)))
        start = np.array([rows[0] for rows in occupied_rows]) - margin
        stop = np.array([rows[-1] + 1 for rows in occupied_rows]) + margin
    if step.inside:
        start = start.clip(0)
        stop = np.minimum(stop, shape)
    # Grow the box evenly on both sides, to the next multiple.
    extra = (start - stop) % expand_to_axes(step.multiple, [1] * rank, canvas.slice_axis)
    onto = Reframe(canvas.shape, start - extra // 2, canvas.checked_size(stop - start + extra))
    canvas.move(Move(onto, onto.inverse()))
    if step.foreground == "nonzero":
        canvas.filled = onto(foreground[..., None])[..., 0]


def padded_shape(step: Pad, old: Sequence[int], slice_axis: int | None) -> np.ndarray:
    """Return the size to which `step` pads an image of size `old`."""
    size = np.maximum(old, expand_to_axes(step.size, [0] * len(old), slice_axis))
    return size + -size % expand_to_axes(step.multiple, [1] * len(old), slice_axis)


def pad(step: Pad, canvas: Canvas) -> None:
    size = padded_shape(step, canvas.shape, canvas.slice_axis)
    start = -((size - canvas.shape) // 2) * step.centred
    onto = Reframe(canvas.shape, start, canvas.checked_size(size))
    values: Mapper = replace(onto, value=step.value)
    if step.border != "constant":
        values = _bordered(onto, [step.border] * len(size))
    canvas.move(Move(onto, onto.inverse()), values)


def centre_box(
    step: Centre, shape: Sequence[int], slice_axis: int | None
) -> tuple[list[int], list[int]]:
    """Return where a `Centre`'s middle box starts, and its size, rounded as fastai rounds them."""
    size = expand_to_axes(step.size, shape, slice_axis)
    if step.fit == "exact":
        return [(extent - side) // 2 for extent, side in zip(shape, size, strict=True)], size
    axes = [axis for axis in range(len(shape)) if axis != slice_axis]
    ratios = [shape[axis] / size[axis] for axis in axes]
    scale = min(ratios) if step.fit == "inside" else max(ratios)
    for axis in axes:
        size[axis] = max(int(scale * size[axis]), 1)
    return [int((extent - side) / 2) for extent, side in zip(shape, size, strict=True)], size


def centre(step: Centre, canvas: Canvas) -> None:
    """Pad the image to a grid of equal boxes, one of which is its centre crop."""
    start, size = map(np.array, centre_box(step, canvas.shape, canvas.slice_axis))
    # These count boxes from the middle one: the first and the last that the image touches.
    first = np.minimum(-start // size, 0)
    last = np.maximum((np.array(canvas.shape) - 1 - start) // size, 0)
    boxes = last - first + 1
    onto = Reframe(canvas.shape, start + first * size, canvas.checked_size(boxes * size))
    # The model's own code never sees the outer boxes. A reflection is the most natural fill.
    borders: list[Border] = [step.border if count == 1 else "reflect" for count in boxes]
    canvas.move(Move(onto, onto.inverse()), _bordered(onto, borders))
    canvas.boxes = tuple(boxes.tolist())


def _bordered(onto: Reframe, borders: Sequence[Border]) -> Resizing:
    """Build a mapper that pads as `onto` does, with the given border on each axis.

    A constant border is 0.
    """
    taps: dict[int, Taps] = {}
    for axis, (extent, border) in enumerate(zip(onto.old, borders, strict=True)):
        start = onto.start[axis]
        rows = np.arange(start, start + onto.size[axis])
        if border != "constant":
            # The border repeats rows of the image: padding the row numbers themselves says which.
            rows = frame(np.arange(extent)[:, None], [start], [len(rows)], border)[:, 0]
        taps[axis] = pick(rows, extent, zeros=True)
    return Resizing(taps)
