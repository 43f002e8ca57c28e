from pathlib import Path

import pytest

from jaxseg.errors import JaxsegError
from jaxseg.inference.tasks import plan_tasks
from jaxseg.recipe import Recipe


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "a/x.png",
        "a/X.JPG",
        "a/y.nii.gz",
        "a/.DS_Store",
        "a/._x.png",
        "a/notes.txt",
        "b/x.png",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()


def masks(*inputs, out=None, **others):
    outputs = {kind: path and Path(path) for kind, path in {"mask": out, **others}.items()}
    tasks = plan_tasks(list(map(Path, inputs)), outputs, Recipe(), False)
    return [path.as_posix() for task in tasks for path in task.outputs.values()]


def test_default_names():
    assert masks("a/X.JPG") == ["a/X_mask.png"]
    assert masks("b") == ["b_masks/x.png"]
    assert masks("a/y.nii.gz", "a/y.nii.gz", out="b") == ["b/y.nii.gz"]
    assert masks("b", out="o", logits="o", probabilities="o") == ["o/x.png", "o/x.npy", "o/x.tif"]


def test_two_inputs_never_share_an_output():
    assert masks("a", out="o") == ["o/X_JPG.png", "o/x_png.png", "o/y.nii.gz"]
    assert masks("a/x.png", "b/x.png", out="o") == ["o/a_x_png.png", "o/b_x_png.png"]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["b"], {"out": "b"}, "replace the input"),
        (["b"], {"out": "mask.png"}, "Name a folder"),
        (["b"], {"out": "o", "overlay": "o"}, "Both the mask"),
        (["b/x.png"], {"out": "a/x.png"}, "--overwrite"),
        (["b/x.png"], {"out": "mask.xyz"}, "End the name in"),
        (["c.png"], {}, "does not exist"),
        (["."], {}, "holds no images"),
    ],
)
def test_refusals(inputs, outputs, message):
    with pytest.raises(JaxsegError, match=message):
        masks(*inputs, **outputs)
