import io
import json
import zipfile

import pytest

torch = pytest.importorskip("torch")

import jax

import jaxseg
from tests.converters import networks
from tests.converters.networks import assert_exact, assert_same_bits, convert, rebuild
from tests.helpers import error, picture
from tests.torch_helpers import run


def write(path, module, *, dynamic, batch=2):
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO) if dynamic else None
    example = (torch.rand(batch, 3, 32, 48),)
    torch.export.save(torch.export.export(module, example, dynamic_shapes=(axes,)), path)
    return path


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    return write(tmp_path_factory.mktemp("pt2") / "model.pt2", networks.small(), dynamic=True)


def test_a_dynamic_program_runs_at_other_sizes(dynamic):
    model, module = convert(dynamic), networks.small()
    assert model.source["checked"]["size"] != [32, 48]
    assert_exact(model, module, (3, 23, 37))
    exported = jaxseg.to_torch(model)
    assert_same_bits({name: exported[name] for name in module.state_dict()}, module.state_dict())
    module.load_state_dict(exported)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_fixed_program_runs_at_its_own_size_in_any_batch(tmp_path, batch):
    module = networks.small()
    model = convert(write(tmp_path / "model.pt2", module, dynamic=False, batch=batch))
    assert model.source["checked"]["size"] == [32, 48]
    x = picture((3, 32, 48, 3))
    assert error(jaxseg.Predictor(model, jax.devices()[:1]).logits(x), run(module, x)) <= 1e-4


def edited(original, path, suffix, change):
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, change(data) if name.endswith(suffix) else data)
        if not any(name.endswith(suffix) for name in old.namelist()):
            new.writestr(f"model/{suffix}", b"")
    return path


@pytest.mark.parametrize(
    "where", ["sample", "weights", "expression", "guard", "target", "name", "container", "binary"]
)
def test_anything_that_loading_would_run_needs_trust(tmp_path, dynamic, where):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    torch.save((networks.Touch(tmp_path / "ran"),), sample := io.BytesIO())

    def swap(old, new):
        return lambda data: data.replace(old, new)

    def guard(data):
        return json.dumps({**json.loads(data), "guards_code": [code.decode()]})

    suffix, change = {
        "sample": ("model.pt", lambda data: sample.getvalue()),
        "weights": ("weights_config.json", swap(b'pickle": false', b'pickle": true')),
        "expression": ("model.json", swap(b'"expr_str": "', b'"expr_str": "' + code + b" and ")),
        "guard": ("model.json", guard),
        "target": ("model.json", swap(b"torch.ops.aten.relu.default", b"torch.load")),
        "name": ("model.json", swap(b'"relu"', b'"' + code + b'"')),
        "container": ("model.json", swap(b"builtins.dict", b"collections.defaultdict")),
        "binary": ("data/aotinductor/model/model.so", None),
    }[where]
    with pytest.raises(jaxseg.JaxsegError, match="--trust"):
        rebuild(edited(dynamic, tmp_path / "model.pt2", suffix, change))
    assert not (tmp_path / "ran").exists()
