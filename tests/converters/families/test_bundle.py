import copy
import json
import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")
monai = pytest.importorskip("monai")

import nibabel
import yaml
from PIL import Image

from jaxseg.converters import families
from jaxseg.converters.families import bundle_recipe
from jaxseg.converters.families.bundle_config import Config
from jaxseg.converters.families.configs import malformed
from jaxseg.converters.source import Options, Source
from jaxseg.errors import JaxsegError
from jaxseg.inference.pipeline import Intake, infer, prepare
from jaxseg.io import open_image
from jaxseg.recipe import Crop, Recipe, Respace, after
from jaxseg.recipe.before import before as carry_out
from jaxseg.recipe.canvas import Canvas
from tests.converters.families import scans
from tests.fuzzing import mutations
from tests.helpers import error, run_cli
from tests.inference.stand_in import Ramp
from tests.io.files import AFFINE
from tests.torch_helpers import from_torch, to_torch


def step(name, keys="image", **arguments):
    return {"_target_": name, "keys": keys, **arguments}


def invert(nearest):
    return step(
        "Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=nearest
    )


RAS = step("Orientationd", axcodes="RAS")
SPACING = step("Spacingd", pixdim=[1.1, 1.2, 2.0], mode="bilinear")
RANGE = step("ScaleIntensityRanged", a_min=20, a_max=250, b_min=0, b_max=1, clip=True)
CROP = step("CropForegroundd", source_key="image", margin=1)
SOFTMAX, SIGMOID = (step("Activationsd", "pred", **{name: True}) for name in ("softmax", "sigmoid"))
ARGMAX, HALF = step("AsDiscreted", "pred", argmax=True), step("AsDiscreted", "pred", threshold=0.5)
USUAL = [RAS, SPACING, RANGE, CROP], [SOFTMAX, invert(False), ARGMAX]


def config(before=USUAL[0], post=USUAL[1], rank=3, **changes):
    """An inference config in the model zoo's style, with expressions where they are harmless."""
    return {
        "imports": ["$import glob"],
        "device": "$torch.device('cpu')",
        "side": 24,
        "network_def": {
            **{"_target_": "UNet", "spatial_dims": rank, "in_channels": 1, "out_channels": 3},
            **{"channels": [6, 8], "strides": [2], "num_res_units": 1, "norm": "batch"},
        },
        "network": "$@network_def.to(@device)",
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [
                step("LoadImaged"),
                step("EnsureChannelFirstd"),
                *before,
                step("EnsureTyped", device="@device"),
            ],
        },
        "inferer": {
            "_target_": "SlidingWindowInferer",
            "roi_size": ["@side", "%side", 8][:rank],
            "sw_batch_size": 4,
            "overlap": 0.5,
        },
        "postprocessing": {"_target_": "monai.transforms.Compose", "transforms": list(post)},
        **changes,
    }


def write_bundle(root, settings, network=None, name="inference.json"):
    for part in ("configs", "models"):
        (root / part).mkdir(parents=True, exist_ok=True)
    text = json.dumps(settings, indent=1) if name.endswith("json") else yaml.safe_dump(settings)
    (root / "configs" / name).write_text(text, "utf-8-sig", newline="\r\n")
    network = network or monai.networks.nets.UNet(
        3, 1, 3, [6, 8], [2], num_res_units=1, norm="batch"
    )
    torch.save(network.state_dict(), root / "models" / "model.pt")
    return root / "configs" / name


def their_parts(settings, *names):
    parser = monai.bundle.ConfigParser(copy.deepcopy(settings))
    with warnings.catch_warnings(action="ignore"):
        return [parser.get_parsed_content(name) for name in names]


