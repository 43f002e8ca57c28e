"""Stream a large HDF5 volume and a large MRC one through a narrow 3-D U-Net.

    python -m benchmarks.large_volumes [--gib 4] [--formats h5 mrc] [-- FLAGS FOR jaxseg predict]

Prints the time and the peak memory of each whole `jaxseg predict` process, and fails above 2 GiB.
The volumes are float32, and each mask is in its volume's format.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import mrcfile
import numpy as np

from benchmarks.streaming import measure

_SIDE = 1024
_SLAB = 16
_LIMIT_GIB = 2
# In a process of its own, because a child's peak memory starts from its parent's.
_MAKE_MODEL = """
import sys, jaxseg
from flax import nnx
from jaxseg.recipe import Normalize, Recipe
model = jaxseg.UNet(1, 2, 3, widths=(2,), rngs=nnx.Rngs(0))
model.recipe = Recipe((Normalize(),))
jaxseg.save(model, sys.argv[1])
"""


def slabs(depth: int) -> Iterator[tuple[slice, np.ndarray]]:
    slab = np.random.default_rng(0).standard_normal((_SLAB, _SIDE, _SIDE), np.float32)
    for start in range(0, depth, _SLAB):
        yield slice(start, start + _SLAB), slab


def write_hdf5(path: Path, depth: int) -> None:
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("raw", (depth, _SIDE, _SIDE), "f4", chunks=(_SLAB, 128, 128))
        for rows, slab in slabs(depth):
            dataset[rows] = slab


def write_mrc(path: Path, depth: int) -> None:
    mrcfile.new_mmap(path, (depth, _SIDE, _SIDE), mrc_mode=2).close()
    for rows, slab in slabs(depth):
        with mrcfile.mmap(path, "r+") as file:
            file.data[rows] = slab


def main() -> None:
    writers = {"h5": write_hdf5, "mrc": write_mrc}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--formats", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()
    depth = _SLAB * round(arguments.gib * 2**30 / (4 * _SLAB * _SIDE**2))
    peaks = []
    print("| Volume | Seconds | Peak memory |\n|---|---|---|")
    for suffix in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            model = f"{folder}/model.jaxseg"
            subprocess.run([sys.executable, "-c", _MAKE_MODEL, model], check=True)
            volume = Path(folder, f"volume.{suffix}")
            writers[suffix](volume, depth)
            predict = [sys.executable, "-m", "jaxseg", "predict", model, str(volume)]
            seconds, peak = measure([*predict, *arguments.flags])
        peaks.append(peak)
        print(f"| {depth}×{_SIDE}² in .{suffix} | {seconds:.0f} | {peak:.2f} GiB |", flush=True)
    sys.exit(max(peaks) >= _LIMIT_GIB)


if __name__ == "__main__":
    main()
