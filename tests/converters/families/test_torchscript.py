import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch import nn

import jaxseg
from jaxseg.converters.capture.torchscript import ScriptInterpreter
from jaxseg.converters.families.milesial import MilesialUNet
from tests.converters import networks
from tests.converters.networks import assert_exact, assert_same_bits, convert, rebuild
from tests.torch_helpers import calibrate

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Busy(nn.Module):
    """Loops, lists, dicts and arithmetic on sizes."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(2))
        self.norm = nn.InstanceNorm2d(3, affine=True)
        self.up = nn.ConvTranspose2d(3, 3, 2, 2)
        self.drop = nn.Dropout2d()

    def forward(self, x):
        skips = []
        for block in self.blocks:
            skips.append(x)
            x = F.max_pool2d(self.drop(F.leaky_relu(self.norm(block(x)))), 2)
        for i in range(len(skips)):
            skip, x = skips[-1 - i], self.up(x)
            rows, columns = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
            x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2]) + skip
        return {"aux": x.mean(dim=1), "out": x.float().softmax(1)}


def compiled(module, kind):
    if kind == "traced":
        return torch.jit.trace(module, networks.picture((3, 32, 48)), strict=False)
    script = torch.jit.script(module)
    return torch.jit.freeze(script) if kind == "frozen" else script


@pytest.mark.parametrize("kind", ["scripted", "traced", "frozen"])
@pytest.mark.parametrize("make", [networks.Small, Busy])
def test_the_interpreter_matches_torchscript(make, kind):
    script, x = compiled(calibrate(make(), (3, 32, 48)), kind), networks.picture((3, 23, 37))
    torch.testing.assert_close(ScriptInterpreter(script)(x), script(x), rtol=0, atol=0)
    assert_same_bits(ScriptInterpreter(script).state_dict(), script.state_dict())


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (networks.Small, "scripted"),
        (Busy, "traced"),
        pytest.param(networks.Small, "traced", marks=pytest.mark.slow),
        pytest.param(Busy, "scripted", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param(
            lambda: MilesialUNet(3, 2, [(4, 4)] * 3),
            "traced",
            marks=[pytest.mark.slow, pytest.mark.exhaustive],
        ),
    ],
)
def test_files_convert_for_any_size_and_export(tmp_path, make, kind):
    module = calibrate(make(), (3, 32, 48))
    compiled(module, kind).save(tmp_path / "model.pt")
    model = convert(tmp_path / "model.pt")
    assert model.source["family"] == "torchscript"
    assert_exact(model, (lambda x: module(x)["out"]) if make is Busy else module, (3, 23, 37))
    assert_same_bits(jaxseg.to_torch(model), module.state_dict())


def test_code_that_touches_files_needs_trust(tmp_path):
    class Writes(nn.Module):
        def __init__(self):
            super().__init__()
            self.path = str(tmp_path / "ran")

        def forward(self, x):
            torch.save(x, self.path)
            return x

    torch.jit.script(Writes()).save(tmp_path / "model.pt")
    with pytest.raises(jaxseg.JaxsegError, match="--trust"):
        convert(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_weights_load_into_a_named_class(tmp_path):
    torch.jit.script(module := networks.small()).save(tmp_path / "model.pt")
    family, network = rebuild(tmp_path / "model.pt", model="tests.converters.networks:Small")
    assert family == "custom"
    networks.assert_same_outputs(network.modules[0], module)
