"""Batches from any iterable, as channels-last NumPy arrays, with a position to resume from."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxseg.errors import JaxsegError
from jaxseg.training.targets import UNCOUNTED

Batch = tuple[np.ndarray, np.ndarray]
# Passes finished, and batches taken from the present one.
Position = tuple[int, int]

_KEYS = (("image", "label"), ("image", "mask"), ("data", "target"))
# Whole volumes are large, so few wait in memory.
_READ_AHEAD = 3


@dataclass(frozen=True)
class Source:
    """An iterable of batches. Labels equal to `ignore` become ones that never count."""

    batches: Iterable[Any]
    ignore: int | None = None

    def one_pass(self, skip: int = 0) -> Iterator[Batch]:
        grain = sys.modules.get("grain")
        if grain and isinstance(self.batches, grain.MapDataset):
            rest = self.batches[skip:] if skip else self.batches
            found = iter(rest.to_iter_dataset(grain.ReadOptions(2, _READ_AHEAD)))
        else:
            found = itertools.islice(self.batches, skip, None)
        return (_converted(batch, self.ignore) for batch in found)

    def endless(self, start: Position) -> Iterator[tuple[Position, Batch]]:
        """Pass after pass, each batch with its position. An iterator has only one pass."""
        for epoch in itertools.count(start[0]):
            skip, is_empty = start[1] if epoch == start[0] else 0, True
            for index, batch in enumerate(self.one_pass(skip), skip):
                is_empty = False
                yield (epoch, index), batch
            if isinstance(self.batches, Iterator) or (is_empty and not skip):
                return

    def length(self) -> int | None:
        try:
            return len(self.batches)  # type: ignore[arg-type]
        except TypeError:
            return None


def _converted(batch: Any, ignore: int | None) -> Batch:
    if isinstance(batch, Mapping):
        batch = next(([batch[k] for k in keys] for keys in _KEYS if {*keys} <= {*batch}), None)
    if not isinstance(batch, Sequence) or len(batch) != 2:
        raise JaxsegError(
            'A batch must be a pair (images, labels), or a dict with "image" and "label". To '
            "train on one batch, put it in a list: [(images, labels)]."
        )
    x, labels = (_array(part) for part in batch)
    if hasattr(batch[0], "detach") and x.ndim > 1:
        x = np.moveaxis(x, 1, -1)
    if labels.ndim == x.ndim - 1:
        labels = labels[..., None]
    elif hasattr(batch[1], "detach") and labels.ndim > 1:
        labels = np.moveaxis(labels, 1, -1)
    if x.ndim not in (4, 5) or labels.ndim != x.ndim or len(labels) != len(x) or not x.size:
        raise JaxsegError(
            f"A batch has images of shape {np.shape(batch[0])} and labels of shape "
            f"{np.shape(batch[1])}. Give (batch, *spatial, channels) and (batch, *spatial); "
            "PyTorch's tensors have their channels first."
        )
    is_double = x.dtype == np.float64 and jax.enable_x64.value
    x = np.asarray(x, np.float64 if is_double else np.float32)
    labels = np.asarray(labels, x.dtype if labels.dtype.kind in "fV" else np.int32)
    return x, labels if ignore is None else np.where(labels == ignore, UNCOUNTED, labels)


def _array(part: Any) -> np.ndarray:
    """PyTorch's tensors are known by their methods, since training never imports torch."""
    if not hasattr(part, "detach"):
        return np.asarray(part)
    tensor = part.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
