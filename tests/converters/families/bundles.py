"""Small bundles in the model zoo's style, and MONAI's own reading of them."""

import copy
import json
import warnings

import monai
import torch
import yaml

from jaxseg.converters.families.monai_bundle.config import Config
from jaxseg.converters.families.monai_bundle.recipe import read_procedure
from jaxseg.converters.loading.source import Omissions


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
LARGEST = step("KeepLargestConnectedComponentd", "pred", connectivity=1)
PAINT = (
    "$lambda y: torch.where(y[[2]]>0, 4, torch.where(y[[0]] > 0, 1, torch.where(y[[1]] > 0, 2, 0)))"
)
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


def recipe_of(root, settings):
    return read_procedure(Config(write_bundle(root, settings)), Omissions()).recipe(3)


def their_parts(settings, *names):
    parser = monai.bundle.ConfigParser(copy.deepcopy(settings))
    with warnings.catch_warnings(action="ignore"):
        return [parser.get_parsed_content(name) for name in names]
