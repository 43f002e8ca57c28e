"""Checkpoints with several sets of weights, and weights in several files."""

import json
import re
import shlex
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import safetensors.torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import jaxseg
from jaxseg import JaxsegError
from tests.converters import networks
from tests.converters.networks import assert_same_bits, rebuild, saved
from tests.helpers import run_cli

MODEL = "tests.converters.networks:Small"


def small(seed):
    torch.manual_seed(seed)
    module = networks.Small()
    module.norm.running_mean.normal_()
    return module


PLAIN, AVERAGE = small(1).state_dict(), small(2).state_dict()
PARAMETERS = {name: value.detach() for name, value in small(2).named_parameters()}
# An average of parameters alone is used with the plain buffers.
COMPLETED = PLAIN | PARAMETERS
CRITIC = nn.Sequential(nn.Conv2d(2, 5, 3)).state_dict()


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def loaded(path, **options):
    return rebuild(path, **{"model": MODEL, **options})[1].modules[0].state_dict()


def offered(path, **options):
    """The keys that the refusal lists, read as a shell would read them."""
    with pytest.raises(JaxsegError, match="--weights") as refusal:
        loaded(path, **options)
    return [shlex.split(key)[0] for key in re.findall(r"--weights (.+)", str(refusal.value))]


UNDECIDED = {
    "BasicSR": ({"params": PLAIN, "params_ema": AVERAGE}, "params", "params_ema", AVERAGE),
    "timm": (
        {"state_dict_ema": prefixed("module.", AVERAGE), "state_dict": PLAIN},
        *("state_dict", "state_dict_ema.module", AVERAGE),
    ),
    "not mmengine": (
        {"state_dict": PLAIN, "ema_state_dict": AVERAGE},
        *("state_dict", "ema_state_dict", AVERAGE),
    ),
    "steps, but not mmengine's": (
        {"state_dict": PLAIN, "ema_state_dict": {"steps": 10, "shadow": AVERAGE}},
        *("state_dict", "ema_state_dict.shadow", AVERAGE),
    ),
    "meta, but not mmengine's": (
        {"meta": {}, "state_dict": PLAIN, "ema_state_dict": AveragedModel(small(2)).state_dict()},
        *("state_dict", "ema_state_dict.module", AVERAGE),
    ),
    "a suffix": (PLAIN | {f"{name}_ema": t for name, t in AVERAGE.items()}, ".", "ema", AVERAGE),
    "avg": ({"model": PLAIN, "model_avg": PARAMETERS}, "model", "model_avg", COMPLETED),
    "several rates": ({"model": PLAIN, "emas": [PARAMETERS]}, "model", "emas.0", COMPLETED),
    "prefixes": (
        {"state_dict": prefixed("model.", PLAIN) | prefixed("ema._orig_mod.", AVERAGE)},
        *("state_dict.model", "state_dict.ema", AVERAGE),
    ),
    "beside no prefix": (
        PLAIN | prefixed("ema.", AveragedModel(small(2)).state_dict()),
        *(".", "ema.module", AVERAGE),
    ),
    "an underscore": (PLAIN | prefixed("ema_", AVERAGE), ".", "ema", AVERAGE),
    "ema-pytorch": (
        {"step": torch.tensor(3)}
        | prefixed("online_model.", PLAIN)
        | prefixed("ema_model.", AVERAGE),
        *("online_model", "ema_model", AVERAGE),
    ),
    "a callback": (
        {"state_dict": PLAIN, "callbacks": {"EMA{'decay': 0.9}": {"weights": AVERAGE}}},
        *("state_dict", "callbacks.EMA{'decay': 0.9}.weights", AVERAGE),
    ),
    "teacher": ({"student": PLAIN, "teacher": AVERAGE}, "student", "teacher", AVERAGE),
    "a list": ([PLAIN, AVERAGE, 7], "0", "1", AVERAGE),
    "a pickled module": ({"model": PLAIN, "ema": small(2)}, "model", "ema", AVERAGE),
    "an object": (
        {"model": PLAIN, "ema": SimpleNamespace(decay=0.9, shadow=PARAMETERS)},
        *("model", "ema.shadow", COMPLETED),
    ),
    "torch_ema": (
        {"model": PLAIN, "ema": {"decay": 0.9, "shadow_params": list(PARAMETERS.values())}},
        *("model", "ema.shadow_params", COMPLETED),
    ),
    "in the optimiser": (
        {"state_dict": PLAIN, "optimizer_states": [{"ema": tuple(PARAMETERS.values())}]},
        *("state_dict", "optimizer_states.0.ema", COMPLETED),
    ),
    "names without dots": (
        prefixed("model.", PLAIN)
        | {"model_ema.decay": torch.tensor(0.9)}
        | {"model_ema." + name.replace(".", ""): value for name, value in PARAMETERS.items()},
        *("model", "model_ema", COMPLETED),
    ),
}


