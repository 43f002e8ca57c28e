"""Stand-ins for the Swin blocks of MONAI, timm, torchvision and transformers.

Each does what its block does, with the block's own layers, but leaves the cutting into attention
windows to `swin_ops.AttentionWindows`. A library may change, so `registry` gives a stand-in only
after comparing it with the block.

The functions that are named for a library install a stand-in on a copy of a block. Those named
`*_trials` give the arguments to compare it on. The table at the end pairs them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jaxseg.aten import swin_partition
from jaxseg.converters.capture.custom_ops import record_opaque_call
from jaxseg.converters.compat.swin_ops import AttentionWindows

# This makes random channels-last feature maps, given their channels and an attention window.
MakeInputs = Callable[[int, Sequence[int]], list[Tensor]]


@dataclass(frozen=True)
class StandIn:
    """`install` changes a block's copy. `trials` gives the arguments of calls to compare it on."""

    install: Callable[[Any], None]
    trials: Callable[[Any, MakeInputs], list[tuple[Any, ...]]]


def _heads(qkv: Tensor, heads: int) -> Sequence[Tensor]:
    """Split `(windows, tokens, 3 * channels)` into queries, keys and values, each by head."""
    return qkv.unflatten(-1, (3, heads, -1)).unbind(2)


def _bias(table: Tensor, index: Tensor) -> Tensor:
    """The bias `(heads, tokens, tokens)`, from a table with a row for each relative position."""
    tokens = math.isqrt(index.numel())
    return table[index.flatten()].view(tokens, tokens, -1).permute(2, 0, 1)


def _cosine(qkv: Sequence[Tensor], logit_scale: Tensor) -> Sequence[Tensor]:
    """Swin v2's scores are cosines, times a learnt number for each head."""
    q, k, v = qkv
    gain = logit_scale.clamp(max=math.log(100)).exp().view(-1, 1)
    return F.normalize(q, dim=-1) * gain, F.normalize(k, dim=-1), v


def _continuous_bias(attention: Any, mlp: Any, heads: int) -> Tensor:
    """The bias of Swin v2, whose table is computed by a small network."""
    table = mlp(attention.relative_coords_table).view(-1, heads)
    return 16 * torch.sigmoid(_bias(table, attention.relative_position_index))


def _dropout_rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0


def _classic(attention: Any, x: Tensor, windows: AttentionWindows) -> Tensor:
    """The attention of the Swin paper's code, whose names MONAI and timm keep."""
    qkv = _heads(attention.qkv(windows.cut(x)), attention.num_heads)
    bias = _bias(attention.relative_position_bias_table, attention.relative_position_index)
    y = windows.attend(qkv, bias, attention.scale, _dropout_rate(attention.attn_drop))
    return windows.joined(attention.proj_drop(attention.proj(y)))


def _classic_v2(attention: Any, x: Tensor, windows: AttentionWindows) -> Tensor:
    """The attention of the Swin v2 paper's code, as timm has it."""
    qkv = attention.qkv(windows.cut(x))
    if attention.q_bias is not None:
        qkv = qkv + torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])
    cosine = _cosine(_heads(qkv, attention.num_heads), attention.logit_scale)
    bias = _continuous_bias(attention, attention.cpb_mlp, attention.num_heads)
    y = windows.attend(cosine, bias, 1, _dropout_rate(attention.attn_drop))
    return windows.joined(attention.proj_drop(attention.proj(y)))


