"""Three SGD steps against PyTorch in train mode."""

import copy
import functools
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")

from torch import nn

import jaxseg
from benchmarks.references import Reference, copy_weights
from jaxseg.engine.tiled.planner import plan_passes
from jaxseg.models.layers import UNDRAWN
from jaxseg.training.batch import Batch
from tests.helpers import gathered, picture
from tests.torch_helpers import calibrate, to_torch
from tests.training.helpers import gradients, program, tiled, trainer, worst

MESHES = {"1": {"height": 1}, "6": None, "2x2x2": {"batch": 2, "height": 2, "width": 2}}
pytestmark = pytest.mark.tiny


def smp_unet():
    smp = pytest.importorskip("segmentation_models_pytorch")
    return smp.Unet("resnet18", 3, None, decoder_channels=(8, 8, 4), classes=2)


def nnunet():
    unet = pytest.importorskip("dynamic_network_architectures.architectures.unet")
    norm = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
    return unet.PlainConvUNet(
        *(1, 2, (4, 8), nn.Conv3d, 3, (1, 2), 2, 2, 2),
        **{"conv_bias": True, "nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}, **norm},
    )


def fastai_unet():
    learner = pytest.importorskip("fastai.vision.learner")
    from tests.training.learners import narrow_resnet

    fancy = {"self_attention": True, "act_cls": nn.Mish, "blur": True}
    module = learner.create_unet_model(narrow_resnet, 2, (64, 96), pretrained=False, **fancy)
    # The last layer only changes the tensor's class, but on the way it rounds float64 to float32.
    assert type(module.layers[-1]).__name__ == "ToTensorBase"
    del module.layers[-1]
    return module


# How to build each, and the shape that it trains at. nnU-Net takes only even sizes; these are odd
# a level down.
MODELS = {
    "unet2": (lambda: Reference(2, 3, (4, 8)), (2, 21, 27, 3)),
    "unet3": (lambda: Reference(3, 1, (4, 8)), (2, 7, 19, 13, 1)),
    "smp": (smp_unet, (2, 27, 37, 3)),
    "nnunet": (nnunet, (2, 6, 22, 14, 1)),
    "fastai": (fastai_unet, (2, 37, 51, 3)),
}


def criterion(logits, labels):
    """Dice plus weighted cross-entropy, with an ignore label."""
    counted, foreground = labels != 255, (labels == 1).to(logits.dtype)
    chance = logits.softmax(1)[:, 1] * counted
    dice = (2 * (chance * foreground).sum() + 1e-5) / (chance.sum() + foreground.sum() + 1e-5)
    weight = torch.tensor([1, 3], dtype=logits.dtype)
    return 1 - dice + nn.functional.cross_entropy(logits, labels, weight, ignore_index=255)


@functools.cache
def reference(name, dtype):
    """The model in jaxseg, and PyTorch's batch, loss, gradients and buffers at each step."""
    build, shape = MODELS[name]
    torch.manual_seed(0)
    traced = (shape[-1], *((64, 96) if len(shape) == 4 else (8, 16, 24)))
    module = calibrate(build(), traced).to(getattr(torch, dtype))
    if isinstance(module, Reference):
        dims, norm = (2, "batch") if len(shape) == 4 else (3, "instance")
        model = jaxseg.UNet(shape[-1], 2, dims, widths=(4, 8), norm=norm, rngs=UNDRAWN)
        copy_weights(module, model)
    else:
        model = jaxseg.from_torch(module, traced)
    optimizer, steps = torch.optim.SGD(module.train().parameters(), 0.05), []
    for seed in range(3):
        x = picture(shape, seed).astype(dtype)
        labels = np.where(x[..., :1] > 2.5, 255, x[..., :1] > 0).astype(np.int32)
        optimizer.zero_grad()
        loss = criterion(module(to_torch(x)), to_torch(labels)[:, 0].long())
        loss.backward()
        slopes = {k: p.grad.numpy() for k, p in module.named_parameters() if p.grad is not None}
        buffers = {k: b.numpy() for k, b in module.named_buffers()}
        steps.append(copy.deepcopy((x, labels, loss.item(), slopes, buffers)))
        optimizer.step()
    return model, steps


def check(name, mesh, dtype, tolerance, halos="auto", in_tiles=False):
    model, steps = reference(name, dtype)
    layout = jaxseg.make_mesh(**MESHES[mesh]) if MESHES[mesh] else jax.devices()[:6]
    loss = functools.partial(jaxseg.losses.dice_cross_entropy, weights=[1, 3], ignore=255)
    # In float32 no gradient is compared, so one parameter's is enough, and compiles far quicker.
    last = {list(steps[0][3])[-1]: optax.sgd(0.05)}
    with jaxseg.halos(halos):
        trained = trainer(model, layout, last if dtype == "float32" else None, loss=loss)
    trained = tiled(trained) if in_tiles else trained
    trained.start()
    for x, labels, expected, slopes, buffers in steps[: 3 if dtype == "float64" else 1]:
        assert float(trained.train(Batch(x, labels)).loss) == pytest.approx(expected, rel=tolerance)
        held = trained.tensors()
        for key, buffer in buffers.items():
            assert worst(held, {key: buffer}) <= tolerance if buffer.any() else not held[key].any()
        if dtype == "float64":
            assert worst(gradients(trained), slopes) <= tolerance
    step = program(trained, x, labels)
    assert not gathered(step.executable.compiled)
    assert bool(step.executable.halos["xla"]) == (halos == "xla" and mesh != "1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "unet2",
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("smp", "nnunet", "fastai")),
    ],
)
def test_three_steps_in_tiles(name, monkeypatch):
    def cut(*arguments):
        """The inputs are too small for any budget to need tiles."""
        return [replace(p, counts=(2, 3, 1)[: len(p.counts)]) for p in plan_passes(*arguments)]

    monkeypatch.setattr("jaxseg.engine.tiled.fitting.plan_passes", cut)
    with jax.enable_x64():
        check(name, "1", "float64", 1e-8, in_tiles=True)


def cases(quick, in_ci):
    def marks(name, mesh):
        if (name, mesh) == quick:
            return []
        if mesh in in_ci and name not in ("smp", "fastai"):
            return [pytest.mark.slow]
        return [pytest.mark.slow, pytest.mark.exhaustive]

    return [pytest.param(name, mesh, marks=marks(name, mesh)) for name in MODELS for mesh in MESHES]


@pytest.mark.parametrize(("name", "mesh"), cases(None, in_ci=("6",)))
def test_three_steps_in_float64(name, mesh):
    with jax.enable_x64():
        check(name, mesh, "float64", 1e-8)


@pytest.mark.parametrize(("name", "mesh"), cases(("unet2", "2x2x2"), in_ci=("2x2x2",)))
def test_three_steps_with_xlas_halos_as_on_gpus(name, mesh):
    with jax.enable_x64():
        check(name, mesh, "float64", 1e-8, halos="xla")


@pytest.mark.parametrize(("name", "mesh"), cases(None, in_ci=("2x2x2",)))
def test_the_first_step_in_float32(name, mesh):
    check(name, mesh, "float32", 1e-4)
