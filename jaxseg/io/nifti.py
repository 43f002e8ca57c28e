"""NIfTI, through nibabel."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from jaxseg.io.image import Box, Image, Lazy

_UNITS = {"meter": "m", "mm": "mm", "micron": "µm"}
_GEOMETRY = (
    *("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "xyzt_units"),
    *("qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z"),
)


def read(path: Path, name: str) -> Image:
    volume: Any = nibabel.load(path, mmap=False)
    header, shape, dtype = volume.header, volume.shape, volume.get_data_dtype()
    # Channels lie along the fourth axis, or along the fifth as the standard has it.
    axes = "XYZ"[: len(shape)] + "".join("-" if size == 1 else "C" for size in shape[3:])
    if dtype.names:  # RGB voxels
        shape, axes, dtype = (*shape, len(dtype.names)), axes + "C", dtype[0]

    def decode(box: Box) -> np.ndarray:
        array = np.asanyarray(volume.dataobj)  # With the slope and intercept applied.
        if array.dtype.names:
            array = np.stack([array[colour] for colour in array.dtype.names], -1)
        return array[box].astype(np.float32) if array.dtype == np.float64 else array[box]

    return Image(
        name,
        Lazy(shape, decode),
        dtype,
        axes,
        "medical",
        affine=volume.affine,
        spacing=dict(zip("XYZ", map(float, header.get_zooms()), strict=False)),
        unit=_UNITS.get(header.get_xyzt_units()[0]),
        header={"nifti": header},
    )


def write(path: Path, pixels: np.ndarray, like: Image) -> None:
    array = pixels.transpose(*reversed(range(pixels.ndim - 1)), -1)
    if array.shape[-1] == 1:
        array = array[..., 0]
    elif array.ndim == 3:
        array = array[:, :, None]
    source = like.header.get("nifti")
    is_long = isinstance(source, nibabel.Nifti2Header) or max(array.shape) >= 2**15
    kind = nibabel.Nifti2Image if is_long else nibabel.Nifti1Image
    if source is None:
        scaling = np.diag([*(like.spacing.get(axis, 1.0) for axis in "XYZ"), 1])
        volume = kind(array, scaling if like.affine is None else like.affine)
        volume.header.set_xyzt_units({v: k for k, v in _UNITS.items()}.get(like.unit or ""))
    else:
        # Field by field, so that both forms stay as they were, and the scaling does not come along.
        volume = kind(array, None)
        for key in _GEOMETRY:
            volume.header[key] = source[key]
        volume.header["pixdim"][:4] = source["pixdim"][:4]
    nibabel.save(volume, path)
