"""Each idiom gives plain JAX's answer and gradient: on a mesh, in tiles, padded, and once saved."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxseg
from jaxseg.engine.choose import Builder
from jaxseg.engine.enlarge import padded_outline
from jaxseg.engine.padded import outline_of
from jaxseg.engine.problem import Problem, spec_of
from jaxseg.engine.runtime import Runtime
from jaxseg.engine.shared import SharedProgram
from jaxseg.engine.workload import Workload
from jaxseg.jaxpr.spatial import call_split
from jaxseg.ops.recording import will_differentiate
from tests.helpers import error, gathered, in_tiles, picture
from tests.jaxpr.idioms import GATHERING, IDIOMS, SPLIT

X = np.float64(picture((2, 37, 29, 4)))
SCALE = np.float64(picture((4,)))
# The idioms whose graph holds its size, in a constant or in the order of its ops.
SIZED = {
    "average of the rows inside",
    "coordinates",
    "writes",
    "joined rows",
    "padding with a mean",
}


def cases(names, quick=(), slow=()):
    """All but a few are left to the exhaustive suite."""
    marks = [pytest.mark.slow, pytest.mark.tiny, pytest.mark.exhaustive]
    return [
        pytest.param(name, marks=marks[: 0 if name in quick else 2 if name in slow else 3])
        for name in names
    ]


@pytest.fixture
def in_float64():
    with jax.enable_x64():
        yield


def scaled(name):
    return lambda scale, x: IDIOMS[name](x * scale)


def with_gradients(function):
    """The result, and the gradients of its product with a fixed picture."""

    def run(scale, x):
        y, vjp = jax.vjp(function, scale, x)
        return y, *vjp(jnp.asarray(picture(y.shape, 1), y.dtype))

    return run


def in_plain_jax(name, scale, x):
    with jax.set_mesh(jaxseg.make_mesh(height=1)):
        return jax.jit(with_gradients(scaled(name)))(scale, x)


def assert_close(actual, expected, tolerance=1e-10):
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs) <= tolerance


def problem_of(name, runtime, x=X):
    def function(tensors, x):
        with will_differentiate(True):
            return call_split(lambda x: scaled(name)(tensors["scale"], x), [x]), ()

    tensors = {"scale": spec_of(SCALE)}
    return Problem(name, function, runtime, tensors, [spec_of(x)], ["scale"], varied_maps=[0])


def tolerance(name):
    """JAX's attention takes its softmax in float32."""
    return 1e-5 if name == "attention" else 1e-10


@pytest.mark.parametrize("name", cases(IDIOMS, ["channels first", "linear"], ["attention", "fft"]))
def test_on_an_uneven_mesh(name, in_float64):
    expected = in_plain_jax(name, SCALE, X)
    runtime = Runtime(jaxseg.make_mesh(height=3, width=2), halos="xla")
    program = Builder().whole(Workload(problem_of(name, runtime)), "layers", "xla")
    y, _, saved = program.forward({"scale": SCALE}, X)
    gradients, [of_x] = program.backward(saved, np.float64(picture(y.shape, 1)))
    assert_close([y, gradients["scale"], of_x], expected, tolerance(name))
    gathers = program.workload.estimate.gathers
    if name in GATHERING:
        assert any(
            re.fullmatch(rf"{GATHERING[name][0]}\w* at jaxpr/idioms.py:\d+", g) for g in gathers
        )
    else:
        assert not gathers
    if name in SPLIT:
        assert not [c for e in program.executables for c in gathered(e.compiled, halo_rows=12)]


@pytest.mark.parametrize(
    "name", cases(IDIOMS, ["clipped gradient", "dropout by example"], ["a rule for a weight"])
)
def test_in_tiles(name, in_float64, monkeypatch):
    tiled = in_tiles(problem_of(name, Runtime(jax.devices()[:2])), monkeypatch)
    if name in ("a rule for the whole", "two results of a rule"):
        assert tiled is None
        return
    y, _, saved = tiled.forward({"scale": SCALE}, X)
    gradients, [of_x] = tiled.backward(saved, np.float64(picture(y.shape, 1)))
    expected = in_plain_jax(name, SCALE, X)
    assert_close([y, gradients["scale"], of_x], expected, tolerance(name))


@pytest.mark.parametrize(
    "name", cases([n for n in SPLIT if n not in SIZED], ["group norm"], ["conv"])
)
def test_in_a_program_for_other_sizes(name, in_float64):
    runtime = Runtime(jaxseg.make_mesh(height=2), halos="xla")
    x = X[:, :35, :27] if name == "patches" else X[:, :34, :28]
    first, second = (outline_of(problem_of(name, runtime, each)) for each in (X, x))
    shared = SharedProgram(padded_outline([first, second], (48, 40)), [first, second], Builder())
    program = shared.choice.whole_program()
    padded = np.pad(x, [(0, 0), (0, 48 - x.shape[1]), (0, 40 - x.shape[2]), (0, 0)], "edge")
    y, _, saved = program.forward({"scale": SCALE} | shared.sizing(second), padded)
    expected = in_plain_jax(name, SCALE, x)
    true = tuple(map(slice, expected[0].shape))
    cotangent = np.zeros(y.shape)
    cotangent[true] = picture(expected[0].shape, 1)
    gradients, [of_x] = program.backward(saved, cotangent)
    of_x = np.asarray(of_x)[:, : x.shape[1], : x.shape[2]]
    assert_close([np.asarray(y)[true], gradients["scale"], of_x], expected)


class Idiom(nnx.Module):
    def __init__(self, name):
        self.name = name
        self.scale = nnx.Param(jnp.float32(SCALE))

    def __call__(self, x):
        return scaled(self.name)(self.scale[...], x)


@pytest.mark.parametrize("name", cases(IDIOMS, slow=["straight through", "scan"]))
def test_saved(name, tmp_path):
    jaxseg.save(Idiom(name), tmp_path / "model", input_shape=X.shape[1:])
    loaded = jaxseg.load(tmp_path / "model")
    # JAX cannot trace these with open sizes.
    size = (
        X.shape[1:3] if name in ("jaxseg's layers, mapped", "mixing rows", "wrapping") else (40, 33)
    )
    x = picture((2, *size, 4))

    def call(scale, x):
        model = nnx.clone(loaded)
        model.tensors_by_name["scale"] = nnx.Param(scale)
        return model(x)

    actual = jax.jit(with_gradients(call))(np.float32(SCALE), x)
    assert_close(actual, in_plain_jax(name, np.float32(SCALE), x), 1e-4)
