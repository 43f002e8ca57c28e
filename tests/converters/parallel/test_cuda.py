"""What CUDA tensors need, tested with mocks, and by sending CPU tensors through DLPack."""

import types
from contextlib import contextmanager

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn

import jaxseg
from jaxseg.converters.parallel import transfer
from jaxseg.converters.parallel.devices import Devices
from jaxseg.converters.parallel.tape import TensorLayout
from jaxseg.engine.runtime import Runtime
from tests.converters.parallel.helpers import (
    X,
    assert_alike,
    assert_same_run,
    step,
    tiny_twins,
    twins,
)

pytestmark = pytest.mark.tiny


@pytest.fixture
def cuda(monkeypatch):
    """PyTorch's notion of the current GPU, and a note of each that it waits for."""
    state = types.SimpleNamespace(current=0, awaited=[])

    def set_device(device):
        state.current = device if isinstance(device, int) else device.index

    @contextmanager
    def device(chosen):
        before = state.current
        set_device(chosen)
        yield
        set_device(before)

    def current_stream(gpu):
        return types.SimpleNamespace(synchronize=lambda: state.awaited.append(gpu.index))

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current)
    for function in (set_device, device, current_stream):
        monkeypatch.setattr(torch.cuda, function.__name__, function)
    return state


class OnGpu1(torch.Tensor):
    device = torch.device("cuda:1")
    is_cuda = True


def test_tensors_cross_by_dlpack_under_a_mesh(monkeypatch):
    def loop(model):
        x = X.clone().requires_grad_()
        with jax.set_mesh(jaxseg.make_mesh(height=2, width=2)):
            return step(model, x), x.grad

    monkeypatch.setattr(transfer, "crosses_by_dlpack", lambda *_: True)
    assert_same_run(loop, *twins())


def test_the_current_gpu_is_left_as_it_was(cuda, monkeypatch):
    block_until_ready = jax.block_until_ready

    def as_xla_does(arrays):
        cuda.current = 3
        return block_until_ready(arrays)

    monkeypatch.setattr(jax, "block_until_ready", as_xla_does)
    y = tiny_twins(lambda net, x: net.conv(x))[1](X)
    assert cuda.current == 0
    y.sum().backward()
    assert cuda.current == 0


def test_a_tensor_is_exported_while_its_own_gpu_is_current(cuda, monkeypatch):
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda tensor: cuda.current)
    assert transfer._handed_over(torch.ones(2).as_subclass(OnGpu1), "gpu") == 1
    assert cuda.current == 0


def test_an_array_is_held_until_pytorch_has_copied_it(cuda, monkeypatch):
    monkeypatch.setattr(
        transfer, "_seen_by_torch", lambda array: torch.from_dlpack(array).as_subclass(OnGpu1)
    )
    layout = TensorLayout.of(torch.ones(3))
    y = transfer.to_torch(jax.numpy.arange(3.0), layout, torch.device("cpu"), is_map=False)
    assert cuda.awaited == [1] and y.tolist() == [0, 1, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="here the tensors would really move")
def test_a_model_may_name_its_gpu():
    def code(net, x, device):
        ramp = torch.linspace(0, 1, x.shape[-1], device=device)
        return net.conv(x.to(device) + (ramp.cuda() if device == "cuda" else ramp))

    plain, wrapped = tiny_twins(code)
    assert_alike(wrapped(X, "cuda"), plain(X, "cpu"))


def test_few_buffers_cross_and_only_those_that_changed(monkeypatch):
    def build():
        layers = [(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)) for _ in range(4)]
        module = nn.Sequential(*(nn.Sequential(*pair) for pair in layers))
        module[0].requires_grad_(False)
        return module

    sent = {}
    fetched = []
    on = transfer.Pack.on
    seen = transfer._seen_by_torch
    monkeypatch.setattr(
        transfer.Pack, "on", lambda pack, mesh: sent.setdefault(pack, on(pack, mesh))
    )
    monkeypatch.setattr(transfer, "_seen_by_torch", lambda x: fetched.append(x) or seen(x))
    model = twins(build, devices=2)[1]
    step(model)
    # The trained weights, the frozen ones and the statistics go. The gradients, the statistics
    # and each device's part of the output come back.
    assert (len(sent), len(fetched)) == (3, 4)
    step(model)
    assert len(sent) == 4
    model[1][0].weight.data += 1
    step(model)
    assert len(sent) == 6


def test_the_default_budget_leaves_out_what_pytorch_holds(cuda, monkeypatch):
    card = types.SimpleNamespace(total_memory=16 * 2**30)
    held = {0: 10 * 2**30, 1: 0}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda number: card)
    monkeypatch.setattr(torch.cuda, "memory_reserved", held.__getitem__)
    runtime = Runtime(jax.devices()[:2], "12GiB")
    runtime.platform = "gpu"
    runtime.workspace = 2**30
    assert Devices(None, None, None)._beside_pytorch(runtime).budget == 5 * 2**30
    assert Devices(None, "12GiB", None)._beside_pytorch(runtime).budget == 12 * 2**30


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.bfloat16])
def test_tensors_of_any_type_cross(dtype):
    mask = (torch.arange(X.shape[-1]) % 3).to(dtype)
    assert_same_run(step, *tiny_twins(lambda net, x: net.conv(x) * mask))


@pytest.mark.parametrize("is_kept_on_disk", [True, False])
def test_integers_of_64_bits_reach_the_backward_pass_whole(is_kept_on_disk, monkeypatch):
    def code(net, x):
        large = (x * 2.0**40).long()
        small = large.min() % 5
        y = net.other(net.conv(x) * (large % 7 + (large >> 38)))
        return net.conv(y.sin() * (large % 11 + small)), large

    def loop(model):
        y, large = model(X.float())
        y.square().mean().backward()
        assert torch.equal(large, (X.float() * 2**40).long())
        return [y]

    if not is_kept_on_disk:
        monkeypatch.setattr("jaxseg.engine.runtime.open_disk_cache", lambda by_default: None)
    assert_same_run(loop, *tiny_twins(code, dtype=torch.float32), 1e-5)


def test_integers_of_64_bits_cross_whole():
    def code(net, x, labels):
        return net.conv(x) * 2**40, labels + 1

    labels = X.argmax(1) * 2**40
    theirs, ours = (model(X.float(), labels) for model in tiny_twins(code, dtype=torch.float32))
    assert np.array_equal(ours[1], theirs[1]) and ours[1].dtype == torch.int64
