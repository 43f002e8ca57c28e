"""Losses that stay sharded: each device sums its own pixels, and only the sums are exchanged.

`logits` are `(batch, *spatial, outputs)`. `labels` are classes, `(batch, *spatial)`, or a mask of
0 and 1 for each output, in the shape of the logits. A label that is negative or equals `ignore`
does not count. Any other label that the logits have no class for makes the loss NaN. A
`weight_map`, `(batch, *spatial)`, says how many times each pixel counts.

    loss = functools.partial(jaxseg.losses.cross_entropy, weights=[1, 5])
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxseg.errors import JaxsegError
from jaxseg.ops.numerics import at_least_float32
from jaxseg.ops.pointwise import apply
from jaxseg.ops.resize import resize
from jaxseg.training.scoring.targets import Targets, as_maps, from_sums, is_exclusive, over_targets

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "dice",
    "dice_cross_entropy",
    "focal",
    "l1",
    "mse",
    "tversky",
]

ClassWeights = Sequence[float] | jax.Array | None
_SMOOTH = 1e-5


def cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    *,
    weights: ClassWeights = None,
    ignore: int | None = None,
    weight_map: jax.Array | None = None,
) -> jax.Array:
    """Softmax cross-entropy. With `weights`, one for each class, the mean is weighted."""
    maps = as_maps(logits, labels, weight_map)
    if not is_exclusive(logits, labels):
        raise JaxsegError(
            f"cross_entropy chooses one of several classes, but the logits are {logits.shape} and "
            f"the labels {labels.shape}. Use binary_cross_entropy."
        )
    return over_targets(partial(_softmax_terms, weights, 0), _mean, maps, ignore)


def binary_cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    *,
    weights: ClassWeights = None,
    ignore: int | None = None,
    weight_map: jax.Array | None = None,
) -> jax.Array:
    """Sigmoid cross-entropy of each output.

    `weights` are (background, foreground) for one output, and otherwise one for each output.
    """
    maps = as_maps(logits, labels, weight_map)
    return over_targets(partial(_sigmoid_terms, weights, 0), _mean, maps, ignore)


def focal(
    logits: jax.Array,
    labels: jax.Array,
    *,
    gamma: float = 2.0,
    weights: ClassWeights = None,
    ignore: int | None = None,
    weight_map: jax.Array | None = None,
) -> jax.Array:
    """Cross-entropy times `(1 - p) ** gamma`, where `p` is the true label's probability.

    It is binary for one output or a mask for each output.
    """
    terms = _softmax_terms if is_exclusive(logits, labels) else _sigmoid_terms
    maps = as_maps(logits, labels, weight_map)
    return over_targets(partial(terms, weights, gamma), _mean, maps, ignore)


def dice(
    logits: jax.Array,
    labels: jax.Array,
    *,
    weights: ClassWeights = None,
    ignore: int | None = None,
    weight_map: jax.Array | None = None,
    include_background: bool = False,
) -> jax.Array:
    """`1 - Dice`, with the soft Dice taken over the whole batch and averaged over the classes.

    Class 0 is left out, unless `include_background` says that it is a class like any other.
    """

    def score(both: jax.Array, predicted: jax.Array, actual: jax.Array) -> jax.Array:
        return (2 * both + _SMOOTH) / (predicted + actual + _SMOOTH)

    maps = as_maps(logits, labels, weight_map)
    return _overlap_loss(score, maps, weights, ignore, include_background)


def tversky(
    logits: jax.Array,
    labels: jax.Array,
    *,
    alpha: float = 0.3,
    beta: float = 0.7,
    weights: ClassWeights = None,
    ignore: int | None = None,
    weight_map: jax.Array | None = None,
    include_background: bool = False,
) -> jax.Array:
    """As `dice`, but false positives weigh `alpha` and false negatives `beta`, and not a half."""

    def score(both: jax.Array, predicted: jax.Array, actual: jax.Array) -> jax.Array:
        wrong = alpha * (predicted - both) + beta * (actual - both)
        return (both + _SMOOTH) / (both + wrong + _SMOOTH)

    maps = as_maps(logits, labels, weight_map)
    return _overlap_loss(score, maps, weights, ignore, include_background)


def dice_cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    *,
    weights: ClassWeights = None,
    ignore: int | None = None,
    weight_map: jax.Array | None = None,
) -> jax.Array:
    """`dice` plus cross-entropy, which is binary for one output or a mask for each output."""
    parts = (dice, cross_entropy if is_exclusive(logits, labels) else binary_cross_entropy)
    return sum_of_losses(
        logits, labels, parts=parts, weights=weights, ignore=ignore, weight_map=weight_map
    )


def l1(output: jax.Array, target: jax.Array, *, weight_map: jax.Array | None = None) -> jax.Array:
    """The mean absolute difference from a target image. Every value counts, negative or not."""
    return _difference(jnp.abs, output, target, weight_map)


def mse(output: jax.Array, target: jax.Array, *, weight_map: jax.Array | None = None) -> jax.Array:
    """The mean squared difference from a target image. Every value counts, negative or not."""
    return _difference(jnp.square, output, target, weight_map)


def sum_of_losses(
    logits: jax.Array,
    labels: jax.Array,
    *,
    parts: Sequence[Callable[..., jax.Array]],
    **options: Any,
) -> jax.Array:
    """The sum of some of these losses."""
    values = [part(logits, labels, **options) for part in parts]
    return apply(*values, fn=lambda first, *rest: sum(rest, first))


def is_built_in(loss: Callable[..., jax.Array]) -> bool:
    """Whether it is one of these, or a `partial` of one. Those can run in tiles."""
    return getattr(getattr(loss, "func", loss), "__module__", None) == __name__


def compares_images(loss: Callable[..., jax.Array]) -> bool:
    """Whether it is `l1`, `mse` or a sum of them, whose targets are images and not labels."""
    function = getattr(loss, "func", loss)
    parts = loss.keywords["parts"] if function is sum_of_losses else [function]  # type: ignore[attr-defined]
    return all(part is l1 or part is mse for part in parts)


def _softmax_terms(
    weights: ClassWeights, gamma: float, logits: jax.Array, targets: Targets
) -> list[jax.Array]:
    """Return each position's terms of the softmax cross-entropy, focal if `gamma` is not 0."""
    # This multiplies by one-hot labels, because the gradient of `take_along_axis` gathers.
    pixel_weights = (
        targets.truth * targets.counted * _weights(weights, logits.shape[-1], logits.dtype)
    )
    log = jax.nn.log_softmax(logits)
    return _weighted(-log * _focus(-jnp.expm1(log), gamma), pixel_weights)


