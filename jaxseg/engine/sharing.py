"""Deciding when inputs of different sizes share a padded program, and at what size.

Padding wastes some work on each input, and saves a compilation for each size. The decision rests on
counts alone and never on a clock, so that all hosts make the same one.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxseg.engine.cache import TABLES, Cache
from jaxseg.engine.call import Call
from jaxseg.engine.choose import Builder
from jaxseg.engine.enlarge import padded_outline
from jaxseg.engine.padded import Outline, Sizing, outline_of, stacked
from jaxseg.engine.shared import SharedProgram
from jaxseg.engine.tiled.passes import CPU_PRICES, GPU_PRICES
from jaxseg.engine.workload import Workload
from jaxseg.graph.locality import Local, Size

# Room for larger inputs that may yet come. Twice this spans sizes within 15% of their mean.
_HEADROOM = 1.17
# From this many inputs that are known ahead, their largest is taken to be the largest.
_ENOUGH_KNOWN = 8
# This many of the latest sizes have a say in the size of a new program.
_REMEMBERED = 32
# Sizes share a program if no side differs by more than this factor, and these few rows.
_NEAR = 1.5
_FEW_ROWS = 32
# What masking adds to a program's work.
_MASKS = 0.15
# About the operations that could be done while one stencil is compiled and, on a GPU, tuned.
_COMPILING_ON_CPU = 2e10
_COMPILING_ON_GPU = 5e12


class Sharing:
    """The shared programs, and the sizes that have come lately, are those that the cache holds."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def call(
        self, workload: Workload, builder: Builder, upcoming: Sequence[Workload]
    ) -> Call | None:
        """A call of a shared program, old or new. None if the workload should have its own."""
        family = workload.problem.family
        programs = [each for each in self._cache.recent(SharedProgram) if each.family == family]
        programs.sort(key=lambda shared: math.prod(shared.largest.size))
        size = np.array(workload.problem.size)
        for shared in programs:
            is_near = all(shared.largest.size <= 2 * size + _FEW_ROWS)
            call = self.call_of(shared, workload) if is_near else None
            if call and workload.wasted + call.waste <= _price_of_compiling(shared.largest):
                return call
        if workload.wasted:
            return None
        new = self._new_program(workload, builder, upcoming)
        if new is None:
            return None
        # One as large as another that did not fit is not even compiled.
        failed = (old for old in programs if old.choice.chosen is None and old.lanes == new.lanes)
        if any(math.prod(old.largest.size) <= math.prod(new.largest.size) for old in failed):
            return None
        self._cache.get(new, lambda: new).choice.whole_program()
        return self.call_of(new, workload)

    def call_of(self, shared: SharedProgram, workload: Workload) -> Call | None:
        """None if the program does not fit the workload's budget, or cannot serve its size."""
        program = shared.choice.chosen
        runtime = workload.problem.runtime
        if program is None or program.bytes_per_device > runtime.budget + runtime.workspace:
            return None
        outline = workload.outline
        sizing = shared.sizing(outline) if outline else None
        if outline is None or sizing is None:
            return None
        self._cache.get(shared, lambda: shared)
        waste = _waste(shared.largest, outline)
        return Call(workload, program, sizing, outline.output_shapes, shared.lanes, waste)

    def relatives(self, workload: Workload) -> list[Workload]:
        """The latest workloads that differ from this one only in their size."""
        family = workload.problem.family
        others = (each for each in self._cache.recent(Workload) if each is not workload)
        relatives = (each for each in others if each.problem.family == family)
        return list(itertools.islice(relatives, _REMEMBERED))

    def _new_program(
        self, workload: Workload, builder: Builder, upcoming: Sequence[Workload]
    ) -> SharedProgram | None:
        ahead = _outlines_like(workload, upcoming)
        others = [*ahead, *_outlines_like(workload, self.relatives(workload))]
        if not others or workload.outline is None:
            return None
        outline = workload.outline
        samples = [outline, *others]
        runtime = workload.problem.runtime
        has_lanes = not runtime.has_fixed_mesh and 1 < len(runtime.devices) <= 1 + len(ahead)
        lanes = len(runtime.devices) if has_lanes else 1
        different = [other for other in others if other.size != outline.size]
        if not different:
            return SharedProgram(outline, samples, builder, lanes) if has_lanes else None
        headroom = 1 if len(ahead) >= _ENOUGH_KNOWN else _HEADROOM
        largest = padded_outline(samples, _padded_size(samples, headroom))
        if largest is None or _waste(largest, outline) > _price_of_compiling(largest) / 2:
            return None
        shared = _serving(largest, samples, builder, lanes)
        # A program that would serve this size alone is of no use.
        if shared is None or all(shared.sizing(other) is None for other in different):
            return None
        return shared

    def call_for_examples(
        self, workload: Workload, builder: Builder, sizes: Sequence[Size]
    ) -> Call | None:
        """A call for a batch whose examples have these sizes, and are padded to the problem's.

        Returns:
            None if the network cannot mask the padding, or the whole program does not fit.
        """
        versions = self._cache.get(("examples", workload.problem.key), _Versions)
        sizings = self._sizings(versions.latest, workload, sizes)
        if sizings is None:
            versions.latest = _with_room_for(sizes, workload, builder, versions.latest)
            sizings = self._sizings(versions.latest, workload, sizes)
        if versions.latest is None or sizings is None:
            return None
        program = versions.latest.choice.whole_program()
        return Call(workload, program, stacked(sizings)) if program else None

    def _sizings(
        self, shared: SharedProgram | None, workload: Workload, sizes: Sequence[Size]
    ) -> list[Sizing] | None:
        """A dataset may have thousands of sizes, so their tables are kept, and not their graphs."""
        if shared is None:
            return None

        def make(size: Size) -> Sizing | None:
            outline = outline_of(workload.problem.resized(size))
            return shared.sizing(outline) if outline else None

        sizings = []
        for size in sizes:
            sizing = self._cache.get((shared.token, size), partial(make, size), TABLES)
            if sizing is None:
                return None
            sizings.append(sizing)
        return sizings


