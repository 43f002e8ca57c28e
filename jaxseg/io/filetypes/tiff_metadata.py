"""What a TIFF's numbers stand for: the colours of its samples, and the size of its pixels."""

import re
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import TiffFile, TiffPage

from jaxseg._utils import lengths
from jaxseg.errors import JaxsegError
from jaxseg.io.image import COARSEST_MICROGRAPH

_KIND = tifffile.PHOTOMETRIC
_ASSOCIATED = tifffile.EXTRASAMPLE.ASSOCALPHA
_RESOLUTION_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "µm"}

# A size and its unit, for some of X, Y and Z.
_Sizes = dict[str, tuple[float, str | None]]


def has_alpha(page: TiffPage, channels: int) -> bool:
    """Whether the last sample is opacity. If the model takes that many `channels`, it is data.

    GDAL marks any fourth of four 8-bit bands as alpha, so the file's own word is not enough.
    """
    if channels == page.samplesperpixel and page.photometric != _KIND.PALETTE:
        return False
    if page.extrasamples:
        return page.extrasamples[-1] > 0
    return page.photometric == _KIND.RGB and page.samplesperpixel == 4


def needs_pillow(page: TiffPage) -> bool:
    """Whether the colours are in a space that tifffile does not turn into RGB."""
    is_decoded = re.search("JPEG|JP2", getattr(page.compression, "name", ""))
    return page.photometric == _KIND.CIELAB or (page.photometric == _KIND.YCBCR and not is_decoded)


def colours(file: TiffFile, page: TiffPage, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from stored samples to grey or RGB, followed by any further samples."""
    kind = page.photometric
    bits = page.bitspersample
    extra = tuple(page.extrasamples)
    if kind in (_KIND.CFA, _KIND.ICCLAB, _KIND.ITULAB, _KIND.LOGL, _KIND.LOGLUV):
        raise JaxsegError(f"{name} stores {_KIND(kind).name} colours. Save it as RGB.")
    # A microscope's values are intensities. A colour table or an inversion is only for display.
    if (file.is_imagej or file.is_ome) and (
        kind == _KIND.PALETTE or (kind == _KIND.MINISWHITE and bits != 1)
    ):
        kind = _KIND.MINISBLACK
    table = page.colormap if kind == _KIND.PALETTE else None
    if table is not None:
        table = (table.T >> 8 if table.max() > 255 else table.T).astype(np.uint8)
    colour_samples = page.samplesperpixel - len(extra)
    is_ink = kind == _KIND.SEPARATED and colour_samples == 4

    def shown(pixels: np.ndarray) -> np.ndarray:
        if table is not None:
            pixels = pixels.astype(np.uint8) if pixels.dtype.kind != "u" else pixels
            rest = pixels[..., 1:] >> 8 * (pixels.itemsize - 1)
            return np.concatenate([table[pixels[..., 0]], rest.astype(np.uint8)], -1)
        if pixels.dtype.kind == "u" and isinstance(bits, int) and bits < 8:
            pixels = (pixels * np.uint16(255) // (2**bits - 1)).astype(np.uint8)
        if extra[:1] == (_ASSOCIATED,):
            pixels = _unpremultiplied(pixels, colour_samples)
        if pixels.dtype.kind != "u" or not (is_ink or kind == _KIND.MINISWHITE):
            return pixels
        largest = 2 ** max(bits, 8) - 1
        count = pixels.shape[-1] - len(extra)
        light = largest - pixels[..., :count]
        if is_ink:
            light = np.rint(light[..., :3] * (light[..., 3:] / np.float32(largest))).astype(
                light.dtype
            )
        return np.concatenate([light, pixels[..., count:]], -1)

    return shown


def _unpremultiplied(pixels: np.ndarray, count: int) -> np.ndarray:
    """Undo the multiplication of the first `count` samples by the opacity that follows them."""
    is_integer = pixels.dtype.kind != "f"
    largest = np.iinfo(pixels.dtype).max if is_integer else 1
    opacity = pixels[..., count : count + 1]
    result = pixels.copy()
    straight = pixels[..., :count] * float(largest) / np.where(opacity > 0, opacity, largest)
    result[..., :count] = np.minimum(straight, largest) if is_integer else straight
    return result


def spacing(file: TiffFile, page: TiffPage, number: int) -> tuple[dict[str, float], str | None]:
    """The size of a pixel in the series of this index, and its unit: microns, as a rule."""
    if file.is_ome:
        return lengths.in_one_unit(_ome_sizes(file, number) or _slide_sizes(file, page), "µm")
    sizes = _imagej_sizes(file.imagej_metadata or {}, page) or _slide_sizes(file, page)
    # Fiji also holds scans and photographs, which people measure in the file's own unit.
    unit = sizes["X"][1] if "X" in sizes else None
    is_large = unit is not None and lengths.convert(1, unit, "µm") > 1
    return lengths.in_one_unit(sizes, unit if is_large else "µm")


def _ome_sizes(file: TiffFile, number: int) -> _Sizes:
    images = ElementTree.fromstring(file.ome_metadata or "").findall("{*}Image")
    if len(images) != len(file.series):  # tifffile leaves out those that have no pixels.
        title = file.series[number].name
        images = [image for image in images if image.get("Name", "") == title] or images
        number = sum(series.name == title for series in file.series[:number])
    pixels = images[number].find("{*}Pixels") if number < len(images) else None
    fields = {} if pixels is None else pixels.attrib
    return {
        axis: (float(fields[key]), lengths.unit_named(fields.get(f"{key}Unit", "µm")))
        for axis in "XYZ"
        if (key := f"PhysicalSize{axis}") in fields
    }


def _imagej_sizes(metadata: dict[str, Any], page: TiffPage) -> _Sizes:
    """Read the pixel size from ImageJ's metadata, which counts the resolution in its own unit."""
    if str(metadata.get("unit", "")).lower() in ("", "pixel", "pixels"):
        return {}
    sizes = {axis: 1 / dots for axis, dots in zip("XY", page.resolution, strict=True) if dots}
    if "spacing" in metadata or metadata.get("images", 1) > 1:  # Fiji leaves out a stack's 1.
        sizes["Z"] = abs(float(metadata.get("spacing", 1)))
    return {
        axis: (size, lengths.unit_named(metadata.get(f"{axis.lower()}unit", metadata["unit"])))
        for axis, size in sizes.items()
    }


def _slide_sizes(file: TiffFile, page: TiffPage) -> _Sizes:
    """Aperio writes the microns in its description. Other scanners use the resolution tags."""
    if file.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description)):
        return dict.fromkeys("XY", (float(match[1].replace(",", ".")), "µm"))
    unit = _RESOLUTION_UNITS.get(page.resolutionunit)
    if not (unit and all(page.resolution)):
        return {}
    sizes = [lengths.convert(1, unit, "µm") / dots for dots in page.resolution]
    # Larger pixels are a printer's, such as 72 dots an inch. So are a scanned page's, in inches.
    is_page = unit == "in" and not (page.is_tiled or file.is_ndpi)
    if is_page or max(sizes) >= COARSEST_MICROGRAPH:
        return {}
    return {axis: (size, "µm") for axis, size in zip("XY", sizes, strict=True)}
