import json
import shutil

import numpy as np
import pytest
from PIL import Image

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from skimage import data

import jaxseg
from jaxseg import JaxsegError
from jaxseg.converters.loading import hub
from jaxseg.recipe.overrides import Overrides
from jaxseg.recipe.resample.steps import resized_shape, resizer
from tests.converters.families.procedures import SIZES, network_input, noise
from tests.converters.networks import convert, rebuild
from tests.helpers import run_cli
from tests.torch_helpers import calibrate, from_torch, to_torch

NAMES = {0: "ciel étoilé", 1: "=road", 2: "cat"}
VIT = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 4}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
SQUARE = {"size": {"height": 96, "width": 96}}
# For each family: its config, its processor and that processor's settings.
MODELS = {
    "Segformer": (
        {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4},
        "Segformer",
        {"size": {"height": 128, "width": 160}},
    ),
    "UperNet": (
        {
            "backbone_config": transformers.SwinConfig(**SWIN, out_indices=[1, 2]),
            "hidden_size": 8,
            "use_auxiliary_head": False,
        },
        "Segformer",
        SQUARE,
    ),
    "MobileViT": (
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "output_stride": 16},
        "MobileViT",
        {"size": {"shortest_edge": 100}, "do_center_crop": False},
    ),
    "MobileViTV2": ({"width_multiplier": 0.25}, "MobileViT", {**SQUARE, "do_center_crop": False}),
    "MobileNetV2": ({"depth_multiplier": 0.35}, "MobileNetV2", {"do_center_crop": False}),
    "DPT": (
        {**VIT, "backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": [8] * 4},
        "DPT",
        SQUARE,
    ),
    "Beit": (
        {**VIT, "image_size": 96, "out_indices": [1, 2, 3, 4], "use_relative_position_bias": True},
        "Beit",
        {**SQUARE, "do_center_crop": False},
    ),
    "Data2VecVision": (
        {**VIT, "image_size": 96, "out_indices": [0, 1, 2, 3]},
        "Beit",
        {**SQUARE, "do_center_crop": False},
    ),
}


def published(name, folder):
    options, kind, settings = MODELS[name]
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(
        **options, id2label=NAMES, initializer_range=0.2
    )
    module = calibrate(
        transformers.AutoModelForSemanticSegmentation.from_config(config), (3, 96, 96)
    )
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    # Random weights would give one class everywhere.
    with torch.no_grad():
        logits = module(**processor(data.chelsea(), return_tensors="pt")).logits
        heads = [n for n, p in module.named_parameters() if p.shape == (3,) and "aux" not in n]
        module.get_parameter(heads[-1]).sub_(logits.mean((0, 2, 3)))
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    return module, processor


def their_mask(module, processor, photo, **changes):
    with torch.no_grad():
        outputs = module(**processor(photo, return_tensors="pt", **changes))
    return processor.post_process_semantic_segmentation(outputs, [photo.shape[:2]])[0].numpy()


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    published("Segformer", saved := tmp_path_factory.mktemp("segformer"))
    return saved


