"""Time whole `jaxseg` commands on the 2-D reference U-Net, saved as milesial's project saves it.

python -m benchmarks.commands [--write] [--skip-4k]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import skimage
import torch
from PIL import Image

from benchmarks import references, report
from benchmarks.speed import machine

_LAYERS = {"conv1": 0, "norm1": 1, "conv2": 3, "norm2": 4}


def milesial_name(name: str) -> str:
    part, *rest = name.split(".")
    if part == "head":
        return f"outc.conv.{rest[0]}"
    level = int(rest[0])
    if part == "ups":
        return f"up{level + 1}.up.{rest[1]}"
    down = f"down{level}.maxpool_conv.1" if level else "inc"
    block = down if part == "encoder" else f"up{level + 1}.conv"
    return f"{block}.double_conv.{_LAYERS[rest[1]]}.{rest[2]}"


def timed(folder: Path, command: str) -> float:
    """Seconds for a whole process, with a compilation cache that starts empty."""
    start = time.perf_counter()
    environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    arguments = [sys.executable, "-m", "jaxseg", *command.split()]
    subprocess.run(arguments, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    parser.add_argument("--skip-4k", action="store_true", help="Leave out the 4K image.")
    arguments = parser.parse_args()
    module = references.in_torch(2)
    photo = Image.fromarray(skimage.data.retina())
    with torch.no_grad():  # An even split of the classes, so that the mask is not trivial.
        logits = module(_tensor(photo.resize((256, 256))))
        module.head.bias[1] += (logits[:, 0] - logits[:, 1]).median()

    table = report.Table("Command", "Seconds", "Against PyTorch")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save(
            {milesial_name(k): v for k, v in module.state_dict().items()}, folder / "model.pth"
        )
        photo.resize((128, 128)).save(folder / "small.png")
        small = "predict model.jaxseg small.png --overwrite"
        table.add("`--help`", f"{min(timed(folder, '--help') for _ in range(3)):.2f}", "")
        table.add("`convert`", f"{timed(folder, 'convert model.pth'):.1f}", "")
        table.add("`predict`, 128×128, first time", f"{timed(folder, small):.1f}", "")
        table.add("the same again", f"{min(timed(folder, small) for _ in range(3)):.1f}", "")
        if not arguments.skip_4k:
            table.add("`predict --devices 4`, 2160×3840", *_at_4k(folder, module, photo))
    if arguments.write:
        table.write("benchmarks.md", "commands", machine())


def _tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.asarray(image, np.float32) / 255).movedim(-1, 0)[None]


def _at_4k(folder: Path, module: torch.nn.Module, photo: Image.Image) -> tuple[str, str]:
    large = photo.resize((3840, 2160), Image.Resampling.BICUBIC)
    large.save(folder / "photo.png", compress_level=1)
    seconds = timed(folder, "predict model.jaxseg photo.png -o mask.png --logits y.npy --devices 4")
    with torch.no_grad():
        expected = module(_tensor(large))[0].movedim(0, -1).numpy()
    error = np.abs(np.load(folder / "y.npy") - expected).max() / np.abs(expected).max()
    differing = ((np.asarray(Image.open(folder / "mask.png")) > 0) != expected.argmax(-1)).sum()
    return f"{seconds:.0f}", f"logits within {error:.0e}; {differing} of 8,294,400 pixels differ"


if __name__ == "__main__":
    main()