@pytest.mark.parametrize("kind", UNDECIDED)
def test_where_the_format_does_not_say_each_set_is_offered_and_loads(tmp_path, kind):
    contents, plain_key, other_key, other = UNDECIDED[kind]
    path = saved(tmp_path, contents)
    assert offered(path) == [plain_key, other_key]
    assert_same_bits(loaded(path, weights=plain_key), PLAIN)
    assert_same_bits(loaded(path, weights=other_key), other)
    assert offered(path, weights="absent") == [plain_key, other_key]


@pytest.mark.parametrize(
    ("key", "expected"), [("model", PLAIN), ("ema", AVERAGE), ("ema.", AVERAGE)]
)
def test_part_of_a_key_is_enough(tmp_path, key, expected):
    state = prefixed("model.", PLAIN) | prefixed("ema.model.", AVERAGE)
    assert_same_bits(loaded(saved(tmp_path, {"state_dict": state}), weights=key), expected)


MMCV = {"ema_" + name.replace(".", "_"): tensor for name, tensor in PLAIN.items()}
AUXILIARY = {"auxiliary_head.conv.weight": CRITIC["0.weight"]}
DECIDED = {
    "mmengine": {
        "state_dict": AVERAGE | AUXILIARY,
        "ema_state_dict": {"steps": torch.tensor(3)} | prefixed("module.", PLAIN),
    },
    "mmcv": {
        "state_dict": AVERAGE
        | AUXILIARY
        | MMCV
        | {"ema_auxiliary_head_conv_weight": CRITIC["0.weight"]}
    },
    "equal copies": {"model": AVERAGE, "ema": small(2).state_dict()},
    "a discriminator": {"D": CRITIC, "D_ema": CRITIC, "G": AVERAGE},
    "prefixes of a GAN": prefixed("critic.", CRITIC) | prefixed("generator.", AVERAGE),
    "a wider teacher": {"teacher": networks.Small(classes=5).state_dict(), "student": AVERAGE},
    "a deeper teacher": {"teacher": PLAIN | prefixed("more.", CRITIC), "student": AVERAGE},
    "an argument": {"state_dict": AVERAGE, "hyper_parameters": {"net": small(1)}},
}


@pytest.mark.parametrize("kind", DECIDED)
def test_where_only_one_set_can_be_meant_it_is_used(tmp_path, kind):
    assert_same_bits(loaded(saved(tmp_path, DECIDED[kind])), AVERAGE)


def test_a_chosen_set_that_does_not_fit_is_never_swapped_for_one_that_does(tmp_path):
    for kind, key in (("a discriminator", "D"), ("a wider teacher", "teacher")):
        with pytest.raises(JaxsegError, match="do not fit"):
            loaded(saved(tmp_path, DECIDED[kind]), weights=key)


def test_lightnings_own_average_is_the_one_in_its_state_dict(tmp_path):
    callbacks = pytest.importorskip("lightning.pytorch.callbacks")
    callback, contents = callbacks.WeightAveraging(), {"state_dict": PLAIN}
    callback._average_model = AveragedModel(small(2))
    callback.on_save_checkpoint(None, None, contents)
    path = saved(tmp_path, contents)
    assert_same_bits(loaded(path), AVERAGE)
    assert_same_bits(loaded(path, weights="current_model_state"), PLAIN)


