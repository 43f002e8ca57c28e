"""Builds a seeded model from the idioms, and compares it with PyTorch in inference and training."""

import math
import random
import warnings
from contextlib import suppress

import jax
import jax.numpy as jnp
import optax
import torch
import torch.nn.functional as F
from torch import nn

import jaxseg
from tests.generated.idioms import IDIOMS, Block, C
from tests.helpers import error, picture
from tests.torch_helpers import from_torch, to_torch

MESHES = [{"height": 1}, {"height": 3}, {"height": 2, "width": 2}, {"width": 2}]
HEADS = ("logits", "logits", "softmax in eval", "list in training", "stack in training", "dict")
RATE = 0.5


class Generated(nn.Module):
    def __init__(self, names, head, rng, idioms):
        super().__init__()
        self.names, self.kind = names, head
        self.stem = nn.Conv2d(2, C, 3, padding=1)
        self.blocks = nn.ModuleList(Block(idioms[name], rng) for name in names)
        self.head, self.auxiliary = nn.Conv2d(C, 3, 1), nn.Conv2d(C, 3, 1)

    def forward(self, x):
        y = self.stem(x)
        for block in self.blocks:
            y = F.silu(block(y, x))
        logits = self.head(y)
        if self.kind == "dict":
            return {"aux": self.auxiliary(y), "out": logits}
        if not self.training:
            return logits.softmax(1) if self.kind == "softmax in eval" else logits
        if self.kind == "list in training":
            return [self.auxiliary(F.avg_pool2d(y, 2)), logits]
        if self.kind == "stack in training":
            return torch.stack([logits, self.auxiliary(y)], 1)
        return logits

    def main(self, x):
        y = self(x)
        if isinstance(y, dict | list):
            return y["out" if isinstance(y, dict) else 1]
        return y[:, 0] if y.dim() == 5 else y


def build(seed, names=None, idioms=IDIOMS):
    """The same module for the same seed. A copy would not do, because of its hooks."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    names = names or rng.sample(list(IDIOMS), rng.choice([2, 3, 3, 4]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Generated(names, rng.choice(HEADS), rng, idioms).eval()


def trial(seed, names=None):
    """Gives "right", "refused" or "wrong", and what happened."""
    rng = random.Random(f"sizes {seed}")
    mesh = jaxseg.make_mesh(**rng.choice(MESHES))
    limit = build(seed, names).blocks[0].limit
    small = (rng.randint(9, 23), rng.randint(9, 40))
    large = rng.choice([(rng.randint(257, 420), rng.randint(24, 300)), (limit, limit), (20, 2100)])
    try:
        model = jaxseg.from_torch(build(seed, names), (2, rng.choice([32, 48, 130]), 56))
        first, second = rng.sample([small, large], 2)
        fault = _inference_fault(build(seed, names), model, first, mesh, rng)
        fault = fault or _training_fault(lambda: build(seed, names), model, second, mesh, rng)
    except jaxseg.JaxsegError as refusal:
        # Conversion's own check caught it, but it is a fault all the same.
        return "wrong" if "fault in jaxseg" in str(refusal) else "refused", str(refusal)
    return ("wrong", fault) if fault else ("right", "")


def _inference_fault(module, model, size, mesh, rng):
    x = picture((rng.choice([1, 1, 2, 3]), *size, 2))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = from_torch(module.main(to_torch(x)))
    predictor = jaxseg.Predictor(model, mesh)
    if math.prod(size) > 10_000 and rng.random() < 0.5:
        tight = jaxseg.Predictor(model, mesh, memory=x.nbytes * 3 // mesh.size + 2**16)
        with suppress(jaxseg.JaxsegError):  # Tiles cannot help an op that gathers.
            tight.plan(x.shape)
            predictor = tight
    found = error(predictor.logits(x), expected)
    how = predictor.plan(x.shape).strategy
    return None if found <= 1e-4 else f"logits at {x.shape}, {how}: error {found:.1e}"


def _stepped(module, batches):
    """Two steps of SGD with weight decay, which moves whatever is wrongly given a gradient."""
    optimizer, losses = torch.optim.SGD(module.train().parameters(), RATE, weight_decay=0.01), []
    for x, target in batches:
        optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            y = module.main(to_torch(x).to(module.stem.weight.dtype))
            loss = (y - to_torch(target)).square().mean()
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, module.state_dict()


def _training_fault(rebuild, model, size, mesh, rng):
    count, module = rng.choice([1, 2, 2]), rebuild()
    batches = [(picture((count, *size, 2), n), picture((count, *size, 3), 9 + n)) for n in (1, 2)]
    start = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    losses, expected = _stepped(module, batches)

    sgd = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(RATE))
    rows = jaxseg.fit(model, sgd, batches, loss=lambda y, t: jnp.square(y - t).mean(), mesh=mesh)
    if error([row["loss"] for row in rows], losses) > 1e-4:
        return f"losses at {size}: {rows}, not {losses}"
    trained = jaxseg.to_torch(model)
    moves = {name: (t - start[name]).abs().max() for name, t in expected.items()}
    # In float32, PyTorch's own sums over an image are no closer than this.
    floor = 1e-4 * max(moves[name] for name, _ in module.named_parameters())
    for name, tensor in expected.items():
        if not (trained[name] - tensor).abs().max() <= 1e-3 * moves[name] + floor:
            # Where float32 itself falls short, exact means within 4 times PyTorch's own error.
            precise = _stepped(rebuild().double(), batches)[1][name]
            ours, theirs = ((each - precise).abs().max() for each in (trained[name], tensor))
            if not ours <= 4 * theirs:
                return f"{name} after training at {size}: {ours:.1e} off, and PyTorch {theirs:.1e}"
    jax.clear_caches()
    return None
