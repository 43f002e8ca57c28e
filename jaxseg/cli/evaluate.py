"""`jaxseg evaluate`: score a model on folders of images and masks, and print the report.

`training/scoring/evaluate.py` computes the scores.
"""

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
    from jaxseg.training.data.mask_pairs import MaskPairs
    from jaxseg.training.data.pairing import Pairing, find_pairs
    from jaxseg.training.scoring.evaluate import evaluate_images, evaluate_masks

    reading = file_flags.parse_reading(series, level, nodata, input_spacing)
    network = options.open_model(model, trust, overrides, layout)
    runner = NetworkRunner(network, layout, memory=memory, precision=precision, halos=halos)
    intake = Intake.of(network, axes, reading)
    align = file_flags.parse_align(align_by_header)
    pairing = Pairing(image_suffix, mask_suffix, skip_unlabelled, align, mask_series, intake.wanted)
    pairs = find_pairs(images, masks, network.recipe.channel_files, pairing)
    if network.recipe.decision == "none":
        report = evaluate_images(runner, ImagePairs(pairs, intake, network.classes), data_range)
        facts = _image_facts(report)
    else:
        folders = MaskPairs(pairs, intake, network.classes, parse_label(ignore), already_reduced)
        report = evaluate_masks(runner, folders, tolerance)
        facts = _mask_facts(report)
    count = ("Images", str(len(report["images"])))
    print(json.dumps(report, indent=1) if as_json else as_text([count, *facts]))


def _format_score(value: float | None, digits: int = 4) -> str:
    return "none" if value is None else f"{value:.{digits}f}"


def _image_facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    data_range = report["data_range"]
    peak = "each image's range" if data_range is None else f"a range of {data_range:g}"
    psnr = f"{_format_score(report['psnr'], 2)} dB, over {peak} (from {report['data_range_from']})"
    errors = [(name.upper(), _format_score(report[name])) for name in ("l1", "mse")]
    return [("PSNR", psnr), *errors]


def _mask_facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    def means(scores: dict[str, Any]) -> str:
        return (
            f"Dice {_format_score(scores['mean_dice'])}, HD95 {_format_score(scores['hd95'], 2)}, "
            f"surface Dice {_format_score(scores['surface_dice'])}"
        )

    facts = [(title, _format_score(report[name])) for name, title in _TITLES.items()]
    facts.append(("Mean over images", means(report)))
    for name, scores in report["classes"].items():
        lines = [
            f"Dice {_format_score(scores['dice'])}, IoU {_format_score(scores['iou'])}",
            f"mean over images: {means(scores)}",
        ]
        if scores["unmatched"]:
            lines.append(
                f"HD95 leaves out {scores['unmatched']} image(s) where only one mask has it"
            )
        if name == report["background"]:
            lines[0] += " (the background, which the figures above leave out)"
        facts.append((f"Class {name}", "\n".join(lines)))
    within = f"in {report['unit']}, and surface Dice is within {report['tolerance']:g}"
    return [*facts, ("Distances", within)]
