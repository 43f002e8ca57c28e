"""`SpatialParallel` does what the module that it wraps would do."""

import collections
import copy
import dataclasses
import io
import pickle
import sys

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils.checkpoint import checkpoint

import jaxseg
from jaxseg import JaxsegError
from jaxseg.sharding import transfer
from tests.converters.parallel.helpers import (
    Small,
    assert_alike,
    assert_same_run,
    gradients,
    image,
    twins,
)

pytestmark = pytest.mark.tiny
X = image(2, 2, 13, 17)


def step(model, x=X):
    y = model(x)
    y.square().mean().backward()
    return y.detach()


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
@pytest.mark.parametrize(("memory", "way"), [("1100KiB", "WholeFunction"), ("200KiB", "Tiled")])
def test_within_a_budget(memory, way, monkeypatch):
    from jaxseg.converters.parallel import engine

    chosen, choose = [], engine.within_budget
    monkeypatch.setattr(engine, "within_budget", lambda *a: chosen.append(choose(*a)) or chosen[0])
    x = image(1, 2, 83, 71)
    assert_same_run(lambda model: step(model, x), *twins(devices=2, memory=memory))
    assert type(chosen[0]).__name__.startswith(way)


@pytest.mark.parametrize("halos", ["manual", pytest.param("xla", marks=pytest.mark.slow)])
def test_activations_stay_split_at_odd_sizes(halos):
    def held(devices):
        model = twins(devices=devices, dtype=torch.float32)[1]
        with jaxseg.halos(halos):
            y = model(image(1, 2, 135, 121, dtype=torch.float32))
        residuals, nbytes = y.grad_fn.residuals, collections.Counter()
        for array in (*residuals.arguments, *residuals.activations):
            nbytes.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
        y.sum().backward()
        assert y.grad_fn.residuals is None
        return max(nbytes.values())

    assert held(4) <= 0.32 * held(1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_scaler_that_overflows(dtype):
    plain, wrapped = twins(dtype=torch.float32)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0)
    scaler, overflowed = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2**-16), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            y = wrapped(X.float())
        scaler.scale(y.float().square().mean()).backward()
        overflowed.append(not wrapped.head.weight.grad.isfinite().all())
        scaler.step(optimizer)
        scaler.update()
    assert y.dtype == dtype and overflowed == [dtype == torch.float16, False]
    assert_alike(y.float(), step(plain, X.float()), 0.03)
    assert_alike(gradients(wrapped), gradients(plain), 0.05)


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


def test_it_looks_like_the_module():
    module = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3))
    model = jaxseg.SpatialParallel(module, jax.devices()[:2], memory="1GiB")
    assert model.module is module and model[0] is module[0]
    assert list(map(id, model.parameters())) == list(map(id, module.parameters()))
    assert "net.0.weight" in nn.ModuleDict({"net": model}).state_dict()
    other = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3))
    model.load_state_dict(nn.DataParallel(other).state_dict())
    assert torch.equal(module[0].weight, other[0].weight)
    other.load_state_dict(model.double().eval().state_dict())
    assert module[1].running_mean.dtype == torch.float64 and not module.training

    class Scan(torch.Tensor):
        pass

    x = X.as_subclass(Scan)
    x.spacing = 0.5
    y = model(x)
    assert type(y) is Scan and y.spacing == 0.5 and y.is_contiguous()
    for clone in (copy.deepcopy(model), pickle.load(io.BytesIO(pickle.dumps(model)))):
        assert type(clone) is type(model) and clone[0].weight is not module[0].weight
        assert clone._engine.memory == "1GiB" and torch.equal(clone[0].weight, module[0].weight)


def test_what_cannot_run_is_refused_by_name(caplog):
    def wrapped(tail):
        return twins(lambda: Small(tail), devices=1)[1]

    model = wrapped(lambda net, y: setattr(net, "features", y) or net.head(y))
    with pytest.raises(JaxsegError, match="double backward"):
        torch.autograd.grad(model(X).sum(), model.head.weight, create_graph=True)
    assert "sets features" in caplog.text
    seen = []
    model.deep.register_forward_hook(lambda _, args, y: seen.append(y))
    with pytest.raises(JaxsegError, match="the forward hook at parallel/test_wrapper"):
        model(X)
    with pytest.raises(JaxsegError, match="the hook at parallel/test_wrapper"):
        wrapped(lambda net, y: (y.register_hook(lambda g: seen.append(g)), net.head(y))[1])(X)
    outside = torch.ones(1, dtype=torch.float64, requires_grad=True)
    with pytest.raises(JaxsegError, match="Pass that tensor to the model as an argument"):
        wrapped(lambda net, y: net.head(y) * outside)(X)
    with pytest.raises(JaxsegError, match="random numbers, at parallel/test_wrapper"):
        wrapped(lambda net, y: net.head(y) * np.random.rand())(X)
    with pytest.raises(JaxsegError, match="One input must be floats"):
        model(X.long())
    with pytest.raises(JaxsegError, match="Name the devices as JAX does"):
        jaxseg.SpatialParallel(model.module, [0, 1])


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_forked_workers_load_while_the_model_trains():
    model = jaxseg.SpatialParallel(nn.Conv2d(2, 1, 3).double(), jax.devices()[:2])
    options = {"num_workers": 2, "timeout": 60, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader([*X, *X], 2, **options)
    assert len([step(model, x) for _ in range(2) for x in loader]) == 4
    calling = torch.utils.data.DataLoader([X], collate_fn=lambda xs: model(xs[0]), **options)
    with pytest.raises(Exception, match="forked process"):
        list(calling)


def test_an_array_that_came_by_dlpack_is_placed_without_the_host():
    """As a CUDA tensor is."""
    x = jax.dlpack.from_dlpack(X.float().movedim(1, -1).contiguous())
    placed = transfer.place(x, jaxseg.make_mesh(height=2, width=2))
    assert np.array_equal(transfer.OnMesh(placed, x.shape), x)
