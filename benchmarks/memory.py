"""Compile the 2-D reference at 4K for CPUs and described GPUs, and report memory per device.

python -m benchmarks.memory [--write]
"""

import argparse

import jax

import jaxseg
from benchmarks import report
from jaxseg.sharding.gpus import described_gpus

COUNTS = (1, 2, 4, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    jaxseg.use_cpu_devices(max(COUNTS))
    model = jaxseg.UNet(3, 2, rngs=None)
    table = report.Table("Compiled for", *(f"{n} device{'s' * (n > 1)}" for n in COUNTS))
    for name in ("CPU", "P40"):
        layouts = (jax.devices()[:n] if name == "CPU" else described_gpus(name, n) for n in COUNTS)
        plans = (jaxseg.Predictor(model, on, memory="1TiB").plan((2160, 3840, 3)) for on in layouts)
        table.add(name, *(f"{plan.bytes_per_device / 2**30:.2f}" for plan in plans))
    if arguments.write:
        table.write("benchmarks.md", "memory")


if __name__ == "__main__":
    main()
