"""The spacing that a recipe resamples from: its unit, and which of a NIfTI's headers counts."""

import itertools

import mrcfile
import nibabel
import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose

from jaxseg.cli.file_flags import parse_reading
from jaxseg.cli.recipe_flags import parse_overrides
from jaxseg.errors import JaxsegError
from jaxseg.inference import source_geometry
from jaxseg.inference.prepare import Intake, prepare
from jaxseg.io import open_image, write_image
from jaxseg.io.axes import ReadRequest
from jaxseg.recipe import Orient, Recipe
from tests.io.files import write_n5

ONES = np.ones((9, 9), np.uint8)


def resampled(path, spacing, input_spacing=None):
    """The side of the network's input, which is 5 at twice the image's spacing."""
    recipe = parse_overrides({"spacing": spacing}).apply(Recipe())
    recipe = Recipe.from_json(recipe.to_json())
    intake = Intake(recipe, 2, 1, reading=parse_reading(None, None, None, input_spacing))
    return prepare(intake, open_image(path, intake.wanted)).shape[0]


def write_array(path, size, unit):
    write_n5(path, ONES, resolution=[size] * 2, **({"units": [unit] * 2} if unit else {}))
    return path


@pytest.mark.parametrize("name", ["a.n5", "a.zarr", "a.h5", "a.tif"])
@pytest.mark.parametrize(("size", "unit"), [(2500, "A"), (250, "nm"), (25e-5, "mm")])
def test_a_microscopes_spacing_is_in_microns_unless_it_has_a_unit(tmp_path, name, size, unit):
    source = open_image(write_array(tmp_path / "source.n5", size, unit), ReadRequest())
    write_image(tmp_path / name, ONES[..., None], source)
    assert {resampled(tmp_path / name, text) for text in ("0.5", "0.5um", "500nm", "5e-7m")} == {5}
    assert (
        resampled(tmp_path / name, "0.5", "125nm")
        == resampled(tmp_path / name, "0.5", "0.125")
        == 3
    )


def test_other_scans_keep_their_customary_unit(tmp_path):
    mrcfile.write(tmp_path / "a.mrc", ONES, voxel_size=13.5)
    assert resampled(tmp_path / "a.mrc", "27") == resampled(tmp_path / "a.mrc", "2.7nm") == 5
    assert resampled(write_array(tmp_path / "ct.n5", 0.75, "mm"), "1.5") == 5
    nibabel.save(nibabel.Nifti1Image(ONES, np.diag([0.75, 0.75, 1, 1])), tmp_path / "a.nii")
    assert resampled(tmp_path / "a.nii", "1.5") == resampled(tmp_path / "a.nii", "1500um") == 5


def test_nanometres_that_differ_are_not_taken_for_the_same(tmp_path):
    assert resampled(write_array(tmp_path / "a.n5", 4, "nm"), "4.6nm") == 8


def test_a_map_has_a_spacing_for_a_recipe_with_a_unit(tmp_path):
    place = {"crs": "EPSG:2263", "transform": rasterio.Affine(10, 0, 9, 0, -10, 9)}  # In feet.
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 9, 9, 1, dtype="uint8", **place) as file:
        file.write(ONES, 1)
    assert resampled(tmp_path / "a.tif", "6.096m") == 5


def test_a_unit_is_never_guessed_where_that_would_be_absurd_or_baseless(tmp_path):
    with pytest.raises(JaxsegError, match=r"would be in µm.*4 x 4 nm"):
        resampled(write_array(tmp_path / "a.n5", 4, "nm"), "8")
    with pytest.raises(JaxsegError, match=r"a spacing without a unit.*--input-spacing"):
        resampled(write_array(tmp_path / "b.n5", 4, None), "8nm")
    assert resampled(tmp_path / "b.n5", "8") == resampled(tmp_path / "b.n5", "8nm", "4nm") == 5


@pytest.fixture(params=itertools.product((0, 1, 2), (0, 1), ((), (1,))), ids=str)
def at_odds(tmp_path, request):
    """A NIfTI whose sform has steps of 1, beside the true ones in pixdim and the qform."""
    sform_code, qform_code, channels = request.param
    volume = nibabel.Nifti1Image(np.ones((4, 5, 6, *channels), np.uint8), None)
    qform = np.array([[0, -1.5, 0, 5], [2, 0, 0, 6], [0, 0, 10, 7], [0, 0, 0, 1]])
    volume.header.set_qform(qform, qform_code)
    volume.header.set_sform(nibabel.affines.from_matvec(np.diag([-1, 1, 1]), (1, 2, 3)), sform_code)
    nibabel.save(volume, tmp_path / "a.nii")
    return tmp_path / "a.nii"


def test_a_nifti_at_odds_with_itself_is_read_as_itk_reads_it(at_odds):
    sitk = pytest.importorskip("SimpleITK")
    image = open_image(at_odds, ReadRequest(3))
    theirs = sitk.ReadImage(at_odds)
    directions, spacing, _ = source_geometry.for_recipe(Recipe(millimetres=True), image)
    assert_allclose(spacing[::-1], theirs.GetSpacing())
    cosines = np.diag([-1, -1, 1]) @ (directions / spacing)[:, ::-1]
    assert_allclose(cosines.ravel(), theirs.GetDirection(), atol=1e-6)
    write_image(at_odds.with_suffix(".nrrd"), image.read(), image)
    mask = sitk.ReadImage(at_odds.with_suffix(".nrrd"))
    for part in ("GetSpacing", "GetOrigin", "GetDirection"):
        assert_allclose(getattr(mask, part)(), getattr(theirs, part)(), atol=1e-6)


@pytest.mark.slow
def test_or_as_monai_does(at_odds):
    theirs = pytest.importorskip("monai.transforms").LoadImage()(at_odds).affine
    ours = source_geometry.for_recipe(Recipe(), open_image(at_odds, ReadRequest(3))).directions
    assert_allclose(ours[:, ::-1], theirs[:3, :3], atol=1e-7)


@pytest.mark.slow
def test_or_as_nnunet_does_when_it_turns_a_volume(at_odds):
    readers = pytest.importorskip("nnunetv2.imageio.nibabel_reader_writer")
    if nibabel.load(at_odds).ndim > 3:
        pytest.skip("nnU-Net reads no such file.")
    values, facts = readers.NibabelIOWithReorient().read_images([str(at_odds)])
    intake = Intake(Recipe((Orient("SAR"),), "zyx", channel_files=True), 3, 1)
    canvas = prepare(intake, open_image(at_odds, intake.wanted))
    assert canvas.shape == values.shape[1:]
    assert_allclose(canvas.spacing, facts["spacing"], rtol=1e-6)
