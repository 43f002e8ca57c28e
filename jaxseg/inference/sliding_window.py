"""Sliding windows, slices and flips: many runs of a network, blended into one output."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from jaxseg._utils.arithmetic import ceil_div
from jaxseg._utils.lazy_array import Box, Pixels, whole_box
from jaxseg.engine.flips import UNFLIPPED, Flips
from jaxseg.engine.tiled.program import Progress
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.device_blend import DeviceBlend
from jaxseg.inference.runner import NetworkRunner, WholeNetwork
from jaxseg.models.output_geometry import output_geometry
from jaxseg.recipe import Recipe, Window
from jaxseg.recipe.canvas import MAX_PIXELS, checked_size, expand_to_axes
from jaxseg.recipe.postprocess import ProbabilityAveraging, Rule
from jaxseg.recipe.resample.regrid import frame
from jaxseg.recipe.resample.steps import resizer
from jaxseg.recipe.zoom import zoomed, zoomed_box
from jaxseg.sharding import transfer

_BATCH_PIXELS = 2**18  # For each device. Smaller windows are batched up to this.
# The host adds up fewer outputs than this sooner than the devices' programs for it would compile.
_WORTH_SLABS = 2**26

# A window, and the axes along which it is flipped.
View = tuple[Box, tuple[int, ...]]


@dataclass(frozen=True)
class WindowGrid:
    """Where the windows over an image lie.

    Attributes:
        shape: The image's spatial size.
        size: A window's.
        starts: Along each axis, where the windows start. That is negative if the image is padded.
        slice_axis: The axis along which a 2-D network takes a volume slice by slice.
        zoom: The output's pixels to one of the input's, along each axis.
        activation: What turns logits into probabilities, if those are what is averaged.
    """

    shape: tuple[int, ...]
    size: tuple[int, ...]
    starts: tuple[tuple[int, ...], ...]
    window: Window
    slice_axis: int | None
    flips: Flips
    zoom: tuple[float, ...]
    activation: ProbabilityAveraging | None

    @classmethod
    def of(cls, recipe: Recipe, shape: Sequence[int], slice_axis: int | None) -> "WindowGrid":
        window = recipe.window or Window((0,), blend="constant")
        given = expand_to_axes(window.size, [1] * len(shape), slice_axis)
        size = tuple(one or whole for one, whole in zip(given, shape, strict=True))
        if recipe.window:
            checked_size(size, shape, MAX_PIXELS)
        overlaps = expand_to_axes(window.overlap, [0.0] * len(shape), slice_axis)
        starts = tuple(_starts(*one, window) for one in zip(shape, size, overlaps, strict=True))
        counts = range(len(recipe.flips) + 1)
        flips = tuple(axes for n in counts for axes in itertools.combinations(recipe.flips, n))
        zoom = (1,) * len(shape)
        activation = ProbabilityAveraging.of(recipe)
        return cls(tuple(shape), size, starts, window, slice_axis, flips, zoom, activation)

    @property
    def enlarges(self) -> bool:
        return max(self.zoom) > 1

    @property
    def is_whole_image(self) -> bool:
        return self.size == self.shape and len(self.flips) == 1 and self.slice_axis is None

    @property
    def network_size(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.size) if axis != self.slice_axis)

    def weights(self) -> np.ndarray:
        """How much each pixel of a window counts."""
        if self.window.blend == "constant":
            return np.ones(self.size, np.float32)
        sigmas = expand_to_axes(self.window.sigma, [1.0] * len(self.size), self.slice_axis)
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
        return (ceil_div(spare, 2),)
    if window.placement == "stride":
        return (*range(0, spare, max(int(size * (1 - overlap)), 1)), spare)
    gaps = min(math.ceil(spare / (size * (1 - overlap))), spare)
    return tuple(round(spare / gaps * i) for i in range(gaps + 1))


def blend(
    runner: NetworkRunner,
    source: Pixels,
    grid: WindowGrid,
    box: Box | None = None,
    progress: Progress | None = None,
    rule: Rule | None = None,
) -> np.ndarray:
    """The blended output over a box (default: all) of `source`, which is `(*spatial, channels)`.

    With a `rule`, its decision.
    """
    box = box or whole_box(grid.shape)
    starts = [
        [at for at in axis if cut.start - size < at < cut.stop]
        for axis, size, cut in zip(grid.starts, grid.size, box, strict=True)
    ]
    origin = np.array([axis[0] for axis in starts])
    extent = np.array([axis[-1] for axis in starts]) + grid.size - origin
    low = origin.clip(0)
    high = np.minimum(origin + extent, grid.shape)
    window = grid.window
    pixels = frame(source[_box(low, high - low)], origin - low, extent, window.border, window.value)
    corners = np.array(list(itertools.product(*starts))) - origin
    with runner.explaining_exhaustion():
        output = _Blending(runner, grid, pixels, corners, rule, progress).run()
    wanted = _box([cut.start for cut in box] - origin, [cut.stop - cut.start for cut in box])
    return output[zoomed_box(wanted, grid.zoom)]


@dataclass(frozen=True)
class _Blending:
    """The windows at `corners` of `pixels`. As much is left to the devices as fits on them."""

    runner: NetworkRunner
    grid: WindowGrid
    pixels: np.ndarray
    corners: np.ndarray
    rule: Rule | None
    progress: Progress | None

    @property
    def _shape(self) -> tuple[int, ...]:
        """The shape of one window, as the network takes it."""
        return (*self.grid.network_size, self.pixels.shape[-1])

    @property
    def _extent(self) -> tuple[int, ...]:
        """The spatial size of the output."""
        return zoomed(self.pixels.shape[:-1], self.grid.zoom)

    @property
    def _output_grid(self) -> WindowGrid:
        """The grid, with the size that a window has in the output."""
        return replace(self.grid, size=zoomed(self.grid.size, self.grid.zoom))

    def run(self) -> np.ndarray:
        grid = self.grid
        windows = math.prod(map(len, self.grid.starts))
        network = self._flipping_network(windows)
        if network is None:
            counts = self._batch_sizes(windows * len(grid.flips))
            count = next((n for n in counts if n == 1 or self._fits(n)), 1)
            shape = (count, *self._shape)
            run = _logits(self.runner) if grid.enlarges else covering(self.runner, shape)
            return self._on_host(run, count, grid.flips)
        count = network.output.shape[0]
        if len(self.corners) * network.output.size / count >= _WORTH_SLABS:
            corners = np.array([zoomed(corner, grid.zoom) for corner in self.corners])
            groups = [corners[i : i + count] for i in range(0, len(corners), count)]
            weights = self._output_grid.weights()
            slabs = DeviceBlend(self.runner, network, groups, weights, self._extent, self.rule)
            if slabs.bytes_per_device <= self.runner.runtime.budget:
                return slabs.blend(batch for _, batch in self._batches(count, UNFLIPPED))
        return self._on_host(network, count, UNFLIPPED)

    def _flipping_network(self, windows: int) -> WholeNetwork | None:
        """The program that takes a batch of windows through all their flips.

        With no windows, the network's input changes size with the image. That is left to `logits`,
        whose programs serve many sizes.
        """
        if not any(self.grid.window.size) or self.grid.activation:
            return None
        for count in self._batch_sizes(windows):
            shape = (count, *self._shape)
            with suppress(JaxsegError):  # Unless it is about the batch, it will be raised again.
                if self.runner.output_size(shape) != self._output_grid.network_size:
                    return None
                if network := self.runner.whole_network(shape, self.grid.flips):
                    return network
        return None

    def _batch_sizes(self, examples: int) -> list[int]:
        """The batch sizes to try: a window or several a device, and then fewer, each sharded."""
        devices = len(self.runner.devices)
        per_device = min(
            _BATCH_PIXELS // math.prod(self._shape[:-1]) or 1, 16, ceil_div(examples, devices)
        )
        # Powers of two are few, so a folder needs few programs.
        per_device = 2 ** int(math.log2(per_device))
        divisors = [n for n in range(devices, 0, -1) if devices % n == 0]
        # The last batch is filled up, which must not add much.
        fewer = [n for n in divisors if -examples % n <= examples / 3]
        return [devices * per_device, *fewer] if per_device > 1 else fewer

    def _fits(self, count: int) -> bool:
        try:
            return self.runner.fits_whole((count, *self._shape))
        except JaxsegError:  # Unless it is about the batch, it will be raised again.
            return False

    def _batches(self, count: int, flips: Flips) -> Iterator[tuple[list[View], np.ndarray]]:
        views = [(_box(at, self.grid.size), axes) for at in self.corners for axes in flips]
        for first in range(0, len(views), count):
            group = views[first : first + count]
            # A short last batch is filled up, so that there is one program to compile.
            batch = transfer.aligned_zeros((count, *self._shape), np.float32)
            for i, (place, axes) in enumerate(group):
                batch[i] = np.flip(self.pixels[place].reshape(self._shape), axes)
            batch[len(group) :] = batch[len(group) - 1]
            yield group, batch
            if self.progress:
                self.progress(first + len(group), len(views))

    def _on_host(
        self, run: Callable[[np.ndarray], np.ndarray], count: int, flips: Flips
    ) -> np.ndarray:
        extent = self._extent
        weights = self._output_grid.weights()
        coverage = np.zeros(extent, np.float32)
        total = None
        activation = self.grid.activation
        for group, batch in self._batches(count, flips):
            outputs = activation(run(batch)) if activation else run(batch)
            if total is None:  # Class by class, which is how it will be resampled.
                total = np.zeros((outputs.shape[-1], *extent), np.float32)
            for (place, axes), output in zip(group, outputs, strict=False):
                planes = np.moveaxis(np.flip(output, axes), -1, 0).reshape(-1, *weights.shape)
                target = zoomed_box(place, self.grid.zoom)
                total[:, *target] += planes * weights
                coverage[target] += weights
        assert total is not None
        total /= coverage
        mean = np.moveaxis(total, 0, -1)
        logits = activation.inverse(mean) if activation else mean
        if self.rule is None:
            return logits
        # In parts, since a rule copies what it is given.
        parts = np.array_split(logits, min(len(logits), 16))
        return np.concatenate([self.rule(part) for part in parts])


def _box(start: Sequence[int] | np.ndarray, size: Sequence[int] | np.ndarray) -> Box:
    return tuple(slice(int(at), int(at + n)) for at, n in zip(start, size, strict=True))


def _logits(runner: NetworkRunner) -> Callable[[np.ndarray], np.ndarray]:
    """Of a model with several outputs, this gives only the one that makes the mask."""
    return lambda batch: runner.decide(batch, None)


def covering(runner: NetworkRunner, shape: Sequence[int]) -> Callable[[np.ndarray], np.ndarray]:
    """The function that gives outputs for every pixel of a batch of this shape.

    That takes more than `logits` for a network whose output is smaller than its input.
    """
    if runner.output_size(shape) == tuple(shape[1:-1]):
        return _logits(runner)
    if output_geometry(runner.model, shape).loses_border:
        notice(
            "The network loses a border, so the image is mirrored outward, as in the U-Net paper."
        )
        return _mirroring(runner, shape)
    notice("The network's output has another resolution than its input, so it is resized.")
    resize = resizer("linear", shape[1:-1])
    return lambda batch: np.stack([resize(one) for one in runner.decide(batch, None)])


def _mirroring(runner: NetworkRunner, shape: Sequence[int]) -> Callable[[np.ndarray], np.ndarray]:
    """Run a network on an input that is larger by the border that it loses."""
    size = np.array(shape[1:-1])

    def output_for(spatial: np.ndarray) -> np.ndarray:
        return np.array(runner.output_size((shape[0], *spatial.tolist(), shape[-1])))

    grown = size
    given = output_for(size)
    with suppress(JaxsegError):  # If it takes nothing larger, it runs on several parts.
        while (given < size).any():
            larger = grown + (size - given).clip(0)
            given = output_for(larger)
            grown = larger
    # Where the output is larger than the image, the image lies in the middle of the input.
    border = np.where(given < size, grown - given, grown - size) // 2
    part = np.minimum(given, size)
    inside = _box(border - (grown - given) // 2, part)
    starts = [{*range(0, n - step, step), n - step} for n, step in zip(size, part, strict=True)]

    def run(batch: np.ndarray) -> np.ndarray:
        result = None
        for corner in itertools.product(*starts):
            mirrored = np.stack([frame(one, corner - border, grown, "reflect") for one in batch])
            logits = runner.decide(mirrored, None)[:, *inside]
            if result is None:
                result = np.empty((len(batch), *size, logits.shape[-1]), logits.dtype)
            result[:, *_box(np.array(corner), part)] = logits
        assert result is not None
        return result

    return run