def _monai_layer(layer: Any) -> None:
    """Replace a whole layer with its blocks, because the layer makes the mask for all of them."""

    def attention_of(block: Any) -> Callable[..., Tensor]:
        layout = block.window_size, block.shift_size, swin_partition.SHRUNK
        return lambda x, mask: _classic(block.attn, block.norm1(x), AttentionWindows(x, *layout))

    def forward(x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        for block in layer.blocks:
            x = block(x, None)
        return (x if layer.downsample is None else layer.downsample(x)).movedim(-1, 1)

    for block in layer.blocks:
        block.forward_part1 = attention_of(block)
    layer.forward = forward


def _timm_block(attend: Callable[..., Tensor]) -> StandIn:
    """The stand-in for a timm block, whose attention is `_classic` or `_classic_v2`."""

    def install(block: Any) -> None:
        original = block._attn
        is_fixed = block.attn_mask is not None

        def attention(x: Tensor) -> Tensor:
            if is_fixed and tuple(x.shape[1:3]) != tuple(block.input_resolution):
                return original(x)  # It has the mask of another size, which seldom fits.
            windows = AttentionWindows(
                x, block.window_size, block.shift_size, swin_partition.SHIFT_FIRST
            )
            return attend(block.attn, x, windows)

        block._attn = attention

    def trials(block: Any, make_inputs: MakeInputs) -> list[tuple[Any, ...]]:
        inputs = make_inputs(block.dim, block.window_size)
        if block.attn_mask is not None:
            inputs = [torch.randn(1, *block.input_resolution, block.dim, dtype=inputs[0].dtype)]
        return [(x,) for x in inputs]

    return StandIn(install, trials)


def _torchvision_attention(attention: Any) -> None:
    """Replace torchvision's shifted-window attention, in v1, v2 or 3-D."""
    is_3d = len(attention.window_size) == 3
    is_v2 = hasattr(attention, "logit_scale")
    rule = swin_partition.SHRUNK if is_3d else swin_partition.AXIS_UNSHIFTED

    def forward(x: Tensor) -> Tensor:
        windows = AttentionWindows(x, attention.window_size, attention.shift_size, rule)
        offset = attention.qkv.bias
        if offset is not None and is_v2:  # In v2 the keys have no bias.
            q, k, v = offset.chunk(3)
            offset = torch.cat([q, k * 0, v])
        qkv = _heads(F.linear(windows.cut(x), attention.qkv.weight, offset), attention.num_heads)
        scale = 1 if is_v2 else qkv[0].shape[-1] ** -0.5
        bias_args = [attention.window_size] if is_3d else []
        bias = attention.get_relative_position_bias(*bias_args)[0]
        rate = attention.attention_dropout if attention.training else 0
        y = windows.attend(_cosine(qkv, attention.logit_scale) if is_v2 else qkv, bias, scale, rate)
        y = F.linear(y, attention.proj.weight, attention.proj.bias)
        return windows.joined(F.dropout(y, attention.dropout, attention.training))

    attention.forward = forward


def _transformers_layer(layer: Any) -> None:
    """Replace a whole `SwinLayer`, which takes flat tokens and their grid's size."""
    attention = layer.attention
    side = layer.window_size

    def forward(tokens: Tensor, size: Any, always_partition: bool = False, **_: Any) -> Any:
        if not always_partition and (size[0] < side or size[1] < side):
            raise ValueError("The feature map is smaller than an attention window.")
        x = layer.layernorm_before(tokens).view(tokens.shape[0], *size, tokens.shape[-1])
        rule = swin_partition.ALWAYS if always_partition else swin_partition.ALL_UNSHIFTED
        windows = AttentionWindows(x, [side] * 2, [layer.shift_size] * 2, rule)
        x = windows.cut(x)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        qkv = [project(x).unflatten(-1, (-1, attention.head_dim)) for project in projections]
        rate = attention.attention_dropout if attention.training else 0
        y = windows.attend(qkv, attention.relative_position_bias()[0], attention.scaling, rate)
        y = windows.joined(layer.dropout(attention.o_proj(y)))
        tokens = tokens + layer.drop_path(y.view(tokens.shape))
        return layer.dropout(layer.mlp(layer.layernorm_after(tokens))) + tokens, None

    layer.forward = forward


def _transformers_layer_v2(layer: Any) -> None:
    """Replace a whole `Swinv2Layer`, which normalises after each branch."""
    attention = layer.attention.self
    layout = ([layer.window_size] * 2, [layer.shift_size] * 2)
    heads = attention.num_attention_heads

    def forward(tokens: Tensor, size: Any, *_: Any, **__: Any) -> Any:
        x = tokens.view(tokens.shape[0], *size, tokens.shape[-1])
        windows = AttentionWindows(x, *layout, swin_partition.ALWAYS)
        x = windows.cut(x)
        projections = (attention.query, attention.key, attention.value)
        qkv = [project(x).unflatten(-1, (heads, -1)) for project in projections]
        bias = _continuous_bias(attention, attention.continuous_position_bias_mlp, heads)
        cosine = _cosine(qkv, attention.logit_scale)
        rate = _dropout_rate(attention.dropout)
        y = windows.attend(cosine, bias, 1, rate, penalty=200.0)  # It adds its mask twice.
        y = windows.joined(layer.attention.output(y, x)).view(tokens.shape)
        tokens = tokens + layer.drop_path(layer.layernorm_before(y))
        y = layer.layernorm_after(layer.output(layer.intermediate(tokens)))
        return (tokens + layer.drop_path(y),)

    layer.forward = forward


def _as_tokens(maps: Sequence[Tensor], *more: Any) -> list[tuple[Any, ...]]:
    """Feature maps as the arguments of a transformers layer: flat tokens, and their grid's size."""
    return [(x.flatten(1, 2), x.shape[1:3], *more) for x in maps]


def _layer_trials(layer: Any, make_inputs: MakeInputs) -> list[tuple[Any, ...]]:
    return _as_tokens(make_inputs(len(layer.layernorm_before.weight), [layer.window_size] * 2))


def _partitioning_trials(layer: Any, make_inputs: MakeInputs) -> list[tuple[Any, ...]]:
    trials = _layer_trials(layer, make_inputs)
    roomy = [trial for trial in trials if min(trial[1]) >= layer.window_size]
    return [*roomy, *((*trial, True) for trial in trials)]


def _padded(x: Tensor, multiples: Sequence[int], last: int) -> Tensor:
    """Pad the axes that end at `last` with zeros, to multiples that export can see they are."""
    shape = list(x.shape)
    amounts = [0, 0] * (-1 - last)
    for axis, multiple in enumerate(reversed(multiples)):
        extent = shape[last - axis]
        shape[last - axis] = (extent + multiple - 1) // multiple * multiple
        amounts += [0, shape[last - axis] - extent]
    if not torch.compiler.is_exporting():
        return F.pad(x, amounts)
    return record_opaque_call("constant_pad_nd.default", x, [x, amounts, 0], shape)


def _merging(merging: Any) -> None:
    """Pad a patch merging's input first, so that its own branch for padding is never taken."""
    forward = merging.forward
    merging.forward = lambda x: forward(_padded(x, [2] * (x.dim() - 2), -2))


def _merging_trials(merging: Any, make_inputs: MakeInputs) -> list[tuple[Any, ...]]:
    dims = int(math.log2(merging.reduction.in_features // merging.dim))
    return [(x,) for x in make_inputs(merging.dim, [2] * dims)]


def _transformers_merging(merging: Any) -> None:
    """Merge patches by cutting 2x2 attention windows, which pads without a branch."""
    is_v2 = len(merging.norm.weight) == merging.reduction.out_features

    def forward(tokens: Tensor, size: Any) -> Tensor:
        batch, _, channels = tokens.shape
        x = tokens.view(batch, *size, channels)
        x = AttentionWindows(x, [2, 2], [0, 0], swin_partition.ALWAYS).cut(x)
        count = math.prod((n + 1) // 2 for n in size)
        x = x.view(batch, count, 2, 2, channels).transpose(2, 3).flatten(2)
        return merging.norm(merging.reduction(x)) if is_v2 else merging.reduction(merging.norm(x))

    merging.forward = forward


def _transformers_patches(patches: Any) -> None:
    """Pad the image to whole patches without a branch on its size."""
    patches.maybe_pad = lambda x, *_: _padded(x, patches.patch_size, -1)


def _channels_first(maps: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(x.movedim(-1, 1).contiguous(),) for x in maps]


_TORCHVISION = StandIn(
    _torchvision_attention,
    lambda a, make_inputs: [(x,) for x in make_inputs(a.qkv.in_features, a.window_size)],
)
_MERGING = StandIn(_merging, _merging_trials)
_TRANSFORMERS_MERGING = StandIn(
    _transformers_merging,
    lambda m, make_inputs: _as_tokens(make_inputs(m.reduction.in_features // 4, [2, 2])),
)
_TRANSFORMERS_PATCHES = StandIn(
    _transformers_patches,
    lambda p, make_inputs: _channels_first(make_inputs(p.projection.in_channels, p.patch_size)),
)

# The keys are those of `registry.kind`: the package and the class that own `forward`.
STAND_INS = {
    ("monai", "BasicLayer"): StandIn(
        _monai_layer,
        lambda layer, make_inputs: _channels_first(
            make_inputs(layer.blocks[0].dim, layer.window_size)
        ),
    ),
    ("monai", "PatchMerging"): _MERGING,
    ("monai", "PatchMergingV2"): _MERGING,
    ("timm", "SwinTransformerBlock"): _timm_block(_classic),
    ("timm", "SwinTransformerV2Block"): _timm_block(_classic_v2),
    ("timm", "PatchMerging"): _MERGING,
    ("torchvision", "ShiftedWindowAttention"): _TORCHVISION,
    ("torchvision", "ShiftedWindowAttentionV2"): _TORCHVISION,
    ("torchvision", "ShiftedWindowAttention3d"): _TORCHVISION,
    ("torchvision", "PatchMerging"): _MERGING,
    ("torchvision", "PatchMergingV2"): _MERGING,
    ("transformers", "SwinLayer"): StandIn(_transformers_layer, _partitioning_trials),
    ("transformers", "Swinv2Layer"): StandIn(_transformers_layer_v2, _layer_trials),
    ("transformers", "SwinPatchMerging"): _TRANSFORMERS_MERGING,
    ("transformers", "Swinv2PatchMerging"): _TRANSFORMERS_MERGING,
    ("transformers", "SwinPatchEmbeddings"): _TRANSFORMERS_PATCHES,
    ("transformers", "Swinv2PatchEmbeddings"): _TRANSFORMERS_PATCHES,
}
