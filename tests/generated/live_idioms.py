"""Things in `forward` that can be followed only by running it on every call, as the wrapper does.

`block.world` is shared by a model's blocks. The loop changes it between steps, and adds what the
blocks leave in its `terms` to the loss.
"""

import random
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from tests.generated.idioms import C, Reversed, buffer

LIVE_IDIOMS = {}
SCHEDULE = {"gain": 1.0}


def idiom(setup=None):
    def register(function):
        LIVE_IDIOMS[function.__name__] = "live", function, setup
        return function

    return register


class World:
    def __init__(self, seed):
        self.config = types.SimpleNamespace(head=types.SimpleNamespace(slope=[0.1]))
        self.python = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.scale = torch.ones(C, 1, 1, dtype=torch.float64)
        self.offset = self.scale / 2
        self.terms, self.seen = [], []
        self.advance(0)

    def advance(self, step):
        self.step = step
        SCHEDULE["gain"] = 1 + step / 7
        self.config.head.slope[0] = 0.1 + step / 10
        self.scale.mul_(1.1)
        self.terms.clear()


@idiom()
def scheduled_global(m, y, x):
    return m.conv(y) * SCHEDULE["gain"]


@idiom()
def scheduled_config(m, y, x):
    slope = m.world.config.head.slope[0]
    return torch.add(y, F.leaky_relu(m.conv(y), slope).clamp(max=1 + slope), alpha=slope)


@idiom()
def scheduled_integer(m, y, x):
    return y + m.conv(y) / (m.world.step + 2)


@idiom()
def outside_tensor(m, y, x):
    return m.conv(y) * m.world.scale


@idiom()
def changed_after_use(m, y, x):
    z = (m.conv(y) + m.world.offset).tanh()
    m.world.offset.data.add_(0.05)
    return z + y + m.world.offset


@idiom()
def scheduled_momentum(m, y, x):
    m.norm.momentum = 1 / (m.world.step + 2)
    return m.norm(m.conv(y)) + m.norm.running_mean[:, None, None].clone()


@idiom()
def random_branch(m, y, x):
    return m.conv(y) if m.world.python.random() < 0.5 else m.other(y)


@idiom()
def stochastic_depth(m, y, x):
    return y + m.conv(y) * y.new_empty(len(y), 1, 1, 1).bernoulli_(0.7) / 0.7


@idiom()
def dropped_channels(m, y, x):
    return y + F.dropout2d(m.conv(y), 0.3, m.training)


@idiom()
def own_generator(m, y, x):
    noise = torch.randn(y.shape, generator=m.world.generator, dtype=y.dtype)
    return m.conv(y + 0.1 * noise + torch.empty_like(y).uniform_(generator=m.world.generator))


@idiom()
def side_loss(m, y, x):
    z = m.conv(y)
    m.world.terms.append(z.square().mean() + m.other(y).abs().mean())
    return z


@idiom()
def side_loss_sometimes(m, y, x):
    m.kept = m.conv(y)
    if m.world.step % 2:
        m.world.terms.append(m.kept)
    return y + m.kept.tanh()


@idiom(lambda m: m.conv.register_forward_hook(lambda _, i, o: m.world.seen.append(o.detach())))
def recorded_features(m, y, x):
    return m.conv(y).relu_() + y


@idiom()
def recorded_gradient(m, y, x):
    z = m.conv(y)
    if z.requires_grad:
        z.register_hook(m.world.seen.append)
    return z


@idiom()
def gradient_scaled_by_its_norm(m, y, x):
    z = m.conv(y)
    if z.requires_grad:
        z.register_hook(lambda gradient: gradient / (1 + gradient.norm().item()))
    return z + y


@idiom()
def scheduled_reversal(m, y, x):
    return y + Reversed.apply(m.conv(y), SCHEDULE["gain"])


@idiom()
def tied_at_first(m, y, x):
    if m.world.step == 0:
        m.twin = nn.Conv2d(C, C, 3, padding=1, bias=False, dtype=y.dtype)
        m.twin.weight = m.conv.weight
    elif m.twin.weight is m.conv.weight:
        m.twin.weight = nn.Parameter(2 * m.conv.weight.detach())
    return m.twin(m.conv(y).tanh())


@idiom()
def other_weights(m, y, x):
    weights = {name: p * SCHEDULE["gain"] for name, p in m.conv.named_parameters()}
    return functional_call(m.conv, weights, (y,)) + m.conv(y)


@idiom()
def branch_on_values(m, y, x):
    z = m.conv(y)
    return z / z.max().item() if z.mean() > y.mean() else m.other(z)


@idiom()
def picked_by_mask(m, y, x):
    z = m.conv(y)
    flat = z.flatten(2)
    upper_half = z[z > z.mean()].mean()
    z *= 0.5
    return flat.view_as(y) + upper_half + y


@idiom()
def without_a_lowering(m, y, x):
    return y + m.other(torch.fft.fft2(m.conv(y), norm="ortho").real)


@idiom()
def summed_in_a_plain_tensor(m, y, x):
    total = torch.zeros(len(y), C, dtype=y.dtype)
    total += m.conv(y).mean((2, 3))
    total[:, 0] = y.mean((1, 2, 3))
    return y * total.sigmoid()[..., None, None]


@idiom(buffer(C, 1, 1))
def carried_to_the_next_step(m, y, x):
    z = m.conv(y) + getattr(m, "previous", 0)
    m.previous = z.detach().mean((0, 2, 3)).view(C, 1, 1)
    return z * m.state


@idiom()
def loss_inside(m, y, x):
    z = m.conv(y)
    labels = F.interpolate(x, y.shape[2:]).argmax(1)
    smoothing = m.world.step / 10
    m.world.terms.append(F.cross_entropy(z, labels, ignore_index=1, label_smoothing=smoothing))
    m.world.terms.append(F.binary_cross_entropy(z.sigmoid(), (y > 0).to(y.dtype)))
    return z
