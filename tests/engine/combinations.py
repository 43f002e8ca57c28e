"""Draws from the whole product of callers, inputs, outputs, sizes, meshes, budgets and halos.

Each draw is compared with PyTorch in float64, and its plan with the programs that really ran. To
run many and count them:

    python -m tests.engine.combinations FIRST_SEED STOP_SEED
"""

import collections
import contextlib
import copy
import functools
import logging
import re
import sys
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import jaxseg
from jaxseg.engine.choose import DoesNotFit
from jaxseg.engine.executable import Executable
from jaxseg.engine.flips import averaged_over_flips
from jaxseg.engine.plan import Plan
from jaxseg.inference.runner import NetworkRunner
from jaxseg.sharding import transfer
from jaxseg.training.batch import Batch
from tests.helpers import error, picture
from tests.torch_helpers import calibrate
from tests.training.helpers import gradients, trainer, worst

TOLERANCE = 1e-8
MESHES = [
    {"height": 1},
    {"height": 2},
    {"width": 3},
    {"height": 2, "width": 2},
    {"batch": 2, "height": 2},
]


class Network(nn.Module):
    """Two levels, with the further `inputs` and `outputs` that a draw names."""

    def __init__(self, dims, norm, inputs, outputs):
        super().__init__()
        conv = getattr(nn, f"Conv{dims}d")
        self.outputs = outputs
        self.stem = conv(2, 6, 3, padding=1)
        self.norm = nn.Identity()
        if norm:
            self.norm = getattr(nn, f"{norm}Norm{dims}d")(6, affine=True)
        self.deep = conv(6, 6, 3, 2, 1)
        self.head = conv(6, 2, 3, padding=1)
        self.guide = conv(1, 6, 1) if inputs == "a second image" else nn.Linear(3, 6)
        self.side = conv(6, 3, 1)
        self.after_pool = conv(6, 6, 1)

    def forward(self, x, other=None):
        y = self.stem(x)
        if other is not None:
            guide = self.guide(other)
            y = y + (guide if other.ndim > 2 else guide[(..., *[None] * (x.ndim - 2))])
        y = F.silu(self.norm(y))
        pool = F.max_pool2d if x.ndim == 4 else F.max_pool3d
        coarse = (self.deep(y) + self.after_pool(pool(y, 3, 2, 1))).tanh()
        mode = "bilinear" if x.ndim == 4 else "trilinear"
        logits = self.head(y + F.interpolate(coarse, y.shape[2:], mode=mode))
        if self.outputs == "one":
            return logits
        side = self.side(coarse)
        return {
            "out": logits,
            "side": side if self.outputs == "two maps" else side.flatten(2).mean(2),
        }


@dataclass(frozen=True)
class Draw:
    caller: str
    dims: int
    norm: str | None
    inputs: str
    outputs: str
    sizing: str
    sizes: list[tuple[int, ...]]
    batch: int
    mesh: dict[str, int]
    share: float | None
    halos: str
    seed: int

    @staticmethod
    def of(seed):
        rng = np.random.default_rng(seed)

        def one(*choices):
            return choices[rng.integers(len(choices))]

        # In turn, so that a few seeds meet every caller.
        caller = list(CALLERS)[seed % len(CALLERS)]
        dims = one(2, 2, 2, 3)
        inputs = one("one", "a second image", "a vector")
        sizing = one("one", "several", *["mixed"] * (caller in ("fit", "validation")))
        # PyTorch has no batch of mixed sizes, so its examples must be ones that it can run apart.
        norm = one("Instance", None, *["Batch"] * (sizing != "mixed" or caller != "fit"))
        centre = rng.integers(50, 80, 2) if dims == 2 else rng.integers(16, 26, 3)
        spread = rng.uniform(0.85, 1.15, (1 if sizing == "one" else 2, dims))
        return Draw(
            caller=caller,
            dims=dims,
            norm=norm,
            inputs="one" if caller == "flips" else inputs,
            outputs=one("one", "two maps", "a map and a vector"),
            sizing=sizing,
            sizes=[tuple(size) for size in (centre * spread).round().astype(int).tolist()],
            batch=2 if sizing == "mixed" else one(1, 2),
            mesh=one(*MESHES),
            share=one(None, 0.85, 0.4),
            halos=one("xla", "manual"),
            seed=seed,
        )

    def arrays(self, size, batch=None):
        """The inputs, channels-last."""
        batch = batch or self.batch
        shapes = {"a second image": [(batch, *size, 1)], "a vector": [(batch, 3)], "one": []}
        shapes = [(batch, *size, 2), *shapes[self.inputs]]
        return [np.float64(picture(shape, self.seed + sum(size))) for shape in shapes]

    def module(self):
        return copy.deepcopy(_module(self.dims, self.norm, self.inputs, self.outputs))

    def model(self):
        return _model(self.dims, self.norm, self.inputs, self.outputs)


