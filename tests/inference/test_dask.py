"""`predict --scheduler`, and Dask arrays. Every cluster here listens on loopback alone."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image as Pillow

distributed = pytest.importorskip("distributed")

import dask.array

import jaxseg
from jaxseg import recipe as r
from jaxseg.inference.cluster import dask_arrays
from jaxseg.recipe.components import Largest
from tests.helpers import error, picture, run_cli, small_unet
from tests.inference.helpers import predict, predict_in_memory, stream_small_images
from tests.io.files import read_zarr, write_zarr
from tests.io.servers import dead_address, moto_endpoint, s3, web  # noqa: F401

IMAGE = picture((1, 150, 170, 1))[0, ..., 0]


def local_cluster(**options):
    return distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        memory_limit=0,
        **options,
    )


@pytest.fixture(scope="module")
def threads():
    """Its workers share this process, but all that they are given is pickled even so."""
    with local_cluster(processes=False) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_with(norm="batch", dims=2, **recipe):
    model = small_unet(1, 3, dims, widths=(4,), norm=norm)
    model.recipe = r.Recipe(**recipe)
    return model


CROPPED = r.Crop("above", 3.0), r.Clip(1, 99, percentiles=True), r.Resample((1.3,))
RECIPES = {
    "tiles": {"norm": "instance", "steps": (r.Normalize(),)},
    "windows": {"steps": CROPPED, "window": r.Window((24, 24)), "largest": (Largest(count=9),)},
}


@pytest.mark.parametrize("name", RECIPES)
def test_workers_share_an_image(name, threads, monkeypatch):
    jaxseg.save(model_with(**RECIPES[name]), "model.jaxseg")
    write_zarr(Path("a.zarr").absolute(), IMAGE, chunks=[32, 32])
    predict_in_memory("a.zarr -o whole.npy --objects whole.csv")
    stream_small_images(monkeypatch, tile_pixels=2**13)
    result = predict(f"a.zarr -o mask.zarr --objects objects.csv --scheduler {threads}")
    assert len(np.unique(np.load("whole.npy"))) > 1
    np.testing.assert_array_equal(read_zarr(Path("mask.zarr").absolute()), np.load("whole.npy"))
    assert Path("objects.csv").read_text() == Path("whole.csv").read_text()
    assert result.out == "Wrote mask.zarr, objects.csv\n" and not list(Path().glob(".*"))


def test_a_folders_images_spread_over_the_workers(threads, monkeypatch):
    jaxseg.save(model_with(), "model.jaxseg")
    Path("images").mkdir()
    for number in range(3):
        pixels = (IMAGE[number : number + 20, :30] * 9000 + 30000).astype(np.uint16)
        Pillow.fromarray(pixels).save(f"images/{number}.png")
    tifffile.imwrite("images/large.tif", IMAGE, tile=(32, 32))
    predict("images -o alone")
    Path("images/bad.png").write_text("not a picture")
    stream_small_images(monkeypatch)
    words = (
        "predict",
        "model.jaxseg",
        "images",
        "-o",
        "masks",
        "--scheduler",
        threads,
        "--devices",
        1,
    )
    result = run_cli(*words)
    assert result.code == 1 and "1 of 5 images failed" in result.err
    assert "Scaling 16-bit pixels" in result.err
    for name in ("0.png", "1.png", "2.png", "large.tif"):
        np.testing.assert_array_equal(Pillow.open(f"masks/{name}"), Pillow.open(f"alone/{name}"))
    Path("images/bad.png").unlink()
    assert "Skipped 4 of 4" in predict("images -o masks").err


def test_a_refused_chunk_is_one_line_without_the_signature(threads, web, caplog):  # noqa: F811
    jaxseg.save(model_with(), "model.jaxseg")
    write_zarr(web.root / "a.zarr", IMAGE, chunks=[32, 32])
    web.fail("/c/4/4", 403)
    url = f"{web.url}/a.zarr?signature=dummy-secret"
    result = run_cli("predict", "model.jaxseg", url, "-o", "mask.zarr", "--scheduler", threads)
    assert result.code == 1 and "access was refused" in result.err
    assert "dummy-secret" not in result.err + caplog.text and not Path("mask.zarr").exists()


def test_a_scheduler_that_is_not_there():
    jaxseg.save(model_with(), "model.jaxseg")
    np.save("a.npy", IMAGE)
    with dead_address() as address, dask.config.set({"distributed.comm.timeouts.connect": 0.1}):
        result = run_cli("predict", "model.jaxseg", "a.npy", "--scheduler", "tcp" + address[4:])
    assert result.code == 1 and "Cannot reach a Dask scheduler" in result.err


def test_a_dask_arrays_mask_is_computed_only_where_it_is_asked_for(monkeypatch):
    predictor = jaxseg.Predictor(model_with(), jaxseg.make_mesh(height=1))
    expected = predictor.segment(IMAGE)
    stream_small_images(monkeypatch, tile_pixels=2**12)
    read = set()

    def noted(chunk, block_id=None):
        read.add(block_id)
        return chunk

    image = dask.array.from_array(IMAGE, 25).map_blocks(noted, meta=IMAGE[:0, :0])
    mask = predictor.segment(image)
    assert isinstance(mask, dask.array.Array) and mask.dtype == expected.dtype and len(read) <= 1
    np.testing.assert_array_equal(mask[30:2:-3, 7].compute(), expected[30:2:-3, 7])
    assert len(read) < image.npartitions / 3
    np.testing.assert_array_equal(mask.compute(), expected)


@pytest.mark.parametrize("as_array", [np.asarray, dask.array.from_array])
def test_axes_tell_a_2d_model_which_axis_of_an_array_is_depth(as_array):
    predictor = jaxseg.Predictor(model_with(), jaxseg.make_mesh(height=1))
    volume = IMAGE[:, :20].reshape(6, 25, 20)
    with pytest.raises(ValueError, match="in Python, axes"):
        predictor.segment(as_array(volume))
    expected = np.stack([predictor.segment(plane) for plane in volume], -1)
    mask = predictor.segment(as_array(np.moveaxis(volume, 0, -1)), axes="YXZ")
    np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize("name", RECIPES)
def test_a_dask_array_that_a_cluster_holds(name, threads, monkeypatch):
    predictor = jaxseg.Predictor(model_with(**RECIPES[name]), jaxseg.make_mesh(height=1))
    expected = predictor.segment(IMAGE)
    stream_small_images(monkeypatch, tile_pixels=2**13)
    monkeypatch.setattr(dask_arrays.Deferred, "task_values", 2**13)
    with distributed.Client(threads):
        mask = predictor.segment(dask.array.from_array(IMAGE / 2, 64).persist() * 2)
        assert mask.npartitions > 1
        np.testing.assert_array_equal(mask.compute(), expected)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_instance_norm_in_a_bucket_outlives_a_worker_and_its_command(s3):  # noqa: F811
    torch = pytest.importorskip("torch")
    from benchmarks import references
    from tests.torch_helpers import from_torch, to_torch

    torch.manual_seed(0)
    module = references.Reference(3, 1, (4, 8)).eval()
    jaxseg.save(jaxseg.from_torch(module, (1, 16, 16, 16)), "model.jaxseg")
    volume = picture((1, 64, 80, 96, 1))
    with torch.no_grad():
        expected = from_torch(module(to_torch(volume)))[0]
    write_zarr(Path("in.zarr").absolute(), volume[0, ..., 0], chunks=[32] * 3)
    command = [
        sys.executable,
        "-m",
        "jaxseg",
        "predict",
        "model.jaxseg",
        s3.upload(Path("in.zarr")),
    ]
    command += [
        "-o",
        f"{s3.url}/mask.zarr",
        "--logits",
        f"{s3.url}/logits.zarr",
        "--memory",
        "8MiB",
    ]

    def records():
        return sum(key.endswith(".json") for key in s3.listing(".mask.zarr"))

    with local_cluster() as cluster, distributed.Client(cluster, set_as_default=False) as client:
        command += ["--scheduler", cluster.scheduler_address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
            wait_for(lambda: records() > 12, first)
            first.kill()
        assert not s3.listing("mask.zarr") and not s3.listing("logits.zarr")
        done = records()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as second:
            wait_for(lambda: records() > done + 12, second)
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
            messages = second.stderr.read()
    assert second.returncode == 0 and "Resuming" in messages, messages
    assert error(read_zarr(s3.download("logits.zarr", Path.cwd())), expected) < 1e-4
    mask = read_zarr(s3.download("mask.zarr", Path.cwd()))
    assert (mask != expected.argmax(-1)).mean() < 1e-4
    assert not s3.listing(".")