STRAIGHT = np.diag([-0.8, -1.0, 5.0, 1.0])
SHEARED = AFFINE + np.array([[0, 0.1, 0, 0], [0, 0, 0.4, 0], [0] * 4, [0] * 4])
VARIANTS = {
    "usual": (*USUAL, AFFINE),
    "sheared": (*USUAL, SHEARED),
    "ties": ([RAS, {**SPACING, "pixdim": [1.6, 2, 2]}], [ARGMAX, invert(True)], STRAIGHT),
    "ties forth": (
        [{**SPACING, "pixdim": [0.4, 0.5, 2.5], "mode": "nearest"}],
        [invert(True), ARGMAX],
        STRAIGHT,
    ),
    "diagonal": (
        [{**SPACING, "diagonal": True, "padding_mode": "zeros"}],
        [invert(False), ARGMAX],
        AFFINE,
    ),
    "bounds": (
        [{**SPACING, "pixdim": [1, -1, 2], "min_pixdim": [0.5, 0.5, 1], "align_corners": True}],
        USUAL[1],
        AFFINE,
    ),
    "crop first": (
        [{**CROP, "margin": 9, "k_divisible": 4}, {**RAS, "axcodes": "SPL"}, SPACING],
        [SIGMOID, invert(False), HALF],
        AFFINE,
    ),
    "pads": (
        [
            {**CROP, "margin": 9, "allow_smaller": True},
            step("SpatialPadd", spatial_size=[57, -1, 21], mode="reflect"),
            step("DivisiblePadd", k=8, method="end"),
            step("Transposed", indices=[0, 3, 1, 2]),
        ],
        USUAL[1],
        AFFINE,
    ),
    "values": (
        [
            step("NormalizeIntensityd", nonzero=True),
            step("ClipIntensityPercentilesd", lower=5, upper=None),
            step(
                "ScaleIntensityRangePercentilesd",
                lower=10,
                upper=90,
                b_min=0,
                b_max=9,
                clip=True,
                relative=True,
            ),
            step("ThresholdIntensityd", threshold=7, above=False, cval=7),
            step("ScaleIntensityd", minv=-1, maxv=2),
            step("ShiftIntensityd", offset=0.3),
            step("RepeatChanneld", repeats=2),
        ],
        [ARGMAX, invert(True)],
        AFFINE,
    ),
    "area": ([step("Resized", spatial_size=[32, 50, -1])], USUAL[1], AFFINE),
    "longest": (
        [
            step(
                "Resized",
                spatial_size=40,
                size_mode="longest",
                mode="trilinear",
                align_corners=True,
            ),
            SPACING,
        ],
        [invert(True), ARGMAX],
        AFFINE,
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.filterwarnings("ignore")
def test_transforms_and_their_inverses_are_monais(tmp_path, variant):
    before, post, affine = VARIANTS[variant]
    settings, path = config(before, post), tmp_path / "scan.nii"
    scans.save(path, scans.scan()[0][..., 0], affine)
    preprocessing, postprocessing = their_parts(settings, "preprocessing", "postprocessing")
    data = preprocessing({"image": path})
    recipe = bundle_recipe.recipe(Config(write_bundle(tmp_path, settings)))
    intake = Intake(recipe, 3, 1)
    canvas = prepare(intake, open_image(path, intake.wanted))
    assert error(np.moveaxis(canvas.pixels, -1, 0), data["image"].numpy()) < 1e-5

    logits = np.random.default_rng(0).standard_normal((3, *canvas.shape), np.float32)
    prediction = monai.data.MetaTensor(torch.from_numpy(logits)).copy_meta_from(data["image"])
    expected = postprocessing({**data, "pred": prediction})["pred"].numpy()
    if variant == "values":  # MONAI 1.6 also takes the labels through the inverse normalisation.
        expected = np.unique(expected, return_inverse=True)[1]
    found = after.decide(recipe, np.moveaxis(logits, 0, -1), canvas.moves)
    assert (expected == found.T).mean() > 0.9999


@pytest.mark.filterwarnings("ignore")
def test_a_crop_after_spacing_finds_monais_box():
    """Where a new voxel falls on an old one, MONAI's rounding errors decide the box."""
    rng, transforms = np.random.default_rng(0), monai.transforms
    for trial in range(40):
        volume = np.pad(np.ones(rng.integers(4, 16, 3), np.float32), rng.integers(1, 4, (3, 2)))
        affine = np.diag([*rng.choice([0.5, -0.8, 1, -1.25, 2.5, 3, 5], 3), 1])
        spacing, aligned = rng.choice([1, 1.5, 2], 3).tolist(), trial % 3 == 0
        theirs = monai.data.MetaTensor(volume[None], torch.from_numpy(affine))
        theirs = transforms.Spacing(spacing, align_corners=aligned)(theirs)
        canvas = Canvas(volume[..., None], affine[:3, :3])
        carry_out(Recipe((Respace(spacing, align_corners=aligned), Crop("above"))), canvas)
        assert error(canvas.pixels[..., 0], transforms.CropForeground()(theirs)[0].numpy()) < 1e-5


@pytest.mark.filterwarnings("ignore")
def test_a_slice_inferer_is_monais(tmp_path):
    inferer = {
        "_target_": "SliceInferer",
        "roi_size": [16, 8],
        "spatial_dim": 1,
        "mode": "gaussian",
    }
    settings = config([RAS, {**SPACING, "pixdim": 2}, CROP], inferer=inferer)
    scans.save(tmp_path / "scan.nii", scans.scan()[0][..., 0])
    preprocessing, theirs = their_parts(settings, "preprocessing", "inferer")
    x = preprocessing({"image": tmp_path / "scan.nii"})["image"].as_tensor()[None]
    expected = theirs(x, lambda batch: to_torch(Ramp().logits(from_torch(batch))))
    intake = Intake(bundle_recipe.recipe(Config(write_bundle(tmp_path, settings))), 2, 1)
    canvas = prepare(intake, open_image(tmp_path / "scan.nii", intake.wanted))
    assert error(infer(Ramp(), intake.recipe, canvas).output, from_torch(expected)[0]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("rank", [3, 2])
@pytest.mark.filterwarnings("ignore")
def test_convert_and_predict_replace_the_bundles_own_run(tmp_path, rank):
    channels, labels = scans.scan() if rank == 3 else scans.scan((90, 75))
    image, truth = (
        tmp_path / f"{name}{'.nii.gz' if rank == 3 else '.png'}" for name in ("scan", "truth")
    )
    for path, array in ((image, channels[..., 0]), (truth, labels)):
        scans.save(path, array) if rank == 3 else Image.fromarray(
            array.clip(0, 255).astype(np.uint8)
        ).save(path)
    ending = "".join(image.suffixes)
    spatial = (
        [RAS, SPACING] if rank == 3 else [step("Resized", spatial_size=[60, 64], mode="bilinear")]
    )
    save = step(
        "SaveImaged",
        "pred",
        output_dir=str(tmp_path / "theirs"),
        output_ext=ending,
        output_dtype="uint8",
        separate_folder=False,
    )
    settings = config([*spatial, RANGE, CROP], [*USUAL[1], save], rank)
    settings["inferer"]["mode"] = "gaussian" if rank == 2 else "constant"

    torch.manual_seed(0)
    network, preprocessing = their_parts(config(spatial, rank=rank), "network_def", "preprocessing")
    x, target = (preprocessing({"image": path})["image"].as_tensor() for path in (image, truth))
    scans.train(
        network, ((x - 20) / 230).clip(0, 1), target[0].round().long(), (24, 24, 8)[:rank], 150
    )
    write_bundle(
        tmp_path / "bundle", settings, network, "inference.yaml" if rank == 2 else "inference.json"
    )

    preprocessing, inferer, postprocessing = their_parts(
        settings, "preprocessing", "inferer", "postprocessing"
    )
    (batch,) = monai.data.DataLoader(monai.data.Dataset([{"image": image}], preprocessing))
    with torch.no_grad():
        batch["pred"] = inferer(batch["image"], network)
    postprocessing(monai.data.decollate_batch(batch)[0])

    converted = run_cli("convert", tmp_path / "bundle")
    assert converted.code == 0, converted.err
    masks = tmp_path / f"ours{ending}", tmp_path / "theirs" / f"scan_trans{ending}"
    result = run_cli("predict", tmp_path / "bundle.jaxseg", image, "-o", masks[0], "--devices", 2)
    assert result.code == 0, result.err
    if rank == 3:
        assert nibabel.aff2axcodes(nibabel.load(image).affine) != tuple("RAS")
        scans.assert_files_agree(*masks, image)
    else:
        scans.assert_agree(*(np.asarray(Image.open(mask)) for mask in masks))


@pytest.mark.parametrize("given", ["", "models/model.pt", "configs/inference.yaml"])
def test_any_part_of_a_bundle_stands_for_it(tmp_path, given):
    off = step("KeepLargestConnectedComponentd", "pred", _disabled_="true")
    both = {**SPACING, "keys": ["label", "image"], "mode": ["nearest", "bilinear"]}
    write_bundle(
        tmp_path,
        config([both, step("AsDiscreted", "label", allow_missing_keys=True)], [*USUAL[1], off]),
        name="inference.yaml",
    )
    family, network = families.load(Source(tmp_path / given))
    assert (family, network.input_shape) == ("bundle", (1, 24, 24, 8))
    assert [one.filter for one in network.recipe.steps] == ["linear"]


@pytest.mark.filterwarnings("ignore")
def test_torchscript_weights_need_no_network_def(tmp_path):
    write_bundle(tmp_path, config(network_def="$whatever()"))
    (tmp_path / "models" / "model.pt").unlink()
    torch.jit.script(torch.nn.Conv3d(1, 3, 1)).save(tmp_path / "models" / "model.ts")
    assert families.load(Source(tmp_path))[1].recipe.window.size == (24, 24, 8)


def test_a_prediction_under_another_key_is_still_followed(tmp_path):
    post = [{**SIGMOID, "keys": "out"}, {**HALF, "keys": "out", "threshold": 0.3}]
    assert bundle_recipe.recipe(Config(write_bundle(tmp_path, config(post=post)))).threshold == 0.3


def test_references_are_followed_as_monai_follows_them(tmp_path):
    settings = {
        "a": {"b": [1, {"c": "@##0", "d": "@a#b#0", "e": "%::c", "f": "@::::::g"}], "g": 5},
        "h": "@a::b::1",
    }
    (tmp_path / "c.json").write_text(json.dumps(settings))
    assert Config(tmp_path / "c.json").first("h") == dict(their_parts(settings, "h")[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config([step("GaussianSmoothd", sigma=1)]), "GaussianSmoothd"),
        (config([{**SPACING, "keys": "Image"}]), "nothing loads"),
        (config([step("scripts.Mine", "other")]), "scripts.Mine"),
        (config([{**SPACING, "mode": 3}]), "Spacingd' with mode=3"),
        (config([{**CROP, "select_fn": "$lambda x: x > 9"}]), "select_fn"),
        (config([step("CastToTyped", dtype="$torch.uint8")]), "dtype"),
        (config([{**SPACING, "pixdim": "$[1] * 3"}]), "pixdim is the Python expression"),
        (config(post=[ARGMAX, step("KeepLargestConnectedComponentd", "pred")]), "KeepLargest"),
        (config(post=[ARGMAX, invert(False)]), "averages labels"),
        (config(inferer={"_target_": "PatchInferer"}), "PatchInferer"),
        (config(side="@side"), "circular"),
        (config(side="@nothing"), "refers to nothing"),
        (config(side="@a0", a30=1, **{f"a{i}": [f"@a{i + 1}"] * 2 for i in range(30)}), "limits"),
    ],
)
def test_what_cannot_be_reproduced_is_named(tmp_path, settings, message):
    write_bundle(tmp_path, settings)
    with pytest.raises(JaxsegError, match=message):
        families.load(Source(tmp_path))


def test_the_bundles_code_runs_only_with_trust_and_its_expressions_never(tmp_path):
    marker = tmp_path / "ran"
    code = f"import torch\nopen({str(marker)!r}, 'w').close()\nclass Net(torch.nn.Conv3d): pass\n"
    (tmp_path / "own_bundle_net.py").write_text(code)
    own = {"_target_": "own_bundle_net.Net", "in_channels": 1, "out_channels": 3, "kernel_size": 1}
    expression = f"$open({str(marker)!r}, 'w')"
    for definition, trust in (
        (own, False),
        ({**config()["network_def"], "act": own}, False),
        ({"_target_": "monai.networks.nets.unet.torch.nn.Identity"}, False),
        ({**config()["network_def"], "dropout": expression}, True),
    ):
        write_bundle(tmp_path, config(network_def=definition, imports=[expression]))
        with pytest.raises(JaxsegError, match="never runs" if trust else "--trust"):
            families.load(Source(tmp_path, Options(trust=trust)))
        assert not marker.exists()
    write_bundle(tmp_path, config(network_def=own), torch.nn.Conv3d(1, 3, 1))
    assert (
        type(families.load(Source(tmp_path, Options(trust=True)))[1].modules[0]).__name__ == "Net"
    )


def test_a_damaged_config_gives_a_recipe_or_a_clear_error(tmp_path):
    everything = [transform for before, _, _ in VARIANTS.values() for transform in before][::2]
    path, refused = tmp_path / "inference.json", 0
    for settings in mutations(config(everything), 400):
        path.write_text(json.dumps(settings))
        try:
            with malformed(path, "the config"):
                recipe = bundle_recipe.recipe(Config(path))
            recipe.describe()
        except JaxsegError:
            refused += 1
    assert 100 < refused < 380
