"""A PyTorch U-Net that has the state dict of milesial/Pytorch-UNet, at any widths and depth.

Checkpoints of that project come without code, so their conversions are checked against this.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn


class Twin(nn.Module):
    """The network.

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
            below, skip = outs[self.depth + i], outs[self.depth - 1 - i]
            up: nn.Module = nn.UpsamplingBilinear2d(scale_factor=2)
            if up_widths is not None:
                up, below = nn.ConvTranspose2d(below, up_widths[i], 2, stride=2), up_widths[i]
            merge = block(skip + below, self.depth + 1 + i)
            self.add_module(f"up{i + 1}", nn.ModuleDict({"up": up, "conv": merge}))
        self.outc = _chain(conv=nn.Conv2d(outs[-1], classes, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        maps = [self.inc(x)]
        for i in range(1, self.depth + 1):
            maps.append(self.get_submodule(f"down{i}")(maps[-1]))
        x = maps.pop()
        for i in range(1, self.depth + 1):
            x, skip = self.get_submodule(f"up{i}.up")(x), maps.pop()
            # Pooling dropped at most one row and one column, which come back as zeros at the end.
            x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = self.get_submodule(f"up{i}.conv")(torch.cat([skip, x], dim=1))
        return self.outc(x)


def _chain(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))
