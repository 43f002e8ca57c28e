"""How long a user waits for masks, compiling included.

python -m benchmarks.waiting [--write] [NAME ...]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from flax import nnx
from PIL import Image

import jaxseg
from benchmarks import references, report
from benchmarks.speed import machine

# What was done, how long it took, what it is compared with, and how long that took.
Row = tuple[str, float, str, float]


def command(folder: Path, words: str, cache: str) -> tuple[float, float]:
    """The seconds of a whole process: on the clock, and of the CPU."""
    environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(folder / cache)}
    start = time.perf_counter()
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    arguments = [sys.executable, "-m", "jaxseg", *words.split()]
    subprocess.run(arguments, cwd=folder, env=environment, check=True, capture_output=True)
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return time.perf_counter() - start, used


def sizes(folder: Path) -> Iterator[Row]:
    model = jaxseg.UNet(3, 2, widths=(8, 16, 32, 64), up="linear", rngs=nnx.Rngs(0))
    jaxseg.save(model, folder / "narrow.jaxseg")
    rng = np.random.default_rng(0)
    seconds = []
    for name, spread in (("mixed", 0.15), ("alike", 0)):
        (folder / name).mkdir()
        for number, size in enumerate((384, 512) * rng.uniform(1 - spread, 1 + spread, (30, 2))):
            pixels = rng.integers(0, 256, (*size.astype(int), 3), np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png", compress_level=1)
        seconds.append(command(folder, f"predict narrow.jaxseg {name}", f"{name}-cache")[0])
    programs = len(list((folder / "mixed-cache").glob("jaxseg-jit_*")))
    work = f"30 images of 30 sizes (programs compiled: {programs})"
    yield work, seconds[0], "30 of one size", seconds[1]


def plans(folder: Path) -> Iterator[Row]:
    jaxseg.save(references.in_jaxseg(3), folder / "volumes.jaxseg")
    plan = "plan volumes.jaxseg --train --shape 200x300x300 --devices 4"
    cpu, gpu = (command(folder, words, "plans")[0] for words in (plan, f"{plan} --gpu a100"))
    yield "`plan --train`, 3-D reference, 4 CPU devices", cpu, "4 A100s", gpu


def rerun(folder: Path) -> Iterator[Row]:
    import segmentation_models_pytorch as smp

    torch.save(smp.Unet("resnet34", encoder_weights=None, classes=2).state_dict(), folder / "m.pth")
    pixels = np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "photo.png")
    command(folder, "convert m.pth -o resnet.jaxseg", "rerun-cache")
    predict = "predict resnet.jaxseg photo.png --overwrite"
    _, first = command(folder, predict, "rerun-cache")
    _, second = command(folder, predict, "rerun-cache")
    yield "smp resnet34 U-Net at 512²: a second `predict`, CPU time", second, "the first", first


def main() -> None:
    suites = {suite.__name__: suite for suite in (sizes, plans, rerun)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Any of {', '.join(suites)}. Default: all.")
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    table = report.Table("Work", "Seconds", "Against", "Its seconds", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names or suites:
            for work, seconds, peer, peer_seconds in suites[name](Path(folder)):
                ratio = seconds / peer_seconds
                table.add(work, f"{seconds:.1f}", peer, f"{peer_seconds:.1f}", f"{ratio:.2f}")
    if arguments.write:
        table.write("benchmarks.md", "waiting", machine())


if __name__ == "__main__":
    main()
