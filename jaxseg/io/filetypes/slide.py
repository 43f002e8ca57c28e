"""The microscope slides that are more than a plain TIFF, through OpenSlide.

Their tiles may overlap, be missing, or lie in several files. Where there are none, there is glass.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image as Pillow

from jaxseg._utils import lengths
from jaxseg._utils.formatting import printable
from jaxseg._utils.lazy_array import Box, Lazy, boxes
from jaxseg.errors import JaxsegError
from jaxseg.io.axes import ReadRequest
from jaxseg.io.image import Image

if TYPE_CHECKING:
    from openslide import OpenSlide

_LARGEST_REGION = 4000  # Pixels a side. OpenSlide cuts larger ones itself, and not between pixels.
_LONGEST_LEAD = 64  # How many pixels earlier a read may start. See `_start`.


def _library(name: str) -> ModuleType:
    try:
        import openslide
    except (ImportError, OSError):
        raise JaxsegError(
            f"{name} is a slide that needs OpenSlide: pip install 'jaxseg[slides]'"
        ) from None
    return openslide


def read(path: Path, name: str, wanted: ReadRequest) -> Image:
    openslide = _library(name)
    try:
        slide = openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        raise JaxsegError(
            f"OpenSlide cannot open the slide {name} ({printable(error)}). Check that all of its "
            "files are there. If they are, convert it to OME-TIFF, as with bfconvert."
        ) from None
    properties = slide.properties
    sizes = {axis: float(properties.get(f"openslide.mpp-{axis.lower()}", 0)) for axis in "XY"}
    spacing, unit = lengths.in_one_unit({axis: (size, "µm") for axis, size in sizes.items()})
    glass = "#" + properties.get("openslide.background-color", "ffffff")
    finest, *coarser = (
        Lazy((height, width, 3), partial(_region, slide, level, glass))
        for level, (width, height) in enumerate(slide.level_dimensions)
    )
    image = Image(
        name,
        finest,
        np.dtype(np.uint8),
        "YXC",
        spacing=spacing,
        unit=unit,
        chunked=True,
        header={"pyramid": True},
    )
    return replace(image, levels=tuple(image.reduced(level, None) for level in coarser))


def _region(slide: "OpenSlide", level: int, glass: str, box: Box) -> np.ndarray:
    """Read a box of one level as RGB, with the colour `glass` where there are no tiles."""
    rows, columns, colours = box
    step = slide.level_downsamples[level]
    result = np.empty((rows.stop - rows.start, columns.stop - columns.start, 3), np.uint8)
    for part in boxes(result.shape[:2], (_LARGEST_REGION,) * 2):
        height, width = result[part].shape[:2]
        top, above = _start(rows.start + part[0].start, step)
        left, before = _start(columns.start + part[1].start, step)
        tiles = slide.read_region((left, top), level, (before + width, above + height))
        picture = Pillow.new("RGB", tiles.size, glass)
        picture.paste(tiles, mask=tiles)
        result[part] = np.asarray(picture)[above:, before:]
    return result[..., colours]


def _start(index: int, step: float) -> tuple[int, int]:
    """Where to start, in pixels of the finest level, and how many of this level's to skip.

    OpenSlide interpolates if that is between two of this level's pixels, which would make them
    depend on the box. So reading starts a little earlier, where the two grids agree best.
    """
    starts = (index - np.arange(min(index, _LONGEST_LEAD) + 1)) * step
    lead = int(abs(starts - starts.round()).argmin())
    return round(starts[lead]), lead


def source_files(path: Path) -> list[Path]:
    """MIRAX keeps its pixels in a folder of the same name, and Hamamatsu in files beside it."""
    names = {path.stem} if path.suffix.lower() == ".mrxs" else set()
    if path.suffix.lower() in (".vms", ".vmu"):
        lines = path.read_text("utf-8", "replace").splitlines()
        names = {line.partition("=")[2].strip() for line in lines}
    return [path, *(other for other in sorted(path.parent.iterdir()) if other.name in names)]
