"""Seeded networks of Flax's own layers, in 2-D and 3-D, compared with plain JAX on one device.

Each is run by `Predictor` and by a training step, on an uneven mesh, where it must be halo-only.
Odd seeds have a budget too. To run many and count them:

    python -m tests.jaxpr.networks FIRST_SEED STOP_SEED
"""

import collections
import logging
import re
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxseg
from jaxseg.engine.choose import DoesNotFit
from jaxseg.engine.plan import Plan
from jaxseg.models.functional import named_leaves
from jaxseg.training.batch import Batch
from tests.helpers import error, gathered, picture
from tests.training.helpers import gradients, trainer, worst

TOLERANCE = 1e-8
MESHES = [{"height": 3}, {"width": 3}, {"height": 2, "width": 2}, {"batch": 2, "height": 2}]
ACTIVATIONS = [nnx.relu, nnx.gelu, nnx.silu, nnx.leaky_relu, nnx.elu, nnx.softplus, jnp.tanh]
WIDTH = 4


class Choices:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dims = 3 if seed % 5 == 4 else 2
        self.layer = {"param_dtype": jnp.float64}

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def each(self, *choices):
        """One for each spatial axis."""
        return tuple(self.one(*choices) for _ in range(self.dims))

    def conv(self, inputs, outputs=WIDTH, **options):
        return nnx.Conv(inputs, outputs, use_bias=self.one(True, False), **options, **self.layer)


class Block(nnx.Module):
    """A convolution that keeps the size, a norm, an activation, and perhaps more."""

    def __init__(self, draw, inputs):
        self.conv = draw.conv(
            inputs,
            kernel_size=draw.each(1, 2, 3, 3),
            kernel_dilation=draw.each(1, 1, 2),
            padding=draw.one("SAME", "SAME", "REFLECT"),
            feature_group_count=draw.one(1, 1, 2),
        )
        norm = draw.one(
            nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm, None
        )
        groups = [2] if norm is nnx.GroupNorm else []
        self.norm = norm and norm(WIDTH, *groups, **draw.layer)
        self.activation = draw.one(*ACTIVATIONS)
        spatial = tuple(range(1, draw.dims + 1))
        self.dropout = nnx.Dropout(
            draw.one(0, 0.2), broadcast_dims=draw.one((), spatial), rngs=draw.layer["rngs"]
        )
        self.linear = nnx.Linear(WIDTH, WIDTH, **draw.layer)
        self.extra = draw.one("none", "none", "residual", "gate", "blur", "remat")

    def __call__(self, x):
        x = self.conv(x)
        x = self.dropout(self.activation(self.norm(x) if self.norm else x))
        spatial = tuple(range(1, x.ndim - 1))
        if self.extra == "residual":
            return x + self.linear(x)
        if self.extra == "gate":
            return x * nnx.sigmoid(self.linear(x.mean(spatial, keepdims=True)))
        if self.extra == "blur":
            return nnx.avg_pool(x, (3,) * len(spatial), padding="SAME", count_include_pad=False)
        if self.extra == "remat":
            return nnx.remat(lambda linear, x: jnp.sin(linear(x)))(self.linear, x)
        return x


