"""fastai's `unet_learner`: what `learn.save` writes for a ResNet encoder, and a whole `Learner`."""

import re
from functools import partial
from typing import Any

import torch

from jaxseg.converters import require
from jaxseg.converters.families import fastai_recipe, resnet
from jaxseg.converters.loading import user_code
from jaxseg.converters.loading.key_matching import under
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.converters.loading.state_dicts import TorchWeights
from jaxseg.errors import JaxsegError, notice

# Every such U-Net has a tensor of this name. What comes before it in a file is a wrapper's prefix.
_ANCHOR = "layers.0.0.weight"
_STAGES = [f"layers.0.{i}" for i in (4, 5, 6, 7)]
# The weights do not tell these arguments.
_ASSUMED = {"act_cls": "ReLU", "blur": False, "blur_final": True, "y_range": None}
_FIX = "Write a function that builds the model, and name it with --model FILE.py:FUNCTION."


def recognises(source: Source) -> bool:
    weights = under(source.weights, _ANCHOR)
    return "layers.4.bn.weight" in weights and resnet.identify(weights, _STAGES) is not None


def load(source: Source) -> Rebuilt:
    """Rebuild the U-Net of a `learn.save` file from the shapes of its weights."""
    require("fastai", "A fastai model", "fastai")
    weights = under(source.weights, _ANCHOR)
    source.assume("the fastai U-Net", _ASSUMED)
    factory = partial(_dynamic_unet, weights)
    module = user_code.construct(factory, "DynamicUnet", source.options.model_args)
    stored = source.load_into(module, source.weight_sets(), _FIX, is_inferred=True)
    if not source.options.gives_size:
        notice(
            "learn.save does not store the learner's Resize, so images will run at their own size. "
            "Pass --resize or --scale, or convert the file from learn.export, which does."
        )
    # `unet_learner` normalises only when the channels are those of its pretrained encoder.
    recipe = resnet.assumed_recipe(source) if weights[_ANCHOR].shape[1] == 3 else None
    return Rebuilt((module,), (stored,), recipe)


def is_learner(value: object) -> bool:
    """Whether this is a fastai `Learner`, without importing fastai."""
    kinds = {(kind.__module__, kind.__name__) for kind in type(value).__mro__}
    return ("fastai.learner", "Learner") in kinds


def from_learner(learner: Any, source: Source) -> Rebuilt:
    """The learner's model, with the steps that `learn.predict` takes before it."""
    return Rebuilt((learner.model,), recipe=fastai_recipe.recipe_of(learner, source))


def _dynamic_unet(
    weights: TorchWeights, act_cls: str = "ReLU", **arguments: Any
) -> torch.nn.Module:
    """Build the `DynamicUnet` whose arguments the weights imply. The user's `arguments` win."""
    from fastai.layers import NormType
    from fastai.vision.models.unet import DynamicUnet
    from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

    activations = {name.lower(): name for name in torch.nn.modules.activation.__all__}
    if (activation := {**activations, "swish": "SiLU"}.get(str(act_cls).lower())) is None:
        raise JaxsegError(f"act_cls {act_cls!r} is not in torch.nn, as ReLU and Mish are")
    encoder = resnet.identify(weights, _STAGES)
    assert encoder is not None
    body = ResNet(
        Bottleneck if encoder.bottleneck else BasicBlock,
        list(encoder.layers),
        groups=encoder.groups,
        width_per_group=encoder.width_per_group,
    )
    body.conv1 = torch.nn.Conv2d(weights[_ANCHOR].shape[1], 64, 7, 2, 3, bias=False)

    # The first of these tensors that the middle block has tells its norm.
    norms = {
        "0.weight_g": NormType.Weight,
        "0.parametrizations.weight.original0": NormType.Weight,
        "0.weight_orig": NormType.Spectral,
        "1.running_mean": NormType.Batch,
        "1.weight": NormType.Instance,
    }
    head = max(int(name.split(".")[1]) for name in weights if re.match(r"layers\.\d+\.", name))
    # A norm changes what the kernel is called.
    kernel = next(t for k, t in weights.items() if k.startswith(f"layers.{head}.") and t.dim() == 4)
    inferred = {
        "n_out": kernel.shape[0],
        "self_attention": any(name.endswith(".gamma") for name in weights),
        "last_cross": any(".convpath." in name for name in weights),
        "norm_type": next((v for k, v in norms.items() if f"layers.3.0.{k}" in weights), None),
    }
    return DynamicUnet(
        torch.nn.Sequential(*list(body.children())[:-2]),
        img_size=(64, 64),
        act_cls=getattr(torch.nn, activation),
        **{**inferred, **arguments},
    )
