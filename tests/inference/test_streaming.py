import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from flax import nnx
from PIL import Image as Pillow

import jaxseg
from jaxseg.io import Image
from jaxseg.recipe import Normalize, Recipe
from tests.helpers import error, picture, run_cli, small_unet
from tests.inference.helpers import predict, predict_in_memory, storing, stream_small_images
from tests.io.files import read_zarr, write_zarr

SLIDE = (picture((1, 301, 530, 3))[0] * 50 + 128).clip(0, 255).astype(np.uint8)
CENTRED = "--mean 0.5 --std 0.2"


@pytest.fixture(autouse=True)
def slide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stream_small_images(monkeypatch)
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
        f"--flips 0,1 --average probabilities {CENTRED}",
    ],
    ids=["statistics", "scale", "windows", "flips"],
)
def test_a_streamed_tiff_has_the_whole_images_mask(model, monkeypatch, flags):
    predict_in_memory(f"slide.tif -o whole.npy --overlay whole.png {flags}")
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
    predict_in_memory(f"a.zarr -o whole.npy --probabilities p.npy {CENTRED}")
    never_whole(monkeypatch)
    predict(f"a.zarr -o mask.zarr --probabilities p.tif {CENTRED}")
    assert_same_mask(read_zarr(tmp_path / "mask.zarr"), np.load("whole.npy"))
    assert error(tifffile.imread("p.tif"), np.load("p.npy")) < 1e-5


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_a_stack(monkeypatch, spatial_dims):
    jaxseg.save(small_unet(1, 3, spatial_dims, widths=(4, 4), norm="instance"), "model.jaxseg")
    tifffile.imwrite("stack.tif", picture((1, 35, 20, 40, 1))[0, ..., 0], tile=(16, 16))
    predict_in_memory("stack.tif -o whole.npy")
    never_whole(monkeypatch)
    predict("stack.tif -o mask.tif")
    assert_same_mask(tifffile.imread("mask.tif"), np.load("whole.npy"))


def test_slices_that_are_too_large_are_each_streamed_in_tiles(monkeypatch):
    jaxseg.save(small_unet(1, 3, widths=(4,), norm="instance"), "model.jaxseg")
    tifffile.imwrite("stack.tif", picture((1, 5, 260, 300, 1))[0, ..., 0], tile=(64, 64))
    predict_in_memory("stack.tif -o whole.npy")
    with storing() as blocks:
        predict("stack.tif -o mask.tif")
    assert len(blocks) > 5 and {len(box) for box in blocks} == {2}
    assert_same_mask(tifffile.imread("mask.tif"), np.load("whole.npy"))


class Smaller(nnx.Module):
    """Its output lacks a border, or has half the resolution."""

    def __init__(self, **options):
        self.conv = nnx.Conv(3, 3, (5, 5), rngs=nnx.Rngs(0), **options)

    def __call__(self, x):
        return self.conv(x)


@pytest.mark.parametrize("options", [{"padding": "VALID"}, {"strides": 2}], ids=str)
@pytest.mark.parametrize("flips", [(), pytest.param((1,), marks=pytest.mark.slow)])
def test_a_network_whose_output_is_smaller_streams(options, flips):
    network = Smaller(**options)
    network.recipe = Recipe((Normalize(),), flips=flips)
    predictor = jaxseg.Predictor(network, jaxseg.make_mesh(height=1))
    jaxseg.save(network, "model.jaxseg", input_shape=(32, 32, 3))
    with storing() as blocks:
        predict("slide.tif -o mask.tif")
    assert len(blocks) > 2
    assert_same_mask(tifffile.imread("mask.tif"), predictor.segment(SLIDE))


def test_tiles_grow_beyond_their_usual_size_rather_than_be_mostly_overlap(model, monkeypatch):
    monkeypatch.setattr("jaxseg.inference.tiles._TILE_PIXELS", 2**10)
    with storing() as blocks:
        predict("slide.tif -o mask.tif")
    assert 1 < len(blocks) < SLIDE[..., 0].size / 2**10


def test_a_network_that_cannot_be_tiled_is_refused_an_image_that_the_host_cannot_hold(
    model, monkeypatch
):
    monkeypatch.setattr("jaxseg.inference.network.plan_tiles", lambda *_: None)
    assert "held in memory" in predict("slide.tif -o mask.tif").err
    monkeypatch.setattr("jaxseg.inference.network.host_memory", lambda: SLIDE.nbytes)
    result = run_cli("predict", "model.jaxseg", "slide.tif", "--devices", 1)
    assert result.code == 1 and "--window" in result.err


def interrupted(words, stop_at):
    with storing(stop_at):
        assert run_cli("predict", "model.jaxseg", "--devices", 1, *words.split()).code
    assert not Path("mask.tif").exists()


@pytest.mark.parametrize(
    "how",
    [pytest.param("--window 128x128", marks=[pytest.mark.slow, pytest.mark.tiny]), "--mean image"],
    ids=["windows", "tiles"],
)
def test_a_rerun_resumes_unless_the_job_or_the_pixels_changed(how):
    jaxseg.save(small_unet(classes=3, widths=(4, 4), norm="instance"), "model.jaxseg")
    words = f"slide.tif -o mask.tif {CENTRED} {how}"
    with storing() as every_block:
        predict(words)
    expected = tifffile.imread("mask.tif")
    Path("mask.tif").unlink()

    interrupted(words, len(every_block) - 2)
    with storing() as blocks:
        assert "Resuming" in predict(f"{words} --devices 2 --memory 1GiB").err
    assert blocks == every_block[-2:]
    assert_same_mask(tifffile.imread("mask.tif"), expected)
    Path("mask.tif").unlink()

    interrupted(words, len(every_block) - 2)
    tifffile.imwrite("slide.tif", np.vstack([255 - SLIDE[:9], SLIDE[9:]]), tile=(64, 64))
    assert "has changed" in predict(words).err
    predict_in_memory(f"{words} -o whole.npy")
    assert_same_mask(tifffile.imread("mask.tif"), np.load("whole.npy"))
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("is_gone", [True, False])
def test_a_block_that_is_lost_from_the_scratch_store_is_not_taken_for_background(model, is_gone):
    Pillow.fromarray(np.ones((30, 53), np.uint8)).save("tissue.png")
    words = f"slide.tif -o mask.tif --window 128x128 --within tissue.png {CENTRED}"
    interrupted(words, 2)
    block = next(Path(".mask.tif.jaxseg-partial").glob("*/*/c/0/0/0"))
    block.unlink() if is_gone else block.write_bytes(block.read_bytes()[:9])
    result = run_cli("predict", "model.jaxseg", "--devices", 1, *words.split())
    assert result.code == 1 and "is missing" in result.err and not Path("mask.tif").exists()
    assert "Resuming" not in predict(words).err


def test_a_mistake_in_a_rerun_does_not_cost_the_work_that_was_done(model):
    words = f"slide.tif -o mask.tif --window 128x128 {CENTRED}"
    interrupted(words, 2)
    assert run_cli("predict", "model.jaxseg", *words.split(), "--memory", "2KiB").code == 1
    assert "Resuming" in predict(words).err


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
from jaxseg.inference.scratch import BlockArray

store = BlockArray.__setitem__
BlockArray.__setitem__ = lambda *given: (store(*given), os.kill(os.getpid(), signal.SIGKILL))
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
    predict_in_memory(f"slide.tif -o whole.npy {CENTRED}")

    assert_same_mask(tifffile.imread("mask.tif"), np.load("whole.npy"))
