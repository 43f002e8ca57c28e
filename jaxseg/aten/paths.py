"""Code paths: the ways through a model's code that an input's size decides.

A model with `if height % 2: x = pad(x)` has two paths, and each has its own stored graph and the
guards under which it is taken. This module finds the path of a size, and the nearest size that has
a graph. A size is a row `(batch, *spatial)`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from jaxseg.aten import guards

# This stands for a graph's number at a size that no captured graph holds for.
NO_GRAPH = -1
# The search for a size tries up to this much padding, and multiples of the usual strides.
_MOST_PADDING = 1024
_STRIDES = [2**power for power in range(10)]


@dataclass(frozen=True)
class CodePath:
    """One way through the code: the one that is taken where all its guards hold.

    Attributes:
        guards: Conditions on the size, in the order in which the code met them.
        lines: The source line of each guard.
        required: The positions of the guards that PyTorch raises an error without.
        graph: The number of the path's graph, or None if the path ends in an error in PyTorch.
    """

    guards: tuple[str, ...]
    lines: tuple[str, ...]
    required: tuple[int, ...]
    graph: int | None


def graph_numbers(paths: Sequence[CodePath], sizes: ArrayLike) -> np.ndarray:
    """For each row `(batch, *spatial)`, the number of the graph that holds, or `NO_GRAPH`."""
    numbers = np.full(len(np.atleast_2d(sizes)), NO_GRAPH)
    for path in reversed(paths):
        if path.graph is not None:
            numbers[guards.hold(path.guards, sizes)] = path.graph
    return numbers


def stopping_guard(paths: Sequence[CodePath], size: Sequence[int]) -> tuple[CodePath, int]:
    """Explain why a size has no graph: the path that says most, and the guard that fails on it.

    A path that ends in PyTorch's own error is preferred, and then the one that the size follows
    furthest. A size that follows a path to its error leaves it at `len(path.guards)`.
    """
    stops = [(path, int(guards.first_failing(path.guards, size)[0])) for path in paths]
    return max(stops, key=lambda stop: (is_error(*stop), stop[1]))


def is_error(path: CodePath, position: int) -> bool:
    """Whether PyTorch raises an error for a size that leaves a path at this position."""
    return position in path.required or (path.graph is None and position == len(path.guards))


def nearest_size(
    paths: Sequence[CodePath], size: Sequence[int], known: Sequence[int], larger: bool = True
) -> tuple[int, ...] | None:
    """Find the nearest spatial size that has a graph.

    Args:
        paths: The model's code paths.
        size: The `(batch, *spatial)` to start from.
        known: A `(batch, *spatial)` at which a graph is known to hold.
        larger: Whether to look at sizes that are no smaller on any axis, or else no larger.

    Returns:
        The spatial size, or None if none was found.
    """
    batch, *spatial = size
    bound = max if larger else min

    def has_graph(trials: ArrayLike) -> np.ndarray:
        rows = np.insert(np.asarray(trials), 0, batch, axis=1)
        return np.asarray((graph_numbers(paths, rows) != NO_GRAPH) & (rows > 0).all(axis=1))

    # Most guards concern one axis, so each is searched with the others at sizes known to work.
    per_axis = []
    for axis, extent in enumerate(spatial):
        near = range(extent, extent + _MOST_PADDING) if larger else range(extent, 0, -1)
        trials = np.tile(known[1:], (len(near) + 1, 1))
        trials[:, axis] = [*near, bound(extent, known[1 + axis])]
        working_extents = trials[has_graph(trials), axis]
        per_axis.append(int(next(iter(working_extents), extent)))
    rounded = [
        [n + -n % stride if larger else n - n % stride for n in spatial] for stride in _STRIDES
    ]
    squares = [[bound(extents)] * len(extents) for extents in rounded]
    options = np.array(
        [spatial, per_axis, *rounded, *squares, list(map(bound, spatial, known[1:]))]
    )
    working = map(tuple, options[has_graph(options)].tolist())
    return (min if larger else max)(working, key=math.prod, default=None)
