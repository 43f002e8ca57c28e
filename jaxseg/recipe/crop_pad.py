"""The steps that move whole pixels: turning, cropping and padding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxseg._utils.lazy_array import in_memory
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe.canvas import Canvas, Move, per_axis
from jaxseg.recipe.intensity import existing
from jaxseg.recipe.resample.regrid import Mapper, Reframe, Turn, frame
from jaxseg.recipe.resample.separable import Resizing, Taps, pick
from jaxseg.recipe.steps import Border, Centre, Crop, Orient, Pad, Transpose


def turn(canvas: Canvas, order: Sequence[int], flipped: Sequence[int] = ()) -> None:
    """Flip some axes, and then put the axes in this order."""
    order, last = list(order), len(order)
    onto = Turn(canvas.shape, tuple(order), tuple(flipped))
    canvas.move(Move(onto, onto.inverse()))
    if canvas.directions is not None:
        signs = [-1 if axis in flipped else 1 for axis in range(last)]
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
    found: Any = (pixels != 0 if step.foreground == "nonzero" else pixels > step.threshold).any(-1)
    start = np.zeros(rank, int)
    stop = shape
    if found.any():
        hits = [np.flatnonzero(found.any(tuple({*range(rank)} - {axis}))) for axis in range(rank)]
        margin = per_axis(step.margin, [0] * rank, canvas.slice_axis)
        start = np.array([hit[0] for hit in hits]) - margin
        stop = np.array([hit[-1] + 1 for hit in hits]) + margin
    if step.inside:
        start = start.clip(0)
        stop = np.minimum(stop, shape)
    extra = (start - stop) % per_axis(step.multiple, [1] * rank, canvas.slice_axis)
    onto = Reframe(canvas.shape, start - extra // 2, canvas.checked_size(stop - start + extra))
    canvas.move(Move(onto, onto.inverse()))
    if step.foreground == "nonzero":
        canvas.filled = onto(found[..., None])[..., 0]


def padded_shape(step: Pad, old: Sequence[int], slice_axis: int | None) -> np.ndarray:
    size = np.maximum(old, per_axis(step.size, [0] * len(old), slice_axis))
    return size + -size % per_axis(step.multiple, [1] * len(old), slice_axis)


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
    """Where the middle box starts, and its size. They are rounded as fastai rounds them."""
    size = per_axis(step.size, shape, slice_axis)
    if step.fit == "exact":
        return [(extent - side) // 2 for extent, side in zip(shape, size, strict=True)], size
    axes = [axis for axis in range(len(shape)) if axis != slice_axis]
    ratios = [shape[axis] / size[axis] for axis in axes]
    scale = min(ratios) if step.fit == "inside" else max(ratios)
    for axis in axes:
        size[axis] = max(int(scale * size[axis]), 1)
    return [int((extent - side) / 2) for extent, side in zip(shape, size, strict=True)], size


def centre(step: Centre, canvas: Canvas) -> None:
    start, size = map(np.array, centre_box(step, canvas.shape, canvas.slice_axis))
    # These count boxes from the middle one: the first and the last that the image touches.
    first = np.minimum(-start // size, 0)
    last = np.maximum((np.array(canvas.shape) - 1 - start) // size, 0)
    boxes = last - first + 1
    onto = Reframe(canvas.shape, start + first * size, canvas.checked_size(boxes * size))
    # The source never sees the outer boxes. A mirror image is the least foreign way to fill them.
    borders: list[Border] = [step.border if count == 1 else "reflect" for count in boxes]
    canvas.move(Move(onto, onto.inverse()), _bordered(onto, borders))
    canvas.boxes = tuple(boxes.tolist())


def _bordered(onto: Reframe, borders: Sequence[Border]) -> Resizing:
    """What pads as `onto` does, with this border on each axis. A constant one is 0."""
    taps: dict[int, Taps] = {}
    for axis, (extent, border) in enumerate(zip(onto.old, borders, strict=True)):
        start = onto.start[axis]
        rows = np.arange(start, start + onto.size[axis])
        if border != "constant":
            # The border repeats rows of the image: those that padding their numbers gives.
            rows = frame(np.arange(extent)[:, None], [start], [len(rows)], border)[:, 0]
        taps[axis] = pick(rows, extent, zeros=True)
    return Resizing(taps)
