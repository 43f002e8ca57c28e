"""`Predictor`, `fit` and `save` take any NNX module as it is."""

import collections
import logging
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from PIL import Image

import jaxseg
from jaxseg import JaxsegError, layers
from jaxseg.engine.executable import Executable
from tests.helpers import error, picture, run_cli, small_unet
from tests.training.helpers import write_pairs

X = picture((1, 40, 52, 1))
slow = pytest.mark.slow
tiny = pytest.mark.tiny
exhaustive = pytest.mark.exhaustive


Maps = collections.namedtuple("Maps", ["logits", "mask"])


class Net(nnx.Module):
    """It takes even sizes, and ends in any function."""

    def __init__(self, last=lambda y: y):
        rngs = nnx.Rngs(0)
        self.down = nnx.Conv(1, 4, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (2, 2), 2, rngs=rngs)
        self.head = nnx.Linear(5, 2, rngs=rngs)
        self.last = last
        self.eval()

    def __call__(self, x):
        y = self.up(self.drop(nnx.relu(self.norm(self.down(x)))))
        return self.last(self.head(jnp.concatenate([x, y], -1)))


def forward(model, x):
    return nnx.jit(lambda model, x: model(x))(model, x)


def saved(model, folder, shape=(8, 12, 1)):
    jaxseg.save(model, folder / "m.jaxseg", input_shape=shape)
    return jaxseg.load(folder / "m.jaxseg")


def edited_unet():
    class WithSigmoid(jaxseg.UNet):
        def __call__(self, x):
            return jax.nn.sigmoid(super().__call__(x))

    model = WithSigmoid(1, 2, widths=(4, 4), up="linear", rngs=nnx.Rngs(0))
    model.head = nnx.Conv(4, 5, (1, 1), rngs=nnx.Rngs(1))
    model.eval()
    return model


def test_an_edited_unet_predicts():
    model = edited_unet()
    assert model.classes == 5
    assert error(jaxseg.Predictor(model, jax.devices()[:2]).logits(X), forward(model, X)) <= 1e-5


def test_a_unet_is_an_ordinary_module():
    assert "Block(" in repr(small_unet()) and "Param" in str(small_unet())
    with pytest.raises(JaxsegError, match="needs rngs"):
        jaxseg.UNet(3, 2, rngs=None)


def test_a_unets_own_annotations_reach_xla(monkeypatch):
    def plan():
        mesh = jaxseg.make_mesh(height=2)
        return jaxseg.Predictor(small_unet(1, widths=(4,)), mesh, halos="xla").plan((64, 64, 1))

    assert not plan().gathers
    monkeypatch.setitem(jaxseg.models.unet.SPLIT, 4, jax.P())
    assert "all-gather" in plan().gathers[0]


def test_a_plan_names_what_gathers_with_its_line():
    model = Net(lambda y: jnp.cumsum(y, axis=1))
    line = sys._getframe().f_lineno - 1
    plan = jaxseg.Predictor(model, jax.devices()[:2]).plan(X.shape)
    assert plan.gathers == (f"cumsum at models/test_any_module.py:{line}",)
    assert "none needed" not in str(plan)


@slow
@tiny
def test_a_named_gather_hides_no_other():
    model = Net(lambda y: (y.cumsum(1), y.transpose(0, 3, 1, 2)))
    first, *others = jaxseg.Predictor(model, jaxseg.make_mesh(height=2)).plan((200, 200, 1)).gathers
    assert first.startswith("cumsum at") and "XLA has chosen" in others[0]


@slow
@tiny
def test_several_outputs_come_back_as_they_were_nested():
    model = Net(lambda y: {"score": y.mean((1, 2)), "maps": Maps(y, y.argmax(-1))})
    predictor = jaxseg.Predictor(model, jax.devices()[:2])
    ours, theirs = predictor.logits(X), forward(model, X)
    assert error(ours["score"], theirs["score"]) <= 1e-5
    assert error(ours["maps"].logits, theirs["maps"].logits) <= 1e-5
    np.testing.assert_array_equal(ours["maps"].mask, theirs["maps"].mask)


@slow
@tiny
def test_sizes_share_a_program(monkeypatch):
    compiled = []
    compile_it = Executable._compile
    monkeypatch.setattr(
        Executable, "_compile", lambda *a, **k: compiled.append(1) or compile_it(*a, **k)
    )
    model = Net()
    predictor = jaxseg.Predictor(model, jax.devices()[:1])
    for size in ((100, 120), (104, 118), (98, 122), (106, 114)):
        x = picture((1, *size, 1))
        assert error(predictor.logits(x), forward(model, x)) <= 1e-5
    assert len(compiled) == 2


@slow
@tiny
def test_convolutions_follow_the_precision():
    predictor = jaxseg.Predictor(Net(), jax.devices()[:1], precision="bfloat16", halos="xla")
    lines = predictor.lower(X.shape).as_text().splitlines()
    assert all(line.endswith("bf16>") for line in lines if "stablehlo.convolution" in line)
    assert 0 < error(predictor.logits(X), forward(Net(), X)) <= 0.03


