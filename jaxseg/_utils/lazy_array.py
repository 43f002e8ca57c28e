"""Arrays that are read or computed a box at a time, and functions that take them or NumPy's alike.

A box is a slice for each spatial axis, such as `(slice(0, 512), slice(512, 1024))`. Code that is
written with `mapped` and `iter_chunks` runs at once on an array in memory. On an image that is too
large for memory, it runs as each box is asked for.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxseg._utils.arithmetic import ceil_div

# A slice with explicit bounds for each leading axis.
Box = tuple[slice, ...]

# How much of a lazy image or volume to hold at once, by its number of axes.
CHUNK_SHAPE = {2: (2048, 2048), 3: (32, 512, 512)}


class Pixels(Protocol):
    """An array, or something that computes or reads a box of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, box: Box, /) -> Any: ...


@dataclass(frozen=True)
class Lazy:
    """A lazy array: indexing it with a box calls `read(box)`."""

    shape: tuple[int, ...]
    read: Callable[[Box], np.ndarray]

    @staticmethod
    def of(spatial: Sequence[int], read: Callable[[Box], np.ndarray]) -> "Lazy":
        """Make a lazy `(*spatial, channels)` array. One pixel is read, to count the channels."""
        channels = read(whole_box([1] * len(spatial))).shape[-1]
        return Lazy((*spatial, channels), read)

    def __getitem__(self, box: Box) -> np.ndarray:
        return self.read(box)


def whole_box(shape: Sequence[int]) -> Box:
    """The box that covers a shape."""
    return tuple(slice(0, size) for size in shape)


def boxes(shape: Sequence[int], size: Sequence[int]) -> Iterator[Box]:
    """The boxes of a size that cover a shape, in C order."""
    pairs = zip(shape, size, strict=True)
    return itertools.product(
        *[[slice(at, min(at + step, n)) for at in range(0, n, step)] for n, step in pairs]
    )


# The functions below take `(*spatial, channels)`.


def in_memory(pixels: Pixels) -> np.ndarray:
    """Read or compute all the pixels, as one NumPy array."""
    return pixels if isinstance(pixels, np.ndarray) else pixels[whole_box(pixels.shape[:-1])]


def dtype_of(pixels: Pixels) -> np.dtype:
    """Find the type of the pixels by reading one."""
    return pixels[whole_box([1] * (len(pixels.shape) - 1))].dtype


def mapped(change: Callable[[np.ndarray], np.ndarray], pixels: Pixels) -> Pixels:
    """Apply `change`, which must treat each position on its own. A lazy input stays lazy."""
    if isinstance(pixels, np.ndarray):
        return change(pixels)
    return Lazy.of(pixels.shape[:-1], lambda box: change(pixels[box]))


def combined(join: Callable[..., np.ndarray], first: Pixels, second: Pixels) -> Pixels:
    """Apply `join`, which must treat each position on its own. It is lazy if `first` is."""
    if isinstance(first, np.ndarray):
        return join(first, in_memory(second))
    return Lazy.of(first.shape[:-1], lambda box: join(first[box], second[box]))


def iter_chunks(pixels: Pixels) -> Iterator[np.ndarray]:
    """Give every pixel once, in arrays that fit in memory."""
    if isinstance(pixels, np.ndarray):
        return iter([pixels])
    spatial = pixels.shape[:-1]
    return (pixels[box] for box in boxes(spatial, CHUNK_SHAPE[len(spatial)]))


def subsampled(pixels: Pixels, stride: int) -> np.ndarray:
    """Read every `stride`th pixel along each spatial axis, a chunk at a time."""
    *spatial, channels = pixels.shape
    result = np.empty([*(ceil_div(n, stride) for n in spatial), channels], dtype_of(pixels))
    size = [stride * ceil_div(n, stride) for n in CHUNK_SHAPE[len(spatial)]]
    for box in boxes(spatial, size):
        destination = tuple(
            slice(span.start // stride, ceil_div(span.stop, stride)) for span in box
        )
        result[destination] = pixels[box][(slice(None, None, stride),) * len(box)]
    return result
