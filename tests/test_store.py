"""The model folder: round trips, released formats, and damage."""

import json
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxseg
from jaxseg import JaxsegError, store
from jaxseg.models.ensemble import Ensemble
from jaxseg.models.weights import named_weights
from jaxseg.recipe import Recipe
from tests.fuzzing import corruptions, mutations
from tests.helpers import error, picture, small_unet

FIXTURES = Path(__file__).parent / "fixtures" / "models"


def arrays(model):
    return {name: np.asarray(variable[...]) for name, variable in named_weights(model).items()}


def test_a_model_comes_back_whole(tmp_path):
    model = Ensemble([small_unet(seed=seed, up="linear", norm="group") for seed in (0, 1)])
    model.recipe, model.source = Recipe(flips=(0,)), {"file": "é.pth"}
    jaxseg.save(model, tmp_path / "m.jaxseg")
    loaded = jaxseg.load(tmp_path / "m.jaxseg")
    np.testing.assert_equal(arrays(loaded), arrays(model))
    assert (loaded.recipe, loaded.source) == (model.recipe, model.source)
    assert loaded.members[1].config == model.members[1].config


def test_orbax_itself_reads_the_weights():
    import orbax.checkpoint as ocp

    tree = ocp.PyTreeCheckpointer().restore((FIXTURES / "v1-unet.jaxseg/weights").resolve())
    np.testing.assert_equal(dict(tree["fold0"]), arrays(jaxseg.load(FIXTURES / "v1-unet.jaxseg")))


@pytest.mark.parametrize(
    ("version", "kind"), [(1, "unet"), *((n + 1, "graph") for n in range(store.FORMAT_VERSION))]
)
def test_every_format_version_gives_pytorchs_logits(version, kind):
    """The fixtures were written by their version, and the logits beside them by PyTorch."""
    model = jaxseg.load(FIXTURES / f"v{version}-{kind}.jaxseg")
    expected = np.load(FIXTURES / f"v{version}-{kind}.npz")
    predictor = jaxseg.Predictor(model, jaxseg.make_mesh(height=2, width=2))
    assert error(predictor.logits(expected["x"]), expected["eval"]) <= 1e-5
    model.train()
    assert error(nnx.jit(lambda m, x: m(x))(model, expected["x"]), expected["train"]) <= 1e-5


def test_nothing_is_replaced_unless_asked(tmp_path):
    jaxseg.save(small_unet(classes=2), tmp_path / "m")
    with pytest.raises(JaxsegError, match="already exists"):
        jaxseg.save(small_unet(classes=3), tmp_path / "m")
    jaxseg.save(small_unet(classes=4), tmp_path / "m", overwrite=True)
    assert jaxseg.load(tmp_path / "m").classes == 4
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_users_module_is_refused_by_name(tmp_path):
    with pytest.raises(JaxsegError, match="Cannot save Linear"):
        jaxseg.save(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), tmp_path / "m")


def copied(tmp_path, kind):
    return Path(shutil.copytree(FIXTURES / f"v1-{kind}.jaxseg", tmp_path / kind))


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    path = copied(tmp_path, "unet") / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    with pytest.raises(JaxsegError, match="Upgrade jaxseg"):
        jaxseg.load(path.parent)


def test_damaged_weights_are_never_used(tmp_path):
    folder = copied(tmp_path, "graph")
    good, refused = arrays(jaxseg.load(folder)), 0
    for path in sorted(p for p in (folder / "weights").rglob("*") if p.is_file()):
        original = path.read_bytes()
        for damaged in corruptions(original or b" ", 3):
            path.write_bytes(damaged)
            try:
                np.testing.assert_equal(arrays(jaxseg.load(folder)), good)
            except JaxsegError as problem:
                refused += "damaged" in str(problem)
        path.write_bytes(original)
    assert refused >= 3


@pytest.mark.parametrize(
    ("kind", "name"), [("unet", "manifest"), ("graph", "manifest"), ("graph", "graph")]
)
@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_fuzzed_files_give_only_clear_errors(tmp_path, kind, name, count):
    folder = copied(tmp_path, kind)
    path, manifest = folder / f"{name}.json", json.loads((folder / "manifest.json").read_text())
    texts = [json.dumps(data).encode() for data in mutations(json.loads(path.read_text()), count)]
    refused = 0
    for text in [*texts, *corruptions(path.read_bytes(), count // 4)]:
        path.write_bytes(text)
        if name == "graph":  # Past the checksum, as a file that was edited on purpose would be.
            (folder / "manifest.json").write_text(
                json.dumps({**manifest, "graph": zlib.crc32(text)})
            )
        try:
            model = jaxseg.load(folder)
            if name == "graph":
                x = picture((2, *model.fit_size((9, 11)), 3))
                jax.eval_shape(model, x)
        except JaxsegError:
            refused += 1
    assert refused > count // 4