@slow
@tiny
def test_a_saved_model_trains_as_its_source_does(tmp_path):
    model = Net()
    loaded = saved(model, tmp_path)
    batches = [(picture((2, 20, 14, 1)), np.int32(picture((2, 20, 14)) > 0))]
    mesh = jaxseg.make_mesh(height=2)
    ours = jaxseg.fit(loaded, optax.sgd(0.1), batches, steps=3, mesh=mesh)

    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    model.train()

    @nnx.jit
    def step(model, optimizer, x, labels):
        loss, slopes = nnx.value_and_grad(lambda m: jaxseg.losses.dice_cross_entropy(m(x), labels))(
            model
        )
        optimizer.update(model, slopes)
        return loss

    theirs = [step(model, optimizer, *batches[0]) for _ in range(3)]
    assert error([row["loss"] for row in ours], theirs) <= 1e-5
    assert error(loaded.tensors_by_name["norm.var"][...], model.norm.var[...]) <= 1e-5


@slow
@tiny
def test_every_command_takes_a_saved_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Net()
    saved(model, tmp_path)
    pairs = write_pairs(tmp_path, sizes=((12, 15),) * 3)
    assert "(2, 4, 6, …) × (2, 4, 6, …)" in run_cli("info", "m.jaxseg").out
    assert "whole" in run_cli("plan", "m.jaxseg", "--shape", "64x64").out
    assert not run_cli("train", "m.jaxseg", *pairs, "-o", "run", "--steps", "1").code
    assert not run_cli("evaluate", "run", *pairs).code
    command = [sys.executable, "-m", "jaxseg", "predict", "m.jaxseg", "images/0.png", "-o", "0.png"]
    assert "padded with zeros" in subprocess.run(command, capture_output=True, text=True).stderr
    x = np.pad(np.float32(Image.open("images/0.png")), [(0, 0), (0, 1)])
    expected = forward(model, x[None, ..., None])[0, :, :-1].argmax(-1)
    np.testing.assert_array_equal(np.asarray(Image.open("0.png")) > 0, expected)


@slow
@tiny
def test_an_edited_unet_is_saved_for_any_size(tmp_path):
    model = edited_unet()
    x = picture((2, 9, 13, 1))
    assert error(forward(saved(model, tmp_path), x), forward(model, x)) <= 1e-5


@slow
@tiny
@exhaustive
def test_jaxsegs_layers_are_saved_with_open_sizes(tmp_path):
    def resized(y):
        y = layers.avg_pool(layers.pad(y, [(1, 0), (2, 1)], "replicate"), 3, 2, 1, ceil_mode=True)
        y = layers.pixel_shuffle(jnp.tile(layers.max_pool(y, 2, ceil_mode=True), 2), 2)
        return layers.resize(y, scale=1.5) * layers.adaptive_avg_pool(y, 1)

    model = Net(resized)
    loaded = saved(model, tmp_path)
    for size in ((14, 20), (18, 10)):
        x = picture((1, *size, 1))
        assert error(forward(loaded, x), forward(model, x)) <= 1e-5


@slow
@tiny
@pytest.mark.parametrize(
    ("is_special", "taken", "refused"),
    [
        (lambda height, width: height % 4 == 0, (40, 52), (10, 12)),
        pytest.param(lambda height, width: height == width, (40, 52), (32, 32), marks=exhaustive),
        (lambda height, width: (height, width) == (16, 24), (40, 52), (16, 24)),
        pytest.param(lambda height, width: not width % 10, (40, 52), (8, 20), marks=exhaustive),
        pytest.param(lambda height, width: height == 5000, (40, 52), (5000, 2), marks=exhaustive),
    ],
)
def test_a_size_at_which_the_code_goes_another_way_is_refused(tmp_path, is_special, taken, refused):
    model = Net(lambda y: -y if is_special(*y.shape[1:3]) else y)
    loaded = saved(model, tmp_path)
    x = picture((1, *taken, 1))
    assert error(forward(loaded, x), forward(model, x)) <= 1e-5
    with pytest.raises(JaxsegError, match="and not for {}x{}".format(*refused)):
        jaxseg.Predictor(loaded).logits(picture((*refused, 1)))


@slow
@tiny
@exhaustive
def test_a_test_of_the_size_that_only_spares_work_is_no_guard(tmp_path):
    def padded(y):
        extra = -y.shape[1] % 8
        return jnp.pad(y, [(0, 0), (0, extra), (0, 0), (0, 0)]) if extra else y

    loaded = saved(Net(padded), tmp_path)
    for x in (X, X[:, :10]):
        assert error(forward(loaded, x), forward(Net(padded), x)) <= 1e-5


@slow
@tiny
@exhaustive
def test_a_model_of_one_size_is_saved_with_a_notice(tmp_path, caplog):
    model = Net(lambda y: y + picture((8, 12, 2)))
    with caplog.at_level(logging.WARNING, "jaxseg"):
        loaded = saved(model, tmp_path)
    assert "fixes a size" in caplog.text
    with pytest.raises(JaxsegError, match="--window 8x12"):
        jaxseg.Predictor(loaded).logits(X)


@pytest.mark.parametrize(
    ("last", "shape", "message"),
    [
        (abs, (1, 8, 12), "fails on an input of shape"),
        (abs, (8, 12), "no batch axis"),
        pytest.param(
            lambda y: jax.pure_callback(abs, y, y),
            (8, 12, 1),
            r"cannot hold its pure_callback at models/test_any_module.py:\d+",
            marks=[slow, tiny],
        ),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(tmp_path, last, shape, message):
    with pytest.raises(JaxsegError, match=message):
        saved(Net(last), tmp_path, shape)
    assert not list(tmp_path.iterdir())
