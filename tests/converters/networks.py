"""Small networks to convert, and what their tests share. Also a file to name with `--model`."""

import shutil

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import jaxseg
from jaxseg.converters import convert as conversion
from jaxseg.converters import families
from jaxseg.converters.loading.source import Options, Source
from tests import helpers
from tests.torch_helpers import calibrate, from_torch, to_torch

WIDTHS = (4, 6, 8, 10, 12)


class Small(nn.Module):
    """One level down and up, at any size."""

    def __init__(self, in_channels: int = 3, classes: int = 2):
        super().__init__()
        self.down = nn.Conv2d(in_channels, 4, 3, stride=2, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Conv2d(4 + in_channels, classes, 1)

    def forward(self, x):
        y = F.relu(self.norm(self.down(x)))
        y = F.interpolate(y, size=x.shape[2:], mode="bilinear", align_corners=False)
        return self.head(torch.cat([x, y], dim=1))


def small(in_channels=3, classes=2):
    torch.manual_seed(0)
    return calibrate(Small(in_channels, classes), (in_channels, 32, 48))


def picture(shape, seed=0):
    """A batch of one, in PyTorch's order."""
    return to_torch(helpers.picture((1, *shape[1:], shape[0]), seed))


def milesial(classes=2, *, bilinear=False, bias=False, widths=WIDTHS, in_channels=3):
    """A state dict with Pytorch-UNet's keys and its relations between widths."""
    generator = torch.Generator().manual_seed(0)
    state = {}

    def random(*shape):
        return torch.randn(shape, generator=generator)

    def block(name, *sizes):
        for i, a, b in zip((0, 3), sizes, sizes[1:], strict=False):
            conv, norm = f"{name}.double_conv.{i}", f"{name}.double_conv.{i + 1}"
            state[f"{conv}.weight"] = random(b, a, 3, 3) / (3 * a**0.5)
            if bias:
                state[f"{conv}.bias"] = random(b)
            state[f"{norm}.weight"], state[f"{norm}.bias"] = 1 + random(b) / 4, random(b) / 4
            state[f"{norm}.running_mean"] = torch.zeros(b)
            state[f"{norm}.running_var"] = torch.ones(b)
            state[f"{norm}.num_batches_tracked"] = torch.tensor(77)

    block("inc", in_channels, widths[0], widths[0])
    below = widths[0]
    for i, width in enumerate(widths[1:], 1):
        width //= 2 if bilinear and i == len(widths) - 1 else 1
        block(f"down{i}.maxpool_conv.1", below, width, width)
        below = width
    for i, skip in enumerate(widths[-2::-1], 1):
        if not bilinear:
            state[f"up{i}.up.weight"] = random(below, below // 2, 2, 2) / below**0.5
            state[f"up{i}.up.bias"] = random(below // 2) / 4
            below //= 2
        out = skip // 2 if bilinear and i < len(widths) - 1 else skip
        block(f"up{i}.conv", skip + below, (skip + below) // 2 if bilinear else out, out)
        below = out
    state["outc.conv.weight"] = random(classes, below, 1, 1)
    state["outc.conv.bias"] = random(classes) / 4
    run_milesial(state, picture((in_channels, 96, 128), 1), measure=True)
    return state


def run_milesial(state, x, *, measure=False):
    """That project's forward pass, apart from the twin. `measure` sets the norm statistics."""

    def block(name, x):
        for i in (0, 3):
            conv, norm = f"{name}.double_conv.{i}", f"{name}.double_conv.{i + 1}"
            x = F.conv2d(x, state[f"{conv}.weight"], state.get(f"{conv}.bias"), padding=1)
            parts = ("running_mean", "running_var", "weight", "bias")
            x = F.batch_norm(x, *(state[f"{norm}.{part}"] for part in parts), measure, 1.0).relu()
        return x

    skips = [block("inc", x)]
    while f"down{len(skips)}.maxpool_conv.1.double_conv.0.weight" in state:
        skips.append(block(f"down{len(skips)}.maxpool_conv.1", F.max_pool2d(skips[-1], 2)))
    x = skips.pop()
    for i, skip in enumerate(reversed(skips), 1):
        if f"up{i}.up.weight" in state:
            x = F.conv_transpose2d(x, state[f"up{i}.up.weight"], state[f"up{i}.up.bias"], 2)
        else:
            x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        rows, columns = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
        x = F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        x = block(f"up{i}.conv", torch.cat([skip, x], dim=1))
    return F.conv2d(x, state["outc.conv.weight"], state["outc.conv.bias"])


def assert_exact(model, reference, shape, mesh=None):
    """`model` gives what the PyTorch function `reference` gives, on an input of `shape`."""
    x = picture(shape)
    with torch.no_grad():
        expected = from_torch(reference(x.clone()))
    actual = jaxseg.Predictor(model, mesh or jax.devices()[:1]).logits(from_torch(x))
    assert helpers.error(actual, expected) <= 1e-4


def assert_same_bits(actual, expected):
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (actual[name], tensor))), name


def saved(folder, contents, name="model.pth", **options):
    torch.save(contents, folder / name, **options)
    return folder / name


def rebuild(path, **options):
    """A source's family, and its PyTorch network. It captures and compiles nothing."""
    return families.load(Source(path, Options(**options)))


def convert(path, **options):
    """A source's Flax model, checked on one device."""
    return conversion.convert(path, Options(**options), jax.devices()[:1])[0]


def assert_same_outputs(module, original, shape=(3, 32, 64)):
    with torch.no_grad():
        outputs = [from_torch(m.eval()(picture(shape))) for m in (module, original)]
    np.testing.assert_array_equal(*outputs)


class Touch:
    """Unpickling this makes a file, which shows that code ran."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copyfile, (__file__, str(self.path))
