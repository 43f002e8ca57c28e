"""Likely slips in calling the Python API get a message with the fix."""

import jax
import optax
import pytest

import jaxseg
from tests.helpers import small_unet


@pytest.mark.parametrize("mesh", [2, [], [0, 1], "height=2", {"height": 2}])
def test_something_else_for_a_mesh(mesh):
    with pytest.raises(jaxseg.JaxsegError, match="make_mesh"):
        jaxseg.Predictor(small_unet(), mesh)
    with pytest.raises(jaxseg.JaxsegError, match="make_mesh"):
        jaxseg.fit(small_unet(), optax.sgd(1), [], mesh=mesh)


def test_a_lone_device_for_a_mesh():
    with pytest.raises(jaxseg.JaxsegError, match="list of devices"):
        jaxseg.Predictor(small_unet(), jax.devices()[0])


def test_a_dict_for_a_recipe():
    with pytest.raises(jaxseg.JaxsegError, match="not dict"):
        small_unet().recipe = {"threshold": 0.3}