def test_a_recognised_network_is_chosen_in_the_same_way(tmp_path):
    student, teacher = (networks.milesial(widths=widths) for widths in ((4, 6), (6, 8, 8)))
    path = saved(tmp_path, {"student": student, "teacher": teacher, "disc": CRITIC})
    assert offered(path, model=None)
    assert_same_bits(loaded(path, model=None, weights="teacher"), teacher)
    assert_same_bits(loaded(path, model=None, weights="student"), student)
    assert_same_bits(loaded(saved(tmp_path, {"D": CRITIC, "G": student}), model=None), student)


def test_a_layer_after_a_recognised_network_is_not_dropped(tmp_path):
    unet = networks.milesial(widths=(4, 6))
    path = saved(tmp_path, prefixed("unet.", unet) | prefixed("refine.", CRITIC))
    assert offered(path, model=None) == ["unet"]
    assert_same_bits(loaded(path, model=None, weights="unet"), unet)


def test_a_mean_beside_the_network_is_not_dropped(tmp_path):
    from jaxseg.recipe.overrides import Overrides

    path = saved(tmp_path, prefixed("model.", PLAIN) | {"mean": torch.tensor([0.25, 0.5, 1])})
    with pytest.raises(JaxsegError, match=r"(?s)0\.25, 0\.5, 1.*--mean.*--skip-unsupported"):
        loaded(path)
    assert_same_bits(loaded(path, overrides=Overrides(mean=(0.25, 0.5, 1))), PLAIN)


@pytest.mark.parametrize(
    ("average", "key"),
    [
        (small(2), "ema"),
        (SimpleNamespace(module=small(2)), "ema.module"),
        (AVERAGE, "ema"),
    ],
)
def test_pickled_models_are_chosen_too(tmp_path, average, key):
    path = saved(tmp_path, {"model": small(1), "ema": average, "loss": nn.BCELoss(torch.ones(2))})
    options = {"model": None, "trust": True}
    assert offered(path, **options) == ["model", key]
    assert_same_bits(loaded(path, weights="ema", **options), AVERAGE)
    assert_same_bits(loaded(path, weights="model", **options), PLAIN)


def test_a_part_of_a_pickled_model_can_be_chosen(tmp_path):
    path = saved(tmp_path, nn.ModuleDict({"student": small(1), "teacher": small(2)}))
    assert_same_bits(loaded(path, model=None, trust=True, weights="teacher"), AVERAGE)


def sharded(folder, name, write):
    stem, suffix = name.split(".")
    files = {key: f"{stem}-0000{1 + i % 2}-of-00002.{suffix}" for i, key in enumerate(PLAIN)}
    for file in set(files.values()):
        write({key: PLAIN[key] for key in PLAIN if files[key] == file}, folder / file)
    (index := folder / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    return index, folder / min(files.values())


@pytest.mark.parametrize(
    ("name", "write"),
    [("model.safetensors", safetensors.torch.save_file), ("pytorch_model.bin", torch.save)],
)
def test_shards_load_by_folder_index_or_one_of_them(tmp_path, name, write):
    index, shard = sharded(tmp_path, name, write)
    torch.save({"epochs": 3}, tmp_path / "training_args.bin")
    for path in (tmp_path, index, shard):
        assert_same_bits(loaded(path), PLAIN)
    text = index.read_text()
    index.unlink()
    assert_same_bits(loaded(tmp_path), PLAIN)
    index.write_text(text.replace(shard.name, f"../{tmp_path.name}/{shard.name}"))
    with pytest.raises(JaxsegError, match="not a file beside it"):
        loaded(tmp_path)
    index.write_text(text)
    shard.unlink()
    with pytest.raises(JaxsegError, match=shard.name):
        loaded(tmp_path)


def test_the_command_converts_the_chosen_set_and_predict_points_to_it(tmp_path):
    plain = networks.milesial(widths=(4, 6))
    average = plain | {"outc.conv.bias": plain["outc.conv.bias"] + 1}
    path = saved(tmp_path, {"params": plain, "params_ema": average})
    result = run_cli("plan", path, "--shape", "32x32")
    assert result.code == 1
    assert f"jaxseg convert {path} --weights params_ema" in result.err
    assert run_cli("convert", path, "--weights", "params_ema").code == 0
    assert_same_bits(jaxseg.to_torch(jaxseg.load(tmp_path / "model.jaxseg")), average)
