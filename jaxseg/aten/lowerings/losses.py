"""Lowerings of the losses that a model may compute in its own forward pass.

Each is written with elementwise ops and sums, so its operands stay sharded.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.aten.lowerings.reductions import log_softmax, reduce
from jaxseg.aten.lowerings.shapes import unsqueeze
from jaxseg.aten.lowerings.table import lowers
from jaxseg.aten.positionwise import elementwise, for_sums
from jaxseg.aten.tensor import Tensor, is_float, is_tensor, plain, reshape

# PyTorch's numbers for `reduction`.
_NONE, _MEAN, _SUM = range(3)
# PyTorch clamps a logarithm at the first of these, and its derivative's divisor at the second.
_LEAST_LOG = -100
_LEAST_DIVISOR = float(np.float32(1e-12))


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else reduce("mean" if reduction == _MEAN else "sum", losses)


def _class_axis(x: Tensor) -> int:
    return min(1, x.ndim - 1)


def _along_classes(vector: Any, x: Tensor) -> Tensor:
    """A number for each class, in a shape that broadcasts against the scores `x`."""
    return reshape(plain(vector), (-1, *(1,) * (x.ndim - _class_axis(x) - 1)))


@lowers("nll_loss", "nll_loss2d", "nll_loss_nd")
def negative_log_likelihood(
    x: Tensor,
    labels: Tensor,
    weight: Tensor | float | None,
    reduction: int,
    ignored: int,
    smoothing: float | Tensor = 0,
) -> Tensor:
    """The loss of log-probabilities. A label that is no class gives NaN, as XLA cannot raise."""
    x = for_sums(x)
    axis = _class_axis(x)
    count = x.shape[axis]
    weight = 1.0 if weight is None else _along_classes(weight, x)
    classes = _along_classes(np.arange(count, dtype=np.int32), x)
    labels = elementwise(lambda label: label, labels, dtype=jnp.int32)
    is_label = elementwise(
        lambda label, number: (label == number) & (label != ignored),
        unsqueeze(labels, axis),
        classes,
    )

    def of_label(values: Any) -> Tensor:
        chosen = elementwise(lambda on, value: jnp.where(on, value, 0), is_label, values)
        return reduce("sum", chosen, axis)

    terms = elementwise(lambda score, weight: -score * weight, x, weight)
    losses = of_label(terms)
    if is_tensor(smoothing) or smoothing:
        losses = elementwise(
            lambda loss, mean_loss, smoothing: (1 - smoothing) * loss + smoothing * mean_loss,
            losses,
            reduce("mean", terms, axis),
            smoothing,
        )

    def checked(loss: jax.Array, label: jax.Array) -> jax.Array:
        is_class = (label >= 0) & (label < count)
        return jnp.where(label == ignored, 0, jnp.where(is_class, loss, jnp.nan))

    losses = elementwise(checked, losses, labels)
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    return elementwise(_weighted_mean, reduce("sum", losses), reduce("sum", of_label(weight)))


def _weighted_mean(total: jax.Array, weight: jax.Array) -> jax.Array:
    """Where every label is ignored, PyTorch gives NaN with a gradient of zero."""
    return jnp.where(weight == 0, jnp.nan, total / jnp.where(weight == 0, 1, weight))


@lowers("cross_entropy_loss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | float | None,
    reduction: int,
    ignored: int,
    smoothing: float | Tensor,
) -> Tensor:
    """Cross-entropy against labels, or against probabilities if `target` has floats."""
    axis = _class_axis(x)
    count = x.shape[axis]
    x = log_softmax(x, axis)
    if not is_float(target):
        return negative_log_likelihood(x, target, weight, reduction, ignored, smoothing)

    def term(
        score: jax.Array, probability: jax.Array, weight: jax.Array, smoothing: jax.Array
    ) -> jax.Array:
        return -score * weight * ((1 - smoothing) * probability + smoothing / count)

    weight = 1.0 if weight is None else _along_classes(weight, x)
    return _reduced(reduce("sum", elementwise(term, x, target, weight, smoothing), axis), reduction)


@lowers("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | float | None,
    positive_weight: Tensor | None,
    reduction: int,
) -> Tensor:
    def loss(x: jax.Array, target: jax.Array, weight: jax.Array, positive: jax.Array) -> jax.Array:
        gain = 1 + (positive - 1) * target
        return weight * ((1 - target) * x - gain * jax.nn.log_sigmoid(x))

    weights = (1.0 if w is None else w for w in (weight, positive_weight))
    return _reduced(elementwise(loss, for_sums(x), target, *weights), reduction)


def _log(x: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.log(x), _LEAST_LOG)


@jax.custom_jvp
def _binary_cross_entropy(probability: jax.Array, target: jax.Array) -> jax.Array:
    return (target - 1) * jnp.maximum(jnp.log1p(-probability), _LEAST_LOG) - target * _log(
        probability
    )


_binary_cross_entropy.defjvps(
    lambda tangent, _, p, t: tangent * (p - t) / jnp.maximum(p * (1 - p), _LEAST_DIVISOR),
    lambda tangent, _, p, t: tangent * (jnp.log1p(-p) - jnp.log(p)),
)


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | float | None, reduction: int
) -> Tensor:
    def loss(probability: jax.Array, target: jax.Array, weight: jax.Array) -> jax.Array:
        return weight * _binary_cross_entropy(*jnp.broadcast_arrays(probability, target))

    weight = 1.0 if weight is None else weight
    return _reduced(elementwise(loss, for_sums(x), target, weight), reduction)
