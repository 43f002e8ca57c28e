"""The two reference U-Nets, in PyTorch and in jaxseg, with the same weights."""

import itertools

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import jaxseg
from jaxseg.models.base import named_weights
from jaxseg.models.layers import UNDRAWN

# By spatial axes: input channels, widths and norm.
REFERENCES = {2: (3, (64, 128, 256, 512, 1024), "batch"), 3: (1, (32, 64, 128, 256), "instance")}


class Block(nn.Module):
    def __init__(self, dims: int, inputs: int, outputs: int) -> None:
        super().__init__()
        conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.InstanceNorm3d)
        self.conv1 = conv(inputs, outputs, 3, padding=1, bias=False)
        self.norm1 = norm(outputs, affine=True)
        self.conv2 = conv(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = norm(outputs, affine=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_())).relu_()


class Reference(nn.Module):
    """Its tensors have the names that `jaxseg.UNet` gives them."""

    def __init__(self, dims: int, channels: int = 0, widths: tuple[int, ...] = ()) -> None:
        super().__init__()
        channels = channels or REFERENCES[dims][0]
        widths = widths or REFERENCES[dims][1]
        conv, up = (nn.Conv2d, nn.ConvTranspose2d) if dims == 2 else (nn.Conv3d, nn.ConvTranspose3d)
        down = itertools.pairwise((channels, *widths))
        back = list(itertools.pairwise(widths[::-1]))
        self.encoder = nn.ModuleList(Block(dims, *pair) for pair in down)
        self.ups = nn.ModuleList(up(*pair, 2, 2) for pair in back)
        self.decoder = nn.ModuleList(Block(dims, *pair) for pair in back)
        self.head = conv(widths[0], 2, 1)
        self.pool = nn.MaxPool2d(2) if dims == 2 else nn.MaxPool3d(2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.encoder[0](x)]
        for block in self.encoder[1:]:
            skips.append(block(self.pool(skips[-1])))
        x = skips.pop()
        for up, block in zip(self.ups, self.decoder, strict=True):
            x = up(x)
            gaps = [skips[-1].shape[i] - x.shape[i] for i in range(-1, 1 - x.dim(), -1)]
            x = F.pad(x, [n for gap in gaps for n in (0, gap)]) if any(gaps) else x
            x = block(torch.cat([skips.pop(), x], 1))
        return self.head(x)


def in_torch(dims: int) -> nn.Module:
    """Seeded weights that keep the signal's size, so that the deep levels reach the output."""
    torch.manual_seed(0)
    module = Reference(dims)
    for name, parameter in module.named_parameters():
        if ".conv" in name:
            nn.init.kaiming_normal_(parameter)
    return module.eval()


def copy_weights(module: nn.Module, model: jaxseg.UNet) -> None:
    """From a `Reference` to the `UNet` of the same design."""
    state = module.state_dict()
    for name, variable in named_weights(model).items():
        variable.set_value(jax.device_put(state[name].numpy().copy()))


def in_jaxseg(dims: int) -> jaxseg.UNet:
    channels, widths, norm = REFERENCES[dims]
    model = jaxseg.UNet(channels, 2, dims, widths=widths, norm=norm, rngs=UNDRAWN)
    copy_weights(in_torch(dims), model)
    model.eval()
    return model


def example(size: tuple[int, ...]) -> np.ndarray:
    """A channels-last batch of one: noise on a ramp, so that tiles' statistics differ."""
    noise = np.random.default_rng(0).random((1, *size, REFERENCES[len(size)][0]), np.float32)
    return noise + np.linspace(0, 1, size[-1], dtype=np.float32)[:, None]
