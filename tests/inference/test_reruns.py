"""A folder run skips what the same job wrote, and nothing else."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import jaxseg
from jaxseg._utils import atomic
from jaxseg.inference import records
from jaxseg.io import find_cases
from tests.helpers import run_cli, small_unet
from tests.inference.helpers import predict
from tests.io.files import RGB

WORDS = "in -o out --logits out --probabilities out --overlay overlays"
WORLD = "10\n0\n0\n-10\n500\n900\n"


def save(**options):
    jaxseg.save(small_unet(widths=(4,), **options), "model.jaxseg", overwrite=True)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("finished"))
        save()
        Path("in").mkdir()
        Image.fromarray(RGB).save("in/a.png")
        Path("in/a.pgw").write_text(WORLD)
        predict(WORDS)
    return folder


@pytest.fixture(autouse=True)
def copy(finished, tmp_path, monkeypatch):
    """In another place, and with other times."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)


def test_the_same_job_writes_only_what_is_missing():
    before = contents()
    assert "Skipped 1 of 1" in predict(f"{WORDS} --devices 2 --memory 1GiB").err
    Path("out/a.npy").unlink()
    assert predict(WORDS).out == "Wrote out/a.npy\n" and contents().keys() == before.keys()


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda: save(seed=1), "", "out/a.png was made with another model"),
        (lambda: save(activation="elu"), "", "overlays/a.png was made with another model"),
        (lambda: None, "--mean 0.3", "another recipe"),
        (lambda: None, "--precision bfloat16", "another precision"),
        (lambda: None, "--nodata 0", "another way of reading"),
        (lambda: None, "-o overlays --overlay out", "another kind of output"),
        (lambda: Image.fromarray(255 - RGB).save("in/a.png"), "", "another input"),
        (lambda: Path("in/a.pgw").write_text(WORLD.replace("5", "6")), "", "another input"),
        (lambda: os.truncate("out/a.npy", 200), "", "out/a.npy has been changed"),
        (lambda: Path("out/a.tfw").unlink(), "", "out/a.tif has been changed"),
        (lambda: shutil.rmtree(f"out/{records.FOLDER}"), "", "out/a.png has no record"),
    ],
)
def test_any_other_output_stops_the_run_before_it_writes(change, flags, cause):
    change()
    Image.fromarray(RGB).save("in/0.png")
    before = contents()
    result = run_cli("predict", "model.jaxseg", *f"{WORDS} {flags}".split())
    assert result.code == 1 and cause in result.err and "--overwrite" in result.err
    assert contents() == before


def test_overwriting_makes_the_outputs_the_new_jobs():
    save(seed=1)
    predict(f"{WORDS} --overwrite")
    assert "Skipped 1 of 1" in predict(WORDS).err


def test_a_run_that_dies_before_its_last_rename_goes_on(monkeypatch):
    move = atomic.move
    shutil.rmtree("out")
    shutil.rmtree("overlays")

    def dying(finished, target):
        move(finished, target)
        if target.suffix == ".npy":
            raise OSError("The process has died.")

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "move", dying)
        assert run_cli("predict", "model.jaxseg", "--devices", 1, *WORDS.split()).code
    assert predict(WORDS).out == "Wrote out/a.tif, overlays/a.png\n"
    assert "Skipped 1 of 1" in predict(WORDS).err


_OTHER_PLANES = '<OME><UUID FileName="pixels"/></OME>'
_MOSAIC = '<VRTDataset><SourceFilename relativeToVRT="1">pixels</SourceFilename></VRTDataset>'


@pytest.mark.parametrize(
    ("name", "header", "pixels"),
    [
        ("a.mhd", "NDims = 2\nElementDataFile = pixels\n", "pixels"),
        ("a.mhd", "ElementDataFile = LIST\nfirst\npixels\n", "pixels"),
        ("a.nhdr", "NRRD0004\ndata file: z%02d.raw 1 9 1\n", "z07.raw"),
        ("a.vrt", _MOSAIC, "pixels"),
        ("a.ome.tif", _OTHER_PLANES, "pixels"),
    ],
)
def test_an_input_is_also_the_files_that_it_names(name, header, pixels):
    if name.endswith(".tif"):
        tifffile.imwrite(name, RGB, description=header, metadata=None)
    else:
        Path(name).write_text(header)
    (case,) = find_cases([Path(name)])
    digests = []
    for array in (RGB, np.flip(RGB)):
        tifffile.imwrite(pixels, array)
        digests.append(records.input_digests(case))
    assert digests[0] != digests[1]
