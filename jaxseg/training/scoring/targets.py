"""What losses and metrics share: labels as arrays to compute with, and sums over all positions.

Each loss or metric is two functions. `terms` works at each position on its own, and `finish` turns
the sums of those terms into the result. For Dice, the terms are the overlap and the two areas, and
`finish` divides them. In that form it runs on shards and in tiles, which exchange only the sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.errors import JaxsegError
from jaxseg.ops.numerics import at_least_float32
from jaxseg.ops.pointwise import apply, pointwise
from jaxseg.ops.recording import is_recording
from jaxseg.ops.reduce import reduce_space
from jaxseg.sharding.annotate import constrain

# The label of padding, and of whatever else must not count.
IGNORED_LABEL = -1


@dataclass(frozen=True)
class Targets:
    """Labels, output by output.

    Attributes:
        truth: In the shape of the logits. It is 0 where a label does not count.
        counted: How much each label counts: 1 or 0, times any weight map. It broadcasts against
            `truth`.
        exclusive: A pixel has one class of several, and output 0 is the background.
        unknown: 1 at each position where a label counts that the logits have no class for.
    """

    truth: jax.Array
    counted: jax.Array
    exclusive: bool
    unknown: jax.Array

    @classmethod
    def of(
        cls, logits: jax.Array, labels: jax.Array, weight_map: jax.Array | None, ignore: int | None
    ) -> Self:
        """Build the targets from feature maps that `as_maps` has checked."""
        dtype = jnp.promote_types(logits.dtype, jnp.float32)
        labels = constrain(jnp.asarray(labels, dtype))
        counted = ~(labels < 0) if ignore is None else ~(labels < 0) & (labels != ignore)
        exclusive = is_exclusive(logits, labels)
        if exclusive:
            truth = labels == jnp.arange(logits.shape[-1], dtype=dtype)
            known = truth.any(-1, keepdims=True)
        else:
            truth = labels
            known = labels <= 1
        truth = constrain(jnp.where(counted, truth, 0).astype(dtype))
        unknown = (counted & ~known).any(-1, keepdims=True).astype(dtype)
        weight = counted.astype(dtype) * (1 if weight_map is None else weight_map.astype(dtype))
        return cls(truth, weight, exclusive, unknown)

    def overlap(self, predicted: jax.Array) -> list[jax.Array]:
        """For each output: what is both predicted and true, what is predicted, and what is true."""
        predicted = predicted * self.counted
        return [predicted * self.truth, predicted, self.truth * self.counted]


def is_exclusive(logits: jax.Array, labels: jax.Array) -> bool:
    """Whether the labels choose one of several classes."""
    return logits.shape[-1] > (labels.shape[-1] if labels.ndim == logits.ndim else 1)


def as_maps(
    logits: jax.Array, labels: jax.Array, weight_map: jax.Array | None = None
) -> list[jax.Array]:
    """Check the shapes, and list the logits, labels and any weight map, with channel axes."""
    size = tuple(logits.shape[:-1])
    maps = [logits]
    for name, array in (("labels", labels), ("a weight map", weight_map)):
        if array is None:
            continue
        if array.shape not in (size, (*size, 1), logits.shape):
            raise JaxsegError(
                f"Logits of shape {logits.shape} need {name} of shape {size}, or with a last axis "
                f"as long as theirs. The shape given is {array.shape}."
            )
        maps.append(array if array.ndim == logits.ndim else array[..., None])
    return maps


def from_sums(
    terms: Callable[..., list[jax.Array]],
    finish: Callable[..., jax.Array],
    maps: Sequence[jax.Array],
) -> jax.Array:
    """`finish(*sums)`, with a sum over all positions for each channel of `terms(*maps)`.

    `terms` treats each position on its own. So devices exchange only the sums, and so do tiles.
    """
    axes = tuple(range(maps[0].ndim - 1))  # Flattening these axes first would gather.
    if not is_recording.value or maps[0].ndim not in (4, 5):
        return finish(*(term.sum(axes) for term in terms(*map(jnp.asarray, maps))))
    # A graph is being recorded, perhaps for tiles, so this must be built from ops that declare how
    # they tile. All the terms go through one sum, side by side as channels.
    term_shapes = jax.eval_shape(terms, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in maps))
    boundaries = np.cumsum([term.shape[-1] for term in term_shapes[:-1]])
    joined = pointwise(maps, fn=lambda *maps: jnp.concatenate(terms(*maps), axis=-1))
    sums = reduce_space(joined, axes=axes[1:], how="sum")
    return apply(sums, fn=lambda sums: finish(*jnp.split(sums.sum(axes), boundaries)))


def over_targets(
    terms: Callable[[jax.Array, Targets], list[jax.Array]],
    finish: Callable[..., jax.Array],
    maps: Sequence[jax.Array],
    ignore: int | None,
) -> jax.Array:
    """Run `from_sums` on `terms(logits, targets)`.

    An unknown label gives NaN, as jit cannot raise.
    """

    def with_unknown(
        logits: jax.Array, labels: jax.Array, weight_map: jax.Array | None = None
    ) -> list[jax.Array]:
        targets = Targets.of(logits, labels, weight_map, ignore)
        position_terms = terms(at_least_float32(logits), targets)
        return [targets.unknown.astype(position_terms[0].dtype), *position_terms]

    def checked(unknown: jax.Array, *sums: jax.Array) -> jax.Array:
        return jnp.where(unknown[0] > 0, jnp.nan, finish(*sums))

    return from_sums(with_unknown, checked, maps)
