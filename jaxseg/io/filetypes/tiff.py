"""TIFF, OME-TIFF, GeoTIFF and slides, through tifffile, a few tiles at a time if need be."""

import logging
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from jaxseg._utils.formatting import printable
from jaxseg._utils.lazy_array import Box, Lazy, whole_box
from jaxseg.errors import JaxsegError, notice
from jaxseg.io import georeference
from jaxseg.io.axes import Wanted
from jaxseg.io.failures import damaged, missing_codec
from jaxseg.io.filetypes import picture, slide, tiff_metadata
from jaxseg.io.filetypes.tiff_tiles import box_reader
from jaxseg.io.filetypes.tiff_writer import write
from jaxseg.io.image import Image
from jaxseg.io.orientation import turned
from jaxseg.io.series import Entry, at_position, is_associated_name, with_associated

__all__ = ["entries", "write"]

_LARGEST_CHUNK = 2**24  # Values in one tile or strip, beyond which a box is not cheap to read.
_LETTERS = {"X": "X", "Y": "Y", "Z": "Z", "T": "T", "C": "C", "S": "C"}
_POSITIONS = "RPM"  # tifffile's letters for regions, positions and the tiles of a mosaic.


@contextmanager
def _opened(path: Path, name: str) -> Iterator[Any]:
    """tifffile logs that pages are missing and goes on, which would give the mask of a part."""
    thread = threading.get_ident()
    problems = []

    def keep(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        is_loss = record.levelno >= logging.ERROR or "missing" in text or "failed to read" in text
        if record.thread == thread and is_loss and "TiffTag" not in text:
            problems.append(text.partition("> ")[2] or text)
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    logger.addFilter(keep)
    try:
        file: Any
        with tifffile.TiffFile(path) as file:
            if _has_stale_shape(file):
                file.is_shaped = False
            yield file
    finally:
        logger.removeFilter(keep)
    if problems and (absent := re.search(r"failed to read '(.+?)'.*FileNotFound", problems[0])):
        raise JaxsegError(
            f"{name} keeps some of its planes in {printable(absent[1])}, which is missing. Put "
            "that beside it."
        )
    if problems:
        raise damaged(name, problems[0])


def _has_stale_shape(file: Any) -> bool:
    """GDAL keeps tifffile's note of a shape as it adds overviews or a mask, which that omits."""
    if not (file.is_shaped and file.pages.is_multipage):
        return False
    second = file.pages[1].aspage()
    return bool(second.subfiletype) and not second.is_shaped


def entries(path: Path, name: str, wanted: Wanted) -> list[Entry]:
    with _opened(path, name) as file:
        if not file.series:
            raise damaged(name, "it holds no picture")
        if _needs_openslide(file):
            return [Entry(partial(slide.read, path, name, wanted), description="a whole slide")]
        pictures = _pictures(file)
        images = with_associated(
            [
                Entry.of(partial(_read, path, name, wanted, number), one.shape, _title(one))
                for number, one in pictures.items()
            ]
        )
        if _is_stack(file, list(pictures.values())):
            return [Entry.of(partial(_read, path, name, wanted, None), file.series[0].shape)]
        pairs = zip(images, pictures.values(), strict=True)
        return [each for entry, one in pairs for each in _positions(entry, one)]


def _needs_openslide(file: Any) -> bool:
    """Philips, Ventana, Trestle and Leica say outside TIFF's own tags where their tiles lie."""
    page = file.pages.first
    if file.is_scn:  # OpenSlide would leave out a fluorescence scan.
        return ">fluorescence<" not in page.description
    is_ventanas = "iScan" in str(page.tags.valueof("XMP", ""))[:4096]
    is_trestles = page.software.startswith("MedScan") and page.is_tiled
    return not file.is_ome and (file.is_philips or is_ventanas or is_trestles)


def _pictures(file: Any) -> dict[int, Any]:
    """The series by their indices, without GDAL's masks and the reduced copies of others."""

    def is_copy(one: Any) -> bool:
        page = one.keyframe
        is_reduced = page.is_reduced or page.is_subifd
        return page.is_mask or (is_reduced and not is_associated_name(_title(one)))

    pictures = {number: one for number, one in enumerate(file.series) if not is_copy(one)}
    # Each file of an OME dataset describes all of its images, and may hold only some.
    own = {
        n: one
        for n, one in pictures.items()
        if any(getattr(p, "parent", None) is file for p in one)
    }
    if own and len(own) < len(pictures):
        notice("An OME-TIFF names further images in other files. To read them, give their folder.")
    return own or pictures or {0: file.series[0]}


def _title(series: Any) -> str:
    page = series.keyframe
    is_word = page.description.replace(" ", "").isalpha() and len(page.description) < 40
    return series.name or str(page.tags.valueof("PageName", page.description if is_word else ""))


def _is_stack(file: Any, pictures: list[Any]) -> bool:
    """Whether they are slices that were written one page at a time. OME would have said so."""
    first = pictures[0]
    forms = {(one.shape, one.dtype, len(one), one.name, len(one.levels)) for one in pictures}
    is_plain = first.kind in ("shaped", "generic") and not file.is_ome
    is_alike = forms == {(first.shape, first.dtype, 1, first.name, 1)}
    return is_plain and is_alike and len(pictures) > 1


def _positions(entry: Entry, series: Any) -> Iterator[Entry]:
    """Micro-Manager and Zeiss keep stage positions along axes of one array."""
    axes = [axis for axis, letter in enumerate(series.axes) if letter in _POSITIONS]
    shape = [size for axis, size in enumerate(series.shape) if axis not in axes]

    def open_at(indices: tuple[int, ...]) -> Image:
        return at_position(entry.open(), dict(zip(axes, indices, strict=True)))

    if not axes:
        yield entry
        return
    for number, indices in enumerate(np.ndindex(*(series.shape[axis] for axis in axes)), 1):
        yield Entry.of(partial(open_at, indices), shape, f"position {number}")


def _read(path: Path, name: str, wanted: Wanted, number: int | None) -> Image:
    """The series of this index, or with None all of them as a stack."""

    def numbered(file: Any) -> Any:
        return file.series[number]

    locate = _joined if number is None else numbered
    with _opened(path, name) as file:
        series = locate(file)
        page = series.keyframe
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise missing_codec(name, getattr(page.compression, "name", str(page.compression)))
        notes = georeference.find(path, "GTiff", {tag.code for tag in page.tags})
        spacing, unit = tiff_metadata.spacing(file, page, number or 0)
        is_slide = file.is_svs or file.is_ndpi or len(series.levels) > 1
        facts: dict[str, Any] = {
            "spacing": spacing,
            "unit": unit,
            "place": notes.place,
            "scaling": notes.scaling,
            "header": {"resolution": _resolution(page), "pyramid": is_slide},
            "is_lossy": page.compression in (6, 7),  # Old and new JPEG.
        }
        if tiff_metadata.needs_pillow(page) and not wanted.stored and len(series) == 1:
            if number:
                raise JaxsegError(
                    f"{name} stores {page.photometric.name} colours, which are read only in a "
                    "file's first image. Save it as RGB."
                )
            return replace(picture.read(path, name, wanted), **facts)
        axes = "".join(_LETTERS.get(letter, "?") for letter in series.axes)
        if (
            series.kind == "shaped"
            and "Q" in series.axes
            and page.photometric != tifffile.PHOTOMETRIC.RGB
        ):
            axes = "?" * len(axes)  # A bare array, whose last two axes were taken for Y and X.
        nodata = _nodata(page, notes)
        # A scanner leaves out tiles of empty glass, which is white.
        is_bright = page.samplesperpixel == 3 and page.dtype == np.uint8 and page.is_tiled
        has_glass = is_bright and (is_slide or spacing) and not notes.place and nodata is None
        blank = 255 if has_glass else None
        stored, chunked = _pixels(path, name, series, locate, blank)
        if not wanted.stored and _pages_differ(series):
            shown = np.stack([_shown(file, one.aspage(), name) for one in series])
            return Image(name, shown, shown.dtype, "?YXC", **facts)
        masks = _masks(path, name, file)
        image = Image(
            name,
            stored,
            series.dtype,
            axes,
            alpha=tiff_metadata.has_alpha(page, wanted.channels),
            colours=np.asarray if wanted.stored else tiff_metadata.colours(file, page, name),
            chunked=chunked,
            nodata=nodata,
            valid=masks.get((page.imagelength, page.imagewidth)),
            **facts,
        )
        levels = []
        for index, level in enumerate(series.levels[1:], 1):
            stored, chunked = _pixels(
                path, name, level, lambda f, i=index: locate(f).levels[i], blank
            )
            valid = masks.get((level.keyframe.imagelength, level.keyframe.imagewidth))
            if level.axes == series.axes:
                levels.append(replace(image.reduced(stored, valid), chunked=chunked))
        orientation = page.tags.valueof("Orientation")
    image = replace(image, levels=tuple(levels))
    # GDAL and nnU-Net do not turn a picture.
    is_as_stored = "Y" not in axes or image.place or image.valid or wanted.stored
    return image if is_as_stored else turned(image, orientation)


def _joined(file: Any) -> Any:
    """A stack that was written one page at a time."""
    pictures = list(_pictures(file).values())
    first = pictures[0]
    shape = (len(pictures), *first.shape)
    return tifffile.TiffPageSeries(
        [one[0] for one in pictures], shape, first.dtype, "I" + first.axes
    )


def _pages_differ(series: Any) -> bool:
    """Whether each page of a plain stack needs colours of its own, as palettes may."""
    first = series.keyframe
    kinds = tifffile.PHOTOMETRIC
    if first.parent.is_imagej or first.parent.is_ome or len(series) == 1:
        return False
    if any(one.keyframe.photometric != first.photometric for one in series):
        return True
    tables = (one.aspage().colormap for one in series if first.photometric == kinds.PALETTE)
    return not all(np.array_equal(table, first.colormap) for table in tables)


def _shown(file: Any, page: Any, name: str) -> np.ndarray:
    axes = page.axes.replace("S", "C")
    colours = tiff_metadata.colours(file, page, name)
    return Image(name, page.asarray(), page.dtype, axes, colours=colours).read()


def _pixels(
    path: Path, name: str, series: Any, locate: Callable[..., Any], blank: int | None
) -> tuple[Lazy, bool]:
    """A series' samples, and whether a box of them is cheap to read. Absent tiles are `blank`."""
    page = series.keyframe
    shape = tuple(series.shape)
    pages = list(series)
    if any(one is None for one in pages):
        raise damaged(name, "some of its pages are missing")
    for one in pages:
        # Some writers overstate the length of a strip that is not compressed.
        lengths = np.minimum(one.databytecounts, page.nbytes if page.compression == 1 else 2**62)
        if np.add(one.dataoffsets, lengths).max() > one.parent.filehandle.size:
            raise damaged(name, "it ends before its pixels do")
    leading = len(shape) - len(page.shape)
    is_plain = shape[leading:] == page.shape and math.prod(shape[:leading]) == len(pages)
    is_plain = is_plain and all(one.parent is page.parent for one in pages)
    is_plain = is_plain and all(one.keyframe.hash == page.hash for one in pages)
    chunked = is_plain and math.prod(page.chunks) <= _LARGEST_CHUNK
    part = box_reader(page.parent.filehandle.path, shape, pages, blank) if chunked else None
    has_blanks = blank is not None and not all(all(one.databytecounts) for one in pages)
    whole = whole_box(shape)

    def decode(box: Box) -> np.ndarray:
        if part and (box != whole or has_blanks):
            return part(box)
        with _opened(path, name) as file:
            if locate is _joined:  # Its pages may each be stored in their own way.
                return np.stack([one.asarray() for one in _pictures(file).values()])[box]
            return locate(file).asarray()[box]

    return Lazy(shape, decode), chunked


def _masks(path: Path, name: str, file: Any) -> dict[tuple[int, ...], Callable[[Box], Any]]:
    """For each size that has one, GDAL's mask of valid pixels: in the file, or else beside it."""
    found = [level for one in file.series[1:] if one.keyframe.is_mask for level in one.levels]
    readers = {one.shape: box_reader(path, one.shape, list(one)) for one in found}
    if not found and (beside := path.with_name(path.name + ".msk")).is_file():
        with _opened(beside, name) as other:
            levels = other.series[0].levels
            readers = {one.shape: box_reader(beside, one.shape, list(one)) for one in levels}
    return readers


def _nodata(page: Any, notes: georeference.Notes) -> float | None:
    text = str(page.tags.valueof("GDAL_NODATA", "")).strip()
    return float(text.replace(",", ".")) if text else notes.nodata


def _resolution(page: Any) -> dict[str, Any]:
    resolution = tuple(page.tags.valueof(name, (1, 1)) for name in ("XResolution", "YResolution"))
    if not all(isinstance(pair, tuple) and len(pair) == 2 and all(pair) for pair in resolution):
        return {}
    return {"resolution": resolution, "resolutionunit": page.resolutionunit}
