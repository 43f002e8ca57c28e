import argparse
import functools
import re

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import jaxseg
from jaxseg.converters.families.milesial import MilesialUNet
from jaxseg.recipe import Resize
from tests.converters import networks
from tests.converters.networks import assert_exact, assert_same_bits, convert, rebuild, saved

TINY = (4, 6)
MESHES = [{"height": n} for n in (1, 2, 3, 4, 6, 8)] + [{"height": 2, "width": 2}]
# Whether it is bilinear, and its classes.
VARIANTS = [(False, 3), (True, 1), (False, 1), (True, 3)]
SIZES = [(135, 241), (37, 51)]
QUICK = [(2, VARIANTS[0], SIZES[0]), (5, VARIANTS[0], SIZES[1]), (6, VARIANTS[1], SIZES[1])]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def get(bilinear, classes):
        state = networks.milesial(classes, bilinear=bilinear)
        return convert(saved(tmp_path_factory.mktemp("milesial"), state)), state

    return get


def cases():
    """Two variants on each mesh and size, all four on 2×2."""
    for i, mesh in enumerate(MESHES):
        for variant in VARIANTS if "width" in mesh else VARIANTS[:2]:
            for size in SIZES:
                quick = (i, variant, size) in QUICK
                name = "-".join(map(str, [*mesh.values(), *variant, *size]))
                marks = [] if quick else [pytest.mark.slow, pytest.mark.exhaustive]
                yield pytest.param(mesh, variant, size, marks=marks, id=name)


@pytest.mark.parametrize(("mesh", "variant", "size"), list(cases()))
def test_exact_on_every_mesh(converted, mesh, variant, size):
    model, state = converted(*variant)
    assert isinstance(model, jaxseg.UNet)
    reference = functools.partial(networks.run_milesial, state)
    assert_exact(model, reference, (3, *size), jaxseg.make_mesh(**mesh))


def test_the_deepest_level_matters_to_these_tests():
    state, x = networks.milesial(), networks.picture((3, 37, 51))
    before = networks.run_milesial(state, x)
    state["up1.up.weight"] = state["up1.up.weight"].flip(2)
    assert (networks.run_milesial(state, x) - before).abs().max() > 1e-2 * before.abs().max()


@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_export_gives_the_checkpoint_back(converted, variant):
    model, state = converted(*variant)
    assert_same_bits(jaxseg.to_torch(model), state)


def test_first_layout_with_biases_in_half_precision(tmp_path):
    state = networks.milesial(bias=True, widths=(4, 6, 8), in_channels=1)
    state = {name: t.half() if t.is_floating_point() else t for name, t in state.items()}
    old = {
        name.replace("inc.double_conv", "inc.conv.conv")
        .replace("maxpool_conv.1.double_conv", "mpconv.1.conv")
        .replace("conv.double_conv", "conv.conv"): tensor
        for name, tensor in state.items()
    }
    model = convert(saved(tmp_path, old, _use_new_zipfile_serialization=False))
    single = {name: tensor.float() for name, tensor in state.items()}
    assert_exact(model, functools.partial(networks.run_milesial, single), (1, 21, 30))
    assert_same_bits(jaxseg.to_torch(model), old)


@pytest.mark.parametrize("prefix", ["", "module.", "model._orig_mod.module.", "_orig_mod.net."])
@pytest.mark.parametrize("wrapper", [None, "state_dict", "model_state_dict", "model", "weights"])
def test_wrappers_and_prefixes(tmp_path, prefix, wrapper):
    state = networks.milesial(widths=TINY)
    contents = {prefix + name: tensor for name, tensor in state.items()}
    if wrapper:
        contents = {
            "optimizer": {"state": {"a.step": torch.ones(1)}},
            "loss": torch.ones(()),
            "best": np.float64(0.9),
            "arguments": argparse.Namespace(lr=0.1),
            wrapper: contents,
        }
    family, network = rebuild(saved(tmp_path, {**contents, "mask_values": [0, 255]}))
    assert (family, network.recipe.labels) == ("milesial", (0, 255))
    assert isinstance(network.modules[0], MilesialUNet)
    assert_same_bits(network.modules[0].state_dict(), state)


@pytest.mark.parametrize(
    ("classes", "values", "labels"),
    [
        (2, None, None),
        (1, [False, True], (0, 1)),
        (2, [[0, 0, 0], [255, 0, 9]], ((0, 0, 0), (255, 0, 9))),
        (2, np.array([0, 7], np.uint8), (0, 7)),
        (2, torch.tensor([0, 7]), (0, 7)),
        (3, [1, 9], (1, 9, 0)),
        (2, [0, 5, 9], (0, 5)),
    ],
)
def test_mask_values(tmp_path, caplog, classes, values, labels):
    state = {**networks.milesial(classes, widths=TINY), "mask_values": values}
    recipe = rebuild(saved(tmp_path, state))[1].recipe
    assert recipe.labels == labels
    assert recipe.steps[0] == Resize(scale=1)
    assert "--scale" in caplog.text
    assert ("mask values for" in caplog.text) == (labels in [(1, 9, 0), (0, 5)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention.weight": torch.ones(1)}, "Left over: attention.weight"),
        ({"inc.double_conv.1.running_var": None}, "Missing: inc.double_conv.1.running_var"),
        ({"up1.conv.double_conv.3.weight": None}, "Missing: 'up1.conv.double_conv.3.weight'"),
        ({"inc.double_conv.3.weight": torch.ones(4, 4, 5, 5)}, "Wrong shape: inc.double_conv.3"),
        ({"mask_values": "road"}, "mask_values"),
    ],
)
def test_a_changed_network_is_refused(tmp_path, change, message):
    state = {k: v for k, v in (networks.milesial(widths=TINY) | change).items() if v is not None}
    with pytest.raises(jaxseg.JaxsegError, match=re.escape(message)):
        rebuild(saved(tmp_path, state))


def test_tensors_outside_the_network_are_reported(tmp_path, caplog):
    state = {f"net.{name}": tensor for name, tensor in networks.milesial(widths=TINY).items()}
    rebuild(saved(tmp_path, {"state_dict": {**state, "loss.weight": torch.ones(2)}}))
    assert "Not used, being outside the network 'net': loss.weight" in caplog.text
