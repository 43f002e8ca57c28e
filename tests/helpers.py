"""What many tests share. Nothing here needs PyTorch."""

import contextlib
import io
import math
import sys
from dataclasses import dataclass, replace
from unittest import mock

import jax
import numpy as np

import jaxseg
from jaxseg.cli import main
from jaxseg.engine.tiled.fitting import Tiler
from jaxseg.engine.tiled.planner import plan_passes
from jaxseg.engine.workload import Workload
from jaxseg.models.base import named_weights
from jaxseg.models.layers import UNDRAWN
from jaxseg.ops import cpu
from jaxseg.ops.halo.target import tracing_for
from jaxseg.sharding.hlo import collectives


@dataclass
class Result:
    code: int
    out: str
    err: str


def run_cli(*args):
    """Run the command line in this process. Notices are in `err`."""
    out, err = io.StringIO(), io.StringIO()
    code = 0
    try:
        with (
            mock.patch.object(sys, "argv", ["jaxseg", *map(str, args)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            main()
    except SystemExit as stop:
        code = stop.code or 0
    return Result(code, out.getvalue(), err.getvalue())


def error(actual, expected):
    """The largest difference, as a share of the largest reference value."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30)


def picture(shape, seed=0):
    """Channels-last noise on slow waves, so that statistics differ from place to place."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape)
    for axis in range(1, len(shape) - 1):
        phase = np.linspace(0, 5, shape[axis]).reshape(-1, *(1,) * (len(shape) - axis - 1))
        x += np.sin(phase + rng.uniform(0, 6, shape[-1]))
    return x.astype(np.float32)


def randomise(model, seed=0):
    """Give a Flax model weights under which its deep levels matter as much as its first."""
    rng = np.random.default_rng(seed)
    for name, variable in named_weights(model).items():
        shape = variable.get_value().shape
        if len(shape) > 1:
            value = rng.standard_normal(shape) * math.sqrt(2 / math.prod(shape[1:]))
        elif name.endswith(("weight", "running_var")):
            value = rng.uniform(0.7, 1.3, shape)
        elif shape:
            value = rng.normal(0, 0.1, shape)
        else:
            continue
        variable.set_value(jax.device_put(value.astype(np.float32)))
    return model


def small_unet(in_channels=3, classes=2, spatial_dims=2, *, seed=0, widths=(4, 8, 8), **options):
    """A tiny `UNet` in eval mode."""
    model = jaxseg.UNet(in_channels, classes, spatial_dims, rngs=UNDRAWN, widths=widths, **options)
    model.eval()
    return randomise(model, seed)


def gathered(compiled, channels=1, weight_room=3, halo_rows=4):
    """The collectives that keep a program from being halo-only.

    Those are gathers and sums of activations, and permutes of more than `halo_rows` rows of one.
    Attention's keys and values may be gathered, and so may a map of 1,024 positions with up to
    `channels` numbers at each. The gradients of weights, which every device has whole, are summed.
    Those may be `weight_room` times as large as a weight: a transposed conv pads its kernel.
    XLA may also lay many of them end to end, in one vector.
    """
    small = 1024 * channels
    arguments = list(zip(*map(jax.tree.leaves, (compiled.args_info, compiled.input_shardings))))  # noqa: B905
    weights = [math.prod(a.shape) for a, sharding in arguments if sharding.is_fully_replicated]
    summed = max(small, weight_room * max(weights, default=0))

    def is_thin(shape):
        """Whether it has few rows along a spatial axis by which an argument is split."""
        return any(
            shape[axis] <= halo_rows
            for array, sharding in arguments
            if len(array.shape) == len(shape)
            for axis in range(1, len(shape) - 1)
            if sharding.shard_shape(array.shape)[axis] < array.shape[axis]
        )

    def is_allowed(each):
        size = math.prod(each.shape)
        if each.kind == "collective-permute":
            return size <= small or is_thin(each.shape)
        if each.kind == "all-reduce" and len(each.shape) == 1 and size <= sum(weights):
            return True
        is_sum = each.kind in ("all-reduce", "reduce-scatter")
        return size <= (summed if is_sum else small) or "attention" in each.origin

    return [each for each in collectives(compiled) if not is_allowed(each)]


def in_tiles(problem, monkeypatch):
    """A 2-D problem's program with 3×2 tiles in every pass, if it can have tiles."""

    def cut(*arguments):
        return [replace(plan, counts=(3, 2)) for plan in plan_passes(*arguments)]

    monkeypatch.setattr("jaxseg.engine.tiled.fitting.plan_passes", cut)
    return Tiler(Workload(problem)).within(2**30)


@contextlib.contextmanager
def on_route(name):
    """Trace as a GPU would with "xla" or "manual" halos, or with the "cpu" kernels at any size."""
    platform, halos = ("cpu", "manual") if name == "cpu" else ("gpu", name)
    with tracing_for(platform, halos), cpu.at_any_size(name == "cpu"):
        yield
