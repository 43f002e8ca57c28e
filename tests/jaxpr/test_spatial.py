"""`jaxseg.spatial`, inside a user's own transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxseg
from jaxseg._utils.jaxprs import all_equations
from tests.helpers import error, gathered, picture
from tests.jaxpr.idioms import NHWC, resize

X = picture((1, 48, 40, 3))
KERNEL = picture((3, 3, 3, 4))
slow = [pytest.mark.slow, pytest.mark.tiny]


def network(kernel, x, *, method="linear"):
    y = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=NHWC)
    return resize(jax.nn.relu(y), *x.shape[1:3], method)


def mean_square(function):
    return lambda *args: jnp.square(function(*args)).mean()


TRANSFORMS = {
    "jit": lambda f: f,
    "grad": lambda f: jax.grad(mean_square(f)),
    "vmap": lambda f: lambda k, x: jax.vmap(f, (0, None))(jnp.stack([k, -k]), x)[1],
    "vmap over images": lambda f: lambda k, x: jax.vmap(f, (None, 0))(k, jnp.stack([x, -x]))[1],
    "jvp": lambda f: lambda k, x: jax.jvp(f, (k, x), (k, x))[1],
    "second order": lambda f: jax.grad(mean_square(jax.grad(mean_square(f)))),
    "inside another": jaxseg.spatial,
}


@pytest.mark.parametrize(
    "name", [name if name == "grad" else pytest.param(name, marks=slow) for name in TRANSFORMS]
)
def test_it_stays_split_under_a_transform(name):
    transform = TRANSFORMS[name]
    expected = jax.jit(transform(network))(KERNEL, X)
    with jax.set_mesh(jaxseg.make_mesh(height=2, width=2)):
        x = jax.device_put(X, jax.P(None, "height", "width"))
        compiled = jax.jit(transform(jaxseg.spatial(network))).lower(KERNEL, x).compile()
        assert error(compiled(KERNEL, x), expected) <= 1e-5
    assert not [each for each in gathered(compiled) if each.kind != "collective-permute"]


def test_arguments_and_results_that_are_no_arrays_pass_as_they_are():
    def describe(batch, *, method):
        mask = network(KERNEL, batch["image"], method=method).argmax(-1)
        return {"mask": mask, "method": method, "nothing": None}

    result = jaxseg.spatial(describe)({"image": X, "name": "a"}, method="nearest")
    np.testing.assert_equal(jax.device_get(result), describe({"image": X}, method="nearest"))


@pytest.mark.parametrize("way", ["itself", "its method", "an argument"])
def test_a_module_keeps_what_the_call_changes(way):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    plain = nnx.clone(model)

    @nnx.jit
    def twice(model):
        calls = {
            "itself": jaxseg.spatial(model),
            "its method": jaxseg.spatial(model.__call__),
            "an argument": lambda x: jaxseg.spatial(lambda m, x: m(x))(model, x),
        }
        return calls[way](calls[way](X))

    assert error(twice(model), nnx.jit(lambda m: m(m(X)))(plain)) <= 1e-5
    assert error(model.layers[0].mean[...], plain.layers[0].mean[...]) <= 1e-5
    assert model.layers[1].rngs.count[...] == 2


def test_a_module_keeps_a_new_variable_and_a_plain_array():
    class Counting(nnx.Module):
        def __init__(self):
            self.calls = jnp.zeros(())

        def __call__(self, x):
            self.calls += 1
            self.mean = nnx.Intermediate(x.mean())
            return x

    model = Counting()
    jaxseg.spatial(model)(X)
    assert model.calls == 1 and error(model.mean[...], X.mean()) <= 1e-5


def test_a_module_that_is_closed_over_cannot_change():
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    with pytest.raises(jaxseg.JaxsegError, match="Pass that module as an argument"):
        jaxseg.spatial(lambda x: norm(x))(X)


def test_a_checkpoint_still_spares_its_activations():
    def saved_bytes(function):
        _, vjp = jax.eval_shape(lambda k: jax.vjp(lambda k: function(k, X), k), KERNEL)
        return sum(leaf.size for leaf in jax.tree.leaves(vjp))

    def deep(kernel, x):
        return jnp.sin(jnp.sin(network(kernel, x)))

    assert saved_bytes(jaxseg.spatial(jax.checkpoint(deep))) < saved_bytes(jaxseg.spatial(deep)) / 2


def test_a_side_effect_still_happens():
    means = []

    def noisy(x):
        jax.debug.callback(means.append, x.mean())
        return 2 * x

    jax.block_until_ready(jax.jit(jaxseg.spatial(noisy))(X))
    jax.effects_barrier()
    assert error(means, [X.mean()]) <= 1e-5


def test_no_matrix_grows_with_the_square_of_a_huge_image():
    x = jax.ShapeDtypeStruct((1, 100_000, 50_000, 1), np.float32)
    jaxpr = jax.make_jaxpr(jaxseg.spatial(lambda x: resize(x, 200_000, 100_000, "cubic")))(x)
    assert "dot_general" not in {each.primitive.name for each in all_equations(jaxpr.eqns)}
