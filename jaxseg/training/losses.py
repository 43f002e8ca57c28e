"""Losses that stay sharded: each device sums its own pixels, and only the sums are exchanged.

`logits` are `(batch, *spatial, outputs)`. `labels` are classes, `(batch, *spatial)`, or a mask of
0 and 1 for each output, in the shape of the logits. A label that is negative or equals `ignore`
does not count. Any other label that the logits have no class for makes the loss NaN.

    loss = functools.partial(jaxseg.losses.cross_entropy, weights=[1, 5])
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxseg.errors import JaxsegError
from jaxseg.ops.numerics import widened
from jaxseg.training.targets import Targets

__all__ = ["binary_cross_entropy", "cross_entropy", "dice", "dice_cross_entropy"]

Weights = Sequence[float] | jax.Array | None
_SMOOTH = 1e-5


def cross_entropy(
    logits: jax.Array, labels: jax.Array, *, weights: Weights = None, ignore: int | None = None
) -> jax.Array:
    """Softmax cross-entropy. With `weights`, one for each class, the mean is weighted."""
    targets = Targets.of(logits, labels, ignore)
    if not targets.exclusive:
        raise JaxsegError(
            f"cross_entropy chooses one of several classes, but the logits are {logits.shape} and "
            f"the labels {labels.shape}. Use binary_cross_entropy."
        )
    # A product with one-hot labels, because the gradient of `take_along_axis` gathers.
    share = targets.truth * _weights(weights, targets)
    return targets.checked(_mean(-jax.nn.log_softmax(widened(logits)), share))


def binary_cross_entropy(
    logits: jax.Array, labels: jax.Array, *, weights: Weights = None, ignore: int | None = None
) -> jax.Array:
    """Sigmoid cross-entropy of each output.

    `weights` are (background, foreground) for one output, and otherwise one for each output.
    """
    targets, logits = Targets.of(logits, labels, ignore), widened(logits)
    truth, weight = targets.truth, _weights(weights, targets)
    if logits.shape[-1] == 1:
        weight = (1 - truth) * weight[0] + truth * weight[1]
    share = jnp.broadcast_to(targets.counted * weight, logits.shape)
    return targets.checked(_mean(jax.nn.softplus(logits) - logits * truth, share))


def dice(
    logits: jax.Array, labels: jax.Array, *, weights: Weights = None, ignore: int | None = None
) -> jax.Array:
    """One less the soft Dice over the whole batch, averaged over all classes but the background."""
    targets = Targets.of(logits, labels, ignore)
    activate = jax.nn.softmax if targets.exclusive else jax.nn.sigmoid
    both, predicted, actual = targets.overlap(activate(widened(logits)))
    scores = (2 * both + _SMOOTH) / (predicted + actual + _SMOOTH)
    return targets.checked(_mean(1 - scores, _weights(weights, targets)[-len(scores) :]))


def dice_cross_entropy(
    logits: jax.Array, labels: jax.Array, *, weights: Weights = None, ignore: int | None = None
) -> jax.Array:
    """`dice` plus cross-entropy, which is binary for one output or a mask for each output."""
    exclusive = Targets.of(logits, labels, ignore).exclusive
    parts = (dice, cross_entropy if exclusive else binary_cross_entropy)
    first, second = (part(logits, labels, weights=weights, ignore=ignore) for part in parts)
    return first + second


def _weights(weights: Weights, targets: Targets) -> jax.Array:
    count = max(targets.truth.shape[-1], 2)
    found = jnp.asarray([1] * count if weights is None else weights, targets.truth.dtype)
    if found.shape != (count,):
        raise JaxsegError(f"There are {found.size} class weights for {count} classes.")
    return found


def _mean(values: jax.Array, share: jax.Array) -> jax.Array:
    """The weighted mean, or 0 if nothing counts."""
    total = share.sum()
    return (values * share).sum() / jnp.where(total > 0, total, 1)
