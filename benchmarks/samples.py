"""Read other projects' sample files, and compare values and geometry with their own libraries.

    python -m benchmarks.samples FOLDER [FOLDER ...]

DICOM is compared with pydicom (or with SimpleITK, where pydicom has no decoder), NIfTI with
nibabel, a folder called rasterio with rasterio, and other TIFFs with Pillow. Prints each file that
is not read the same, and the counts.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pydicom
import rasterio
import rasterio.warp
import SimpleITK
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image as Pillow

from jaxseg.errors import JaxsegError
from jaxseg.io import Image, formats, open_image, write_image
from jaxseg.io.axes import Reading, Wanted


class NoReference(Exception):
    """The sample's own library cannot read it."""


def theirs(read: Any) -> Any:
    try:
        return read()
    except Exception as error:
        raise NoReference from error


def dicom_values(path: Path, dataset: Any) -> np.ndarray:
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    try:
        stored = dataset.pixel_array
    except Exception:
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(stored, dataset) >> 8 * (stored.itemsize == 1)
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # As ITK, on purpose.
        stored = 2**dataset.BitsStored - 1 - stored
    shared = dataset.get("SharedFunctionalGroupsSequence", [{}])[0]
    rescale = shared.get("PixelValueTransformationSequence", [dataset])[0]
    return pydicom.pixels.apply_modality_lut(stored, rescale)


def check_dicom(path: Path, image: Image) -> None:
    dataset = pydicom.dcmread(path, force=True)
    values = theirs(lambda: dicom_values(path, dataset))
    ours = image.read()
    values = values.reshape(ours.shape)
    own = dataset.get("PerFrameFunctionalGroupsSequence") or [{}]
    places = [frame.get("PlanePositionSequence", [dataset])[0] for frame in own[: len(ours)]]
    shared = dataset.get("SharedFunctionalGroupsSequence", [{}])[0]
    affine = np.diag([-1, -1, 1, 1]) @ image.affine
    for index, place in enumerate(places):  # Each frame must lie where its header says.
        if position := place.get("ImagePositionPatient"):
            at = np.linalg.solve(affine, [*position, 1])[:3]
            assert_allclose(at, (0, 0, round(at[2])), atol=1e-2)
            assert_allclose(ours[round(at[2])], values[index], rtol=1e-6)
    if len(places) == 1:
        assert_allclose(ours, values, rtol=1e-6)
    spacing = shared.get("PixelMeasuresSequence", [dataset])[0].get("PixelSpacing")
    cosines = shared.get("PlaneOrientationSequence", [dataset])[0].get("ImageOrientationPatient")
    if spacing and all(spacing):
        steps = np.reshape(cosines or (1, 0, 0, 0, 1, 0), (2, 3)).T * spacing[::-1]
        assert_allclose(affine[:3, :2], steps, atol=1e-6)


def check_nifti(path: Path, image: Image) -> None:
    volume = nibabel.load(path)
    values = np.nan_to_num(theirs(volume.get_fdata))
    assert_allclose(image.as_stored(image.read()), values.reshape(*values.shape[:3], -1), rtol=1e-6)
    assert_array_equal(image.affine, volume.affine)


def check_map(path: Path, image: Image) -> None:
    pixels, gaps = image.read_with_gaps(raw=True)
    with theirs(lambda: rasterio.open(path)) as source, tempfile.TemporaryDirectory() as folder:
        values, valid = np.moveaxis(theirs(source.read), 0, -1), source.dataset_mask() > 0
        assert_array_equal(True if gaps is None else ~gaps, valid)
        # JPEG decoders may smooth subsampled colour differently.
        assert (
            abs(pixels[valid] - values[valid].astype(float)).sum() <= image.is_lossy * valid.sum()
        )
        write_image(Path(folder, "mask.tif"), np.zeros((*image.shape, 1), np.uint8), image)
        with rasterio.open(Path(folder, "mask.tif")) as mask:
            assert_allclose(mask.transform, source.transform, rtol=1e-9)
            ours, wanted = (one.crs or one.gcps[1] for one in (mask, source))
            if ours != wanted:  # GeoTIFF may word the same system differently.
                assert_allclose(rasterio.warp.transform(wanted, ours, [9], [8]), [[9], [8]])
            assert len(mask.gcps[0]) == len(source.gcps[0])
            assert bool(mask.rpcs) == bool(source.rpcs)


def pillow_values(path: Path, frame: int) -> np.ndarray:
    with path.open("rb") as file, Pillow.open(file) as picture:
        picture.seek(frame)
        shown = {"1": "L", "P": "RGB", "PA": "RGBA", "CMYK": "RGB", "LAB": "RGB"}
        return np.atleast_3d(picture.convert(shown.get(picture.mode, picture.mode)))


def check_picture(path: Path, image: Image) -> None:
    frames = image.read() if len(image.shape) == 3 else image.read()[None]
    with tifffile.TiffFile(path) as file:
        numbers = [page.index for page in file.series[0]]
    for number, ours in zip(numbers if numbers[1:] else range(len(frames)), frames, strict=True):
        try:
            values = pillow_values(path, number)
        except OSError:
            values = theirs(lambda: tifffile.imread(path))
        if values.dtype == np.uint8 and ours.dtype != np.uint8:  # Pillow has fewer types.
            ours = (ours >> 8 * (ours.itemsize - 1)).astype(np.uint8)
        ours = ours[..., : values.shape[-1]]  # Pillow drops bands that have no meaning.
        is_rounded = image.is_lossy or image.dtype.itemsize > values.itemsize
        assert ours.shape == values.shape
        # Pillow cuts 16 bits to 8 before it divides by the opacity, which leaves few digits.
        weights = values[..., -1:] / 255 if is_rounded and image.alpha else 1
        assert (abs(ours.astype(float) - values) * weights).mean() <= is_rounded


def outcome(path: Path) -> tuple[str, str]:
    kind = formats.format_of(path)
    checks = {"dicom": check_dicom, "nifti": check_nifti}
    check = checks.get(kind, check_map if path.parent.name == "rasterio" else check_picture)
    try:
        reading = Reading(nodata=np.nan if kind == "nifti" else None)
        image = open_image(path, Wanted(slices=True, reading=reading))
        image.read()
        check(path, image)
    except JaxsegError as error:
        return "refused", str(error).replace(str(path), "it")
    except NoReference:
        return "read, though its library cannot", ""
    except AssertionError as error:
        return "different", " ".join(str(error).split())[:300]
    return "same", ""


def main() -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("jaxseg").disabled = True
    for folder in map(Path, sys.argv[1:]):
        counts: Counter[str] = Counter()
        for path in sorted(filter(formats.format_of, folder.iterdir())):
            result, why = outcome(path)
            counts[result] += 1
            if result != "same":
                print(f"  {path.name}: {result}. {why}")
        print(f"{folder}: {dict(counts)}")


if __name__ == "__main__":
    main()
