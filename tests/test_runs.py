"""Runs in the real world: other inputs under the same name, failures, signals and full disks."""

import functools
import json
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import tifffile
from PIL import Image

import jaxseg
from jaxseg import cli
from jaxseg._utils import atomic, private_orbax, signals
from jaxseg.engine import memory as budget
from jaxseg.errors import JaxsegError, notice
from jaxseg.training.trainer import Trainer
from tests.helpers import picture, run_cli, small_unet
from tests.inference.helpers import storing, stream_small_images
from tests.training.helpers import Own, batch, tensors, worst, write_pairs

resource = pytest.importorskip("resource")
FIXTURES = Path(__file__).parent / "fixtures"
PHOTO = (picture((1, 300, 270, 1))[0, ..., 0] * 50 + 128).clip(0, 255).astype(np.uint8)
BATCHES = [batch(seed=seed) for seed in range(3)]
DATA = "--images images --masks masks"
TRAIN = f"train model.jaxseg {DATA} -o run --devices 1 --steps 2 --validation 0"
PREDICT = "predict model.jaxseg --devices 1 --mean 0.5 --std 0.1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stream_small_images(monkeypatch)
    save(small_unet(1, widths=(4,)))
    write_pairs(tmp_path)
    Image.fromarray(PHOTO).save("photo.png")
    tifffile.imwrite("slide.tif", PHOTO, tile=(64, 64))


def save(model):
    jaxseg.save(model, "model.jaxseg", overwrite=True)


def run(words):
    return run_cli(*words.split())


