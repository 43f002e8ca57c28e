import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
monai = pytest.importorskip("monai")


from jaxseg.converters import families
from jaxseg.converters.families.monai_bundle.config import Config, Expression
from jaxseg.converters.loading.source import Options, Source
from jaxseg.errors import JaxsegError
from tests.converters.families.bundles import (
    ARGMAX,
    CROP,
    HALF,
    LARGEST,
    SIGMOID,
    SPACING,
    USUAL,
    config,
    invert,
    recipe_of,
    step,
    their_parts,
    write_bundle,
)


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
    assert recipe_of(tmp_path, config(post=post)).threshold == 0.3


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
        (config([{**SPACING, "mode": 3}]), "Spacingd' at .*, with mode=3"),
        (config([{**CROP, "select_fn": "$lambda x: x > 9"}]), "select_fn"),
        (config([step("CastToTyped", dtype="$torch.uint8")]), "dtype"),
        (config([{**SPACING, "pixdim": "$np.ones(3)"}]), "2::pixdim is the Python.*--trust"),
        (config(post=[LARGEST, ARGMAX]), "KeepLargest.*transforms::0.*no AsDiscrete"),
        (config(post=[ARGMAX, step("Lambdad", "pred", func="$lambda x: x + 1")]), "x \\+ 1"),
        (config([step("CastToTyped", dtype="uint8"), step("Clicksd")]), "'Clicksd' at pre.*::3"),
        (config([{**CROP, "mode": "minimum"}]), "mode='minimum'"),
        (config(network_def={"_target_": "UNet", "depth": 3}), "Remove network_def::depth"),
        (config(inferer={"_target_": "PatchInferer"}), "PatchInferer"),
        (config(evaluator={"_target_": "scripts.Ensemble"}), "scripts.Ensemble"),
        (config(side="@side"), "circular"),
        (config(side="@nothing"), "refers to nothing"),
        (config(side="@a0", a30=1, **{f"a{i}": [f"@a{i + 1}"] * 2 for i in range(30)}), "limits"),
    ],
)
def test_what_cannot_be_reproduced_is_named(tmp_path, settings, message):
    write_bundle(tmp_path, settings)
    with pytest.raises(JaxsegError, match=message):
        families.load(Source(tmp_path))


def test_one_flag_goes_on_without_every_step_that_is_named(tmp_path, caplog):
    write_bundle(tmp_path, config([step("GaussianSmoothd"), SPACING, {**CROP, "mode": "minimum"}]))
    with pytest.raises(JaxsegError, match="--skip-unsupported"):
        families.load(Source(tmp_path))
    recipe = families.load(Source(tmp_path, Options(skip_unsupported=True)))[1].recipe
    assert "GaussianSmoothd" in caplog.text and "CropForegroundd" in caplog.text
    assert recipe == recipe_of(tmp_path, config([SPACING]))


def test_the_bundles_code_runs_only_with_trust(tmp_path):
    marker = tmp_path / "ran"
    code = f"import torch\nopen({str(marker)!r}, 'w').close()\nclass Net(torch.nn.Conv3d): pass\n"
    (tmp_path / "own_bundle_net.py").write_text(code)
    own = {"_target_": "own_bundle_net.Net", "in_channels": 1, "out_channels": 3, "kernel_size": 1}
    expression = f"$open({str(marker)!r}, 'w')"
    for definition in (
        own,
        {**config()["network_def"], "act": own},
        {"_target_": "monai.networks.nets.unet.torch.nn.Identity"},
        {**config()["network_def"], "dropout": expression},
        expression,
    ):
        write_bundle(tmp_path, config(network_def=definition, imports=[expression]))
        with pytest.raises(JaxsegError, match="--trust"):
            families.load(Source(tmp_path))
        assert not marker.exists()
    write_bundle(tmp_path, config(network_def=own), torch.nn.Conv3d(1, 3, 1))
    assert (
        type(families.load(Source(tmp_path, Options(trust=True)))[1].modules[0]).__name__ == "Net"
    )


