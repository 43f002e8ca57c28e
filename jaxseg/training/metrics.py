"""Scores of the decided mask, which stay sharded. Arguments are as in `jaxseg.losses`.

Each is taken over the whole batch and leaves out the background. Dice and IoU are averaged over
the classes that the mask or the labels hold. With no foreground to score, the result is NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.training.targets import Targets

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
    """For each foreground class, the pixels that are right, predicted and labelled."""
    targets = Targets.of(logits, labels, ignore)
    if targets.exclusive:
        chosen = logits.argmax(-1, keepdims=True) == jnp.arange(logits.shape[-1])
    else:
        chosen = logits > 0
    return targets.checked(targets.overlap(chosen.astype(jnp.int32)).astype(targets.truth.dtype))


def scores(counted: Any) -> dict[str, Any]:
    """Every metric from `counts`, which may be summed over batches first. NumPy's or JAX's."""
    xp, (both, predicted, actual) = counted.__array_namespace__(), counted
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