def fit(model, batches=BATCHES, **options):
    return jaxseg.fit(model, optax.adam(0.03), batches, mesh=jax.devices()[:1], **options)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def room_for(nbytes):
    """No file may grow beyond this, which libraries meet as they do a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


# A run is identified by what decides its result.


def test_a_stream_is_not_resumed_by_another_network_with_the_same_weights():
    words = f"{PREDICT} slide.tif --window 128x128"
    with storing(stop_at=1):
        assert run(f"{words} -o mask.tif").code
    assert Path(".mask.tif.jaxseg-partial").exists()
    save(small_unet(1, widths=(4,), activation="elu"))
    assert "Resuming" not in run(f"{words} -o mask.tif").err
    assert run(f"{words} -o clean.npy").code == 0
    assert (tifffile.imread("mask.tif") != np.load("clean.npy")).mean() < 1e-4


def test_training_resumes_only_with_the_same_files_and_network():
    assert run(TRAIN).code == 0
    for name, cause in (("masks/2.png", "masks' contents"), ("images/2.png", "images' contents")):
        original = Path(name).read_bytes()
        Image.fromarray(255 - np.array(Image.open(name))).save(name)
        assert f"differs in the {cause}" in run(TRAIN).err
        Path(name).write_bytes(original)
    # Neither their times nor their place decides anything.
    shutil.copytree("images", "moved")
    again = run(f"{TRAIN} --images moved --accumulate 2")
    assert again.code == 0 and "goes on with --accumulate 2" in again.err
    save(small_unet(1, widths=(4,), activation="elu"))
    assert "differs in the network" in run(TRAIN).err


def test_a_released_run_of_the_command_resumes():
    """The fixture is TRAIN on its own files, as the first release ran it. Never remake it."""
    for name in ("images", "masks", "model.jaxseg"):
        shutil.rmtree(name)
    shutil.copytree(FIXTURES / "train-v1", ".", dirs_exist_ok=True)
    result = run(f"{TRAIN} --steps 3")
    assert result.code == 0 and "after step 2" in result.err, result.err


def test_the_digests_that_checkpoints_store_never_change():
    found = {path.stem: jaxseg.load(path).digest() for path in FIXTURES.glob("*/v1-*.jaxseg")}
    assert found == {"v1-graph": "3f9e2adc93cc7d9b", "v1-unet": "2d328ef943bc11cc"}


def test_fit_refuses_other_batches_than_those_that_it_has_used():
    fit(Own(), steps=2, run="run")
    (x, labels), first, second = BATCHES[2], *BATCHES[:2]
    with pytest.raises(JaxsegError, match="differs in the batches"):
        fit(Own(), [first, (second[0], 1 - second[1])], steps=3, run="run")
    assert len(fit(Own(), [first, second, (x, 1 - labels)], steps=2, run="run")) == 2


# Old outputs stay until all new ones are whole.


def test_a_failed_overwrite_keeps_every_old_output():
    for name in ("mask.png", "logits.npy", "file"):
        Path(name).write_text("old")
    before = contents()
    outputs = "-o mask.png --logits logits.npy --overlay file/overlay.png --overwrite"
    assert run(f"{PREDICT} photo.png {outputs}").code == 1
    assert contents() == before


@pytest.mark.slow
@pytest.mark.tiny
def test_a_run_is_replaced_only_once_the_new_one_has_a_checkpoint():
    assert run(f"{TRAIN} --every 1 --steps 3").code == 0
    before = contents()
    refusal = run(f"{TRAIN} --overwrite --memory 2KiB")
    assert refusal.code == 1 and contents() == before
    memory = re.search(r"fits with --memory (\S+B)", refusal.err)[1]
    assert run(f"{TRAIN} --overwrite --memory {memory}").code == 0
    assert [path.name for path in Path("run/checkpoints").glob("step-*")] == ["step-00000002"]


# Full disks.


@pytest.mark.parametrize(
    "name", ["l.npy", "l.tif", "l.zarr", "l.nii", "l.nii.gz", "l.nrrd", "l.mha", "o.png"]
)
def test_a_full_disk_is_one_line_that_names_the_output(name):
    if name.endswith(("nrrd", "mha")):
        pytest.importorskip("SimpleITK")
    before, flag = contents(), "--overlay" if name == "o.png" else "--logits"
    with room_for(30_000):
        result = run(f"{PREDICT} photo.png {flag} {name}")
    assert result.code == 1 and re.fullmatch(f"Error: Cannot write {name}: .*\n", result.err)
    assert contents() == before


def test_a_file_that_numpy_cuts_short_with_no_error_is_not_kept():
    with (
        room_for(200),
        pytest.raises(OSError, match="Cannot write"),
        atomic.atomic("a.npy") as path,
    ):
        np.save(path, np.zeros(100))
    assert not Path("a.npy").exists()


def test_a_full_disk_ends_a_folder_run_and_keeps_a_streams_work():
    with room_for(200):
        folder = run(f"{PREDICT} images -o out --logits out")
        stream = run(f"{PREDICT} slide.tif -o mask.tif")
    assert folder.code == 1 and folder.err.count("\n") == 1 and "out/0." in folder.err
    assert stream.code == 1 and stream.err.count("\n") == 1 and "mask.tif" in stream.err
    assert run(f"{PREDICT} slide.tif -o mask.tif").code == 0


def test_a_full_disk_names_the_model_or_the_checkpoint():
    with room_for(500), pytest.raises(OSError, match=r"Cannot write new\.jaxseg: File too large"):
        jaxseg.save(small_unet(), "new.jaxseg")
    with room_for(500), pytest.raises(JaxsegError, match=r"Cannot write .*step-00000001"):
        fit(Own(), steps=1, run="run")


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_a_full_disk_names_the_exported_file(name):
    pytest.importorskip("torch")
    shutil.copytree(FIXTURES / "models" / "v1-graph.jaxseg", "graph.jaxseg")
    with room_for(100):
        result = run(f"export graph.jaxseg -o {name}")
    assert result.code == 1 and f"Cannot write {name}: " in result.err and not Path(name).exists()


# Locks.


@pytest.mark.parametrize(
    ("words", "held"),
    [
        (TRAIN, (Path("run"), Path("run/.jaxseg-lock"))),
        (f"{PREDICT} images -o out", (Path("out/0.png"),)),
        (f"{PREDICT} slide.tif -o mask.tif", (Path(".mask.tif.jaxseg-partial"),)),
    ],
    ids=["training", "folder", "stream"],
)
def test_a_second_run_is_refused_while_the_first_lasts(words, held):
    with atomic.locked(*held):
        result = run(words)
    assert result.code == 1 and "Another run is writing" in result.err
    assert not list(Path().rglob("*.jaxseg-lock"))


# Signals.


@pytest.mark.parametrize(
    "method", ["train", pytest.param("validate", marks=[pytest.mark.slow, pytest.mark.tiny])]
)
def test_ctrl_c_saves_a_checkpoint_from_which_fit_goes_on_exactly(method, monkeypatch):
    options = {"steps": 6, "every": 4, "validation": BATCHES[:2], "monitor": "loss"}
    whole, resumed, real, calls = Own(0.3), Own(0.3), getattr(Trainer, method), []
    expected = fit(whole, **options)

    def signalled(*arguments, **options):
        calls.append(None)
        if len(calls) == (3 if method == "train" else 1):
            signal.raise_signal(signal.SIGINT)
        return real(*arguments, **options)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, method, signalled)
        fit(Own(0.3), run="run", **options)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    (saved,) = Path("run/checkpoints").glob("step-*/progress.json")
    assert json.loads(saved.read_text())["step"] == (3 if method == "train" else 4)
    assert fit(resumed, run="run", **options) == expected
    assert worst(tensors(resumed), tensors(whole)) == 0


@contextmanager
def started(*arguments):
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


# Native code that does not return to Python, as a compilation does not, while an output is open.
_BUSY = """
import hashlib, signal, sys
from jaxseg import cli
from jaxseg._utils import atomic

