"""Integers keep PyTorch's 64 bits, and 16-bit modes narrow only what autocast does."""

import jax
import pytest

torch = pytest.importorskip("torch")

from jaxseg import Predictor
from jaxseg.converters.capture.build_model import import_module
from tests.helpers import error, picture
from tests.torch_helpers import WithConv, run


@pytest.mark.parametrize("memory", [None, "1MiB"])
def test_int64_does_not_wrap(memory):
    def hashed(conv, x):
        rows, columns = torch.arange(x.shape[2])[:, None], torch.arange(x.shape[3])
        levels = (x[:, :1] > 0).long() * 2**20
        return conv(x) * (((levels + rows) * columns * 73856093 + levels.sum()) % 7) + squares(x)

    def squares(x):
        levels = (x[:, :1] > 0).long() * 2**14 + 1
        return (levels * levels).sum((2, 3), keepdim=True) % 5

    module, x = WithConv(hashed), picture((1, 400, 400, 2))
    predictor = Predictor(import_module(module, (2, 16, 24)), jax.devices()[:2], memory=memory)
    assert (predictor.plan(x.shape).strategy == "whole") == (memory is None)
    assert error(predictor.logits(x), run(module, x)) <= 1e-5


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_coordinates_sizes_and_sums_do_not_narrow(precision):
    def located(conv, x):
        h, w = x.shape[2:]
        y = conv(x)
        mean = y.abs().sum((2, 3), keepdim=True) / (h * w)  # The sum is beyond float16.
        return y * torch.sin(torch.arange(w).float()) + mean

    module, x = WithConv(located), picture((1, 120, 3000, 2))
    predictor = Predictor(
        import_module(module, (2, 16, 24)), jax.devices()[:2], precision=precision
    )
    assert error(predictor.logits(x), run(module, x)) <= 1e-2
