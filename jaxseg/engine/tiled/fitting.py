"""Finding tiles that really fit. The planner proposes, and the compiler's figures decide."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from jax.sharding import Mesh

from jaxseg.engine.memory import GIB, MIB, host_memory, least_over_hosts
from jaxseg.engine.runtime import Runtime
from jaxseg.engine.tiled.compiled_pass import CompiledPass, TiledProgram, Traced
from jaxseg.engine.tiled.passes import Limits, Pass
from jaxseg.engine.tiled.planner import plan_passes
from jaxseg.sharding.mesh import make_mesh

# A CPU's tiles come out of the host's memory, and beyond these sizes they save little overlap.
_CPU_TILES = 4 * GIB
_CPU_TILES_FROM_DISK = 900 * MIB
# From disk to disk: the most to hold between passes, and the most positions to read at once.
_HELD_FROM_DISK = 600 * MIB
_READ_FROM_DISK = 2**24
# A pass has never been seen to need this many times its estimate.
_AMPLE = 3


class Attempt(Protocol):
    """The programs of a pass, which are compiled when they are first measured."""

    def fits(self, room: int) -> bool: ...

    @property
    def bytes_per_device(self) -> int: ...


A = TypeVar("A", bound=Attempt)
Lowering = Callable[[Pass, Traced, Runtime, Mesh], A]


def fit_tiles(
    traced: Traced, runtime: Runtime, budget: int, chunks: tuple[int, ...] | None = None
) -> TiledProgram | None:
    """A program within the budget, if there is one. With `chunks`, it goes from disk to disk."""
    devices = runtime.devices
    from_disk = chunks is not None
    limits = Limits(
        device=budget - traced.weights.nbytes,
        host=_HELD_FROM_DISK if from_disk else least_over_hosts(host_memory() // 2, devices),
        devices=len(devices),
        on_cpu=runtime.on_cpu,
        chunks=chunks or (),
        positions=_READ_FROM_DISK if from_disk else math.inf,
    )
    passes = fit_passes(traced, runtime, limits, CompiledPass)
    return TiledProgram(passes) if passes else None


def fit_passes(
    traced: Traced, runtime: Runtime, limits: Limits, lower: Lowering[A]
) -> list[A] | None:
    """Passes whose programs, as `lower` makes them, are all within the limits."""
    mesh = make_mesh(batch=limits.devices, devices=runtime.devices)
    rooms = [limits.device]
    enough = (_CPU_TILES_FROM_DISK if limits.chunks else _CPU_TILES) // limits.devices
    if runtime.on_cpu and enough < rooms[0]:
        rooms.insert(0, enough)
    for room in rooms:
        is_roomy = _AMPLE * room <= limits.device
        search = _Search(traced, runtime, mesh, replace(limits, device=room), lower, is_roomy)
        if passes := search.run():
            return passes
    return None


@dataclass
class _Search(Generic[A]):
    """`correction` is how many times more than estimated the compiler has been found to need.

    If the budget `is_roomy`, far above the limits, only the largest pass is measured.
    """

    traced: Traced
    runtime: Runtime
    mesh: Mesh
    limits: Limits
    lower: Lowering[A]
    is_roomy: bool
    correction: float = 1.0

    def run(self) -> list[A] | None:
        while plans := plan_passes(self.traced.graph, self.limits, self.correction):
            if passes := self._compile_all(plans):
                return passes
        return None

    def _compile_all(self, plans: list[Pass]) -> list[A] | None:
        passes = []
        largest = max(plans, key=lambda plan: plan.estimate)
        for plan in plans:
            if self.is_roomy and plan is not largest:
                passes.append(self.lower(plan, self.traced, self.runtime, self.mesh))
                continue
            if (compiled := self._compile(plan)) is None:
                return None
            passes.append(compiled)
        return passes

    def _compile(self, plan: Pass) -> A | None:
        """Cut a pass finer until it fits. If it never does, raise the correction for a new plan."""
        weights = self.traced.weights.nbytes
        needed = self.correction
        while plan.cost < math.inf:
            attempt = self.lower(plan, self.traced, self.runtime, self.mesh)
            if attempt.fits(self.limits.device + weights):
                return attempt
            used = max(attempt.bytes_per_device - weights, self.limits.device)
            needed = 1.05 * used / plan.estimate
            plan = plan.cut_to_fit(self.limits, needed)
        self.correction = max(needed, 1.2 * self.correction)
        return None
