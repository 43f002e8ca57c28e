"""Reading a box of a TIFF from the tiles or strips that it touches."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg._utils.arithmetic import ceil_div
from jaxseg._utils.lazy_array import Box


def box_reader(
    path: Path | str, shape: tuple[int, ...], pages: list[Any], blank: int | None = None
) -> Callable[[Box], np.ndarray]:
    """Return a function that reads any box of a series, decoding only the tiles that it touches.

    Args:
        path: The file, which is opened for each read.
        shape: The shape of the pages together. Its leading axes count the pages.
        pages: tifffile's pages, which must all be laid out alike.
        blank: The value of tiles that were never written. By default it is the page's nodata value.
    """
    page = pages[0].keyframe
    decode = page.decode
    leading = len(shape) - len(page.shape)
    tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
    byte_ranges = [(frame.dataoffsets, frame.databytecounts) for frame in pages]
    # A page is held as (planes of samples, depth, rows, columns, samples of a pixel).
    page_shape = page.shaped
    stored_axes = [i for i, size in enumerate(page_shape) if size > 1 or i in (2, 3)]
    tile = (page.tiledepth, page.tilelength, page.tilewidth)
    chunk = (1, *(tile if page.is_tiled else (1, page.rowsperstrip, page_shape[3])), page_shape[4])
    grid = [ceil_div(size, step) for size, step in zip(page_shape, chunk, strict=True)]

    def read_box(box: Box) -> np.ndarray:
        inner = dict(zip(stored_axes, box[leading:], strict=True))
        page_box = [inner.get(i, slice(0, 1)) for i in range(len(page_shape))]
        tile_ranges = [
            range(span.start // n, ceil_div(span.stop, n))
            for span, n in zip(page_box, chunk, strict=True)
        ]
        page_numbers = np.arange(len(byte_ranges)).reshape(shape[:leading])[box[:leading]].ravel()
        sizes = [span.stop - span.start for span in page_box]
        result = np.full((len(page_numbers), *sizes), blank or page.nodata, page.dtype)
        planes = zip(result, page_numbers, strict=True)
        with Path(path).open("rb") as file:
            for (plane, number), tile_index in itertools.product(
                planes, itertools.product(*tile_ranges)
            ):
                index = int(np.ravel_multi_index(tile_index, grid))
                offset, length = (column[index] for column in byte_ranges[number])
                if offset and length:  # Otherwise the tile was never written.
                    file.seek(offset)
                    decoded = decode(file.read(length), index, **tables)[0][None]
                    _paste(
                        plane,
                        [span.start for span in page_box],
                        decoded,
                        np.multiply(tile_index, chunk),
                    )
        return result.reshape([span.stop - span.start for span in box])

    return read_box


def _paste(
    target: np.ndarray, target_start: list[int], tile: np.ndarray, tile_start: np.ndarray
) -> None:
    """Copy the part of a tile that overlaps the target. Both starts are positions in the page."""
    low = np.maximum(target_start, tile_start)
    high = np.minimum(np.add(target_start, target.shape), np.add(tile_start, tile.shape))
    in_target = tuple(map(slice, low - target_start, high - target_start))
    in_tile = tuple(map(slice, low - tile_start, high - tile_start))
    target[in_target] = tile[in_tile]