@pytest.fixture
def folder(segformer, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(segformer, tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.exhaustive) for n in MODELS][1:]
)
def test_every_family_gives_its_own_mask(tmp_path, name):
    expected = their_mask(*published(name, tmp_path), data.chelsea())
    assert np.bincount(expected.ravel()).max() < 0.9 * expected.size
    found = jaxseg.Predictor(convert(tmp_path)).segment(data.chelsea())
    assert (found == expected).mean() >= 0.999


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_folder_gives_its_own_mask_with_and_without_its_resize(tmp_path):
    module, processor = published("Segformer", tmp_path / "saved")
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    run_cli("convert", tmp_path / "saved", "-o", tmp_path / "model")
    assert jaxseg.load(tmp_path / "model").recipe.names == tuple(NAMES.values())
    for flags in ((), ("--scale", "1")):
        mask = tmp_path / f"mask{len(flags)}.png"
        run_cli("predict", tmp_path / "model", tmp_path / "cat.png", "-o", mask, *flags)
        expected = their_mask(module, processor, data.chelsea(), do_resize=not flags)
        assert np.bincount(expected.ravel()).max() < 0.9 * expected.size
        assert (np.asarray(Image.open(mask)) == expected).mean() >= 0.999


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPT", {"size": 384, "keep_aspect_ratio": True, "ensure_multiple_of": 32}),
        ("DPT", {"size": {"height": 100, "width": 300}, "ensure_multiple_of": 14}),
        ("MobileViT", {"size": 257, "do_center_crop": False}),
    ],
)
def test_sizes_are_the_processors(folder, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(folder)
    (step,) = (s for s in rebuild(folder)[1].recipe.steps if s.title() == "Resize")
    for size in np.random.default_rng(0).integers(150, 700, (8, 2)).tolist():
        theirs = processor(np.zeros((*size, 3), np.uint8), return_tensors="pt").pixel_values
        assert resized_shape(step, size, None) == list(theirs.shape[2:])


@pytest.mark.parametrize("kernel", ["bilinear", "bicubic"])
def test_bytes_are_rounded_as_torchvision_does(kernel):
    photo = data.chelsea()
    for size in np.random.default_rng(0).integers(20, 600, (6, 2)).tolist():
        theirs = torch.nn.functional.interpolate(
            to_torch(photo[None]), size, mode=kernel, antialias=True
        )
        ours = resizer(f"torchvision-{kernel}", size)(photo)
        np.testing.assert_array_equal(ours, from_torch(theirs)[0])


def test_an_older_processors_file_and_a_hub_name(folder, monkeypatch, caplog):
    old = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 544, "crop_size": 512}
    (folder / "preprocessor_config.json").write_text(json.dumps(old))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: folder)
    with pytest.raises(JaxsegError, match=r"(?s)do_center_crop, to 512x512.*--skip-unsupported"):
        rebuild(hub.locate("someone/segformer"))
    channels, resize, _ = rebuild(folder, skip_unsupported=True)[1].recipe.steps
    assert (channels.order, resize.shortest) == ((2, 1, 0), 544)
    assert "--scale 1" in caplog.text
    rebuild(folder, overrides=Overrides(scale=1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Segformer", {**SQUARE, "do_center_crop": True, "crop_size": 50}),  # It never crops.
        ("Segformer", {"size": {"max_height": 70, "max_width": 90}, "resample": 0}),
        ("MobileViT", {"size": 60, "do_center_crop": False, "do_normalize": True}),
        ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 32}),
        ("Beit", {**SQUARE, "do_center_crop": True, "crop_size": 96, "do_rescale": False}),
        ("ViT", {"size": 40, "do_pad": True, "pad_size": {"height": 48, "width": 64}}),
    ],
)
def test_the_network_is_given_what_the_processor_gives_it(folder, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(folder)
    recipe = rebuild(folder)[1].recipe
    for size in SIZES:
        expected = from_torch(processor(noise(size), return_tensors="pt").pixel_values)[0]
        np.testing.assert_allclose(network_input(recipe, noise(size)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "no preprocessor_config.json"),
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor"),
        ({"image_processor_type": "UnheardOfImageProcessor"}, "fails to load"),
        (
            {
                "image_processor_type": "SegformerImageProcessor",
                "size": {"shortest_edge": 64, "longest_edge": 80},
            },
            "do_resize",
        ),
    ],
)
def test_a_processor_that_cannot_be_followed_stops_the_conversion(folder, settings, message):
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(settings)) if settings else path.unlink()
    with pytest.raises(JaxsegError, match=rf"(?s){message}.*--skip-unsupported"):
        rebuild(folder)
    rebuild(folder, skip_unsupported=True)


@pytest.mark.parametrize("name", ["do_reduce_labels", "reduce_labels"])
@pytest.mark.parametrize("is_combined", [False, True])
def test_reduced_labels_are_noted(folder, name, is_combined):
    assert not rebuild(folder)[1].recipe.reduce_labels
    settings = {"image_processor_type": "SegformerImageProcessor", name: True}
    file = folder / ("processor_config.json" if is_combined else "preprocessor_config.json")
    file.write_text(json.dumps({"image_processor": settings} if is_combined else settings))
    assert rebuild(folder)[1].recipe.reduce_labels


def test_layers_that_the_config_lacks_are_not_dropped(folder):
    config = transformers.AutoConfig.from_pretrained(folder, depths=[1, 1, 1, 2])
    shallow = (folder / "config.json").read_text()
    transformers.AutoModelForSemanticSegmentation.from_config(config).save_pretrained(folder)
    (folder / "config.json").write_text(shallow)
    with pytest.raises(JaxsegError, match=r"config\.json has no layer"):
        rebuild(folder)


def test_a_filter_that_is_lacking_can_be_replaced(folder):
    edit(folder / "preprocessor_config.json", resample=1)
    with pytest.raises(JaxsegError, match="--resize-filter"):
        rebuild(folder)
    recipe = rebuild(folder, overrides=Overrides(resize_filter="area"))[1].recipe
    assert recipe.steps[0].filter == "area"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModelForSemanticSegmentation": "own.Net"}}, "--trust"),
        ({"attn_implementation": "someone/kernel"}, "--trust"),
        ({"architectures": ["Mask2FormerForUniversalSegmentation"]}, "Mask2Former.*query model"),
        ({"architectures": ["SegformerModel"]}, "does not segment"),
        ({"depths": [1, 1, 1, 2]}, "do not fit"),
        ({"decoder_hidden_size": 7}, "do not fit"),
        ({"model_type": "unheard-of"}, "cannot load"),
    ],
)
def test_a_folder_that_cannot_give_a_mask_is_refused(folder, changes, message):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "config.json", **changes)
    with pytest.raises(JaxsegError, match=message):
        rebuild(folder)
    assert not (folder / "ran").exists()
