"""What is called through the wrapper is split over the devices, and stays within its budget."""

import collections

import jax
import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch import nn

import jaxseg
from tests.converters.parallel.helpers import (
    Small,
    Tiny,
    X,
    assert_same_run,
    image,
    step,
    tiny_twins,
    twins,
)

pytestmark = pytest.mark.tiny
CLASS_WEIGHTS = torch.tensor([0.3, 2], dtype=torch.float64)


def losses(net, x, labels):
    y = net.conv(x)
    is_one = (labels == 1).to(y.dtype)
    return [
        F.cross_entropy(y, labels, ignore_index=255),
        F.cross_entropy(y, labels, CLASS_WEIGHTS, ignore_index=255, label_smoothing=0.2),
        F.cross_entropy(y, labels, ignore_index=255, reduction="none").square().mean(),
        F.cross_entropy(y, x.softmax(1), CLASS_WEIGHTS, label_smoothing=0.1),
        F.nll_loss(y.log_softmax(1), labels, ignore_index=255, reduction="sum") / 999,
        F.binary_cross_entropy(y[:, 0].sigmoid(), is_one, 1 + is_one),
        F.binary_cross_entropy_with_logits(y[:, 1], is_one, pos_weight=CLASS_WEIGHTS[1]),
        F.mse_loss(y, x) + F.l1_loss(y, x) + F.smooth_l1_loss(y, x) + F.huber_loss(y, x),
    ]


def test_losses_inside_the_model_are_split(runs):
    x = image(1, 2, 37, 45)
    labels = x.argmax(1)
    labels[:, :3] = 255

    def loop(model):
        found = model(x, labels)
        sum(found).backward()
        return found

    plain, wrapped = tiny_twins(losses, devices=4)
    assert_same_run(loop, plain, wrapped)
    assert len(runs) == 1
    plan = wrapped.plan(x, labels)
    assert not plan.gathers and "all-gather" not in plan.collectives


def test_a_label_that_is_no_class_gets_pytorchs_error():
    for model in tiny_twins(lambda net, x, labels: F.cross_entropy(net.conv(x), labels)):
        with pytest.raises(IndexError, match="Target 2 is out of bounds"):
            model(X, 2 * X.argmax(1))


class Predicts(Tiny):
    def __init__(self):
        super().__init__(lambda net, x: net.other(net.conv(x)))
        self.levels = nn.ModuleList([self.conv, self.other])

    @torch.no_grad()
    def predict(self, x):
        return self(x).argmax(1)


def test_methods_and_parts_are_split(runs):
    def loop(model):
        return [model.predict(X), model.conv(X), model.levels[0](X), model.forward(X)]

    assert_same_run(loop, *twins(Predicts, devices=2))
    assert [program.executable.mesh.size for program in runs] == [2] * 4


@pytest.mark.parametrize("halos", ["manual", pytest.param("xla", marks=pytest.mark.slow)])
def test_activations_stay_split_at_odd_sizes(halos):
    def held(devices):
        model = twins(devices=devices, dtype=torch.float32)[1]
        with jaxseg.halos(halos):
            y = model(image(1, 2, 135, 121, dtype=torch.float32))
        segment = model._handler._segments[-1]()
        residuals = segment.run.residuals
        nbytes = collections.Counter()
        for array in jax.tree.leaves((residuals.tensors, residuals.maps, residuals.activations)):
            nbytes.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
        y.sum().backward()
        assert segment.run is None or segment.run.residuals is None
        return max(nbytes.values())

    assert held(4) <= 0.32 * held(1)


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "is_tiled"), [("1100KiB", False), ("200KiB", True)])
def test_within_a_budget(memory, is_tiled, runs):
    x = image(1, 2, 83, 71)
    plain, wrapped = twins(devices=2, memory=memory)
    plan = wrapped.plan(x)
    assert plan.bytes_per_device <= plan.budget and (plan.strategy == "tiles") == is_tiled
    assert_same_run(lambda model: step(model, x), plain, wrapped)
    assert runs[0].bytes_per_device == plan.bytes_per_device


@pytest.mark.parametrize("work", ["forward", pytest.param("backward", marks=pytest.mark.slow)])
def test_running_out_of_memory_takes_the_next_way_to_save_some(work, monkeypatch, runs, caplog):
    from jaxseg.engine.whole import WholeProgram

    original = getattr(WholeProgram, work)
    failed = []

    def fails_at_first(function, *args):
        if not failed or function is failed[0]:
            failed.append(function)
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return original(function, *args)

    monkeypatch.setattr(WholeProgram, work, fails_at_first)
    x = image(1, 2, 83, 71)
    assert_same_run(lambda model: [step(model, x), step(model, x)], *twins(Small, devices=2))
    assert len(failed) == 1 and "Memory ran out" in caplog.text
    assert runs[-1].bytes_per_device < failed[0].bytes_per_device


def swin_of_torchvision():
    from torchvision.models.swin_transformer import SwinTransformer

    swin = SwinTransformer([2, 2], 4, [2], [2], [4, 4], stochastic_depth_prob=0)
    return nn.Sequential(swin.features, swin.permute)


def swin_of_monai():
    from monai.networks.nets.swin_unetr import SwinTransformer

    return SwinTransformer(3, 3, (4, 4), (2, 2), (2, 1, 1, 1), (1, 1, 1, 1), spatial_dims=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [swin_of_torchvision, pytest.param(swin_of_monai, marks=pytest.mark.exhaustive)]
)
def test_a_swins_windows_are_split(build):
    x = image(1, 3, 74, 58)

    def loop(model):
        y = model(x)
        y = y[1] if isinstance(y, list) else y
        y.sin().mean().backward()
        return [y]

    plain, wrapped = twins(build)
    assert_same_run(loop, plain, wrapped)
    assert not wrapped.plan(x).gathers
