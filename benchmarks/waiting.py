"""How long a user waits for masks, compiling included, beside another install of jaxseg.

python -m benchmarks.waiting [--write] [--against OTHER/bin/python] [NAME ...]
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

# What was done, how long it took, what it is held against, and how long that took.
Row = tuple[str, float, str, float]
OTHER = "the other install"

# The main thread's time is the host's work, since the devices compute on threads of their own.
_WINDOWS = """
import sys, time, numpy as np, jaxseg
from jaxseg.recipe import Recipe, Window
model = jaxseg.load("windows.jaxseg")
model.recipe = Recipe(steps=(), window=Window((128,) * 3, blend="nnunet"), flips=(0, 1, 2))
predictor = jaxseg.Predictor(model)
x = np.random.default_rng(0).random((192, 128, 128), np.float32)
predictor.segment(x)
start = time.thread_time()
np.save(sys.argv[1], predictor.segment(x))
print(time.thread_time() - start)
"""


def command(
    folder: Path, words: str, cache: str, python: str = sys.executable
) -> tuple[float, float]:
    """The seconds of a whole process: on the clock, and of the CPU."""
    environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(folder / cache)}
    start = time.perf_counter()
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    arguments = [python, "-m", "jaxseg", *words.split()]
    subprocess.run(arguments, cwd=folder, env=environment, check=True, capture_output=True)
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return time.perf_counter() - start, used


def sizes(folder: Path, other: str | None) -> Iterator[Row]:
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
    programs = len(list((folder / "mixed-cache").glob("jit_*")))
    work = f"30 images of 30 sizes (programs compiled: {programs})"
    yield work, seconds[0], "30 of one size", seconds[1]


def plans(folder: Path, other: str | None) -> Iterator[Row]:
    jaxseg.save(references.in_jaxseg(3), folder / "volumes.jaxseg")
    plan = "plan volumes.jaxseg --train --shape 200x300x300 --devices 4"
    cpu, gpu = (command(folder, words, "plans")[0] for words in (plan, f"{plan} --gpu a100"))
    yield "`plan --train`, 3-D reference, 4 CPU devices", cpu, "4 A100s", gpu


def windows(folder: Path, other: str | None) -> Iterator[Row]:
    if other is None:
        return
    jaxseg.save(jaxseg.UNet(1, 25, 3, widths=(2,), rngs=nnx.Rngs(0)), folder / "windows.jaxseg")
    ours, theirs = (
        float(subprocess.check_output([python, "-c", _WINDOWS, name], cwd=folder))
        for python, name in ((sys.executable, "ours.npy"), (other, "theirs.npy"))
    )
    differing = int((np.load(folder / "ours.npy") != np.load(folder / "theirs.npy")).sum())
    work = f"Host work for two mirrored 128³ windows, 25 classes (differing voxels: {differing})"
    yield work, ours, OTHER, theirs


def resnet(folder: Path, other: str | None) -> Iterator[Row]:
    import segmentation_models_pytorch as smp

    if other is None:
        return
    torch.save(smp.Unet("resnet34", encoder_weights=None, classes=2).state_dict(), folder / "m.pth")
    pixels = np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "photo.png")
    predict = "predict {}.jaxseg photo.png --overwrite"
    steps = {
        "smp resnet34 U-Net: `convert`, CPU time": "convert m.pth -o {}.jaxseg",
        "Its first `predict` at 512², CPU time": predict,
        "Its second": predict,
    }
    for work, words in steps.items():
        ours, theirs = (
            command(folder, words.format(name), name, python)[1]
            for python, name in ((sys.executable, "ours"), (other, "theirs"))
        )
        yield work, ours, OTHER, theirs


def main() -> None:
    suites = {suite.__name__: suite for suite in (sizes, plans, windows, resnet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Any of {', '.join(suites)}. Default: all.")
    parser.add_argument("--against", help="The Python of another install of jaxseg.")
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    table = report.Table("Work", "Seconds", "Against", "Its seconds", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names or suites:
            for work, ours, peer, theirs in suites[name](Path(folder), arguments.against):
                table.add(work, f"{ours:.1f}", peer, f"{theirs:.1f}", f"{ours / theirs:.2f}")
    if arguments.write:
        table.write("benchmarks.md", "waiting", machine())


if __name__ == "__main__":
    main()
