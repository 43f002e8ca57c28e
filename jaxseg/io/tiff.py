"""TIFF, BigTIFF, OME-TIFF and GeoTIFF, through tifffile, a few tiles at a time if need be."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from jaxseg.errors import JaxsegError, notice
from jaxseg.io.image import Box, Image, Lazy, Pixels, boxes, damaged, turned

_TILE = 512
_LARGEST_CHUNK = 2**24  # Values in one tile or strip, beyond which a box is not cheap to read.
_LETTERS = {"X": "X", "Y": "Y", "Z": "Z", "C": "C", "S": "C"}
# Pixel scale, tie points, transformation, the three GeoKey tags, and rational polynomials.
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_ORIENTATION = 274
_KIND = tifffile.PHOTOMETRIC


@contextmanager
def _opened(path: Path, name: str) -> Iterator[Any]:
    """tifffile logs that pages are missing and goes on, which would give the mask of a part."""
    thread, problems = threading.get_ident(), []

    def keep(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        is_loss = record.levelno >= logging.ERROR or "missing" in text or "failed to read" in text
        if record.thread == thread and is_loss and "TiffTag" not in text:
            problems.append(text.partition("> ")[2] or text)
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    logger.addFilter(keep)
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    finally:
        logger.removeFilter(keep)
    if problems:
        raise damaged(name, problems[0])


def read(path: Path, name: str) -> Image:
    with _opened(path, name) as file:
        series = _main_series(file, name)
        page, shape = series.keyframe, tuple(series.shape)
        axes = "".join(_LETTERS.get(letter, "?") for letter in series.axes)
        if series.kind == "shaped" and "Q" in series.axes and page.photometric != _KIND.RGB:
            axes = "?" * len(axes)  # A bare array, whose last two axes were taken for Y and X.
        pages = list(series)
        if any(one is None for one in pages):
            raise damaged(name, "some of its pages are missing")
        for one in pages:
            ends = np.add(one.dataoffsets, one.databytecounts)
            if ends.max() > one.parent.filehandle.size:
                raise damaged(name, "it ends before its pixels do")
        leading = len(shape) - len(page.shape)
        is_plain = shape[leading:] == page.shape and math.prod(shape[:leading]) == len(pages)
        is_plain = is_plain and all(one.parent is file for one in pages)
        chunked = is_plain and math.prod(page.chunks) <= _LARGEST_CHUNK
        part = _box_reader(path, shape, pages) if chunked else None
        spacing, unit = _spacing(file, page)
        header = {"tiff": _geometry_tags(page)}
        orientation = page.tags.valueof(_ORIENTATION)
        colours = _colours(page, name)
        whole = tuple(slice(0, size) for size in shape)

    def decode(box: Box) -> np.ndarray:
        if part and box != whole:
            return part(box)
        with _opened(path, name) as file:
            if file.series[0].shape == shape:
                return file.series[0].asarray()[box]
            return np.stack([one.asarray() for one in file.series])[box]

    image = Image(
        name,
        Lazy(shape, decode),
        series.dtype,
        axes,
        spacing=spacing,
        unit=unit,
        alpha=bool(page.extrasamples) and page.extrasamples[-1] > 0 and not colours,
        colours=colours,
        chunked=chunked,
        header=header,
    )
    return turned(image, orientation if "Y" in axes else None)


def _main_series(file: Any, name: str) -> Any:
    first, *others = file.series
    if others and all(one.shape == first.shape and len(one) == 1 for one in file.series):
        # A stack that was written one page at a time.
        pages, shape = [one[0] for one in file.series], (len(file.series), *first.shape)
        return tifffile.TiffPageSeries(pages, shape, first.dtype, "I" + first.axes)
    if others:
        notice(f"{name} holds {len(file.series)} images. Using the first, of shape {first.shape}.")
    return first


def _box_reader(path: Path, shape: tuple[int, ...], pages: list[Any]) -> Callable[[Box], Any]:
    """Decode only the tiles or strips that a box touches."""
    page = pages[0].keyframe
    decode, tables, leading = page.decode, page.jpegtables, len(shape) - len(page.shape)
    places = [(one.dataoffsets, one.databytecounts) for one in pages]
    # A page is held as (planes of samples, depth, rows, columns, samples of a pixel).
    full = page.shaped
    used = [i for i, size in enumerate(full) if size > 1 or i in (2, 3)]
    tile = (page.tiledepth, page.tilelength, page.tilewidth)
    chunk = (1, *(tile if page.is_tiled else (1, page.rowsperstrip, full[3])), full[4])
    grid = [-(-size // step) for size, step in zip(full, chunk, strict=True)]

    def read_box(box: Box) -> np.ndarray:
        inner = dict(zip(used, box[leading:], strict=True))
        cuts = [inner.get(i, slice(0, 1)) for i in range(len(full))]
        spans = [range(c.start // n, -(-c.stop // n)) for c, n in zip(cuts, chunk, strict=True)]
        numbers = np.arange(len(places)).reshape(shape[:leading])[box[:leading]].ravel()
        result = np.zeros((len(numbers), *(cut.stop - cut.start for cut in cuts)), page.dtype)
        with path.open("rb") as file:
            for (plane, number), at in itertools.product(
                zip(result, numbers, strict=True), itertools.product(*spans)
            ):
                index = int(np.ravel_multi_index(at, grid))
                offset, length = (column[index] for column in places[number])
                if offset and length:  # Otherwise the tile was never written, and is zeros.
                    file.seek(offset)
                    block = decode(file.read(length), index, jpegtables=tables)[0][None]
                    _paste(plane, [cut.start for cut in cuts], block, np.multiply(at, chunk))
        return result.reshape([cut.stop - cut.start for cut in box])

    return read_box


def _paste(target: np.ndarray, target_at: Any, block: np.ndarray, block_at: Any) -> None:
    low = np.maximum(target_at, block_at)
    high = np.minimum(np.add(target_at, target.shape), np.add(block_at, block.shape))
    into, out_of = (tuple(map(slice, low - at, high - at)) for at in (target_at, block_at))
    target[into] = block[out_of]


def _colours(page: Any, name: str) -> Callable[[np.ndarray], np.ndarray] | None:
    if page.photometric == _KIND.PALETTE and page.colormap is not None:
        table = page.colormap.T
        table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
        return lambda indices: table[indices[..., 0]]
    if page.photometric == _KIND.MINISWHITE and page.dtype.kind == "u":
        top = 2**page.bitspersample - 1
        return lambda pixels: top - pixels
    if page.photometric == _KIND.SEPARATED and page.dtype.kind == "u":
        return _ink_to_rgb
    is_jpeg = "JPEG" in getattr(page.compression, "name", "")
    if page.photometric in (_KIND.CIELAB, _KIND.CFA) or (
        page.photometric == _KIND.YCBCR and not is_jpeg
    ):
        raise JaxsegError(f"{name} stores {page.photometric.name} colours. Save it as RGB.")
    return None


def _ink_to_rgb(cmyk: np.ndarray) -> np.ndarray:
    top = np.iinfo(cmyk.dtype).max
    light = (top - cmyk).astype(np.float32)
    return np.rint(light[..., :3] * light[..., 3:4] / top).astype(cmyk.dtype)


def _spacing(file: Any, page: Any) -> tuple[dict[str, float], str | None]:
    """Only microscopes' spacings count. A plain resolution tag is usually 72 dots per inch."""
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        given = {} if pixels is None else pixels.attrib
        sizes = {a: float(given[key]) for a in "XYZ" if (key := f"PhysicalSize{a}") in given}
        return sizes, given.get("PhysicalSizeXUnit", "µm") if sizes else None
    imagej = file.imagej_metadata or {}
    if "unit" not in imagej:
        return {}, None
    sizes = {axis: 1 / dots for axis, dots in zip("XY", page.resolution, strict=True) if dots}
    unit = "µm" if imagej["unit"] in ("um", "micron", r"\u00B5m") else imagej["unit"]
    return {**sizes, "Z": float(imagej.get("spacing", 1))}, unit


