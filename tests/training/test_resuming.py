"""Which calls of `fit` may resume a run, and what happens to a checkpoint that cannot be read."""

import errno
import functools
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxseg
from jaxseg import layers
from jaxseg._utils import private_orbax
from jaxseg.errors import JaxsegError
from jaxseg.models.layers import UNDRAWN
from jaxseg.training.runs import fingerprint
from tests.helpers import randomise, small_unet
from tests.training.helpers import Own, batch, tensors, worst

BATCHES = [batch(seed=seed) for seed in range(3)]
INVERTED = [(x, 1 - labels) for x, labels in BATCHES]


class Loader:
    """With a seed, each pass comes in another order. With `noise`, it has other pixels too."""

    def __init__(self, batches=BATCHES, seed=None, noise=0.0):
        self.batches = batches
        self.rng = None if seed is None else np.random.default_rng(seed)
        self.noise = noise

    def __iter__(self):
        if self.rng is None:
            return iter(self.batches)
        shuffled = [self.batches[i] for i in self.rng.permutation(len(self.batches))]
        return ((x + self.noise * self.rng.random(x.shape), y) for x, y in shuffled)


def fit(model=None, optimizer=None, batches=None, **options):
    options = {"steps": 2, "every": 1, "run": "run", "mesh": jax.devices()[:1]} | options
    batches = Loader() if batches is None else batches
    return jaxseg.fit(model or Own(), optimizer or optax.adam(0.03), batches, **options)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run = tmp_path_factory.mktemp("original")
    return run, fit(run=run)


@pytest.fixture
def history(original):
    """That of a finished run, which is now in `run`."""
    shutil.copytree(original[0], "run")
    return original[1]


def with_other_mean(model):
    model.norm.running_mean[...] += 5
    return model


def with_eps(model, norm):
    norm(model).eps = 0.1
    return model


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"model": randomise(Own(), seed=1)}, "the weights that it began from"),
        (lambda: {"model": with_other_mean(Own())}, "the weights that it began from"),
        (lambda: {"model": with_eps(Own(), lambda m: m.norm)}, "what the network computes"),
        (lambda: {"model": Own(dropout=0.5)}, "what the network computes"),
        (lambda: {"optimizer": optax.adam(0.031)}, "the optimiser or its rate"),
        (lambda: {"optimizer": optax.adam(0.03, b2=0.99)}, "the optimiser or its rate"),
        (lambda: {"loss": jaxseg.losses.dice}, "the loss"),
        (
            lambda: {"loss": functools.partial(jaxseg.losses.dice_cross_entropy, weights=[1, 2])},
            "the loss",
        ),
        (lambda: {"batches": Loader(INVERTED)}, "the batches"),
        (lambda: {"batches": Loader(INVERTED, seed=1)}, "the batches"),
        (lambda: {"batches": INVERTED}, "the batches"),
        (lambda: {"validation": BATCHES}, "having validation"),
    ],
)
def test_another_call_is_refused_and_keeps_its_weights(history, change, cause, steps):
    options = {"model": Own()} | change()
    before = tensors(options["model"])
    with pytest.raises(JaxsegError, match=f"differs in {cause}. Choose another folder"):
        fit(steps=steps, **options)
    np.testing.assert_equal(tensors(options["model"]), before)


def test_a_finished_run_gives_its_result_only_to_its_own_call(history):
    assert fit() == fit(batches=Loader(seed=3)) == fit(batches=iter(BATCHES)) == history
    with pytest.raises(JaxsegError, match="longer than this one"):
        fit(steps=1)
    with pytest.raises(JaxsegError, match="finished run that may be another"):
        fit(batches=iter(INVERTED))


class Dropping(Loader):
    """It knows its length, and leaves another batch out of each pass."""

    def __len__(self):
        return len(self.batches) - 1

    def __iter__(self):
        return itertools.islice(super().__iter__(), len(self))


