"""Read other projects' sample files, and compare values and geometry with their own libraries.

    python -m benchmarks.samples FOLDER [FOLDER ...]

DICOM is compared with pydicom (or with SimpleITK, where pydicom has no decoder), NIfTI with
nibabel, NRRD with pynrrd, MRC with mrcfile, OME-Zarr with zarr-python, and each HDF5 dataset with
h5py. A folder called rasterio or openslide is compared with that library, and other TIFFs with
Pillow. Prints each image that is not read the same, and the counts.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import mrcfile
import nibabel
import nrrd
import numpy as np
import openslide
import pydicom
import rasterio
import rasterio.warp
import SimpleITK
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image as Pillow

from jaxseg.errors import JaxsegError
from jaxseg.io import Image, formats, open_image, write_image
from jaxseg.io.axes import Reading, ReadRequest
from jaxseg.io.containers import split_path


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
    assert_allclose([image.spacing[axis] for axis in "XYZ"], volume.header.get_zooms()[:3])
    is_placed = volume.header["sform_code"] or volume.header["qform_code"]
    if is_placed and np.allclose(
        nibabel.affines.voxel_sizes(volume.affine), volume.header.get_zooms()[:3]
    ):
        assert_array_equal(image.affine, volume.affine)


def check_map(path: Path, image: Image) -> None:
    pixels, gaps = image.read_with_gaps(raw=True)
    with theirs(lambda: rasterio.open(path)) as source, tempfile.TemporaryDirectory() as folder:
        values = np.moveaxis(theirs(source.read), 0, -1)
        valid = source.dataset_mask() > 0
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
    numbers = [0]
    if formats.format_of(path) == "tiff":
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


def check_slide(path: Path, image: Image) -> None:
    slide = theirs(lambda: openslide.open_slide(path))
    region = np.asarray(theirs(lambda: slide.read_region((0, 0), 0, slide.dimensions)))
    opaque = region[..., 3] == 255
    assert image.shape == opaque.shape
    assert (
        abs(image.read()[opaque][:, :3] - region[opaque][:, :3].astype(float)).mean()
        <= image.is_lossy
    )
    assert [level.shape[::-1] for level in (image, *image.levels)] == list(slide.level_dimensions)
    # OpenSlide also takes a printer's 72 dots an inch for a slide's scale.
    if (microns := float(slide.properties.get("openslide.mpp-x", np.inf))) < 20:
        assert_allclose(image.in_unit("µm").spacing["X"], microns)


def check_nrrd(path: Path, image: Image) -> None:
    values, header = theirs(lambda: nrrd.read(str(path)))
    assert_array_equal(image.as_stored(image.read()).squeeze(), values.squeeze())
    sizes = header.get("spacings")
    sizes = np.linalg.norm(header["space directions"][:3], axis=1) if sizes is None else sizes
    assert_allclose([image.spacing[axis] for axis in image.stored_axes], sizes)


def check_mrc(path: Path, image: Image) -> None:
    with theirs(lambda: mrcfile.open(path)) as file:
        assert_array_equal(image.read()[..., 0], file.data)
        along = [int(file.header[key]) - 1 for key in ("mapc", "mapr", "maps")]
        sizes = np.take(file.voxel_size.item(), along)
    assert_allclose([image.in_unit("Å").spacing[axis] for axis in "XYZ"], sizes, rtol=1e-6)


def check_array(values: np.ndarray, image: Image) -> None:
    axes = image.axes.replace("-", "")
    order = [axes.index(axis) for axis in "ZYXC" if axis in axes]
    values = values.squeeze(tuple(i for i, axis in enumerate(image.axes) if axis == "-"))
    assert_array_equal(image.read(raw=True), values.transpose(order).reshape(*image.shape, -1))


def check_zarr(path: Path, image: Image) -> None:
    group = theirs(lambda: zarr.open_group(path, mode="r"))
    pyramid = group.attrs.get("ome", group.attrs)["multiscales"][0]
    check_array(group[pyramid["datasets"][0]["path"]][...], image)
    assert len(image.levels) + 1 == len(pyramid["datasets"])
    for transform in pyramid["datasets"][0].get("coordinateTransformations", ())[:1]:
        assert_allclose([image.spacing[axis] for axis in "YX"], transform["scale"][-2:])


def check_hdf5(path: Path, image: Image) -> None:
    container, inner = split_path(path)
    with h5py.File(container) as file:
        check_array(file[inner][...], image)


def datasets(path: Path) -> dict[Path, ReadRequest]:
    """Each array in an HDF5 file, for a model that takes its shortest inner axis as channels."""
    arrays = {}

    def note(key: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.ndim > 1 and node.dtype.kind in "buif":
            channels = min(node.shape[-1], node.shape[-3]) if node.ndim > 2 else 1
            # With as many images as channels, only the user knows which is which.
            is_tied = node.ndim == 4 and node.shape[0] == channels > 1
            axes = ("ZYXC" if node.shape[-1] == channels else "ZCYX") if is_tied else None
            arrays[path / key] = ReadRequest(2, channels, axes, slices=True)

    with h5py.File(path) as file:
        file.visititems(note)
    assert len(formats.entries(path, ReadRequest())) == len(arrays), f"{path} is listed in part."
    return arrays


CHECKS = {
    **{"dicom": check_dicom, "nifti": check_nifti, "nrrd": check_nrrd},
    **{"mrc": check_mrc, "zarr": check_zarr, "hdf5": check_hdf5},
}
CHECKS_BY_FOLDER = {"rasterio": check_map, "openslide": check_slide}


def outcome(path: Path, wanted: ReadRequest) -> tuple[str, str]:
    kind = formats.input_format(path)
    check = CHECKS_BY_FOLDER.get(path.parent.name) or CHECKS.get(kind, check_picture)
    try:
        series = "1" if check is check_picture else None
        reading = Reading(series, nodata=np.nan if kind == "nifti" else None)
        image = open_image(path, replace(wanted, reading=reading))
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
        for path in sorted(folder.iterdir()):
            if not (kind := formats.format_of(path) or formats.store_format(path)):
                continue
            images = datasets(path) if kind == "hdf5" else {path: ReadRequest(slices=True)}
            for image, wanted in images.items():
                result, why = outcome(image, wanted)
                counts[result] += 1
                if result != "same":
                    print(f"  {image.relative_to(folder)}: {result}. {why}")
        print(f"{folder}: {dict(counts)}")


if __name__ == "__main__":
    main()
