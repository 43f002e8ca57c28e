"""Masks, weight maps and targets on another grid than their image, against ITK and GDAL."""

import json
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from jaxseg.errors import JaxsegError
from jaxseg.inference.prepare import Intake
from jaxseg.io.axes import Reading
from jaxseg.recipe import Recipe
from jaxseg.training.data.image_pairs import ImagePairs
from jaxseg.training.data.mask_pairs import MaskPairs
from jaxseg.training.data.pairing import Pairing, find_pairs
from tests.io.files import AFFINE, geotiff_tags, write_zarr

VOLUME = np.random.default_rng(0).integers(0, 3, (8, 10, 12), np.uint8)
PLANE = VOLUME[0]
EITHER = "--align-by-header .* --align-by-pixel"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("images", "masks"):
        Path(name).mkdir()


def pair(align=None):
    return find_pairs(Path("images"), Path("masks"), pairing=Pairing(align=align))[0]


def classes(rank=3, align=None, recipe=None, **reading):
    intake = Intake(recipe or Recipe(), rank, 1, reading=Reading(**reading))
    files = MaskPairs([pair(align)], intake, 3, None)
    return files.truth(pair(align), files.open(pair(align))[0])[..., 0]


def save_nifti(path, array, affine=AFFINE):
    """`array` is in the order that jaxseg reads, with z first."""
    nibabel.save(nibabel.Nifti1Image(array.T, affine), path)


def moved(shift=(0, 0, 0), zoom=1.0):
    return AFFINE @ nibabel.affines.from_matvec(np.eye(3) * zoom, shift)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("change", ["cropped", "reoriented", "coarser", "finer", "turned"])
def test_a_volumes_mask_is_resampled_as_itk_does(suffix, change):
    sitk = pytest.importorskip("SimpleITK")
    save_nifti("images/a.nii", VOLUME)
    image = sitk.ReadImage("images/a.nii")
    mask = image[2:9, 1:8, 3:]
    if change == "reoriented":
        mask = sitk.DICOMOrient(image, "SRA")
    elif change == "turned":
        mask.SetDirection(sitk.VersorTransform((0, 0, 1), 0.3).GetMatrix())
    elif change != "cropped":
        mask.SetSpacing(np.multiply(mask.GetSpacing(), 1.7 if change == "coarser" else 0.6))
    sitk.WriteImage(mask, f"masks/a{suffix}")
    expected = sitk.Resample(mask, image, interpolator=sitk.sitkNearestNeighbor)
    assert_array_equal(classes(), sitk.GetArrayFromImage(expected))


def test_a_dicom_series_takes_a_cropped_nifti_mask():
    sitk = pytest.importorskip("SimpleITK")
    from tests.io.test_dicom import save_slices

    save_slices(Path("images/a"), VOLUME.astype(np.int16))
    scan = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("images/a"))
    sitk.WriteImage(sitk.DICOMOrient(scan[4:], "RAS"), "masks/a.nii")
    assert_array_equal(classes(), VOLUME * (np.arange(12) >= 4))


@pytest.mark.parametrize(
    ("stored", "affine", "placed"),
    [
        (VOLUME, moved((3, 0, 0)), np.pad(VOLUME[..., :-3], [(0, 0), (0, 0), (3, 0)])),
        (VOLUME[..., ::-1], moved((11, 0, 0), [-1, 1, 1]), VOLUME),
        (VOLUME, moved((0.5, 0, 0), [2, 1, 1]), VOLUME.repeat(2, 2)[..., :12]),
    ],
    ids=["shifted", "flipped", "spaced"],
)
def test_equal_shapes_with_other_headers_need_a_flag(stored, affine, placed):
    save_nifti("images/a.nii", VOLUME)
    save_nifti("masks/a.nii", stored, affine)
    with pytest.raises(JaxsegError, match=EITHER):
        classes()
    assert_array_equal(classes(align="header"), placed)
    assert_array_equal(classes(align="pixel"), stored)


def test_headers_that_agree_or_say_nothing_need_none():
    save_nifti("images/a.nii", VOLUME)
    save_nifti("masks/a.nii", VOLUME, moved((0.01, 0, 0)))
    assert_array_equal(classes(), VOLUME)
    assert_array_equal(classes(spacing=(5.0,)), VOLUME)
    save_nifti("masks/a.nii", VOLUME[2:], moved((0, 0, 2)))
    assert_array_equal(classes(spacing=(5.0,))[2:], VOLUME[2:])
    Path("masks/a.nii").unlink()
    np.save("masks/a.npy", VOLUME)
    assert_array_equal(classes(), VOLUME)


@pytest.mark.parametrize(
    ("stored", "affine", "cause"),
    [
        (VOLUME[1:], moved((99, 0, 0)), "wholly outside"),
        (VOLUME.T, AFFINE, "seem to be swapped"),
        (VOLUME[2:], AFFINE, "copied onto a crop"),
        (VOLUME[::2, ::2], AFFINE, "another scale"),
    ],
)
def test_a_header_that_cannot_be_right_is_refused(stored, affine, cause):
    save_nifti("images/a.nii", VOLUME)
    save_nifti("masks/a.nii", stored, affine)
    with pytest.raises(JaxsegError, match=cause):
        classes()