@dataclass
class _Versions:
    """The program for batches of mixed sizes. It is replaced when their tables outgrow it."""

    latest: SharedProgram | None = None


def _with_room_for(
    sizes: Sequence[Size], workload: Workload, builder: Builder, old: SharedProgram | None
) -> SharedProgram | None:
    """A program that serves these sizes and the old one's samples, or else the old one."""
    problem = workload.problem
    traced = [outline_of(problem.resized(size)) for size in dict.fromkeys(sizes)]
    outlines = [outline for outline in traced if outline is not None]
    samples = [*outlines, *(old.graph.samples[:_REMEMBERED] if old else ())]
    if len(outlines) < len(traced) or any(each.form != samples[0].form for each in samples):
        return old
    largest = padded_outline(samples, problem.size)
    new = largest and _serving(largest, samples, builder, examples=problem.maps[0].shape[0])
    return new if new and all(new.sizing(outline) for outline in outlines) else old


def _serving(
    largest: Outline,
    samples: Sequence[Outline],
    builder: Builder,
    lanes: int = 1,
    examples: int = 1,
) -> SharedProgram | None:
    """A program for the samples that `largest` can hold. None unless it serves the first."""
    if not largest.can_hold(samples[0]):
        return None
    shared = SharedProgram(
        largest, list(filter(largest.can_hold, samples)), builder, lanes, examples
    )
    return None if shared.sizing(samples[0]) is None else shared


def _outlines_like(workload: Workload, others: Iterable[Workload]) -> list[Outline]:
    """The outlines of those that are near a workload in size, and whose graphs have its form."""
    outlines = []
    for other in others:
        if other.problem.family != workload.problem.family:
            continue
        small, large = np.sort([workload.problem.size, other.problem.size], axis=0)
        is_near = all(large <= _NEAR * small + _FEW_ROWS)
        if (
            is_near
            and workload.outline
            and other.outline
            and other.outline.form == workload.outline.form
        ):
            outlines.append(other.outline)
    return outlines


def _padded_size(samples: Sequence[Outline], headroom: float) -> Size:
    """A round size, since those recur between runs, and so are found in the cache on disk."""
    largest = np.max([sample.size for sample in samples], axis=0)
    least = np.ceil(largest * headroom).astype(int)
    unit = np.where(least < 128, 8, np.where(least < 512, 16, 32))
    return tuple(np.where(largest == 1, 1, least + -least % unit).tolist())


def _waste(padded: Outline, true: Outline) -> float:
    """The operations that padding adds to one run."""
    if padded.size == true.size:
        return 0
    return (1 + _MASKS) * _work(padded) - _work(true)


def _work(outline: Outline) -> float:
    """The operations of a forward pass. A backward pass scales these and compiling alike."""
    runtime = outline.traced.problem.runtime
    prices = CPU_PRICES if runtime.on_cpu else GPU_PRICES
    total = 0.0
    for value in outline.values:
        if isinstance(value.locality, Local):
            others = [outline.values[number].shape for number in value.others]
            total += math.prod(value.shape) * value.locality.flops(others)
            total += value.nbytes * prices.byte_computed
    # CPU devices share their cores, so more of them get through it no sooner.
    return total if runtime.on_cpu else total / len(runtime.devices)


def _price_of_compiling(outline: Outline) -> float:
    """In operations that could be done meanwhile."""
    on_cpu = outline.traced.problem.runtime.on_cpu
    stencils = 2 + sum(value.slides for value in outline.values)
    return stencils * (_COMPILING_ON_CPU if on_cpu else _COMPILING_ON_GPU)
