"""Capture: guards, modes, and what cannot be converted."""

import jax
import numpy as np
import pytest
from flax import nnx

torch = pytest.importorskip("torch")
import torch.nn.functional as F
from torch import nn

import jaxseg
from jaxseg import JaxsegError, Predictor
from jaxseg.aten import guards
from jaxseg.converters.capture.build_model import import_module
from jaxseg.inference.runner import gathers
from jaxseg.models.base import named_weights
from tests.helpers import error, picture
from tests.torch_helpers import calibrate, run


class Around(nn.Module):
    """`join(x, y)`, where `y` has been down two levels and up again."""

    def __init__(self, join, *extra):
        super().__init__()
        self.join = join
        self.path = nn.Sequential(
            nn.Conv2d(2, 2, 3, padding=1), *extra, nn.MaxPool2d(4), nn.Upsample(scale_factor=4)
        )

    def forward(self, x):
        return self.join(x, self.path(x))


def imported(join, *extra):
    module = calibrate(Around(join, *extra), (2, 16, 24))
    return module, import_module(module, (2, 16, 24))


def logits(model, x):
    return Predictor(model, jax.devices()[:2]).logits(x)


def test_sizes_that_pytorch_rejects_are_padded_with_one_notice(caplog):
    module, model = imported(torch.add)
    x, predictor = picture((1, 13, 22, 2)), Predictor(model, jax.devices()[:2])
    padded = np.pad(x, [(0, 0), (0, 3), (0, 2), (0, 0)])
    assert error(predictor.logits(x), run(module, padded)[:, :13, :22]) <= 1e-5
    predictor.plan((1, 17, 22, 2))
    assert caplog.text.count("padded with zeros") == 1
    with pytest.raises(JaxsegError, match="Pad the input to 16x24"):
        model(x)


def test_a_branch_that_mends_sizes_is_captured_for_every_size():
    def join(x, y):
        return x + (y if y.shape == x.shape else F.interpolate(y, x.shape[2:]))

    module, model = imported(join)
    for size in ((13, 22), (20, 8)):
        x = picture((1, *size, 2))
        assert error(logits(model, x), run(module, x)) <= 1e-5


def test_a_model_that_takes_one_example_at_a_time_is_given_batches_in_turn():
    module = Around(lambda x, y: y.reshape(1, 2, *y.shape[2:]))
    model, x = import_module(module, (2, 16, 24)), picture((3, 8, 12, 2))
    expected = np.concatenate([run(module, one[None]) for one in x])
    assert error(logits(model, x), expected) <= 1e-5


def test_train_mode_updates_statistics_as_pytorch_does():
    shared = nn.BatchNorm2d(2)
    spectral = nn.utils.spectral_norm(nn.Conv2d(2, 2, 1))
    module, model = imported(
        torch.add, shared, spectral, shared, nn.InstanceNorm2d(2, track_running_stats=True)
    )
    x = picture((2, 8, 12, 2))
    model.train()
    with jax.set_mesh(jaxseg.make_mesh(batch=2, width=2)):
        y = nnx.jit(lambda model, x: model(x))(model, x)
    assert error(y, run(module.train(), x)) <= 1e-5
    held = named_weights(model)
    for name, tensor in module.state_dict().items():
        np.testing.assert_allclose(
            held[model.aliases.get(name, name)][...], tensor, 1e-5, 1e-6, err_msg=name
        )


def test_dropout_is_fresh_each_call_and_ignores_the_mesh():
    _, model = imported(lambda x, y: y, nn.Dropout(0.5), nn.Dropout2d(0.1))
    model.train()
    x, twin, call = picture((2, 16, 12, 2)), nnx.clone(model), nnx.jit(lambda model, x: model(x))
    first = call(model, x)
    with jax.set_mesh(jaxseg.make_mesh(height=3, width=2)):
        assert error(call(twin, x), first) <= 1e-5
    assert error(call(model, x), first) > 0.1


def test_an_op_with_no_lowering_is_written_with_others():
    def join(x, y):
        rare = torch.hstack([x, y]).diff(dim=1), torch.linalg.vecdot(x, y, dim=1)[:, None]
        return torch.cat(rare, 1).fliplr()

    module, model = imported(join)
    x = picture((1, 12, 20, 2))
    assert error(logits(model, x), run(module, x)) <= 1e-5


def test_a_plain_tensor_that_needs_a_gradient_becomes_a_parameter():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.alphas = [torch.tensor([0.5, 2.0], requires_grad=True)]

        def forward(self, x):
            return x * self.alphas[0].softmax(0)[1]

    assert isinstance(named_weights(import_module(Mixed(), (2, 8, 8)))["alphas.0"], nnx.Param)


def test_one_message_names_every_missing_op_and_its_line():
    class Odd(nn.Module):
        def forward(self, x):
            y = torch.fft.fft2(x).abs()
            return y + torch.linalg.eigvalsh(x[..., :8, :8])[..., :1, None]

    with pytest.raises(JaxsegError) as refusal:
        import_module(Odd(), (2, 16, 24))
    line = Odd.forward.__code__.co_firstlineno
    assert f"fft_fft2 at converters/test_importer.py:{line + 1}" in str(refusal.value)
    assert f"linalg_eigvalsh at converters/test_importer.py:{line + 2}" in str(refusal.value)


def test_a_gather_is_reported_with_its_line():
    _, model = imported(lambda x, y: y.cumsum(2))
    (reason,) = gathers(model, (1, 64, 64, 2))
    assert reason.startswith("cumsum at converters/test_importer.py:")


@pytest.mark.parametrize(
    "text", ["__import__('os')", "height.real", "[1] * 9", "lambda: 1", "(" * 999]
)
def test_a_guard_is_only_arithmetic(text):
    with pytest.raises(JaxsegError, match="not plain arithmetic"):
        guards.parse(text)
