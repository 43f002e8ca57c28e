"""Things that people write in `forward`. Each maps `(block, y, x)` to a map shaped like `y`.

`x` is the network's input. An idiom may keep state on its block, which `setup` gives it.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

C = 4
IDIOMS = {}


def idiom(kind, setup=None):
    def register(function):
        IDIOMS[function.__name__] = kind, function, setup
        return function

    return register


class Block(nn.Module):
    """One idiom, with two convolutions, a batch norm and seeded numbers to work with."""

    def __init__(self, idiom, rng):
        super().__init__()
        _, self.function, setup = idiom
        self.conv = nn.Conv2d(C, C, 3, padding=1)
        self.other = nn.Conv2d(C, C, 1)
        self.norm = nn.BatchNorm2d(C)
        self.limit = rng.choice([24, 32, 50, 64, 100, 128, 200, 256])
        self.ratio = rng.choice([0.3, 0.5, 0.6, 0.75, 1.25, 1.5])
        self.step = rng.choice([2, 3, 4, 8])
        self.mode = rng.choice(["nearest", "bilinear"])
        if setup:
            setup(self)

    def forward(self, y, x):
        return self.function(self, y, x)

    def resize(self, y, size):
        return F.interpolate(y, size, mode=self.mode)


def buffer(*shape):
    return lambda m: m.register_buffer("state", torch.rand(shape))


def parameter(*shape):
    return lambda m: m.register_parameter("gain", nn.Parameter(torch.rand(shape) + 0.5))


# Branches on size.


@idiom("branches")
def capped_height(m, y, x):
    h, w = y.shape[-2:]
    small = m.resize(y, (m.limit, w)) if h > m.limit else y
    return m.resize(m.conv(small), (h, w))


@idiom("branches")
def native_size(m, y, x):
    size = y.shape[-2:]
    if size != (m.limit, m.limit):
        y = m.resize(y, (m.limit, m.limit))
    return m.resize(m.conv(y), size)


@idiom("branches")
def other_layer_when_large(m, y, x):
    return m.other(y) if y.size(2) * y.size(3) >= m.limit**2 else m.conv(y)


@idiom("branches")
def portrait(m, y, x):
    return m.conv(y.flip(3)).flip(3) if y.shape[2] > y.shape[3] else m.conv(y)


@idiom("branches")
def by_parity(m, y, x):
    return m.conv(y) * (0.5 if y.shape[3] % 2 else 1.5)


@idiom("branches")
def halved_until_small(m, y, x):
    z = y
    while z.shape[3] > 8 * m.limit:
        z = F.avg_pool2d(z, (1, 8))
    return y + m.resize(m.conv(z), y.shape[2:])


@idiom("branches")
def resized_to_skip(m, y, x):
    z = F.interpolate(m.conv(F.max_pool2d(y, 2)), scale_factor=2)
    if z.shape != y.shape:
        z = m.resize(z, y.shape[2:])
    return y + z


@idiom("branches")
def padded_to_skip(m, y, x):
    z = F.interpolate(m.conv(F.avg_pool2d(y, 4)), scale_factor=4)
    dy, dx = y.size(2) - z.size(2), y.size(3) - z.size(3)
    if dy != 0 or dx != 0:
        z = F.pad(z, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
    return y + z


@idiom("branches")
def padded_to_multiple(m, y, x):
    h, w = y.shape[2:]
    below, right = -h % m.step, -w % m.step
    if below > 0 or right > 0:
        y = F.pad(y, (0, right, 0, below), "replicate")
    z = F.interpolate(m.conv(F.avg_pool2d(y, m.step)), scale_factor=m.step)
    return (y + z)[..., :h, :w]


@idiom("branches")
def norm_unless_alone(m, y, x):
    return m.norm(m.conv(y)) if y.size(0) > 1 else m.conv(y)


@idiom("branches")
def longest_side(m, y, x):
    h, w = y.shape[2:]
    if max(h, w) > m.limit:
        return y + m.resize(m.conv(m.resize(y, (min(h, m.limit), min(w, m.limit)))), (h, w))
    return m.conv(y)


# Arithmetic on sizes.


@idiom("sizes")
def int_of_product(m, y, x):
    h, w = y.shape[2:]
    return m.resize(m.conv(m.resize(y, (int(h * m.ratio), int(w * m.ratio)))), (h, w))


@idiom("sizes")
def deeplab_scale(m, y, x):
    size = [int((float(n) - 1.0) * m.ratio + 1.0) for n in (y.shape[2], y.shape[3])]
    return m.resize(m.conv(m.resize(y, size)), (int(y.size(2)), int(y.size(3))))


@idiom("sizes")
def rounded_sizes(m, y, x):
    h, w = y.shape[2:]
    size = (math.ceil(h / m.step), max(round(w * m.ratio), 2))
    return y + m.resize(m.conv(m.resize(y, size)), (h, w))


@idiom("sizes")
def numpy_sizes(m, y, x):
    size = [int(np.ceil(n / m.step)) for n in y.shape[2:]]
    return y + m.resize(m.conv(m.resize(y, size)), y.shape[2:])


@idiom("sizes")
def scaled_by_area(m, y, x):
    h, w = y.shape[2:]
    return y + m.conv(y).sum((2, 3), keepdim=True) / math.sqrt(h * w) / (h * w) ** 0.5


@idiom("sizes")
def pyramid_pool(m, y, x):
    h, w = y.shape[2:]
    return y + m.resize(m.other(F.avg_pool2d(y, (h // 2, w // 3))), (h, w))


@idiom("sizes")
def global_pool(m, y, x):
    return y * m.other(F.max_pool2d(y, kernel_size=y.size()[2:])).sigmoid()


@idiom("sizes")
def factor_of_size(m, y, x):
    z = F.interpolate(y, scale_factor=(20 / y.shape[2], 1.0), mode="bilinear")
    return y + m.resize(m.conv(z), y.shape[2:])


@idiom("sizes")
def fixed_crop(m, y, x):
    return y + m.conv(y)[:, :, : m.limit, -m.limit :].mean((2, 3), keepdim=True)


@idiom("sizes")
def centre_crop(m, y, x):
    h, w = y.shape[2:]
    return y + m.resize(m.conv(y)[..., h // 4 : h - h // 4, w // 3 : w // 3 + w // 2], (h, w))


@idiom("sizes")
def ceil_pool(m, y, x):
    return y + m.resize(F.max_pool2d(m.conv(y), 2, 3, 1, ceil_mode=True), y.shape[2:])


@idiom("sizes")
def tensor_of_sizes(m, y, x):
    scale = torch.tensor([y.shape[2], y.shape[3], 1, 2], dtype=torch.float32)
    return m.conv(y) * (scale / scale.max()).view(1, C, 1, 1)


# Coordinates and integers.


@idiom("coordinates")
def coord_conv(m, y, x):
    rows, columns = (torch.linspace(-1, 1, n, device=y.device) for n in y.shape[2:])
    grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij"))
    return m.conv(torch.cat([y[:, 2:], grid.expand(y.shape[0], -1, -1, -1)], 1))


@idiom("coordinates")
def sine_positions(m, y, x):
    return m.conv(y + torch.sin(torch.arange(y.shape[3]).type_as(y) * m.ratio))


@idiom("coordinates")
def ellipse(m, y, x):
    h, w = y.shape[2:]
    i, j = torch.arange(h)[:, None] - h // 2, torch.arange(w)[None] - w // 2
    return m.conv(y) * (4 * ((i * w * 9) ** 2 + (j * h * 9) ** 2) < (h * w * 9) ** 2)


@idiom("coordinates")
def hashed(m, y, x):
    i, j = torch.arange(y.shape[2])[:, None], torch.arange(y.shape[3])
    return y + m.conv(y) * (((i * 73856093) ^ (j * 19349663)) % 7 / 7)


@idiom("coordinates")
def stripes(m, y, x):
    return y + m.conv(y) * (torch.floor(torch.arange(y.shape[3]) / (m.step + 5)) % 2)


@idiom("coordinates")
def integer_sum(m, y, x):
    levels = (x[:, :1].abs() * 4096).long()
    return m.conv(y) * ((levels * levels).sum((2, 3), keepdim=True) / levels[0].numel() / 4096**2)


@idiom("coordinates")
def counted_positions(m, y, x):
    rows = torch.ones_like(y[:, :1]).cumsum(2)
    return m.conv(y + rows / rows[:, :, -1:])


# Masks.


@idiom("masks")
def filled_mask(m, y, x):
    return m.conv(y).masked_fill(x[:, :1] > m.ratio, 0.5)


@idiom("masks")
def assigned_mask(m, y, x):
    z = m.conv(y)
    z[(x[:, :1] < 0).expand_as(z)] = 0
    return z + y


@idiom("masks")
def masked_mean(m, y, x):
    mask = x[:, :1] > -1
    mean = (y * mask).sum((2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp(min=1)
    return m.conv(torch.where(mask, y - mean, y))


@idiom("masks")
def channel_attention(m, y, x):
    tied = torch.cat([y, y.detach()], 1)
    return m.conv(y) * (tied.max(1, keepdim=True)[0] + y.mean(1, keepdim=True)).sigmoid()


@idiom("masks")
def scaled_by_item(m, y, x):
    return m.conv(y) / (x.abs().max().item() + 1)


# Views and writes in place.


@idiom("writes")
def slice_write(m, y, x):
    z = m.conv(y)
    z[:, :2] += y[:, 2:]
    z[..., 0] = 0
    return z


@idiom("writes")
def border_write(m, y, x):
    z = torch.zeros_like(y)
    z[:, :, 1:-1, 2:] = m.conv(y)[:, :, 2:, :-2]
    return z + y


@idiom("writes")
def chunk_write(m, y, x):
    z = m.conv(y)
    z.narrow(1, 1, 2).mul_(2)
    with torch.no_grad():
        z.chunk(2, 1)[1].add_(1)
    return z


@idiom("writes")
def stale_view(m, y, x):
    z = m.conv(y)
    flat, last = z.flatten(2), z.permute(0, 2, 3, 1)
    last[..., 0] -= 1
    z *= 0.5
    return flat.view_as(y) + z


@idiom("writes")
def aliased_residual(m, y, x):
    z = m.conv(y)
    kept = F.dropout(z.float().contiguous(), 0.0, m.training)
    F.leaky_relu(z, 0.3, inplace=True)
    return kept + m.other(z)


@idiom("writes")
def shifted_channels(m, y, x):
    z = m.conv(y).clone()
    z[:, 0, 1:] = y[:, 0, :-1]
    z.transpose(1, 3)[..., 1].neg_()
    return z


# Changes to the gradient.


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, strength):
        ctx.strength = strength
        return y.view_as(y)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(y, gain):
        return (y * gain).tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        y, gain = ctx.saved_tensors
        return gradient / (1 + y.abs()), (gradient * y).mean((0, 2, 3)).view_as(gain)


surrogate = Surrogate.apply


@idiom("gradients")
def reversed_gradient(m, y, x):
    return Reversed.apply(m.conv(y), m.ratio)


@idiom("gradients", parameter(C, 1, 1))
def surrogate_gradient(m, y, x):
    return surrogate(m.conv(y), m.gain)


@idiom("gradients")
def detached_difference(m, y, x):
    z = m.conv(y)
    return z + (z.tanh() - z).detach() + 0.1 * y.data


@idiom("gradients")
def clipped_by_hook(m, y, x):
    z = m.conv(y)
    if z.requires_grad:
        z.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return z + y


@idiom("gradients", lambda m: m.conv.weight.register_hook(lambda g: g * torch.eye(3)))
def masked_weight_gradient(m, y, x):
    return m.conv(y)


@idiom("gradients")
def frozen_by_no_grad(m, y, x):
    with torch.no_grad():
        z = m.norm(m.conv(y)).relu_()
    z[:, :1] += y[:, :1]
    return m.other(z) + y


@idiom("gradients")
def data_write(m, y, x):
    z = m.conv(y)
    z.data = z.data.clamp(-0.5, 0.5)
    z.data.mul_(2)
    return z


@idiom("gradients", lambda m: m.conv.requires_grad_(False))
def frozen_layer(m, y, x):
    return m.other(m.conv(y))


@idiom("gradients")
def checkpointed(m, y, x):
    return checkpoint(lambda z: F.silu(m.norm(m.conv(z))), y, use_reentrant=m.step > 3)


@idiom("gradients")
def checkpointed_in_turn(m, y, x):
    return checkpoint_sequential([m.conv, m.norm, m.other], 3, y, use_reentrant=m.step <= 3)


# State that `forward` updates.


@idiom("state", buffer(C))
def average_in_place(m, y, x):
    if m.training:
        m.state.mul_(0.9).add_(y.detach().mean((0, 2, 3)), alpha=0.1)
    return m.conv(y - m.state[:, None, None])


@idiom("state", buffer(C))
def average_assigned(m, y, x):
    if m.training:
        m.state = 0.9 * m.state + 0.1 * y.mean((0, 2, 3)).detach()
    return m.conv(y - m.state.view(1, -1, 1, 1))


@idiom("state", buffer(2, C))
def average_through_data(m, y, x):
    if m.training:
        m.state.data = m.state.data * 0.5
        m.state.data[1] += y.data.std((0, 2, 3))
    return m.conv(y) / (1 + m.state.sum(0)[:, None, None])


@idiom("state", lambda m: m.register_buffer("state", torch.tensor(0)))
def warm_up(m, y, x):
    if m.training:
        m.state += 1
    return y + m.conv(y) * ((m.state + 1) / 4).clamp(max=1)


@idiom("state", lambda m: setattr(m, "state", torch.ones(C, 1, 1)))
def unregistered_average(m, y, x):
    if m.training:
        m.state.lerp_(y.detach().square().mean((0, 2, 3)).view(C, 1, 1), 0.5)
    return m.conv(y) / m.state.clone().sqrt()


@idiom("state")
def max_norm(m, y, x):
    m.conv.weight.data = torch.renorm(m.conv.weight.data, 2, 0, 0.4)
    return m.conv(y)


@idiom("state", parameter(C, 1, 1))
def clamped_weight(m, y, x):
    with torch.no_grad():
        m.gain.clamp_(0.8, 1.2)
    return m.conv(y) * m.gain


@idiom("state", lambda m: setattr(m.norm, "momentum", None))
def cumulative_norm(m, y, x):
    return m.norm(m.conv(y))


@idiom("state")
def shared_norm(m, y, x):
    return m.norm(m.conv(y)) + m.norm(m.other(y))


# Parametrisations and hooks.


class Standardised(nn.Module):
    def forward(self, weight):
        axes = (1, 2, 3)
        return (weight - weight.mean(axes, True)) / (weight.std(axes, keepdim=True) + 1) / 2


def _plain(m, y, x):
    return m.conv(y)


def _add_hooks(m):
    m.conv.register_forward_pre_hook(lambda _, inputs: (inputs[0] * m.ratio,))
    m.conv.register_forward_hook(lambda _, inputs, output: output + inputs[0])


def _prune(m):
    from torch.nn.utils import prune

    prune.l1_unstructured(m.conv, "weight", 0.4)


for _name, _setup in {
    "weight_norm": lambda m: parametrizations.weight_norm(m.conv),
    "spectral_norm": lambda m: parametrizations.spectral_norm(m.conv),
    "old_spectral_norm": lambda m: nn.utils.spectral_norm(m.conv),
    "standardised": lambda m: parametrize.register_parametrization(
        m.conv, "weight", Standardised()
    ),
    "pruned": _prune,
    "hooked": _add_hooks,
}.items():
    IDIOMS[_name] = "weights", _plain, _setup


@idiom("weights", lambda m: m.conv.register_forward_hook(lambda _, i, o: setattr(m, "seen", o)))
def feature_from_hook(m, y, x):
    return m.other(m.conv(y).tanh()) + m.seen


@idiom("weights")
def tied(m, y, x):
    return F.conv_transpose2d(m.conv(y).tanh(), m.conv.weight, padding=1)


# Paths for one mode.


@idiom("modes")
def averaged_with_mirror_in_eval(m, y, x):
    return m.conv(y) if m.training else (m.conv(y) + m.conv(y.flip(3)).flip(3)) / 2


@idiom("modes")
def extra_layer_in_training(m, y, x):
    return m.conv(y) + m.norm(m.other(y)) if m.training else m.conv(y)


@idiom("modes")
def norm_kept_in_eval(m, y, x):
    m.norm.eval()
    return m.norm(m.conv(y))


@idiom("gradients", lambda m: m.conv.register_full_backward_hook(lambda _, i, o: (i[0] * 0.5,)))
def backward_hook(m, y, x):
    return m.conv(y)


# A graph cannot hold this. It must be refused, and not trained otherwise than in PyTorch.
@idiom("beyond", lambda m: setattr(m, "calls", 0))
def python_counter(m, y, x):
    m.calls += m.training
    return y + m.conv(y) * min(1, 0.5 + m.calls / 10)
