"""Batches whose examples differ in size, and were padded to make them equal.

The padded program is told each example's own size, so the padding reaches no stencil and no
statistic. That is possible only if the network's graph has one form at all of those sizes.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial

from jaxseg.engine.cache import TABLES, Cache
from jaxseg.engine.call import Call
from jaxseg.engine.choose import Builder
from jaxseg.engine.enlarge import padded_outline
from jaxseg.engine.padded import Sizing, outline_of, stacked
from jaxseg.engine.problem import Problem
from jaxseg.engine.shared import SharedProgram, program_serving
from jaxseg.engine.workload import Workload
from jaxseg.graph.locality import Size

# A network that branches on its size has a program for each of this many forms.
_FORMS = 4
# A program that replaces another has room for this many of the old one's samples.
_SAMPLES = 32


class MixedSizes:
    """The programs for batches that are padded to one problem's size."""

    def __init__(self, problem: Problem, cache: Cache) -> None:
        self._workload = Workload(problem)
        self._cache = cache
        self._programs: deque[SharedProgram] = deque(maxlen=_FORMS)

    def call(self, sizes: Sequence[Size], builder: Builder) -> Call | None:
        """None if the padding of these examples cannot be masked, or no whole program fits."""
        serving = (shared for shared in self._programs if self._sizings(shared, sizes))
        shared = next(serving, None)
        # Finding that sizes cannot be served takes a trace of each, so that is remembered.
        refusal = "not served", self._workload.problem.key, frozenset(sizes)
        if shared is None and not self._cache.peek(refusal, TABLES):
            shared = self._new_program(sizes, builder)
        if shared is None:
            self._cache.get(refusal, lambda: True, TABLES)
            return None
        program = shared.choice.whole_program()
        if program is None:
            return None
        return Call(self._workload, program, stacked(self._sizings(shared, sizes)))

    def _sizings(self, shared: SharedProgram, sizes: Sequence[Size]) -> list[Sizing]:
        """The sizing of each example, or nothing if the program cannot serve them all.

        A dataset may have thousands of sizes, so their tables are cached, and not their graphs.
        """

        def make(size: Size) -> Sizing | None:
            outline = outline_of(self._workload.problem.resized(size))
            return shared.sizing(outline) if outline else None

        sizings = [self._cache.get((shared.token, n), partial(make, n), TABLES) for n in sizes]
        return sizings if all(sizings) else []  # type: ignore[return-value]

    def _new_program(self, sizes: Sequence[Size], builder: Builder) -> SharedProgram | None:
        """A program for these sizes. It replaces any of the same form that they have outgrown."""
        problem = self._workload.problem
        traced = [outline_of(problem.resized(size)) for size in dict.fromkeys(sizes)]
        outlines = [outline for outline in traced if outline is not None]
        if len(outlines) < len(traced) or len({outline.form for outline in outlines}) > 1:
            return None
        old = next((each for each in self._programs if each.largest.form == outlines[0].form), None)
        if old is None and self._programs and len(outlines) == 1:
            # Every size may have a form of its own. Examples of one size can be cropped instead.
            return None
        samples = [*outlines, *(old.graph.samples[:_SAMPLES] if old else ())]
        largest = padded_outline(samples, problem.size)
        if largest is None:
            return None
        new = program_serving(largest, samples, builder, examples=problem.maps[0].shape[0])
        if new is None or not self._sizings(new, sizes):
            return None
        if old is not None:
            self._programs.remove(old)
        self._programs.appendleft(new)
        return new
