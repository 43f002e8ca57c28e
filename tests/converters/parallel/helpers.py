"""The same PyTorch code, run with the wrapper and without."""

import jax
import torch
from torch import nn

import jaxseg
from tests.helpers import picture
from tests.torch_helpers import to_torch


class Small(nn.Module):
    """Two levels with batch norm. `tail(self, features, *others, **options)` gives the outputs."""

    def __init__(self, tail=lambda net, y: net.head(y)):
        super().__init__()
        self.tail = tail
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.deep = nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.SiLU())
        self.head, self.side, self.dense = nn.Conv2d(4, 3, 1), nn.Conv2d(4, 3, 1), nn.Linear(4, 4)

    def forward(self, x, *others, **options):
        y = self.stem(x)
        y = y + nn.functional.interpolate(self.deep(y), y.shape[2:], mode="bilinear")
        return self.tail(self, y, *others, **options)


class Tiny(nn.Module):
    """Two convolutions, which `code(self, *inputs)` may use. It compiles in a moment."""

    def __init__(self, code):
        super().__init__()
        self.code = code
        self.conv = nn.Conv2d(2, 2, 3, padding=1)
        self.other = nn.Conv2d(2, 2, 1)

    def forward(self, *inputs, **options):
        return self.code(self, *inputs, **options)


def image(*shape, seed=0, dtype=torch.float64):
    batch, channels, *spatial = shape
    return to_torch(picture((batch, *spatial, channels), seed)).to(dtype)


X = image(2, 2, 13, 17)


def step(model, x=X):
    y = model(x)
    y.square().mean().backward()
    return y.detach()


def twins(build=Small, devices=4, dtype=torch.float64, **options):
    """A module, and another like it in the wrapper."""
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(build().to(dtype))
    return modules[0], jaxseg.SpatialParallel(modules[1], jax.devices()[:devices], **options)


def tiny_twins(code, **options):
    return twins(lambda: Tiny(code), **{"devices": 2, **options})


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_alike(ours, theirs, tolerance=1e-8):
    """Tensors, None, or containers of them. The error is relative to the largest of all."""
    leaves = torch.utils._pytree.tree_leaves(theirs)
    floats = [x for x in leaves if torch.is_tensor(x) and x.is_floating_point()]
    largest = max(float(x.detach().abs().max()) for x in floats)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * largest)


def assert_same_run(loop, plain, wrapped, tolerance=1e-8):
    """`loop(model)` gives the same, and leaves the same gradients, weights and buffers."""
    found = []
    for model in (wrapped, plain):
        torch.manual_seed(1)
        found.append(loop(model))
    assert_alike(*found, tolerance)
    assert_alike(dict(wrapped.state_dict()), dict(plain.state_dict()), tolerance)
    if any(g is not None for g in gradients(plain).values()):
        assert_alike(gradients(wrapped), gradients(plain), tolerance)
