"""Follow the README's commands for segmenting, in a new folder, with the installed package.

The checkpoint has random weights and the picture is a real photograph. The mask must be PyTorch's.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image

import jaxseg
from jaxseg.converters.families.milesial import MilesialUNet

ROOT = Path(__file__).resolve().parents[1]


def write_inputs(folder: Path) -> np.ndarray:
    """Write model.pth and photo.png, and give the mask that PyTorch makes of them."""
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    photo.save(folder / "photo.png")
    x = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] / 255

    torch.manual_seed(0)
    module = MilesialUNet(3, 2, [(8, 8), (16, 16), (8, 8)], [8])
    with torch.no_grad():
        # These steps fit the batch norms to the photograph.
        for _ in range(30):
            module(x[..., ::4, ::4])
        # With the threshold at the median, each class has half of the picture.
        margin = module.eval()(x).diff(dim=1)
        module.get_parameter("outc.conv.bias")[1] -= margin.median()
        mask = module(x).argmax(1)[0].numpy()
    torch.save({**module.state_dict(), "mask_values": [0, 255]}, folder / "model.pth")
    return 255 * mask


def main() -> None:
    assert "site-packages" in jaxseg.__file__, "jaxseg must be installed from a wheel."
    commands = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    assert "--devices 2" in commands
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = write_inputs(folder)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "XDG_CACHE_HOME": name}
        subprocess.run(["bash", "-exc", commands], cwd=folder, env=environment, check=True)
        wrong = np.mean(np.array(Image.open(folder / "mask.png")) != expected)
    print(f"{wrong:.4%} of the mask differs from PyTorch's.")
    assert wrong < 1e-3


if __name__ == "__main__":
    main()
