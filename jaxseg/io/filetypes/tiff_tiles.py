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
) -> Callable[[Box], Any]:
    """`shape` is that of the pages together. Tiles that are absent are `blank`, or nodata."""
    page = pages[0].keyframe
    decode = page.decode
    leading = len(shape) - len(page.shape)
    tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
    extents = [(one.dataoffsets, one.databytecounts) for one in pages]
    # A page is held as (planes of samples, depth, rows, columns, samples of a pixel).
    full = page.shaped
    used = [i for i, size in enumerate(full) if size > 1 or i in (2, 3)]
    tile = (page.tiledepth, page.tilelength, page.tilewidth)
    chunk = (1, *(tile if page.is_tiled else (1, page.rowsperstrip, full[3])), full[4])
    grid = [ceil_div(size, step) for size, step in zip(full, chunk, strict=True)]

    def read_box(box: Box) -> np.ndarray:
        inner = dict(zip(used, box[leading:], strict=True))
        cuts = [inner.get(i, slice(0, 1)) for i in range(len(full))]
        spans = [range(c.start // n, ceil_div(c.stop, n)) for c, n in zip(cuts, chunk, strict=True)]
        numbers = np.arange(len(extents)).reshape(shape[:leading])[box[:leading]].ravel()
        result = np.full(
            (len(numbers), *(c.stop - c.start for c in cuts)), blank or page.nodata, page.dtype
        )
        with Path(path).open("rb") as file:
            for (plane, number), at in itertools.product(
                zip(result, numbers, strict=True), itertools.product(*spans)
            ):
                index = int(np.ravel_multi_index(at, grid))
                offset, length = (column[index] for column in extents[number])
                if offset and length:  # Otherwise the tile was never written.
                    file.seek(offset)
                    block = decode(file.read(length), index, **tables)[0][None]
                    _paste(plane, [cut.start for cut in cuts], block, np.multiply(at, chunk))
        return result.reshape([cut.stop - cut.start for cut in box])

    return read_box


def _paste(target: np.ndarray, target_at: Any, block: np.ndarray, block_at: Any) -> None:
    low = np.maximum(target_at, block_at)
    high = np.minimum(np.add(target_at, target.shape), np.add(block_at, block.shape))
    into, out_of = (tuple(map(slice, low - at, high - at)) for at in (target_at, block_at))
    target[into] = block[out_of]
