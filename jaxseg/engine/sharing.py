"""Deciding when inputs of different sizes share a padded program, and at what size.

Padding wastes some work on each input, and saves a compilation for each size. The decision rests on
counts alone and never on a clock, so that all hosts make the same one.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxseg.engine.cache import GRAPH, Cache
from jaxseg.engine.call import Call
from jaxseg.engine.choose import Builder
from jaxseg.engine.enlarge import padded_outline
from jaxseg.engine.padded import Outline
from jaxseg.engine.shared import SharedProgram, program_serving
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
        programs = [each for each in self._cache.of_type(SharedProgram) if each.family == family]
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
        others = (each for each in self._cache.of_type(Workload, GRAPH) if each is not workload)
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
        shared = program_serving(largest, samples, builder, lanes)
        # A program that would serve this size alone is of no use.
        if shared is None or all(shared.sizing(other) is None for other in different):
            return None
        return shared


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
