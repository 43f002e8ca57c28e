"""From a tiled TIFF or Zarr to another, a region at a time, with the mask of the whole image."""

import hashlib
import json
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.jobs import Job
from jaxseg.inference.pipeline import Intake, Result
from jaxseg.inference.scratch import Scratch
from jaxseg.inference.windows import Progress, Tiling, blend, output_size
from jaxseg.io import Image, formats
from jaxseg.io.image import Box, Lazy, Pixels, boxes
from jaxseg.models.weights import named_weights
from jaxseg.recipe import Recipe, Resize, after, intensity, resampling
from jaxseg.recipe.canvas import Move
from jaxseg.recipe.taps import Resizing

if TYPE_CHECKING:
    from jaxseg.inference.predictor import Predictor

STREAM_ABOVE = 2**23  # Pixels. A 4K frame is just under, and is quicker in one piece.
_REGION_VALUES = 2**27  # Of input and output together, in one region of windows.
_THUMBNAIL = 2**24


def suits(intake: Intake, image: Image, outputs: Mapping[str, Path]) -> bool:
    """Whether to stream. If only the recipe or an output is in the way of it, say so."""
    if not image.chunked or math.prod(image.shape) <= STREAM_ABOVE:
        return False
    recipe = intake.recipe
    moving = [step for step in recipe.steps if not intensity.changes_values(step)]
    reasons = [
        f"{path.name} is neither TIFF nor Zarr"
        for kind, path in outputs.items()
        if kind != "overlay" and formats.format_of(path) not in ("tiff", "zarr")
    ]
    reasons += [f"the recipe must {s.describe()}" for s in moving if not isinstance(s, Resize)]
    if len(moving) > 1:
        reasons.append("the recipe resizes twice")
    if recipe.flips and not recipe.window and len(image.shape) == intake.spatial_dims:
        reasons.append("flips without windows need all of it")
    if reasons and math.prod(image.shape) > 8 * STREAM_ABOVE:
        notice(f"Reading all of {image.name} into memory, not streaming it: {reasons[0]}.")
    return not reasons


