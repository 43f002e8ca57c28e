import json
import subprocess
import sys

import numpy as np
import pytest

from jaxseg import recipe as r
from jaxseg.cli.recipe_flags import parse_overrides
from jaxseg.errors import JaxsegError
from jaxseg.recipe import Recipe
from jaxseg.recipe.canvas import Canvas
from jaxseg.recipe.components import Largest
from jaxseg.recipe.postprocess import decide
from jaxseg.recipe.preprocess import apply_steps
from jaxseg.recipe.step import STEPS
from tests.fuzzing import mutations

EVERYTHING = Recipe(
    steps=(
        r.Channels((1, 0)),
        r.Orient("LPS"),
        r.Transpose((2, 0, 1)),
        r.Crop(margin=(1,), multiple=(2,)),
        r.Normalize(over="filled", channels=(0,)),
        r.Resample((1.0, 1.5, 2.0)),
        r.Respace((1.2,), at_least=(1.0,)),
        r.Centre((4, 5, 6)),
        r.Resize(size=(6, 7, 8), filter="area"),
        r.Clip(1, 99, percentiles=True, apart=(-3,)),
        r.UnitRange("bytes"),
        r.Rescale(-3, 3, (0, 2)),
        r.Linear((2.0, 3.0), (0.0, 1.0)),
        r.Match(1e-6, reference=(0,)),
        r.Activate("softmax"),
        r.Binarize((0.5,), channels=(1,)),
        r.Cast("float64"),
        r.Pad(multiple=(4,), border="reflect", remainder=(1,)),
    ),
    after=(r.Rescale(1, 99, percentiles=True, eps=1e-6, reference=(1,)), r.Cast("uint8")),
    window=r.Window((4, 4, 4), halo=(0.25,)),
    flips=(0, 2),
    threshold=0.4,
    labels=((0, 0, 0), (255, 0, 9)),
    names=("background", "tumeur élargie"),
)


def test_a_recipe_survives_json_and_can_be_hashed():
    assert {type(step) for step in EVERYTHING.steps} == set(STEPS)
    again = Recipe.from_json(json.loads(json.dumps(EVERYTHING.to_json())))
    assert again == EVERYTHING
    assert hash(again) == hash(EVERYTHING)
    assert len(EVERYTHING.describe().splitlines()) > len(STEPS)


def test_the_first_stored_format_opens():
    stored = """{"version": 1, "steps": [{"step": "Resize", "scale": 0.5, "size": null,
    "longest": null, "filter": "pillow-bicubic", "back": "linear", "align_corners": false},
    {"step": "UnitRange", "rule": "bytes"}], "volume_axes": "xyz", "picture_axes": "yx",
    "millimetres": false, "channel_files": false, "slice_axis": null, "window": {"size": [8, 8],
    "overlap": [0.5], "placement": "even", "blend": "gaussian", "sigma": [0.125],
    "border": "constant", "value": 0.0}, "flips": [], "activated": false, "restore": "logits",
    "decision": "argmax", "threshold": null, "labels": [0, 255], "names": null}"""
    expected = Recipe(
        (r.Resize(0.5), r.UnitRange("bytes")), window=r.Window((8, 8)), labels=(0, 255)
    )
    assert Recipe.from_json(json.loads(stored)) == expected


@pytest.mark.parametrize(
    "data", [{"version": 2}, {"sharpen": 1}, {"steps": [{"step": "Sharpen"}]}], ids=str
)
def test_what_a_newer_jaxseg_wrote_is_refused_and_never_skipped(data):
    with pytest.raises(JaxsegError, match=r"[Uu]pgrade"):
        Recipe.from_json(data)


def test_names_cannot_act_on_a_terminal():
    assert "\x1b" not in Recipe(names=("a", "\x1b[2J")).describe()


def test_importing_it_is_cheap():
    code = "import sys, jaxseg.recipe; sys.exit('numpy' in sys.modules or 'jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_a_damaged_recipe_works_or_gives_a_clear_error(monkeypatch):
    monkeypatch.setattr("jaxseg.recipe.canvas.MAX_PIXELS", 10**5)
    pixels = np.random.default_rng(0).random((5, 6, 7, 2), np.float32)
    refused = 0
    for data in mutations(EVERYTHING.to_json(), 700):
        try:
            recipe = Recipe.from_json(data)
            recipe.describe()
            recipe.check_model(2, 2, 3)
            canvas = Canvas(pixels, np.diag([1.0, -1.0, 2.0]), np.array([1.0, 1.0, 2.0]))
            with np.errstate(all="ignore"):
                apply_steps(recipe, canvas)
                assert decide(recipe, canvas.pixels, canvas.moves).shape[:3] == (5, 6, 7)
        except JaxsegError:
            refused += 1
    assert 200 < refused < 650


def test_flags_replace_their_own_part_and_keep_the_rest():
    milesial = Recipe((r.Resize(), r.UnitRange("bytes")), labels=(0, 255))
    flags = {"scale": "0.5", "mean": "imagenet", "std": "image", "channel_order": "BGR"}
    changed = parse_overrides({**flags, "input_range": "0, 4095", "window": "64x32"}).apply(
        milesial
    )
    assert changed.steps == (
        r.Channels((2, 1, 0)),
        r.Resize(0.5),
        r.Rescale(0, 4095),
        r.Normalize((0.485, 0.456, 0.406), None),
    )
    assert (changed.labels, changed.window.size) == ((0, 255), (64, 32))
    again = parse_overrides({"std": "2", "labels": "#000000,#FF0000"}).apply(changed)
    assert again.steps[-1] == r.Normalize((0.485, 0.456, 0.406), (2,))
    assert again.labels == ((0, 0, 0), (255, 0, 0))
    assert parse_overrides({"scale": None}).apply(EVERYTHING) == EVERYTHING


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("scale", "half", "--scale 0.5"),
        ("scale", "nan", "--scale 0.5"),
        ("scale", "0", "above 0"),
        ("std", "0,1,1", "above 0"),
        ("threshold", "128", "probability"),
        ("clip", "1%,99", "--clip"),
        ("orientation", "RAR", "such as RAS"),
        ("overlap", "0.5", "--window"),
        ("flips", "3", "flips"),
        ("labels", "#12", "red, green and blue"),
    ],
)
def test_a_bad_flag_says_how_to_write_it(name, text, message):
    with pytest.raises(JaxsegError, match=message):
        parse_overrides({name: text}).apply(Recipe())


@pytest.mark.parametrize(
    ("recipe", "flag"),
    [
        (Recipe(labels=(0, 255)), "--label-values"),
        (Recipe(threshold=0.3), "--decision"),
        (Recipe(flips=(2,)), "--flips"),
        (Recipe(window=r.Window((8, 8, 8))), "--window"),
        (Recipe((r.Channels((0, 1)),)), "--channel-order"),
    ],
)
def test_a_recipe_that_does_not_suit_the_model_names_the_flag(recipe, flag):
    with pytest.raises(JaxsegError, match=flag):
        recipe.check_model(3, 4, 2)


def test_later_fields_are_stored_only_when_they_are_set():
    assert not {"regions", "largest"} & set(Recipe().to_json())
    recipe = Recipe(decision="regions", regions=(1, 0), largest=(Largest((1,), count=2),))
    assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == recipe
    assert "2 components of classes 1" in recipe.describe()
