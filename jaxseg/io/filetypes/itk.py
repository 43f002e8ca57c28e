"""MetaImage, through SimpleITK. It has no field for a unit, and ITK's is the millimetre."""

from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from jaxseg._utils.lazy_array import Box, Lazy
from jaxseg.errors import JaxsegError
from jaxseg.io.axes import ReadRequest
from jaxseg.io.image import LPS_TO_RAS, Image

if TYPE_CHECKING:
    import SimpleITK


def library() -> ModuleType:
    """Import SimpleITK, which is optional. The NRRD and DICOM readers use it too."""
    try:
        import SimpleITK
    except ImportError:
        raise JaxsegError(
            "NRRD, MetaImage and some compressed DICOM files need SimpleITK: "
            "pip install 'jaxseg[medical]'"
        ) from None
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    return SimpleITK


def read(path: Path, name: str, wanted: ReadRequest) -> Image:
    sitk = library()
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size = reader.GetSize()
    affine = _affine(reader)
    spacing = reader.GetSpacing()
    shape = (*size, reader.GetNumberOfComponents())
    axes = "XYZ"[: len(size)] + "".join("-" if count == 1 else "C" for count in shape[3:][:-1])
    axes += "-" if shape[-1] == 1 else "C"

    def decode(box: Box) -> np.ndarray:
        array = sitk.GetArrayFromImage(reader.Execute()).reshape(*size[::-1], -1)
        return array.transpose(*reversed(range(len(size))), -1)[box]

    return Image(
        name,
        Lazy(shape, decode),
        sitk.GetArrayViewFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype,
        axes,
        "medical",
        affine=affine,
        spacing=dict(zip("XYZ", spacing, strict=False)),
        unit="mm",
    )


def _affine(header: "SimpleITK.ImageFileReader") -> np.ndarray:
    """Build the affine to RAS from ITK's directions, spacing and origin, which are in LPS."""
    full = header.GetDimension()
    rank = min(full, 3)
    affine = np.eye(4)
    directions = np.reshape(header.GetDirection(), (full, full)) * header.GetSpacing()
    affine[:rank, :rank] = directions[:rank, :rank]
    affine[:rank, 3] = header.GetOrigin()[:rank]
    return LPS_TO_RAS @ affine


def write(path: Path, pixels: np.ndarray, like: Image) -> None:
    sitk = library()
    rank = pixels.ndim - 1
    is_vector = pixels.shape[-1] > 1
    array = np.ascontiguousarray(pixels if is_vector else pixels[..., 0])
    volume = sitk.GetImageFromArray(array, isVector=is_vector)
    like = like.in_unit("mm")
    spacing = [like.spacing.get(axis, 1.0) for axis in "XYZ"[:rank]]
    volume.SetSpacing(spacing)
    if like.affine is not None:
        affine = LPS_TO_RAS @ like.affine
        volume.SetOrigin(affine[:rank, 3].tolist())
        volume.SetDirection((affine[:rank, :rank] / spacing).ravel().tolist())
    sitk.WriteImage(volume, str(path), useCompression=True)
