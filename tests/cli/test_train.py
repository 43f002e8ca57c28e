"""`jaxseg train` and `jaxseg evaluate`."""

import csv
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import jaxseg
from jaxseg.training.data.holdout import Holdout
from tests.helpers import picture, run_cli, small_unet
from tests.training.helpers import tensors, write_pairs

TINY = ("--widths", 4, "--devices", 2, "--learning-rate", 0.03)


def test_train_predict_evaluate_and_resume(tmp_path):
    data = write_pairs(tmp_path, [(12, 16), (13, 15), (11, 17), (12, 16), (13, 16)], suffix="_mask")
    run = tmp_path / "run"
    command = ("train", *data, "-o", run, *TINY, "--steps", 60, "--every", 30)
    result = run_cli(*command)
    assert result.code == 0, result.err
    rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    assert len(rows) == 60 and float(rows[-1]["dice"]) > 0.8 and Image.open(run / "loss.png")

    assert run_cli("predict", run, tmp_path / "images", "-o", tmp_path / "out").code == 0
    ours, truth = (
        np.concatenate(
            [np.ravel(Image.open(path)) for path in sorted(tmp_path.glob(f"{name}/*.png"))]
        )
        for name in ("out", "masks")
    )
    scores = json.loads(run_cli("evaluate", run / "model.jaxseg", *data, "--json").out)
    assert scores["dice"] == pytest.approx(2 * (ours & truth).sum() / (ours.sum() + truth.sum()))
    assert scores["dice"] > 0.8 and len(scores["images"]) == 5

    again = run_cli(*command)
    assert "after step 60" in again.err and again.out == result.out
    assert "differs in --seed" in run_cli(*command, "--seed", 1).err.replace(
        "the model that it began from, ", ""
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--crop", "6x8x8"), ("--spatial-dims", 2)])
def test_volumes(tmp_path, flags):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for i in range(3):
        x = picture((1, 9, 10, 7 + i, 1), i)[0, ..., 0]
        for name, array in (("images", x * 300 - 50), ("masks", np.uint8(x > x.mean()) * 4)):
            image = nibabel.Nifti1Image(array, np.diag([-1, 1, 2, 1]))
            nibabel.save(image, tmp_path / name / f"{i}.nii.gz")
    data = ("--images", tmp_path / "images", "--masks", tmp_path / "masks")
    result = run_cli(
        "train", *data, "-o", tmp_path / "run", *TINY, "--steps", 80, "--every", 80, *flags
    )
    assert result.code == 0, result.err
    scores = json.loads(run_cli("evaluate", tmp_path / "run", *data, "--json").out)
    assert scores["classes"]["4"]["dice"] > 0.8


@pytest.mark.slow
def test_a_converted_model_is_tuned_and_goes_back_to_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    layers = nn.Conv2d(1, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Conv2d(4, 1, 1)
    module = nn.Sequential(*layers, nn.Sigmoid())
    jaxseg.save(jaxseg.from_torch(module, (1, 16, 24)), tmp_path / "start.jaxseg")
    flags = ("--steps", 3, "--every", 3, "--freeze", "0", "--rate", "1=0", "--loss", "ce")
    data = write_pairs(tmp_path)
    result = run_cli("train", tmp_path / "start.jaxseg", *data, "-o", tmp_path / "run", *flags)
    assert result.code == 0, result.err
    assert run_cli("export", tmp_path / "run", "-o", tmp_path / "tuned.pth").code == 0
    tuned = torch.load(tmp_path / "tuned.pth")
    changed = {name for name, was in module.state_dict().items() if not was.equal(tuned[name])}
    statistics = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert changed == {"3.weight", "3.bias", *statistics}


def unpair(folder):
    (folder / "masks" / "3.png").rename(folder / "masks" / "three.png")


def shrink(folder):
    Image.new("L", (8, 6)).save(folder / "masks" / "3.png")


def stain(folder):
    Image.new("L", (16, 12), 7).save(folder / "masks" / "3.png")


def truncate(folder):
    path = folder / "images" / "3.png"
    path.write_bytes(path.read_bytes()[:60])


@pytest.mark.parametrize("command", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("spoil", "messages"),
    [
        (unpair, ["3.png has no mask", "three.png has no image"]),
        (shrink, ["3.png is 6x8"]),
        (stain, ["3.png holds the unknown label 7"]),
        (truncate, ["3.png: it is truncated"]),
    ],
)
def test_bad_data_is_named_before_the_first_step(tmp_path, model, command, spoil, messages):
    data = write_pairs(tmp_path)
    spoil(tmp_path)
    result = run_cli(command, model, *data, *("-o", tmp_path / "run") * (command == "train"))
    assert result.code == 1 and all(message in result.err for message in messages), result.err
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("train") / "model.jaxseg"
    jaxseg.save(small_unet(1, widths=(4,)), path)
    return path


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--widths", "8"], "describe a new UNet"),
        (["--loss", "dice+l1"], "Use dice+ce"),
        (["--fold", "6/5"], "as in --fold 1/5"),
        (["--fold", "1/9"], "do not make 9 folds"),
        (["--fold", "1/2", "--validation", "0"], "only one of"),
        (["--validation-images", "."], "together"),
        (["--decision", "none"], "Add --loss l1"),
        (["--monitor", "psnr"], "gives classes"),
        (["--rate", "0.1"], "as in --rate encoder=1e-4"),
        (["--class-weights", "1,2,3"], "3 class weights for 2"),
        (["--ignore", "void"], "Cannot read --ignore"),
        (["--crop", "4x4x4"], "--crop has 3 sizes"),
        (["--freeze", "backbone"], "No parameter is named"),
        (["--processes", "2"], "together"),
    ],
)
def test_a_mistake_names_its_fix(tmp_path, model, flags, message):
    result = run_cli("train", model, *write_pairs(tmp_path), "-o", tmp_path / "run", *flags)
    assert result.code == 1 and message in result.err and not result.out


