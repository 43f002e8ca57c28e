"""Meshes and memory levers change no result, and save what they should."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxseg
from jaxseg.engine.remat import LEVELS, rematerialised
from jaxseg.models.layers import UNDRAWN
from jaxseg.ops.cpu import at_any_size
from jaxseg.sharding.gpus import described_gpus
from jaxseg.training.batch import Batch
from jaxseg.training.step_programs import StepBuilder
from tests.helpers import gathered, run_cli, small_unet
from tests.marks import needs_gpu_compiler
from tests.training.helpers import Own, batch, gradients, program, trainer, worst

GIB = 2**30


def stepped(model, layout, data, **options):
    trained = trainer(model, layout, **options)
    trained.start()
    trained.train(Batch(*data))
    return trained


def test_dropout_and_batch_norm_do_not_depend_on_the_mesh():
    data = batch((3, 9, 11, 1))
    one, four = (stepped(Own(0.5), jax.devices()[:n], data) for n in (1, 4))
    assert worst(gradients(four), gradients(one)) < 1e-5
    assert worst(four.tensors(), one.tensors()) < 1e-6
    assert one.tensors()["drop.rngs.count"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("route", ["xla", "cpu"])
@pytest.mark.parametrize(
    "shape", [(2, 37, 51, 1), pytest.param((2, 9, 13, 11, 1), marks=pytest.mark.exhaustive)]
)
def test_sharded_gradients_match_one_devices(shape, route):
    """It needs no PyTorch, so it runs on the newest JAX too."""
    model, (x, labels) = small_unet(1, 2, len(shape) - 2, widths=(4, 8)), batch(shape)
    with jax.enable_x64(), jaxseg.halos("xla" if route == "xla" else "manual"), at_any_size(True):
        data = x.astype(np.float64), labels
        nnx.update(model, jax.tree.map(np.float64, nnx.state(model, nnx.Param)))
        one = stepped(model, jax.devices()[:1], data)
        many = stepped(model, jaxseg.make_mesh(batch=2, height=2, width=2), data)
        assert worst(gradients(many), gradients(one)) < 1e-8
        assert not gathered(program(many, *data).executable.compiled)


@pytest.mark.parametrize("level", list(LEVELS)[1:])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_recomputing_changes_no_gradient(level, platform, monkeypatch):
    monkeypatch.setattr("jaxseg.engine.remat.platform", lambda: platform)

    def network(x, trained, rest):
        skip = x = jax.nn.relu(x @ rest["frozen"])
        for weight in trained:
            x = jax.numpy.tanh(x @ weight) * jax.random.bernoulli(rest["key"], 0.7, x.shape)
        return (x + skip).sum(), (x.argmax(), rest["key"])

    weights = list(np.random.default_rng(0).normal(0, 0.5, (7, 4, 4)).astype(np.float32))
    arguments = (
        batch((2, 5, 5, 4))[0],
        weights[1:],
        {"frozen": weights[0], "key": jax.random.key(0)},
    )
    ours, plain = (
        jax.jit(jax.grad(f, 1, has_aux=True))(*arguments)[0]
        for f in (rematerialised(network, level), network)
    )
    np.testing.assert_allclose(ours, plain, 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.tiny
@pytest.mark.exhaustive
def test_a_budget_selects_recomputation_with_the_same_result():
    model, data, devices = small_unet(1, widths=(8, 8)), batch((1, 129, 131, 1)), jax.devices()[:4]
    plain = stepped(model, devices, data)
    limit = int(0.9 * program(plain, *data).bytes_per_device)
    lean = stepped(model, devices, data, memory=limit)
    assert program(lean, *data).level != "none" and not gathered(
        program(lean, *data).executable.compiled
    )
    assert worst(gradients(lean), gradients(plain)) < 1e-4
    assert worst(lean.tensors(), plain.tensors()) < 1e-5
    with pytest.raises(jaxseg.JaxsegError, match=r"the whole needs .* More devices"):
        stepped(Own(), devices, batch(), memory=100)


class Wide(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = nnx.Linear(1, 1031, rngs=rngs), nnx.Linear(1031, 2, rngs=rngs)

    def __call__(self, x):
        return self.second(jax.nn.relu(self.first(x)))


def test_accumulation_and_sharded_weights_change_no_result():
    data, loss = batch((4, 3, 5, 1)), jaxseg.losses.cross_entropy
    plain = stepped(Wide(), jax.devices()[:1], data, loss=loss)
    lean = stepped(Wide(), jax.devices()[:6], data, loss=loss, accumulate=2, shard_weights=True)
    assert worst(gradients(lean), gradients(plain)) < 1e-5
    assert worst(lean.tensors(), plain.tensors()) < 1e-6
    for held in (lean.state.model, lean.state.optimizer[0][0].trace):
        assert {s.data.shape for s in held["second.kernel"].addressable_shards} == {(172, 2)}
    # Another batch size has another mesh, which takes the state as it is.
    assert np.isfinite(lean.train(Batch(*batch((6, 3, 5, 1)))).loss)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_keeps_float32_weights(precision):
    devices, data = jax.devices()[:2], batch()
    half = trainer(Own(), devices, precision=precision)
    half.start()
    for _ in range(8):  # The first few may overflow.
        half.train(Batch(*data))
        if (found := gradients(half))["head.weight"].any():
            break
    assert 1e-5 < worst(found, gradients(stepped(Own(), devices, data))) < 0.05
    assert half.tensors()["head.weight"].dtype == np.float32


def test_an_overflow_halves_the_scale_and_skips_the_step():
    def steep(logits, labels):
        return 1e3 * jaxseg.losses.cross_entropy(logits, labels)

    trained = trainer(Own(), jax.devices()[:1], precision="float16", loss=steep)
    trained.start()
    before = trained.tensors()["head.weight"]
    assert not trained.train(Batch(*batch())).failed
    assert trained.state.scale.factor == 2**15
    np.testing.assert_array_equal(trained.tensors()["head.weight"], before)
    assert not any(trained.train(Batch(*batch())).failed for _ in range(14))
    assert (trained.tensors()["head.weight"] != before).any()


@pytest.mark.slow
@needs_gpu_compiler
@pytest.mark.parametrize(
    ("precision", "documented"),
    [("float32", 3.92), pytest.param("bfloat16", 2.33, marks=pytest.mark.exhaustive)],
)
def test_the_3d_reference_fits_four_cards(precision, documented):
    model = jaxseg.UNet(1, 2, 3, widths=(32, 64, 128, 256), norm="instance", rngs=UNDRAWN)
    options = {"memory": "5.5GiB", "precision": precision}
    trained = trainer(model, described_gpus("a100", 4), optax.adam(1e-3), **options)
    shapes = (jax.ShapeDtypeStruct((1, 200, 300, 300, 1), kind) for kind in ("float32", "int32"))
    step = trained.whole_step(Batch(*shapes), "blocks")
    assert step.bytes_per_device / GIB == pytest.approx(documented, rel=0.08)
    assert step.executable.halos == {"xla": 14, "manual": 0} and not gathered(
        step.executable.compiled
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_3d_reference_fits_four_cpu_devices():
    """A halo's gradient, held at its block's full size, would add 0.43 GiB. A block has eight."""
    model = jaxseg.UNet(1, 2, 3, widths=(32, 64, 128, 256), norm="instance", rngs=UNDRAWN)
    trained = trainer(model, jax.devices()[:4], optax.adam(1e-3))
    shapes = (jax.ShapeDtypeStruct((1, 184, 280, 280, 1), kind) for kind in ("float32", "int32"))
    assert trained.whole_step(Batch(*shapes), "blocks").bytes_per_device < 4.2 * GIB


@pytest.mark.slow
@needs_gpu_compiler
@pytest.mark.parametrize(("cards", "told"), [(1, True), (4, False)])
def test_a_tensor_too_large_for_cudnn_is_announced(cards, told, caplog, monkeypatch):
    monkeypatch.setattr(StepBuilder, "tiler", lambda *_: lambda budget: None)  # No tiles help.
    model = jaxseg.layers.Conv(1, 64, 3, padding=1, rngs=nnx.Rngs(0))
    trained = trainer(model, described_gpus("a100", cards), memory="1TiB")
    program(trained, *(jax.ShapeDtypeStruct((1, 6000, 6000, 1), k) for k in ("float32", "int32")))
    assert ("2^31" in caplog.text) == told


@pytest.mark.parametrize(
    "gpu", [(), pytest.param(("--gpu", "t4"), marks=[pytest.mark.slow, needs_gpu_compiler])]
)
def test_plan_for_training(tmp_path, gpu):
    jaxseg.save(small_unet(widths=(4,)), tmp_path / "model.jaxseg")
    flags = ("plan", tmp_path / "model.jaxseg", "--shape", "64x64", "--devices", 2, "--json", *gpu)
    predicting, training = (json.loads(run_cli(*flags, *more).out) for more in ((), ("--train",)))
    assert training["bytes_per_device"] > predicting["bytes_per_device"]
    assert "all-reduce" in training["collectives"]
    assert "Add --train" in run_cli(*flags, "--shard-weights").err
