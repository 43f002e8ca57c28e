"""Train one U-Net in jaxseg and in PyTorch, on the same batches, and compare Dice and step time.

    python -m benchmarks.learning FOLDER

FOLDER holds `images/` and `masks/` from ISBI 2012, where 0 is membrane. The last four slices are
held out. Dice is of the membranes, which are the thin and hard class.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import optax
import torch
from PIL import Image

import jaxseg
from benchmarks.references import Reference, copy_weights
from jaxseg.models.layers import UNDRAWN
from jaxseg.sharding.devices import start

Batch = tuple[np.ndarray, np.ndarray]
HELD_OUT = 4


def read(folder: Path) -> list[Batch]:
    def pixels(path: Path) -> np.ndarray:
        return np.asarray(Image.open(path).convert("L"), np.float32)[None] / 255

    def standardised(x: np.ndarray) -> np.ndarray:
        """Slices differ in brightness, which batch norm hides in training but not in eval mode."""
        return (x[..., None] - x.mean()) / x.std()

    images = sorted((folder / "images").glob("*.png"))
    return [(standardised(pixels(p)), pixels(folder / "masks" / p.name) < 0.5) for p in images]


def drawn(slices: list[Batch], steps: int, clock: list[float]) -> Iterator[Batch]:
    """Whole slices, shuffled and flipped. It notes the time at which each is asked for."""
    rng = np.random.default_rng(0)
    order = itertools.chain.from_iterable(rng.permutation(len(slices)) for _ in range(steps))
    for index in itertools.islice(order, steps):
        axes = tuple(axis for axis in (1, 2) if rng.random() < 0.5)
        clock.append(time.perf_counter())
        yield np.flip(slices[index][0], axes).copy(), np.flip(slices[index][1], axes).copy()


def in_torch(
    module: torch.nn.Module, batches: Iterator[Batch], rate: optax.Schedule, held_out: list[Batch]
) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    optimizer = torch.optim.Adam(module.to(device).train().parameters())

    def logits(x: np.ndarray) -> torch.Tensor:
        return module(torch.from_numpy(x).movedim(-1, 1).to(device))

    for step, (x, labels) in enumerate(batches):
        optimizer.param_groups[0]["lr"] = float(rate(step))
        optimizer.zero_grad()
        y = logits(x)
        truth = torch.from_numpy(labels).to(device)
        chance = y.softmax(1)[:, 1]
        dice = (2 * (chance * truth).sum() + 1e-5) / (chance.sum() + truth.sum() + 1e-5)
        (1 - dice + torch.nn.functional.cross_entropy(y, truth.long())).backward()
        optimizer.step()
    module.eval()
    with torch.no_grad():
        chosen = np.stack([logits(x).argmax(1).cpu().numpy() for x, _ in held_out])
    truths = np.stack([labels for _, labels in held_out])
    return float(2 * (chosen * truths).sum() / (chosen.sum() + truths.sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--widths", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--devices", type=int, default=4)
    args = parser.parse_args()
    devices = start(args.devices)
    slices = read(args.folder)
    steps = args.steps
    widths = tuple(args.widths)
    training = slices[:-HELD_OUT]
    held_out = slices[-HELD_OUT:]
    rate = optax.warmup_cosine_decay_schedule(4e-4, 1e-2, steps // 10, steps, 1e-4)

    torch.manual_seed(0)
    module = Reference(2, 1, widths)
    model = jaxseg.UNet(1, 2, widths=widths, rngs=UNDRAWN)
    copy_weights(module, model)
    ours: list[float] = []
    theirs: list[float] = []
    batches = drawn(training, steps, ours)
    history = jaxseg.fit(model, optax.adam(rate), batches, validation=held_out, mesh=devices)
    dice = history[-1]["dice"], in_torch(module, drawn(training, steps, theirs), rate, held_out)

    print("| | Validation Dice | Median step |\n|---|---|---|")
    names = f"jaxseg, {len(devices)} {devices[0].platform.upper()} devices", "PyTorch, 1 device"
    for name, score, clock in zip(names, dice, (ours, theirs), strict=True):
        print(f"| {name} | {score:.4f} | {np.median(np.diff(clock)):.2f} s |")
    if abs(dice[0] - dice[1]) > 0.02:
        raise SystemExit("The two differ by more than 0.02.")


if __name__ == "__main__":
    main()
