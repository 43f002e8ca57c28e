"""Trained models from PyPI, converted by the command line, on real images."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import runpy

import nibabel
from PIL import Image

from examples import trained
from tests.helpers import run_cli

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*torch.jit")]


def predict(folder, image, mask):
    outputs = ("-o", folder / mask, "--logits", folder / "logits.npy", "--devices", "4")
    result = run_cli("predict", folder / "model.jaxseg", folder / image, *outputs)
    assert result.code == 0, result.err
    return np.load(folder / "logits.npy")


def assert_same(logits, expected, mask, margin):
    """The logits are exact, and the masks differ only where PyTorch's is a tie at that error."""
    error = np.abs(logits - expected).max()
    assert error <= 1e-4 * np.abs(expected).max()
    assert (np.abs(margin[mask != (margin > 0)]) <= 2 * error).all()


@pytest.mark.exhaustive
def test_the_brain_extractor_on_the_mni_template(tmp_path):
    path = trained.brain_extractor()
    result = run_cli("convert", path, "-o", tmp_path / "model.jaxseg")
    assert result.code == 0, result.err

    x = trained.brain_input(trained.read_volume(trained.mni_template()))[..., 0]
    nibabel.save(nibabel.Nifti1Image(x, np.eye(4)), tmp_path / "t1.nii")
    logits = predict(tmp_path, "t1.nii", "brain.nii.gz")
    mask = np.asarray(nibabel.load(tmp_path / "brain.nii.gz").dataobj) > 0
    with torch.no_grad():
        expected = torch.jit.load(path).eval()(torch.from_numpy(x)[None, None])
    expected = expected[0].movedim(0, -1).numpy()
    assert_same(logits, expected, mask, expected[..., 1] - expected[..., 0])

    tissue = sum(trained.read_volume(trained.mni_template(kind)) for kind in ("gm", "wm"))
    tissue = tissue > tissue.max() / 2
    assert 2 * (mask & tissue).sum() / (mask.sum() + tissue.sum()) > 0.9


def test_the_pupil_model_on_a_photograph_of_an_eye(tmp_path):
    data = pytest.importorskip("skimage.data")
    weights, code = trained.pupil_model()
    flags = ("--model", f"{code}:UNet", "--model-args", '{"use_attention": true}')
    result = run_cli("convert", weights, "-o", tmp_path / "model.jaxseg", *flags)
    assert result.code == 0, result.err

    eye = Image.fromarray(data.chelsea()).convert("L").crop((96, 40, 244, 188))
    eye.save(tmp_path / "eye.png")
    logits = predict(tmp_path, "eye.png", "pupil.png")
    mask = np.array(Image.open(tmp_path / "pupil.png")) > 0
    module = runpy.run_path(str(code))["UNet"](use_attention=True).eval()
    module.load_state_dict(torch.load(weights, map_location="cpu"))
    with torch.no_grad():
        expected = module(torch.from_numpy(np.array(eye))[None, None] / 255)[0, 0].numpy()
    assert_same(logits[..., 0], expected, mask, expected)
    assert 0.005 < mask.mean() < 0.5
