"""Scoring what `predict` would write against the true masks or images."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxseg.display import by
from jaxseg.errors import JaxsegError, notice
from jaxseg.io import Image
from jaxseg.lazy import in_memory
from jaxseg.pipeline.result import infer
from jaxseg.predictor import Predictor
from jaxseg.training import metrics
from jaxseg.training.folders import Folders
from jaxseg.training.image_pairs import ImagePairs
from jaxseg.training.surfaces import surface_scores

Scores = dict[str, Any]
_OF_A_CASE = ("dice", "hd95", "surface_dice")
_MEANS = ("mean_dice", "hd95", "surface_dice")
_MICRONS = {"µm": 1.0, "mm": 1e3, "m": 1e6}


def evaluate(predictor: Predictor, folders: Folders, tolerance: float = 1.0) -> Scores:
    """Scores for each class and each image. Those of all classes leave out the background.

    "dice", "iou" and "foreground_accuracy" pool all pixels. The others are means over the images.
    """
    recipe, names = folders.intake.recipe, folders.class_names()
    images, total, unit = {}, np.zeros((3, len(names))), ""
    for pair in folders.examples:
        image, canvas = folders.open(pair)
        chosen = in_memory(infer(predictor, recipe, canvas).classes)
        spacing, unit = _spacing(image, unit)
        counts, classes = [], {}
        masks = _masks(chosen, folders.truth(pair, image), len(names), recipe.decision)
        for name, (ours, theirs) in zip(names, masks, strict=True):
            counts.append([np.count_nonzero(part) for part in (ours & theirs, ours, theirs)])
            dice = metrics.class_dice(np.array(counts[-1]))
            classes[name] = metrics.plain(
                {"dice": dice} | surface_scores(ours, theirs, spacing, tolerance)
            )
        total += np.transpose(counts)
        images[pair.image.name] = metrics.plain(metrics.scores(np.transpose(counts))) | {
            "classes": classes
        }
    if not total[2].any():
        raise JaxsegError("No pixel of the masks counts, so there is no score. Check --ignore.")
    if (only := metrics.only_class(total)) is not None:
        notice(f"The model predicts only one class, {names[only]}, in every image.")
    classes = {
        name: metrics.plain(metrics.scores(total[:, [0, i]]))
        | _over_cases([image["classes"][name] for image in images.values()])
        for i, name in enumerate(names)
    }
    return {
        **metrics.plain(metrics.scores(total)),
        **{key: _mean(classes[name][key] for name in names[1:]) for key in _MEANS},
        "unit": unit,
        "tolerance": tolerance,
        "classes": classes,
        "images": images,
    }


def evaluate_images(predictor: Predictor, pairs: ImagePairs) -> Scores:
    """Each image's errors in its own units, and their means."""
    images = {}
    for pair in pairs.examples:
        image, canvas = pairs.open(pair)
        ours = in_memory(infer(predictor, pairs.intake.recipe, canvas).mask())
        theirs, weights = pairs.truth(pair, image)
        if ours.shape != theirs.shape:
            raise JaxsegError(
                f"The model makes {by(ours.shape[:-1])} pixels of {image.name}, but {pair.mask} is "
                f"{by(theirs.shape[:-1])}."
            )
        ours, theirs = (array[weights[..., 0] > 0].astype(float) for array in (ours, theirs))
        if theirs.size:
            squared = np.mean((ours - theirs) ** 2)
            psnr = metrics.psnr(float(squared), float(np.ptp(theirs)))
            images[pair.image.name] = metrics.plain(
                {"psnr": psnr, "l1": abs(ours - theirs).mean(), "mse": squared}
            )
    means = {key: _mean(each[key] for each in images.values()) for key in ("psnr", "l1", "mse")}
    return means | {"images": images}


def _masks(chosen: np.ndarray, truth: np.ndarray, classes: int, decision: str) -> Iterable[Any]:
    """For each class, where it is predicted and where it is true, among the pixels that count."""
    if decision != "multilabel":
        for number in range(classes):
            yield (chosen[..., 0] == number) & (truth[..., 0] >= 0), truth[..., 0] == number
        return
    yield (chosen == 0).all(-1) & (truth >= 0).all(-1), (truth == 0).all(-1)
    for output in range(classes - 1):
        yield (chosen[..., output] > 0) & (truth[..., output] >= 0), truth[..., output] > 0


def _spacing(image: Image, unit: str) -> tuple[list[float], str]:
    """An image's spacing in `unit`, which the first image sets."""
    own = (image.unit or ("mm" if image.kind == "medical" else "µm")) if image.spacing else "pixels"
    spacing, unit = [image.spacing.get(axis, 1.0) for axis in image.spatial_axes], unit or own
    if own in _MICRONS and unit in _MICRONS:
        return [size * _MICRONS[own] / _MICRONS[unit] for size in spacing], unit
    if own != unit:
        notice(
            f"Some images are measured in {unit} and some in {own}, so the mean distances mix the "
            "two. Give one spacing with --input-spacing."
        )
    return spacing, unit


def _over_cases(cases: list[Scores]) -> Scores:
    """A case with the class in only one of its masks has no HD95, so such are counted."""
    means = {
        mean: _mean(case[key] for case in cases)
        for mean, key in zip(_MEANS, _OF_A_CASE, strict=True)
    }
    unmatched = sum(case["hd95"] is None and case["dice"] is not None for case in cases)
    return means | {"unmatched": unmatched}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