@functools.cache
def _module(dims, *design):
    torch.manual_seed(0)
    return calibrate(Network(dims, *design).double(), (2, *[12] * dims))


@functools.cache
def _model(dims, norm, inputs, outputs):
    size = (16, 24) if dims == 2 else (8, 12, 16)
    others = {"a second image": [(1, *size)], "a vector": [(3,)], "one": []}[inputs]
    shapes = [(2, *size), *others] if others else (2, *size)
    output = None if outputs == "one" else "all"
    return jaxseg.from_torch(_module(dims, norm, inputs, outputs), shapes, output=output)


def tensor(array):
    return torch.from_numpy(np.moveaxis(array, -1, 1).copy())


def array(tensor):
    return np.moveaxis(tensor.detach().numpy(), 1, -1)


def logits_of(outputs):
    return outputs["out"] if isinstance(outputs, dict) else outputs


def assert_close(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    assert max(error(a, b) for a, b in pairs) <= TOLERANCE


@contextlib.contextmanager
def checking(plan):
    """What runs inside must be what the plan describes."""
    ran, compiled = [], Executable.compiled.fget
    with mock.patch.object(
        Executable, "compiled", property(lambda e: ran.append(e) or compiled(e))
    ):
        yield
    largest = max(ran, key=lambda executable: executable.bytes_per_device)
    assert plan.bytes_per_device == largest.bytes_per_device <= plan.budget
    assert plan.mesh == dict(largest.mesh.shape)
    assert plan.halos in [executable.halos for executable in ran]


# Each of these is given a draw, a mesh and a budget, and gives a plan and a check for each input.


def predictor(draw, mesh, memory):
    module = draw.module()
    predictor = jaxseg.Predictor(draw.model(), mesh, memory=memory)

    def check(arrays):
        # `plan` takes shapes of float32.
        arrays = [np.float32(a) for a in arrays]
        expected = jax.tree.map(array, module(*(tensor(a).double() for a in arrays)))
        pairs = zip(*map(jax.tree.leaves, (predictor.logits(*arrays), expected)), strict=True)
        assert max(error(a, b) for a, b in pairs) <= 1e-4

    for size in draw.sizes:
        arrays = draw.arrays(size)
        yield predictor.plan(arrays[0].shape), functools.partial(check, arrays)


def flips(draw, mesh, memory):
    module, axes = draw.module(), ((), (0,), (0, 1))
    runner = NetworkRunner(draw.model(), mesh, memory=memory)

    def check(call, x):
        turned = ([2 + axis for axis in each] for each in axes)
        views = [logits_of(module(tensor(x).double().flip(t))).flip(t) for t in turned]
        y = transfer.to_host(call.forward(runner._weights, x)[0])
        assert error(y, array(sum(views) / len(views))) <= 1e-4

    for size in draw.sizes:
        x = np.float32(draw.arrays(size)[0])
        call = runner.engine.call(averaged_over_flips(runner.problem_at(x.shape), axes))
        yield Plan.of(call), functools.partial(check, call, x)


def batches(draw):
    """Each batch for a trainer, with the inputs that PyTorch runs for it, one call for each."""

    def batch_of(arrays, sizes=None):
        labels = (arrays[0][..., :1] > 0).astype(np.int32)
        return Batch(tuple(arrays) if arrays[1:] else arrays[0], labels, sizes=sizes)

    if draw.sizing != "mixed":
        return [(batch_of(arrays), [arrays]) for arrays in map(draw.arrays, draw.sizes)]
    examples = [draw.arrays(size, batch=1) for size in draw.sizes]
    largest = np.max(draw.sizes, axis=0) + 3

    def padded(x):
        gaps = [(0, 0), *((0, n) for n in largest - x.shape[1:-1]), (0, 0)] if x.ndim > 2 else 0
        return np.pad(x, gaps, constant_values=50)

    batch = batch_of(
        [np.concatenate(list(map(padded, a))) for a in zip(*examples, strict=True)],
        tuple(draw.sizes),
    )
    batch.labels[batch.image[..., :1] == 50] = -1
    return [(batch, examples)]


def has_own_loss(draw):
    return draw.outputs != "one" and draw.sizing != "mixed" and draw.seed // len(CALLERS) % 2


def own_loss(outputs, labels):
    return (outputs["out"] ** 2).mean() + (outputs["side"] ** 2).mean()


def loss_in_pytorch(draw, module, calls):
    outputs = [module(*map(tensor, arrays)) for arrays in calls]
    if has_own_loss(draw):
        return own_loss(outputs[0], None)
    labels = [tensor(arrays[0])[:, 0].gt(0).long() for arrays in calls]
    pairs = zip(map(logits_of, outputs), labels, strict=True)
    total = sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs)
    return total / sum(each.numel() for each in labels)


