"""Cutting a graph into passes over the input, and each pass into tiles that fit a budget.

A pass ends where a statistic of the whole input is needed, and wherever ending it saves more in
overlap than it costs in transfers. A value that a later pass needs is either held on the host or,
if it is larger than a limit, computed again.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxseg.graph import regions
from jaxseg.graph.graph import Graph
from jaxseg.graph.regions import REDUCERS, Span, maps_of, others_of
from jaxseg.inference.budget import MAX_GPU_ELEMENTS

_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 26, 32, 44, 64, 96, 128, 192, 256, 512, 1024)
# Sizes of value to hold on the host, as shares of the largest, from holding all to holding none.
_HOLDING = (1, 0.6, 0.3, 0.1, 0.02, 0)


@dataclass(frozen=True)
class Prices:
    """Rough costs in floating-point operations. They only rank plans, all of which are exact."""

    byte_moved: float
    byte_computed: float
    round: float
    compilation: float


CPU_PRICES = Prices(byte_moved=150, byte_computed=20, round=5e8, compilation=1e11)
GPU_PRICES = Prices(byte_moved=1300, byte_computed=40, round=1e10, compilation=3e12)


@dataclass(frozen=True)
class Limits:
    """`device` is the room for a tile's work, and `chunks` the grid that result tiles lie on."""

    device: int
    host: int
    devices: int
    on_cpu: bool
    chunks: tuple[int, ...] = ()
    result_positions: float = math.inf


