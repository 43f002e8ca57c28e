"""A step in tiles has the loss, the gradients and the running statistics of the whole step."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxseg
from jaxseg import losses
from jaxseg.sharding.gpus import described_gpus
from jaxseg.training.batch import Batch
from jaxseg.training.step_programs import TiledStep
from tests.helpers import picture, run_cli, small_unet
from tests.marks import needs_gpu_compiler
from tests.training.helpers import batch, gradients, program, tiled, trainer, worst

slow, exhaustive = (
    [pytest.mark.slow, pytest.mark.tiny],
    [pytest.mark.slow, pytest.mark.tiny, pytest.mark.exhaustive],
)


def own_loss(logits, labels, weight_map=1):
    """It needs all the logits at once."""
    assert labels.shape == logits.shape[:-1]
    return (jnp.cumsum(jnp.tanh(logits[..., 0]) * weight_map, axis=1) * labels).std()


def doubled(model):
    state = nnx.state(model)
    nnx.update(model, jax.tree.map(lambda a: np.float64(a) if a.dtype == np.float32 else a, state))
    return model


def compare(model, data, devices, share, tolerance=1e-8, **options):
    """Step whole, and in tiles that have a share of the room that the whole step's maps take."""
    whole = trainer(model, jax.devices()[:1], **options)
    weights = sum(array.nbytes for array in whole.network.read().values())
    maps = program(whole, *data).bytes_per_device - 3 * weights
    budget = int(share * maps + 6 * weights)
    ours = tiled(trainer(model, jax.devices()[:devices], memory=budget, **options))
    step = program(ours, *data)
    assert max(np.prod(each.plan.counts) for each in step.tiled.passes) > 1
    executables = [e for each in step.tiled.passes for e in each.executables]
    assert all(executable.bytes_per_device <= budget for executable in executables)
    assert step.bytes_per_device <= budget
    found = []
    for each in (ours, whole):
        each.start()
        found.append(float(each.train(Batch(*data)).loss))
    assert found[0] == pytest.approx(found[1], rel=tolerance)
    assert worst(gradients(ours), gradients(whole)) <= tolerance
    theirs = whole.tensors()
    for name, array in whole.functions.buffers(ours.tensors()).items():
        assert abs(array - theirs[name]).max() <= tolerance * abs(theirs[name]).max()
    return step


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=slow if seed < 2 else exhaustive) for seed in range(14)]
)
def test_any_network_size_and_budget(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def one(*choices):
        return choices[rng.integers(len(choices))]

    dims, classes, padding = one(2, 2, 3), one(1, 2, 3), one("same", "same", "valid")
    design = {
        "norm": ("batch", "instance", "group", None)[seed % 4],
        "activation": one("relu", "gelu", "mish"),
        "down": one("pool", "conv"),
        "up": one("transposed", "linear"),
        "padding": padding if dims == 2 else "same",
        "bias": one(False, True),
    }
    size = rng.integers(70, 130, 2) if dims == 2 else rng.integers(24, 40, 3)
    x = np.float64(picture((one(1, 2), *size, 2), seed))
    data = x, rng.integers(-1, max(classes, 2), x.shape[:-1], np.int32), rng.random(x.shape[:-1])
    options = {
        "loss": one(losses.dice_cross_entropy, losses.focal, losses.tversky, own_loss),
        "accumulate": one(1, 2),
        "shard_weights": one(False, True),
    }
    # The host has room for everything, or only on disk, or for little anywhere.
    memory, disk = one((2**40, 0), (0, 2**40), (x.nbytes * 6, 0))
    monkeypatch.setattr("jaxseg.engine.tiled.host_buffers.memory_room", lambda: memory)
    monkeypatch.setattr("jaxseg.engine.tiled.host_buffers.disk_room", lambda: disk)
    with jax.enable_x64():
        model = doubled(small_unet(2, classes, dims, seed=seed, widths=(3, 4), **design))
        step = compare(model, data[: one(2, 3)], one(1, 2, 3, 4), rng.uniform(0.3, 0.5), **options)
    assert step.tiled.host_bytes <= memory + disk


def test_fit_turns_to_tiles_and_validates_in_them(caplog):
    data, device = [batch((1, 90, 110, 1))], jax.devices()[:1]
    models = [small_unet(1, widths=(8,), norm=None) for _ in range(2)]
    ours, whole = (
        jaxseg.fit(
            model, optax.sgd(0.1), data, steps=2, validation=data, mesh=device, memory=memory
        )
        for model, memory in zip(models, ("300KiB", None), strict=True)
    )
    assert "overlapping tiles" in caplog.text
    for row, expected in zip(ours, whole, strict=True):
        assert row == pytest.approx(expected, rel=1e-3) and row["loss"] == pytest.approx(
            expected["loss"], rel=1e-5
        )


@pytest.mark.slow
@pytest.mark.tiny
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_in_16_bits(precision):
    model, data = small_unet(1, widths=(8,)), batch((1, 90, 110, 1))
    half = tiled(trainer(model, jax.devices()[:2], memory="400KiB", precision=precision))
    whole = trainer(model, jax.devices()[:1])
    for each in (half, whole):
        each.start()
        for _ in range(8):  # The first few may overflow.
            assert not each.train(Batch(*data)).failed
            if gradients(each)["head.weight"].any():
                break
    assert 1e-5 < worst(gradients(half), gradients(whole)) < 0.05


@pytest.mark.slow
@pytest.mark.tiny
def test_a_converted_model_with_dropout_and_excitation():
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
            self.excite = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Sigmoid())
            self.drop = nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.2))
            self.head = nn.Sequential(nn.Conv2d(8, 1, 3, 1, 1), nn.Sigmoid())

        def forward(self, x):
            x = self.stem(x)
            pooled = x.mean((2, 3), keepdim=True) + x.amax((2, 3), keepdim=True)
            return self.head(self.drop(x * self.excite(pooled)))

    torch.manual_seed(0)
    x, labels = batch((2, 131, 150, 1))
    with jax.enable_x64():
        model = jaxseg.from_torch(Network().double(), (1, 32, 48))
        compare(model, (np.float64(x), labels), devices=3, share=0.4)


@pytest.mark.slow
@needs_gpu_compiler
def test_tiles_take_over_from_a_tensor_too_large_for_cudnn():
    model = small_unet(1, widths=(64,), norm=None)
    trained = trainer(model, described_gpus("a100", 1), memory="1TiB")
    step = program(trained, *(jax.ShapeDtypeStruct((1, 6000, 6000, 1), k) for k in ("f4", "i4")))
    assert isinstance(step, TiledStep)
    assert not any(
        e.is_too_large_for_cudnn() for each in step.tiled.passes for e in each.executables
    )


@pytest.mark.slow
@pytest.mark.tiny
@pytest.mark.exhaustive
def test_the_plan_shows_the_host_and_what_is_recomputed(tmp_path):
    jaxseg.save(small_unet(widths=(32, 32)), tmp_path / "model.jaxseg")
    flags = ("plan", tmp_path / "model.jaxseg", "--shape", "256x256", "--devices", 1, "--train")
    plan = json.loads(run_cli(*flags, "--memory", "8MiB", "--json").out)
    assert plan["strategy"] == "tiles" and plan["bytes_per_device"] <= 2**23
    # At least a map waits on the host, and at most the six before the norms, with cotangents.
    assert 1 <= plan["host_bytes"] / (256 * 256 * 32 * 4) <= 9 and 0 < plan["recomputed"] < 1
    assert "no tiles fit beside" in run_cli(*flags, "--memory", "2KiB").err
