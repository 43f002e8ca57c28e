"""`jaxseg evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxseg._utils.formatting import as_text
from jaxseg.cli import file_flags, options
from jaxseg.cli.recipe_flags import Axes, recipe_flags
from jaxseg.recipe.overrides import Overrides

_TITLES = {"dice": "Dice", "iou": "IoU", "foreground_accuracy": "Foreground accuracy"}


@recipe_flags
def evaluate(
    model: Annotated[Path, typer.Argument(help="A model folder, or a checkpoint.")],
    images: options.Images,
    masks: options.Masks,
    ignore: options.Ignore = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, image by image.")] = False,
    tolerance: Annotated[
        float, typer.Option(min=0, help="For surface Dice, in the images' unit of length.")
    ] = 1.0,
    axes: Axes = None,
    series: file_flags.Series = None,
    mask_series: file_flags.MaskSeries = None,
    level: file_flags.Level = None,
    nodata: file_flags.Nodata = None,
    input_spacing: file_flags.InputSpacing = None,
    image_suffix: file_flags.ImageSuffix = None,
    mask_suffix: file_flags.MaskSuffix = None,
    skip_unlabelled: file_flags.SkipUnlabelled = False,
    align_by_header: file_flags.AlignByHeader = None,
    already_reduced: file_flags.AlreadyReduced = False,
    data_range: file_flags.DataRange = None,
    devices: options.Devices = None,
    mesh: options.MeshSizes = None,
    memory: options.Memory = None,
    precision: options.Precision = "float32",
    halos: options.Halos = "auto",
    trust: options.Trust = False,
    *,
    overrides: Overrides,
) -> None:
    """Score a model's masks, or its images, against the true ones."""
    layout = options.layout(devices, mesh)

    from jaxseg.inference.prepare import Intake
    from jaxseg.inference.runner import NetworkRunner
    from jaxseg.training.data.image_pairs import ImagePairs
    from jaxseg.training.data.labels import parse_label
    from jaxseg.training.data.mask_pairs import Folders
    from jaxseg.training.data.pairing import Pairing, find_pairs
    from jaxseg.training.scoring.evaluate import evaluate as score
    from jaxseg.training.scoring.evaluate import evaluate_images

    reading = file_flags.parse_reading(series, level, nodata, input_spacing)
    network = options.open_model(model, trust, overrides, layout)
    runner = NetworkRunner(network, layout, memory=memory, precision=precision, halos=halos)
    intake = Intake.of(network, axes, reading)
    align = file_flags.parse_align(align_by_header)
    pairing = Pairing(image_suffix, mask_suffix, skip_unlabelled, align, mask_series, intake.wanted)
    pairs = find_pairs(images, masks, network.recipe.channel_files, pairing)
    if network.recipe.decision == "none":
        found = evaluate_images(runner, ImagePairs(pairs, intake, network.classes), data_range)
        peak = (
            "each image's range"
            if found["data_range"] is None
            else f"a range of {found['data_range']:g}"
        )
        psnr = f"{_shown(found['psnr'], 2)} dB, over {peak} (from {found['data_range_from']})"
        facts = [("PSNR", psnr)]
        facts += [(name.upper(), _shown(found[name])) for name in ("l1", "mse")]
    else:
        folders = Folders(pairs, intake, network.classes, parse_label(ignore), already_reduced)
        found = score(runner, folders, tolerance)
        facts = _facts(found)
    count = ("Images", str(len(found["images"])))
    print(json.dumps(found, indent=1) if as_json else as_text([count, *facts]))


def _shown(value: float | None, digits: int = 4) -> str:
    return "none" if value is None else f"{value:.{digits}f}"


def _facts(found: dict[str, Any]) -> list[tuple[str, str]]:
    def means(scores: dict[str, Any]) -> str:
        return (
            f"Dice {_shown(scores['mean_dice'])}, HD95 {_shown(scores['hd95'], 2)}, "
            f"surface Dice {_shown(scores['surface_dice'])}"
        )

    facts = [(title, _shown(found[name])) for name, title in _TITLES.items()]
    facts.append(("Mean over images", means(found)))
    for name, scores in found["classes"].items():
        lines = [
            f"Dice {_shown(scores['dice'])}, IoU {_shown(scores['iou'])}",
            f"mean over images: {means(scores)}",
        ]
        if scores["unmatched"]:
            lines.append(
                f"HD95 leaves out {scores['unmatched']} image(s) where only one mask has it"
            )
        if name == found["background"]:
            lines[0] += " (the background, which the figures above leave out)"
        facts.append((f"Class {name}", "\n".join(lines)))
    within = f"in {found['unit']}, and surface Dice is within {found['tolerance']:g}"
    return [*facts, ("Distances", within)]
