"""Deciding when inputs of different sizes share a padded program, and at what size.

Padding wastes some work on each input, and saves a compilation for each size. The decision rests on
counts alone and never on a clock, so that all hosts make the same one.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxseg.engine.memory import MAX_GPU_ELEMENTS
from jaxseg.engine.padded import Outline, PaddedProgram
from jaxseg.engine.runtime import Runtime
from jaxseg.engine.tiled.passes import CPU_PRICES, GPU_PRICES
from jaxseg.errors import JaxsegError
from jaxseg.graph.locality import Local
from jaxseg.inference.strategy import Workload

# Room for larger inputs that may yet come. Twice this spans sizes within 15% of their mean.
_HEADROOM = 1.17
# From this many inputs that are known ahead, their largest is taken to be the largest.
_ENOUGH_KNOWN = 8
# Sizes share a program if no side differs by more than this factor, and these few rows.
_NEAR = 1.5
_FEW_ROWS = 32
# What masking adds to a program's work.
_MASKS = 0.15
# About the operations that could be done while one window is compiled and, on a GPU, tuned.
_COMPILING_ON_CPU = 2e10
_COMPILING_ON_GPU = 5e12


class SharedPrograms:
    """The padded programs of one network, and the sizes that it has met lately."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._programs: deque[PaddedProgram] = deque(maxlen=16)
        self.met: deque[Workload] = deque(maxlen=32)
        self._wasted: defaultdict[tuple[int, ...], float] = defaultdict(float)
        self._too_large = math.inf

    def find(self, workload: Workload, upcoming: Sequence[Workload] = ()) -> PaddedProgram | None:
        """The program to run a workload with now. None if it is to have one of its own."""
        program = None
        if not workload.is_compiled and workload.snapshot.has_graph:
            program = self._existing(workload) or self._new(workload, upcoming)
        if workload not in self.met:
            self.met.append(workload)
        return program

    def _existing(self, workload: Workload) -> PaddedProgram | None:
        size = np.array(workload.size)
        for program in sorted(self._programs, key=lambda program: math.prod(program.size)):
            is_near = len(size) == len(program.size) and all(program.size <= 2 * size + _FEW_ROWS)
            if is_near and program.sizing(workload.outline):
                # A size that keeps coming gets a program of its own, once that would have paid.
                self._wasted[workload.x.shape] += self._waste(program.outline, workload.outline)
                if self._wasted[workload.x.shape] <= self._price(program.outline):
                    return program
        return None

    def _new(self, workload: Workload, upcoming: Sequence[Workload]) -> PaddedProgram | None:
        if self._wasted[workload.x.shape]:
            return None
        ahead = _alike(workload, upcoming)
        others = [*ahead, *_alike(workload, (w for w in self.met if w is not workload))]
        runtime = self._runtime
        one_each = not runtime.has_fixed_mesh and 1 < len(runtime.devices) <= 1 + len(ahead)
        samples = [each.outline for each in (workload, *others)]
        if all(each.size == workload.size for each in others):
            return self._kept(PaddedProgram(samples, runtime, one_each)) if one_each else None
        largest = np.max([each.size for each in (workload, *others)], axis=0)
        headroom = 1 if len(ahead) >= _ENOUGH_KNOWN else _HEADROOM
        for size in _padded_sizes(np.ceil(largest * headroom).astype(int), workload.size):
            padded = _outline_at(workload, size)
            if padded is None or padded.form != workload.outline.form:
                continue
            if self._waste(padded, workload.outline) > self._price(padded) / 2:
                return None
            program = PaddedProgram([padded, *samples], runtime, one_each)
            # A program that would serve this size alone is of no use.
            different = next(each for each in others if each.size != workload.size)
            if all(map(program.sizing, (padded, workload.outline, different.outline))):
                return self._kept(program)
        return None

    def _kept(self, program: PaddedProgram) -> PaddedProgram | None:
        """The program, if it fits. One as large as another that did not is not even compiled."""
        runtime = self._runtime
        values = program.outline.values
        split = 1 if program.one_each else len(runtime.devices)
        largest = max(value.nbytes for value in values) / split
        elements = max(math.prod(value.shape) for value in values) / split
        if largest >= min(self._too_large, runtime.budget / 2) or elements >= MAX_GPU_ELEMENTS:
            return None
        total = sum(value.nbytes for value in values) / split
        is_roomy = total + 2 * program.outline.traced.weights.nbytes <= runtime.budget
        executable = program.executable
        if not executable.fits(runtime.budget, is_roomy) or executable.is_too_large_for_cudnn():
            self._too_large = largest
            return None
        self._programs.append(program)
        return program

    def _waste(self, padded: Outline, true: Outline) -> float:
        """The operations that padding adds to one run."""
        if padded.values[0].shape == true.values[0].shape:
            return 0
        return (1 + _MASKS) * self._work(padded) - self._work(true)

    def _work(self, outline: Outline) -> float:
        """CPU devices share their cores, so more of them get through it no sooner."""
        runtime = self._runtime
        values = outline.values
        total = 0.0
        for value in values:
            if isinstance(value.locality, Local):
                others = [values[number].shape for number in value.others]
                total += math.prod(value.shape) * value.locality.flops(others)
                total += value.nbytes * (CPU_PRICES if runtime.on_cpu else GPU_PRICES).byte_computed
        return total if runtime.on_cpu else total / len(runtime.devices)

    def _price(self, outline: Outline) -> float:
        """Of compiling, in operations."""
        windows = 2 + sum(value.slides for value in outline.values)
        return windows * (_COMPILING_ON_CPU if self._runtime.on_cpu else _COMPILING_ON_GPU)


def _alike(workload: Workload, others: Iterable[Workload]) -> list[Workload]:
    """Those that are near in size, and whose graphs have the same form."""
    found = []
    for other in others:
        if other.rule != workload.rule or other.x.shape[0] != workload.x.shape[0]:
            continue
        small, large = np.sort([workload.size, other.size], axis=0)
        if all(large <= _NEAR * small + _FEW_ROWS) and other.outline.form == workload.outline.form:
            found.append(other)
    return found


def _padded_sizes(least: np.ndarray, true: Sequence[int]) -> list[tuple[int, ...]]:
    """Sizes to try. Round ones recur between runs, and so are found in the compilation cache.

    A network may take another path at a round size, so the second has the true size's remainders.
    """
    unit = np.where(least < 128, 8, np.where(least < 512, 16, 32))
    rounded = least + -least % unit
    congruent = least + (true - least) % 32
    return list(dict.fromkeys(tuple(size.tolist()) for size in (rounded, congruent)))


def _outline_at(workload: Workload, size: Sequence[int]) -> Outline | None:
    """None if the network does not take that size."""
    x = workload.x
    try:
        padded = jax.ShapeDtypeStruct((x.shape[0], *size, x.shape[-1]), x.dtype)
        return workload.snapshot.outline(padded, workload.rule)
    except JaxsegError:
        return None
