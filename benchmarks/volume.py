"""Really train the 3-D reference U-Net on one whole volume for a few steps.

python -m benchmarks.volume 184x280x280 --devices 4 --memory 4.6GiB
"""

import argparse
import resource
import time

import numpy as np
import optax
from flax import nnx

import jaxseg
from jaxseg.cli.options import layout, parse_shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape")
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--memory")
    args = parser.parse_args()
    devices = layout(args.devices, None)
    size = parse_shape(args.shape, "shape")
    ball = sum(np.linspace(-1, 1, n).reshape(-1, *[1] * i) ** 2 for i, n in enumerate(size[::-1]))
    labels = (ball < 0.5)[None]
    x = np.random.default_rng(0).normal(labels[..., None], 1).astype(np.float32)
    clock: list[float] = []
    model = jaxseg.UNet(1, 2, 3, widths=(32, 64, 128, 256), norm="instance", rngs=nnx.Rngs(0))
    history = jaxseg.fit(
        model,
        optax.adam(1e-3),
        [(x, labels)] * args.steps,
        mesh=devices,
        memory=args.memory,
        callbacks=[lambda row: clock.append(time.perf_counter())],
    )
    print("Losses:", ", ".join(f"{row['loss']:.4f}" for row in history))
    if args.steps > 1:  # The first step also compiles.
        print(f"Step: {(clock[-1] - clock[0]) / (args.steps - 1):.1f} s")
    print(f"Process memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
