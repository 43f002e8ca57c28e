"""Linen, Equinox and Keras models are exact on a mesh and in tiles, as docs/flax.md runs them."""

from importlib.util import find_spec

import jax
import jax.flatten_util
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxseg
from tests.helpers import error, gathered, picture
from tests.jaxpr.outside import LinenUNet, equinox_unet, keras_unet

pytestmark = [pytest.mark.slow, pytest.mark.tiny]
X = picture((2, 68, 92, 3))


def linen(folder):
    model = LinenUNet()
    return model.apply, jax.jit(model.init)(jax.random.key(0), X[:, :8, :8])


def equinox(folder):
    eqx = pytest.importorskip("equinox")
    weights, rest = eqx.partition(equinox_unet(jax.random.key(0)), eqx.is_array)

    def apply(weights, x):
        return jax.vmap(eqx.combine(weights, rest))(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)

    return apply, weights


def keras(folder):
    if not find_spec("keras"):
        pytest.skip("no Keras")
    model = keras_unet(folder / "unet.keras")
    others = [variable.value for variable in model.non_trainable_variables]
    weights = [variable.value for variable in model.trainable_variables]
    return lambda weights, x: model.stateless_call(weights, others, x)[0], weights


class Held(nnx.Module):
    def __init__(self, apply, weights):
        self.apply = apply
        self.weights = nnx.Param(weights)

    def __call__(self, x):
        return self.apply(self.weights.get_value(), x)


@pytest.mark.parametrize(
    "library",
    [linen, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (equinox, keras))],
)
def test_a_unet_is_exact_on_a_mesh_in_tiles_and_once_saved(library, tmp_path):
    apply, weights = library(tmp_path)

    def gradient(apply):
        return jax.jit(jax.value_and_grad(lambda w, x: jnp.sin(3 * apply(w, x)).mean()))

    expected = jax.jit(apply)(weights, X)
    _, slopes = gradient(apply)(weights, X)
    mesh = jaxseg.make_mesh(height=2, width=2)
    with jax.set_mesh(mesh), jaxseg.halos("xla"):
        compiled = gradient(jaxseg.spatial(apply)).lower(weights, X).compile()
        assert not gathered(compiled)
        flat = (jax.flatten_util.ravel_pytree(g)[0] for g in (compiled(weights, X)[1], slopes))
        assert error(*flat) <= 1e-4

    model = Held(apply, weights)
    for memory in (None, "160KiB"):
        predictor = jaxseg.Predictor(model, mesh, memory=memory)
        plan = predictor.plan(X.shape)
        assert (plan.strategy == "whole") == (memory is None) and not plan.gathers
        assert error(predictor.logits(X), expected) <= 1e-5

    jaxseg.save(model, tmp_path / "unet.jaxseg", input_shape=(16, 24, 3))
    assert (
        error(jaxseg.Predictor(jaxseg.load(tmp_path / "unet.jaxseg")).logits(X), expected) <= 1e-5
    )
