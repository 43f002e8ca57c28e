"""The wrapper stands where `nn.DataParallel` stood."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

torch = pytest.importorskip("torch")

from torch import nn

import jaxseg
from tests.converters.parallel.helpers import X, assert_alike, assert_same_run, image, step, twins
from tests.scratch import ROOT

pytestmark = pytest.mark.tiny


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3))


def test_it_looks_like_the_module():
    module = network()
    model = jaxseg.SpatialParallel(module, jax.devices()[:2])
    assert model.module is module and model[0] == module[0] and isinstance(model[0], nn.Conv2d)
    assert list(map(id, model.parameters())) == list(map(id, module.parameters()))
    assert "net.0.weight" in nn.ModuleDict({"net": model}).state_dict()
    other = network()
    model.load_state_dict(nn.DataParallel(other).state_dict())
    assert torch.equal(module[0].weight, other[0].weight)
    other.load_state_dict(model.double().eval().state_dict())
    assert module[1].running_mean.dtype == torch.float64 and not module.training


def test_it_is_a_data_parallel_and_takes_its_arguments(runs):
    model = jaxseg.SpatialParallel(
        network().double(), device_ids=[1, "cuda:3"], output_device="cpu"
    )
    assert isinstance(model, nn.DataParallel) and model.device_ids == [1, 3]
    model(X)
    assert [device.id for device in runs[0].executable.mesh.devices.flat] == [1, 3]
    assert jaxseg.SpatialParallel(model.module, [0, 1]).device_ids == [0, 1]


def test_another_module_can_be_assigned():
    plain, model = twins(network, devices=2)
    model.module = nn.Conv2d(2, 1, 1).double()
    model(X)
    model.module = copy.deepcopy(plain)
    assert_same_run(step, plain, model)


def test_hooks_for_saving_and_loading_run():
    model = twins(network)[1]
    seen = []
    model.register_state_dict_pre_hook(lambda *_: seen.append("saving"))
    model.register_load_state_dict_pre_hook(lambda *_: seen.append("loading"))
    model.register_load_state_dict_post_hook(lambda *_: seen.append("loaded"))
    for holder in (model, nn.ModuleList([model])):
        seen.clear()
        holder.load_state_dict(holder.state_dict())
        assert seen == ["saving", "loading", "loaded"]


def probabilities(module, inputs, y):
    return y.softmax(1)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_the_hooks_and_options_and_weights_of_its_own(copied):
    plain, model = twins(network, devices=2, memory="1GiB")
    model.register_forward_hook(probabilities)
    clone = copied(model)
    nn.init.zeros_(model[0].weight)
    assert type(clone) is type(model) and clone.plan(X).budget == 2**30
    assert_alike(clone(X), plain(X).softmax(1))


def test_a_released_pickle_loads():
    """It was saved after a step, with `memory="1GiB"`, beside a module that took the same step."""
    saved = torch.load(ROOT / "tests/fixtures/spatial-parallel-v1.pt", weights_only=False)
    plain, wrapped = saved["plain"], saved["wrapped"]
    assert isinstance(wrapped, jaxseg.SpatialParallel) and wrapped.plan(X).budget == 2**30
    assert wrapped._handler.devices.precision == "float32"
    assert_same_run(step, plain, wrapped)


def test_threads_share_a_wrapper():
    plain, wrapped = (model.eval() for model in twins(network, devices=2))

    def work(model, seed):
        with torch.set_grad_enabled(seed % 2 == 1):
            y = model(image(2, 2, 13, 17, seed=seed))
            return torch.autograd.grad(y.sin().sum(), model[0].weight)[0] if seed % 2 else y

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda seed: work(wrapped, seed), range(24)))
    assert_alike(found, [work(plain, seed) for seed in range(24)])


@pytest.mark.slow
def test_torch_compile_leaves_it_alone(runs):
    def loop(model):
        return step(torch.compile(nn.Sequential(model, nn.Tanh()), backend="eager"))

    assert_same_run(loop, *twins(network, devices=2))
    assert len(runs) == 1
