"""Scores of the decided mask, which stay sharded. Arguments are as in `jaxseg.losses`.

Each is taken over the whole batch and leaves out the background. Dice and IoU are averaged over
the classes that the mask or the labels hold. With no foreground to score, the result is NaN.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.ops.numerics import widened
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
    """For each class, background first, the pixels that are right, predicted and labelled.

    With a mask for each output, the background is where there is none.
    """

    def terms(logits: jax.Array, targets: Targets) -> list[jax.Array]:
        truth = targets.truth > 0.5
        counted = jnp.broadcast_to(targets.counted > 0, logits.shape)
        if targets.exclusive:
            chosen = logits.argmax(-1, keepdims=True) == jnp.arange(logits.shape[-1])
        else:
            chosen, truth = (
                jnp.concatenate([~masks.any(-1, keepdims=True), masks], axis=-1)
                for masks in (logits > 0, truth)
            )
            counted = jnp.concatenate([counted.all(-1, keepdims=True), counted], axis=-1)
        return [(part & counted).astype(jnp.int32) for part in (chosen & truth, chosen, truth)]

    dtype = jnp.promote_types(logits.dtype, jnp.float32)
    maps = as_maps(logits, labels)
    return over_targets(terms, lambda *sums: jnp.stack(sums).astype(dtype), maps, ignore)


def class_dice(counted: np.ndarray) -> np.ndarray:
    """From `counts`. It is NaN for a class that is neither predicted nor labelled."""
    both, predicted, actual = counted
    return 2 * both / np.where(predicted + actual > 0, predicted + actual, np.nan)


def only_class(counted: np.ndarray) -> int | None:
    """From `counts`: the class that every pixel is given, if the labels hold another."""
    _, predicted, actual = counted
    found = np.flatnonzero(predicted)
    return int(found[0]) if len(found) == 1 and np.delete(actual, found).any() else None


@dataclass(frozen=True)
class DataRange:
    """The peak of PSNR, and in a few words where it comes from."""

    size: float
    source: str

    @staticmethod
    def of(dtype: np.dtype, values: np.ndarray) -> "DataRange":
        """As scikit-image takes it from a type. It has none for floats beyond -1 and 1."""
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        is_whole = dtype.kind in "iu"
        least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_whole else (-1, 1)
        if low < least or high > most:
            return DataRange(high - low, "the target's own values, since floats have no limit")
        return DataRange(float(most if low >= 0 else most - least), f"the type {dtype.name}")


def squared_errors(output: jax.Array, target: jax.Array, weight_map: Any = None) -> jax.Array:
    """For each channel, the mean squared difference from a target image."""

    def terms(output: jax.Array, target: jax.Array, weight: Any = 1) -> list[jax.Array]:
        errors = jnp.square(widened(output) - target)
        share = jnp.broadcast_to(jnp.asarray(weight, errors.dtype), errors.shape)
        return [errors * share, share]

    def means(total: jax.Array, weight: jax.Array) -> jax.Array:
        return total / jnp.where(weight > 0, weight, 1)

    return from_sums(terms, means, as_maps(output, target, weight_map))


def psnr(squared_error: float, peak: float) -> float:
    """In decibels, from the mean squared error and the size of a `DataRange`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(np.float64(peak) ** 2 / squared_error))


def plain(found: dict[str, Any]) -> dict[str, Any]:
    """Scores as JSON can hold them. One that is not finite is None."""
    return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}


def scores(counted: Any, include_background: bool = False) -> dict[str, Any]:
    """Every metric from `counts`, which may be summed over batches first. NumPy's or JAX's."""
    xp = counted.__array_namespace__()
    both, predicted, actual = counted if include_background else counted[:, 1:]
    areas = predicted + actual

    def share(part: Any, whole: Any) -> Any:
        return part / xp.where(whole > 0, whole, xp.nan)

    def mean(values: Any) -> Any:
        return share(xp.where(areas > 0, values, 0).sum(), (areas > 0).sum())

    return {
        "dice": mean(share(2 * both, areas)),
        "iou": mean(share(both, areas - both)),
        "foreground_accuracy": share(both.sum(), actual.sum()),
    }
