import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image as Pillow

import jaxseg
from jaxseg._utils import lazy_array
from jaxseg.inference import streaming
from jaxseg.inference.resume import PartialOutput
from jaxseg.io import Image
from jaxseg.recipe import Recipe
from tests.helpers import error, picture, run_cli, small_unet
from tests.inference.helpers import predict
from tests.io.files import read_zarr, write_zarr

SLIDE = (picture((1, 301, 530, 3))[0] * 50 + 128).clip(0, 255).astype(np.uint8)
CENTRED = "--mean 0.5 --std 0.2"


@pytest.fixture(autouse=True)
def slide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streaming, "STREAM_ABOVE", 1000)
    monkeypatch.setattr(streaming, "_BOX_VALUES", 1000)
    monkeypatch.setattr(lazy_array, "CHUNK_SHAPE", {2: (128, 128), 3: (128, 128, 128)})
    tifffile.imwrite("slide.tif", SLIDE, tile=(64, 64), compression="zlib")


@pytest.fixture
def model():
    jaxseg.save(small_unet(classes=3, widths=(4, 4)), "model.jaxseg")


def never_whole(monkeypatch):
    read = Image.read_samples
    monkeypatch.setattr(
        Image, "read_samples", lambda self, box: read(self, box or pytest.fail("read whole"))
    )


def assert_same_mask(found, expected):
    assert len(np.unique(expected)) > 1
    assert found.shape == expected.shape
    assert (found != expected).mean() < 1e-4  # Only ties between classes may fall otherwise.


@pytest.mark.parametrize(
    "flags",
    [
        "--clip 2%,98% --input-range 0%,100% --mean image --std image --label-values 0,9,300",
        f"--scale 0.7 {CENTRED}",
        f"--window 96x160 --flips 1 --scale 1.2 --channel-order bgr {CENTRED}",
    ],
    ids=["statistics", "scale", "windows"],
)
def test_a_streamed_tiff_has_the_whole_images_mask(model, monkeypatch, flags):
    predict(f"slide.tif -o whole.npy --overlay whole.png {flags}")
    never_whole(monkeypatch)
    predict(f"slide.tif -o mask.tif --overlay overlay.png {flags}")
    assert_same_mask(tifffile.imread("mask.tif"), np.load("whole.npy"))
    assert_same_mask(*(np.asarray(Pillow.open(name)) for name in ("overlay.png", "whole.png")))
    assert not list(Path().glob(".*"))


def test_zarr_with_probabilities_and_monais_order_of_axes(monkeypatch, tmp_path):
    network = small_unet(classes=3, widths=(4, 4))
    network.recipe = Recipe(picture_axes="xy")
    jaxseg.save(network, "model.jaxseg")
    write_zarr(
        tmp_path / "a.zarr",
        np.moveaxis(SLIDE, -1, 0),
        3,
        [1, 100, 100],
        dimension_names=list("cyx"),
    )
    predict(f"a.zarr -o whole.npy --probabilities p.npy {CENTRED}")
    never_whole(monkeypatch)
    predict(f"a.zarr -o mask.zarr --probabilities p.tif {CENTRED}")
    assert_same_mask(read_zarr(tmp_path / "mask.zarr"), np.load("whole.npy"))
    assert error(tifffile.imread("p.tif"), np.load("p.npy")) < 1e-5


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_a_stack(monkeypatch, spatial_dims):
    jaxseg.save(small_unet(1, 3, spatial_dims, widths=(4, 4), norm="instance"), "model.jaxseg")
    tifffile.imwrite("stack.tif", picture((1, 35, 20, 40, 1))[0, ..., 0], tile=(16, 16))
    predict("stack.tif -o whole.npy")
    never_whole(monkeypatch)
    predict("stack.tif -o mask.tif")
    assert_same_mask(tifffile.imread("mask.tif"), np.load("whole.npy"))


@pytest.mark.parametrize(
    ("rerun", "regions"), [("", 4), pytest.param("--overlap 0.1", 6, marks=pytest.mark.slow)]
)
def test_a_rerun_resumes_unless_the_settings_changed(model, monkeypatch, rerun, regions):
    flags, store, stored = f"--window 128x128 {CENTRED}", PartialOutput.__setitem__, []

    def interrupted_at_the_third(self, box, block):
        stored.append(box)
        if len(stored) == 3:
            raise KeyboardInterrupt
        store(self, box, block)

    monkeypatch.setattr(PartialOutput, "__setitem__", interrupted_at_the_third)
    assert run_cli(
        "predict", "model.jaxseg", *f"slide.tif -o mask.tif --devices 1 {flags}".split()
    ).code
    assert not Path("mask.tif").exists()
    result = predict(f"slide.tif -o mask.tif {flags} {rerun}")
    assert (len(stored) - 3, "Resuming" in result.err) == (regions, not rerun)
    predict(f"slide.tif -o whole.npy {flags} {rerun}")
    assert_same_mask(tifffile.imread("mask.tif"), np.load("whole.npy"))


def test_a_chunk_is_done_only_when_all_of_it_is_written(tmp_path):
    scratch = PartialOutput(tmp_path / "scratch", "key", (10, 10, 1), (4, 4), np.uint8)
    scratch[np.s_[2:10, 0:6]] = np.ones((8, 6, 1), np.uint8)
    assert scratch.has(np.s_[4:10, 0:4])
    assert not scratch.has(np.s_[0:4, 0:4])
    assert not scratch.has(np.s_[4:8, 4:8])


def test_a_bad_tile_leaves_nothing(model):
    floats = SLIDE.astype(np.float32)
    floats[-1, -1] = np.nan
    tifffile.imwrite("slide.tif", floats, tile=(64, 64), photometric="rgb")
    result = run_cli("predict", "model.jaxseg", "slide.tif", "--devices", 1, "--window", "128x128")
    assert (result.code, "NaN" in result.err) == (1, True)
    assert sorted(map(str, Path().iterdir())) == ["model.jaxseg", "slide.tif"]


_DIES = """
import os, signal
from jaxseg.cli import main
from jaxseg.inference.resume import PartialOutput

store = PartialOutput.__setitem__
PartialOutput.__setitem__ = lambda *given: (store(*given), os.kill(os.getpid(), signal.SIGKILL))
main()
"""


@pytest.mark.slow
def test_a_run_that_was_killed_resumes(model):
    tifffile.imwrite("slide.tif", np.tile(SLIDE, (10, 6, 1)), tile=(256, 256))
    words = f"slide.tif -o mask.tif --memory 64MiB {CENTRED}"
    command = [
        sys.executable,
        "-c",
        _DIES,
        "predict",
        "model.jaxseg",
        "--devices",
        "1",
        *words.split(),
    ]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert "Resuming" in predict(words).err
    predict(f"slide.tif -o whole.npy {CENTRED}")

    assert_same_mask(tifffile.imread("mask.tif"), np.load("whole.npy"))
