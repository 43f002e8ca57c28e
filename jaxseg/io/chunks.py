"""Writing an output a part at a time, and what Zarr and N5 share of TensorStore."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg._utils.lazy_array import Box, Pixels, boxes
from jaxseg.io.image import Image

_SLAB_VALUES = 2**25


def chunk_shape(spatial_dims: int) -> tuple[int, ...]:
    return (256, 256) if spatial_dims == 2 else (32, 32, 32)


def output_blocks(pixels: Pixels, like: Image, axes: str) -> Iterator[tuple[Box, np.ndarray]]:
    """An output in blocks of whole chunks, with its axes in this order. C may be left out."""
    order = [(like.spatial_axes + "C").index(axis) for axis in axes]
    *spatial, channels = pixels.shape
    for box in boxes(spatial, [4 * size for size in chunk_shape(len(spatial))]):
        block = pixels[box] if "C" in axes else pixels[box][..., 0]
        cuts = (*box, slice(0, channels))
        yield tuple(cuts[i] for i in order), block.transpose(order)


def slabs(pixels: Pixels) -> Iterator[tuple[int, np.ndarray]]:
    """An output in runs of whole slices, or of whole rows, each with the index of its first."""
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


def fill(target: Any, block: np.ndarray, chunk: tuple[int, ...]) -> None:
    """Every chunk's write ends before a failure is raised, or one could outlive the clean-up."""
    target = target.translate_to[0]
    writes = [target[box].write(block[box]) for box in boxes(block.shape, chunk)]
    for error in [write.exception() for write in writes]:
        if error is not None:
            raise error
