"""From one file to another, a box at a time, with the mask of the whole image."""

import math
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxseg._utils.digests import digest
from jaxseg._utils.lazy_array import Pixels, boxes
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.prepare import Intake, prepare
from jaxseg.inference.records import Job
from jaxseg.inference.result import Result, decision_for, grid_for
from jaxseg.inference.resume import PartialOutput
from jaxseg.inference.runner import NetworkRunner
from jaxseg.inference.sliding_window import Progress, WindowGrid, blend
from jaxseg.inference.tasks import Task
from jaxseg.io import Image, formats
from jaxseg.recipe import postprocess
from jaxseg.recipe.preprocess import needs_whole_image
from jaxseg.recipe.zoom import zoomed, zoomed_box

# An image of more pixels than this is streamed. A 4K frame is just under, and quicker in one piece.
STREAM_ABOVE = 2**23
# A box of windows holds about this many numbers, input and output together.
_BOX_VALUES = 2**27


def suits(intake: Intake, image: Image, outputs: Mapping[str, Path]) -> bool:
    """Whether to stream. If only the recipe or an output is in the way of it, say so."""
    if not image.chunked or math.prod(image.shape) <= STREAM_ABOVE:
        return False
    recipe = intake.recipe
    reasons = [
        f"{path.name} is not TIFF, Zarr, N5, HDF5 or MRC"
        for kind, path in outputs.items()
        if kind != "overlay" and formats.output_format(path) not in formats.STREAMED
    ]
    reasons += [f"the recipe must {s.describe()}" for s in recipe.steps if needs_whole_image(s)]
    reasons += [f"the recipe must {step.describe()}" for step in recipe.largest]
    if recipe.flips and not recipe.window and len(image.shape) == intake.spatial_dims:
        reasons.append("flips without windows need all of it")
    if reasons and math.prod(image.shape) > 8 * STREAM_ABOVE:
        notice(f"Reading all of {image.name} into memory, not streaming it: {reasons[0]}.")
    return not reasons


def stream(
    runner: NetworkRunner,
    intake: Intake,
    image: Image,
    task: Task,
    job: Job,
    progress: Progress | None,
) -> Result:
    """Run the network over an image. Its output collects on disk, beside the task's own."""
    recipe = intake.recipe
    classes = runner.model.classes
    canvas = prepare(intake, image, lazily=True)
    grid = grid_for(runner, recipe, canvas)
    size = zoomed(canvas.shape, grid.zoom)
    rule = decision_for(recipe, canvas, task.needs_logits)
    decides = rule is not None
    if grid.is_whole_image and runner.output_size((1, *canvas.pixels.shape), rule) != size:
        raise JaxsegError(
            f"This network's output is smaller than its input, so {image.name} cannot be streamed "
            "through it whole. Add --window 1024x1024, or write a .npy or .png."
        )
    channels = 1 if decides and recipe.decision != "multilabel" else classes
    edge = 256 if intake.spatial_dims == 2 else 32
    first = next(iter(task.outputs.values()))
    scratch = PartialOutput(
        folder=None if jax.process_index() else first.with_name(f".{first.name}.jaxseg-partial"),
        # On several hosts, the others could not tell which boxes to skip.
        key=secrets.token_hex() if jax.process_count() > 1 else digest([job, decides]),
        shape=(*size, channels),
        chunks=tuple(1 if axis == canvas.slice_axis else edge for axis in range(len(canvas.shape))),
        dtype=postprocess.class_type(classes) if decides else np.float32,
    )
    try:
        if grid.is_whole_image:
            runner.stream(canvas.pixels, scratch, rule, progress)
        else:
            _stream_windows(runner, canvas.pixels, grid, rule, scratch, progress)
    except BaseException as error:
        # After a mistake, a rerun would fail in the same way. After anything else, it goes on.
        is_mistake = isinstance(error, JaxsegError) and not isinstance(error, OSError)
        scratch.close(keep=not is_mistake)
        raise
    return Result.of(recipe, canvas, grid, scratch, is_decided=decides)


def _stream_windows(
    runner: NetworkRunner,
    source: Pixels,
    grid: WindowGrid,
    rule: postprocess.Rule | None,
    scratch: PartialOutput,
    progress: Progress | None,
) -> None:
    size = _box_size(grid, scratch.chunks, runner.model.classes + source.shape[-1])
    every_box = list(boxes(grid.shape, size))
    for done, box in enumerate(every_box, 1):
        if not scratch.has(target := zoomed_box(box, grid.zoom)):
            scratch[target] = blend(runner, source, grid, box, rule=rule)
        if progress:
            progress(done, len(every_box))


def _box_size(grid: WindowGrid, chunks: Sequence[int], channels: int) -> list[int]:
    """Windows on a box's border run once for each side, so boxes are as large as is safe."""
    edge = (_BOX_VALUES / channels) ** (1 / len(grid.network_size))
    return [
        1 if axis == grid.slice_axis else chunk * math.ceil(max(edge - 2 * size, size) / chunk)
        for axis, (size, chunk) in enumerate(zip(grid.size, chunks, strict=True))
    ]
