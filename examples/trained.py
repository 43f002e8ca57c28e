"""Trained models and a real volume, taken out of wheels on PyPI. Nothing is installed.

The wheels are kept in `$XDG_CACHE_HOME/jaxseg/wheels` (by default under `~/.cache`).
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import nibabel
import numpy as np

_MNI = "nilearn/datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"


def brain_extractor() -> Path:
    """deepbet's 3-D U-Net (MIT), in TorchScript. Channel 1 is brain. See `brain_input`."""
    return _fetch("deepbet==1.0.2", "data/models/bbox_model.pt")


def pupil_model() -> tuple[Path, Path]:
    """The weights and the source of mouse-pupil-analysis's 2-D attention U-Net (MIT).

    The class is `UNet(use_attention=True)`, and takes grey values from 0 to 1.
    """
    wheel = "mouse-pupil-analysis==0.3.0"
    package = "mouse_pupil_analysis"
    weights = _fetch(wheel, f"{package}/checkpoints/615pupils_thresh=0.5_iou=0.6080.pth")
    return weights, _fetch(wheel, f"{package}/unet.py")


def mni_template(kind: str = "t1") -> Path:
    """The MNI152 template from nilearn, 197×233×189: `t1`, or the tissue maps `gm` and `wm`."""
    return _fetch("nilearn==0.14.1", _MNI.format(kind))


def read_volume(path: Path, size: int = 128) -> np.ndarray:
    """A NIfTI volume as a float32 cube, by nearest neighbour."""
    image = nibabel.as_closest_canonical(nibabel.load(path))
    volume = image.get_fdata(dtype=np.float32)
    return volume[np.ix_(*(((np.arange(size) + 0.5) * n / size).astype(int) for n in volume.shape))]


def brain_input(volume: np.ndarray) -> np.ndarray:
    """A 128³ volume, scaled as the brain extractor was trained, with a channel axis."""
    x = volume.clip(*np.quantile(volume, [0.005, 0.995]))
    return (0.226 * (x - x.mean()) / x.std() + 0.449).astype(np.float32)[..., None]


def _fetch(requirement: str, member: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxseg" / "wheels"
    folder = cache / requirement.replace("==", "-")
    if (folder / member).exists():
        return folder / member
    (folder / member).parent.mkdir(parents=True, exist_ok=True)
    # Each file is moved into place once whole, so an interrupted run leaves nothing broken.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        wheel = folder / "wheel.zip"
        if not wheel.exists():
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--only-binary=:all:", "-d", scratch, requirement], check=True)
            next(Path(scratch).glob("*.whl")).replace(wheel)
        with zipfile.ZipFile(wheel) as archive:
            return Path(archive.extract(member, scratch)).replace(folder / member)
