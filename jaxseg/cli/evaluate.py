"""`jaxseg evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxseg.cli import options
from jaxseg.cli.recipe_flags import Axes, recipe_flags
from jaxseg.display import as_text
from jaxseg.errors import each_notice_once
from jaxseg.recipe.overrides import Overrides

_TITLES = {"dice": "Dice", "iou": "IoU", "foreground_accuracy": "Foreground accuracy"}


@recipe_flags
def evaluate(
    model: Annotated[Path, typer.Argument(help="A model folder, or a checkpoint.")],
    images: options.Images,
    masks: options.Masks,
    ignore: options.Ignore = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, image by image.")] = False,
    axes: Axes = None,
    devices: options.Devices = None,
    mesh: options.MeshSizes = None,
    memory: options.Memory = None,
    precision: options.Precision = "float32",
    trust: options.Trust = False,
    *,
    overrides: Overrides,
) -> None:
    """Score a model's masks against the true ones."""
    layout = options.layout(devices, mesh)

    from jaxseg.inference.pipeline import Intake
    from jaxseg.inference.predictor import Predictor
    from jaxseg.training.evaluate import evaluate as score
    from jaxseg.training.folders import Folders
    from jaxseg.training.labels import parse_label
    from jaxseg.training.pairs import find_pairs

    network = options.open_model(model, trust, overrides, layout)
    predictor = Predictor(network, layout, memory=memory, precision=precision)
    with each_notice_once():
        pairs = find_pairs(images, masks, network.recipe.channel_files)
        folders = Folders(pairs, Intake.of(network, axes), network.classes, parse_label(ignore))
        found = score(predictor, folders)
    print(json.dumps(found, indent=1) if as_json else _table(found))


def _table(found: dict[str, Any]) -> str:
    def shown(value: float | None) -> str:
        return "none" if value is None else f"{value:.4f}"

    overall = [(title, shown(found[name])) for name, title in _TITLES.items()]
    classes = [
        (f"Class {name}", f"Dice {shown(scores['dice'])}, IoU {shown(scores['iou'])}")
        for name, scores in found["classes"].items()
    ]
    return as_text([("Images", str(len(found["images"]))), *overall, *classes])