@dataclass(frozen=True)
class Streamed:
    """Like a `Result`, but on disk: each of its outputs is computed box by box as it is written."""

    recipe: Recipe
    scratch: Scratch
    shape: tuple[int, ...]  # The image's, in the network's order of axes.
    resize: Resize | None
    is_decided: bool
    is_reversed: bool

    def mask(self) -> Pixels:
        return self._lazy(Result.mask)

    def logits(self) -> Pixels:
        return self._lazy(Result.logits)

    def probabilities(self) -> Pixels:
        return self._lazy(Result.probabilities)

    def thumbnails(self, image: Image) -> tuple[np.ndarray, np.ndarray]:
        """The image and its classes, thinned out to a size that a viewer can open."""
        stride = math.ceil((math.prod(self.shape) / _THUMBNAIL) ** (1 / len(self.shape)))
        tile = [stride * -(-size // stride) for size in _block(self.shape)]

        def thinned(read: Callable[[Box], np.ndarray]) -> np.ndarray:
            parts = np.empty(
                [-(-n // step) for n, step in zip(image.shape, tile, strict=True)], object
            )
            for at, box in zip(np.ndindex(parts.shape), boxes(image.shape, tile), strict=True):
                parts[at] = read(box)[(slice(None, None, stride),) * len(box)].copy()
            return np.block(_nested(parts.tolist()))

        return thinned(image.read), thinned(self._lazy(lambda part: part.classes).read)

    def discard(self) -> None:
        self.scratch.discard()

    def _lazy(self, take: Callable[[Result], np.ndarray]) -> Lazy:
        step = self.resize or Resize()
        values = Resizing.of(step.back, self.scratch.shape, self.shape, step.align_corners)
        labels = Resizing.of(resampling.label_filter(step), self.scratch.shape, self.shape)

        def read(box: Box) -> np.ndarray:
            given = tuple(
                slice(min(one.start, other.start), max(one.stop, other.stop))
                for one, other in zip(values.reads(box), labels.reads(box), strict=True)
            )
            nearest = labels.part(box, given)
            moves = [Move(nearest, values.part(box, given), nearest)] if self.resize else []
            return take(Result(self.recipe, moves, self.scratch[given], self.is_decided))

        lazy = _lazy(self.shape, read)
        return _reversed(lazy) if self.is_reversed else lazy


def stream(
    predictor: "Predictor", intake: Intake, image: Image, job: Job, progress: Progress | None
) -> Streamed:
    """Run the network over an image, into a hidden folder beside the job's first output."""
    recipe, classes = intake.recipe, predictor.model.classes
    is_reversed, slice_axis = intake.is_reversed(image), intake.slice_axis(image)
    source = _lazy(image.shape, partial(intake.pixels, image))
    if is_reversed:
        source, slice_axis = _reversed(source), None if slice_axis is None else 2
    if slice_axis is not None and recipe.slice_axis is not None:
        slice_axis = recipe.slice_axis
    shape = source.shape[:-1]
    source, resize = _prepared(recipe, source, slice_axis)
    spatial = source.shape[:-1]

    tiling, rule = Tiling.of(recipe, spatial, slice_axis), after.Rule.of(recipe)
    if tiling.is_one_pass and output_size(predictor.model, source.shape) != spatial:
        raise JaxsegError(
            f"This network's output is smaller than its input, so {image.name} cannot be streamed "
            "through it whole. Add --window 1024x1024, or write a .npy or .png."
        )
    needs_logits = {"logits", "probabilities"} & set(job.outputs)
    decides = not needs_logits and (resize is None or recipe.restore == "labels")
    channels = classes if not decides or recipe.decision == "multilabel" else 1
    edge = 256 if intake.spatial_dims == 2 else 32
    chunks = tuple(1 if axis == slice_axis else edge for axis in range(len(spatial)))
    first = next(iter(job.outputs.values()))
    scratch = Scratch(
        None if jax.process_index() else first.with_name(f".{first.name}.jaxseg-partial"),
        _fingerprint(predictor, intake, job, decides),
        (*spatial, channels),
        chunks,
        after.class_type(classes) if decides else np.float32,
    )
    try:
        if tiling.is_one_pass:
            predictor.stream(source, scratch, rule if decides else _unchanged, progress)
        else:
            regions = list(boxes(spatial, _region(tiling, chunks, classes + source.shape[-1])))
            for done, box in enumerate(regions, 1):
                if not scratch.has(box):
                    output = blend(predictor, source, tiling, box)
                    scratch[box] = rule(output) if decides else output
                if progress:
                    progress(done, len(regions))
    except JaxsegError:  # A rerun would fail in the same way. After a kill, the work is kept.
        scratch.discard()
        raise
    return Streamed(recipe, scratch, shape, resize, decides, is_reversed)


def _prepared(recipe: Recipe, source: Lazy, slice_axis: int | None) -> tuple[Lazy, Resize | None]:
    """The network's input. A step that needs statistics reads through the image once or twice."""
    resize = None
    for step in recipe.steps:
        old = source.shape[:-1]
        if not isinstance(step, Resize):
            values = intensity.Values(
                partial(_blocks, source), _corner(source).dtype, source.shape[-1]
            )
            source = _changed(source, intensity.bind(step, values))
        elif (new := tuple(resampling.resized_shape(step, old, slice_axis))) != old:
            if min(new) < 1:
                raise JaxsegError(f"A scale of {step.scale:g} leaves no pixels. Check --scale.")
            source, resize = _resized(source, step, new), step
    return _changed(source, partial(np.ascontiguousarray, dtype=np.float32)), resize


def _lazy(spatial: Sequence[int], read: Callable[[Box], np.ndarray]) -> Lazy:
    channels = read((slice(0, 1),) * len(spatial)).shape[-1]
    return Lazy((*spatial, channels), read)


def _corner(source: Lazy) -> np.ndarray:
    return source[(slice(0, 1),) * (len(source.shape) - 1)]


def _block(spatial: Sequence[int]) -> tuple[int, ...]:
    return (2048, 2048) if len(spatial) == 2 else (32, 512, 512)


def _blocks(source: Lazy) -> Any:
    return (source[box] for box in boxes(source.shape[:-1], _block(source.shape[:-1])))


def _changed(source: Lazy, change: Callable[[np.ndarray], np.ndarray]) -> Lazy:
    return _lazy(source.shape[:-1], lambda box: change(source[box]))


def _reversed(source: Lazy) -> Lazy:
    *spatial, channels = source.shape
    order = (*reversed(range(len(spatial))), -1)
    return Lazy((*spatial[::-1], channels), lambda box: source[box[::-1]].transpose(order))


def _resized(source: Lazy, step: Resize, new: tuple[int, ...]) -> Lazy:
    resizing = Resizing.of(step.filter, source.shape, new, step.align_corners)

    def read(box: Box) -> np.ndarray:
        given = resizing.reads(box)
        return resizing.part(box, given)(source[given])

    return _lazy(new, read)


def _nested(parts: Any) -> Any:
    """One more level, for `np.block` to leave the channel axis alone."""
    return [_nested(part) for part in parts] if isinstance(parts, list) else [parts]


def _region(tiling: Tiling, chunks: Sequence[int], channels: int) -> list[int]:
    """Windows on a region's border run once for each side, so regions are as large as is safe."""
    rank = len(tiling.network_size)
    edge = (_REGION_VALUES / channels) ** (1 / rank)
    return [
        1 if axis == tiling.slice_axis else chunk * math.ceil(max(edge - 2 * size, size) / chunk)
        for axis, (size, chunk) in enumerate(zip(tiling.size, chunks, strict=True))
    ]


def _unchanged(logits: jax.Array) -> jax.Array:
    return logits


def _fingerprint(predictor: "Predictor", intake: Intake, job: Job, decides: bool) -> str:
    """Everything that decides what a run computes."""
    if jax.process_count() > 1:  # The other processes could not tell which regions to skip.
        return secrets.token_hex()
    files = [f for path in job.case.files for f in (path, *sorted(path.rglob("*"))) if f.is_file()]
    stamps = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    settings = [intake.recipe.to_json(), intake.axes, predictor.precision, decides, stamps]
    digest = hashlib.sha256(json.dumps(settings).encode())
    for variable in named_weights(predictor.model).values():
        digest.update(np.asarray(variable[...]).tobytes())
    return digest.hexdigest()