class Network(nnx.Module):
    """A U-Net of two levels."""

    def __init__(self, draw):
        self.blocks = nnx.List([Block(draw, inputs) for inputs in (2, WIDTH, 2 * WIDTH)])
        self.way_down = draw.one("max", "mean", "conv", "resize", "slice")
        self.way_up = draw.one("transposed", "transposed", "nearest", "linear", "cubic", "repeat")
        self.window = draw.each(2, 3)
        self.padding = draw.one("SAME", "VALID")
        self.pad_mode = draw.one("constant", "reflect", "edge", "symmetric")
        sliding = {"strides": (2,) * draw.dims, "padding": self.padding}
        self.down = draw.conv(WIDTH, kernel_size=self.window, **sliding)
        self.up = nnx.ConvTranspose(
            WIDTH,
            WIDTH,
            draw.each(2, 3, 4),
            transpose_kernel=draw.one(True, False),
            **sliding,
            **draw.layer,
        )
        self.head = draw.conv(WIDTH, 2, kernel_size=(1,) * draw.dims)

    def __call__(self, x):
        skip = self.blocks[0](x)
        x = self.enlarged(self.blocks[1](self.halved(skip)), skip.shape)
        x = x[tuple(map(slice, skip.shape))]
        gaps = [want - have for want, have in zip(skip.shape, x.shape, strict=True)]
        x = jnp.pad(x, [(gap // 2, gap - gap // 2) for gap in gaps], self.pad_mode)
        return self.head(self.blocks[2](jnp.concatenate([skip, x], axis=-1)))

    def halved(self, x):
        batch, *size, channels = x.shape
        if self.way_down == "conv":
            return self.down(x)
        if self.way_down == "resize":
            return jax.image.resize(x, (batch, *(n // 2 for n in size), channels), "linear")
        if self.way_down == "slice":
            return x[:, *[slice(None, None, 2)] * len(size)]
        pool = nnx.max_pool if self.way_down == "max" else nnx.avg_pool
        return pool(x, self.window, (2,) * len(size), self.padding)

    def enlarged(self, x, shape):
        if self.way_up == "transposed":
            return self.up(x)
        if self.way_up != "repeat":
            return jax.image.resize(x, shape, self.way_up)
        for axis in range(1, x.ndim - 1):
            x = jnp.repeat(x, 2, axis)
        return x


def build(draw):
    """Flax's own initialisers would each be compiled, so NumPy draws the weights."""

    def abstract():
        draw.layer["rngs"] = nnx.Rngs(0)
        return Network(draw)

    model = nnx.eval_shape(abstract)
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.RngKey):
            variable.set_value(jax.random.key(draw.rng.integers(1000)))
        elif isinstance(variable, nnx.RngCount):
            variable.set_value(jax.device_put(np.uint32(0)))
        elif isinstance(variable, nnx.Variable) and variable.get_value() is not None:
            centre = path[-1] in ("scale", "var")
            noise = draw.rng.uniform(-0.4, 0.4, variable.get_value().shape)
            variable.set_value(jax.device_put(centre + noise))
    return model


def in_plain_jax(model, x, target):
    """The logits in eval mode, and in train mode the loss, the gradients and the statistics."""

    @nnx.jit
    def run(model):
        model.eval()
        logits = model(x)
        model.train()
        loss, slopes = nnx.value_and_grad(lambda m: jnp.mean((m(x) - target) ** 2))(model)
        return logits, loss, slopes, nnx.state(model, nnx.BatchStat)

    model = nnx.clone(model)
    model.train()
    logits, loss, slopes, statistics = run(model)
    return logits, loss, named_leaves(slopes), named_leaves(statistics)


def predict(model, x, target, expected, mesh, memory):
    runner = jaxseg.Predictor(model, mesh, memory=memory)._runner
    call = runner.engine.call(
        runner._problem([jax.ShapeDtypeStruct(x.shape, x.dtype)], runner._everything(0))
    )
    assert error(runner.outputs(x).nested(), expected[0]) <= TOLERANCE
    return call


def train(model, x, target, expected, mesh, memory):
    trained = trainer(model, mesh, memory=memory, loss=jaxseg.losses.mse)
    batch = Batch(x, target)
    call = trained.step_call(batch)
    trained.start()
    result = trained.train(batch)
    _, loss, slopes, statistics = expected
    assert error(result.loss, loss) <= TOLERANCE
    assert worst(gradients(trained), slopes) <= TOLERANCE
    if statistics:
        assert worst(trained.layout.fetch(trained.state).model, statistics) <= TOLERANCE
    return call


def run(seed):
    """Check a seed, and say how the prediction and the step ran."""
    draw = Choices(seed)
    size = draw.rng.integers(50, 80, 2) if draw.dims == 2 else draw.rng.integers(15, 21, 3)
    mesh = jaxseg.make_mesh(**draw.one(*MESHES))
    x = np.float64(picture((draw.one(mesh.shape["batch"], 2), *size.tolist(), 2), seed))
    target = np.float64(picture(x.shape, seed + 1))
    outcomes = [f"{draw.dims}-D"]
    with jax.enable_x64(), jaxseg.halos(draw.one("xla", "manual")):
        model = build(draw)
        expected = in_plain_jax(model, x, target)
        # A whole prediction holds about 12 shards of the input, and a whole step about 50.
        for caller, shards in ((predict, draw.one(5, 8)), (train, draw.one(20, 30, 45))):
            memory = shards * x.nbytes // mesh.size if seed % 2 else None
            try:
                call = caller(model, x, target, expected, mesh, memory)
            except DoesNotFit as refusal:
                memory = re.search(r"--memory (\S+B)", str(refusal))[1]
                call = caller(model, x, target, expected, mesh, memory)
            plan = Plan.of(call)
            assert not plan.gathers and plan.bytes_per_device <= plan.budget, plan
            if call.program.level != "tiles":
                assert not gathered(call.program.executable.compiled, halo_rows=8)
            outcomes.append(f"{caller.__name__}: {plan.strategy}")
    return outcomes


def main(first, stop):
    jaxseg.use_cpu_devices(4)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_enable_compilation_cache", False)
    logging.getLogger("jaxseg").setLevel(logging.ERROR)
    counts = collections.Counter()
    for seed in range(first, stop):
        try:
            outcomes = run(seed)
        except Exception as failure:
            outcomes = ["WRONG"]
            print("".join(traceback.format_exception(failure, limit=-2))[-1500:])
        print(seed, *outcomes, sep="; ", flush=True)
        counts.update(outcomes)
        if seed % 10 == 0:
            jax.clear_caches()
    print(dict(sorted(counts.items())))
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
