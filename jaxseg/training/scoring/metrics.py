"""Scores of the decided mask, which stay sharded. Arguments are as in `jaxseg.losses`.

Each is taken over the whole batch and leaves out the background. Dice and IoU are averaged over
the classes that the mask or the labels hold. With no foreground to score, the result is NaN.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxseg.ops.numerics import at_least_float32
from jaxseg.training.scoring.targets import Targets, as_maps, from_sums, over_targets

__all__ = ["dice", "foreground_accuracy", "iou"]


def dice(logits: jax.Array, labels: jax.Array, *, ignore: int | None = None) -> jax.Array:
    """Twice the overlap, over the sum of the two areas."""
    return scores(counts(logits, labels, ignore))["dice"]


def iou(logits: jax.Array, labels: jax.Array, *, ignore: int | None = None) -> jax.Array:
    """The overlap, over the union."""
    return scores(counts(logits, labels, ignore))["iou"]


def foreground_accuracy(
    logits: jax.Array, labels: jax.Array, *, ignore: int | None = None
) -> jax.Array:
    """The share of foreground pixels that are given their own class."""
    return scores(counts(logits, labels, ignore))["foreground_accuracy"]


def counts(logits: jax.Array, labels: jax.Array, ignore: int | None = None) -> jax.Array:
    """Count each class's pixels that are right, that are predicted, and that are labelled.

    Returns:
        `(3, classes)`, background first. With a mask for each output, the background is where there
        is none.
    """

    def terms(logits: jax.Array, targets: Targets) -> list[jax.Array]:
        truth = targets.truth > 0.5
        counted = jnp.broadcast_to(targets.counted > 0, logits.shape)
        if targets.exclusive:
            chosen = logits.argmax(-1, keepdims=True) == jnp.arange(logits.shape[-1])
        else:
            chosen = _with_background(logits > 0)
            truth = _with_background(truth)
            counted = jnp.concatenate([counted.all(-1, keepdims=True), counted], axis=-1)
        return [(part & counted).astype(jnp.int32) for part in (chosen & truth, chosen, truth)]

    dtype = jnp.promote_types(logits.dtype, jnp.float32)
    maps = as_maps(logits, labels)
    return over_targets(terms, lambda *sums: jnp.stack(sums).astype(dtype), maps, ignore)


def _with_background(masks: jax.Array) -> jax.Array:
    return jnp.concatenate([~masks.any(-1, keepdims=True), masks], axis=-1)


def class_dice(class_counts: np.ndarray) -> np.ndarray:
    """Return each class's Dice from `counts`. It is NaN if neither predicted nor labelled."""
    both, predicted, actual = class_counts
    return 2 * both / np.where(predicted + actual > 0, predicted + actual, np.nan)


def only_class(class_counts: np.ndarray) -> int | None:
    """Return the one class that every pixel is given, if the labels hold another, or else None."""
    _, predicted, actual = class_counts
    predicted_classes = np.flatnonzero(predicted)
    return (
        int(predicted_classes[0])
        if len(predicted_classes) == 1 and np.delete(actual, predicted_classes).any()
        else None
    )


@dataclass(frozen=True)
class DataRange:
    """The peak of PSNR, and in a few words where it comes from."""

    size: float
    source: str

    @staticmethod
    def of(dtype: np.dtype, values: np.ndarray) -> "DataRange":
        """Take the range from the type, as scikit-image does, or else from the floats' values."""
        low = float(values.min()) if values.size else 0.0
        high = float(values.max()) if values.size else 0.0
        is_integer = dtype.kind in "iu"
        least = np.iinfo(dtype).min if is_integer else -1
        most = np.iinfo(dtype).max if is_integer else 1
        if low < least or high > most:
            return DataRange(high - low, "the target's own values, since floats have no limit")
        return DataRange(float(most if low >= 0 else most - least), f"the type {dtype.name}")


def squared_errors(
    output: jax.Array, target: jax.Array, weight_map: jax.Array | None = None
) -> jax.Array:
    """For each channel, the mean squared difference from a target image."""

    def terms(output: jax.Array, target: jax.Array, weight: ArrayLike = 1) -> list[jax.Array]:
        errors = jnp.square(at_least_float32(output) - target)
        weights = jnp.broadcast_to(jnp.asarray(weight, errors.dtype), errors.shape)
        return [errors * weights, weights]

    def means(total: jax.Array, weight: jax.Array) -> jax.Array:
        return total / jnp.where(weight > 0, weight, 1)

    return from_sums(terms, means, as_maps(output, target, weight_map))


def psnr(squared_error: float, peak: float) -> float:
    """Return the PSNR in decibels, from the mean squared error and the size of a `DataRange`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(np.float64(peak) ** 2 / squared_error))


def plain(named_scores: Mapping[str, Any]) -> dict[str, Any]:
    """Scores as JSON can hold them. One that is not finite is None."""
    return {
        name: float(value) if np.isfinite(value) else None for name, value in named_scores.items()
    }


def scores(class_counts: Any, include_background: bool = False) -> dict[str, Any]:
    """Compute every metric from `counts`, as NumPy or JAX arrays.

    They may be summed over batches.
    """
    xp = class_counts.__array_namespace__()
    both, predicted, actual = class_counts if include_background else class_counts[:, 1:]
    areas = predicted + actual

    def ratio(part: Any, whole: Any) -> Any:
        return part / xp.where(whole > 0, whole, xp.nan)

    def mean(values: Any) -> Any:
        return ratio(xp.where(areas > 0, values, 0).sum(), (areas > 0).sum())

    return {
        "dice": mean(ratio(2 * both, areas)),
        "iou": mean(ratio(both, areas - both)),
        "foreground_accuracy": ratio(both.sum(), actual.sum()),
    }
