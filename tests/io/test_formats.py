"""Volumes, arrays, and what holds for every format."""

import json
import sys

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from jaxseg.errors import JaxsegError
from jaxseg.io import find_cases, from_array, open_image, read_mask, write_image
from jaxseg.io.axes import ReadRequest
from tests.fuzzing import corruptions
from tests.io.files import (
    AFFINE,
    GREY,
    RGB,
    VOLUME,
    read_zarr,
    seen,
    write_dicom,
    write_ome_zarr,
    write_zarr,
)

MASK = (VOLUME > 0).astype(np.uint8)[..., None]


@pytest.mark.parametrize("name", ["a.nii", "a b é.NII.GZ"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_with_a_trailing_axis_and_a_slope(tmp_path, name, kind):
    volume = kind(VOLUME.T[..., None], AFFINE)
    volume.set_qform(np.diag([0.8, 0.9, 3, 1]), 1)
    volume.header.set_slope_inter(0.5, -1024)
    nibabel.save(volume, tmp_path / name)
    image = open_image(tmp_path / name, ReadRequest(3))
    assert_array_equal(image.read()[..., 0], VOLUME * 0.5 - 1024)
    write_image(tmp_path / "m.nii.gz", MASK, image)
    mask, source = nibabel.load(tmp_path / "m.nii.gz"), nibabel.load(tmp_path / name)
    assert_array_equal(mask.dataobj, MASK[..., 0].T)
    assert mask.get_data_dtype() == np.uint8
    for form in ("get_sform", "get_qform"):
        for ours, theirs in zip(
            getattr(mask, form)(True), getattr(source, form)(True), strict=True
        ):
            assert_array_equal(ours, theirs)


@pytest.mark.parametrize("shape", [(21, 18, 7, 2), (21, 18, 7, 1, 2)])
def test_nifti_channels(tmp_path, shape):
    both = np.stack([VOLUME.T, -VOLUME.T], -1)
    nibabel.save(nibabel.Nifti1Image(both.reshape(shape), AFFINE), tmp_path / "a.nii")
    assert_array_equal(seen(tmp_path / "a.nii", 2, 3), np.stack([VOLUME, -VOLUME], -1))


def assert_same_place(path, reference):
    mask = pytest.importorskip("SimpleITK").ReadImage(path)
    for part in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        assert_allclose(getattr(mask, part)(), getattr(reference, part)(), atol=1e-5)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "É.MHA", "a.nii.gz"])
def test_medical_formats_keep_their_geometry_in_each_other(tmp_path, name):
    sitk = pytest.importorskip("SimpleITK")
    nibabel.save(nibabel.Nifti1Image(VOLUME.T, AFFINE), tmp_path / "source.nii")
    reference = sitk.ReadImage(tmp_path / "source.nii")
    sitk.WriteImage(reference, tmp_path / name.lower())
    (tmp_path / name.lower()).rename(tmp_path / name)
    image = open_image(tmp_path / name, ReadRequest(3))
    assert_array_equal(image.read()[..., 0], VOLUME)
    assert_allclose(image.affine, AFFINE, atol=1e-5)
    for out in ("m.nrrd", "m.mha", "m.nii"):
        write_image(tmp_path / out, MASK, image)
        assert_same_place(tmp_path / out, reference)
        assert_array_equal(read_mask(tmp_path / out, 3), MASK)


def test_a_dicom_series_is_sorted_by_position(tmp_path):
    write_dicom(tmp_path / "ct")
    (tmp_path / "ct" / ".DS_Store").write_text("x")
    for given in (tmp_path, tmp_path / "ct"):
        (case,) = find_cases([given])
        assert case.name == "ct"
    image = case.open(ReadRequest(3))
    assert_array_equal(image.read()[..., 0], VOLUME)
    write_image(tmp_path / "m.nii.gz", MASK, image)
    sitk = pytest.importorskip("SimpleITK")
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "ct"))
    assert_same_place(tmp_path / "m.nii.gz", sitk.ReadImage(files))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda file: file.unlink(), "missing or repeated"),
        (lambda file: file.write_bytes(file.read_bytes()[:-200]), "truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:300]), "truncated"),
        (lambda file: write_dicom(file.parent, series="1.2.4"), "2 DICOM series"),
    ],
)
def test_a_faulty_dicom_series(tmp_path, harm, message):
    write_dicom(tmp_path)
    harm(tmp_path / "IM32")
    with pytest.raises(JaxsegError, match=message):
        seen(tmp_path, 1, 3)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    (tmp_path / "a.nrrd").touch()
    with pytest.raises(JaxsegError, match=r"jaxseg\[medical\]"):
        seen(tmp_path / "a.nrrd")


