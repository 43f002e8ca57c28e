"""A recipe's steps after the network, and steps that measure slices or the unprocessed input."""

import numpy as np
import pytest

from jaxseg import recipe as r
from jaxseg.errors import JaxsegError
from jaxseg.recipe import postprocess
from jaxseg.recipe.canvas import Canvas
from jaxseg.recipe.overrides import Overrides
from jaxseg.recipe.preprocess import apply_steps
from tests.helpers import error, picture

IMAGE = 100 + 20 * picture((1, 9, 14, 2))[0]
MATCH = r.Match(reference=(0, 1))


def prepared(*after, gaps=None):
    canvas = Canvas(IMAGE, gaps=gaps)
    steps = (r.Normalize(), r.Pad(multiple=(8,)))
    apply_steps(r.Recipe(steps, decision="none", after=after), canvas)
    return canvas


def test_padding_and_nodata_stay_out_of_the_statistics():
    gaps = np.zeros((9, 14, 1), np.uint8)
    gaps[2:5] = 1
    canvas = prepared(MATCH, gaps=gaps)
    output = postprocess.output_image(canvas.units, 3 * canvas.pixels + 7, canvas.moves)
    assert error(output, IMAGE * (1 - gaps)) < 1e-5


def test_linear_steps_are_undone_on_a_training_target():
    by_input = r.Rescale(0, 100, percentiles=True, reference=(1,))
    canvas = prepared(r.Linear((2, -3), (1, 5)), by_input, r.Cast("float32"))
    low, high = IMAGE[..., 1].min(), IMAGE[..., 1].max()
    target = (IMAGE * [2, -3] + [1, 5] - low) / (high - low)
    assert error(canvas.units.to_network(target), IMAGE) < 1e-5


def test_a_matched_target_is_normalised_as_the_input():
    expected = (2 * IMAGE - IMAGE.mean((0, 1))) / IMAGE.std((0, 1))
    assert error(prepared(MATCH).units.to_network(2 * IMAGE), expected) < 1e-5


@pytest.mark.parametrize("step", [r.Normalize(), r.Activate("sigmoid"), r.Binarize((0,))])
def test_other_steps_cannot_be_trained_through(step):
    with pytest.raises(JaxsegError, match="cannot be undone"):
        prepared(step).units.to_network(IMAGE)


def test_no_part_of_an_output_that_is_measured_may_be_skipped():
    assert postprocess.done_to_all(r.Recipe(decision="none", after=(MATCH,)), []) == "measures"
    assert not postprocess.needs_all(r.Recipe(decision="none", after=(r.Cast("uint8"),)), [])


def test_a_mask_never_skips_a_step_that_would_change_it():
    recipe = r.Recipe(decision="none", after=(r.Linear((-1,), (0,)),))
    with pytest.raises(JaxsegError, match="would skip a step"):
        Overrides(decision="argmax").apply(recipe)


def test_steps_by_slice_are_not_undone_as_if_they_were_one():
    with pytest.raises(JaxsegError, match="differ by slice"):
        r.Recipe((r.Normalize(apart=(-3,)),), decision="none")


def test_a_list_along_an_axis_needs_that_size():
    with pytest.raises(JaxsegError, match="3 positions along y, but the image has 9"):
        apply_steps(r.Recipe((r.Binarize((1, 2, 3), axis=-2),)), Canvas(IMAGE))


def test_settings_that_older_releases_lack_are_stored_only_when_set():
    steps = (r.Clip(0, 1), r.Rescale(0, 1), r.Normalize(), r.Pad())
    stored = str(r.Recipe(steps, window=r.Window((8,))).to_json())
    for name in ("after", "apart", "eps", "halo", "interpolate", "reference", "remainder"):
        assert repr(name) not in stored
    assert r.Recipe(after=()).to_json()["after"] == []


TAKES_BYTES = r.Recipe((r.Cast("uint8", checked=True), r.Linear((2,), (0,))))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (Overrides(mean=(100,), std=(50,)), lambda x: (2 * x - 100) / 50),
        (Overrides(input_range=r.Rescale(0, 400)), lambda x: x / 400),
        (Overrides(clip=r.Clip(90.5, 110.5)), lambda x: 2 * x.clip(90.5, 110.5)),
        (Overrides(channel_order=(1, 0)), lambda x: 2 * x[..., ::-1]),
    ],
)
def test_the_cast_to_an_inputs_type_never_rounds_what_a_flag_makes(overrides, expected):
    canvas = Canvas(IMAGE.round())
    apply_steps(overrides.apply(TAKES_BYTES), canvas)
    assert error(canvas.pixels, expected(IMAGE.round())) < 1e-6


def test_fractions_that_an_inputs_type_would_drop_are_refused():
    with pytest.raises(JaxsegError, match=r"Scale the image to 0\.\.255 and round it"):
        apply_steps(TAKES_BYTES, Canvas(IMAGE / 255))
