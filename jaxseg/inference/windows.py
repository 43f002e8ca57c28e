"""Sliding windows, slices and mirror images: many passes of a network, blended into one output."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx

from jaxseg.errors import JaxsegError, notice
from jaxseg.io.image import Box, Pixels
from jaxseg.models.base import Model
from jaxseg.recipe import Recipe, Window
from jaxseg.recipe.canvas import checked_size, per_axis
from jaxseg.recipe.framing import frame
from jaxseg.recipe.resampling import resizer

if TYPE_CHECKING:
    from jaxseg.inference.predictor import Predictor

Progress = Callable[[int, int], None]

_BATCH_PIXELS = 2**18  # For each device. Smaller windows are batched up to this.
_PROBE = 64


@dataclass(frozen=True)
class Tiling:
    """Where the passes over an image lie. A start is negative where the image is padded."""

    shape: tuple[int, ...]
    size: tuple[int, ...]
    starts: tuple[tuple[int, ...], ...]
    window: Window
    slice_axis: int | None
    mirrors: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, recipe: Recipe, shape: Sequence[int], slice_axis: int | None) -> "Tiling":
        window = recipe.window or Window((0,), blend="constant")
        given = per_axis(window.size, [1] * len(shape), slice_axis)
        size = checked_size([one or whole for one, whole in zip(given, shape, strict=True)], shape)
        overlaps = per_axis(window.overlap, [0.0] * len(shape), slice_axis)
        starts = tuple(_starts(*one, window) for one in zip(shape, size, overlaps, strict=True))
        counts = range(len(recipe.flips) + 1)
        mirrors = tuple(axes for n in counts for axes in itertools.combinations(recipe.flips, n))
        return cls(tuple(shape), size, starts, window, slice_axis, mirrors)

    @property
    def is_one_pass(self) -> bool:
        return self.size == self.shape and len(self.mirrors) == 1 and self.slice_axis is None

    @property
    def network_size(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.size) if axis != self.slice_axis)

    def weights(self) -> np.ndarray:
        """How much each pixel of a window counts."""
        if self.window.blend == "constant":
            return np.ones(self.size, np.float32)
        sigmas = per_axis(self.window.sigma, [1.0] * len(self.size), self.slice_axis)
        is_nnunet = self.window.blend == "nnunet"
        weights = np.ones(())
        for size, sigma in zip(self.size, sigmas, strict=True):
            offsets = np.arange(size) - (size // 2 if is_nnunet else (size - 1) / 2)
            weights = weights[..., None] * np.exp(-0.5 * (offsets / (sigma * size)) ** 2)
        if not is_nnunet:
            return weights.clip(1e-3).astype(np.float32)
        # nnU-Net's weights are float16, which flattens the corners.
        weights = (10 * weights).astype(np.float16)
        return weights.clip(weights[weights > 0].min()).astype(np.float32)


def _starts(length: int, size: int, overlap: float, window: Window) -> tuple[int, ...]:
    spare = length - size
    if spare <= 0:
        return (-(-spare // 2),)
    if window.placement == "stride":
        return (*range(0, spare, max(int(size * (1 - overlap)), 1)), spare)
    gaps = min(math.ceil(spare / (size * (1 - overlap))), spare)
    return tuple(round(spare / gaps * i) for i in range(gaps + 1))


def blend(
    predictor: "Predictor",
    source: Pixels,
    tiling: Tiling,
    box: Box | None = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """The blended output over a box (default: all) of `source`, which is `(*spatial, channels)`."""
    box = box or tuple(slice(0, length) for length in tiling.shape)
    starts = [
        [at for at in axis if cut.start - size < at < cut.stop]
        for axis, size, cut in zip(tiling.starts, tiling.size, box, strict=True)
    ]
    origin = np.array([axis[0] for axis in starts])
    extent = np.array([axis[-1] for axis in starts]) + tiling.size - origin
    low, high = origin.clip(0), np.minimum(origin + extent, tiling.shape)
    window = tiling.window
    pixels = frame(source[_box(low, high - low)], origin - low, extent, window.border, window.value)

    passes = [
        (_box(np.subtract(at, origin), tiling.size), axes)
        for at in itertools.product(*starts)
        for axes in tiling.mirrors
    ]
    shape = (*tiling.network_size, pixels.shape[-1])
    count = _batch_size(predictor, shape, math.prod(map(len, tiling.starts)) * len(tiling.mirrors))
    run = covering(predictor, (count, *shape))
    weights, coverage, total = tiling.weights(), np.zeros(extent, np.float32), None
    for first in range(0, len(passes), count):
        group = passes[first : first + count]
        batch = [np.flip(pixels[place].reshape(shape), axes) for place, axes in group]
        # A short last batch is filled up, so that there is one program to compile.
        outputs = run(np.stack(batch + batch[-1:] * (count - len(batch))))
        if total is None:  # Class by class, which is how it will be resampled.
            total = np.zeros((outputs.shape[-1], *extent), np.float32)
        for (place, axes), output in zip(group, outputs, strict=False):
            planes = np.moveaxis(np.flip(output, axes), -1, 0).reshape(-1, *tiling.size)
            total[:, *place] += planes * weights
            coverage[place] += weights
        if progress:
            progress(first + len(group), len(passes))
    assert total is not None
    total /= coverage
    wanted = _box([cut.start for cut in box] - origin, [cut.stop - cut.start for cut in box])
    return np.moveaxis(total, 0, -1)[wanted]


def _box(start: Sequence[int] | np.ndarray, size: Sequence[int] | np.ndarray) -> Box:
    return tuple(slice(int(at), int(at + n)) for at, n in zip(start, size, strict=True))


def _batch_size(predictor: "Predictor", shape: tuple[int, ...], passes: int) -> int:
    """A window or several for each device, or, if that does not fit, fewer and sharded."""
    devices = len(predictor.devices)
    each = min(_BATCH_PIXELS // math.prod(shape[:-1]) or 1, 16, -(-passes // devices))
    each = 2 ** int(math.log2(each))  # Few sizes, so that a folder needs few programs.
    count = devices * each if passes >= devices else math.gcd(passes, devices)
    while count > 1 and not _fits(predictor, (count, *shape)):
        divisors = [n for n in range(1, count) if devices % n == 0]
        count = divisors[-1]
    return count


def _fits(predictor: "Predictor", shape: tuple[int, ...]) -> bool:
    try:
        return predictor.plan(shape).strategy == "whole"
    except JaxsegError:  # If it is not about memory, one window will raise it again.
        return False


def output_size(model: Any, shape: Sequence[int]) -> tuple[int, ...]:
    """The spatial size of the output for `(*spatial, channels)`, found without compiling."""
    given = tuple(shape[:-1])
    fitted = model.fit_size(given) if isinstance(model, Model) else given
    x = jax.ShapeDtypeStruct((1, *fitted, shape[-1]), np.float32)
    with jax.set_mesh(None):
        sizes = nnx.eval_shape(lambda model, x: model(x), model, x).shape[1:-1]
    # `Predictor` crops away what came from its padding.
    return tuple(n - n * (f - g) // f for n, f, g in zip(sizes, fitted, given, strict=True))


def covering(predictor: "Predictor", shape: Sequence[int]) -> Callable[[np.ndarray], np.ndarray]:
    """The function that gives outputs for every pixel of a batch of this shape.

    That takes more than `logits` for a network whose output is smaller than its input.
    """
    if predictor.plan(shape).output_shape[1:-1] == tuple(shape[1:-1]):
        return predictor.logits
    size = np.array(shape[1:-1])

    def output_for(spatial: np.ndarray) -> np.ndarray:
        return np.array(output_size(predictor.model, (*spatial.tolist(), shape[-1])))

    given = output_for(size)
    if (abs(output_for(size + _PROBE) - given - _PROBE) > _PROBE / 4).any():
        notice("The network's output has another resolution than its input, so it is resized.")
        resize = resizer("linear", shape[1:-1])
        return lambda batch: np.stack([resize(one) for one in predictor.logits(batch)])
    notice("The network loses a border, so the image is mirrored outward, as in the U-Net paper.")
    grown = size.copy()
    while ((given := output_for(grown)) < size).any():
        grown += (size - given).clip(0)
    before = (grown - size) // 2
    inside = _box(before - (grown - given) // 2, size)

    def run(batch: np.ndarray) -> np.ndarray:
        mirrored = np.stack([frame(one, -before, grown, "reflect") for one in batch])
        return predictor.logits(mirrored)[:, *inside]

    return run
