"""The steps that move whole pixels: turning, cropping and padding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxseg.errors import JaxsegError, notice
from jaxseg.lazy import in_memory
from jaxseg.recipe.canvas import Canvas, Move, per_axis
from jaxseg.recipe.intensity import existing
from jaxseg.recipe.regrid import Mapper, Reframe, Turn, frame
from jaxseg.recipe.steps import Crop, Orient, Pad, Transpose
from jaxseg.recipe.taps import Resizing, pick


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
    pixels, shape, rank = in_memory(canvas.pixels), np.array(canvas.shape), len(canvas.shape)
    if step.channels:
        pixels = pixels[..., existing(step.channels, pixels.shape[-1])]
    found: Any = (pixels != 0 if step.foreground == "nonzero" else pixels > step.threshold).any(-1)
    start, stop = np.zeros(rank, int), shape
    if found.any():
        hits = [np.flatnonzero(found.any(tuple({*range(rank)} - {axis}))) for axis in range(rank)]
        margin = per_axis(step.margin, [0] * rank, canvas.slice_axis)
        start = np.array([hit[0] for hit in hits]) - margin
        stop = np.array([hit[-1] + 1 for hit in hits]) + margin
    if step.inside:
        start, stop = start.clip(0), np.minimum(stop, shape)
    extra = (start - stop) % per_axis(step.multiple, [1] * rank, canvas.slice_axis)
    onto = Reframe(canvas.shape, start - extra // 2, canvas.checked_size(stop - start + extra))
    canvas.move(Move(onto, onto.inverse()))
    if step.foreground == "nonzero":
        canvas.filled = onto(found[..., None])[..., 0]


def pad(step: Pad, canvas: Canvas) -> None:
    rank = len(canvas.shape)
    size = np.maximum(canvas.shape, per_axis(step.size, [0] * rank, canvas.slice_axis))
    size += -size % per_axis(step.multiple, [1] * rank, canvas.slice_axis)
    start = -((size - canvas.shape) // 2) * step.centred
    onto = Reframe(canvas.shape, start, canvas.checked_size(size))
    values: Mapper = replace(onto, value=step.value)
    if step.border != "constant":
        # The border repeats rows of the image: those that padding their numbers gives.
        axes = zip(canvas.shape, start, onto.size, strict=True)
        rows = [frame(np.arange(n)[:, None], [at], [new], step.border)[:, 0] for n, at, new in axes]
        values = Resizing({a: pick(rows[a], n) for a, n in enumerate(canvas.shape)})
    canvas.move(Move(onto, onto.inverse()), values)
