"""Finding tiles that really fit. The planner proposes, and the compiler's figures decide.

The planner's estimates of memory are rough. When the compiler finds that a pass needs more, the
ratio becomes a `correction` to the estimates, and the pass is cut finer. If no cut of that pass is
fine enough, the whole graph is planned again with the correction.
"""

import math
from dataclasses import replace

from jaxseg.engine.memory import GIB, MIB, host_memory, least_over_hosts
from jaxseg.engine.tiled import host_buffers
from jaxseg.engine.tiled.epilogue import Epilogue
from jaxseg.engine.tiled.passes import Limits, Pass
from jaxseg.engine.tiled.planner import plan_passes
from jaxseg.engine.tiled.program import PassPrograms, TiledProgram
from jaxseg.engine.workload import Workload
from jaxseg.sharding.mesh import make_mesh

# A CPU's tiles come out of the host's memory, and beyond these sizes they save little overlap.
_CPU_TILES = 4 * GIB
_CPU_TILES_FROM_DISK = 900 * MIB
# From disk to disk: the most to hold between passes, and the most positions to read at once.
_HELD_FROM_DISK = 600 * MIB
_READ_FROM_DISK = 2**24
# A pass has never been seen to need this many times its estimate.
_AMPLE = 3


class Tiler:
    """Makes programs in tiles for a workload that has a graph."""

    def __init__(self, workload: Workload) -> None:
        assert workload.traced is not None
        self._workload = workload
        self._problem = workload.problem
        self._traced = workload.traced
        self._epilogue = Epilogue(self._traced)
        devices = self._problem.runtime.devices
        self._mesh = make_mesh(batch=len(devices), devices=devices)
        # What a device holds whatever the size of its tile.
        self._fixed_bytes = self._problem.tensor_bytes + self._problem.reserved
        self._correction = 1.0

    def within(self, budget: int) -> TiledProgram | None:
        """A program of which no part holds more than `budget` on a device, if there is one."""
        if not all(executable.fits(budget) for executable in self._epilogue.executables):
            return None
        if self._epilogue.has_rule_for_whole_maps:
            return None
        limits = self._limits(budget)
        rooms = [limits.device_bytes]
        enough = (_CPU_TILES_FROM_DISK if limits.chunks else _CPU_TILES) // limits.device_count
        if limits.on_cpu and enough < limits.device_bytes:
            rooms.insert(0, enough)
        for room in rooms:
            is_roomy = _AMPLE * room <= limits.device_bytes
            if passes := self._search(replace(limits, device_bytes=room), is_roomy):
                return TiledProgram(self._workload, passes, self._epilogue)
        return None

    def _limits(self, budget: int) -> Limits:
        problem = self._problem
        runtime = problem.runtime
        if problem.chunks is not None:
            host = _HELD_FROM_DISK
        elif problem.has_backward:
            host = host_buffers.memory_room() + host_buffers.disk_room()
        else:
            host = host_memory() // 2
        return Limits(
            device_bytes=budget - self._fixed_bytes,
            host_bytes=least_over_hosts(host, runtime.devices),
            device_count=len(runtime.devices),
            on_cpu=runtime.on_cpu,
            chunks=problem.chunks or (),
            positions=math.inf if problem.chunks is None else _READ_FROM_DISK,
            backward=problem.has_backward,
        )

    def _search(self, limits: Limits, is_roomy: bool) -> list[PassPrograms] | None:
        """If the budget `is_roomy`, far above the limits, only the largest pass is measured."""
        self._correction = 1.0
        while plans := plan_passes(self._epilogue.tiled_graph, limits, self._correction):
            largest = max(plans, key=lambda plan: plan.estimate)
            passes = []
            for plan in plans:
                if is_roomy and plan is not largest:
                    passes.append(PassPrograms(plan, self._traced, self._mesh))
                elif programs := self._cut_until_it_fits(plan, limits):
                    passes.append(programs)
                else:
                    break
            if len(passes) == len(plans):
                return passes
        return None

    def _cut_until_it_fits(self, plan: Pass, limits: Limits) -> PassPrograms | None:
        """If no cut fits, this raises the correction for the next plan."""
        budget = limits.device_bytes + self._fixed_bytes
        correction = self._correction
        while plan.cost < math.inf:
            programs = PassPrograms(plan, self._traced, self._mesh, is_measured=True)
            too_large = (e for e in programs.executables if not e.fits(budget, is_likely=True))
            executable = next(too_large, None)
            if executable is None:
                return programs
            used = max(executable.bytes_per_device - self._fixed_bytes, limits.device_bytes)
            correction = 1.05 * used / plan.estimate
            plan = plan.cut_to_fit(limits, correction)
        self._correction = max(correction, 1.2 * self._correction)
        return None
