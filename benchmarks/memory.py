"""Compile the 2-D reference at 4K for CPUs and described GPUs, and report memory per device.

python -m benchmarks.memory [--write]
"""

import argparse

import jax

import jaxseg
from benchmarks import report
from jaxseg.models.layers import UNDRAWN
from jaxseg.sharding.gpus import described_gpus

COUNTS = (1, 2, 4, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    jaxseg.use_cpu_devices(max(COUNTS))
    model = jaxseg.UNet(3, 2, rngs=UNDRAWN)
    table = report.Table("Compiled for", "Halos", "1 device", *(f"{n} devices" for n in COUNTS[1:]))
    for name, halos in (("P40", "xla"), ("P40", "manual"), ("CPU", "manual")):
        cells = []
        for count in COUNTS:
            devices = jax.devices()[:count] if name == "CPU" else described_gpus(name, count)
            predictor = jaxseg.Predictor(model, devices, memory="1TiB", halos=halos)
            cells.append(f"{predictor.plan((2160, 3840, 3)).bytes_per_device / 2**30:.2f}")
        table.add(name, f"`{halos}`", *cells)
    if arguments.write:
        table.write("benchmarks.md", "memory")


if __name__ == "__main__":
    main()
