"""Helpers for writers that take an output a chunk at a time, and for TensorStore's formats.

An output may be lazy and larger than memory, so these writers never ask for all of it at once.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxseg._utils.lazy_array import Box, Pixels, boxes
from jaxseg.io.image import Image

if TYPE_CHECKING:
    import tensorstore

_SLAB_VALUES = 2**25


def chunk_shape(spatial_dims: int) -> tuple[int, ...]:
    """Return the spatial size of the chunks in which outputs are stored."""
    return (256, 256) if spatial_dims == 2 else (32, 32, 32)


def output_chunks(pixels: Pixels, like: Image, axes: str) -> Iterator[tuple[Box, np.ndarray]]:
    """Give an output as `(box, values)` pairs that cover whole chunks of the store.

    Both have their axes in the order of `axes`, which may leave out C.
    """
    order = [(like.spatial_axes + "C").index(axis) for axis in axes]
    *spatial, channels = pixels.shape
    for box in boxes(spatial, [4 * size for size in chunk_shape(len(spatial))]):
        values = pixels[box] if "C" in axes else pixels[box][..., 0]
        spans = (*box, slice(0, channels))
        yield tuple(spans[i] for i in order), values.transpose(order)


def slabs(pixels: Pixels) -> Iterator[tuple[int, np.ndarray]]:
    """Give an output in slabs of whole slices, or whole rows, each with the index of its first."""
    *spatial, _ = pixels.shape
    depth = np.clip(_SLAB_VALUES // math.prod(pixels.shape[1:]), 1, chunk_shape(len(spatial))[0])
    for box in boxes(spatial, (int(depth), *spatial[1:])):
        yield box[0].start, pixels[box]


def tensorstore_spec(path: Path, driver: str) -> dict[str, Any]:
    return {
        "driver": driver,
        "kvstore": {"driver": "file", "path": f"{path.resolve()}/"},
        "context": {"file_io_sync": False},  # A flush for each chunk would outlast the network.
    }


def fill(target: "tensorstore.TensorStore", values: np.ndarray, chunk: tuple[int, ...]) -> None:
    """Write values into a box of a store, with its chunks in parallel.

    Every write ends before a failure is raised, or one could outlive the clean-up.
    """
    target = target.translate_to[0]
    writes = [target[box].write(values[box]) for box in boxes(values.shape, chunk)]
    for error in [write.exception() for write in writes]:
        if error is not None:
            raise error
