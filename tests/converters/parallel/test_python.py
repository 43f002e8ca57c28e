"""The model's own code runs on every call, and what it keeps or reads has PyTorch's value.

tests/generated/live_idioms.py has many more such habits, in combination.
"""

import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch.func import functional_call

from jaxseg import JaxsegError
from tests.converters.parallel.helpers import X, assert_same_run, image, step, tiny_twins

pytestmark = pytest.mark.tiny


def test_a_number_that_changes_at_every_step_compiles_only_once_more(runs):
    def code(net, x):
        net.calls = getattr(net, "calls", 0) + 1
        y = F.leaky_relu(net.conv(x) / (net.calls + 1), 0.1 * net.calls)
        return torch.add(y, x, alpha=0.5**net.calls).clamp(max=1 + net.calls / 9)

    assert_same_run(lambda model: [step(model) for _ in range(5)], *tiny_twins(code))
    assert len(runs) == 5 and len(set(runs)) == 2


def test_each_branch_is_compiled_once(runs):
    def loop(model):
        return [model(X, turn % 2) for turn in range(4)]

    assert_same_run(loop, *tiny_twins(lambda net, x, odd: (net.conv if odd else net.other)(x)))
    assert runs[:2] == runs[2:] and runs[0] is not runs[1]


def keeping(net, x):
    net.features = net.conv(x)
    net.penalty = net.other(net.features).abs().mean()
    return net.features.tanh()


def test_a_kept_activation_gives_its_value_and_its_gradient(runs):
    def loop(model):
        found = []
        for _ in range(3):
            loss = model(X).sum() + model.penalty + model.features.square().mean()
            loss.backward()
            found += [loss, model.features + 0]
        return found

    assert_same_run(loop, *tiny_twins(keeping))
    # Only the first call has to run again for them.
    assert len(runs) <= 5 and runs[-1] is runs[-2]


def test_a_kept_activation_is_that_of_its_own_step():
    def loop(model):
        model(X).sum().backward()
        with torch.no_grad():
            model.conv.weight.mul_(2)
        return [model.features.detach() + 0]

    assert_same_run(loop, *tiny_twins(keeping))


def test_a_kept_activation_that_is_never_used_costs_nothing(runs):
    model = tiny_twins(keeping)[1]
    step(model)
    (program,) = runs
    assert len(program.workload.output_shapes) == 1
    assert model.features.shape == X.shape and model.other.weight.grad is None


def test_a_list_of_losses_does_not_keep_each_steps_weights():
    model = tiny_twins(keeping)[1]
    penalties = []
    segments = []
    for _ in range(6):
        step(model)
        penalties.append(model.penalty.detach())
        segments.append(weakref.ref(model.features.record.segment))
    gc.collect()
    assert [segment() for segment in segments[:3]] == [None] * 3
    assert len(set(map(float, penalties))) == 1


def test_values_can_be_read():
    def code(net, x):
        y = net.conv(x)
        net.seen = y.mean().item(), (y > 0).sum().tolist()
        return net.other(y) if y.max() > 0 else y

    def loop(model):
        return [step(model), torch.tensor(model.seen, dtype=torch.float64)]

    assert_same_run(loop, *tiny_twins(code))


def test_hooks_record_features_and_gradients_as_grad_cam_does():
    def loop(model):
        seen = []
        model.conv.register_forward_hook(lambda _, inputs, y: seen.append(y))
        model.other.register_full_backward_hook(lambda _, given, taken: seen.extend(given))
        y = model(X)
        (gradient,) = torch.autograd.grad(y[:, 1].sum(), seen[0], retain_graph=True)
        y.sum().backward()
        return [gradient, *(each.detach() + 0 for each in seen)]

    assert_same_run(loop, *tiny_twins(lambda net, x: net.other(net.conv(x).tanh())))


def test_functional_call_takes_the_wrapper():
    def loop(model):
        y = functional_call(model, {"conv.weight": model.conv.weight.sin()}, (X,))
        y.square().sum().backward()
        return [y, model(X)]

    assert_same_run(loop, *tiny_twins(lambda net, x: net.conv(x)))


def test_an_op_that_cannot_be_split_runs_whole_and_says_so(caplog):
    def code(net, x):
        return net.other(torch.fft.fft2(net.conv(x)).real)

    assert_same_run(lambda model: step(model, image(1, 2, 91, 93)), *tiny_twins(code))
    assert "cannot split" in caplog.text and "parallel/test_python.py" in caplog.text


def test_a_gradient_that_would_be_only_a_part_is_refused():
    def code(net, x):
        y = net.conv(x)
        net.view = y[:, :1]
        return net.view.sin() + torch.fft.fft2(y).real + net.view

    model = tiny_twins(code)[1]
    y = model(X)
    with pytest.raises(JaxsegError, match="retain_grad"):
        torch.autograd.grad(y.sum(), model.view)
