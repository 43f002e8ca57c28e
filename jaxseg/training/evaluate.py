"""Scoring the masks that `predict` would write against the true ones."""

from typing import Any

import numpy as np

from jaxseg.inference.pipeline import infer
from jaxseg.inference.predictor import Predictor
from jaxseg.training import metrics
from jaxseg.training.folders import Folders


def evaluate(predictor: Predictor, folders: Folders) -> dict[str, Any]:
    """Each metric over all pixels together, for each foreground class and for each image."""
    recipe, classes = folders.intake.recipe, len(folders.labels.values)
    counted = {}
    for pair in folders.examples:
        canvas, truth = folders.read(pair)
        counted[pair.image.name] = _counts(infer(predictor, recipe, canvas).classes, truth, classes)
    total = np.sum(list(counted.values()), 0)
    is_multilabel = recipe.decision == "multilabel"
    names = map(str, range(total.shape[1])) if is_multilabel else folders.labels.names()[1:]
    if recipe.names and len(set(recipe.names[1:])) == total.shape[1]:
        names = list(recipe.names[1:])
    return {
        **_scores(total),
        "classes": {name: _scores(total[:, i : i + 1]) for i, name in enumerate(names)},
        "images": {name: _scores(counts) for name, counts in counted.items()},
    }


def _counts(chosen: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """As `metrics.counts`, from decided classes. A multilabel mask has a channel an output."""
    columns = []
    for ours, theirs in zip(np.moveaxis(chosen, -1, 0), np.moveaxis(truth, -1, 0), strict=True):
        ours, theirs = ours[theirs >= 0], theirs[theirs >= 0]
        parts = (ours[ours == theirs], ours, theirs)
        columns.append([np.bincount(part, minlength=classes)[1:] for part in parts])
    return np.concatenate(columns, axis=1)


def _scores(counts: np.ndarray) -> dict[str, float | None]:
    return {k: None if np.isnan(v) else float(v) for k, v in metrics.scores(counts).items()}
