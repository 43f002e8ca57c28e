"""Where the steps of flags go in a recipe that reorders axes."""

import numpy as np
import pytest

from jaxseg import recipe as r
from jaxseg.recipe.canvas import Canvas
from jaxseg.recipe.overrides import Overrides
from jaxseg.recipe.preprocess import apply_steps
from tests.helpers import picture

VOLUME = picture((1, 5, 9, 13, 1))[0]
TRANSPOSE = r.Transpose((1, 2, 0))
SAME_VALUES = r.Linear((1,), (0,))
LAST = [(TRANSPOSE,), (TRANSPOSE, r.Pad()), (SAME_VALUES, TRANSPOSE, r.Pad())]


def network_input(steps, overrides):
    canvas = Canvas(VOLUME, spacing=np.ones(3), directions=np.eye(3))
    apply_steps(overrides.apply(r.Recipe(steps)), canvas)
    return canvas.pixels


@pytest.mark.parametrize("steps", [*LAST, (TRANSPOSE, SAME_VALUES)])
def test_a_size_and_a_spacing_are_in_the_networks_order_of_axes(steps):
    assert network_input(steps, Overrides(resize=(4, 6, 8))).shape == (4, 6, 8, 1)
    thinned = network_input(steps, Overrides(spacing=(1, 4, 2)))
    np.testing.assert_allclose(thinned, VOLUME.transpose(1, 2, 0, 3)[:, ::4, ::2], atol=1e-6)


@pytest.mark.parametrize("steps", LAST)
def test_an_orientation_does_not_undo_the_networks_order_of_axes(steps):
    turned = network_input(steps, Overrides(orientation="LAS"))
    np.testing.assert_array_equal(turned, VOLUME[::-1].transpose(1, 2, 0, 3))
