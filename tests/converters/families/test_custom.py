import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import safetensors.torch

from jaxseg import JaxsegError
from tests.converters import networks
from tests.converters.networks import assert_same_bits, assert_same_outputs, rebuild, saved

FILE = f"{networks.__file__}:Small"
MODULE = "tests.converters.networks:Small"


@pytest.mark.parametrize("spec", [FILE, MODULE, "tests.converters.networks:small"])
def test_class_or_factory_with_arguments(tmp_path, spec):
    module = networks.small(classes=3)
    module.head.bias.data += 1
    state = {f"model.module.{name}": tensor for name, tensor in module.state_dict().items()}
    path = saved(tmp_path, {"state_dict": state})
    family, network = rebuild(path, model=spec, model_args={"classes": 3})
    assert family == "custom"
    assert_same_outputs(network.modules[0], module)


@pytest.mark.parametrize(
    "home",
    [".parts", "..nets.parts", "project_x.nets.parts"],
)
def test_a_file_in_a_package_finds_its_neighbours(tmp_path, home):
    folder = tmp_path / "project_x" / "nets"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (folder / "parts.py").write_text("from torch.nn import Conv2d as Layer")
    (folder / "net.py").write_text(f"from {home} import Layer\nnet = Layer(3, 2, 1)")
    state, before = torch.nn.Conv2d(3, 2, 1).state_dict(), list(sys.path)
    network = rebuild(saved(tmp_path, state), model=f"{folder}/net.py:net")[1]
    assert_same_bits(network.modules[0].state_dict(), state)
    assert sys.path == before


def test_safetensors_with_a_shared_tensor_stored_once(tmp_path):
    code = "import torch\nlayer = torch.nn.Conv2d(3, 3, 1)\nnet = torch.nn.Sequential(layer, layer)"
    (tmp_path / "tied.py").write_text(code)
    module = torch.nn.Sequential(*[torch.nn.Conv2d(3, 3, 1)] * 2)
    safetensors.torch.save_model(module, str(tmp_path / "model.safetensors"))
    network = rebuild(tmp_path / "model.safetensors", model=f"{tmp_path}/tied.py:net")[1]
    assert_same_bits(network.stored[0], module.state_dict())


def test_a_pickle_from_a_script_finds_its_class_through_model(tmp_path, monkeypatch):
    monkeypatch.setattr(networks.Small, "__module__", "__main__")
    with monkeypatch.context() as patch:
        patch.setattr("__main__.Small", networks.Small, raising=False)
        path = saved(tmp_path, module := networks.small())
    with pytest.raises(JaxsegError, match=r"--model FILE\.py:Small"):
        rebuild(path, trust=True)
    assert_same_outputs(rebuild(path, trust=True, model=FILE)[1].modules[0], module)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"jaxseg convert \S+ --model FILE.py:CLASS"),
        ({"model": "Small"}, "Write FILE.py:NAME"),
        ({"model": "absent.py:Small"}, "does not exist"),
        ({"model": "jaxseg_absent:Small"}, "Cannot import"),
        ({"model": f"{networks.__file__}:Big"}, "Its models are: Small"),
        ({"model": MODULE, "model_args": {"depth": 3}}, "Cannot build Small.*depth"),
        ({"model": MODULE, "model_args": {"classes": 5}}, "Wrong shape: head.weight"),
        ({"model": "pathlib:Path"}, f"gives {type(Path()).__name__}, not a torch.nn.Module"),
    ],
)
def test_mistakes(tmp_path, options, message):
    with pytest.raises(JaxsegError, match=message):
        rebuild(saved(tmp_path, networks.small().state_dict()), **options)
