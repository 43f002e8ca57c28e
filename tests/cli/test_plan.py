"""`jaxseg plan` and `jaxseg info`, and the memory that the reference U-Nets compile to."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import jaxseg
from benchmarks.plain_flax import PlainUNet
from jaxseg.inference import selftest
from jaxseg.models.layers import UNDRAWN
from jaxseg.sharding import devices
from jaxseg.sharding.gpus import compiler_options, described_gpus
from jaxseg.sharding.hlo import largest_tensor
from tests.helpers import run_cli, small_unet
from tests.marks import needs_gpu_compiler
from tests.scratch import ROOT

GIB, FRAME = 2**30, (2160, 3840, 3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "model.jaxseg"
    jaxseg.save(small_unet(widths=(4, 8)), path)
    return path


def test_plan_prints_mesh_memory_and_collectives(model):
    result = run_cli("plan", model, "--shape", "135x241", "--mesh", "height=2,width=2")
    assert result.code == 0
    for text in ("height=2,width=2", "per device", "collective-permute", "whole", "6 by hand"):
        assert text in result.out


@pytest.mark.parametrize("flags", [(), ("--train",)])
def test_plan_counts_the_convolutions_that_need_a_halo(tmp_path, flags):
    jaxseg.save(small_unet(widths=(4,)), tmp_path / "model.jaxseg")
    words = ("plan", tmp_path / "model.jaxseg", "--shape", "32x32", "--devices", 2, "--json")
    assert json.loads(run_cli(*words, *flags, "--halos", "xla").out)["halos"] == {
        "xla": 2,
        "manual": 0,
    }


def test_plan_explains_a_budget(model):
    result = run_cli(
        "plan", model, "--shape", "900x700", "--devices", 1, "--memory", "8MiB", "--json"
    )
    plan = json.loads(result.out)
    assert plan["bytes_per_device"] <= 8 * 2**20
    assert plan["strategy"] != "whole" and "tiles" in plan["reason"]


@needs_gpu_compiler
def test_plan_for_a_gpu_says_what_it_leaves_out(model):
    result = run_cli("plan", model, "--shape", "135x241", "--devices", 2, "--gpu", "t4")
    assert "described T4, and not run" in result.out and "workspace" in result.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "3x64x64"], "This model is 2-D"),
        (["--shape", "wide"], "as in --shape 2160x3840"),
        (["--shape", "1x64"], "at least 2"),
        (["--shape", "64x64", "--mesh", "depth=2"], "cannot be split along 'depth'"),
        (["--shape", "64x64", "--mesh", "height=3", "--devices", "2"], "takes 3 devices, not 2"),
        (["--shape", "64x64", "--gpu", "voodoo"], "Use p40, t4"),
        (["--shape", "64x64", "--halos", "none"], "Use auto, xla, manual"),
        (["--shape", "64x64", "--precision", "int4"], "Use float32"),
    ],
)
def test_a_mistake_names_its_fix(model, flags, message):
    result = run_cli("plan", model, *flags)
    assert result.code == 1 and message in result.err and not result.out


def test_info(model):
    assert f"jax {jax.__version__}" in run_cli("info").out
    described = run_cli("info", model).out
    assert "UNet, widths 4-8" in described and "Recipe" in described


def test_info_names_the_extra_when_a_gpu_is_idle(monkeypatch):
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    jax.devices()
    jax.config.update("jax_platforms", None)
    try:
        assert "Install jaxseg's `cuda` extra" in run_cli("info").err
    finally:
        jax.config.update("jax_platforms", "cpu")


@pytest.mark.slow
@pytest.mark.tiny
def test_the_self_test_passes():
    result = run_cli("info", "--check", "--devices", 6)
    assert result.code == 0 and result.out.count("halos on") == 12 and "in tiles" in result.out


def test_a_failed_self_test_is_an_error(monkeypatch):
    monkeypatch.setattr(selftest, "self_test", lambda _: [("2-D forward", float("nan"))])
    assert run_cli("info", "--check").code == 1


def reference(up):
    """The 2-D reference as milesial builds it. With linear upsampling, the way up is narrower."""
    down = [(w, w) for w in (64, 128, 256, 512, 512)]
    narrow = [*down, (512, 256), (256, 128), (128, 64), (64, 64)]
    return jaxseg.UNet(3, 2, rngs=UNDRAWN, up=up, block_widths=narrow if up == "linear" else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "count", "halos", "documented"),
    [
        pytest.param(None, 4, "auto", 1.70, marks=pytest.mark.exhaustive),
        pytest.param("p40", 1, "auto", 8.18, marks=needs_gpu_compiler),
        pytest.param("p40", 2, "auto", 3.41, marks=needs_gpu_compiler),
        pytest.param("p40", 4, "auto", 1.76, marks=needs_gpu_compiler),
        pytest.param("p40", 2, "manual", 3.16, marks=[needs_gpu_compiler, pytest.mark.exhaustive]),
        pytest.param("p40", 4, "manual", 1.64, marks=needs_gpu_compiler),
    ],
)
def test_the_reference_at_4k_takes_what_the_docs_say(gpu, count, halos, documented):
    layout = described_gpus(gpu, count) if gpu else jax.devices()[:count]
    plan = jaxseg.Predictor(reference("transposed"), layout, memory="20GiB", halos=halos).plan(
        FRAME
    )
    assert plan.strategy == "whole" and set(plan.collectives) <= {"collective-permute"}
    assert plan.bytes_per_device / GIB == pytest.approx(documented, rel=0.05)
    assert f"| {documented:.2f} |" in (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    who = "xla" if gpu and halos == "auto" else "manual"
    assert plan.halos[who] == sum(plan.halos.values()) == (18 if count > 1 else 0)


@pytest.mark.slow
@needs_gpu_compiler
def test_the_reference_in_flaxs_own_layers_takes_as_little():
    abstract = nnx.eval_shape(lambda: PlainUNet(nnx.Rngs(0)))
    model = jax.tree.map(lambda a: np.broadcast_to(np.float32(0), a.shape), abstract)
    plan = jaxseg.Predictor(model, described_gpus("p40", 4), memory="20GiB").plan(FRAME)
    assert plan.bytes_per_device / GIB <= 1.1 * 1.76
    assert plan.halos == {"xla": 18, "manual": 0} and set(plan.collectives) == {
        "collective-permute"
    }


@pytest.mark.slow
@needs_gpu_compiler
@pytest.mark.parametrize(("count", "limit"), [(2, 3.6), (4, 2.0)])
def test_linear_upsampling_at_4k_leaves_its_halos_to_xla_too(count, limit):
    plan = jaxseg.Predictor(reference("linear"), described_gpus("p40", count)).plan(FRAME)
    assert plan.halos == {"xla": 18, "manual": 0} and set(plan.collectives) == {
        "collective-permute"
    }
    assert plan.bytes_per_device <= limit * GIB


@pytest.mark.slow
@needs_gpu_compiler
def test_manual_halos_are_the_lever_before_tiles():
    cards, model = described_gpus("p40", 2), reference("transposed")
    plan = jaxseg.Predictor(model, cards, memory="3.25GiB").plan(FRAME)
    assert plan.strategy == "whole" and plan.halos["xla"] == 0 and "manual halos" in plan.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dims", "memory"),
    [
        pytest.param(2, 1, marks=pytest.mark.exhaustive),
        (2, 2),
        pytest.param(3, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_the_references_fit_small_budgets(dims, memory):
    solid = jaxseg.UNet(1, 2, 3, rngs=UNDRAWN, widths=(32, 64, 128, 256), norm="instance")
    model, shape = (
        (reference("transposed"), (2160, 3840, 3)) if dims == 2 else (solid, (200, 300, 300, 1))
    )
    plan = jaxseg.Predictor(model, jax.devices()[:1], memory=memory * GIB).plan(shape)
    assert plan.bytes_per_device <= memory * GIB


@needs_gpu_compiler
def test_no_tensor_on_a_gpu_reaches_2_to_the_31():
    (gpu,) = described_gpus("h100", 1)
    predictor = jaxseg.Predictor(small_unet(widths=(64,)), [gpu], memory="70GiB")
    shape = (6000, 6000, 3)
    assert "2^31" in predictor.plan(shape).reason
    assert largest_tensor(predictor.lower(shape).compile(compiler_options(gpu))) < 2**31
