"""Batches from folders, with Grain. A batch follows from the seed and its number alone."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np

from jaxseg.training.batches import Batch
from jaxseg.training.folders import Example, Folders
from jaxseg.training.targets import UNCOUNTED

Size = tuple[int, ...]
# The share of crops that are moved to hold some foreground, which may be a speck in a volume.
_ON_FOREGROUND = 1 / 3


@dataclass(frozen=True)
class Sampling:
    """How examples become batches. `flips` are the axes that are mirrored at random."""

    batch_size: int
    seed: int
    flips: tuple[int, ...] = ()
    crop: Size | None = None


def canvases(sizes: Sequence[Size], fit: Callable[[Size], Size]) -> list[Size]:
    """At most three sizes, smallest first, that hold every example. Each is a compilation."""
    ordered = sorted(sizes, key=math.prod)
    found: list[Size] = []
    for share in (1, 2 / 3, 1 / 3):
        size = fit(tuple(np.max(ordered[: math.ceil(share * len(ordered))], 0).tolist()))
        if not found or math.prod(size) <= 2 / 3 * math.prod(found[0]):
            found.insert(0, size)
    return found


class Batches:
    """The batches of some examples. `fit` gives the next size up that the model takes."""

    def __init__(
        self,
        folders: Folders,
        examples: Sequence[Example],
        sampling: Sampling,
        fit: Callable[[Size], Size],
    ) -> None:
        self._folders, self._examples, self._sampling = folders, examples, sampling
        self.sizes = canvases([self._cropped(example.shape) for example in examples], fit)

    def training(self, steps: int) -> grain.MapDataset:
        """Shuffled anew for each pass. A batch may span two, so all have the same size."""
        size = self._sampling.batch_size
        examples = grain.MapDataset.source(self._examples).seed(self._sampling.seed)
        endless = examples.shuffle().repeat().random_map(self._augmented)
        return endless[: steps * size].batch(size, batch_fn=self._stacked)

    def validation(self) -> grain.MapDataset:
        """One example at a time. With a crop, tiles of that size cover it."""
        tiles = [
            (example, corner)
            for example in self._examples
            for corner in itertools.product(
                *map(range, itertools.repeat(0), example.shape, self._cropped(example.shape))
            )
        ]
        return grain.MapDataset.source(tiles).map(lambda tile: self._stacked([self._cut(*tile)]))

    def _cropped(self, shape: Size) -> Size:
        return tuple(map(min, shape, self._sampling.crop or shape))

    def _cut(self, example: Example, corner: Sequence[int]) -> Batch:
        box = tuple(map(slice, corner, np.add(corner, self._cropped(example.shape))))
        x, labels = self._folders.arrays(example)
        return x[box], labels[box]

    def _augmented(self, example: Example, rng: np.random.Generator) -> Batch:
        x, labels = self._folders.arrays(example)
        size = np.array(self._cropped(example.shape))
        slack = example.shape - size
        corner = rng.integers(slack + 1)
        if slack.any() and rng.random() < _ON_FOREGROUND:
            inside = np.flatnonzero((labels > 0).any(-1))
            if len(inside):
                centre = np.unravel_index(rng.choice(inside), example.shape)
                corner = (centre - size // 2).clip(0, slack)
        box = tuple(map(slice, corner, corner + size))
        axes = tuple(axis for axis in self._sampling.flips if rng.random() < 0.5)
        return np.flip(x[box], axes), np.flip(labels[box], axes)

    def _stacked(self, examples: Sequence[Batch]) -> Batch:
        """Padded with mirrored pixels, which keep a norm's statistics like the image's own."""
        largest = np.max([x.shape[:-1] for x, _ in examples], 0)
        size = next(size for size in self.sizes if (largest <= size).all())

        def padded(array: np.ndarray, **how: Any) -> np.ndarray:
            gaps = [(0, want - have) for want, have in zip(size, array.shape, strict=False)]
            return np.pad(array, [*gaps, (0, 0)], **how)

        x = np.stack([padded(x, mode="symmetric") for x, _ in examples])
        return x, np.stack([padded(labels, constant_values=UNCOUNTED) for _, labels in examples])
