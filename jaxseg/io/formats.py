"""Choosing a reader or a writer by a file's name.

A format is a module with `read(path, name, wanted) -> Image` and, if masks are written in it,
`write(path, pixels, like)`.
"""

import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.atomic import atomic
from jaxseg.display import by, printable
from jaxseg.errors import JaxsegError
from jaxseg.io.axes import Wanted
from jaxseg.io.image import DICOM_SUFFIXES, Image, is_dicom, reading
from jaxseg.lazy import Box, Lazy, Pixels

# Suffix: the format, and the suffix that its masks get.
_FORMATS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp"), ("picture", ".png")),
    **{end: ("tiff", end) for end in (".ome.tif", ".ome.tiff", ".tif", ".tiff")},
    **dict.fromkeys((".btf", ".tf8", ".svs", ".ndpi", ".qptiff"), ("tiff", ".tif")),
    **dict.fromkeys((".jp2", ".j2k", ".vrt"), ("gdal", ".tif")),
    **{end: ("nifti", end) for end in (".nii.gz", ".nii")},
    **dict.fromkeys((".nrrd", ".nhdr"), ("itk", ".nrrd")),
    **dict.fromkeys((".mha", ".mhd"), ("itk", ".mha")),
    **dict.fromkeys(DICOM_SUFFIXES, ("dicom", ".nii.gz")),
    **{end: ("zarr", end) for end in (".ome.zarr", ".zarr")},
    ".npy": ("npy", ".npy"),
}
_WRITTEN = tuple(dict.fromkeys(written for _, written in _FORMATS.values()))
_ZARR_FILES = ("zarr.json", ".zarray", ".zgroup")


def suffix(path: Path) -> str:
    """The known suffix of a name, in lower case, such as ".nii.gz". Empty if it has none."""
    return next((end for end in _FORMATS if path.name.lower().endswith(end)), "")


def stem(path: Path) -> str:
    """A name without its known suffix."""
    return path.name[: len(path.name) - len(suffix(path))]


def format_of(path: Path) -> str | None:
    """The name of the format that reads or writes `path`."""
    return _FORMATS[suffix(path)][0] if suffix(path) else None


def is_zarr(path: Path) -> bool:
    return path.is_dir() and any((path / name).exists() for name in _ZARR_FILES)


def mask_suffix(path: Path) -> str:
    """The suffix for the mask of `path`: its own, unless that format is lossy or only read."""
    return _FORMATS[suffix(path)][1] if suffix(path) else ".zarr" if is_zarr(path) else ".nii.gz"


def check_output_name(path: Path) -> None:
    if suffix(path) not in _WRITTEN:
        why = "JPEG would change its values" if suffix(path) in (".jpg", ".jpeg") else "no writer"
        raise JaxsegError(
            f"Cannot write {printable(path)}: {why}. End the name in one of {', '.join(_WRITTEN)}."
        )


def open_image(path: str | os.PathLike[str], wanted: Wanted) -> Image:
    """Read the header of an image file, a Zarr store or a folder that holds a DICOM series."""
    path, name = Path(path), printable(path)
    if not path.exists():
        raise JaxsegError(f"{name} does not exist.")
    with reading(name):
        kind = "zarr" if is_zarr(path) else format_of(path)
        if kind is None and (path.is_dir() or is_dicom(path)):
            kind = "dicom"
        if kind is None:
            raise JaxsegError(
                f"{name} is not an image that jaxseg reads. The names of those end in "
                f"{', '.join(_FORMATS)}."
            )
        image = _module(kind).read(path, name, wanted)
    return image.settled(wanted)


def stack_channels(images: list[Image]) -> Image:
    """One image whose channels are those of several files. Its geometry is the first one's."""
    first = images[0]
    for other in images[1:]:
        ours, theirs = ([image.spacing.get(a, 1) for a in "XYZ"] for image in (first, other))
        if other.shape != first.shape or not np.allclose(ours, theirs, rtol=1e-4):
            raise JaxsegError(
                f"{other.name} ({by(other.shape)}) is not on the same grid as {first.name} "
                f"({by(first.shape)}). The channels of a case need one size and one spacing."
            )
        directions = [i.affine[:3, :3] for i in (first, other) if i.affine is not None]
        if len(directions) == 2 and not np.allclose(
            directions[0], directions[1], rtol=1e-2, atol=1e-2
        ):
            raise JaxsegError(
                f"{other.name} is oriented differently from {first.name}. Register them first."
            )
    if len(images) == 1:
        return first
    own = "".join(axis for axis in first.axes if axis in "ZYX")

    def read(box: tuple[slice, ...]) -> np.ndarray:
        wanted = tuple(box[own.index(axis)] for axis in first.spatial_axes)
        return first.as_stored(np.concatenate([image.read(wanted) for image in images], -1))

    shape = [first.stored.shape[first.axes.index(axis)] for axis in own]
    stored = Lazy((*shape, sum(image.channels for image in images)), read)
    chunked = all(image.chunked for image in images)
    holed = [image for image in images if image.has_nodata]

    def valid(box: Box) -> np.ndarray:
        return ~np.any([image.read_with_gaps(box)[1] for image in holed], 0)  # type: ignore[arg-type]

    return replace(
        first,
        stored=stored,
        axes=own + "C",
        colours=None,
        alpha=False,
        chunked=chunked,
        nodata=None,
        valid=valid if holed else None,
        is_cut_out=False,
        levels=(),
    )


def read_mask(path: str | os.PathLike[str], spatial_dims: int, axes: str | None = None) -> Any:
    """A mask as `((z,) y, x, channels)`, with palette indices and colours as they are stored."""
    return open_image(path, Wanted(spatial_dims, 1, axes, slices=True)).read(raw=True)


def write_image(
    path: Path, pixels: Pixels, like: Image, *, overwrite: bool = False, nodata: float | None = None
) -> list[Path]:
    """Write `((z,) y, x, channels)` atomically, with the geometry of the image that it is of.

    Returns the output's files: its own, and any that place it on a map.
    """
    check_output_name(path)
    like = replace(like, nodata=nodata)
    is_map = format_of(path) in ("tiff", "picture")
    sidecars = like.place.sidecars(path) if like.place and is_map else {}
    with atomic(path, overwrite=overwrite) as temporary:
        # Libraries tell formats by lower-case suffixes, and some stumble on other letters.
        plain = temporary.with_name("output" + suffix(path))
        _module(_FORMATS[suffix(path)][0]).write(plain, pixels, like)
        plain.rename(temporary)
        for beside, data in sidecars.items():
            if not (beside.is_file() and beside.read_bytes() == data):
                with atomic(beside, overwrite=overwrite) as other:
                    other.write_bytes(data)
    return [path, *sidecars]


def _module(kind: str) -> Any:
    return import_module(f"jaxseg.io.{kind}")
