"""The package as users install it, in new environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.scratch import ROOT, fill

pytestmark = pytest.mark.slow
# The pins are for the oldest Python, which is where CI runs these tests.
PINS = ("-c", ROOT / "constraints.txt")


def run(*command, cwd=None):
    # Installing without bytecode is quick, and Python then compiles only what it imports.
    hidden = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "XLA_FLAGS")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "cudart_stub" not in done.stderr  # An idle CUDA plugin is kept quiet.
    return done.stdout


def pip(*arguments):
    return run(sys.executable, "-m", "pip", "--quiet", *arguments)


class Environment:
    def __init__(self, folder, *requirement):
        venv.create(folder, symlinks=True)
        self.python, self.jaxseg = folder / "bin" / "python", folder / "bin" / "jaxseg"
        pip("--python", self.python, "install", "--no-compile", *PINS, *requirement)
        (self.packages,) = folder.glob("lib/python*/site-packages")

    def finds(self, module):
        code = (
            f"import importlib.util as u; s = u.find_spec({module!r}); print(s.origin if s else '')"
        )
        return run(self.python, "-I", "-c", code).strip()

    def borrow_packages(self):
        """Reach torch, and whatever else is missing, in this environment: it is 5 GB to install."""
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        for module in ("jaxseg", "jaxseg.converters"):
            assert Path(self.finds(module)).is_relative_to(self.packages)

    def assert_predicts(self, model, folder, expected):
        outputs = ("-o", "mask.png", "--logits", "logits.npy", "--overwrite")
        run(self.jaxseg, "predict", model, "photo.png", *outputs, "--devices", "2", cwd=folder)
        assert np.abs(np.load(folder / "logits.npy") - expected).max() < 1e-4 * expected.max()
        assert (
            np.mean((np.array(Image.open(folder / "mask.png")) > 0) == expected.argmax(-1)) > 0.999
        )

    def assert_converts(self, folder, expected):
        run(self.jaxseg, "convert", "model.pth", "-o", "new.jaxseg", cwd=folder)
        self.assert_predicts("new.jaxseg", folder, expected)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository of the files that git does not ignore, so that nothing built here helps."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in ("init", "add .", "commit --no-gpg-sign -m copy"):
        run(*git, *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "-w", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_module_and_nothing_else(repository, wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {"jaxseg/py.typed"}
    for source, home in (("jaxseg", "jaxseg"), ("converters", "jaxseg/converters")):
        files = (repository / source).rglob("*.py")
        expected |= {f"{home}/{file.relative_to(repository / source).as_posix()}" for file in files}
    assert names == expected


@pytest.mark.exhaustive
def test_the_wheel_predicts_and_trains_without_torch_and_converts_with_it(wheel, tmp_path):
    folder = tmp_path / "work"
    expected = fill(folder)
    new = Environment(tmp_path / "venv", wheel)
    assert not new.finds("torch") and not new.finds("converters")
    new.assert_predicts("model.jaxseg", folder, expected)

    data = ("--images", "images", "--masks", "masks")
    run(new.jaxseg, "train", "model.jaxseg", *data, "-o", "run", "--steps", "2", cwd=folder)
    trained = next((folder / "run").rglob("manifest.json")).parent
    run(new.jaxseg, "predict", trained, "photo.png", "--logits", "trained.npy", cwd=folder)
    assert np.abs(np.load(folder / "trained.npy") - np.load(folder / "logits.npy")).max() > 0

    with pytest.raises(AssertionError, match=r"pip install 'jaxseg\[convert\]'"):
        run(new.jaxseg, "convert", "model.pth", "-o", "new.jaxseg", cwd=folder)
    new.borrow_packages()
    new.assert_converts(folder, expected)


@pytest.mark.exhaustive
def test_an_install_from_git_converts_and_predicts(repository, tmp_path):
    expected = fill(tmp_path / "work")
    new = Environment(tmp_path / "venv", "--no-deps", f"git+{repository.as_uri()}")
    new.borrow_packages()
    new.assert_converts(tmp_path / "work", expected)


@pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA packages are for Linux")
@pytest.mark.parametrize(
    ("extras", "cuda", "cudnn"),
    [
        pytest.param("cuda", 12, "9.", marks=pytest.mark.exhaustive),
        pytest.param("cuda13,convert", 13, "9.", marks=pytest.mark.exhaustive),
        ("pascal", 12, "9.10."),
    ],
)
def test_the_gpu_extras_resolve(wheel, extras, cuda, cudnn):
    # fast-deps reads each wheel's metadata without downloading the gigabytes around it.
    flags = ("--dry-run", "--ignore-installed", "--use-feature=fast-deps", "--report", "-")
    report = json.loads(pip("install", *flags, *PINS, f"{wheel}[{extras}]"))
    found = [item["metadata"] for item in report["install"]]
    versions = {item["name"].replace("_", "-"): item["version"] for item in found}
    assert versions[f"jax-cuda{cuda}-plugin"] == versions["jaxlib"]
    assert [name for name in versions if name.startswith("nvidia-cudnn-cu")] == [
        f"nvidia-cudnn-cu{cuda}"
    ]
    assert versions[f"nvidia-cudnn-cu{cuda}"].startswith(cudnn)
