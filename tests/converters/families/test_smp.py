import json

import pytest

torch = pytest.importorskip("torch")
smp = pytest.importorskip("segmentation_models_pytorch")

import jaxseg
from jaxseg.converters.loading import hub
from jaxseg.recipe import Normalize, Rescale, Resize
from tests.converters import networks
from tests.converters.networks import assert_same_outputs, rebuild, saved
from tests.helpers import run_cli
from tests.torch_helpers import calibrate

SHAPE = (3, 64, 96)
NARROW = {"encoder_weights": None, "decoder_channels": (12, 10, 8, 6, 4)}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smp") / "saved"
    module = smp.Linknet("tu-mobilenetv3_small_050", encoder_weights=None, classes=3)
    calibrate(module, SHAPE).save_pretrained(folder)
    return folder, module


@pytest.mark.parametrize(
    "arguments",
    [
        {"encoder_name": "resnet18", "in_channels": 1, "classes": 3, "decoder_use_norm": False},
        pytest.param({"encoder_name": "resnext50_32x4d"}, marks=pytest.mark.slow),
        {
            "encoder_name": "resnet34",
            "encoder_depth": 3,
            "decoder_channels": (32, 16, 16),
            "decoder_attention_type": "scse",
        },
    ],
)
def test_a_bare_unet_is_rebuilt_from_its_weights(tmp_path, caplog, arguments):
    shape = (arguments.get("in_channels", 3), 64, 96)
    module = calibrate(smp.Unet(**{**NARROW, **arguments}), shape)
    state = {f"model.{name}": tensor for name, tensor in module.state_dict().items()}
    family, network = rebuild(saved(tmp_path, {"state_dict": state}))
    assert (family, network.details["encoder"]) == ("smp", arguments["encoder_name"])
    assert_same_outputs(network.modules[0], module, shape)
    assert '"activation": null' in caplog.text
    assert ("ImageNet" in caplog.text) == (shape[0] == 3)


def test_another_decoder_is_not_taken_for_a_unet(tmp_path):
    state = smp.UnetPlusPlus("resnet18", **NARROW).state_dict()
    with pytest.raises(jaxseg.JaxsegError, match="--model"):
        rebuild(saved(tmp_path, state))


@pytest.mark.parametrize("inside", ["", "model.safetensors"])
def test_a_saved_folder(pretrained, inside):
    folder, module = pretrained
    assert_same_outputs(rebuild(folder / inside)[1].modules[0], module)


@pytest.mark.parametrize(
    ("encoder", "mean", "std"),
    [("xception", 0.5, 0.5), ("dpn68", 0.4863, 0.2348), ("tu-mobilevit_xxs", 0, 1)],
)
def test_an_encoder_brings_its_own_normalisation(tmp_path, encoder, mean, std):
    module = smp.Linknet(encoder, encoder_weights=None)
    module.save_pretrained(tmp_path)
    found = rebuild(tmp_path, model_args={"encoder_weights": "imagenet"})[1].recipe.steps[-1]
    assert (found.mean[0], found.std[0]) == pytest.approx((mean, std), abs=1e-4)


def copied(pretrained, folder, **changes):
    (folder / "model.safetensors").symlink_to(pretrained[0] / "model.safetensors")
    config = json.loads((pretrained[0] / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return folder


def test_a_hub_name_with_its_pipeline(tmp_path, monkeypatch, pretrained):
    steps = [
        {"__class_fullname__": "Resize", "height": 512, "width": 512},
        {"__class_fullname__": "albumentations.augmentations.transforms.CLAHE"},
        {"__class_fullname__": "Normalize", "mean": [120], "std": [60], "max_pixel_value": 1.0},
    ]
    pipeline = json.dumps({"transform": {"__class_fullname__": "Compose", "transforms": steps}})
    (copied(pretrained, tmp_path) / "albumentations_config_eval.json").write_text(pipeline)
    models = {"someone/roads-v1.2": tmp_path}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: models[name])
    folder = hub.locate("someone/roads-v1.2")
    resize = Resize(size=(512, 512), filter="opencv-linear")
    arguments = {"encoder_name": "tu-mobilenetv3_small_050", "encoder_weights": None, "classes": 3}
    for options in ({}, {"model": "segmentation_models_pytorch:Linknet", "model_args": arguments}):
        with pytest.raises(jaxseg.JaxsegError, match=r"(?s)CLAHE.*--skip-unsupported"):
            rebuild(folder, **options)
        network = rebuild(folder, skip_unsupported=True, **options)[1]
        assert network.recipe.steps == (resize, Rescale(0, 1), Normalize((120,), (60,)))
    with pytest.raises(jaxseg.JaxsegError, match="Cannot fetch"):
        hub.locate("someone/absent")
    with pytest.raises(jaxseg.JaxsegError, match="does not exist"):
        hub.locate("runs/typo.pth")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_model_class": "from_pretrained"}, "has no model"),
        ({"checkpoint_path": "other.pth"}, "--trust"),
        ({"encoder_name": "tu-local-dir:other"}, "--trust"),
    ],
)
def test_a_config_builds_only_smp_models(tmp_path, pretrained, changes, message):
    with pytest.raises(jaxseg.JaxsegError, match=message):
        rebuild(copied(pretrained, tmp_path, **changes))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_bare_unet_with_a_sigmoid_converts_and_exports(tmp_path):
    module = calibrate(smp.Unet("resnet18", activation="sigmoid", **NARROW), SHAPE)
    path = saved(tmp_path, module.state_dict())
    result = run_cli("convert", path, "--model-args", '{"activation": "sigmoid"}')
    assert result.code == 0, result.err
    model = jaxseg.load(tmp_path / "model.jaxseg")
    assert model.recipe.activated
    networks.assert_exact(model, module, (3, 67, 99))
    networks.assert_same_bits(jaxseg.to_torch(model), module.state_dict())
