"""Labels in the form that losses and metrics compute with."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from jaxseg.errors import JaxsegError
from jaxseg.sharding.annotate import constrain

# The label of padding, and of whatever else must not count.
UNCOUNTED = -1


@dataclass(frozen=True)
class Targets:
    """Labels, output by output.

    Attributes:
        truth: In the shape of the logits. It is 0 where a label does not count.
        counted: Whether each label counts. It broadcasts against `truth`.
        exclusive: A pixel has one class of several, and output 0 is the background.
        known: Whether the logits have a class for every label that counts.
    """

    truth: jax.Array
    counted: jax.Array
    exclusive: bool
    known: jax.Array

    @classmethod
    def of(cls, logits: jax.Array, labels: jax.Array, ignore: int | None) -> Self:
        outputs, given = logits.shape[-1], labels.shape
        if given not in (logits.shape[:-1], (*logits.shape[:-1], 1), logits.shape):
            raise JaxsegError(
                f"Logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, or a "
                f"mask for each output along the last axis. The labels are {given}."
            )
        dtype = jnp.promote_types(logits.dtype, jnp.float32)
        labels = jnp.asarray(labels, dtype)
        labels = constrain(labels if len(given) == logits.ndim else labels[..., None])
        counted = ~(labels < 0) if ignore is None else ~(labels < 0) & (labels != ignore)
        exclusive = outputs > labels.shape[-1]
        if exclusive:
            truth = labels == jnp.arange(outputs, dtype=dtype)
            known = truth.any(-1, keepdims=True)
        else:
            truth, known = labels, labels <= 1
        truth = constrain(jnp.where(counted, truth, 0).astype(dtype))
        return cls(truth, counted, exclusive, (known | ~counted).all())

    def overlap(self, predicted: jax.Array) -> jax.Array:
        """For each class but the background, the sums of both, of `predicted` and of the truth."""
        truth, predicted = self.truth.astype(predicted.dtype), predicted * self.counted
        axes = tuple(range(truth.ndim - 1))  # In place: flattening them would gather.
        sums = jnp.stack([part.sum(axes) for part in (predicted * truth, predicted, truth)])
        return sums[:, int(self.exclusive) :]

    def checked(self, value: jax.Array) -> jax.Array:
        """`value`, or NaN if a label is unknown. Compiled code cannot raise an error."""
        return jnp.where(self.known, value, jnp.nan)
