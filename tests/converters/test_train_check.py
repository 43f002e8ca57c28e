"""Training a converted model: it steps as PyTorch does, or is refused at the line that differs."""

import random

import jax.numpy as jnp
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.checkpoint import checkpoint

import jaxseg
from jaxseg import JaxsegError
from jaxseg.converters.capture.build_model import import_module
from tests.helpers import error, picture
from tests.torch_helpers import WithConv, run, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*(use_reentrant|None of the inputs)")
SHAPE = (2, 12, 16)
X, TARGET = picture((2, 9, 11, 2)), picture((2, 9, 11, 2), 1)


class Net(nn.Module):
    """`middle(self, y)` between two convolutions."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.middle, self.norm, self.calls = middle, nn.BatchNorm2d(2), 0
        self.first, self.inner, self.last = (nn.Conv2d(2, 2, 3, padding=1) for _ in range(3))
        self.register_buffer("mean", torch.zeros(2, 1, 1))

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def fit(model, optimizer=None):
    def loss(y, target):
        return jnp.square(y - target).mean()

    # Weight decay moves a parameter that gets a gradient of zero, and not one that gets none.
    sgd = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))
    mesh = jaxseg.make_mesh(height=2)
    return jaxseg.fit(model, optimizer or sgd, [(X, TARGET)], loss=loss, mesh=mesh)


def assert_steps_alike(module, model, main=lambda y: y):
    fit(model)
    F.mse_loss(main(module.train()(to_torch(X))), to_torch(TARGET)).backward()
    torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1).step()
    torch.testing.assert_close(jaxseg.to_torch(model), module.state_dict(), rtol=0, atol=1e-6)


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda context, y: (y * 4).round() / 4)
    backward = staticmethod(lambda context, gradient: gradient)


def checkpointed(net, y):
    return checkpoint(lambda z: net.norm(net.inner(z)), y)


def straight_through(net, y):
    return Rounded.apply(y)


def scaled_by_a_hook(net, y):
    if y.requires_grad:
        y.register_hook(lambda gradient: -3 * gradient)
    return y


def reassigned_buffer(net, y):
    if net.training:
        net.mean = 0.5 * net.mean + y.detach().mean((0, 2, 3))[:, None, None]
    return y - net.mean


def clipped_weight(net, y):
    net.inner.weight.data.clamp_(-0.1, 0.1)
    return net.inner(y)


@pytest.mark.parametrize(
    "middle", [checkpointed, straight_through, scaled_by_a_hook, reassigned_buffer, clipped_weight]
)
def test_a_step_is_pytorchs(middle):
    module = Net(middle)
    assert_steps_alike(module, import_module(module, SHAPE))


def test_frozen_parameters_stay_so_unless_named(caplog):
    module = Net(lambda net, y: y)
    module.first.requires_grad_(False)
    model = import_module(module, SHAPE)
    assert_steps_alike(module, model)
    assert "stay frozen: first.weight, first.bias" in caplog.text
    fit(model, {"first": optax.sgd(0.1)})
    assert not torch.equal(jaxseg.to_torch(model)["first.bias"], module.first.bias)


@pytest.mark.parametrize("join", [list, lambda maps: torch.stack(maps, 1)])
def test_training_gets_the_logits_behind_the_eval_output(join):
    def supervised(conv, x):
        y = conv(x)
        return join([y.flip(1) * 2, y]) if conv.training else y.softmax(1)

    module = WithConv(supervised)
    model = jaxseg.from_torch(module, SHAPE)
    assert_steps_alike(module, model, lambda y: y[1] if join is list else y[:, 1])


def counted_in_python(net, y):
    net.calls += net.training
    return y * (1 + net.calls)


def random_in_python(net, y):
    return y * random.random() if net.training else y


@pytest.mark.parametrize(
    ("middle", "named"),
    [(counted_in_python, "changes calls"), (random_in_python, "random numbers")],
)
def test_what_a_graph_cannot_follow_predicts_and_refuses_to_train(middle, named, tmp_path):
    module = Net(middle).eval()
    jaxseg.save(import_module(module, SHAPE), tmp_path / "model")
    model = jaxseg.load(tmp_path / "model")
    assert error(model(X), run(module, X)) <= 1e-5
    line = middle.__code__.co_firstlineno + 1
    with pytest.raises(JaxsegError, match=rf"{named}.* at converters/test_train_check.py:{line}"):
        fit(model)


def test_backward_hooks_are_followed():
    module = Net(lambda net, y: net.inner(y) + y)
    module.inner.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0].relu(),))
    module.inner.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] - 1e-3,))
    module.inner.register_full_backward_pre_hook(lambda _, outputs: (-3 * outputs[0],))
    assert_steps_alike(module, import_module(module, SHAPE))


def test_a_backward_hook_on_both_sides_is_refused_with_the_gradient_that_it_changes():
    module = Net(lambda net, y: net.inner(y))
    module.inner.register_full_backward_hook(lambda _, i, o: (i[0] * o[0].abs().max(),))
    with pytest.raises(JaxsegError, match=r"gradient of first\.\w+ differs.*backward hook at"):
        fit(import_module(module, SHAPE))


def test_a_gradient_far_smaller_than_the_others_is_not_taken_for_rounding():
    module = Net(lambda net, y: y + 1e-4 * net.inner(y.detach()))
    module.inner.weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", -w.grad))
    with pytest.raises(JaxsegError, match=r"gradient of inner\.weight differs"):
        fit(import_module(module, SHAPE))


def test_a_gradient_that_is_only_rounding_needs_no_steps_in_float64():
    torch.manual_seed(0)
    # The norm leaves the bias no gradient, and ELU's gradient rounds otherwise in place.
    module = nn.Sequential(nn.Conv2d(2, 8, 1), nn.BatchNorm2d(8), nn.ELU(inplace=True))
    nn.init.constant_(module[0].bias, 10)
    types = set()
    # A hook of the module's own would be copied with it, and fill a copy of the set.
    with register_module_forward_pre_hook(lambda _, inputs: types.add(inputs[0].dtype)):
        assert import_module(module, (2, 48, 64)).program.training.refusal is None
    assert types == {torch.float32}


@pytest.mark.parametrize("shape", [(2, 9, 11, 1), (2, 9, 11)])
def test_a_users_loss_gets_the_target_as_it_was_given(shape):
    seen = []

    def loss(y, target):
        seen.append(target.shape)
        return y.mean()

    model = import_module(nn.Conv2d(2, 1, 1), SHAPE)
    jaxseg.fit(model, optax.sgd(0.1), [(X, np.ones(shape, np.float32))], loss=loss)
    assert set(seen) == {shape}
