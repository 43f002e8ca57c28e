"""Each library's Swin blocks against PyTorch, at sizes that were not captured."""

import copy

import jax
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")
from flax import nnx
from torch import nn

import jaxseg
from jaxseg.converters.capture.build_model import import_module
from jaxseg.converters.compat import registry
from jaxseg.inference.runner import gathers
from jaxseg.models.base import named_weights
from tests.helpers import error, gathered, picture
from tests.torch_helpers import calibrate, from_torch, run, to_torch

pytestmark = pytest.mark.slow
C = 8


class Around(nn.Module):
    """Channels-last layers after a linear one."""

    def __init__(self, *layers, call=lambda layer, x: layer(x)):
        super().__init__()
        self.first, self.layers, self.call = nn.Linear(2, C), nn.ModuleList(layers), call

    def forward(self, x):
        x = self.first(x.movedim(1, -1))
        for layer in self.layers:
            x = self.call(layer, x)
        return x.movedim(-1, 1)


def monai(dims):
    from monai.networks.nets.swin_unetr import BasicLayer, PatchMergingV2

    layer = BasicLayer(C, 2, 2, (3, 4, 4)[-dims:], [0, 0], qkv_bias=True, downsample=PatchMergingV2)
    return Around(layer, call=lambda layer, x: layer(x.movedim(-1, 1)).movedim(1, -1))


def torchvision(version="", **options):
    from torchvision.models import swin_transformer as swin

    block = getattr(swin, f"SwinTransformerBlock{version}")
    merging = getattr(swin, f"PatchMerging{version}")
    return Around(block(C, 2, [4, 5], [2, 2], **options), merging(C))


def timm(is_v2):
    from timm.models import swin_transformer, swin_transformer_v2

    block = swin_transformer.SwinTransformerBlock
    block = swin_transformer_v2.SwinTransformerV2Block if is_v2 else block
    options = {"window_size": 4, "shift_size": 2, "dynamic_mask": True}
    return Around(block(C, (32, 32), num_heads=2, **options), swin_transformer.PatchMerging(C))


def transformers(name):
    import transformers

    options = {"embed_dim": C, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
    config = getattr(transformers, f"{name}Config")(**options, num_channels=C, patch_size=2)

    def call(backbone, x):
        return backbone(x.movedim(-1, 1)).feature_maps[-1].movedim(1, -1)

    return Around(getattr(transformers, f"{name}Backbone")(config), call=call)


BLOCKS = {
    "MONAI, 3-D": lambda: monai(3),
    "torchvision v2": lambda: torchvision("V2"),
    "transformers": lambda: transformers("Swin"),
    "MONAI, 2-D": lambda: monai(2),
    "torchvision": torchvision,
    "timm": lambda: timm(False),
    "timm v2": lambda: timm(True),
    "transformers v2": lambda: transformers("Swinv2"),
}
NAMES = [
    *list(BLOCKS)[:1],
    *(pytest.param(n, marks=pytest.mark.exhaustive) for n in list(BLOCKS)[1:]),
]


def converted(build, traced):
    torch.manual_seed(0)
    module = build()
    with torch.no_grad():  # Biases and their tables start near zero, where a wrong one would hide.
        for parameter in module.parameters():
            parameter.normal_(0, 0.5)
    return calibrate(module, (2, *traced)), import_module(module, (2, *traced))


def reference(module, x):
    """PyTorch's answer in float64, and a limit from its own rounding in float32."""
    single = run(module, x)
    with torch.no_grad():
        double = from_torch(copy.deepcopy(module).double()(to_torch(x).double()))
    return double, max(1e-5, 4 * error(single, double))


@pytest.mark.parametrize("name", NAMES)
def test_windows_are_exact_on_any_mesh_and_in_tiles(name):
    traced, small, large = ((24, 32), (3, 21), (131, 205))
    if "3-D" in name:
        traced, small, large = ((6, 8, 12), (2, 9, 3), (20, 33, 29))
    module, model = converted(BLOCKS[name], traced)
    assert model.training_record.refusal is None
    x = picture((2, *small, 2))
    expected, limit = reference(module, x)
    assert error(jaxseg.Predictor(model, jaxseg.make_mesh(width=3)).logits(x), expected) < limit

    x = picture((1, *large, 2))
    expected, limit = reference(module, x)
    predictor = jaxseg.Predictor(model, jaxseg.make_mesh(height=3, width=2), halos="xla")
    assert error(predictor.logits(x), expected) < limit
    assert gathers(model, x.shape) == [] == gathered(predictor.lower(x.shape).compile())

    one = jax.devices()[:1]
    whole = jaxseg.Predictor(model, one).plan(x.shape).bytes_per_device
    assert error(jaxseg.Predictor(model, one, memory=whole // 2).logits(x), expected) < limit


def gradient_error(module, model, x, target):
    """From a step of SGD on 2x2 devices, with a learning rate of 1."""
    mesh = jaxseg.make_mesh(height=2, width=2)
    jaxseg.fit(model, optax.sgd(1), [(x, target)], mesh=mesh, loss=lambda y, t: (y * t).mean())
    (module.train()(to_torch(x)) * to_torch(target)).mean().backward()
    stepped = {name: variable[...] for name, variable in named_weights(model).items()}
    ours = np.concatenate(
        [np.ravel(p.detach().numpy() - stepped[n]) for n, p in module.named_parameters()]
    )
    return error(ours, np.concatenate([p.grad.ravel() for p in module.parameters()]))


def test_a_step_is_pytorchs():
    module, model = converted(BLOCKS["MONAI, 2-D"], (24, 32))
    x, target = picture((2, 21, 30, 2)), picture((2, 11, 15, 2 * C), 1)
    assert gradient_error(module, model, x, target) < 1e-4


@pytest.mark.exhaustive
def test_a_whole_swinunetr_has_pytorchs_gradients_and_runs_in_tiles():
    from monai.networks.nets import SwinUNETR

    torch.manual_seed(0)
    module = SwinUNETR(2, 3, feature_size=12, spatial_dims=2).double()
    with jax.enable_x64():
        model = jaxseg.from_torch(module, (2, 64, 96))
        x, one = np.float64(picture((1, 512, 768, 2))), jax.devices()[:1]
        whole = jaxseg.Predictor(model, one).plan(x.shape).bytes_per_device
        tiled = jaxseg.Predictor(model, one, memory=whole // 2)
        assert tiled.plan(x.shape).strategy != "whole"
        with torch.no_grad():
            assert error(tiled.logits(x), from_torch(module(to_torch(x)))) < 1e-8

        x, target = (np.float64(picture((1, 96, 128, n), n)) for n in (2, 3))
        assert gradient_error(module, model, x, target) < 1e-8


def test_dropout_on_the_scores_keeps_the_mask_and_the_bias():
    module, model = converted(lambda: torchvision(attention_dropout=1e-9), (24, 32))
    assert model.training_record.refusal is None
    model.train()
    x = picture((2, 13, 22, 2))
    assert error(nnx.jit(lambda model, x: model(x))(model, x), run(module, x)) < 2e-5


def test_a_block_that_does_something_else_is_not_replaced(monkeypatch):
    from torchvision.models import swin_transformer as swin

    attend = swin.shifted_window_attention
    assert len(registry.find(torchvision())) == 2
    monkeypatch.setattr(swin, "shifted_window_attention", lambda *a, **k: attend(*a, **k).flip(1))
    module = torchvision()
    assert list(registry.find(module)) == [module.layers[1]]
