"""From the network's output to a mask on the image's own grid.

Every array here has a last axis of channels. `classes` are 0, 1, 2..., and a mask holds the
recipe's label values in their place.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxseg.errors import JaxsegError
from jaxseg.recipe.canvas import Move
from jaxseg.recipe.recipe import Recipe
from jaxseg.recipe.units import Units


@dataclass(frozen=True)
class Rule:
    """The recipe's decision, pixel by pixel, on NumPy or JAX arrays.

    A pixel whose outputs are not finite gets the largest value of the type, which `checked` finds.
    """

    decision: str
    threshold: float | None
    activated: bool
    region_classes: tuple[int, ...] = ()  # What each output paints, if that is not 1, 2, 3...

    @classmethod
    def of(cls, recipe: Recipe) -> "Rule":
        painted = tuple(recipe.region_classes(len(recipe.regions)))
        return cls(recipe.decision, recipe.threshold, recipe.activated, painted)

    def __call__(self, output: Any) -> Any:
        xp = output.__array_namespace__()
        count = output.shape[-1]
        dtype = class_type(count)
        if self.decision == "regions":
            painted = self.above(output) * xp.asarray(self.painted(count), dtype=dtype)
            classes = xp.max(painted, axis=-1, keepdims=True)
        elif self.decision == "multilabel" or count == 1:
            classes = self.above(output)
        elif self.threshold is None:
            classes = xp.argmax(output, axis=-1, keepdims=True)
        else:
            classes = self.above(output[..., 1:] - (0 if self.activated else output[..., :1]))
        finite = xp.all(xp.isfinite(output), axis=-1, keepdims=True)
        return xp.where(finite, classes.astype(dtype), dtype(np.iinfo(dtype).max))

    def painted(self, outputs: int) -> tuple[int, ...]:
        return self.region_classes or tuple(range(1, outputs + 1))

    def above(self, output: Any) -> Any:
        threshold = self.threshold or 0.5
        return output > (threshold if self.activated else math.log(threshold / (1 - threshold)))


def class_type(outputs: int) -> Any:
    return np.uint8 if outputs < 255 else np.uint16 if outputs < 65535 else np.uint32


def checked(output: np.ndarray) -> np.ndarray:
    """Refuse logits that are not all finite, and the classes that a `Rule` made of such."""
    if output.dtype.kind == "u":
        is_sound = output.max() < np.iinfo(output.dtype).max
    else:
        is_sound = np.isfinite(output.min()) and np.isfinite(output.max())
    if not is_sound:
        raise JaxsegError(
            "The network gave NaN or infinite outputs, so there is no mask. Check the image's "
            "range of values and the model's weights; with --precision float16, try bfloat16 or "
            "float32."
        )
    return output


def interpolates(recipe: Recipe, moves: Sequence[Move]) -> bool:
    """Whether outputs are interpolated before the decision, so that devices cannot take it."""
    return recipe.restore != "labels" and any(move.back_labels for move in moves)


def restore_classes(classes: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """Bring decided classes back to the image's grid."""
    for move in reversed(moves):
        classes = (move.back_labels or move.back)(classes)
    return classes


