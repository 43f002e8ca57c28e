"""DICOM as scanners and archives export it, written with pydicom."""

import shutil
import sys

import imagecodecs
import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pydicom = pytest.importorskip("pydicom")

from pydicom import uid

from jaxseg.errors import JaxsegError
from jaxseg.io import find_cases, open_image, write_image
from jaxseg.io.axes import Reading, ReadRequest

STORED = np.random.default_rng(0).integers(0, 3000, (6, 10, 12)).astype(np.uint16)
AXIAL = [1, 0, 0, 0, 1, 0]


def item(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def save(path, pixels=None, kind=uid.CTImageStorage, **attributes):
    dataset = item(SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), SeriesInstanceUID="1.2")
    dataset.ensure_file_meta()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if pixels is not None:
        dataset.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    dataset.update(attributes)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def save_slices(folder, planes, name="", cosines=AXIAL, each=lambda z: {}, **attributes):
    for z, plane in enumerate(planes):
        place = {"ImagePositionPatient": [1, 2, 3 * z], "ImageOrientationPatient": cosines}
        path = folder / f"{name}{9 - z}.dcm"
        save(path, plane, PixelSpacing=[0.5, 0.8], **place, **attributes, **each(z))


def opened(path, series=None, spatial_dims=3):
    return open_image(path, ReadRequest(spatial_dims, reading=Reading(series)))


def test_each_slice_has_its_own_slope(tmp_path):
    slopes = np.array([1, 0.0003, 40, 0.25, 1, 2])
    save_slices(
        tmp_path, STORED, each=lambda z: {"RescaleSlope": slopes[z], "RescaleIntercept": -z}
    )
    expected = STORED.T * slopes - np.arange(6)
    image = opened(tmp_path)
    assert_allclose(image.read()[..., 0], expected.T, rtol=1e-6)
    assert_allclose(image.affine[:3], [[-0.8, 0, 0, -1], [0, -0.5, 0, -2], [0, 0, 3, 0]])


@pytest.mark.parametrize("is_marked", [True, False])
def test_enhanced_frames_are_sorted_rescaled_and_parted_by_phase(tmp_path, is_marked):
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])],
            PixelValueTransformationSequence=[item(RescaleSlope=i + 0.5, RescaleIntercept=0)],
            FrameContentSequence=[item(TemporalPositionIndex=1 + i % 2 * is_marked)],
        )
        for i, z in enumerate([4, 4, 0, 0, 2, 2])
    ]
    shared = item(
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.8])],
        PlaneOrientationSequence=[item(ImageOrientationPatient=AXIAL)],
    )
    groups = {
        "PerFrameFunctionalGroupsSequence": frames,
        "SharedFunctionalGroupsSequence": [shared],
    }
    save(tmp_path / "a.dcm", STORED, uid.EnhancedCTImageStorage, **groups)
    with pytest.raises(JaxsegError, match=r"(?s)--series 1.*2: (phase|repeat) 2, axial, 3 slice"):
        opened(tmp_path / "a.dcm")
    image, order = opened(tmp_path / "a.dcm", "2"), np.array([3, 5, 1])
    assert_allclose(image.read()[..., 0].T, STORED[order].T * (order + 0.5))
    assert image.spacing == {"X": 0.8, "Y": 0.5, "Z": 2}


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ({"SeriesInstanceUID": "1.3", "SeriesDescription": "Bone"}, ["2", "1.3", "Bone"]),
        ({"cosines": [0, 1, 0, 0.6, 0, 0.8], "InstanceNumber": 7}, ["2"]),
        ({"EchoNumbers": 2, "InstanceNumber": 7}, ["2"]),
    ],
)
def test_what_is_not_one_stack_is_listed_and_one_is_picked(tmp_path, other, names):
    save_slices(tmp_path, STORED[:3])
    save_slices(tmp_path, STORED[3:], "b", **other)
    for series in (None, "9"):
        with pytest.raises(JaxsegError, match=r"(?s)2 DICOM series.*--series.*\n  1: .*\n  2: "):
            opened(tmp_path, series)
    assert_array_equal(opened(tmp_path, "1").read()[..., 0], STORED[:3])
    for name in names:
        assert_array_equal(np.sort(opened(tmp_path, name).read(), None), np.sort(STORED[3:], None))


