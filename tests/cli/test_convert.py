import sys
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import jaxseg
from tests.helpers import picture, run_cli

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="needs torch")
if find_spec("torch"):
    import torch

    from tests.converters import networks


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = networks.milesial(widths=(4, 6))
    torch.save({**state, "mask_values": [0, 255]}, "model.pth")
    return state


def assert_refused(result, message, folder):
    assert result.code != 0
    assert message in result.err
    assert "Traceback" not in result.err
    assert not result.out
    assert not list(folder.glob("*jaxseg*"))


@needs_torch
def test_convert_predict_and_export(tmp_path, state):
    result = run_cli("convert", "model.pth")
    assert result.code == 0, result.err
    assert "on 4 device(s): error" in result.out
    assert "--scale" in result.err

    pixels = (128 + 80 * picture((1, 37, 51, 3))[0]).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save("photo.png")
    logits = networks.run_milesial(state, torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    expected = 255 * logits[0].argmax(0).numpy()
    assert len(np.unique(expected)) == 2
    for model in ("model.jaxseg", "model.pth"):
        result = run_cli("predict", model, "photo.png", "-o", f"{model}.png", "--devices", "2")
        assert result.code == 0, result.err
        np.testing.assert_array_equal(Image.open(f"{model}.png"), expected)

    result = run_cli("export", "model.jaxseg", "-o", "back.pth")
    networks.assert_same_bits(torch.load("back.pth"), state)
    assert "state['mask_values'] = [0, 255]" in result.err
    assert "--overwrite" in run_cli("export", "model.jaxseg", "-o", "model.pth").err

    assert "--overwrite" in run_cli("convert", "model.pth").err
    result = run_cli("convert", "model.pth", "--overwrite", "--scale", "0.5")
    assert "training scale" not in result.err
    assert jaxseg.load("model.jaxseg").recipe.steps[0].scale == 0.5


@needs_torch
def test_a_named_class_with_a_step_that_gathers(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x)\n"
        "        return y, y.cumsum(2)\n"
    )
    module = torch.nn.Conv2d(1, 2, 1)
    result = run_cli(
        *("convert", networks.saved(tmp_path, module.state_dict()), "--model-output", "1"),
        *("--model", f"{tmp_path}/net.py:Net", "--mean", "0.5"),
        *("--model-args", '{"in_channels": 1, "out_channels": 2, "kernel_size": 1}'),
    )
    assert result.code == 0, result.err
    assert "gather" in result.err
    assert "net.py" in result.err
    model = jaxseg.load(tmp_path / "model.jaxseg")
    networks.assert_exact(model, lambda x: module(x).cumsum(2), (1, 9, 11))


@needs_torch
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.pth"], "absent.pth does not exist"),
        (["cut.pth"], "truncated or damaged"),
        (["notes.txt"], "not a PyTorch checkpoint"),
        (["empty"], "Give the checkpoint file inside it"),
        (["model.pth", "-o", "model.pth", "--overwrite"], "would replace model.pth"),
        (["model.pth", "-o", "model.onnx"], "not a .onnx file"),
        (["model.pth", "--weights", "ema"], "no weights called 'ema'"),
        (["model.pth", "--model-args", "{classes: 2}"], "--model-args is not valid JSON"),
        (["model.pth", "--model-args", '{"classes": 2}'], "would be ignored"),
        (["model.pth", "--input-shape", "1x64x64"], "--input-shape"),
        (["model.pth", "--label-values", "0,1,2"], "3 label values"),
    ],
)
def test_mistakes_leave_nothing_behind(tmp_path, state, arguments, message):
    (tmp_path / "cut.pth").write_bytes((tmp_path / "model.pth").read_bytes()[:5000])
    (tmp_path / "notes.txt").write_text("epoch 1: loss 0.3")
    (tmp_path / "empty").mkdir()
    assert_refused(run_cli("convert", *arguments), message, tmp_path)


@pytest.mark.parametrize(
    "name", ["u.onnx", "u.ONNX", "u.pt2", "u.npz", "u.h5", "u.pth.gz", "u.tar"]
)
def test_export_refuses_a_name_that_promises_another_format(tmp_path, name):
    result = run_cli("export", tmp_path / "model", "-o", tmp_path / name)
    assert_refused(result, "PyTorch state dict", tmp_path)
    assert not list(tmp_path.iterdir())


@needs_torch
def test_nothing_is_written_if_the_result_differs(tmp_path, monkeypatch, state):
    from jaxseg.converters.families.milesial import MilesialUNet

    forward = MilesialUNet.forward
    monkeypatch.setattr(MilesialUNet, "forward", lambda self, x: forward(self, x.flip(1)))
    assert_refused(run_cli("convert", "model.pth"), "differs from PyTorch", tmp_path)


@pytest.mark.parametrize(
    "command", [["convert"], ["export", "-o", "back.pth"], ["predict", "model.pth"]]
)
def test_without_torch_the_message_names_the_extra(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "model.pth").touch()
    assert_refused(run_cli(*command, "model.pth"), "pip install 'jaxseg[convert]'", tmp_path)