def test_beyond_its_edge_a_mask_holds_the_backgrounds_value():
    save_nifti("images/a.nii", VOLUME)
    save_nifti("masks/a.nii", 2 - VOLUME[:5])
    assert not classes(align="header", recipe=Recipe(labels=(2, 1, 0)))[5:].any()


@pytest.mark.parametrize("nodata", [None, 99])
def test_a_maps_mask_is_resampled_as_gdal_does(nodata):
    rasterio = pytest.importorskip("rasterio")
    warp = pytest.importorskip("rasterio.warp")
    tifffile.imwrite("images/a.tif", PLANE, extratags=geotiff_tags())
    place = {"transform": rasterio.Affine(17, 0, 500_021, 0, -17, 4_199_981), "nodata": nodata}
    layout = {"width": 4, "height": 3, "count": 1, "dtype": "uint8"}
    with rasterio.open("masks/a.tif", "w", crs="EPSG:32633", **place, **layout) as mask:
        mask.write(PLANE[None, :3, :4])
    with rasterio.open("masks/a.tif") as mask, rasterio.open("images/a.tif") as image:
        grid = {"dst_transform": image.transform, "dst_crs": image.crs}
        expected = warp.reproject(rasterio.band(mask, 1), np.zeros(PLANE.shape), **grid)[0]
    assert_array_equal(classes(2), np.where(expected == 99, -1, expected))
    with rasterio.open("masks/a.tif", "r+") as mask:
        mask.crs = "EPSG:32634"
    with pytest.raises(JaxsegError, match="EPSG:32634 and EPSG:32633"):
        classes(2)


def test_a_world_file_places_a_picture():
    tifffile.imwrite("images/a.tif", PLANE, extratags=geotiff_tags())
    Path("masks/a.pgw").write_text("10 0 0 -10 500045 4199995")
    Image.fromarray(PLANE[:, 4:]).save("masks/a.png")
    assert_array_equal(classes(2), PLANE * (np.arange(12) >= 4))
    Image.fromarray(PLANE).save("masks/a.png")
    with pytest.raises(JaxsegError, match=f"up to 4 apart.*{EITHER}"):
        classes(2)


def test_ome_zarr_has_a_translation(tmp_path):
    for name, array, scale, shift in [("images", PLANE, 1, 0), ("masks", PLANE[:3, :4], 2, 2.5)]:
        store = tmp_path / name / "a.zarr"
        write_zarr(store / "0", array, 2)
        moves = [{"scale": [scale] * 2}, {"translation": [shift] * 2}]
        levels = [{"path": "0", "coordinateTransformations": moves}]
        pyramid = {"axes": ["y", "x"], "datasets": levels}
        (store / ".zattrs").write_text(json.dumps({"multiscales": [pyramid]}))
    assert_array_equal(classes(2), np.pad(PLANE[:3, :4].repeat(2, 0).repeat(2, 1), 2))


def test_spacings_alone_place_only_a_mask_of_the_same_extent():
    def save(path, array, size):
        sizes = {"PhysicalSizeX": size, "PhysicalSizeY": size}
        tifffile.imwrite(path, array, metadata=sizes)

    save("images/a.ome.tif", PLANE, 0.5)
    save("masks/a.ome.tif", PLANE[:5, :6], 1)
    assert_array_equal(classes(2), PLANE[:5, :6].repeat(2, 0).repeat(2, 1))
    for mask, size, cause in [(PLANE[:5], 0.5, "no position"), (PLANE, 1, EITHER)]:
        save("masks/a.ome.tif", mask, size)
        with pytest.raises(JaxsegError, match=cause):
            classes(2)


def test_a_weight_map_is_interpolated():
    sitk = pytest.importorskip("SimpleITK")
    save_nifti("images/a.nii", VOLUME)
    save_nifti("masks/a.nii", VOLUME)
    save_nifti("weights.nii", np.float32(VOLUME[:4]), moved((1.2, 0.3, 0.4), 1.6))
    weighted = replace(pair(), weights=Path("weights.nii"))
    files = MaskPairs([weighted], Intake(Recipe(volume_axes="zyx"), 3, 1), 3, None)
    expected = sitk.Resample(sitk.ReadImage("weights.nii"), sitk.ReadImage("images/a.nii"))
    weights = files.arrays(files.examples[weighted][0])[2][..., 0]
    assert_allclose(weights, sitk.GetArrayFromImage(expected), atol=1e-4)


def test_a_finer_target_that_is_cropped_keeps_its_resolution():
    save_nifti("images/a.nii", VOLUME[:4, :5, :6])
    save_nifti("masks/a.nii", VOLUME[3:], moved((-0.25, -0.25, 1.25), 0.5))
    files = ImagePairs([pair()], Intake(Recipe(decision="none"), 3, 1), 1)
    values, weights = files.truth(pair(), files.open(pair())[0])
    assert files.zoom == (2, 2, 2) and weights[3:].all() and not weights[:3].any()
    assert_allclose(values[3:, ..., 0], VOLUME[3:], atol=1e-4)
    save_nifti("masks/a.nii", VOLUME, moved((2, 0, 0), 0.5))
    with pytest.raises(JaxsegError, match=EITHER):
        ImagePairs([pair()], files.intake, 1)
