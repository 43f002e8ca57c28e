"""Every kind of convolution in the zoo reaches cuDNN's proper calls, forward and backward."""

import itertools

import pytest

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.zoo_models import ZOO
from jaxseg.ops.stencil import Stencil
from tests.gpu.cudnn_calls import CHANNELS, Conv, compiled_gradients, misses, spreads_with_zeros
from tests.marks import needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.slow, pytest.mark.exhaustive]


class Collecting(TorchDispatchMode):
    """It notes each convolution's stencil, and whether it is dense, grouped or depthwise."""

    def __init__(self):
        super().__init__()
        self.layers = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.convolution.default:
            _, weight, _, stride, padding, dilation, transposed, output_padding, groups = args
            stencil = Stencil.of(weight.ndim - 2, weight.shape[2:], stride, padding, dilation)
            if groups > 1:
                groups = CHANNELS if weight.shape[1] == 1 else 4
            self.layers.add(Conv(stencil, groups, tuple(output_padding) if transposed else None))
        return function(*args, **(kwargs or {}))


def convolutions():
    with torch.no_grad(), Collecting() as found:
        for entry in ZOO.values():
            entry.build().eval()(torch.zeros(1, entry.traced[0], *entry.sizes[0]))
    return sorted(found.layers, key=repr)


def test_no_convolution_of_the_zoo_misses_its_call():
    layers = convolutions()
    assert any(max(layer.stencil.dilation) == 36 for layer in layers)
    found = {}
    for layer, (cards, rows) in itertools.product(layers, [(1, 64), (4, 128)]):
        stencil = layer.stencil
        size = [rows * stride for stride in stencil.stride]
        compiled = compiled_gradients(layer, size, cards)
        found[layer, cards] = misses(layer, compiled)
        # XLA has no grouped backward-data call. It spreads the cotangent by the stride, and runs a
        # forward call with the layer's own kernel.
        if spreads_with_zeros(compiled) != (layer.groups > 1 and max(stencil.stride) > 1):
            found[layer, cards].append("zeros between rows")
    assert {case: missed for case, missed in found.items() if missed} == {}
