import copy

import pytest

torch = pytest.importorskip("torch")

import jax
from torch import nn

import jaxseg
from jaxseg.converters.capture.outputs import Head
from jaxseg.converters.checks.forward import verify
from tests.converters import networks
from tests.converters.networks import assert_exact, assert_same_bits
from tests.torch_helpers import from_torch

SHAPE = (3, 32, 48)


class Function(nn.Module):
    """A 1×1 convolution, and then anything."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.function = nn.Conv2d(3, 2, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


def test_from_torch_checks_at_another_size_and_leaves_the_module_alone():
    module = networks.small().train()
    module.down.eval().requires_grad_(False)
    before, seed = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = jaxseg.from_torch(nn.DataParallel(module), input_shape=SHAPE)

    checked = model.source["checked"]
    assert checked["devices"] == jax.device_count()
    assert all(n % 2 and n != traced for n, traced in zip(checked["size"], SHAPE[1:], strict=True))
    assert [part.training for part in module.modules()] == [True, False, True, True]
    assert [p.requires_grad for p in module.parameters()] == [False] * 2 + [True] * 4
    assert torch.equal(torch.get_rng_state(), seed)
    assert_same_bits(module.state_dict(), before)

    assert_exact(model, module.eval(), (3, 20, 51))
    module.head.weight.data.zero_()
    assert_same_bits(jaxseg.to_torch(model), before)


def test_a_model_that_needs_divisible_sizes_is_checked_at_another_such_size():
    def pyramid(y):
        return y + nn.functional.interpolate(nn.functional.avg_pool2d(y, 16), scale_factor=16.0)

    size = jaxseg.from_torch(Function(pyramid), SHAPE).source["checked"]["size"]
    assert all(n % 16 == 0 and n != traced for n, traced in zip(size, SHAPE[1:], strict=True))


@pytest.mark.parametrize(("output", "key"), [(None, "out"), ("aux", "aux")])
def test_several_outputs(caplog, output, key):
    module = Function(lambda y: {"aux": -y, "out": y})
    model = jaxseg.from_torch(module, SHAPE, output=output)
    assert_exact(model, lambda x: module(x)[key], (3, 9, 11))
    assert ("Keeping out" in caplog.text) == (output is None)


def test_a_sigmoid_inside_the_model_gives_the_same_mask():
    module, x = Function(lambda y: (y[:, :1] - y[:, :1].mean()).sigmoid()), networks.picture(SHAPE)
    mask = jaxseg.Predictor(jaxseg.from_torch(module, SHAPE)).segment(from_torch(x)[0])
    assert (mask == (module(x)[0, 0] > 0.5).numpy()).all()
    assert 0.2 < mask.mean() < 0.8


def test_a_graph_that_differs_from_the_module_is_refused():
    module = Function(lambda y: y * 1.001 if torch.compiler.is_exporting() else y)
    with pytest.raises(jaxseg.JaxsegError, match=r"differs from PyTorch .*error 1.0e-03"):
        jaxseg.from_torch(module, SHAPE)


@pytest.fixture(scope="module")
def plain():
    return jaxseg.from_torch(Function(lambda y: y), SHAPE)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: y.flip(3), "differs from PyTorch"),
        (lambda y: y[..., 1:], "in shape"),
        (lambda y: y + torch.rand_like(y), "different outputs for the same input"),
        (lambda y: y / 0, "NaN or infinite"),
    ],
)
def test_what_the_check_refuses(plain, function, message):
    with pytest.raises(jaxseg.JaxsegError, match=message):
        verify(plain, Function(function), SHAPE, Head(), jax.devices()[:1])


def test_rounding_in_pytorch_itself_is_judged_against_float64(plain):
    check = verify(plain, Function(lambda y: (y + 2e4) - 2e4), SHAPE, Head(), jax.devices()[:1])
    assert check.error < 1e-6 < 1e-4 < check.limit


def test_only_a_module_is_taken():
    with pytest.raises(jaxseg.JaxsegError, match="not OrderedDict"):
        jaxseg.from_torch(networks.small().state_dict(), SHAPE)