def _geometry_tags(page: Any) -> dict[str, Any]:
    tags = [page.tags[code] for code in _GEO_TAGS if code in page.tags]
    extra = [
        (tag.code, tag.dtype, tag.count, tag.value.encode() if tag.dtype == 2 else tag.value, True)
        for tag in tags
    ]
    resolution = tuple(page.tags.valueof(name, (1, 1)) for name in ("XResolution", "YResolution"))
    if not all(isinstance(pair, tuple) and all(pair) for pair in resolution):
        return {"extratags": extra}
    return {"extratags": extra, "resolution": resolution, "resolutionunit": page.resolutionunit}


def write(path: Path, pixels: Pixels, like: Image) -> None:
    *spatial, channels = pixels.shape
    dtype = pixels[(slice(0, 1),) * len(spatial)].dtype
    is_rgb = channels == 3 and dtype == np.uint8
    metadata: dict[str, Any] = {"axes": like.spatial_axes + "S" * (channels > 1)}
    for axis in like.spatial_axes:
        if axis in like.spacing:
            metadata[f"PhysicalSize{axis}"] = like.spacing[axis]
            metadata[f"PhysicalSize{axis}Unit"] = like.unit or "µm"
    is_tiled = min(spatial[-2:]) > _TILE or not isinstance(pixels, np.ndarray)
    shape = tuple(spatial) if channels == 1 else pixels.shape
    tiles = (
        pixels[box].reshape(*(cut.stop - cut.start for cut in box[-2:]), -1)
        for box in boxes(spatial, (1, _TILE, _TILE)[-len(spatial) :])
    )
    tifffile.imwrite(
        path,
        tiles if is_tiled else np.reshape(pixels, shape),  # type: ignore[call-overload]
        shape=shape,
        dtype=dtype,
        tile=(_TILE, _TILE) if is_tiled else None,
        bigtiff=math.prod(shape) * dtype.itemsize > 2**31,
        ome=len(metadata) > 1 or ".ome." in path.name,
        photometric="rgb" if is_rgb else "minisblack",
        planarconfig="contig" if channels > 1 else None,
        compression="zlib",
        compressionargs={"level": 3},
        buffersize=2**25,
        metadata=metadata,
        **like.header.get("tiff", {}),
    )
