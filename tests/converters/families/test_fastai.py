import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("fastai")

from PIL import Image

import jaxseg
from tests.converters import networks
from tests.converters.networks import assert_same_bits, assert_same_outputs, rebuild
from tests.helpers import run_cli
from tests.torch_helpers import calibrate

SHAPE = (3, 64, 96)


def learner(folder, item_tfms=None, **arguments):
    from fastai.vision import all as fastai

    generator = np.random.default_rng(0)
    for i in range(4):
        pixels = generator.integers(256, size=(64, 96, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{i}.png")
        Image.fromarray(pixels[..., 0] % 3).save(folder / f"{i}.bmp")
    loaders = fastai.SegmentationDataLoaders.from_label_func(
        folder,
        sorted(folder.glob("*.png")),
        lambda path: path.with_suffix(".bmp"),
        codes=["sky", "road", "car"],
        valid_pct=0.5,
        bs=2,
        num_workers=0,
        item_tfms=item_tfms,
        batch_tfms=[fastai.Flip(), fastai.Normalize.from_stats([0.1, 0.2, 0.3], [0.4, 0.5, 0.6])],
    )
    learn = fastai.unet_learner(loaders, fastai.resnet18, pretrained=False, **arguments)
    calibrate(learn.model, SHAPE)
    learn.create_opt()
    return learn


def test_what_weights_cannot_tell_is_printed_and_can_be_given(tmp_path, caplog):
    learn = learner(tmp_path, self_attention=True, act_cls=torch.nn.Mish, blur=True)
    path = learn.save("model")
    family, network = rebuild(path, model_args={"act_cls": "Mish", "blur": True})
    assert family == "fastai"
    assert_same_outputs(network.modules[0], learn.model)
    assert """--model-args '{"blur_final": true, "y_range": null}'""" in caplog.text
    assert "ImageNet" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "arguments"),
    [("Weight", {}), ("Batch", {"last_cross": False}), ("Spectral", {})],
)
@pytest.mark.exhaustive
def test_other_arguments_are_read_from_the_weights(tmp_path, norm, arguments):
    from fastai.layers import NormType

    learn = learner(tmp_path, norm_type=norm and NormType[norm], **arguments)
    assert_same_outputs(rebuild(learn.save("model", with_opt=False))[1].modules[0], learn.model)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_exported_learner_brings_its_own_steps(tmp_path):
    from fastai.vision.augment import Resize

    learn = learner(tmp_path, Resize((32, 64), method="squish"), blur=True)
    learn.export()
    with pytest.raises(jaxseg.JaxsegError, match="--trust"):
        rebuild(tmp_path / "export.pkl")
    model = networks.convert(tmp_path / "export.pkl", trust=True)
    assert_same_bits(jaxseg.to_torch(model), learn.model.state_dict())

    # fastai leaves its mask at the network's size, so compare on a picture that has that size.
    Image.open(tmp_path / "0.png").crop((0, 0, 64, 32)).save(tmp_path / "small.png")
    expected = learn.predict(tmp_path / "small.png")[0].numpy()
    assert len(np.unique(expected)) > 1
    actual = jaxseg.Predictor(model).segment(np.array(Image.open(tmp_path / "small.png")))
    assert model.recipe.steps[0].size == (32, 64)
    assert (actual == expected).mean() >= 0.999


@pytest.mark.slow
@pytest.mark.exhaustive
def test_saved_weights_convert_and_load_back_into_the_learner(tmp_path):
    learn = learner(tmp_path, self_attention=True, act_cls=torch.nn.Mish)
    before = {name: tensor.clone() for name, tensor in learn.model.state_dict().items()}
    folder = tmp_path / "model.jaxseg"
    flags = ("-o", folder, "--model-args", '{"act_cls": "Mish"}', "--input-shape", "3x96x128")
    result = run_cli("convert", learn.save("model"), *flags)
    assert result.code == 0, result.err
    networks.assert_exact(jaxseg.load(folder), learn.model, (3, 67, 99))
    assert run_cli("export", folder, "-o", tmp_path / "models" / "back.pth").code == 0
    for parameter in learn.model.parameters():
        parameter.data.zero_()
    learn.load("back", with_opt=False)
    assert_same_bits(learn.model.state_dict(), before)
