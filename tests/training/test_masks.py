"""Masks and their names, as people really save them."""

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageFilter

from jaxseg.errors import JaxsegError
from jaxseg.inference.prepare import Intake
from jaxseg.recipe import Recipe
from jaxseg.training.data.mask_pairs import MaskPairs
from jaxseg.training.data.pairing import Pairing, find_pairs
from tests.io.files import geotiff_tags

RADIUS = np.hypot(*np.ogrid[-24:24, -24:24])
DISC = np.uint8(RADIUS < 13) * 255
RINGS = np.uint8([255, 128, 0])[np.digitize(RADIUS, (8, 17))]


@pytest.fixture
def root(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    return tmp_path


def labels(root, rank=2, outputs=None):
    """The values of the classes, and the class of each pixel of the only pair."""
    if not any((root / "images").iterdir()):
        Image.fromarray(DISC).save(root / "images" / "a.png")
    (pair,) = find_pairs(root / "images", root / "masks")
    found = MaskPairs([pair], Intake(Recipe(), rank, 1), outputs, None)
    return found.labels.values, found.truth(pair, found.open(pair)[0])[..., 0]


def resized(how, side):
    return lambda picture: picture.resize((side, side), 0).resize(picture.size, how)


BLURS = {
    "q95.jpg": lambda picture: picture,
    "rgb.jpg": lambda picture: picture.convert("RGB"),
    "lossy.webp": lambda picture: picture,
    "box.png": resized(Image.BOX, 120),
    "bilinear.png": resized(Image.BILINEAR, 24),
    "lanczos.png": resized(Image.LANCZOS, 31),
    "gaussian.png": lambda picture: picture.filter(ImageFilter.GaussianBlur(1.5)),
}


@pytest.mark.parametrize("name", BLURS)
def test_blurred_black_and_white_is_thresholded_and_more_is_refused(root, caplog, name):
    path = (root / "masks" / name).with_stem("a")
    BLURS[name](Image.fromarray(DISC)).save(path, quality=95)
    values, classes = labels(root)
    assert values == (0, 255) and "Thresholding" in caplog.text
    assert_array_equal(classes, np.asarray(Image.open(path).convert("L")) >= 128)
    for several in (RINGS, np.stack([DISC, RINGS, 0 * DISC], -1)):
        BLURS[name](Image.fromarray(several)).save(path, quality=95)
        with pytest.raises(JaxsegError, match=rf"{path.name} has been blurred"):
            labels(root)


def test_thin_tiny_and_noisy_classes_are_no_blur(root):
    thin, tiny = np.zeros((2, 48, 48), np.uint8)
    thin[4::8] = np.arange(1, 7)[:, None] * 40
    tiny[2::5, 2::5] = np.arange(1, 101).reshape(10, 10)
    noisy = np.random.default_rng(0).integers(0, 6, (48, 48), np.uint8) * 50
    for mask in (thin, tiny, noisy, RINGS):
        Image.fromarray(mask).save(root / "masks" / "a.png")
        assert labels(root)[0] == tuple(np.unique(mask))


def save_volumes(root, mask, dtype=None):
    image = nibabel.Nifti1Image(np.ones(mask.shape, np.float32), np.eye(4))
    nibabel.save(image, root / "images" / "a.nii")
    nibabel.save(nibabel.Nifti1Image(mask, np.eye(4), dtype=dtype), root / "masks" / "a.nii")


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_labels_that_storage_has_rounded_are_whole(root, dtype):
    mask = np.arange(8.0 * 9 * 10).reshape(8, 9, 10) % 23
    save_volumes(root, mask, dtype=dtype)
    assert (nibabel.load(root / "masks" / "a.nii").get_fdata() != mask).any()
    assert_array_equal(labels(root, 3)[1], mask.T)
    save_volumes(root, mask / 2, dtype=dtype)
    with pytest.raises(JaxsegError, match="fractions"):
        labels(root, 3)


def test_a_maps_nodata_does_not_count(root):
    image, mask = np.ones((48, 48), np.float32), DISC // 255
    image[:5], mask[:5], mask[-3:] = -9999, 77, 99
    tifffile.imwrite(root / "images" / "a.tif", image, extratags=geotiff_tags(-9999))
    tifffile.imwrite(root / "masks" / "a.tif", mask, extratags=geotiff_tags(99))
    values, classes = labels(root)
    assert values == (0, 1)
    assert_array_equal(classes, np.where(mask > 1, -1, mask.astype(int)))
    tifffile.imwrite(root / "masks" / "a.tif", DISC, extratags=geotiff_tags(0))
    assert labels(root)[0] == (0, 255)


def paired(root, names, masks="masks", **pairing):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    pairs = find_pairs(root / "images", root / masks, pairing=Pairing(**pairing))
    return [(pair.image.files[0].name, pair.mask.name) for pair in pairs]


def test_cityscapes_as_it_is_downloaded(root):
    ends = ("color.png", "instanceIds.png", "labelIds.png", "labelTrainIds.png", "polygons.json")
    names = [f"masks/{city}/{city}_1_gtFine_{end}" for city in "ab" for end in ends]
    names += [f"images/{city}/{city}_1_leftImg8bit.png" for city in "ab"]
    assert paired(root, names) == [
        (f"{city}_1_leftImg8bit.png", f"{city}_1_gtFine_labelIds.png") for city in "ab"
    ]
    found = paired(root, [], mask_suffix="_gtFine_labelTrainIds")
    assert found[0] == ("a_1_leftImg8bit.png", "a_1_gtFine_labelTrainIds.png")


def test_other_suffixes_and_images_without_masks(root):
    names = ["images/a_rgb.jpg", "images/b_rgb.jpg", "images/a-truth.png"]
    suffixes = {"image_suffix": "_rgb", "mask_suffix": "truth.png"}
    with pytest.raises(JaxsegError, match=r"(?s)b_rgb.jpg has no mask.*--skip-unlabelled"):
        paired(root, names, "images", **suffixes)
    found = paired(root, [], "images", **suffixes, skip_unlabelled=True)
    assert found == [("a_rgb.jpg", "a-truth.png")]
    with pytest.raises(JaxsegError, match="No name ends in --mask-suffix"):
        paired(root, [], "images", mask_suffix="_gt")