def finished(recipe: Recipe, classes: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """Bring decided classes back, and drop the components that the recipe does not keep."""
    for step in recipe.largest:
        classes = step(classes) if step.grid == "network" else classes
    classes = restore_classes(classes, moves)
    for step in recipe.largest:
        classes = step(classes) if step.grid == "image" else classes
    return classes


def decide(recipe: Recipe, output: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """The classes on the image's grid. Outputs are resampled one at a time, never all at once."""
    rule = Rule.of(recipe)
    count = output.shape[-1]
    # Crops and turns that came before any interpolation are undone last, on the classes.
    first = len(moves)
    if interpolates(recipe, moves):
        first = next(i for i, move in enumerate(moves) if move.back_labels)
    activate = recipe.restore == "probabilities" and first < len(moves)
    planes = _restored(_activated(recipe, output) if activate else _planes(output), moves[first:])
    rule = replace(rule, activated=rule.activated or activate)
    if rule.decision == "multilabel":
        classes = np.concatenate([rule(plane) for plane in planes], -1)
    elif rule.decision == "argmax" and (count == 1 or rule.threshold is not None):
        classes = rule(np.concatenate(list(planes), -1))
    else:
        classes = _painted(rule, planes, count)
    return finished(recipe, classes, moves[:first])


def logits(output: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """The network's output on the image's grid. It is 0 where the image was cropped away."""
    if not any(move.back_labels for move in moves):
        return restore_classes(output, moves)
    return _stacked(_restored(_planes(output), moves), output.shape[-1])


def values(units: Units, output: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """The network's output as an image like its input. It is 0 where that was cropped away."""
    return units.typed(logits(units.to_image(output), moves))


def probabilities(recipe: Recipe, output: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """Each output's probability on the image's grid. What was cropped away is background."""
    count = output.shape[-1]
    if recipe.restore == "logits":
        result = _stacked(_activated(recipe, logits(output, moves)), count)
    else:
        result = _stacked(_restored(_activated(recipe, output), moves), count)
    seen = restore_classes(np.ones((*output.shape[:-1], 1), np.uint8), moves)[..., 0]
    result[seen == 0] = np.arange(count) == 0 if _is_softmax(recipe, count) else 0
    return result


@dataclass(frozen=True)
class Activation:
    """From logits to probabilities and back, for a recipe that averages probabilities."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe) -> "Activation | None":
        has_logits = not recipe.activated and recipe.decision != "none"
        return cls(recipe) if has_logits and recipe.average == "probabilities" else None

    def __call__(self, output: np.ndarray) -> np.ndarray:
        return _stacked(_activated(self.recipe, checked(output)), output.shape[-1])

    def inverse(self, shares: np.ndarray) -> np.ndarray:
        limits = np.finfo(np.float32)
        logs = np.log(shares.clip(limits.tiny))
        if _is_softmax(self.recipe, shares.shape[-1]):
            return logs
        return logs - np.log((1 - shares).clip(limits.epsneg))


def label_values(recipe: Recipe, classes: np.ndarray) -> np.ndarray:
    """The mask that holds the recipe's value or colour for each class."""
    if recipe.labels is None:
        return classes
    table = np.array(recipe.labels)
    kinds = (np.uint8, np.uint16, np.int32)
    dtype = next(kind for kind in kinds if (table.astype(kind) == table).all())
    return table.astype(dtype)[classes].reshape(*classes.shape[:-1], -1)


def _is_softmax(recipe: Recipe, outputs: int) -> bool:
    return recipe.decision == "argmax" and outputs > 1


def _planes(output: np.ndarray) -> Iterator[np.ndarray]:
    return (output[..., i : i + 1] for i in range(output.shape[-1]))


def _activated(recipe: Recipe, output: np.ndarray) -> Iterator[np.ndarray]:
    if recipe.activated:
        return _planes(output)
    if not _is_softmax(recipe, output.shape[-1]):
        return (np.exp(-np.logaddexp(0, -plane)) for plane in _planes(output))
    top = output.max(-1, keepdims=True)
    total = sum(np.exp(plane - top) for plane in _planes(output))
    return (np.exp(plane - top) / total for plane in _planes(output))


def _restored(planes: Iterator[np.ndarray], moves: Sequence[Move]) -> Iterator[np.ndarray]:
    for plane in planes:
        for move in reversed(moves):
            plane = move.back(plane)
        yield plane


def _stacked(planes: Iterator[np.ndarray], count: int) -> np.ndarray:
    first = next(planes)
    result = np.empty((*first.shape[:-1], count), np.float32)
    result[..., :1] = first
    for i, plane in enumerate(planes, 1):
        result[..., i : i + 1] = plane
    return result


def _painted(rule: Rule, planes: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Regions, or a running argmax."""
    best = next(planes).copy()
    dtype = class_type(count)
    painted = rule.painted(count)
    is_regions = rule.decision == "regions"
    classes = rule.above(best) * dtype(painted[0]) if is_regions else np.zeros(best.shape, dtype)
    for i, plane in enumerate(planes, 1):
        if is_regions:
            np.maximum(classes, dtype(painted[i]), out=classes, where=rule.above(plane))
        else:
            np.copyto(classes, i, where=plane > best)
            np.maximum(best, plane, out=best)
    return classes
