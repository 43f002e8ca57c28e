"""Scores of the decided mask, which stay sharded. Arguments are as in `jaxseg.losses`.

Each is taken over the whole batch and leaves out the background. Dice and IoU are averaged over
the classes that the mask or the labels hold. With no foreground to score, the result is NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.training.targets import Targets, as_maps, over_targets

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
        truth, counted = targets.truth > 0.5, jnp.broadcast_to(targets.counted > 0, logits.shape)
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


def psnr(squared_error: float, peak: float) -> float:
    """In decibels, from the mean squared error and the range of the true values."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(10 * np.log10(np.float64(peak) ** 2 / squared_error))


def plain(found: dict[str, Any]) -> dict[str, Any]:
    """Scores as JSON can hold them. One that is not finite is None."""
    return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}


def scores(counted: Any) -> dict[str, Any]:
    """Every metric from `counts`, which may be summed over batches first. NumPy's or JAX's."""
    xp, (both, predicted, actual) = counted.__array_namespace__(), counted[:, 1:]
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
