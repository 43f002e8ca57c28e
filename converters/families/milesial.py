"""Checkpoints of milesial/Pytorch-UNet, which become the hand-written `UNet`.

Nothing is captured. The widths are read from the weights, and the weights are loaded into
`MilesialUNet`, a PyTorch module with that project's names. They are then copied to a `UNet`, which
is checked against that module.
"""

import re
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from jaxseg.converters.loading.key_matching import under
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.converters.loading.state_dicts import TorchWeights
from jaxseg.errors import JaxsegError, notice
from jaxseg.models.base import named_weights
from jaxseg.models.layers import UNDRAWN
from jaxseg.models.unet import UNet
from jaxseg.recipe import Recipe, Resize, UnitRange

_FIRST = "inc.double_conv.0.weight"
# This is `UNet`'s name for each position in a block's `nn.Sequential`.
_LAYERS = {"0": "conv1", "1": "norm1", "3": "conv2", "4": "norm2"}
_FIX = "If you changed the network, name your class with --model FILE.py:CLASS."


class MilesialUNet(nn.Module):
    """Pytorch-UNet's network, at any depth and widths, with that project's names for its tensors.

    Args:
        in_channels: Channels of the input.
        classes: Channels of the output.
        block_widths: `(middle, out)` of each block, on the way down and then on the way up.
        up_widths: The output of each transposed convolution, or None to resize bilinearly.
        bias: Whether the 3×3 convolutions have one.
    """

    def __init__(
        self,
        in_channels: int,
        classes: int,
        block_widths: Sequence[tuple[int, int]],
        up_widths: Sequence[int] | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.depth = len(block_widths) // 2
        outs = [out for _, out in block_widths]

        def block(inputs: int, index: int) -> nn.Module:
            layers: list[nn.Module] = []
            for width in block_widths[index]:
                conv = nn.Conv2d(inputs, width, 3, padding=1, bias=bias)
                layers += [conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
                inputs = width
            return _chain(double_conv=nn.Sequential(*layers))

        self.inc = block(in_channels, 0)
        for i in range(self.depth):
            down = nn.Sequential(nn.MaxPool2d(2), block(outs[i], i + 1))
            self.add_module(f"down{i + 1}", _chain(maxpool_conv=down))
        for i in range(self.depth):
            below = outs[self.depth + i]
            skip = outs[self.depth - 1 - i]
            up: nn.Module = nn.UpsamplingBilinear2d(scale_factor=2)
            if up_widths is not None:
                up = nn.ConvTranspose2d(below, up_widths[i], 2, stride=2)
                below = up_widths[i]
            merge = block(skip + below, self.depth + 1 + i)
            self.add_module(f"up{i + 1}", nn.ModuleDict({"up": up, "conv": merge}))
        self.outc = _chain(conv=nn.Conv2d(outs[-1], classes, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.inc(x)]
        for i in range(1, self.depth + 1):
            skips.append(self.get_submodule(f"down{i}")(skips[-1]))
        x = skips.pop()
        for i in range(1, self.depth + 1):
            x = self.get_submodule(f"up{i}.up")(x)
            skip = skips.pop()
            # Pooling dropped at most one row and one column, which come back as zeros at the end.
            x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = self.get_submodule(f"up{i}.conv")(torch.cat([skip, x], dim=1))
        return self.outc(x)


def recognises(source: Source) -> bool:
    weights = under(_modern(source.weights), _FIRST)
    return "outc.conv.weight" in weights and "down1.maxpool_conv.1.double_conv.0.weight" in weights


def load(source: Source) -> Rebuilt:
    """Load the weights, under today's names or the old ones, and say how to make the `UNet`."""
    source.refuse_model_args()
    weights = _modern(source.weights)
    try:
        sizes = _sizes(under(weights, _FIRST))
        module = MilesialUNet(**sizes)
    except (KeyError, IndexError) as error:
        raise JaxsegError(
            f"The weights do not fit Pytorch-UNet. Missing: {error}. {_FIX}"
        ) from None
    sets = source.weight_sets().renamed(_modern_name)
    stored = source.load_into(module, sets, _FIX, title="Pytorch-UNet", is_inferred=True)
    was_old = not under(source.weights, _FIRST)
    original = {name: _old(name) if was_old else name for name in stored}
    values = _mask_values(source)
    return Rebuilt(
        (module,),
        stored=({original[name]: tensor for name, tensor in stored.items()},),
        recipe=recipe(source, sizes["classes"]),
        input_shape=(sizes["in_channels"], 7 << module.depth, 11 << module.depth),
        details={"class": "UNet", **({"mask_values": values} if values else {})},
        renamed={original[name]: _flax_name(name) for name in stored},
        build=lambda module, *_: _unet(module, sizes),
    )


def recipe(source: Source, classes: int | None = None) -> Recipe:
    """What the project's `predict.py` does, except that the scale is 1."""
    if not source.options.gives_size:
        notice(
            "The checkpoint does not store its training scale, so images will run at full "
            "resolution. If you trained at another, pass --scale (Pytorch-UNet's default is 0.5)."
        )
    labels = None if "labels" in source.options.recipe_fields else _mask_values(source)
    if labels and classes and len(labels) != (needed := max(classes, 2)):
        # The values are those seen in the training masks, whatever the number of classes.
        # Upstream leaves a class with no value at zero.
        zero = [0] * len(labels[0]) if isinstance(labels[0], list) else 0
        stored_count = len(labels)
        labels = (labels + [zero] * needed)[:needed]
        notice(
            f"The checkpoint has {stored_count} mask values for {needed} classes. Using {labels}."
        )
    return Recipe(steps=(Resize(), UnitRange("bytes")), labels=labels)


def _mask_values(source: Source) -> Any:
    """The pixel value or colour of each class in the training masks, if the checkpoint has them."""
    assert source.checkpoint is not None
    value = source.checkpoint.entry("mask_values")
    if value is None:
        return None
    try:
        values = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if not values.size or values.ndim not in (1, 2) or not (values % 1 == 0).all():
        raise JaxsegError(
            f"mask_values in {source.path} is not a list of whole numbers or of colours. "
            "Remove it from the checkpoint, and pass --label-values."
        )
    return values.astype(np.int64).tolist()


def _modern(weights: TorchWeights) -> TorchWeights:
    return {_modern_name(name): tensor for name, tensor in weights.items()}


def _modern_name(name: str) -> str:
    """A tensor's name in today's releases. The first ones had the same layers under other names."""
    name = re.sub(r"\b(down\d+)\.mpconv\.1\.conv\.", r"\1.maxpool_conv.1.double_conv.", name)
    name = re.sub(r"\b(up\d+\.conv)\.conv\.", r"\1.double_conv.", name)
    return re.sub(r"\binc\.conv\.conv\.", "inc.double_conv.", name)


def _old(name: str) -> str:
    """The reverse of `_modern_name`."""
    name = name.replace("inc.", "inc.conv.").replace("maxpool_conv", "mpconv")
    return name.replace("double_conv", "conv")


def _sizes(weights: TorchWeights) -> dict[str, Any]:
    """The arguments that `MilesialUNet` and `UNet` share."""
    last = next(i for i in count(1) if not any(name.startswith(f"down{i}.") for name in weights))
    levels = range(1, last)
    blocks = ["inc", *(f"down{i}.maxpool_conv.1" for i in levels), *(f"up{i}.conv" for i in levels)]
    transposed = "up1.up.weight" in weights
    return {
        "in_channels": weights[_FIRST].shape[1],
        "classes": weights["outc.conv.weight"].shape[0],
        "block_widths": tuple(
            tuple(weights[f"{block}.double_conv.{i}.weight"].shape[0] for i in (0, 3))
            for block in blocks
        ),
        "up_widths": (
            tuple(weights[f"up{i}.up.weight"].shape[1] for i in levels) if transposed else None
        ),
        "bias": "inc.double_conv.0.bias" in weights,
    }


def _flax_name(name: str) -> str:
    """`UNet`'s name for a tensor: "up1.up.weight" is "ups.0.weight"."""
    part, *path, tensor = name.split(".")
    if part == "outc":
        return f"head.{tensor}"
    if part.startswith("up"):
        level = int(part.removeprefix("up")) - 1
        layer = f"ups.{level}" if path == ["up"] else f"decoder.{level}.{_LAYERS[path[-1]]}"
        return f"{layer}.{tensor}"
    level = 0 if part == "inc" else int(part.removeprefix("down"))
    return f"encoder.{level}.{_LAYERS[path[-1]]}.{tensor}"


def _unet(module: MilesialUNet, sizes: dict[str, Any]) -> UNet:
    """A `UNet` with the module's weights."""
    model = UNet(**sizes, up="transposed" if sizes["up_widths"] else "linear", rngs=UNDRAWN)
    tensors = {_flax_name(name): tensor for name, tensor in module.state_dict().items()}
    for name, variable in named_weights(model).items():
        variable.set_value(jax.device_put(tensors[name].numpy().astype(variable.get_value().dtype)))
    return model


def _chain(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))