def new_trainer(draw, mesh, memory):
    loss = own_loss if has_own_loss(draw) else jaxseg.losses.cross_entropy
    trained = trainer(draw.model(), mesh, memory=memory, loss=loss)
    trained.start()
    return trained


def fit(draw, mesh, memory):
    module, trained = draw.module().train(), new_trainer(draw, mesh, memory)
    optimizer = torch.optim.SGD(module.parameters(), 0.05)

    def check(batch, calls):
        optimizer.zero_grad()
        (loss := loss_in_pytorch(draw, module, calls)).backward()
        optimizer.step()
        assert_close(trained.train(batch).loss, loss.item())
        expected = {n: p.grad.numpy() for n, p in module.named_parameters() if p.grad is not None}
        assert worst(gradients(trained), expected) <= TOLERANCE
        for name, buffer in module.named_buffers():
            assert_close(trained.tensors()[name], buffer.numpy())

    for batch, calls in batches(draw):
        yield Plan.of(trained.step_call(batch)), functools.partial(check, batch, calls)


def validation(draw, mesh, memory):
    module, trained = draw.module(), new_trainer(draw, mesh, memory)

    def check(batch, calls):
        (result,) = trained.validate(batch)
        assert_close(result["loss"], loss_in_pytorch(draw, module, calls).item())

    for batch, calls in batches(draw):
        yield Plan.of(trained.validation_call(batch)), functools.partial(check, batch, calls)


def wrapper(draw, mesh, memory, trains=True):
    plain = draw.module().train(trains)
    wrapped = jaxseg.SpatialParallel(draw.module().train(trains), mesh, memory=memory)

    def results(module, arrays):
        inputs = [tensor(a).requires_grad_(trains) for a in arrays]
        module.zero_grad()
        with torch.set_grad_enabled(trains):
            outputs = jax.tree.leaves(module(*inputs))
        if trains:
            sum(y.sin().mean() for y in outputs).backward()
        slopes = [x.grad for x in (*inputs, *module.parameters()) if x.grad is not None]
        flat = torch.cat([torch.ones(1), *(gradient.ravel() for gradient in slopes)])
        return [
            y.detach().numpy() for y in (*outputs, flat[1:] if trains else flat, *module.buffers())
        ]

    def check(arrays):
        assert_close(results(wrapped, arrays), results(plain, arrays))

    for size in draw.sizes:
        arrays = draw.arrays(size)
        with torch.set_grad_enabled(trains):
            plan = wrapped.plan(*(tensor(a).requires_grad_(trains) for a in arrays))
        yield plan, functools.partial(check, arrays)


CALLERS = {
    "Predictor": predictor,
    "fit": fit,
    "SpatialParallel": wrapper,
    "validation": validation,
    "flips": flips,
    "SpatialParallel without gradients": functools.partial(wrapper, trains=False),
}


def run(draw):
    """Check a draw, and say how its last input ran."""
    caller, mesh = CALLERS[draw.caller], jaxseg.make_mesh(**draw.mesh)
    with jax.enable_x64(), jaxseg.halos(draw.halos):
        memory = None
        if draw.share:
            memory = int(draw.share * next(caller(draw, mesh, None))[0].bytes_per_device)
        while True:
            try:
                for plan, check in caller(draw, mesh, memory):
                    with checking(plan):
                        check()
                return plan.strategy + (", shared" if "other sizes share" in plan.reason else "")
            except DoesNotFit as refusal:
                memory = re.search(r"--memory (\S+B)", str(refusal))[1]
            except jaxseg.JaxsegError as refusal:
                # Only tiles keep these networks from masking their padding.
                assert "--batch-size 1" in str(refusal) and draw.sizing == "mixed" and memory
                return "refused, as mixed sizes in tiles"


def main(first, stop):
    jaxseg.use_cpu_devices(4)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_enable_compilation_cache", False)
    logging.getLogger("jaxseg").setLevel(logging.ERROR)
    counts = collections.Counter()
    for seed in range(first, stop):
        draw = Draw.of(seed)
        try:
            outcome = run(draw)
        except Exception as failure:
            outcome = "WRONG"
            print(draw, repr(failure)[:300], flush=True)
        counts[draw.caller, outcome] += 1
        if seed % 25 == 0:
            jax.clear_caches()
    for (caller, outcome), count in sorted(counts.items()):
        print(f"{count:4} {caller}: {outcome}")
    return any(outcome == "WRONG" for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
