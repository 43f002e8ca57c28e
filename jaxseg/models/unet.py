"""The U-Net of Ronneberger, Fischer and Brox (2015), in 2-D and 3-D.

It is written for the whole image, and says nothing of devices but `constrain`, which annotates an
activation with the mesh's axes in `SPLIT`. On accelerators, XLA's partitioner (GSPMD) then gives
each device its shard of every convolution, and inserts the exchange of halos between neighbours. On
CPU devices the layers exchange their own halos by default, which lets them use faster kernels.
`jaxseg.halos` chooses between the two.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec as P

from jaxseg._utils.digests import digest
from jaxseg._utils.formatting import format_shape
from jaxseg.errors import JaxsegError
from jaxseg.models import layers
from jaxseg.models.base import Model

# The mesh axis that splits each axis of an activation, by its number of axes.
SPLIT = {
    4: P("batch", "height", "width", None),
    5: P("batch", "depth", "height", "width", None),
}

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "leaky_relu": lambda x: jax.numpy.where(x > 0, x, 0.01 * x),
    "elu": jax.nn.elu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
}
_NORMS: dict[str | None, Any] = {
    "batch": layers.BatchNorm,
    "instance": partial(layers.InstanceNorm, affine=True),
    "group": lambda channels: layers.GroupNorm(math.gcd(8, channels), channels),
    None: lambda channels: None,
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "spatial_dims": (2, 3),
    "norm": tuple(_NORMS),
    "activation": tuple(_ACTIVATIONS),
    "down": ("pool", "conv"),
    "up": ("transposed", "linear"),
    "padding": ("same", "valid"),
    "bias": (False, True),
}


@dataclass(frozen=True)
class UNetConfig:
    """A `UNet`'s arguments, with every width spelled out."""

    in_channels: int
    classes: int
    spatial_dims: int
    norm: str | None
    activation: str
    down: str
    up: str
    padding: str
    bias: bool
    block_widths: tuple[tuple[int, ...], ...]
    up_widths: tuple[int, ...]

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise JaxsegError(f"A UNet's {name} is one of {choices}, not {value!r}.")
        counts = [self.in_channels, self.classes, *self.up_widths, *sum(self.block_widths, ())]
        if not all(isinstance(count, int) and 0 < count <= 2**16 for count in counts):
            raise JaxsegError(f"A UNet's channels and widths are from 1 to 65,536: got {counts}.")
        if len(self.up_widths) > 30:
            raise JaxsegError("A UNet has at most 31 levels.")
        pairs = {len(pair) for pair in self.block_widths}
        if pairs != {2} or len(self.block_widths) != 2 * len(self.up_widths) + 1:
            raise JaxsegError(
                "A UNet of n levels has 2n - 1 block_widths, each a pair, and n - 1 up_widths."
            )


class Block(nnx.Module):
    """Conv, norm and activation, twice."""

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        stride: int,
        config: UNetConfig,
        rngs: nnx.Rngs,
    ) -> None:
        middle, outputs = widths
        conv = partial(
            layers.Conv,
            padding=config.padding,
            bias=config.bias,
            spatial_dims=config.spatial_dims,
            rngs=rngs,
        )
        self.conv1 = conv(inputs, middle, 3, stride=stride)
        self.norm1 = _NORMS[config.norm](middle)
        self.conv2 = conv(middle, outputs, 3)
        self.norm2 = _NORMS[config.norm](outputs)
        self.activation = config.activation

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        x = self._finish(self.conv1(*inputs), self.norm1)
        return self._finish(self.conv2(x), self.norm2)

    def _finish(self, x: jax.Array, norm: Callable[[jax.Array], jax.Array] | None) -> jax.Array:
        x = _ACTIVATIONS[self.activation](x if norm is None else norm(x))
        return layers.constrain(x, SPLIT[x.ndim])


