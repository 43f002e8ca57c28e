"""Compare the 2-D reference in Flax's own layers with `jaxseg.UNet`: memory at 4K, and speed.

python -m benchmarks.plain_flax [--write]
"""

import argparse
import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxseg
from benchmarks import report
from jaxseg.sharding.gpus import described_gpus

WIDTHS = (64, 128, 256, 512, 1024)
ROUNDS = 9


class Block(nnx.Sequential):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        super().__init__(
            nnx.Conv(inputs, outputs, (3, 3), use_bias=False, rngs=rngs),
            nnx.BatchNorm(outputs, rngs=rngs),
            nnx.relu,
            nnx.Conv(outputs, outputs, (3, 3), use_bias=False, rngs=rngs),
            nnx.BatchNorm(outputs, rngs=rngs),
            nnx.relu,
        )


class PlainUNet(nnx.Module):
    """The design of `jaxseg.UNet(3, 2)`, with nothing of jaxseg in it."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        back = list(itertools.pairwise(WIDTHS[::-1]))
        self.encoder = nnx.List(Block(*pair, rngs) for pair in itertools.pairwise((3, *WIDTHS)))
        self.ups = nnx.List(nnx.ConvTranspose(*pair, (2, 2), (2, 2), rngs=rngs) for pair in back)
        self.decoder = nnx.List(Block(*pair, rngs) for pair in back)
        self.head = nnx.Conv(WIDTHS[0], 2, (1, 1), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        skips = [self.encoder[0](x)]
        for block in self.encoder[1:]:
            skips.append(block(nnx.max_pool(skips[-1], (2, 2), (2, 2))))
        x = skips.pop()
        for up, block in zip(self.ups, self.decoder, strict=True):
            x = block(jnp.concatenate([skips.pop(), up(x)], axis=-1))
        return self.head(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    models = {
        "`jaxseg.UNet`": jaxseg.UNet(3, 2, rngs=nnx.Rngs(0)),
        "Flax's own layers": PlainUNet(nnx.Rngs(0)),
    }
    x = np.random.default_rng(0).random((1, 544, 960, 3), np.float32)
    predictors = {name: jaxseg.Predictor(model) for name, model in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _, (name, predictor) in itertools.product(range(1 + ROUNDS), predictors.items()):
        start = time.perf_counter()
        predictor.logits(x)
        seconds[name].append(time.perf_counter() - start)

    table = report.Table(
        "The reference in", "GiB a P40", "Halos from XLA", "Halos by hand", "Seconds on the CPU"
    )
    gpus = described_gpus("P40", 4)
    for name, model in models.items():
        plan = jaxseg.Predictor(model, gpus, memory="1TiB", halos="xla").plan((2160, 3840, 3))
        halos = map(str, plan.halos.values())
        warm = statistics.median(seconds[name][1:])
        table.add(name, f"{plan.bytes_per_device / 2**30:.2f}", *halos, f"{warm:.2f}")
    if arguments.write:
        table.write("benchmarks.md", "plain-flax")


if __name__ == "__main__":
    main()
