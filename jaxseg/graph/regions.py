"""Which rows of its inputs each op reads, so that any region of a value can be computed alone.

Overlap and alignment come from here, and from nowhere else.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxseg.graph.graph import Graph, Step
from jaxseg.ops.attention import attention
from jaxseg.ops.conv import conv
from jaxseg.ops.pointwise import activate, affine, concat, pointwise
from jaxseg.ops.reduce import moments, project, reduce_space
from jaxseg.ops.rows import remap
from jaxseg.ops.shuffle import depth_to_space

REDUCERS = (moments, project, reduce_space)
_LOCAL = (activate, affine, attention, concat, depth_to_space, pointwise, remap)
# A map of this many positions, made from constants or statistics, is simply computed whole.
_SMALL = 256


@dataclass(frozen=True)
class Span:
    """Along one axis, tile `t` has the rows from `start[t]`. Some may be outside the image."""

    start: np.ndarray
    length: int

    @staticmethod
    def between(start: np.ndarray, stop: np.ndarray) -> "Span":
        return Span(start, max(1, int((stop - start).max())))

    @property
    def rows(self) -> np.ndarray:
        return self.start[:, None] + np.arange(self.length)

    def __or__(self, other: "Span") -> "Span":
        stop = np.maximum(self.start + self.length, other.start + other.length)
        return Span.between(np.minimum(self.start, other.start), stop)


def maps_of(step: Step) -> list[int]:
    """The inputs that a local op or a reducer reads by region. It reads the others whole."""
    return list(jax.tree.leaves(step.args[0]))


def others_of(step: Step) -> list[int]:
    return list(jax.tree.leaves(step.args[1:]))


def regional_values(graph: Graph) -> set[int]:
    """The values that can be computed a region at a time."""
    regional = {0, graph.outputs}
    for number, step in enumerate(graph.steps):
        is_local = step.op in _LOCAL or step.option("window") is not None
        if is_local and len(step.shape) == len(graph.steps[0].shape):
            is_large = math.prod(step.shape[1:-1]) > _SMALL
            if is_large or not regional.isdisjoint(maps_of(step)):
                regional.add(number)
    return regional


def reads(step: Step, extent: int, axis: int, span: Span) -> Span:
    """The rows of an input of this `extent` that a span of the step's rows depends on."""
    if (window := step.option("window")) is not None:
        stride, before = window.stride[axis], window.padding[axis][0]
        return Span(span.start * stride - before, (span.length - 1) * stride + window.reach[axis])
    if step.op is depth_to_space:
        factor = step.option("factors")[axis]
        return Span.between(span.start // factor, -(-(span.start + span.length) // factor))
    if step.op is remap and step.option("axis") == axis + 1:
        index = step.option("rows").index
        sources = index[span.rows.clip(0, len(index) - 1)].reshape(len(span.start), -1)
        last = sources.max(axis=1).clip(0)
        return Span.between(np.where(sources < 0, last[:, None], sources).min(axis=1), last + 1)
    if extent == 1 and step.shape[axis + 1] > 1:
        return Span(np.zeros_like(span.start), 1)
    return span


def spans(
    graph: Graph, computed: Sequence[int], wanted: Mapping[int, Span], axis: int
) -> dict[int, Span]:
    """Trace the rows `wanted` of some values back through the `computed` steps."""
    found = dict(wanted)
    for number in reversed(computed):
        step = graph.steps[number]
        for source in maps_of(step):
            needed = reads(step, graph.steps[source].shape[axis + 1], axis, found[number])
            found[source] = found[source] | needed if source in found else needed
    return found


def flops(graph: Graph, step: Step) -> int:
    """Multiplications and additions for each number of a step's result."""
    if step.op is conv:
        return 2 * math.prod(graph.steps[step.args[1]].shape[1:])
    if step.op is attention:
        return 4 * math.prod(graph.steps[step.args[1]].shape[1:-1])
    return 0