def _sigmoid_terms(
    weights: ClassWeights, gamma: float, logits: jax.Array, targets: Targets
) -> list[jax.Array]:
    """Return each position's terms of the sigmoid cross-entropy, focal if `gamma` is not 0."""
    truth = targets.truth
    weight = _weights(weights, logits.shape[-1], logits.dtype)
    if logits.shape[-1] == 1:
        weight = (1 - truth) * weight[0] + truth * weight[1]
    wrong = truth * jax.nn.sigmoid(-logits) + (1 - truth) * jax.nn.sigmoid(logits)
    entropy = jax.nn.softplus(logits) - logits * truth
    return _weighted(entropy * _focus(wrong, gamma), targets.counted * weight)


def _focus(wrong: jax.Array, gamma: float) -> jax.Array | int:
    """Return the focal factor.

    It is clamped, since below a `gamma` of 1 its gradient at 0 is inf.
    """
    return jnp.maximum(wrong, 1e-12) ** gamma if gamma else 1


def _overlap_loss(
    score: Callable[..., jax.Array],
    maps: Sequence[jax.Array],
    weights: ClassWeights,
    ignore: int | None,
    include_background: bool,
) -> jax.Array:
    """Return the mean over classes of `1 - score(overlap, predicted area, true area)`."""
    outputs = maps[0].shape[-1]

    def terms(logits: jax.Array, targets: Targets) -> list[jax.Array]:
        activate = jax.nn.softmax if targets.exclusive else jax.nn.sigmoid
        first = int(targets.exclusive and not include_background)
        return [part[..., first:] for part in targets.overlap(activate(logits))]

    def finish(*sums: jax.Array) -> jax.Array:
        scores = score(*sums)
        class_weights = _weights(weights, outputs, scores.dtype)[-len(scores) :]
        return _mean(*_weighted(1 - scores, class_weights))

    return over_targets(terms, finish, maps, ignore)


def _difference(
    distance: Callable[..., jax.Array],
    output: jax.Array,
    target: jax.Array,
    weight_map: jax.Array | None,
) -> jax.Array:
    if target.shape != output.shape and (*target.shape, 1) != output.shape:
        raise JaxsegError(
            f"The network gives {output.shape}, but the target is {target.shape}. They must have "
            "one size, and the same channels."
        )

    def terms(output: jax.Array, target: jax.Array, weight: ArrayLike = 1) -> list[jax.Array]:
        return _weighted(distance(at_least_float32(output) - target), weight)

    return from_sums(terms, _mean, as_maps(output, target, weight_map))


def _weights(weights: ClassWeights, outputs: int, dtype: DTypeLike) -> jax.Array:
    count = max(outputs, 2)
    array = jnp.asarray([1] * count if weights is None else weights, dtype)
    if array.shape != (count,):
        raise JaxsegError(f"There are {array.size} class weights for {count} classes.")
    return array


def _weighted(values: jax.Array, pixel_weights: ArrayLike) -> list[jax.Array]:
    """The terms of a weighted mean."""
    pixel_weights = jnp.broadcast_to(jnp.asarray(pixel_weights, values.dtype), values.shape)
    return [(values * pixel_weights).sum(-1, keepdims=True), pixel_weights.sum(-1, keepdims=True)]


def _mean(total: jax.Array, weight: jax.Array) -> jax.Array:
    """Divide the sums of `_weighted`'s terms. The result is 0 if nothing counts."""
    return total[0] / jnp.where(weight[0] > 0, weight[0], 1)


def deep_supervision_loss(
    loss: Callable[..., jax.Array], maps: Sequence[jax.Array], auxiliary: Sequence[jax.Array]
) -> jax.Array:
    """`loss(*maps)`, averaged with the losses of further heads against shrunken targets.

    `maps` are the main logits and their targets. Each head counts half as much as the one before.
    nnU-Net leaves out the coarsest, and so does this if two heads still remain.
    """
    if not auxiliary:
        return loss(*maps)
    logits, *targets = maps
    if len(auxiliary) > 1 and auxiliary[-1].shape != auxiliary[-2].shape:
        auxiliary = auxiliary[:-1]
    values = [
        loss(head, *(resize(t, head.shape[1:-1], mode="nearest-exact") for t in targets))
        for head in (logits, *auxiliary)
    ]
    weights = [0.5**number for number in range(len(values))]

    def mean(*values: jax.Array) -> jax.Array:
        return jnp.average(jnp.stack(values), weights=jnp.array(weights))

    return apply(*values, fn=mean)
