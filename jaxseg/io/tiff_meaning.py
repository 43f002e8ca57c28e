"""What a TIFF's numbers stand for: the colours of its samples, and the size of its pixels."""

import re
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from jaxseg.errors import JaxsegError, notice

_KIND = tifffile.PHOTOMETRIC
_ASSOCIATED = tifffile.EXTRASAMPLE.ASSOCALPHA
_MICRONS = {
    **dict.fromkeys(("µm", "μm", "um", r"\u00b5m", "micron", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("å", r"\u00c5", "angstrom"), 1e-4),
    **{"pm": 1e-6, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25400.0, "inch": 25400.0},
}
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
# Microns. Larger pixels in a resolution tag are a printer's, such as 72 dots per inch.
_COARSEST_SLIDE = 20


def has_alpha(page: Any) -> bool:
    if page.extrasamples:
        return page.extrasamples[-1] > 0
    return page.photometric == _KIND.RGB and page.samplesperpixel == 4


def needs_pillow(page: Any) -> bool:
    """Whether the colours are in a space that tifffile does not turn into RGB."""
    is_decoded = re.search("JPEG|JP2", getattr(page.compression, "name", ""))
    return page.photometric == _KIND.CIELAB or (page.photometric == _KIND.YCBCR and not is_decoded)


def colours(file: Any, page: Any, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """From stored samples to grey or RGB, followed by any further samples."""
    kind, bits, extra = page.photometric, page.bitspersample, tuple(page.extrasamples)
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
    own = page.samplesperpixel - len(extra)
    is_ink = kind == _KIND.SEPARATED and own == 4

    def shown(pixels: np.ndarray) -> np.ndarray:
        if table is not None:
            pixels = pixels.astype(np.uint8) if pixels.dtype.kind != "u" else pixels
            rest = pixels[..., 1:] >> 8 * (pixels.itemsize - 1)
            return np.concatenate([table[pixels[..., 0]], rest.astype(np.uint8)], -1)
        if pixels.dtype.kind == "u" and isinstance(bits, int) and bits < 8:
            pixels = (pixels * np.uint16(255) // (2**bits - 1)).astype(np.uint8)
        if extra[:1] == (_ASSOCIATED,):
            pixels = _straight(pixels, own)
        if pixels.dtype.kind != "u" or not (is_ink or kind == _KIND.MINISWHITE):
            return pixels
        top, count = 2 ** max(bits, 8) - 1, pixels.shape[-1] - len(extra)
        light = top - pixels[..., :count]
        if is_ink:
            light = np.rint(light[..., :3] * (light[..., 3:] / np.float32(top))).astype(light.dtype)
        return np.concatenate([light, pixels[..., count:]], -1)

    return shown


def _straight(pixels: np.ndarray, count: int) -> np.ndarray:
    """Undo the multiplication of the first `count` samples by the opacity that follows them."""
    is_whole = pixels.dtype.kind != "f"
    top = np.iinfo(pixels.dtype).max if is_whole else 1
    opacity, result = pixels[..., count : count + 1], pixels.copy()
    straight = pixels[..., :count] * float(top) / np.where(opacity > 0, opacity, top)
    result[..., :count] = np.minimum(straight, top) if is_whole else straight
    return result


def spacing(file: Any, page: Any) -> tuple[dict[str, float], str | None]:
    """The size of a pixel along each axis for which the file gives it, and their one unit."""
    if file.is_ome:
        return _in_microns(_ome_sizes(file.ome_metadata) or _slide_sizes(file, page))
    sizes = _imagej_sizes(file.imagej_metadata or {}, page) or _slide_sizes(file, page)
    # Fiji also holds scans and photographs, which people measure in the file's own unit.
    unit = sizes["X"][1] if file.is_imagej and "X" in sizes else "µm"
    if _microns(unit) is not None and _microns(unit) <= 1:  # type: ignore[operator]
        return _in_microns(sizes)
    return {
        axis: size * (_microns(own) or 1) / (_microns(unit) or 1)
        for axis, (size, own) in sizes.items()
    }, unit


def _microns(unit: str) -> float | None:
    return _MICRONS.get(unit.lower()) or _MICRONS.get(unit.lower().removesuffix("s"))


def _in_microns(sizes: dict[str, tuple[float, str]]) -> tuple[dict[str, float], str | None]:
    factors = {axis: _microns(unit) for axis, (size, unit) in sizes.items() if 0 < size < np.inf}
    found = {axis: sizes[axis][0] * factor for axis, factor in factors.items() if factor}
    if factors.get("X") not in (1, None):
        notice(f"Taking a spacing in {sizes['X'][1]} to microns, which is the unit of --spacing.")
    return found, "µm" if found else None


def _ome_sizes(xml: str) -> dict[str, tuple[float, str]]:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    given = {} if pixels is None else pixels.attrib
    return {
        axis: (float(given[key]), given.get(f"{key}Unit", "µm"))
        for axis in "XYZ"
        if (key := f"PhysicalSize{axis}") in given
    }


def _imagej_sizes(metadata: dict[str, Any], page: Any) -> dict[str, tuple[float, str]]:
    if str(metadata.get("unit", "")).lower() in ("", "pixel", "pixels"):
        return {}
    sizes = {axis: 1 / dots for axis, dots in zip("XY", page.resolution, strict=True) if dots}
    sizes["Z"] = abs(float(metadata.get("spacing", 1)))
    return {
        axis: (size, str(metadata.get(f"{axis.lower()}unit", metadata["unit"])))
        for axis, size in sizes.items()
    }


def _slide_sizes(file: Any, page: Any) -> dict[str, tuple[float, str]]:
    """Aperio writes the microns in its description. Other scanners use the resolution tags."""
    if file.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description)):
        return dict.fromkeys("XY", (float(match[1].replace(",", ".")), "µm"))
    unit = _RESOLUTION_UNITS.get(page.resolutionunit)
    if not (unit and all(page.resolution) and (page.is_tiled or file.is_ndpi)):
        return {}
    sizes = [_MICRONS[unit] / dots for dots in page.resolution]
    if max(sizes) >= _COARSEST_SLIDE:
        return {}
    return {axis: (size, "µm") for axis, size in zip("XY", sizes, strict=True)}
