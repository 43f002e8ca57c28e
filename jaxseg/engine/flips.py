"""Averaging a network over mirror images of its input, inside one program."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.ops.row_tables import pick
from jaxseg.sharding.annotate import constrain, shard_counts

# For each mirror image, the spatial axes that are flipped.
Flips = tuple[tuple[int, ...], ...]
UNFLIPPED: Flips = ((),)


def mean_over_flips(
    network: Callable[[jax.Array], jax.Array], x: jax.Array, mirrors: Flips
) -> jax.Array:
    """The mean of the outputs, each flipped back. The network is compiled once, in a loop."""
    if mirrors == UNFLIPPED:
        return network(x)
    network = jax.jit(network)
    flips = [partial(_flipped, axes=axes) for axes in mirrors]
    adds = [lambda total, y, flip=flip: constrain(total + flip(y)) for flip in flips]

    def turn(number: jax.Array, total: jax.Array) -> jax.Array:
        y = network(constrain(jax.lax.switch(number, flips, x)))
        return constrain(jax.lax.switch(number, adds, total, y))

    blank = constrain(jnp.zeros_like(jax.eval_shape(network, x)))
    return jax.lax.fori_loop(0, len(mirrors), turn, blank) / len(mirrors)


def _flipped(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """XLA's own flip would gather an axis that is split."""
    for axis in (spatial + 1 for spatial in axes):
        is_split = shard_counts(x.ndim)[axis] > 1
        x = pick(x, axis, np.arange(x.shape[axis])[::-1]) if is_split else jnp.flip(x, axis)
    return constrain(x)
