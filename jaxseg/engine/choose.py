"""Making a program fit a budget, by the means that cost least time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from jaxseg.engine.remat import LEVELS
from jaxseg.engine.runtime import Executable, Runtime

# Recomputing has never been seen to shrink a step by this factor.
_BEYOND_RECOMPUTING = 8


class Whole(Protocol):
    """What runs a whole input. Its `executable` is the program that needs most memory."""

    @property
    def executable(self) -> Executable: ...

    def fits(self, budget: float) -> bool: ...


W = TypeVar("W", bound=Whole)
T = TypeVar("T")


def cheapest(
    runtime: Runtime,
    whole: Callable[[str, str], W],
    tiles: Callable[[], T | None] | None,
    levels: Sequence[str] = tuple(LEVELS),
    least: Mapping[str, int] | None = None,
) -> W | T:
    """Recompute more and more, then try manual halos if they are a choice, and then tiles.

    `whole` takes a level and the halos. Levels whose `least` bytes are over the budget are not
    compiled. If nothing fits, this gives the smallest that it made.
    """
    likely = [level for level in levels if (least or {}).get(level, 0) <= runtime.budget]
    if tiles and not likely:
        if tiled := tiles():
            return tiled
        tiles = None
    levels = likely or levels[-1:]
    first, *others = runtime.halo_choices
    levers = [(level, first) for level in levels] + [(levels[-1], halos) for halos in others]
    tried: list[W] = []
    for number, (level, halos) in enumerate(levers, start=1):
        tried.append(candidate := whole(level, halos))
        program = candidate.executable
        fits = candidate.fits(runtime.budget)
        is_last = number == len(levers) or (number == len(levels) and not program.halos["xla"])
        is_hopeless = program.bytes_per_device > _BEYOND_RECOMPUTING * runtime.budget
        if tiles and (program.is_too_large_for_cudnn() or (not fits and (is_last or is_hopeless))):
            if tiled := tiles():
                return tiled
            tiles = None
        if fits:
            return candidate
        if is_last:
            break
    return min(tried, key=lambda each: (each.executable.ran_out, each.executable.bytes_per_device))