def test_a_model_that_is_in_the_way_is_left_alone(tmp_path, model):
    before = tensors(jaxseg.load(model))
    data = write_pairs(tmp_path)
    assert "already exists" in run_cli("train", *data, "-o", model.parent).err
    assert "another -o" in run_cli("train", model, *data, "-o", model.parent, "--overwrite").err
    np.testing.assert_equal(tensors(jaxseg.load(model)), before)


def rows_of(run):
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


def test_a_run_says_what_it_holds_out_and_what_its_scores_hide(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    data, held = (write_pairs(tmp_path / name, [(12, 16)] * 3) for name in ("train", "held"))
    for mask in tmp_path.glob("*/masks/*.png"):  # A dark line is class 0, as a membrane is.
        Image.fromarray(np.uint8(np.indices((12, 16))[0] > 0) * 255).save(mask)
    run, flags = tmp_path / "run", ("--steps", 12, "--every", 12, "--augment", "full")
    folders = ("--validation-images", held[1], "--validation-masks", held[3])
    options = ("--loss", "focal+tversky", "--class-weights", "0,1", "--tensorboard")
    result = run_cli("train", *data, "-o", run, *TINY, *flags, *folders, *options)
    assert "0: 8.33%, 255: 91.7%" in result.err and "Class 0 (0) is a minority" in result.err
    assert "predicts only one class" in result.err and "(best)" not in result.err
    split, rows = json.loads((run / "split.json").read_text()), rows_of(run)
    assert split["validation"] == [str(path) for path in sorted(held[1].iterdir())]
    assert float(rows[-1]["dice_0"]) == 0
    assert max(float(row["learning_rate"]) for row in rows) == pytest.approx(0.03)
    (written,) = (run / "tensorboard").iterdir()
    last = events.Event.FromString(written.read_bytes().rpartition(b"\x00" * 7)[2][4:-4])
    assert last.step == 12


def test_folds_hold_out_each_file_once():
    held = [
        Holdout.of(None, k, f"{k}/3", None, None)._held_out_indices(8).tolist() for k in (1, 2, 3)
    ]
    assert sorted(number for fold in held for number in fold) == list(range(8))


def test_a_denoiser_is_trained_and_scored_by_psnr(tmp_path):
    data = write_pairs(tmp_path, [(12, 16), (13, 15), (12, 16), (11, 16)])
    for image in data[1].iterdir():
        Image.fromarray(255 - np.asarray(Image.open(image))).save(data[3] / image.name)
    run, flags = tmp_path / "run", ("--loss", "l1", "--steps", 80, "--every", 80, "--fold", "1/4")
    assert run_cli("train", *data, "-o", run, *TINY, *flags).code == 0
    assert run_cli("predict", run, data[1], "-o", tmp_path / "out").code == 0
    (name,) = (
        Path(each).name for each in json.loads((run / "split.json").read_text())["validation"]
    )
    ours, truth = (np.float64(Image.open(f / name)) for f in (tmp_path / "out", data[3]))
    psnr = 10 * np.log10(255**2 / np.square(ours - truth).mean())
    assert float(rows_of(run)[-1]["psnr"]) == pytest.approx(psnr, abs=0.2) and psnr > 18


def test_a_model_that_reduces_labels_learns_class_0_as_any_other(tmp_path):
    model = small_unet(1, widths=(4,), norm=None)
    model.recipe = jaxseg.recipe.Recipe(reduce_labels=True)
    jaxseg.save(model, tmp_path / "start.jaxseg")
    data = write_pairs(tmp_path, [(12, 16)], values=(0, 1, 2, 255))
    held = write_pairs(tmp_path / "held", [(12, 16)], values=(0, 1, 2, 255))
    flags = ("--steps", 1, "--batch-size", 1, "--no-flip", "--loss", "dice", "--devices", 1)
    folders = ("--validation-images", held[1], "--validation-masks", held[3])
    run = tmp_path / "run"
    result = run_cli("train", tmp_path / "start.jaxseg", *data, "-o", run, *flags, *folders)
    assert result.code == 0 and jaxseg.load(run).recipe == model.recipe, result.err

    pixels, mask = (np.asarray(Image.open(folder / "0.png")) for folder in data[1::2])
    counts = (mask == 1) | (mask == 2)
    chances = softmax(model(np.float32(pixels / 255)[None, ..., None])[0], -1)[counts]
    truth = np.eye(2)[mask[counts] - 1]
    dice = 2 * (chances * truth).sum(0) / (chances + truth).sum(0)
    (row,) = rows_of(run)
    assert float(row["loss"]) == pytest.approx(1 - dice.mean(), abs=1e-5)
    each = [float(row["dice_0"]), float(row["dice_1"])]
    assert float(row["dice"]) == pytest.approx(np.mean(each))


def test_both_commands_offer_a_flag_for_each_meaning_of_a_moved_mask(tmp_path, model):
    data = write_pairs(tmp_path, [(12, 16)])
    for folder, east in zip(data[1::2], (0, 4), strict=True):
        (folder / "0.pgw").write_text(f"1 0 0 -1 {east} 0")
    assert "--align-by-pixel" in run_cli("train", model, *data, "-o", tmp_path / "run").err
    assert "--align-by-header" in run_cli("evaluate", model, *data).err
    header, pixel = (
        run_cli("evaluate", model, *data, "--devices", 1, f"--align-by-{meaning}")
        for meaning in ("header", "pixel")
    )
    assert header.code == pixel.code == 0 and header.out != pixel.out