def busy():
    with atomic.atomic("photo.png", overwrite=True) as temporary:
        temporary.write_text("half")
        print("busy", file=sys.stderr, flush=True)
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**30)

signal.signal(signal.SIGINT, signal.default_int_handler)
cli.app = busy
cli.main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_command_at_once_and_leaves_nothing_half_written(number):
    before = contents()
    with started("-c", _BUSY) as process:
        assert process.stderr.readline() == "busy\n"
        time.sleep(0.1)
        process.send_signal(number)
        assert process.communicate(timeout=20)[1] == f"Stopped by {number.name}.\n"
    assert process.returncode == 128 + number and contents() == before


def test_on_the_command_line_a_signal_waits_only_for_work_that_it_would_lose():
    for has_unsaved_work in (False, True):
        state = signals._SignalState(True, True, lambda answer=has_unsaved_work: answer)
        assert state.defer(signal.SIGTERM) == has_unsaved_work
    state.received_at -= 1
    assert state.defer(signal.SIGTERM) and not state.defer(signal.SIGINT)


@pytest.mark.slow
def test_sigterm_saves_the_step_that_training_has_reached():
    with started("-m", "jaxseg", *f"{TRAIN} --steps 1000000 --every 97".split()) as process:
        next(line for line in process.stderr if line.startswith("Step"))
        time.sleep(2)
        process.terminate()
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in said
    rows = Path("run/metrics.csv").read_text().splitlines()
    newest = max(Path("run/checkpoints").glob("step-*"))
    assert newest.name == f"step-{len(rows) - 1:08}" and len(rows) > 98


# Labels, budgets, names and notices.


@pytest.mark.parametrize(
    "command", [TRAIN, f"evaluate model.jaxseg {DATA}"], ids=["train", "score"]
)
def test_masks_of_which_no_pixel_counts_are_refused(command):
    for path in Path("masks").iterdir():
        Image.new("L", (16, 12), 255).save(path)
    result = run(f"{command} --ignore 255")
    assert result.code == 1 and "No pixel" in result.err and not Path("run").exists()


