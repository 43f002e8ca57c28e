"""`SpatialParallel` does what the module that it wraps would do."""

import collections
import dataclasses
import sys

import jax
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxseg
from jaxseg import JaxsegError
from tests.converters.parallel.helpers import (
    Small,
    X,
    assert_same_run,
    image,
    step,
    tiny_twins,
    twins,
)

pytestmark = pytest.mark.tiny


def test_an_ordinary_loop():
    def loop(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        average, found = torch.optim.swa_utils.AveragedModel(model), []
        for seed in range(3):
            optimizer.zero_grad()
            found += [step(model, image(2, 2, 13, 17, seed=seed + more)) for more in (0, 5)]
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            average.update_parameters(model)
        with torch.inference_mode():
            return [*found, average.eval()(X).clone(), torch.rand(3)]

    assert_same_run(loop, *twins())


@pytest.mark.slow
def test_modes_freezing_settings_and_sizes_may_change():
    def build():
        module = Small(lambda net, y: net.head(y) * net.gain)
        module.gain = 1.0
        return module

    def loop(model):
        model.stem.requires_grad_(False)
        found = [step(model), model.stem[0].weight.grad]
        model.stem.requires_grad_(True)
        model.deep.eval()
        found.append(step(model))
        model.gain = 3.0
        found.append(step(model.train(), image(1, 2, 21, 10)))
        with torch.no_grad():
            return [*found, model(image(3, 2, 13, 17))]

    assert_same_run(loop, *twins(build))


def test_input_gradients_and_several_forwards_before_one_backward():
    def loop(model):
        first, second = X.clone().requires_grad_(), X.flip(2).requires_grad_()
        loss = (model(first).relu_() * model(second)).mean()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises((RuntimeError, JaxsegError), match="retain_graph"):
            model(first).sum().backward() or loss.backward()
        return first.grad, second.grad

    assert_same_run(loop, *twins())


Pair = collections.namedtuple("Pair", "fine coarse")


@dataclasses.dataclass
class Result:
    maps: Pair
    more: dict


def many_outputs(net, y, other, vector, index, *, scale):
    y = y * net.dense(vector)[:, :, None, None] + net.stem(other) + net.dense.weight[index].sum()
    logits = net.head(y) * scale
    more = {
        "classes": logits.mean((2, 3)),
        "labels": logits.argmax(1),
        "stack": torch.stack([logits, 2 * logits], 1),
        "penalty": y.abs().mean(),
        "nothing": None,
    }
    return Result(Pair(logits, net.side(y[:, :, ::2, ::2])), more)


@pytest.mark.parametrize("memory", [None, pytest.param("250KiB", marks=pytest.mark.slow)])
def test_several_inputs_and_outputs(memory):
    def loop(model):
        x = image(2, 2, 61, 75) if memory else X
        other, vector = x.flip(3).requires_grad_(), torch.rand(2, 4).double().requires_grad_()
        result = model(x, other, vector, torch.tensor([3, 0]), scale=2)
        assert type(result) is Result and type(result.maps) is Pair
        more = result.more
        # The coarse head is left out, so its parameters must get no gradient at all.
        (more["stack"].sin().mean() + more["classes"].sum() + more["penalty"]).backward()
        return [*result.maps, more, other.grad, vector.grad]

    plain, wrapped = twins(lambda: Small(many_outputs), devices=3, memory=memory)
    assert_same_run(loop, plain, wrapped)
    assert wrapped.side.weight.grad is None


@pytest.mark.slow
def test_checkpoints_hooks_and_weights_that_the_forward_pass_writes():
    def tail(net, y):
        net.head.weight.data.clamp_(-0.3, 0.3)
        return net.head(checkpoint(net.deep, y, use_reentrant=False))

    def build():
        module = Small(tail)
        module.stem.register_forward_hook(lambda _, args, y: y + 1)
        module.head.weight.register_hook(lambda gradient: 2 * gradient)
        nn.utils.spectral_norm(module.stem[0])
        return module

    def loop(model):
        with torch.no_grad():
            return [model(X), *torch.enable_grad()(lambda: [step(model), step(model)])()]

    assert_same_run(loop, *twins(build))


def test_dropout_follows_pytorchs_seed():
    model = jaxseg.SpatialParallel(nn.Dropout(0.25), jax.devices()[:2])
    x = torch.ones(1, 2, 40, 50, requires_grad=True)
    torch.manual_seed(0)
    first, second = model(x), model(x)
    torch.manual_seed(0)
    assert torch.equal(model(x), first) and not torch.equal(first, second)
    assert float((first == 0).float().mean()) == pytest.approx(0.25, abs=0.03)
    first.sum().backward()
    assert torch.equal(x.grad, first.detach())


def test_outputs_are_in_the_images_class():
    class Scan(torch.Tensor):
        pass

    x = X.as_subclass(Scan)
    x.spacing = 0.5
    y = tiny_twins(lambda net, x: net.conv(x))[1](x)
    assert type(y) is Scan and y.spacing == 0.5 and y.is_contiguous()


@pytest.mark.parametrize("shape", [(1, 3, 9, 9), (1, 2, 1, 9, 9), (1, 2, 0, 9)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int64])
def test_an_input_that_pytorch_rejects_gets_pytorchs_error(shape, dtype):
    messages = []
    for model in tiny_twins(lambda net, x: net.conv(x)):
        with pytest.raises(RuntimeError) as caught:
            model(torch.ones(shape, dtype=dtype))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_what_cannot_run_is_refused_by_name():
    model = tiny_twins(lambda net, x: net.conv(x))[1]
    with pytest.raises(JaxsegError, match="double backward"):
        torch.autograd.grad(model(X).sum(), model.conv.weight, create_graph=True)
    with pytest.raises(JaxsegError, match=r"torch\.func"):
        torch.func.grad(lambda x: model(x).sum())(X)
    with pytest.raises(JaxsegError, match="There is no device 99"):
        jaxseg.SpatialParallel(model.module, device_ids=[0, 99])
    with pytest.raises(JaxsegError, match="batch on axis 0"):
        jaxseg.SpatialParallel(model.module, dim=1)


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_forked_workers_load_while_the_model_trains():
    model = jaxseg.SpatialParallel(nn.Conv2d(2, 1, 3).double(), jax.devices()[:2])
    options = {"num_workers": 2, "timeout": 60, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader([*X, *X], 2, **options)
    assert len([step(model, x) for _ in range(2) for x in loader]) == 4
    calling = torch.utils.data.DataLoader([X], collate_fn=lambda xs: model(xs[0]), **options)
    with pytest.raises(Exception, match="forked process"):
        list(calling)
