"""The ways through a model's code that an input's size decides, and what each size leads to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.aten import guards

# Stands for a graph's number at a size that no captured graph holds for.
NO_GRAPH = -1
# How much padding is worth looking through, and the strides that networks are built on.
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


def graph_numbers(paths: Sequence[CodePath], sizes: Any) -> np.ndarray:
    """For each row `(batch, *spatial)`, the number of the graph that holds, or `NO_GRAPH`."""
    numbers = np.full(len(np.atleast_2d(sizes)), NO_GRAPH)
    for path in reversed(paths):
        if path.graph is not None:
            numbers[guards.hold(path.guards, sizes)] = path.graph
    return numbers


def stopping_guard(paths: Sequence[CodePath], size: Sequence[int]) -> tuple[CodePath, int]:
    """The path that tells most of a size with no graph, and the position where the size leaves it.

    A size that follows a path to its error leaves it at `len(path.guards)`.
    """
    stops = [(path, int(guards.first_failing(path.guards, size)[0])) for path in paths]
    return max(stops, key=lambda stop: (is_error(*stop), stop[1]))


def is_error(path: CodePath, position: int) -> bool:
    """Whether PyTorch raises an error for a size that leaves a path at this position."""
    return position in path.required or (path.graph is None and position == len(path.guards))


def nearest_size(
    paths: Sequence[CodePath], size: Sequence[int], known: Sequence[int], larger: bool = True
) -> tuple[int, ...] | None:
    """The nearest spatial size with a graph that is no smaller, or no larger, on any axis.

    Both `size` and `known`, at which a graph is known to hold, are `(batch, *spatial)`.
    """
    batch, *spatial = size
    bound = max if larger else min

    def has_graph(trials: Any) -> np.ndarray:
        rows = np.insert(np.asarray(trials), 0, batch, axis=1)
        return np.asarray((graph_numbers(paths, rows) != NO_GRAPH) & (rows > 0).all(axis=1))

    # Most guards concern one axis, so each is searched with the others at sizes known to work.
    apart = []
    for axis, extent in enumerate(spatial):
        near = range(extent, extent + _MOST_PADDING) if larger else range(extent, 0, -1)
        trials = np.tile(known[1:], (len(near) + 1, 1))
        trials[:, axis] = [*near, bound(extent, known[1 + axis])]
        apart.append(int(next(iter(trials[has_graph(trials), axis]), extent)))
    rounded = [
        [n + -n % stride if larger else n - n % stride for n in spatial] for stride in _STRIDES
    ]
    squares = [[bound(each)] * len(each) for each in rounded]
    options = np.array([spatial, apart, *rounded, *squares, list(map(bound, spatial, known[1:]))])
    working = map(tuple, options[has_graph(options)].tolist())
    return (min if larger else max)(working, key=math.prod, default=None)