def test_plans_doses_reports_and_copies_beside_the_slices_are_skipped(tmp_path):
    save_slices(tmp_path, STORED)
    shutil.copy(tmp_path / "7.dcm", tmp_path / "7 (1).dcm")
    save(tmp_path / "RS.dcm", None, uid.RTStructureSetStorage)
    save(tmp_path / "SR1", None, uid.BasicTextSRStorage)
    save(tmp_path / "RD.dcm", STORED, uid.RTDoseStorage, ImagePositionPatient=[0, 0, 0])
    (case,) = find_cases([tmp_path])
    assert_array_equal(case.open(ReadRequest(3)).read()[..., 0], STORED)
    with pytest.raises(JaxsegError, match=r"holds no image.*RT Structure Set"):
        opened(tmp_path / "RS.dcm")


def test_radiographs_are_so_many_images_and_monochrome1_is_inverted(tmp_path):
    for name in "ab":
        save(tmp_path / name, STORED[0], PhotometricInterpretation="MONOCHROME1", BitsStored=12)
    save(tmp_path / "SR1", None, uid.BasicTextSRStorage)
    first, _ = find_cases([tmp_path])
    assert_array_equal(first.open(ReadRequest()).read()[0, ..., 0], 4095 - STORED[0])


def test_a_mosaic_is_a_picture_and_not_a_volume(tmp_path):
    save(tmp_path / "a.dcm", STORED[0], ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])
    with pytest.raises(JaxsegError, match=r"Siemens mosaic.*dcm2niix"):
        opened(tmp_path / "a.dcm").read()
    assert_array_equal(opened(tmp_path / "a.dcm", spatial_dims=2).read()[0, ..., 0], STORED[0])


def test_a_cine_loop_is_not_a_volume(tmp_path):
    save(tmp_path / "a.dcm", STORED, uid.UltrasoundMultiFrameImageStorage, FrameTime=30)
    with pytest.raises(JaxsegError, match=r"time.*--axes XYZ"):
        opened(tmp_path / "a.dcm")
    assert_array_equal(opened(tmp_path / "a.dcm", spatial_dims=2).read()[..., 0], STORED)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEGLosslessSV1, lambda plane: imagecodecs.ljpeg_encode(plane, bitspersample=16)),
        (uid.JPEG2000Lossless, lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k")),
    ],
)
def test_compressed_slices_are_rescaled_once(tmp_path, syntax, encode):
    save_slices(tmp_path, STORED[:2], each=lambda z: {"RescaleSlope": z + 1, "RescaleIntercept": 5})
    for path in tmp_path.iterdir():
        dataset = pydicom.dcmread(path)
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(dataset.pixel_array))])
        dataset["PixelData"].VR, dataset.file_meta.TransferSyntaxUID = "OB", syntax
        dataset.save_as(path)
    assert_array_equal(opened(tmp_path).read()[..., 0].T, STORED[:2].T * [1, 2] + 5)


@pytest.mark.parametrize("name", ["m.nii.gz", "m.nrrd", "m.mha"])
def test_a_tilted_series_gets_a_notice_and_a_mask_that_itk_opens(tmp_path, caplog, name):
    sitk = pytest.importorskip("SimpleITK")
    save_slices(tmp_path / "ct", STORED, cosines=[1, 0, 0, 0, 0.96, -0.28])
    image = opened(tmp_path / "ct")
    assert "tilted by 16.3 degrees" in caplog.text
    write_image(tmp_path / name, np.uint8(STORED > 999)[..., None], image)
    mask = sitk.ReadImage(tmp_path / name)
    assert_array_equal(sitk.GetArrayFromImage(mask), STORED > 999)
    if name == "m.nii.gz":
        assert_allclose(nibabel.load(tmp_path / name).affine @ [0, 0, 5, 1], [-1, -2, 15, 1])
        scan = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "ct")))
        for part in ("GetOrigin", "GetSpacing", "GetDirection"):
            assert_allclose(getattr(mask, part)(), getattr(scan, part)(), atol=1e-5)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    save_slices(tmp_path, STORED)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(JaxsegError, match=r"jaxseg\[medical\]"):
        find_cases([tmp_path])
