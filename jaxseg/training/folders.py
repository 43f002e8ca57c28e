"""Images with their masks: checked in full before any training, then read as the recipe says."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.errors import JaxsegError
from jaxseg.inference.budget import host_memory
from jaxseg.inference.pipeline import Intake, prepare
from jaxseg.io import Image
from jaxseg.recipe.canvas import Canvas
from jaxseg.training.labels import Labels, read_codes
from jaxseg.training.pairs import Pair, refuse


@dataclass(frozen=True)
class Example:
    """An image, or one slice of a volume for a 2-D model, and its size at the network."""

    pair: Pair
    shape: tuple[int, ...]
    index: int | None = None


class Folders:
    """Reads every pair once, and reports all that is wrong by file name.

    `outputs` is the model's, or None if the masks are to say how many classes there are.
    """

    def __init__(
        self, pairs: Sequence[Pair], intake: Intake, outputs: int | None, ignore: int | None
    ) -> None:
        self.intake, self._outputs = intake, outputs
        self._cache: dict[Pair, tuple[np.ndarray, np.ndarray]] = {}
        self._room, self._lock = host_memory() // 4, threading.Lock()
        with ThreadPoolExecutor(2) as pool:
            found = dict(zip(pairs, pool.map(self._survey, pairs), strict=True))
        refuse([str(result) for result in found.values() if isinstance(result, JaxsegError)])
        self.examples: dict[Pair, list[Example]] = {pair: f[0] for pair, f in found.items()}
        count = outputs and intake.recipe.label_count(outputs)
        values = {pair.mask: result[1] for pair, result in found.items()}
        self.labels = Labels.of(values, intake.recipe, count, ignore)

    def read(self, pair: Pair) -> tuple[Canvas, np.ndarray]:
        """The network's input, and the classes on the image's own grid."""
        image = pair.image.open(self.intake.wanted)
        return prepare(self.intake, image), self.labels.classes(self._codes(pair, image))

    def arrays(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """The network's input and its labels. A quarter of the host's memory keeps them."""
        found = self._cache.get(example.pair) or self._prepared(example.pair)
        index = ... if example.index is None else example.index
        return found[0][index], found[1][index]

    def _prepared(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        canvas, classes = self.read(pair)
        # The recipe pads with zeros, which this shift turns into labels that do not count.
        x, labels = canvas.pixels, canvas.onto(classes + 1).astype(np.int16) - 1
        if self.intake.recipe.decision == "regions":
            # Each region is painted over those before it, so it lies within them.
            labels = np.where(labels < 0, labels, labels > np.arange(self._outputs or 1))
        if canvas.slice_axis is not None:
            x, labels = (np.moveaxis(array, canvas.slice_axis, 0) for array in (x, labels))
        with self._lock:
            if pair not in self._cache and x.nbytes + labels.nbytes <= self._room:
                self._room -= x.nbytes + labels.nbytes
                self._cache[pair] = x, labels
        return x, labels

    def _codes(self, pair: Pair, image: Image) -> np.ndarray:
        recipe, axes = self.intake.recipe, self.intake.axes
        return read_codes(pair.mask, image, recipe, self._outputs or 1, axes)

    def _survey(self, pair: Pair) -> Any:
        """A pair's examples and its mask's values, or what is wrong with it."""
        try:
            image = pair.image.open(self.intake.wanted)
            values = set(np.unique(self._codes(pair, image)).tolist())
            canvas = prepare(self.intake, image)
        except JaxsegError as error:
            is_named = any(path.name in str(error) for path in (*pair.image.files, pair.mask))
            return error if is_named else JaxsegError(f"{pair.image.files[0]}: {error}")
        if (axis := canvas.slice_axis) is None:
            return [Example(pair, canvas.shape)], values
        shape = canvas.shape[:axis] + canvas.shape[axis + 1 :]
        return [Example(pair, shape, index) for index in range(canvas.shape[axis])], values
