"""Recording a network's graph, and the rewrites that keep its answer but save memory or time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxseg.graph.graph import Graph, history
from jaxseg.graph.placeholder import Placeholder
from jaxseg.ops.conv import conv
from jaxseg.ops.pointwise import activate, affine, concat

# A rewrite takes a node and this test, of whether a node has only one reader. It gives the node
# itself, or a replacement.
HasOneReader = Callable[[Any], bool]


def _can_absorb(node: Any, has_one_reader: HasOneReader) -> bool:
    """Whether a node is a conv, with no activation yet, that may take on its reader's work."""
    return has_one_reader(node) and node.op is conv and node.options.get("after") is None


def fold_norm(node: Placeholder, has_one_reader: HasOneReader) -> Placeholder:
    """Fold an eval-mode batch norm into the conv before it."""
    if node.op is not affine or not _can_absorb(node.args[0], has_one_reader):
        return node
    before, scale, shift = node.args
    parts, weight, bias = before.args
    if any(isinstance(array, Placeholder) for array in (scale, shift, weight, bias)):
        return node
    return replace(before, args=(parts, *_folded(weight, bias, scale, shift)))


@jax.jit  # So that layers of one shape are traced once.
def _folded(
    weight: jax.Array, bias: jax.Array | None, scale: jax.Array, shift: jax.Array
) -> tuple[jax.Array, jax.Array]:
    weight = weight * scale.reshape(-1, *(1,) * (weight.ndim - 1))
    return weight, shift if bias is None else bias * scale + shift


def fuse_activation(node: Placeholder, has_one_reader: HasOneReader) -> Placeholder:
    """Let a conv apply its activation while the result is still in the cache."""
    if node.op is not activate or not _can_absorb(node.args[0], has_one_reader):
        return node
    before = node.args[0]
    return replace(before, options={**before.options, "after": node.options["fn"]})


def skip_concat(node: Placeholder, has_one_reader: HasOneReader) -> Placeholder:
    """Give a conv the parts of a concatenation, which then is never built.

    Each part may cost a partial sum as large as the output, so many thin parts stay joined.
    """
    if node.op is not conv or node.options.get("groups", 1) > 1 or len(node.args[0]) > 1:
        return node
    (joined,) = node.args[0]
    if not isinstance(joined, Placeholder) or joined.op is not concat:
        return node
    parts = joined.args[0]
    if (len(parts) - 1) * node.shape[-1] > joined.shape[-1]:
        return node
    _, weight, bias = node.args
    if not all(isinstance(x, Placeholder) for x in parts) or isinstance(weight, Placeholder):
        return replace(node, args=(parts, weight, bias))
    # With the skip first, the GPU compiler packs the buffers with fewer holes.
    pieces = jnp.split(weight, np.cumsum([x.shape[-1] for x in parts[:-1]]), axis=1)
    parts, pieces = zip(
        *sorted(zip(parts, pieces, strict=True), key=lambda p: p[0].serial), strict=True
    )
    return replace(node, args=(parts, jnp.concatenate(pieces, axis=1), bias))


REWRITES = (fold_norm, fuse_activation, skip_concat)


def optimise(outputs: Any) -> Any:
    """Apply every rewrite to the placeholders behind `outputs`."""
    nodes = history(outputs)
    read = jax.tree.leaves([outputs, [node.args for node in nodes]])
    readers = Counter(leaf for leaf in read if isinstance(leaf, Placeholder))
    new: dict[int, Placeholder] = {}

    def rewritten(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: new.get(id(leaf), leaf), tree)

    for node in nodes:
        result = replace(node, args=rewritten(node.args)) if node.op else node
        for rule in REWRITES:
            result = rule(result, lambda x: isinstance(x, Placeholder) and readers[x] == 1)
        new[id(node)] = result
        readers[result] = readers[node]
    return rewritten(outputs)


def emit(function: Callable[..., Any], *inputs: Any) -> tuple[Graph, list[Any]]:
    """Record a function's graph, by calling it on placeholders, and optimise that.

    Args:
        function: Takes maps, and is built from `ops`.
        inputs: Anything with the shape and the type of each map.

    Returns:
        The graph, and the arrays of its constants.
    """
    placeholders = [Placeholder(tuple(x.shape), jnp.dtype(x.dtype)) for x in inputs]
    return Graph.of(placeholders, optimise(function(*placeholders)))


def optimised(function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, by way of its optimised graph. A placeholder is left for its own `emit`."""
    if isinstance(x, Placeholder):
        return function(x)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    graph, constants = emit(function, jax.ShapeDtypeStruct(x.shape, dtype))
    return graph.run([x], constants)
