"""Every strategy gives the whole-image answer, within its budget."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import jaxseg
from jaxseg import JaxsegError, Predictor, layers
from jaxseg.engine import memory as budget
from jaxseg.engine.tiled import fitting
from jaxseg.engine.whole import WholeProgram
from jaxseg.models.layers import UNDRAWN
from jaxseg.sharding.hlo import bytes_per_device
from tests.helpers import error, picture, small_unet

MESHES = [{"height": 1}, {"height": 2}, {"width": 3}, {"height": 2, "width": 2}]


def within(model, x, mesh, share):
    """A predictor with this share of the whole input's room, and the whole input's answer."""
    whole = Predictor(model, mesh)
    weights = sum(array.nbytes for array in jax.tree.leaves(nnx.state(model)))
    memory = int(weights + share * (whole.plan(x.shape).bytes_per_device - weights))
    return Predictor(model, mesh, memory=memory), whole.logits(x)


def check(predictor, x, expected):
    plan = predictor.plan(x.shape)
    assert plan.strategy != "whole"
    assert (
        bytes_per_device(predictor.lower(x.shape).compile()) <= plan.bytes_per_device <= plan.budget
    )
    assert error(predictor.logits(x), expected) <= 1e-5


@pytest.mark.parametrize(
    "seed",
    [
        0,
        *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.exhaustive]) for n in range(1, 14)),
    ],
)
def test_random_unets(seed):
    rng = np.random.default_rng(seed)
    dims = 3 if seed % 5 == 4 else 2
    model = small_unet(
        2,
        3,
        dims,
        seed=seed,
        widths=(8, 12, 16)[: 2 if dims == 3 else rng.integers(2, 4)],
        norm=["batch", "instance", None, "group"][seed % 4],
        down=rng.choice(["pool", "conv"]).item(),
        up=rng.choice(["transposed", "linear"]).item(),
        padding=rng.choice(["same", "same", "valid"]).item(),
    )
    size = rng.integers(150, 260, 2) if dims == 2 else rng.integers(50, 70, 3)
    x = picture((rng.integers(1, 3), *size, 2), seed)
    predictor, expected = within(
        model, x, jaxseg.make_mesh(**MESHES[rng.integers(4)]), rng.uniform(0.3, 0.7)
    )
    check(predictor, x, expected)


def test_statistics_are_recomputed_when_the_host_is_full(monkeypatch):
    monkeypatch.setattr(fitting, "host_memory", lambda: 20_000)
    model, x = small_unet(norm="instance", widths=(4, 8)), picture((1, 171, 203, 3))
    predictor, expected = within(model, x, jaxseg.make_mesh(height=1), 0.3)
    assert predictor.plan(x.shape).host_bytes <= 10_000
    check(predictor, x, expected)


@pytest.mark.slow
def test_an_imported_model_with_global_ops():
    torch = pytest.importorskip("torch")
    from tests.torch_helpers import calibrate, run

    F = torch.nn.functional

    class Global(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.gate = torch.nn.Conv2d(3, 8, 5, 2, 2), torch.nn.Conv2d(8, 8, 1)
            self.wide = torch.nn.Conv2d(8, 8, 3, padding=3, dilation=3, padding_mode="reflect")
            self.up = torch.nn.ConvTranspose2d(24, 2, 3, 2, 1)

        def forward(self, x):
            y = self.first(x).relu()
            y = y * self.gate(y.mean((2, 3), True) + y.amax((2, 3), True)).sigmoid()
            pyramid = F.interpolate(F.adaptive_avg_pool2d(y, 3), y.shape[2:], mode="bilinear")
            rows = F.max_pool2d(y, 3, 1, 1) - y.mean(3, True) + y.flip(2)
            y = self.up(torch.cat([self.wide(y), pyramid, rows], 1))
            return F.interpolate(
                F.avg_pool2d(y, 3, 2, 1, True, False),
                x.shape[2:],
                mode="bicubic",
                align_corners=True,
            )

    module = calibrate(Global(), (3, 64, 80))
    x = picture((1, 211, 245, 3))
    predictor, _ = within(
        jaxseg.from_torch(module, (3, 64, 80)), x, jaxseg.make_mesh(height=2), 0.4
    )
    check(predictor, x, run(module, x))


def test_the_memory_that_a_refusal_names_is_enough():
    model, shape = small_unet(widths=(4, 8)), (1, 90, 110, 3)
    with pytest.raises(JaxsegError, match="does not fit") as refusal:
        Predictor(model, jax.devices()[:1], memory="4KiB").plan(shape)
    memory = re.search(r"--memory (\S+B)", str(refusal.value))[1]
    plan = Predictor(model, jax.devices()[:1], memory=memory).plan(shape)
    assert plan.bytes_per_device <= budget.parse_memory(memory)


def test_a_module_with_no_graph_is_refused_with_the_cause_and_a_device_count():
    class Mine(nnx.Module):
        def __init__(self):
            self.conv = layers.Conv(3, 8, 3, padding=1, rngs=UNDRAWN)

        def __call__(self, x):
            jax.debug.callback(lambda mean: None, x.mean())
            return self.conv(x)

    with pytest.raises(JaxsegError, match=r"has a side effect.*about (\d+) devices") as refusal:
        Predictor(Mine(), jax.devices()[:1], memory="1MiB").plan((1, 200, 200, 3))
    count = int(re.search(r"about (\d+)", str(refusal.value))[1])
    assert Predictor(Mine(), jax.devices()[:count], memory="1MiB").plan((1, 200, 200, 3))


def test_running_out_of_memory_gives_the_next_thing_to_try(monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes")

    monkeypatch.setattr(WholeProgram, "forward", exhausted)
    with pytest.raises(JaxsegError, match="Try --memory 614"):
        Predictor(small_unet(widths=(4,)), jax.devices()[:1], memory="1GiB").logits(
            picture((8, 8, 3))
        )


@pytest.mark.parametrize(
    ("text", "nbytes"), [("4GiB", 2**32), ("1.5 gb", 15 * 10**8), (4096, 4096), ("2G", 2 * 10**9)]
)
def test_memory_is_read(text, nbytes):
    assert budget.parse_memory(text) == nbytes


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "0", "4"])
def test_unreadable_memory_is_refused(text):
    with pytest.raises(JaxsegError, match="as in 4GiB"):
        budget.parse_memory(text)


def test_the_plan_holds_every_output_and_takes_the_further_inputs_that_a_model_knows():
    torch = pytest.importorskip("torch")

    class TwoHeads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.aux = torch.nn.Conv2d(3, 2, 1), torch.nn.Conv2d(1, 64, 1)

        def forward(self, x, guide):
            return {"out": self.out(x), "aux": self.aux(guide)}

    model = jaxseg.from_torch(TwoHeads(), [(3, 16, 24), (1, 16, 24)], output="all")
    predictor = Predictor(model, jax.devices()[:1])
    plan = predictor.plan((256, 256, 3))
    assert plan == predictor.plan((256, 256, 3), (256, 256, 1))
    assert plan.output_shape == (1, 256, 256, 2) and plan.bytes_per_device >= 256 * 256 * 70 * 4