def test_a_loader_that_drops_its_last_batch_is_known_again_and_one_that_grew_is_not():
    history = fit(batches=Dropping(seed=0))
    for seed in range(1, 7):
        assert fit(batches=Dropping(seed=seed)) == history
    with pytest.raises(JaxsegError, match="differs in the batches"):
        fit(batches=Dropping(BATCHES + INVERTED, seed=0))


def test_a_random_loader_or_an_upgrade_does_not_stop_a_run(history, caplog, monkeypatch):
    monkeypatch.setattr(fingerprint, "versions", lambda: "later")
    monkeypatch.setattr(fingerprint, "trace_digests", lambda f, *shapes: ["other"] * len(shapes))
    assert len(fit(batches=Loader(seed=1, noise=0.1), steps=3)) == 3
    assert "may be random" in caplog.text and "other versions" in caplog.text


@pytest.mark.parametrize("loader", [lambda: iter(BATCHES), lambda: Loader(seed=1, noise=0.1)])
def test_the_same_model_goes_on_from_an_interruption_between_checkpoints(loader):
    def interrupt(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    whole, model = Own(), Own()
    expected = fit(whole, batches=loader(), steps=3, run=None)
    fit(model, batches=loader(), steps=1)
    with pytest.raises(KeyboardInterrupt):
        fit(model, batches=loader(), steps=3, every=9, callbacks=interrupt)
    model(BATCHES[0][0])  # In train mode, this moves the running statistics.
    assert fit(model, batches=loader(), steps=3) == expected
    assert worst(tensors(model), tensors(whole)) == 0


def test_a_schedule_may_be_stretched_and_a_runs_own_model_goes_on(monkeypatch):
    def decaying(steps):
        return optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.1, steps))

    model = small_unet(1, widths=(4,))
    model.head = randomise(layers.Conv(4, 3, 1, rngs=UNDRAWN))
    fit(model, decaying(2))
    monkeypatch.setattr(fingerprint, "_left_in_models", set())
    with pytest.raises(JaxsegError, match="the optimiser"):
        fit(model, decaying(3))
    assert len(fit(jaxseg.load("run"), decaying(3), steps=3)) == 3
    assert jaxseg.load("run").classes == 3


def test_a_model_that_no_folder_holds_still_has_its_run(caplog):
    model, again = (
        with_eps(small_unet(1, widths=(4,)), lambda m: m.encoder[0].norm1) for _ in range(2)
    )
    assert fit(model) == fit(again) and worst(tensors(again), tensors(model)) == 0
    assert "no model folder" in caplog.text and not Path("run/model.jaxseg").exists()


def test_a_model_that_the_user_put_in_the_folder_of_their_own_modules_run_stays(history):
    jaxseg.save(small_unet(1, widths=(4,)), "run/model.jaxseg")
    fit(steps=3)
    assert jaxseg.load("run/model.jaxseg").in_channels == 1


@pytest.mark.slow
def test_another_process_on_another_mesh_knows_the_run(history):
    code = "from tests.training.test_resuming import *; fit(mesh=jax.devices()[:2])"
    root = str(Path(__file__).parents[2])
    environment = os.environ | {"PYTHONPATH": root, "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_a_checkpoint_that_the_disk_fails_to_give_is_left_as_it_is(history, monkeypatch):
    newest = Path("run/checkpoints/step-00000002")
    manifest = newest / "arrays" / "manifest.ocdbt"
    manifest.rename("manifest")
    manifest.symlink_to(manifest.name)  # Opening a link to itself fails, even for root.
    with pytest.raises(JaxsegError, match=r"step-00000002 .* left as it is"):
        fit(steps=3)
    Path("manifest").replace(manifest)

    def failing(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch, pytest.raises(JaxsegError, match="left as it is"):
        patch.setattr(private_orbax, "read_arrays", failing)
        fit(steps=3)
    assert fit() == history


def test_a_checkpoint_that_looks_damaged_outlasts_the_run(history):
    Path("run/checkpoints/step-00000002/progress.json").write_text("{")
    assert fit(steps=5)[:2] == history
    assert Path("run/checkpoints/damaged-1-step-00000002/progress.json").read_text() == "{"
