"""Stream a large tiled TIFF through a narrow U-Net, and one of a tenth of its area.

    python benchmarks/streaming.py [--side 20000] [--pyramid] [-- FLAGS FOR jaxseg predict]

Prints the time per megapixel and the peak memory of each whole `jaxseg predict` process. With
--pyramid, each image is an Aperio slide of 0.25 µm, with levels that are 4 and 16 times coarser.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

_TILE = 512
# In a process of its own, because a child's peak memory starts from its parent's.
_MAKE_MODEL = """
import sys, jaxseg
from flax import nnx
jaxseg.save(jaxseg.UNet(3, 2, widths=(4, 8, 16), rngs=nnx.Rngs(0)), sys.argv[1])
"""


def write_slide(path: Path, side: int, is_pyramid: bool) -> None:
    tile = np.random.default_rng(0).integers(0, 256, (_TILE // 8, _TILE // 8, 3), np.uint8)
    tile = tile.repeat(8, 0).repeat(8, 1)
    options = {"tile": (_TILE, _TILE), "compression": "zstd", "buffersize": 2**25}
    if is_pyramid:
        options |= {"description": "Aperio Image Library\n|MPP = 0.25", "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for size in (side, side // 4, side // 16) if is_pyramid else (side,):
            tiles = (np.roll(tile, i, 1) for i in range((-(-size // _TILE)) ** 2))
            file.write(tiles, shape=(size, size, 3), dtype=np.uint8, **options)


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in GiB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("jaxseg predict failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=20_000)
    parser.add_argument("--pyramid", action="store_true")
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/model.jaxseg"
        subprocess.run([sys.executable, "-c", _MAKE_MODEL, model], check=True)
        print("| Image | Seconds | Seconds a megapixel | Peak memory |\n|---|---|---|---|")
        for side in (round(arguments.side / 10**0.5), arguments.side):
            slide = Path(folder, f"{side}.tif")
            write_slide(slide, side, arguments.pyramid)
            predict = [sys.executable, "-m", "jaxseg", "predict", model, str(slide)]
            seconds, peak = measure([*predict, *arguments.flags])
            each = seconds / side**2 * 1e6
            print(f"| {side:,}² | {seconds:.0f} | {each:.2f} | {peak:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main()
