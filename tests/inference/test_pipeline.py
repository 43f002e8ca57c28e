import jax
import nibabel
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import jaxseg
from jaxseg import recipe as r
from jaxseg.errors import JaxsegError
from jaxseg.inference.prepare import Intake, prepare
from jaxseg.io import from_array, open_image
from jaxseg.recipe import Recipe
from tests.helpers import small_unet
from tests.io.files import AFFINE, GREY, RGB, VOLUME


def network_input(given, recipe=None, spatial_dims=2, channels=3):
    intake = Intake(recipe or Recipe(), spatial_dims, channels)
    image = (from_array if isinstance(given, np.ndarray) else open_image)(given, intake.wanted)
    return prepare(intake, image).pixels


def test_pictures_are_scaled_by_their_type_and_floats_are_kept(tmp_path, caplog):
    assert_allclose(network_input(RGB), RGB / 255, 1e-6)
    assert_array_equal(network_input(RGB * np.float32(-40)), RGB * np.float32(-40))
    assert not caplog.text
    Image.fromarray(GREY * np.uint16(257)).save(tmp_path / "a.png")
    assert_allclose(network_input(tmp_path / "a.png", channels=1)[..., 0], GREY / 255, 1e-6)
    assert "0..65535" in caplog.text


def test_the_sources_own_scaling_wins(tmp_path):
    milesial = Recipe((r.UnitRange("bytes"),))
    deep = GREY * np.uint16(9)
    assert_allclose(network_input(deep, milesial, channels=1)[..., 0], deep / 255, 1e-6)
    assert_array_equal(network_input(RGB % 2, milesial), RGB % 2)
    import imagecodecs

    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB * np.uint16(200)))
    with Image.open(tmp_path / "a.png") as theirs:
        assert_allclose(network_input(tmp_path / "a.png", milesial), np.asarray(theirs) / 255, 1e-6)


def test_volumes_keep_their_values_and_come_in_the_sources_order(tmp_path):
    volume = abs(VOLUME).astype(np.uint16)
    nibabel.save(nibabel.Nifti1Image(volume.T, AFFINE), tmp_path / "a.nii")
    for order, expected in (("xyz", volume.T), ("zyx", volume)):
        found = network_input(tmp_path / "a.nii", Recipe(volume_axes=order), 3, 1)
        assert_array_equal(found[..., 0], expected)


def test_any_voxel_order_is_the_same_once_oriented(tmp_path):
    original = nibabel.Nifti1Image(VOLUME.T, AFFINE)
    expected = nibabel.as_closest_canonical(original).get_fdata()
    for turn in ([[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]], [[1, 1], [0, -1], [2, -1]]):
        nibabel.save(original.as_reoriented(np.array(turn)), tmp_path / "a.nii")
        found = network_input(tmp_path / "a.nii", Recipe((r.Orient("RAS"),)), 3, 1)
        assert_array_equal(found[..., 0], expected)


def test_microns_become_millimetres_only_where_the_source_converts_them(tmp_path):
    volume = nibabel.Nifti1Image(VOLUME.T, np.diag([500, 500, 500, 1]))
    volume.header.set_xyzt_units("micron")
    nibabel.save(volume, tmp_path / "a.nii")
    for converts, spacing in ((True, 0.5), (False, 500)):
        recipe = Recipe((r.Resample((spacing,)),), millimetres=converts)
        assert network_input(tmp_path / "a.nii", recipe, 3, 1).shape == (21, 18, 7, 1)


def test_a_picture_does_not_suit_a_3d_model():
    with pytest.raises(JaxsegError, match="takes volumes"):
        network_input(GREY, spatial_dims=3, channels=1)


def on_one_device(model):
    return jaxseg.Predictor(model, jax.devices()[:1])


def test_segment_takes_an_array_a_picture_or_a_path(tmp_path):
    model = small_unet(classes=3, widths=(4, 4))
    model.recipe = Recipe((r.UnitRange(), r.Normalize()), labels=(0, 7, 300))
    predictor, x = on_one_device(model), RGB / 255
    classes = predictor.logits((x - x.mean((0, 1))) / x.std((0, 1))).argmax(-1)
    assert len(np.unique(classes)) > 1
    Image.fromarray(RGB).save(tmp_path / "a.png")
    for given in (RGB, Image.fromarray(RGB).convert("RGBA"), tmp_path / "a.png"):
        assert_array_equal(predictor.segment(given), np.array([0, 7, 300])[classes])


class Own(nnx.Module):
    def __init__(self, run):
        self.run = run

    def __call__(self, x):
        return self.run(x)


def test_a_network_that_loses_its_border_is_mirrored_and_stays_aligned():
    assert_array_equal(on_one_device(Own(lambda x: x[:, 4:-4, 3:-3])).segment(RGB), RGB.argmax(-1))


def test_the_papers_unet_gives_a_mask_of_the_images_size():
    predictor = on_one_device(small_unet(widths=(4, 4), padding="valid", seed=1))
    x = RGB[:36, :50] / np.float32(255) - 0.5
    expected = predictor.logits(np.pad(x, ((8, 8), (8, 8), (0, 0)), "reflect")).argmax(-1)
    assert 0 < expected.mean() < 1
    assert_array_equal(predictor.segment(x), expected)


def test_a_coarse_output_is_resized():
    image = RGB[:8, :9].repeat(2, 0).repeat(2, 1).astype(np.float32)
    expected = jax.image.resize(image[::2, ::2], image.shape, "linear").argmax(-1)
    assert_array_equal(on_one_device(Own(lambda x: x[:, ::2, ::2])).segment(image), expected)


def test_a_module_of_your_own_may_have_attributes_named_as_ours():
    module = Own(lambda x: x)
    module.in_channels = 3
    assert_array_equal(on_one_device(module).segment(RGB), RGB.argmax(-1))
