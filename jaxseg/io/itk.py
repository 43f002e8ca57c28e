"""NRRD, MetaImage and DICOM, through SimpleITK."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxseg.display import printable
from jaxseg.errors import JaxsegError
from jaxseg.io.formats import is_dicom, suffix
from jaxseg.io.image import Box, Image, Lazy, damaged

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_READERS = {".nrrd": "Nrrd", ".nhdr": "Nrrd", ".mha": "Meta", ".mhd": "Meta"}


def _library() -> Any:
    try:
        import SimpleITK
    except ImportError:
        raise JaxsegError(
            "NRRD, MetaImage and DICOM files need SimpleITK: pip install 'jaxseg[medical]'"
        ) from None
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    return SimpleITK


def series(folder: Path) -> list[list[Path]]:
    """The DICOM series in a folder, each with its files in order."""
    reader = _library().ImageSeriesReader
    found = reader.GetGDCMSeriesIDs(str(folder))
    return [[Path(f) for f in reader.GetGDCMSeriesFileNames(str(folder), one)] for one in found]


def read(path: Path, name: str) -> Image:
    sitk = _library()
    files = _slices(path, name) if path.is_dir() else [path]
    first = _header(files[0])
    size, affine, spacing = list(first.GetSize()), _affine(first), list(first.GetSpacing())
    reader = first
    if len(files) > 1:
        if size[2] > 1:
            raise JaxsegError(f"{name} holds several volumes. Give its files one by one.")
        step = _slice_step(name, [first, *map(_header, files[1:])])
        size[2], spacing[2] = len(files), float(np.linalg.norm(step))
        affine[:3, 2] = _LPS_TO_RAS[:3, :3] @ step
        reader = sitk.ImageSeriesReader()
        reader.SetFileNames([str(file) for file in files])
    shape = (*size, first.GetNumberOfComponents())
    axes = "XYZ"[: len(size)] + "".join("-" if count == 1 else "C" for count in shape[3:][:-1])
    axes += "-" if shape[-1] == 1 else "C"

    def decode(box: Box) -> np.ndarray:
        array = sitk.GetArrayFromImage(reader.Execute()).reshape(*size[::-1], -1)
        return array.transpose(*reversed(range(len(size))), -1)[box]

    return Image(
        name,
        Lazy(shape, decode),
        sitk.GetArrayViewFromImage(sitk.Image([1, 1], first.GetPixelID())).dtype,
        axes,
        "medical",
        affine=affine,
        spacing=dict(zip("XYZ", spacing, strict=False)),
        unit="mm",
    )


def _header(path: Path) -> Any:
    reader = _library().ImageFileReader()
    reader.SetImageIO(_READERS.get(suffix(path), "GDCM") + "ImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _slices(folder: Path, name: str) -> list[Path]:
    found = series(folder)
    if len(found) != 1:
        raise JaxsegError(f"{name} holds {len(found)} DICOM series. Give a folder that holds one.")
    used = {file.name for file in found[0]}
    for file in sorted(folder.iterdir()):
        if file.name not in used and not file.name.startswith(".") and is_dicom(file):
            raise damaged(printable(file), "it is not a slice of the series beside it")
    return found[0]


def _slice_step(name: str, headers: list[Any]) -> np.ndarray:
    """From one slice to the next, in LPS. ITK itself would squeeze a gap shut."""
    steps = np.diff([header.GetOrigin() for header in headers], axis=0)
    step = steps.mean(0)
    if not abs(steps - step).max() < 0.1 * np.linalg.norm(step):
        gaps = np.linalg.norm(steps, axis=1)
        raise JaxsegError(
            f"The slices of {name} are {gaps.min():g} to {gaps.max():g} mm apart, so some are "
            "missing or repeated. Export the series again, or resample it to NIfTI."
        )
    return step


def _affine(header: Any) -> np.ndarray:
    full = header.GetDimension()
    rank, affine = min(full, 3), np.eye(4)
    directions = np.reshape(header.GetDirection(), (full, full)) * header.GetSpacing()
    affine[:rank, :rank], affine[:rank, 3] = directions[:rank, :rank], header.GetOrigin()[:rank]
    return _LPS_TO_RAS @ affine


def write(path: Path, pixels: np.ndarray, like: Image) -> None:
    sitk, rank, is_vector = _library(), pixels.ndim - 1, pixels.shape[-1] > 1
    array = np.ascontiguousarray(pixels if is_vector else pixels[..., 0])
    volume = sitk.GetImageFromArray(array, isVector=is_vector)
    spacing = [like.spacing.get(axis, 1.0) for axis in "XYZ"[:rank]]
    volume.SetSpacing(spacing)
    if like.affine is not None:
        affine = _LPS_TO_RAS @ like.affine
        volume.SetOrigin(affine[:rank, 3].tolist())
        volume.SetDirection((affine[:rank, :rank] / spacing).ravel().tolist())
    sitk.WriteImage(volume, str(path), useCompression=True)
