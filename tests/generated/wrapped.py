"""Trains a seeded model for some steps through `SpatialParallel`, and compares it with PyTorch."""

import random
import warnings

import jax
import torch

import jaxseg
from tests.generated.idioms import IDIOMS
from tests.generated.live_idioms import LIVE_IDIOMS, World
from tests.generated.trial import MESHES, build
from tests.helpers import picture
from tests.torch_helpers import to_torch

EVERY_IDIOM = IDIOMS | LIVE_IDIOMS
STEPS = 3


def names_for(seed):
    rng = random.Random(f"idioms {seed}")
    names = rng.sample(list(IDIOMS), rng.choice([1, 2])) + rng.sample(list(LIVE_IDIOMS), 2)
    return rng.sample(names, len(names))


def _run(seed, names, wrap):
    """All that a loop can see, by name. Weight decay moves whatever wrongly gets a gradient."""
    rng = random.Random(f"sizes {seed}")
    shape = (rng.choice([1, 2, 2, 3]), rng.randint(9, 30), rng.randint(9, 40), 2)
    module, world = build(seed, names, EVERY_IDIOM).double().train(), World(seed)
    for block in module.blocks:
        block.world = world
        vars(block).update({n: t.double() for n, t in vars(block).items() if torch.is_tensor(t)})
    model, seen = wrap(module), {}
    optimizer = torch.optim.SGD(module.parameters(), 0.05, weight_decay=0.01)
    for step in range(STEPS):
        world.advance(step)
        module.zero_grad()
        y = model.main(to_torch(picture(shape, step)).double())
        loss = y.sin().mean() + sum(term.mean() for term in world.terms)
        loss.backward()
        optimizer.step()
        seen |= {f"output {step}": y, f"loss {step}": loss}
        seen |= {f"gradient of {n} {step}": p.grad for n, p in module.named_parameters()}
    if rng.random() < 0.3:
        with torch.no_grad():
            seen["output in eval mode"] = model.eval().main(to_torch(picture(shape, 9)).double())
    return seen | module.state_dict() | {f"record {i}": y + 0 for i, y in enumerate(world.seen)}


def trial(seed, names=None):
    """Gives "right", "refused" or "wrong", and what happened."""
    names = names or names_for(seed)
    mesh = jaxseg.make_mesh(**random.Random(f"mesh {seed}").choice(MESHES))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = _run(seed, names, lambda module: module)
        try:
            actual = _run(seed, names, lambda module: jaxseg.SpatialParallel(module, mesh))
        except jaxseg.JaxsegError as refusal:
            return "refused", str(refusal)
    jax.clear_caches()
    if actual.keys() != expected.keys():
        return "wrong", f"only one has {actual.keys() ^ expected.keys()}"
    # The models are in float64, but the idioms with coordinates do a part of their work in float32.
    tolerance = 1e-5 if any(EVERY_IDIOM[name][0] == "coordinates" for name in names) else 1e-8
    for name, theirs in expected.items():
        ours = actual[name]
        if ours is None or theirs is None:
            if ours is not theirs:
                return "wrong", f"{name} is None in only one"
        elif (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return "wrong", f"{name} is {ours.dtype} {ours.shape}"
        elif not (ours - theirs).abs().max() <= tolerance * max(theirs.abs().max(), 1e-3):
            return "wrong", f"{name} is {(ours - theirs).abs().max():.1e} off"
    return "right", ""
