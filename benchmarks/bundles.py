"""Convert the segmentation bundles of MONAI's model zoo, unedited and with random weights.

    git clone https://github.com/Project-MONAI/model-zoo
    python -m benchmarks.bundles model-zoo/models [NAME ...] [--compare NAME ...]

Each is tried without --trust, and then with it. This runs the bundles' own code, to make their
weights. With --compare, the mask of a synthetic image is compared with the one from MONAI's own
transforms and inferer.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import monai
import nibabel
import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from benchmarks.report import Table
from jaxseg.converters.families.monai_bundle.trusted import own_code

BUNDLES = (
    *("segmentation_template", "spleen_ct_segmentation", "ventricular_short_axis_3label"),
    *("prostate_mri_anatomy", "pediatric_abdominal_ct_segmentation"),
    *("endoscopic_tool_segmentation", "swin_unetr_btcv_segmentation"),
    *("wholeBody_ct_segmentation", "brats_mri_segmentation"),
    *("pancreas_ct_dints_segmentation", "multi_organ_segmentation"),
    *("renalStructures_UNEST_segmentation", "wholeBrainSeg_Large_UNEST_segmentation"),
    *("renalStructures_CECT_segmentation", "spleen_deepedit_annotation", "vista2d", "vista3d"),
    *("pathology_nuclei_segmentation_classification", "pathology_nuclick_annotation"),
)


def their_parser(root: Path) -> Any:
    """MONAI's reading of the config, on the CPU, without the step that saves the mask."""
    (path,) = root.glob("configs/inference.*")
    copy = root / path.name
    text = path.read_text().replace("'cuda'", "'cpu'").replace("cuda:0", "cpu")
    copy.write_text(text.replace("map_location=", "weights_only=False, map_location="))
    parser = monai.bundle.ConfigParser()
    parser.read_config(copy)
    parser["bundle_root"] = str(root)
    network = parser["network_def"]
    if isinstance(network, dict) and network["_target_"] == "SwinUNETR":
        network.pop("img_size")
    after = parser["postprocessing"]
    after["transforms"] = [one for one in after["transforms"] if one["_target_"] != "SaveImaged"]
    return parser


def balance(network: Any, is_picture: bool) -> None:
    """Random weights give one class everywhere. Fit the norms and the last bias to some noise."""
    x = torch.rand(2, 3, 256, 256) if is_picture else torch.rand(1, 1, 64, 64, 64)
    for module in network.modules():
        if hasattr(module, "running_mean") and module.track_running_stats:
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(x)
        means = network.eval()(x).transpose(0, 1).flatten(1).mean(1)
        biases = [v for k, v in network.named_parameters() if k.endswith("bias")]
        next(bias for bias in reversed(biases) if bias.shape == means.shape).sub_(means)


def write_weights(root: Path, is_compared: bool = False) -> Any:
    """Give the network, or None for a bundle whose network cannot be built without downloads."""
    (root / "models").mkdir(exist_ok=True)
    if "search_code" in "".join(path.read_text() for path in root.glob("configs/inference.*")):
        space = monai.networks.nets.TopologySearch(num_blocks=12, num_depths=4, channel_mul=0.25)
        node, paths, cells, _ = space.decode()
        codes = {"node_a": node, "arch_code_a": paths, "arch_code_c": cells}
        torch.save(codes, root / "models" / "search_code_18590.pt")
    if root.name.startswith(("vista", "pathology_nuclei")):
        return None
    with own_code(root):
        network = their_parser(root).get_parsed_content("network_def")
    if is_compared:
        balance(network, their_parser(root)["network_def"].get("in_channels") == 3)
    name = "dynunet_FT.pt" if root.name.startswith("pediatric") else "model.pt"
    torch.save(network.state_dict(), root / "models" / name)
    return network.eval()


def jaxseg(*words: Any) -> str:
    """The last line of the error, or nothing if the command worked."""
    command = [sys.executable, "-m", "jaxseg", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    return (done.stderr.strip() or "It was killed.").splitlines()[-1] if done.returncode else ""


def write_image(root: Path) -> Path:
    is_picture = root.name.startswith("endoscopic")
    shape = (200, 150, 3) if is_picture else (48, 40, 24)
    field = gaussian_filter(np.random.default_rng(0).standard_normal(shape), 2)
    field /= field.std()
    if is_picture:
        Image.fromarray((128 + 50 * field).clip(0, 255).astype(np.uint8)).save(root / "image.png")
        return root / "image.png"
    volume = nibabel.Nifti1Image((100 * field).astype(np.float32), np.diag([-0.9, -1.1, 1.9, 1]))
    nibabel.save(volume, root / "image.nii.gz")
    return root / "image.nii.gz"


def keep_labels_whole(before: Any, after: Any) -> None:
    """MONAI would take labels through the inverse of a normalisation, or interpolate them."""
    for step in before.transforms:
        if isinstance(step, monai.transforms.NormalizeIntensityd):
            step.normalizer.tracing = False
            step.inverse = dict
    is_labels = False
    for step in after.transforms:
        is_labels |= isinstance(step, monai.transforms.AsDiscreted)
        if is_labels and isinstance(step, monai.transforms.Invertd):
            step.nearest_interp = (True,) * len(step.keys)


def compare(root: Path, network: Any) -> str:
    image = write_image(root)
    parser = their_parser(root)
    if "ITKReader" in str(parser["preprocessing"]) and not monai.data.image_reader.has_itk:
        del parser["preprocessing"]["transforms"][0]["reader"]  # nibabel gives the same here.
    names = ("preprocessing", "inferer", "postprocessing")
    with own_code(root):
        before, inferer, after = map(parser.get_parsed_content, names)
    keep_labels_whole(before, after)
    (batch,) = monai.data.DataLoader(monai.data.Dataset([{"image": image}], before))
    with torch.no_grad():
        batch["pred"] = inferer(batch["image"], network)
    theirs = after(monai.data.decollate_batch(batch)[0])["pred"].numpy()[0]
    mask = image.with_name("mask" + "".join(image.suffixes))
    if error := jaxseg("predict", root / "model.jaxseg", image, "-o", mask):
        return error
    if mask.suffix == ".png":
        ours = np.asarray(Image.open(mask)).T // 255
    else:
        ours = np.asarray(nibabel.load(mask).dataobj)
    rest = 1 - np.unique(theirs, return_counts=True)[1].max() / theirs.size
    return f"{(ours != theirs).sum()} of {ours.size:,} differ ({rest:.0%} not the commonest class)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", default=BUNDLES)
    parser.add_argument("--compare", nargs="*", default=())
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table = Table("Bundle", "Converts", "Against MONAI's mask")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            root = shutil.copytree(arguments.zoo / name, Path(folder, name))
            torch.manual_seed(0)
            network = write_weights(root, name in arguments.compare)
            convert = ("convert", root, "-o", root / "model.jaxseg")
            error = jaxseg(*convert)
            how = "Yes"
            if "--trust" in error:
                error = jaxseg(*convert, "--trust")
                how = "With `--trust`"
            is_compared = name in arguments.compare and not error
            table.add(name, error or how, compare(root, network) if is_compared else "")


if __name__ == "__main__":
    main()