@dataclass(frozen=True)
class Stage:
    """One pass. Each field but `graph` and `chunks` holds the numbers of values.

    Attributes:
        targets: What the pass gives: regional values, and reducers' results.
        loaded: Regional values that it reads from the host, a tile at a time.
        given: Values that it reads from the host whole.
        computed: The steps that it runs on a tile. `small` are those that it runs whole.
        counts: Tiles along each spatial axis.
    """

    graph: Graph
    targets: tuple[int, ...]
    loaded: tuple[int, ...]
    given: tuple[int, ...]
    computed: tuple[int, ...]
    small: tuple[int, ...]
    constants: tuple[int, ...]
    chunks: tuple[int, ...]
    counts: tuple[int, ...] = ()
    cost: float = math.inf
    estimate: float = math.inf

    def subject(self, target: int) -> int:
        """The regional value that a target is, or is reduced from."""
        step = self.graph.steps[target]
        return maps_of(step)[0] if step.op in REDUCERS else target

    def edges(self, value: int, axis: int, count: int) -> np.ndarray:
        """Tile `t` is responsible for the rows from `edges[t]` to `edges[t + 1]` of a value."""
        extent = self.graph.steps[value].shape[axis + 1]
        unit = self.chunks[axis] if self.chunks and value == self.graph.outputs else 1
        return np.minimum(np.arange(count + 1) * -(-extent // unit) // count * unit, extent)

    def owned(self, value: int, axis: int, count: int) -> Span:
        edges = self.edges(value, axis, count)
        return Span.between(edges[:-1], edges[1:])

    def spans(self, axis: int, count: int) -> dict[int, Span]:
        """The rows of each value that a tile holds. An axis in one piece needs no overlap."""
        if count == 1:
            return {v: self.owned(v, axis, 1) for v in (*self.loaded, *self.computed)}
        wanted = {v: self.owned(v, axis, count) for v in map(self.subject, self.targets)}
        return regions.spans(self.graph, self.computed, wanted, axis)

    @cached_property
    def _options(self) -> tuple[np.ndarray, np.ndarray]:
        """Every tiling to consider, and for each the elements of each loaded or computed value."""
        steps, values = self.graph.steps, (*self.loaded, *self.computed)
        elements = np.array([[steps[v].shape[0] * steps[v].shape[-1] for v in values]], float)
        choices = []
        for axis in range(len(steps[0].shape) - 2):
            longest = max(steps[v].shape[axis + 1] for v in values)
            choices.append([count for count in _COUNTS if count == 1 or 4 * count <= longest])
            spans = (self.spans(axis, count) for count in choices[-1])
            lengths = np.array([[found[v].length for v in values] for found in spans])
            elements = (elements[:, None] * lengths).reshape(-1, len(values))
        return np.array(list(itertools.product(*choices))), elements

    def tiled(self, limits: Limits, correction: float = 1) -> "Stage":
        """This pass with its cheapest tiling. If none fits, its cost is infinite."""
        steps, values = self.graph.steps, (*self.loaded, *self.computed)
        prices = CPU_PRICES if limits.on_cpu else GPU_PRICES
        counts, elements = self._options
        nbytes = elements * [steps[v].dtype.itemsize for v in values]
        place = {value: i for i, value in enumerate(values)}
        incoming = nbytes[:, : len(self.loaded)].sum(axis=1)
        outgoing = nbytes[:, [place[v] for v in self.targets if v in place]].sum(axis=1)
        whole = sum(steps[v].nbytes for v in (*self.given, *self.small, *self.constants))
        # The next tile arrives, or the last one leaves, while this one is computed.
        memory = incoming + outgoing + np.maximum(incoming, outgoing) + self._peak(nbytes, place)
        memory += whole

        work = [regions.flops(self.graph, steps[v]) if v in self.computed else 0 for v in values]
        each = elements @ work + prices.byte_computed * (nbytes.sum(axis=1) + 3 * whole)
        each += prices.byte_moved * (incoming + outgoing) + prices.round
        cost = np.ceil(counts.prod(axis=1) / limits.devices) * each + prices.compilation
        fits = memory * correction <= limits.device
        if not limits.on_cpu:
            fits &= elements.max(axis=1) < MAX_GPU_ELEMENTS
        for end in {0, self.graph.outputs} & place.keys():
            fits &= elements[:, place[end]] / steps[end].shape[-1] <= limits.result_positions
        cost = np.where(fits, cost, math.inf)
        best = int(cost.argmin())
        chosen = tuple(counts[best].tolist())
        result = replace(self, counts=chosen, cost=float(cost[best]), estimate=float(memory[best]))
        vars(result)["_options"] = self._options
        return result

    def _peak(self, nbytes: np.ndarray, place: dict[int, int]) -> np.ndarray:
        """The most that the computed values hold at once, with a copy of each window's input."""
        steps = self.graph.steps
        last = {source: v for v in self.computed for source in maps_of(steps[v])}
        live = peak = np.zeros(len(nbytes))
        for value in self.computed:
            sources = [v for v in set(maps_of(steps[value])) if v in place]
            live = live + nbytes[:, place[value]]
            copies = [place[v] for v in sources] if steps[value].option("window") else []
            peak = np.maximum(peak, live + nbytes[:, copies].sum(axis=1) / 2)
            done = [place[v] for v in sources if last[v] == value and v not in self.loaded]
            live = live - nbytes[:, done].sum(axis=1)
        return peak


def host_bytes(stages: Sequence[Stage]) -> int:
    """The most that is held on the host between passes, beside the input and the result."""
    graph = stages[0].graph
    held = [
        {v for earlier in stages[: i + 1] for v in earlier.targets} & still_needed(stages[i:])
        for i in range(len(stages))
    ]
    return max(sum(graph.steps[value].nbytes for value in values) for values in held)


def still_needed(stages: Sequence[Stage]) -> set[int]:
    return {value for stage in stages for value in (*stage.loaded, *stage.given)}


class _Planner:
    """Plans with one limit on the size of a value that is held on the host."""

    def __init__(self, graph: Graph, limits: Limits, correction: float, holding: float) -> None:
        self.graph, self.limits, self.correction = graph, limits, correction
        self.regional = regions.regional_values(graph)
        self.holding = holding * max(graph.steps[value].nbytes for value in self.regional)
        self.reducers = {
            number
            for number, step in enumerate(graph.steps)
            if step.op in REDUCERS and maps_of(step)[0] in self.regional
        }

    def plan(self) -> list[Stage]:
        """Last pass first, since each says what the ones before it must keep."""
        stages: list[Stage] = []
        cuts = [0, *self._forced_cuts(), len(self.graph.steps) - 1]
        for start, stop in reversed(list(itertools.pairwise(cuts))):
            stages = self._split(start, stop, {self.graph.outputs, *still_needed(stages)}) + stages
            if stages[0].cost == math.inf:
                break
        return stages

    def _forced_cuts(self) -> Iterator[int]:
        """A step that reads a statistic, or all of a map, must wait for the pass that makes it."""
        waits_for: dict[int, int] = {}
        cut = 0
        for number, step in enumerate(self.graph.steps):
            by_tile = number in self.regional or number in self.reducers
            tiled = set(maps_of(step)) & self.regional if by_tile and step.op else set()
            whole = [v for v in step.inputs if v not in tiled] + (others_of(step) if tiled else [])
            made = (v if v in self.regional or v in self.reducers else waits_for[v] for v in whole)
            waits_for[number] = max(made, default=0)
            if by_tile and waits_for[number] > cut:
                cut = number - 1
                yield cut

    def _stage(self, start: int, stop: int, needed: set[int]) -> Stage | None:
        """The pass that gives the needed values among those after `start`, up to `stop`."""
        steps = self.graph.steps
        targets = sorted(value for value in needed if start < value <= stop)
        if not targets:
            return None
        loaded, given, computed, small, constants = ([] for _ in range(5))  # type: ignore[var-annotated]
        by_tile = {maps_of(steps[v])[0] if v in self.reducers else v for v in targets}
        whole: set[int] = set()
        for value in range(stop, -1, -1):
            step = steps[value]
            if value in by_tile and (not value or (value <= start and step.nbytes <= self.holding)):
                loaded.append(value)
            elif value in by_tile:
                computed.append(value)
                by_tile |= set(maps_of(step)) & self.regional
                whole |= set(maps_of(step)) - self.regional | set(others_of(step))
            if value in whole and (value in self.regional or value in self.reducers):
                given.append(value)
            elif value in whole:
                (small if step.op else constants).append(value)
                whole.update(step.inputs)
        groups = (loaded, given, computed, small, constants)
        found: list[Any] = [*(tuple(reversed(group)) for group in groups), self.limits.chunks]
        return Stage(self.graph, tuple(targets), *found)

    def _split(self, start: int, stop: int, needed: set[int]) -> list[Stage]:
        stage = self._stage(start, stop, needed)
        if stage is None:
            return []
        stage = stage.tiled(self.limits, self.correction)
        # With no limit there is no overlap, so that cost is the least that cutting could reach.
        ideal = stage.tiled(replace(self.limits, device=2**62))
        cut = self._best_cut(stage, start, stop)
        if cut is None or stage.cost <= 1.06 * ideal.cost < math.inf:
            return [stage]
        later = self._split(cut, stop, needed)
        if _cost(later) >= stage.cost:
            return [stage]
        both = self._split(start, cut, needed | still_needed(later)) + later
        return both if _cost(both) < stage.cost else [stage]

    def _best_cut(self, stage: Stage, start: int, stop: int) -> int | None:
        """Near the middle of the pass's windows, where least is about to be read."""
        steps = self.graph.steps
        own = [value for value in stage.computed if value > start]
        windows = np.cumsum([bool(steps[v].option("window")) for v in own])
        scored = []
        for i, value in enumerate(own[:-1]):
            if steps[value].nbytes <= self.holding and value < stop and windows[-1]:
                soon = {
                    v for later in own[i + 1 : i + 6] for v in maps_of(steps[later]) if v <= value
                }
                off_centre = abs(windows[i] / windows[-1] - 0.5)
                if 0 < windows[i] < windows[-1]:
                    crossing = sum(steps[v].nbytes for v in soon)
                    scored.append((off_centre > 0.3, crossing, off_centre, value))
        return min(scored)[-1] if scored else None


def _cost(stages: Sequence[Stage]) -> float:
    return sum(stage.cost for stage in stages)


def plan_stages(graph: Graph, limits: Limits, correction: float = 1) -> list[Stage] | None:
    """The cheapest passes whose estimated memory, times `correction`, is within the limits."""
    best = None
    for holding in _HOLDING:
        stages = _Planner(graph, limits, correction, holding).plan()
        if _cost(stages) == math.inf or (best and _cost(stages) > _cost(best)):
            break
        if host_bytes(stages) <= limits.host:
            best = stages
    return best
