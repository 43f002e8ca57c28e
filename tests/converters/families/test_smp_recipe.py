"""A saved pipeline's steps, against Albumentations itself."""

import os

import numpy as np
import pytest

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for its version.
pytest.importorskip("torch")
A = pytest.importorskip("albumentations")

from jaxseg import JaxsegError
from jaxseg.converters.families import smp_recipe
from jaxseg.converters.loading.source import Source
from tests.converters.families.procedures import SIZES, network_input, noise

BY_16 = {"pad_height_divisor": 16, "pad_width_divisor": 8}
PIPELINES = {
    **{f"resize {n}": [A.Resize(40, 64, interpolation=n), A.ToFloat()] for n in range(4)},
    "letterbox": [A.LongestMaxSize(64), A.PadIfNeeded(64, 64, fill=114), A.ToFloat(510)],
    "smallest": [A.SmallestMaxSize(50), A.CenterCrop(47, 50), A.ToFloat()],
    "one side": [A.Sequential([A.SmallestMaxSize(max_size_hw=(40, None))], p=1), A.ToFloat()],
    "both sides": [A.LongestMaxSize(max_size_hw=(40, 70)), A.HorizontalFlip(p=0), A.ToFloat()],
    **{
        f"border {n}": [A.PadIfNeeded(None, None, **BY_16, border_mode=n), A.Normalize()]
        for n in range(5)
    },
    "corner": [A.Normalize(), A.PadIfNeeded(99, 99, position="top_left")],
    "padded crop": [A.CenterCrop(41, 60, pad_if_needed=True), A.Resize(32, 32), A.ToFloat()],
    **{
        kind: [A.Normalize(normalization=kind)]
        for kind in ("image", "image_per_channel", "min_max", "min_max_per_channel")
    },
}


def recipe_of(folder, transforms):
    A.Compose(transforms).save_pretrained(folder)
    source = Source(folder)
    recipe = smp_recipe.stored_recipe(folder, source)
    source.omissions.check()
    return recipe


@pytest.mark.parametrize("kind", PIPELINES)
def test_the_network_is_given_what_albumentations_gives_it(tmp_path, kind):
    recipe = recipe_of(tmp_path, PIPELINES[kind])
    # OpenCV resizes bytes in fixed point, which differs between its builds by one level.
    resizes = any(step.title() == "Resize" for step in recipe.steps)
    tolerance = 1.01 / 255 if resizes else 1e-4
    for size in SIZES:
        picture = noise(size) // 2 + np.array([0, 40, 90], np.uint8)
        expected = A.Compose(PIPELINES[kind])(image=picture)["image"]
        np.testing.assert_allclose(network_input(recipe, picture), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([A.CLAHE(p=1), A.HorizontalFlip()], r"(?s)CLAHE.*HorizontalFlip with p=0\.5"),
        ([A.Resize(8, 8, interpolation=4)], "Resize with interpolation=4"),
        ([A.PadIfNeeded(position="random")], "PadIfNeeded with position='random'"),
        ([A.LongestMaxSize([8, 9])], "random max_size"),
        ([A.CenterCrop(8, 8), A.Normalize(normalization="image")], "Normalize, after a crop"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, transforms, message):
    with pytest.raises(JaxsegError, match=message):
        recipe_of(tmp_path, transforms)
