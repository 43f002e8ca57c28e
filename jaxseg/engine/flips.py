"""Test-time augmentation as a transform: the mean of a function over flips of its input."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg._utils.digests import digest
from jaxseg.engine.problem import Problem
from jaxseg.ops.emit import emit
from jaxseg.ops.pointwise import pointwise
from jaxseg.ops.recording import is_recording
from jaxseg.ops.row_tables import pick
from jaxseg.sharding.annotate import constrain, shard_counts

# For each flipped copy of the input, the spatial axes that are flipped.
Flips = tuple[tuple[int, ...], ...]
UNFLIPPED: Flips = ((),)
Network = Callable[..., Any]


def averaged_over_flips(problem: Problem, flips: Flips) -> Problem:
    """The problem whose outputs are the means of this one's, each flipped back.

    The outputs must be maps. Any extras are dropped.
    """
    if flips == UNFLIPPED:
        return problem

    def function(tensors: dict[str, Any], *maps: jax.Array) -> tuple[Any, tuple[()]]:
        def network(*maps: jax.Array) -> Any:
            return problem.function(tensors, *maps)[0]

        # A graph has no loops, and a loop is compiled far sooner than a copy for each flip.
        needs_copies = is_recording.value or problem.has_backward
        return (_mean_of_copies if needs_copies else _mean_in_a_loop)(network, maps, flips), ()

    return replace(
        problem,
        name=(problem.name, flips),
        function=function,
        digest=problem.digest and digest([problem.digest, flips]),
    )


def _mean_in_a_loop(network: Network, maps: Sequence[jax.Array], flips: Flips) -> Any:
    network = jax.jit(network)
    flippers = [partial(_flipped, axes=axes) for axes in flips]
    adders = [partial(_plus_flipped, axes=axes) for axes in flips]

    def turn(number: jax.Array, total: Any) -> Any:
        flipped = jax.lax.switch(number, flippers, list(maps))
        outputs = network(*map(constrain, flipped))
        return jax.tree.map(constrain, jax.lax.switch(number, adders, total, outputs))

    zeros = jax.tree.map(lambda y: constrain(jnp.zeros_like(y)), jax.eval_shape(network, *maps))
    total = jax.lax.fori_loop(0, len(flips), turn, zeros)
    return jax.tree.map(lambda y: y / len(flips), total)


def _mean_of_copies(network: Network, maps: Sequence[jax.Array], flips: Flips) -> Any:
    graph, constants = emit(network, *maps)
    first, *others = (_flipped(graph.run(_flipped(maps, axes), constants), axes) for axes in flips)
    return jax.tree.map(lambda *copies: pointwise(copies, fn=_mean), first, *others)


def _mean(*copies: jax.Array) -> jax.Array:
    return sum(copies[1:], copies[0]) / len(copies)


def _plus_flipped(total: Any, outputs: Any, axes: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda old, y: constrain(old + y), total, _flipped(outputs, axes))


def _flipped(tree: Any, axes: tuple[int, ...]) -> Any:
    """Flip each map in a tree. XLA's own flip would gather an axis that is split."""

    def flipped(x: jax.Array) -> jax.Array:
        for axis in (spatial + 1 for spatial in axes):
            if is_recording.value or shard_counts(x.ndim)[axis] > 1:
                x = pick(x, axis, np.arange(x.shape[axis])[::-1])
            else:
                x = constrain(jnp.flip(x, axis))
        return x

    return jax.tree.map(flipped, tree)
