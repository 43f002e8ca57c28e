"""What the tests that compare with PyTorch share."""

import numpy as np
import torch
from torch import nn

from tests.helpers import picture

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def to_torch(x):
    """A channels-last array as a channels-first tensor."""
    return torch.from_numpy(np.moveaxis(np.asarray(x), -1, 1).copy())


def from_torch(tensor):
    """A channels-first tensor as a channels-last array."""
    return np.moveaxis(tensor.detach().numpy(), 1, -1)


def calibrate(module, input_shape, seed=0):
    """Make a fresh module a fair test, in eval mode. `input_shape` is `(channels, *spatial)`.

    With default weights, biases swamp the deep path and gates are shut, so a wrong op barely
    moves the output. This randomises norms and gates, and fits batch norm's statistics to data.
    """
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("gamma"):
                parameter.uniform_(0.5, 1)
        momenta = {}
        for layer in module.modules():
            if isinstance(layer, _NORMS) and layer.weight is not None:
                layer.weight.uniform_(0.7, 1.3)
                if layer.bias is not None:
                    layer.bias.normal_(0, 0.2)
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                momenta[layer], layer.momentum = layer.momentum, 1.0
        channels, *spatial = input_shape
        x = to_torch(picture((4, *spatial, channels), seed))
        # Examples differ in level, so that pooled branches have a variance too.
        x = x + torch.linspace(-0.5, 0.5, 4).reshape(-1, *(1,) * len(input_shape))
        module.train()(x.to(next(module.parameters(), x).dtype))
        for layer, momentum in momenta.items():
            layer.momentum = momentum
    return module.eval()


def run(module, x):
    """A module's output for a channels-last batch, channels-last."""
    with torch.no_grad():
        return from_torch(module(to_torch(x)))


class WithConv(nn.Module):
    """`function(conv, x)` as a module, for a 3×3 convolution of two channels."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.conv = function, nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x):
        return self.function(self.conv, x)
