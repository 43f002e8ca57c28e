"""Batches from folders, with Grain. A batch follows from the seed and its number alone."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import grain
import jax
import numpy as np

from jaxseg.training.batch import Batch
from jaxseg.training.data import augment
from jaxseg.training.data.examples import Arrays, Example, PairedFiles
from jaxseg.training.scoring.targets import IGNORED_LABEL

Size = tuple[int, ...]
# The share of crops that are moved to hold some foreground, which may be a speck in a volume.
_ON_FOREGROUND = 1 / 3


@dataclass(frozen=True)
class Sampling:
    """How examples become batches.

    `flips` are the axes that are mirrored at random. `augment` adds rotation, scale and intensity.
    """

    batch_size: int
    seed: int
    flips: tuple[int, ...] = ()
    crop: Size | None = None
    augment: bool = False


def canvases(sizes: Sequence[Size], fit: Callable[[Size], Size]) -> list[Size]:
    """At most three sizes, smallest first, that hold every example. Each is a compilation."""
    ordered = sorted(sizes, key=math.prod)
    chosen: list[Size] = []
    for share in (1, 2 / 3, 1 / 3):
        size = fit(tuple(np.max(ordered[: math.ceil(share * len(ordered))], 0).tolist()))
        if not chosen or math.prod(size) <= 2 / 3 * math.prod(chosen[0]):
            chosen.insert(0, size)
    return chosen


class Batches:
    """The batches of some examples. `fit` gives the next size up that the model takes."""

    def __init__(
        self,
        folders: PairedFiles,
        examples: Sequence[Example],
        sampling: Sampling,
        fit: Callable[[Size], Size],
    ) -> None:
        self._folders = folders
        self._examples = examples
        self._sampling = sampling
        own = [self._cropped(example.shape) for example in examples]
        self.sizes = canvases(own, fit)
        self.is_ragged = len(set(own)) > 1

    def training(self, steps: int) -> grain.MapDataset:
        """Shuffled anew for each pass. A batch may span two, so all have the same size."""
        size = self._sampling.batch_size
        examples = grain.MapDataset.source(self._examples).seed(self._sampling.seed)
        endless = examples.shuffle().repeat().random_map(self._augmented)
        return endless[: steps * size].batch(size, batch_fn=self._stacked)

    def validation(self) -> grain.MapDataset:
        """One example at a time. With a crop, tiles of that size cover it."""
        tiles = grain.MapDataset.source(self.tiles())
        return tiles.map(lambda tile: self._stacked([self._cut(*tile)]))

    def tiles(self) -> list[tuple[Example, Size]]:
        """The example and the corner of each validation batch."""
        return [
            (example, corner)
            for example in self._examples
            for corner in itertools.product(
                *map(range, itertools.repeat(0), example.shape, self._cropped(example.shape))
            )
        ]

    def hardest(self) -> Batch:
        """The shapes of a training batch at the largest size, with the most unlike examples.

        If a step can be compiled for that, the other batches are unlikely to be refused.
        """
        example = self._examples[0]
        count = self._sampling.batch_size

        def batched(array: np.ndarray) -> jax.ShapeDtypeStruct:
            spatial = np.multiply(self.sizes[-1], _zoom(array, example.shape)).tolist()
            dtype = np.float32 if array.dtype.kind == "f" else np.int32
            return jax.ShapeDtypeStruct((count, *spatial, array.shape[-1]), dtype)

        x, labels, *weights = map(batched, self._folders.arrays(example))
        batch = Batch(x, labels, weights[0] if weights else None)
        if not self.is_ragged:
            return batch
        sizes = sorted({self._cropped(each.shape) for each in self._examples}, key=math.prod)
        thinnest = min(sizes[:-1], key=min)
        return replace(batch, sizes=(sizes[-1], *[thinnest] * (count - 1)))

    def _cropped(self, shape: Size) -> Size:
        return tuple(map(min, shape, self._sampling.crop or shape))

    def _cut(self, example: Example, corner: Sequence[int] | np.ndarray) -> Arrays:
        def part(array: np.ndarray) -> np.ndarray:
            zoom = _zoom(array, example.shape)
            stop = np.add(corner, self._cropped(example.shape))
            return array[tuple(map(slice, corner * zoom, stop * zoom))]

        return tuple(map(part, self._folders.arrays(example)))

    def _augmented(self, example: Example, rng: np.random.Generator) -> Arrays:
        labels = self._folders.arrays(example)[1]
        has_classes = labels.dtype.kind != "f"
        size = np.array(self._cropped(example.shape))
        slack = example.shape - size
        corner = rng.integers(slack + 1)
        if has_classes and slack.any() and rng.random() < _ON_FOREGROUND:
            inside = np.flatnonzero((labels >= int(self._folders.has_background)).any(-1))
            if len(inside):
                centre = np.unravel_index(rng.choice(inside), example.shape)
                corner = (centre - size // 2).clip(0, slack)
        axes = tuple(axis for axis in self._sampling.flips if rng.random() < 0.5)
        warp = augment.random_warp(rng, example.spacing) if self._sampling.augment else None
        x, *rest = (
            self._cut(example, corner) if warp is None else self._warped(example, corner, warp)
        )
        if self._sampling.augment and has_classes:  # A target image would not follow the change.
            x = augment.random_intensity(x, rng)
        return tuple(np.flip(array, axes) for array in (x, *rest))

    def _warped(self, example: Example, corner: np.ndarray, warp: np.ndarray) -> Arrays:
        """What comes from beyond the example does not count."""
        arrays = self._folders.arrays(example)
        size = np.array(self._cropped(example.shape))
        warped = []
        for array, outside in zip(arrays, _outside(arrays), strict=True):
            zoom = _zoom(array, example.shape)
            finer = warp * zoom[:, None] / zoom
            warped.append(augment.warped(array, finer, corner * zoom, size * zoom, outside))
        return tuple(warped)

    def _stacked(self, examples: Sequence[Arrays]) -> Batch:
        """Pad examples to one of `sizes`. The step masks the padding of those that differ in size.

        If all have one size that the network does not take, it sees the mirrored pixels.
        """
        largest = np.max([x.shape[:-1] for x, *_ in examples], 0)
        size = np.array(next(size for size in self.sizes if (largest <= size).all()))

        def padded(arrays: Arrays) -> Iterator[np.ndarray]:
            own = arrays[0].shape[:-1]
            for array, outside in zip(arrays, _outside(arrays), strict=True):
                gaps = [*((0, gap) for gap in (size - own) * _zoom(array, own)), (0, 0)]
                if outside is None:
                    yield np.pad(array, gaps, "symmetric")
                else:
                    yield np.pad(array, gaps, constant_values=outside)

        x, labels, *weights = map(np.stack, zip(*map(padded, examples), strict=True))
        batch = Batch(x, labels, weights[0] if weights else None)
        sizes = tuple(x.shape[:-1] for x, *_ in examples)
        is_ragged = self.is_ragged or sizes[0] != self._cropped(self._examples[0].shape)
        return replace(batch, sizes=sizes) if is_ragged else batch


def _zoom(array: np.ndarray, size: Size) -> np.ndarray:
    """How many times finer than the input it is. Only a target image and its weights ever are."""
    return np.floor_divide(array.shape[:-1], size)


def _outside(arrays: Arrays) -> list[int | None]:
    """What lies beyond the edge of each. None is its mirror image."""
    return [None, None if arrays[1].dtype.kind == "f" else IGNORED_LABEL, 0][: len(arrays)]