class UNet(Model):
    """A U-Net that takes `(batch, *spatial, in_channels)` at any size, and gives logits.

    >>> import numpy as np, jaxseg
    >>> from flax import nnx
    >>> model = jaxseg.UNet(3, 2, widths=(4, 8), rngs=nnx.Rngs(0))
    >>> model(np.ones((1, 9, 13, 3), np.float32)).shape
    (1, 9, 13, 2)

    Args:
        widths: The channels of each level, finest first.
        norm: "batch", "instance", "group" (8 groups where the width allows) or None.
        activation: "relu", "leaky_relu", "elu", "gelu", "silu" or "mish".
        down: "pool" for max pooling, or "conv" for a stride in each level's first conv.
        up: "transposed" for a learnt conv, or "linear" for resizing with aligned corners.
        padding: "same", or "valid" for the paper's unpadded convs, whose output is smaller.
        bias: Whether the 3×3 convs have one.
        block_widths: In place of `widths`, (middle, output) for each block, down and then up.
        up_widths: The outputs of the transposed convs, deepest first. Default: as the skips.
    """

    def __init__(
        self,
        in_channels: int,
        classes: int,
        spatial_dims: int = 2,
        *,
        rngs: nnx.Rngs,
        widths: Sequence[int] = (64, 128, 256, 512, 1024),
        norm: str | None = "batch",
        activation: str = "relu",
        down: str = "pool",
        up: str = "transposed",
        padding: str = "same",
        bias: bool = False,
        block_widths: Sequence[Sequence[int]] | None = None,
        up_widths: Sequence[int] | None = None,
    ) -> None:
        super().__init__(in_channels, classes, spatial_dims)
        if not block_widths:
            # The widths rise to the deepest level, and fall again in the same steps.
            block_widths = [(width, width) for width in (*widths, *widths[-2::-1])]
        blocks = tuple(map(tuple, block_widths))
        levels = len(blocks) // 2 + 1
        skips = [pair[-1] for pair in blocks[: levels - 1]][::-1]  # Their widths, deepest first.
        config = UNetConfig(
            in_channels=in_channels,
            classes=classes,
            spatial_dims=spatial_dims,
            norm=norm,
            activation=activation,
            down=down,
            up=up,
            padding=padding,
            bias=bias,
            block_widths=blocks,
            up_widths=tuple(up_widths or skips),
        )
        self.config = config

        self.encoder = nnx.List[Any]()
        self.ups = nnx.List[Any]()
        self.decoder = nnx.List[Any]()
        channels = in_channels
        for level, pair in enumerate(blocks[:levels]):
            stride = 2 if level and down == "conv" else 1
            self.encoder.append(Block(channels, pair, stride, config, rngs))
            channels = pair[1]
        shared: dict[str, Any] = {"spatial_dims": spatial_dims, "rngs": rngs}
        for skip, narrowed, pair in zip(skips, config.up_widths, blocks[levels:], strict=True):
            if up == "transposed":
                self.ups.append(layers.ConvTranspose(channels, narrowed, 2, stride=2, **shared))
                channels = narrowed
            self.decoder.append(Block(skip + channels, pair, 1, config, rngs))
            channels = pair[1]
        self.head = layers.Conv(channels, classes, 1, **shared)

    def __setattr__(self, name: str, value: Any) -> None:
        # Replacing the head is the usual way to change the number of classes.
        if name == "head" and isinstance(value, layers.Conv):
            self.classes = value.weight.shape[0]
        elif name == "head":
            self.classes = getattr(value, "out_features", self.classes)
        super().__setattr__(name, value)

    def __call__(self, x: jax.Array) -> jax.Array:
        self.check_input(x.shape, x.dtype)
        config = self.config
        x = layers.constrain(x, SPLIT[x.ndim])  # Split over the mesh. Every layer keeps it so.
        skips = []
        for level, block in enumerate(self.encoder):
            if level and config.down == "pool":
                x = layers.max_pool(x, 2)
            x = block(x)
            skips.append(x)
        for level, (block, skip) in enumerate(zip(self.decoder, skips[-2::-1], strict=True)):
            if config.up == "transposed":
                x = self.ups[level](x)
            else:
                x = layers.resize(x, scale=2, align_corners=True)
            size = (skip if config.padding == "same" else x).shape[1:-1]
            # The block's first conv reads both inputs, as if they were concatenated.
            x = block(layers.centre(skip, size), layers.centre(x, size))
        return layers.constrain(self.head(x), SPLIT[x.ndim])

    @property
    def has_several(self) -> bool:
        """A subclass may give anything."""
        return type(self).__call__ is not UNet.__call__

    def digest(self) -> str:
        return digest(asdict(self.config))

    def architecture(self) -> str:
        config = self.config
        widths = "-".join(str(pair[1]) for pair in config.block_widths[: len(self.encoder)])
        parts = (
            f"{config.norm or 'no'} norm, {config.activation}, {config.down} down, {config.up} up"
        )
        return f"UNet, widths {widths}, {parts}, {config.padding} padding"

    def check_input(self, shape: Sequence[int], dtype: Any = "float32") -> None:
        super().check_input(shape, dtype)
        if any(self._output(extent) < 1 for extent in shape[1:-1]):
            least = next(n for n in range(min(shape[1:-1]), 2**31) if self._output(n) > 0)
            raise JaxsegError(
                f"An input of {format_shape(shape[1:-1])} is too small for this U-Net of "
                f"{len(self.encoder)} levels. Each side must be at least {least}."
            )

    def _output(self, extent: int) -> int:
        """The output's extent along an axis, or 0 if a level is left with no rows."""
        lost = 2 if self.config.padding == "valid" else 0
        for level in range(len(self.encoder)):
            if not level or self.config.down == "pool":
                extent = (extent // 2 if level else extent) - 2 * lost
            else:
                extent = (extent - lost + 1) // 2 - lost
        for _ in self.decoder:
            extent = 2 * extent - 2 * lost
        return max(extent, 0)
