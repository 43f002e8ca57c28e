import copy
from collections import OrderedDict

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import safetensors.torch
from flax import nnx
from torch import nn

import jaxseg
from jaxseg.converters import weights_export
from jaxseg.converters.convert import _convert
from jaxseg.converters.loading.source import Options, Rebuilt
from jaxseg.models.base import named_weights
from tests.converters import networks
from tests.converters.networks import assert_same_bits

SHAPE = (3, 16, 24)


class Odd(nn.Module):
    """A shared layer, an unused one, buffers of several types, and tensors with no state."""

    def __init__(self):
        super().__init__()
        self.first = self.again = nn.Conv2d(3, 3, 1)
        self.unused = nn.Linear(2, 5)
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("zero", torch.tensor(-0.0))
        self.register_buffer("steps", torch.tensor([3, 4]))
        self.register_buffer("shift", torch.ones(3, 1, 1), persistent=False)

    def forward(self, x):
        return self.again(self.first(x - self.shift).relu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_names_types_and_bits_survive_the_model_folder(tmp_path, dtype):
    module = Odd().to(dtype)
    jaxseg.save(jaxseg.from_torch(module, SHAPE), tmp_path / "model.jaxseg")
    state = jaxseg.to_torch(jaxseg.load(tmp_path / "model.jaxseg"))
    assert_same_bits(state, module.state_dict())
    Odd().load_state_dict(state, strict=True)

    weights_export.write(state, tmp_path / "model.safetensors")
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_same_bits({name: stored[name] for name in state}, state)


def test_trained_weights_are_not_rounded_back_to_half(caplog):
    module = nn.Conv2d(3, 2, 1).half()
    model = jaxseg.from_torch(module, SHAPE)
    bias = named_weights(model)["bias"]
    bias.set_value(bias[...] + 1e-6)
    expected = {"weight": module.weight.float(), "bias": module.bias.float() + 1e-6}
    assert_same_bits(jaxseg.to_torch(model), {k: v.detach() for k, v in expected.items()})
    assert "giving float32" in caplog.text


class Gain(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1)
        self.gain = torch.ones(2, 1, 1, requires_grad=True)

    def forward(self, x):
        return super().forward(x) * self.gain


def test_a_trained_tensor_outside_the_state_dict_is_not_lost():
    model = jaxseg.from_torch(Gain(), SHAPE)
    Gain().load_state_dict(jaxseg.to_torch(model), strict=True)
    gain = named_weights(model)["gain"]
    gain.set_value(gain[...] * 3)
    assert torch.equal(jaxseg.to_torch(model)["gain"], torch.full((2, 1, 1), 3.0))


def test_each_fold_comes_back(tmp_path):
    import jax

    modules = (nn.Conv2d(3, 2, 1), nn.Conv2d(3, 2, 1))
    model, _ = _convert(Rebuilt(copy.deepcopy(modules)), Options(input_shape=SHAPE), jax.devices())
    networks.assert_exact(model, lambda x: (modules[0](x) + modules[1](x)) / 2, SHAPE)
    jaxseg.save(model, tmp_path / "model.jaxseg")
    model = jaxseg.load(tmp_path / "model.jaxseg")
    for fold, module in enumerate(modules):
        assert_same_bits(jaxseg.to_torch(model, fold=fold), module.state_dict())
    for fold in (None, 2):
        with pytest.raises(jaxseg.JaxsegError, match=r"--fold .* from 0 to 1"):
            jaxseg.to_torch(model, fold=fold)


def test_a_fresh_unet_loads_into_the_same_layers_in_pytorch():
    def block(inputs, width):
        layers = {}
        for i, before in ((1, inputs), (2, width)):
            layers[f"conv{i}"] = nn.Conv2d(before, width, 3, padding=1, bias=False)
            layers[f"norm{i}"], layers[f"relu{i}"] = nn.BatchNorm2d(width), nn.ReLU()
        return nn.Sequential(OrderedDict(layers))

    net = nn.ModuleDict(
        {
            "encoder": nn.ModuleList([block(3, 4), block(4, 8)]),
            "ups": nn.ModuleList([nn.ConvTranspose2d(8, 4, 2, 2)]),
            "decoder": nn.ModuleList([block(8, 4)]),
            "head": nn.Conv2d(4, 2, 1),
        }
    ).eval()

    def forward(x):
        skip = net.encoder[0](x)
        up = net.ups[0](net.encoder[1](nn.functional.max_pool2d(skip, 2)))
        return net.head(net.decoder[0](torch.cat([skip, up], 1)))

    model = jaxseg.UNet(3, 2, widths=(4, 8), rngs=nnx.Rngs(0))
    model.eval()
    net.load_state_dict(state := jaxseg.to_torch(model), strict=True)
    assert_same_bits({name: state[name] for name in net.state_dict()}, net.state_dict())
    networks.assert_exact(model, forward, SHAPE)


def test_a_module_of_jaxsegs_layers_gives_pytorchs_names_and_layouts():
    layer = jaxseg.layers.Conv(2, 3, 1, rngs=nnx.Rngs(0))
    theirs = torch.nn.Conv2d(2, 3, 1)
    theirs.load_state_dict(jaxseg.to_torch(layer))
    np.testing.assert_array_equal(theirs.weight.detach(), layer.weight[...])