@pytest.mark.filterwarnings("ignore")
def test_with_trust_monai_works_out_the_rest_on_the_cpu(tmp_path):
    settings = config(
        [{**SPACING, "pixdim": "$np.ones(3).tolist()"}],
        found="$torch.load(@bundle_root + '/models/found.pt', map_location=torch.device('cuda'))",
    )
    settings["network_def"]["channels"] = "$@found['widths'].tolist()"
    write_bundle(tmp_path, settings)
    torch.save({"widths": np.array([6, 8])}, tmp_path / "models" / "found.pt")
    network = families.load(Source(tmp_path, Options(trust=True)))[1]
    assert (network.modules[0].channels, network.recipe.steps[0].spacing) == ([6, 8], (1, 1, 1))


VALUES = {"n": 5, "size": [8, 4], "on": {"fine": False}, "names": {"a": 1, "b": 0}, "text": "x"}


@pytest.mark.parametrize(
    "text",
    [
        "$@size ",
        "$len(@names) + @n * 2 - 1",
        "$1.0 - float(@n) / float(@size#0)",
        "$((@size::0 - @n) // 2,) * 4",
        "$[1.5] * 3 if @on#fine else [3, -2**2, 7 % 4]",
        "$not @on::fine and 0 < @n <= 5 or None",
        "$@size[::-1] + list(range(3))",
        "${'k': @names['a'], @text: max(@size)}",
        '$f"{@text}_{@n}.pt"',
        "$monai.utils.CommonKeys.PRED",
        "$monai.utils.enums.BlendMode.GAUSSIAN",
    ],
)
def test_expressions_that_are_data_have_monais_values(tmp_path, text):
    (tmp_path / "c.json").write_text(json.dumps({**VALUES, "it": text}))
    (theirs,) = their_parts({**VALUES, "it": text}, "it")
    theirs = theirs if isinstance(theirs, int | float | str) else json.loads(json.dumps(theirs))
    assert Config(tmp_path / "c.json").first("it") == theirs


@pytest.mark.parametrize(
    "text", ["$print(1)", "$@text.upper()", "$9**9**9", "$[[0] * 999] * 999", "$1 / 0", "$(", "$x"]
)
def test_other_expressions_are_left_as_they_are(tmp_path, text):
    (tmp_path / "c.json").write_text(json.dumps({**VALUES, "it": text}))
    assert Config(tmp_path / "c.json").first("it") == Expression("it", text)


def test_weights_are_those_that_the_config_names(tmp_path):
    loader = {
        "_target_": "CheckpointLoader",
        "_disabled_": "$not os.path.exists(@bundle_root)",
        "load_path": "$os.path.join(@bundle_root, 'models', 'tuned.pt')",
        "load_dict": {"average": "@network"},
    }
    write_bundle(tmp_path, config(handlers=[loader]))
    with pytest.raises(JaxsegError, match=r"no models/tuned\.pt"):
        families.load(Source(tmp_path))
    weights = torch.load(tmp_path / "models" / "model.pt")
    ones = {name: torch.ones_like(tensor) for name, tensor in weights.items()}
    torch.save({"model": weights, "average": ones}, tmp_path / "models" / "tuned.pt")
    assert all((one == 1).all() for one in families.load(Source(tmp_path))[1].stored[0].values())


def test_arguments_that_monai_has_dropped(tmp_path):
    former = {**config()["network_def"], "dimensions": 3, "img_size": 24}
    del former["spatial_dims"]
    threshold = step("AsDiscreted", "pred", threshold_values=True, logit_thresh=0.3)
    write_bundle(tmp_path, config(post=[SIGMOID, threshold], network_def=former))
    network = families.load(Source(tmp_path))[1]
    assert (network.modules[0].dimensions, network.recipe.threshold) == (3, 0.3)


def test_labels_that_monai_would_average_are_brought_back_whole(tmp_path, caplog):
    recipe = recipe_of(tmp_path, config([SPACING], [ARGMAX, invert(False)]))
    assert (recipe.restore, recipe.steps[0].back) == ("labels", "nearest")
    assert "averages labels" in caplog.text
