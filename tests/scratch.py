"""The folder that the docs' examples, and an installed package, are run in."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import picture, run_cli

ROOT = Path(__file__).parents[1]


def fill(folder):
    """Write model.pth, model.jaxseg, photo.png, images/ and masks/. Gives PyTorch's logits."""
    torch = pytest.importorskip("torch")
    from jaxseg.converters.families.milesial import MilesialUNet
    from tests.torch_helpers import calibrate, run

    def photo(size, seed):
        return (128 + 40 * picture((1, *size, 3), seed)[0]).clip(0, 255).astype(np.uint8)

    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for index in range(6):
        pixels = photo((64, 80), index)
        Image.fromarray(pixels).save(folder / "images" / f"{index}.png")
        mask = (pixels[..., 0] > 128).astype(np.uint8) * 255
        Image.fromarray(mask).save(folder / "masks" / f"{index}.png")
    pixels = photo((96, 128), 9)
    Image.fromarray(pixels).save(folder / "photo.png")

    torch.manual_seed(0)
    module = calibrate(MilesialUNet(3, 2, [(4, 4), (8, 8), (4, 4)], [4]), (3, 32, 32))
    torch.save({**module.state_dict(), "mask_values": [0, 255]}, folder / "model.pth")
    result = run_cli("convert", folder / "model.pth")
    assert result.code == 0, result.err
    return run(module, pixels[None].astype(np.float32) / 255)[0]