@pytest.mark.parametrize("version", [2, 3])
def test_zarr(tmp_path, version):
    write_zarr(tmp_path / "a.zarr", np.moveaxis(RGB, -1, 0), version)
    image = open_image(tmp_path / "a.zarr", ReadRequest(2, 3))
    assert_array_equal(image.read(np.s_[3:30, 9:51]), RGB[3:30, 9:51])
    write_image(tmp_path / "m.zarr", GREY[..., None], image)
    assert_array_equal(read_zarr(tmp_path / "m.zarr"), GREY)


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_keeps_scale_and_translation(tmp_path, version):
    write_ome_zarr(tmp_path / "a.zarr", VOLUME[None, None], version)
    image = open_image(tmp_path / "a.zarr", ReadRequest(3))
    assert_array_equal(image.read()[..., 0], VOLUME)
    write_image(tmp_path / "m.zarr", MASK, image)
    assert_array_equal(read_zarr(tmp_path / "m.zarr" / "0"), MASK[..., 0])
    group = json.loads((tmp_path / "m.zarr" / (".zattrs", "zarr.json")[version - 2]).read_text())
    (pyramid,) = (group["attributes"]["ome"] if version == 3 else group)["multiscales"]
    scale, shift = pyramid["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([2, 0.5, 0.25], [3, 4, 5])
    assert pyramid["axes"][0] == {"name": "z", "type": "space", "unit": "micrometer"}


@pytest.mark.parametrize(
    ("shape", "wanted", "axes"),
    [
        ((20, 30), ReadRequest(2, 3), "YX"),
        ((20, 30, 3), ReadRequest(2, 3), "YXC"),
        ((3, 20, 30), ReadRequest(2, 3), "CYX"),
        ((1, 3, 20, 30), ReadRequest(2, 3), "-CYX"),
        ((20, 30, 1), ReadRequest(2, 1), "YX-"),
        ((1, 30, 3), ReadRequest(2, 3), "YXC"),
        ((20, 30, 4), ReadRequest(2, 3), "YXC"),
        ((9, 20, 30), ReadRequest(2, 1, slices=True), "ZYX"),
        ((9, 20, 30), ReadRequest(3, 1), "ZYX"),
        ((9, 2, 20, 30), ReadRequest(3, 2), "ZCYX"),
        ((1, 20, 30, 9), ReadRequest(2, 1, "yxz"), "-YXZ"),
        ((3, 20, 3), ReadRequest(2, 3), None),
        ((9, 20, 30), ReadRequest(2, 1), None),
        ((2, 20, 30, 2), ReadRequest(3, 2), None),
        ((9, 20, 30), ReadRequest(2, 1, "YX"), None),
        ((9, 20, 30), ReadRequest(2, 1, "TYX"), None),
    ],
)
def test_the_axes_of_a_bare_array(shape, wanted, axes):
    if axes:
        assert from_array(np.zeros(shape), wanted).axes == axes
    else:
        with pytest.raises(JaxsegError, match="--axes"):
            from_array(np.zeros(shape), wanted)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, np.nan]]), "NaN"),
        (np.array([[1, -np.inf]]), "infinite"),
        (np.zeros((0, 4)), "empty"),
        (np.zeros(5), "not one image"),
        (np.zeros((4, 4), complex), "not real"),
        (np.array([[{}, {}]]), "Cannot read"),
    ],
)
def test_an_array_that_is_no_image(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(JaxsegError, match=message):
        seen(tmp_path / "a.npy", 1)


def _itk(path):
    sitk = pytest.importorskip("SimpleITK")
    sitk.WriteImage(sitk.GetImageFromArray(VOLUME), path, "z" in path.stem)


WRITERS = {
    **dict.fromkeys(("a.png", "a.jpg"), lambda path: Image.fromarray(GREY).save(path)),
    **dict.fromkeys(
        ("a.nii", "a.nii.gz"), lambda path: nibabel.save(nibabel.Nifti1Image(VOLUME, AFFINE), path)
    ),
    **dict.fromkeys(("a.nrrd", "z.nrrd", "a.mha", "z.mha"), _itk),
    "a.npy": lambda path: np.save(path, GREY),
    "a.tif": lambda path: tifffile.imwrite(path, GREY, tile=(16, 16), compression="zlib"),
    "pages.tif": lambda path: tifffile.imwrite(path, VOLUME, metadata=None, compression="zlib"),
    "a.ome.tif": lambda path: tifffile.imwrite(path, VOLUME, metadata={"axes": "ZYX"}),
    "imagej.tif": lambda path: tifffile.imwrite(
        path, VOLUME, imagej=True, metadata={"axes": "ZYX"}
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_never_read_in_part(tmp_path, name):
    WRITERS[name](tmp_path / name)
    data = (tmp_path / name).read_bytes()
    seen(tmp_path / name, 1)
    for share in (0, 0.02, 0.3, 0.5, 0.7):
        (tmp_path / name).write_bytes(data[: int(share * len(data))])
        with pytest.raises(JaxsegError, match="truncated"):
            seen(tmp_path / name, 1)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.nii", "a.npy", "a.tif"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_gives_pixels_or_a_clear_error(tmp_path, monkeypatch, name):
    monkeypatch.setattr("jaxseg.io.image.MAX_PIXELS", 10**6)
    WRITERS[name](tmp_path / name)
    data, refused = (tmp_path / name).read_bytes(), 0
    for head in corruptions(data[:350], 60):
        (tmp_path / name).write_bytes(head + data[350:])
        try:
            seen(tmp_path / name, 1)
        except JaxsegError:
            refused += 1
    assert refused > 5


def test_channel_files_make_one_case(tmp_path):
    for name, sign in (("a_0000", 1), ("a_0001", -1), ("b_0001", 1)):
        nibabel.save(nibabel.Nifti1Image(sign * VOLUME.T, AFFINE), tmp_path / f"{name}.nii.gz")
    a, b = find_cases([tmp_path], channel_files=True)
    assert find_cases([tmp_path / "a_0000.nii.gz"], channel_files=True) == [a]
    assert_array_equal(a.open(ReadRequest(3, 2)).read(), np.stack([VOLUME, -VOLUME], -1))
    with pytest.raises(JaxsegError, match=r"b_0000\.nii\.gz is missing"):
        b.open(ReadRequest(3, 2))
    nibabel.save(nibabel.Nifti1Image(VOLUME.T, np.eye(4)), tmp_path / "a_0001.nii.gz")
    with pytest.raises(JaxsegError, match="same grid"):
        a.open(ReadRequest(3, 2))
