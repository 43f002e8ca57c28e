"""Finding every way through a module's code that the input's size decides."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxseg.converters import mending, sizes
from jaxseg.converters.capture import Capture, Subject, capture_at
from jaxseg.converters.conditions import Kind, to_path
from jaxseg.graph import guards

# The most graphs that a mode stores, and the most exports that finding them may take.
MOST_GRAPHS = 16
_MOST_EXPORTS = 48
# Where each export is slow, the search ends after this many seconds instead.
MOST_SECONDS = 180
# Above this many positions, a training step is compared on one example if the model allows it.
_MOST_TO_TRAIN = 2**19


def explore(subject: Subject, first: Capture) -> list[Capture]:
    """Capture at one size after another that no capture so far accounts for."""
    found: list[Capture] = []
    capture: Capture | None = first
    tried = {first.size}
    deadline = time.monotonic() + MOST_SECONDS
    while capture is not None:
        if found and capture.translation and _differs(subject, capture):
            capture = Capture(capture.size, capture.conditions, capture.recorder)
        found += mending.widened(subject, capture, partial(_accounted, found))
        is_full = len(_graphs(found)) >= MOST_GRAPHS or len(tried) >= _MOST_EXPORTS
        if is_full or time.monotonic() >= deadline:
            break
        size = next((s for s in _unaccounted(found, 1 + len(tried)) if s not in tried), None)
        capture = None if size is None else capture_at(subject, size)
        tried.add(size or first.size)
    return found


def _differs(subject: Subject, capture: Capture) -> bool:
    """Train mode has a check of its own, which can say why."""
    assert capture.translation is not None
    size = smallest_size(capture)
    can_run = sizes.positions(size) <= sizes.MOST_TO_RUN
    return can_run and subject.train is False and subject.differs(capture.translation, size)


def smallest_size(capture: Capture) -> tuple[int, ...]:
    """A small and ordinary size at which a capture holds."""
    trials = np.concatenate([[capture.size], sizes.trials(capture.size, capture.guards)])
    trials = sizes.ordered(trials, capture.size)
    return tuple(trials[guards.hold(capture.guards, trials)][0].tolist())


def step_size(capture: Capture) -> tuple[int, ...]:
    """The size at which to compare a training step."""
    size = min(smallest_size(capture), capture.size, key=sizes.positions)
    single = (1, *size[1:])
    is_large = sizes.positions(size) > _MOST_TO_TRAIN
    return single if is_large and guards.hold(capture.guards, single)[0] else size


def _accounted(captures: Sequence[Capture], rows: Any) -> np.ndarray:
    """Whether each size has a capture, or breaks a condition beyond which none is to be had."""
    accounted = np.zeros(len(np.atleast_2d(rows)), bool)
    for capture in captures:
        is_end = np.array([*(c.kind != Kind.BRANCH for c in capture.conditions), True])
        accounted |= is_end[guards.first_failing(capture.guards, rows)]
    return accounted


def _unaccounted(captures: Sequence[Capture], count: int) -> list[tuple[int, ...]]:
    """The most ordinary sizes that no capture accounts for."""
    rows = np.concatenate([sizes.trials(capture.size, capture.guards) for capture in captures])
    for capture in captures:
        rows = rows[~_accounted([capture], rows)]
    rows = rows[rows.prod(axis=1) <= sizes.MOST_TO_CAPTURE]
    return [tuple(row) for row in sizes.ordered(rows, captures[0].size)[:count].tolist()]


def uncaptured(captures: Sequence[Capture]) -> tuple[int, ...] | None:
    """An ordinary size that PyTorch may take and that has no graph, if there is one."""
    rows = np.concatenate([sizes.trials(capture.size, capture.guards) for capture in captures])
    for capture in captures:
        is_known = capture.translation is not None or capture.is_rejected
        is_end = np.array([*(c.kind == Kind.ERROR for c in capture.conditions), is_known])
        rows = rows[~is_end[guards.first_failing(capture.guards, rows)]]
    return tuple(sizes.ordered(rows, captures[0].size)[0].tolist()) if len(rows) else None


def _graphs(captures: Sequence[Capture]) -> list[Any]:
    """The distinct graphs, in the order in which they were found."""
    graphs = []
    for capture in captures:
        if capture.translation and capture.translation.graph not in graphs:
            graphs.append(capture.translation.graph)
    return graphs


def to_json(captures: Sequence[Capture]) -> dict[str, Any]:
    """A mode as `jaxseg.graph.program` reads it."""
    graphs, paths = _graphs(captures), []
    for capture in captures:
        if capture.translation is not None:
            paths.append(to_path(capture.conditions, graphs.index(capture.translation.graph)))
        elif capture.is_rejected:
            paths.append(to_path(capture.conditions, None))
    return {"graphs": graphs, "paths": paths}
