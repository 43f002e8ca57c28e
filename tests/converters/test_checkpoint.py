import io
import pickle
import zipfile

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import safetensors.torch

from jaxseg import JaxsegError
from jaxseg.converters.loading import checkpoint
from tests.converters import networks
from tests.converters.networks import Touch, assert_same_bits, rebuild, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

WRITERS = {
    "zip": lambda module, path: torch.save(module.state_dict(), path),
    "legacy": lambda module, path: torch.save(
        module.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "safetensors": lambda module, path: safetensors.torch.save_file(module.state_dict(), path),
    "torchscript": lambda module, path: torch.jit.script(module).save(path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_cut_anywhere_is_called_damaged(tmp_path, kind):
    path = tmp_path / "model.pt"
    WRITERS[kind](networks.small(), path)
    data = path.read_bytes()
    for length in [0, 1, len(data) - 1, *np.random.default_rng(0).integers(len(data), size=40)]:
        path.write_bytes(data[:length])
        with pytest.raises(JaxsegError, match=r"truncated or damaged|not a PyTorch checkpoint"):
            rebuild(path)


def zipped():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("x.npy", "")
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html><html>", "not a PyTorch checkpoint"),
        (b"\x89HDF\r\n\x1a\n" + bytes(64), "not a PyTorch checkpoint"),
        (pickle.dumps({"a": 1}, 2), "not a PyTorch checkpoint"),
        (pickle.dumps({"a": 1}), "not a PyTorch checkpoint"),
        (zipped(), "unpack it first"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_foreign_files(tmp_path, data, message):
    (tmp_path / "model.pth").write_bytes(data)
    with pytest.raises(JaxsegError, match=message):
        rebuild(tmp_path / "model.pth")


@pytest.mark.parametrize("contents", [torch.ones(3), {"epoch": 3}, [1, 2], {}])
def test_a_file_with_no_weights(tmp_path, contents):
    with pytest.raises(JaxsegError, match="holds no model weights"):
        rebuild(saved(tmp_path, contents))


@pytest.mark.parametrize("zip_format", [False, True])
@pytest.mark.parametrize("trust", [False, True])
def test_objects_beside_the_weights_are_never_run(tmp_path, trust, zip_format):
    state = networks.small().state_dict()
    contents = {"hook": Touch(tmp_path / "ran"), "best": np.float32(1), "state_dict": state}
    path = saved(tmp_path, contents, _use_new_zipfile_serialization=zip_format)
    stored = checkpoint.read(path, trust=trust)
    assert_same_bits(stored.state_dicts[0].tensors, state)
    assert stored.skipped == ("shutil.copyfile",)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zip_format", [False, True])
def test_a_pickle_runs_only_with_trust(tmp_path, zip_format):
    contents = {"hook": Touch(tmp_path / "ran"), "model": networks.small()}
    path = saved(tmp_path, contents, _use_new_zipfile_serialization=zip_format)
    with pytest.raises(JaxsegError, match="--trust"):
        rebuild(path)
    assert not (tmp_path / "ran").exists()
    family, network = rebuild(path, trust=True)
    assert family == "pickled"
    networks.assert_same_outputs(network.modules[0], contents["model"])
    assert (tmp_path / "ran").exists()
