"""From the network's output to a mask on the image's own grid.

`decide` is the usual way. It undoes the canvas's `moves` and applies the `Rule` that turns outputs
into classes. `logits`, `probabilities` and `values` give the output in other forms.

Every array here has a last axis of channels, and a "plane" is one channel of the output. `classes`
are 0, 1, 2..., and a mask holds the recipe's label values in their place.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from jaxseg.errors import JaxsegError
from jaxseg.recipe.canvas import Move
from jaxseg.recipe.recipe import Recipe
from jaxseg.recipe.units import Units

if TYPE_CHECKING:
    import jax

Array = TypeVar("Array", np.ndarray, "jax.Array")


@dataclass(frozen=True)
class Rule:
    """The recipe's decision, pixel by pixel, on NumPy or JAX arrays.

    A pixel whose outputs are not finite gets the largest value of the type, which `require_finite`
    finds.
    """

    decision: str
    threshold: float | None
    activated: bool
    region_classes: tuple[int, ...] = ()  # What each output paints, if that is not 1, 2, 3...

    @classmethod
    def of(cls, recipe: Recipe) -> "Rule":
        painted = tuple(recipe.region_classes(len(recipe.regions)))
        return cls(recipe.decision, recipe.threshold, recipe.activated, painted)

    def __call__(self, output: Array) -> Array:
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
            # With two classes, the softmax of the second is the sigmoid of their difference.
            classes = self.above(output[..., 1:] - (0 if self.activated else output[..., :1]))
        finite = xp.all(xp.isfinite(output), axis=-1, keepdims=True)
        return xp.where(finite, classes.astype(dtype), dtype(np.iinfo(dtype).max))

    def painted(self, outputs: int) -> tuple[int, ...]:
        """Return the class that each output paints, when the decision is "regions"."""
        return self.region_classes or tuple(range(1, outputs + 1))

    def above(self, output: Array) -> Array:
        """Mark where the probability exceeds the threshold. Logits are compared with its logit."""
        threshold = self.threshold or 0.5
        return output > (threshold if self.activated else math.log(threshold / (1 - threshold)))


def class_type(outputs: int) -> type[np.unsignedinteger]:
    """Return the smallest type for the classes that leaves its largest value free to mark NaN."""
    if outputs < 255:
        return np.uint8
    return np.uint16 if outputs < 65535 else np.uint32


def require_finite(output: np.ndarray) -> np.ndarray:
    """Return logits or classes as they are, or raise if the network gave NaN or infinity."""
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
    """Whether outputs are interpolated before the decision, which must then be made on the host."""
    return recipe.restore != "labels" and any(move.back_labels for move in moves)


def restore_classes(classes: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """Bring decided classes back to the image's grid."""
    for move in reversed(moves):
        classes = (move.back_labels or move.back)(classes)
    return classes


def restore_and_clean(recipe: Recipe, classes: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """Bring decided classes back, and drop the components that the recipe does not keep."""
    for step in recipe.largest:
        classes = step(classes) if step.grid == "network" else classes
    classes = restore_classes(classes, moves)
    for step in recipe.largest:
        classes = step(classes) if step.grid == "image" else classes
    return classes


def decide(recipe: Recipe, output: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """Turn the network's output into classes on the image's grid.

    Outputs are resampled one plane at a time, never all at once, which saves memory.

    Args:
        recipe: It says how to decide, and whether logits, probabilities or labels are resampled.
        output: `(*spatial, outputs)`, on the network's grid.
        moves: The changes of grid that preprocessing made, in order.

    Returns:
        `(*spatial, 1)` classes, or a channel for each output if the decision is "multilabel".
    """
    rule = Rule.of(recipe)
    count = output.shape[-1]
    # Crops and turns that came before any interpolation are undone last, on the classes.
    first_interpolating = len(moves)
    if interpolates(recipe, moves):
        first_interpolating = next(i for i, move in enumerate(moves) if move.back_labels)
    activate = recipe.restore == "probabilities" and first_interpolating < len(moves)
    planes = _activated(recipe, output) if activate else _planes(output)
    planes = _restored(planes, moves[first_interpolating:])
    rule = replace(rule, activated=rule.activated or activate)
    if rule.decision == "multilabel":
        classes = np.concatenate([rule(plane) for plane in planes], -1)
    elif rule.decision == "argmax" and (count == 1 or rule.threshold is not None):
        classes = rule(np.concatenate(list(planes), -1))
    else:
        classes = _decide_plane_by_plane(rule, planes, count)
    return restore_and_clean(recipe, classes, moves[:first_interpolating])


def logits(output: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """The network's output on the image's grid. It is 0 where the image was cropped away."""
    if not any(move.back_labels for move in moves):
        return restore_classes(output, moves)
    return _stacked(_restored(_planes(output), moves), output.shape[-1])


def output_image(units: Units, output: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """The network's output as an image like its input. It is 0 where that was cropped away."""
    return units.typed(logits(units.to_image(output), moves))


def probabilities(recipe: Recipe, output: np.ndarray, moves: Sequence[Move]) -> np.ndarray:
    """Each output's probability on the image's grid. What was cropped away is background."""
    count = output.shape[-1]
    if recipe.restore == "logits":
        result = _stacked(_activated(recipe, logits(output, moves)), count)
    else:
        result = _stacked(_restored(_activated(recipe, output), moves), count)
    was_seen = restore_classes(np.ones((*output.shape[:-1], 1), np.uint8), moves)[..., 0]
    result[was_seen == 0] = np.arange(count) == 0 if _is_softmax(recipe, count) else 0
    return result


@dataclass(frozen=True)
class ProbabilityAveraging:
    """From logits to probabilities and back, for a recipe that averages probabilities."""

    recipe: Recipe

    @classmethod
    def of(cls, recipe: Recipe) -> "ProbabilityAveraging | None":
        """Return the activation, or None if the recipe has the network's outputs averaged as they
        are.
        """
        has_logits = not recipe.activated and recipe.decision != "none"
        return cls(recipe) if has_logits and recipe.average == "probabilities" else None

    def __call__(self, output: np.ndarray) -> np.ndarray:
        return _stacked(_activated(self.recipe, require_finite(output)), output.shape[-1])

    def inverse(self, averaged: np.ndarray) -> np.ndarray:
        """Turn averaged probabilities back into logits that give them."""
        limits = np.finfo(np.float32)
        logs = np.log(averaged.clip(limits.tiny))
        if _is_softmax(self.recipe, averaged.shape[-1]):
            return logs
        return logs - np.log((1 - averaged).clip(limits.epsneg))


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
    """Give the probability planes, by a softmax or a sigmoid unless the network has its own."""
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


def _decide_plane_by_plane(rule: Rule, planes: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Paint regions or keep a running argmax, holding only one plane at a time."""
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
