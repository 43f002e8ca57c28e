"""Each lowering against PyTorch, on one device and sharded, at a size it was not traced at."""
# ruff: noqa: SIM905

import copy
import math
from dataclasses import dataclass

import numpy as np
import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import Normalize

import jaxseg
from jaxseg.converters.capture import build_model
from jaxseg.inference.runner import gathers
from tests.helpers import error, gathered, picture
from tests.torch_helpers import calibrate, run, to_torch

C = 4


class Calls(nn.Module):
    """Several functions of `(x, *layers)`, each made as large as `x` and joined by channel."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.layers = nn.ModuleList(nn.ModuleList(case.layers) for case in cases)

    def forward(self, x):
        pairs = zip(self.cases, self.layers, strict=True)
        results = [case.fn(x, *layers).float() for case, layers in pairs]
        gaps = [
            [n for i in range(-1, 1 - x.dim(), -1) for n in (0, 3 * x.shape[i] - y.shape[i])]
            for y in results
        ]
        self.widths = [y.shape[1] for y in results]
        return torch.cat([F.pad(y, gap) for y, gap in zip(results, gaps, strict=True)], 1)


@dataclass
class Case:
    fn: object
    layers: tuple = ()


def layer(*layers):
    return Case(lambda x, m: m(x), (nn.Sequential(*layers),))


def tokens(fn, *layers):
    """A function of `(batch, positions, channels)`."""

    def on_image(x, *given):
        y = fn(x.flatten(2).transpose(1, 2), *given)
        return y.transpose(1, 2).reshape(x.shape[0], -1, *x.shape[2:])

    return Case(on_image, layers)


def last(fn, *layers):
    """A function of a channels-last image."""
    return Case(lambda x, *m: fn(x.permute(0, 2, 3, 1), *m).permute(0, 3, 1, 2), layers)


def resized(**options):
    return lambda x: F.interpolate(x, **options)


def heads(t):
    return t.unflatten(-1, (2, -1)).transpose(1, 2)


def by_hand(t):
    scores = (heads(t) @ heads(t.cos()).transpose(-2, -1)) * 0.7
    return (F.dropout(scores.softmax(-1), 0.1, False) @ heads(t.sin())).transpose(1, 2).flatten(2)


def by_einsum(t):
    scores = torch.einsum("bhid,bhjd->bhij", heads(t), heads(t.cos())) / 2
    return torch.einsum("bhij,bhjd->bihd", scores.softmax(-1), heads(t)).flatten(2)


def by_columns(x):
    flat = x.flatten(2)
    return torch.bmm(flat.sin(), torch.bmm(flat.transpose(1, 2), flat.cos()).softmax(1)).view_as(x)


def over_channels(x):
    flat = x.flatten(2)
    return ((flat @ flat.mT / flat.shape[-1]).softmax(-1) @ flat).reshape_as(x)


def with_class_tokens(fn, *layers):
    """A function of `(batch, tokens, channels)`, where two tokens lead the map and one follows."""

    def on_positions(t, *given):
        extra = t.mean(1, keepdim=True) + torch.arange(3.0).view(3, 1)
        y = fn(torch.cat([extra[:, :2], t, extra[:, 2:]], 1), *given)
        return y[:, 2:-1] + y[:, 0].unsqueeze(1) * y[:, -1:]

    return tokens(on_positions, *layers)


def fused(t, mask=None):
    y = F.scaled_dot_product_attention(heads(t), heads(t.cos()), heads(t), mask)
    return y.transpose(1, 2).flatten(2)


def each_third(t):
    return (torch.arange(t.shape[1]) % 3 == 0).view(1, 1, 1, -1)


def masked(t):
    scores = heads(t) @ heads(t.cos()).mT + each_third(t).roll(1, -1) * 0.5
    return (
        (scores.masked_fill(each_third(t), -1e4).softmax(-1) @ heads(t)).transpose(1, 2).flatten(2)
    )


def in_patches(x):
    """As MobileViT unfolds and folds."""
    x = F.interpolate(x, scale_factor=(2, 3))
    n, c, h, w = x.shape
    y = x.reshape(n * c * (h // 2), 2, w // 3, 3).transpose(1, 2).reshape(n, c, -1, 6)
    y = y * torch.arange(6.0) + y.flip(-1)[:, :1]
    return y.reshape(-1, w // 3, 2, 3).transpose(1, 2).reshape(n, c, h, w)


def unpooled(pool, unpool):
    return Case(lambda x, p, u: u(*p(x), output_size=x.shape[2:]), (pool, unpool))


def shuffled_by_hand(x):
    n, _, h, w = x.shape
    return x.reshape(n, 1, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, 1, 2 * h, 2 * w)


def written_through_views(x):
    y = x.clone()
    y[:, 1] = 3
    y[:, 2:, 3:-2] *= 2
    y[:, :1].relu_()
    y[y > 3.5] = 0
    return y


def without_gradient(x):
    with torch.no_grad():
        mean = x.mean((2, 3), keepdim=True)
    with torch.autocast("cpu", enabled=False):
        return x - mean.detach()


def coordinates(x):
    rows, columns = torch.arange(x.shape[2]) * 0.1, torch.arange(x.shape[3]).float() / 9
    grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij"))
    return torch.cat([x, grid.expand(x.shape[0], -1, -1, -1)], 1)


def sizes(x):
    h, w = x.shape[2:]
    amounts = [h % 3, torch.sym_max(w - 200, 1), torch.sym_min(h // 9, 2), math.ceil(w / 16)]
    return F.pad(x, amounts) * torch.sym_float(h) / x.numel() ** 0.5


def unary(name, wrap=lambda x: x):
    return lambda x: getattr(torch, name)(wrap(x))


# Each group is one model and two compilations. A failure names the rows that differ.
ACTIVATIONS = {
    **{n: unary(n) for n in "exp exp2 expm1 square sign floor ceil trunc round neg abs".split()},
    **{n: unary(n) for n in "sin cos sinh cosh tanh atan asinh erf erfc sigmoid relu".split()},
    **{n: unary(n, torch.sigmoid) for n in "log log2 log10 log1p sqrt rsqrt reciprocal".split()},
    **{n: unary(n, lambda x: x / 9) for n in "tan asin acos atanh".split()},
    **{n: layer(getattr(nn, n)()) for n in "SiLU Mish SELU ReLU6 Hardtanh Hardsigmoid".split()},
    **{n: layer(getattr(nn, n)()) for n in "Hardswish Hardshrink Softshrink GELU RReLU".split()},
    **{n: layer(getattr(nn, n)()) for n in "LogSigmoid Softsign Tanhshrink Softmax2d".split()},
    "acosh": lambda x: torch.acosh(2 + x * x),
    "relu6": F.relu6,
    "leaky in place": lambda x: F.leaky_relu(x * 2, 0.2, inplace=True),
    "elu": layer(nn.ELU(0.5)),
    "celu": layer(nn.CELU(0.5)),
    "tanh gelu": layer(nn.GELU("tanh")),
    "softplus": layer(nn.Softplus(2, 3)),
    "threshold": layer(nn.Threshold(0.2, -1)),
    "prelu": layer(nn.PReLU(C), nn.PReLU()),
    "glu": layer(nn.GLU(1)),
    "logit": lambda x: torch.logit(x, 0.1),
    "nan_to_num": lambda x: torch.nan_to_num(x.sqrt(), 2.0),
    "dropouts off": layer(
        nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), nn.FeatureAlphaDropout()
    ),
}
ARITHMETIC = {
    "add": lambda x: torch.add(x, x.flip(1), alpha=2) - (1 - x) - torch.sub(x, 3, alpha=2),
    "mul and div": lambda x: x * x[:, :1] / (2 + x.sin()) + torch.true_divide(x, 3),
    "rounded div": lambda x: torch.div(x, 0.7, rounding_mode="trunc") + x // 0.3,
    "remainders": lambda x: x % 0.7 + torch.fmod(x, 0.6),
    "pow": lambda x: x**2 + 2**x + x.abs() ** x.sigmoid(),
    "extremes": lambda x: torch.max(x, -x) + torch.min(x, x * x) * torch.maximum(x, x.cos()),
    "minimum": lambda x: torch.minimum(x, x.cos()),
    "clamps": lambda x: x.clamp(-1, 0.5) + x.clip(max=0) + x.clamp_min(0.3) + x.clamp_max(0.1),
    "comparisons": lambda x: (x > 0) & (x <= 1) | (x < -1) ^ (x >= 0.5) | ~(x != 0) | (x == 1),
    "logic": lambda x: torch.logical_or(torch.logical_and(x, x > 0), torch.logical_not(x < 1)),
    "xor": lambda x: torch.logical_xor(x > 0, x > 1),
    "bits": lambda x: torch.bitwise_xor(
        torch.bitwise_and(x > 0, x < 1), torch.bitwise_or(x > 1, x < -1)
    ),
    "tests": lambda x: x.log().isnan() | (1 / x.relu()).isinf() & x.isfinite(),
    "where": lambda x: torch.where(x > 0, x, 0.1) + x.masked_fill(x[:, :1] < 0, 2),
    "two arguments": lambda x: x.atan2(x.cos()) + x.hypot(x.sin()) + x.logaddexp(-x),
    "three": lambda x: x.lerp(-x, 0.3) + x.addcmul(x, x, value=2) + x.addcdiv(x, x.exp()),
    "casts": lambda x: (x * 3).long().to(x) + x.bool().type_as(x) + x.double().float(),
    "like": lambda x: torch.ones_like(x) + torch.full_like(x, 2) + torch.zeros_like(x) + x,
    "new": lambda x: x + x.new_ones(C, 1, 1) + x.new_zeros(1) + x.new_full((1,), 3.0),
    "made": lambda x: x * torch.full((C, 1, 1), 2.0) + torch.ones(1) + torch.zeros(x.shape[3]),
    "constant": lambda x: (
        x * (torch.tensor([1.0, 2, 3, 4]) + torch.linspace(0, 1, C))[:, None, None]
    ),
    "matrices": last(
        lambda x: x @ (torch.eye(C) + torch.ones(C, C).tril() - torch.ones(C, C).triu(1).t())
    ),
    "coordinates": coordinates,
    "sizes": sizes,
    "a size in a tensor": lambda x: F.pad(x, [torch.tensor([x.shape[2] - 3]) // 4, 0]),
    "normalize": layer(Normalize([0.1, 0.2, 0.3, 0.4], [1, 2, 3, 4])),
    "no_grad": without_gradient,
}
REDUCTIONS = {
    "spatial": lambda x: (
        x.mean((2, 3), True) + x.amax((2, 3), True) - x.amin(2, True) + x.sum(3, True)
    ),
    "channels": lambda x: (x.mean(1) + x.sum(1) + x.max(1)[0] + x.min(1).values + x.prod(1))[
        :, None
    ],
    "everything": lambda x: x - x.mean() + x.max() - x.min() + x.sum(0, True),
    "flattened": lambda x: (
        x * x.flatten(2).mean(-1)[..., None, None] + x.flatten(1).amax(1).view(-1, 1, 1, 1)
    ),
    "places": lambda x: x.argmax(1, True) + 2 * x.argmin(1, True) + x.max(1, True)[1],
    "var": lambda x: x.var((2, 3), keepdim=True) + x.std(1, False, True) + x.std() + x.var(False),
    "var_mean": lambda x: (
        sum(torch.var_mean(x, 1, correction=0, keepdim=True))
        * sum(torch.std_mean(x, (1, 2, 3), keepdim=True))
    ),
    "norms": lambda x: F.normalize(x) + x.norm(1, (2, 3), True) / 99 + x.norm(math.inf, 1, True),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(1) + x.logsumexp(1, True) + F.softmin(x, 1),
    "spatial softmax": lambda x: x.flatten(2).softmax(-1).view_as(x) * 99 + x.log_softmax(2),
    "median": lambda x: x.median(1, True)[0],
    "truth": lambda x: (x > 2).any(1, True) | (x > -2).all(2, True),
    "running": lambda x: x.cumsum(1) + x.cumprod(1),
    "sorted": lambda x: x.sort(1)[0][:, :2] + x.topk(2, 1)[0] + x.topk(2, 1)[1],
}
INDEXING = {
    "crop": lambda x: x[:, 1:3, 2:-3, 1::2],
    "select": lambda x: x[:, -1, None] + x[:, :1, 5, None] + x[:, :1, :, -2, None],
    "narrow": lambda x: x.narrow(2, 3, 9).narrow(1, -3, 2),
    "splits": lambda x: (
        x.chunk(3, 1)[1] * x.split([1, 3], 1)[0] + x.split(2, 1)[0] + x.tensor_split(3, 1)[2]
    ),
    "unbind": lambda x: torch.stack(x.unbind(1)[::-1], 1) + torch.stack([x, -x, x]).sum(0),
    "cat in space": lambda x: torch.cat([x, x[:, :, :5].sin()], 2),
    "cat in the batch": lambda x: torch.cat([x, x.sin()]).sum(0, True) + x,
    "flip and roll": lambda x: x.flip(1, 2, 3) + x.roll((1, -7, 20), (1, 2, 3)),
    **{
        mode: lambda x, m=mode: F.pad(x, (1, 5, 3, 2), m)
        for mode in ("reflect", "replicate", "circular")
    },
    "constant": lambda x: F.pad(x, (2, -3, -1, 4, 1, 0), value=0.5),
    "repeat": lambda x: x.repeat(1, 2, 2, 1).repeat_interleave(2, 3).tile(1, 1),
    "expand": lambda x: x.mean((2, 3), True).expand_as(x) + x[:, :1].expand(-1, C, -1, -1),
    "index": lambda x: x[:, [2, 0]] + x.index_select(1, torch.tensor([3, 3])),
    "gather": lambda x: x.gather(1, x.argmax(1, True)),
    "scatter": lambda x: x.scatter(1, x.argmax(1, True), 7.0),
    "windows": lambda x: x.unfold(2, 3, 2).sum(-1),
    "one_hot": lambda x: F.one_hot(x.argmax(1), C).movedim(-1, 1),
    "squeeze": lambda x: x[:, :1].squeeze(1).unsqueeze(1).swapaxes(1, 0).transpose(0, 1),
    "channel shuffle": layer(nn.ChannelShuffle(2)),
    "shuffle by hand": shuffled_by_hand,
}
WRITES = {
    "views": written_through_views,
    "decomposed by PyTorch": lambda x: F.cosine_similarity(x, x.sin())[:, None],
    "norms after": layer(nn.BatchNorm2d(C), nn.InstanceNorm2d(C), nn.GroupNorm(2, C), nn.Dropout()),
}
CONVS = {
    "same": layer(nn.Conv2d(C, 3, (4, 3), padding="same"), nn.BatchNorm2d(3), nn.ReLU()),
    "reflected": layer(nn.Conv2d(C, 6, 3, 2, 2, 2, 2, padding_mode="reflect")),
    "transposed": layer(nn.ConvTranspose2d(C, 6, 3, 2, 1, 1, groups=2)),
    "swapped axes": Case(
        lambda x, m: m(x.transpose(2, 3)).transpose(2, 3), (nn.Conv2d(C, 2, (1, 5), (1, 2)),)
    ),
    "over positions": Case(lambda x, m: m(x.flatten(2)).view_as(x), (nn.Conv1d(C, C, 1),)),
    "over channels": Case(
        lambda x, m: x * m(x.mean((2, 3))[:, None])[:, 0, :, None, None],
        (nn.Conv1d(1, 1, 3, padding=1),),
    ),
    "weight norm": layer(nn.utils.parametrizations.weight_norm(nn.Conv2d(C, 2, 3))),
    "spectral norm": layer(nn.utils.spectral_norm(nn.Conv2d(C, 2, 3))),
    "unfold": lambda x: F.unfold(x, 3, padding=1).unflatten(2, x.shape[2:]),
    "shuffles": layer(nn.PixelShuffle(2), nn.Conv2d(1, 1, 3, padding=1), nn.PixelUnshuffle(2)),
    "linear": last(lambda x, m: m(x), nn.Linear(C, 3)),
    "squeeze and excite": Case(
        lambda x, m: x * m(x.mean((2, 3)))[..., None, None],
        (nn.Sequential(nn.Linear(C, 2), nn.BatchNorm1d(2), nn.Linear(2, C)),),
    ),
}
NORMS = {
    "batch": layer(nn.BatchNorm2d(C), nn.BatchNorm2d(C, affine=False, track_running_stats=False)),
    "instance": layer(
        nn.InstanceNorm2d(C, affine=True), nn.InstanceNorm2d(C, track_running_stats=True)
    ),
    "group": layer(nn.GroupNorm(2, C), nn.GroupNorm(1, C, affine=False)),
    "layer": last(lambda x, m: m(x), nn.LayerNorm(C)),
    "rms": last(lambda x, m: m(x), nn.RMSNorm(C)),
}
POOLS = {
    "max": layer(nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True)),
    "average": layer(
        nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 1, 1, count_include_pad=False)
    ),
    "divisor": layer(nn.AvgPool2d(2, divisor_override=3), nn.LPPool2d(2, 2)),
    "adaptive": Case(
        lambda x: (
            F.adaptive_avg_pool2d(x, (3, 2))
            + F.adaptive_avg_pool2d(x, 1)
            + F.adaptive_max_pool2d(x, (3, 2))
        )
    ),
    "global": lambda x: F.max_pool2d(x, (5, 7)) + F.adaptive_max_pool2d(x, 1),
    "as large as the map": lambda x: F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, x.size()[2:]),
    "indices": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)[1],
    "unpool": unpooled(nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)),
    "overlapping unpool": unpooled(
        nn.MaxPool2d(3, 2, 1, return_indices=True), nn.MaxUnpool2d(3, 2, 1)
    ),
}
RESIZES = {
    **{mode: resized(size=(50, 23), mode=mode) for mode in ("nearest", "nearest-exact", "area")},
    **{
        f"{mode} by a factor": resized(scale_factor=(1.7, 0.6), mode=mode)
        for mode in ("nearest", "bilinear", "bicubic")
    },
    **{
        f"aligned {mode}": resized(scale_factor=2, mode=mode, align_corners=True)
        for mode in ("bilinear", "bicubic")
    },
    **{
        f"smooth {mode}": resized(size=(11, 60), mode=mode, antialias=True)
        for mode in ("bilinear", "bicubic")
    },
}
ATTENTION = {
    "by hand": tokens(by_hand),
    "einsum": tokens(by_einsum),
    "by columns": by_columns,
    "over channels": over_channels,
    "fused": tokens(fused),
    "masked": tokens(masked),
    "multi-head": tokens(
        lambda t, m: m(t, t, t, need_weights=False)[0],
        nn.MultiheadAttention(C, 2, batch_first=True),
    ),
    "encoder": tokens(lambda t, m: m(t), nn.TransformerEncoderLayer(C, 2, 8, batch_first=True)),
    "three operands": lambda x: torch.einsum("nchw,ndhw,nd->nchw", x, x, x.mean((2, 3))),
    "gram": lambda x: torch.einsum("ncd,ndhw->nchw", torch.einsum("nchw,ndhw->ncd", x, x) / 999, x),
    "addmm": lambda x: (
        x * torch.addmm(torch.ones(C), x.mean((2, 3)), torch.eye(C), beta=2)[..., None, None]
    ),
}
TOKENS = {
    "by hand": with_class_tokens(by_hand),
    "einsum": with_class_tokens(by_einsum),
    "masked": with_class_tokens(masked),
    "fused, with a mask": with_class_tokens(lambda t: fused(t, each_third(t))),
    "layers": with_class_tokens(
        lambda t, m: t + m(t), nn.Sequential(nn.LayerNorm(C), nn.Linear(C, C), nn.GELU())
    ),
    "norm by hand": with_class_tokens(lambda t: t * (1 + t.pow(2).mean(-1, keepdim=True)).rsqrt()),
    "halves": with_class_tokens(lambda t: torch.cat(t.chunk(2, -1)[::-1], -1)),
    "positions": with_class_tokens(lambda t: t + torch.arange(t.shape[1]).sin().view(-1, 1)),
    "patches": in_patches,
    "fold": lambda x: F.fold(F.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2),
}
VOLUMES = {
    "conv": layer(
        nn.Conv3d(C, 3, 3, (1, 2, 2), 1), nn.InstanceNorm3d(3), nn.ConvTranspose3d(3, 2, 2, 2)
    ),
    "pools": layer(nn.MaxPool3d(2), nn.AvgPool3d(3, 1, 1), nn.BatchNorm3d(C)),
    "adaptive": lambda x: F.adaptive_avg_pool3d(x, (2, 5, 3)) + F.adaptive_max_pool3d(x, 1),
    "unpool": unpooled(nn.MaxPool3d(2, return_indices=True), nn.MaxUnpool3d(2)),
    **{
        mode: resized(scale_factor=1.5, mode=mode)
        for mode in ("trilinear", "nearest", "nearest-exact")
    },
    "slice by slice": Case(
        lambda x, m: (
            m(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (x.shape[0], -1)).transpose(1, 2)
        ),
        (nn.Sequential(nn.Conv2d(C, 2, 3), nn.MaxPool2d(2)),),
    ),
}
# These are exact, but need a whole map on each device.
GATHERING = {
    "cumsum in space": lambda x: x.cumsum(2),
    "swap": lambda x: x.transpose(2, 3),
    "local response": layer(nn.LocalResponseNorm(3)),
    "roll of rows and of flat ones": lambda x: (
        x.movedim(1, -1).flatten(2).roll((1, 3), (1, 2)).view_as(x.movedim(1, -1)).movedim(-1, 1)
    ),
    "flat roll": lambda x: x.roll(5),
    "across tokens": with_class_tokens(lambda t: t.softmax(1) * 99),
    "bias of all pairs": tokens(lambda t: fused(t, torch.eye(t.shape[1]) * 9)),
    "causal": tokens(lambda t: F.scaled_dot_product_attention(t, t, t, is_causal=True)),
    "along positions": Case(
        lambda x, m: m(x.flatten(2)).view_as(x),
        (
            nn.Sequential(
                nn.Conv1d(C, C, 3, 2, 1),
                nn.Upsample(scale_factor=2, mode="linear"),
                nn.MaxPool1d(2, 1, 1),
                nn.AvgPool1d(2, 1),
                nn.ConvTranspose1d(C, C, 1),
                nn.AdaptiveAvgPool1d(37 * 45),
            ),
        ),
    ),
    "sampling": lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1).tanh(), align_corners=True),
    "embedding": Case(lambda x, m: m(x.argmax(1)).movedim(3, 1), (nn.Embedding(C, 2),)),
    "two indices": lambda x: x[:, torch.tensor([[0], [1]]), torch.tensor([[1, 2, 3]])],
}
GROUPS = {
    "activations": ACTIVATIONS,
    "arithmetic": ARITHMETIC,
    "reductions": REDUCTIONS,
    "indexing": INDEXING,
    "writes": WRITES,
    "convs": CONVS,
    "norms": NORMS,
    "pools": POOLS,
    "resizes": RESIZES,
    "attention": ATTENTION,
    "tokens": TOKENS,
    "volumes": VOLUMES,
    "gathering": GATHERING,
}


SLOW = dict.fromkeys(
    ("attention", "gathering", "resizes", "tokens", "volumes"), (pytest.mark.slow, pytest.mark.tiny)
)


@pytest.mark.parametrize("group", [pytest.param(name, marks=SLOW.get(name, ())) for name in GROUPS])
def test_lowerings_match_pytorch(group):
    rows = GROUPS[group]
    traced, size = ((12, 10, 14), (9, 13, 11)) if group == "volumes" else ((32, 40), (37, 45))
    traced = size if group == "gathering" else traced
    module = calibrate(
        Calls([r if isinstance(r, Case) else Case(r) for r in rows.values()]), (C, *traced)
    )
    model = build_model.import_module(module, (C, *traced))
    assert model.training_record.refusal is None
    x = picture((2, *size, C))
    expected = run(module, x)
    edges = np.cumsum(module.widths)[:-1]

    for mesh in (jaxseg.make_mesh(height=1), jaxseg.make_mesh(height=2, width=3)):
        predictor = jaxseg.Predictor(model, mesh)
        pairs = zip(
            np.split(predictor.logits(x), edges, -1), np.split(expected, edges, -1), strict=True
        )
        errors = {name: error(*pair) for name, pair in zip(rows, pairs, strict=True)}
        assert {name: value for name, value in errors.items() if not value <= 1e-5} == {}
    if group == "gathering":
        assert len(gathers(model, x.shape)) >= len(rows) - 1
    else:
        assert gathers(model, x.shape) == []
        # `Calls` pads each result to three times the input's size, which moves whole shards. The
        # ops' own halos are bounded in tests/ops.
        assert gathered(predictor.lower(x.shape).compile(), channels=2, halo_rows=np.inf) == []


class Apart(Calls):
    """Each function on an input of its own, so that each has its own gradient."""

    def forward(self, *inputs):
        rows = zip(self.cases, inputs, self.layers, strict=True)
        return [case.fn(x, *layers) for case, x, layers in rows]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.tiny
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("group", GROUPS)
def test_recorded_ops_and_their_gradients_match_pytorch(group, dtype, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    # PyTorch has no gradient for the first two, and the third mixes types under float64.
    left_out = ("rounded div", "views", "coordinates")
    rows = {name: row for name, row in GROUPS[group].items() if name not in left_out}
    cases = [r if isinstance(r, Case) else Case(r) for r in rows.values()]
    module = copy.deepcopy(Apart(cases)).to(dtype).eval()
    x = to_torch(picture((2, *((9, 13, 11) if group == "volumes" else (37, 45)), C))).to(dtype)
    found = []
    for model in (jaxseg.SpatialParallel(module, jaxseg.make_mesh(height=2, width=3)), module):
        inputs = [x.clone().requires_grad_() for _ in rows]
        outputs = model(*inputs)
        sum(y.sin().sum() for y in outputs if y.requires_grad).backward()
        found.append([(y.detach(), given.grad) for y, given in zip(outputs, inputs, strict=True)])
    for name, ours, theirs in zip(rows, *found, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            largest = 0 if b is None else float(b.double().nan_to_num(0, 0, 0).abs().max())
            options = {"rtol": 0, "atol": 1e-4 * largest, "equal_nan": True}
            torch.testing.assert_close(a, b, **options, msg=lambda text, n=name: f"{n}: {text}")