def test_fit_refuses_labels_of_which_none_counts():
    x, labels = BATCHES[0]
    blank = [(x, np.full_like(labels, 7))]
    with pytest.raises(JaxsegError, match="No pixel counts in training"):
        fit(Own(), blank * 2, ignore=7, every=1, run="run")
    assert not list(Path("run").rglob("step-*"))
    with pytest.raises(JaxsegError, match="No pixel counts in training"):
        fit(Own(), blank, loss=functools.partial(jaxseg.losses.dice, ignore=7))
    with pytest.raises(JaxsegError, match="No pixel counts in validation"):
        fit(Own(), blank + BATCHES[:1], ignore=7, validation=blank)


def test_a_quoted_size_is_never_less_than_what_it_stands_for():
    for nbytes in np.exp(np.random.default_rng(0).uniform(7, 27, 2000)).astype(int).tolist():
        assert nbytes <= budget.parse_memory(budget.as_flag(nbytes)) <= 1.02 * nbytes


@pytest.mark.slow
@pytest.mark.tiny
@pytest.mark.parametrize("words", ["slide.tif -o mask.tif", "images/0.png --window 8x8"])
def test_the_budget_that_predict_quotes_works(words):
    memory = re.search(r"--memory (\S+B)", run(f"{PREDICT} {words} --memory 1KiB").err)[1]
    assert run(f"{PREDICT} {words} --memory {memory}").code == 0


def test_a_folder_that_gets_its_own_masks_does_not_have_them_segmented():
    Path("both").mkdir()
    for name in ("a.jpg", "b.jpg", "b.bmp"):
        Image.fromarray(PHOTO[:12, :16]).save(f"both/{name}")
    words = f"{PREDICT} both -o both --logits both"
    assert run(words).out.count("Wrote") == 3
    before, again = contents("both"), run(words)
    assert again.code == 0 and "Skipped 3 of 3" in again.err and contents("both") == before
    assert run(f"{words} --overwrite").out.count("Wrote") == 3
    # Now only its name says that a.png is a mask.
    Image.fromarray(PHOTO).save("both/a.png")
    for flags in ("", "--overwrite"):
        assert "a.png has the name of the mask of both/a.jpg" in run(f"{words} {flags}").err


def test_notices_and_warnings_are_plain_lines_even_after_a_model_is_saved(monkeypatch):
    def command():
        notice("Before.")
        private_orbax.write_arrays(Path("arrays").resolve(), {"set": {"a": np.ones(2)}})
        notice("After.")
        notice("After.")
        warnings.warn("A library's.", stacklevel=1)

    monkeypatch.setattr(cli, "app", command)
    monkeypatch.setattr("logging.root.handlers", [])
    assert run("").err == "Before.\nAfter.\nA library's.\n"


# Logits that are not finite.


@pytest.mark.parametrize(
    "words",
    [
        "photo.npy -o mask.png",
        "photo.npy -o mask.png --logits logits.npy --scale 0.5",
        "photo.npy -o mask.png --memory 1MiB",
        "photo.npy -o mask.png --window 128x128 --decision regions",
        "slide.tif -o mask.tif",
        "slide.tif -o mask.tif --window 128x128 --probabilities p.tif",
    ],
    ids=["devices decide", "host decides", "tiles", "windows", "streamed", "streamed windows"],
)
def test_logits_that_overflow_at_one_pixel_never_become_a_mask(words):
    """The pixel is finite as float32, but not as float16."""
    pixels = PHOTO / np.float32(255)
    pixels[211, 200] = 1e8
    tifffile.imwrite("slide.tif", pixels, tile=(64, 64))
    np.save("photo.npy", pixels)
    before = contents()
    result = run(f"{PREDICT} {words} --precision float16")
    assert result.code == 1 and "NaN or infinite outputs" in result.err
    assert contents() == before
