"""Choosing the cheapest exact way to run an input within a memory budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
from jax.sharding import Mesh

from jaxseg.display import by
from jaxseg.errors import JaxsegError
from jaxseg.graph.graph import Graph, Step
from jaxseg.graph.regions import maps_of
from jaxseg.inference.budget import GIB, MAX_GPU_ELEMENTS, MIB, agreed, host_memory, show
from jaxseg.inference.network import Network, Rule
from jaxseg.inference.plan import Plan, gathers_in, tally
from jaxseg.inference.stages import Limits, plan_stages
from jaxseg.inference.streamed import Constants, Pass, Streamed
from jaxseg.inference.whole import Whole
from jaxseg.models.base import Model
from jaxseg.sharding.collectives import collectives, largest_tensor
from jaxseg.sharding.mesh import make_mesh

# A CPU's tiles come out of the host's memory, and beyond these sizes they save little overlap.
_CPU_TILES, _CPU_TILES_FROM_DISK = 4 * GIB, 900 * MIB
# From disk to disk: the most to hold between passes, and the most positions to read at once.
_HELD_FROM_DISK, _READ_FROM_DISK = 600 * MIB, 2**24


@dataclass(frozen=True)
class Job:
    """One shape of input. `chunks` is not None when it streams from disk to disk."""

    network: Network
    x: jax.ShapeDtypeStruct
    rule: Rule
    mesh: Mesh
    chunks: tuple[int, ...] | None = None

    @property
    def on_cpu(self) -> bool:
        return bool(self.mesh.devices.flat[0].platform == "cpu")

    @cached_property
    def traced(self) -> tuple[Graph, Constants] | None:
        """None for a user's own module."""
        if not isinstance(self.network.model, Model):
            return None
        return self.network.graph(self.x.shape, self.x.dtype, self.rule)

    @cached_property
    def whole(self) -> Whole:
        if self.traced is None:
            return Whole(
                self.network, lambda w, x: self.network.call(w, x, self.rule), self.x, self.mesh
            )
        graph, constants = self.traced
        return Whole(self.network, lambda w, x: graph.run(x, constants(w)), self.x, self.mesh)

    @property
    def _steps(self) -> Sequence[Step]:
        return self.traced[0].steps if self.traced else ()

    @property
    def layer_bytes(self) -> int:
        """One device's share of the largest layer. A window holds its input beside its result."""

        def layer(step: Step) -> int:
            read = maps_of(step) if step.option("window") else ()
            return step.nbytes + max((self._steps[value].nbytes for value in read), default=0)

        return max(map(layer, self._steps), default=0) // self.mesh.size

    @property
    def map_elements(self) -> int:
        """One device's share of the largest map."""
        return max((math.prod(step.shape) for step in self._steps), default=0) // self.mesh.size


@dataclass(frozen=True)
class Choice:
    """A program for a job, and why."""

    job: Job
    program: Whole | Streamed
    budget: int
    reason: str

    @cached_property
    def plan(self) -> Plan:
        job, program, strategy, reason = self.job, self.program, "whole", self.reason
        if isinstance(program, Streamed):
            cut_axes = {a for stage in program.stages for a, n in enumerate(stage.counts) if n > 1}
            strategy = "stripes" if len(cut_axes) <= 1 else "streamed"
            tilings = [by(stage.counts) for stage in program.stages]
            shown = ", ".join(tilings[:8]) + ", ..." * (len(tilings) > 8)
            passes = "1 pass" if len(tilings) == 1 else f"{len(tilings)} passes"
            reason += f", so it takes {passes} in overlapping tiles ({shown}), one a device"
        return Plan(
            input_shape=job.x.shape,
            output_shape=program.output.shape,
            mesh=dict(job.mesh.shape),
            strategy=strategy,
            reason=reason,
            bytes_per_device=program.bytes_per_device,
            budget=self.budget,
            host_bytes=program.host_bytes,
            collectives=tally(collectives(program.compiled)),
            gathers=gathers_in(job.traced[0]) if job.traced else (),
        )


def choose(job: Job, budget: int) -> Choice:
    """The whole input if it fits, since that has no overlap to compute twice. Otherwise tiles."""
    obstacle = _hopeless(job, budget) or _obstacle(job, budget)
    if obstacle and job.traced and (streamed := _streamed(job, budget)):
        return Choice(job, streamed, budget, obstacle)
    # Without tiles, only the compiler may refuse the whole.
    obstacle = _obstacle(job, budget)
    if obstacle is None:
        return Choice(job, job.whole, budget, "it fits, so nothing is computed twice")
    raise JaxsegError(
        f"An input of {by(job.x.shape[1:-1])} does not fit in {show(budget)} a device: "
        f"{obstacle}, and {_why_not_tiles(job)}. {_remedy(job, budget)}"
    )


def _hopeless(job: Job, budget: int) -> str | None:
    """Why the whole is not worth compiling. The margin is for maps that fusion spares."""
    nbytes = job.layer_bytes
    return f"one layer alone holds {show(nbytes)} a device" if nbytes > 1.5 * budget else None


def _obstacle(job: Job, budget: int) -> str | None:
    """Why the input cannot be run whole."""
    too_many = "the whole has a tensor of 2^31 elements or more, where cuDNN is reported to fail"
    if job.chunks is not None:
        return "it is streamed from disk"
    if not job.on_cpu and job.map_elements >= MAX_GPU_ELEMENTS:
        return too_many
    if job.whole.bytes_per_device > budget:
        return f"the whole needs {show(job.whole.bytes_per_device)} a device"
    if not job.on_cpu and largest_tensor(job.whole.compiled) >= MAX_GPU_ELEMENTS:
        return too_many
    return None


def _streamed(job: Job, budget: int) -> Streamed | None:
    """Passes whose compiled memory is within the budget."""
    assert job.traced is not None
    (graph, constants), weights = job.traced, job.network.weight_bytes
    devices = list(job.mesh.devices.flat)
    mesh = make_mesh(batch=len(devices), devices=devices)
    from_disk = job.chunks is not None
    host = _HELD_FROM_DISK if from_disk else agreed(host_memory() // 2, devices)
    enough = (
        (_CPU_TILES_FROM_DISK if from_disk else _CPU_TILES) // len(devices)
        if job.on_cpu
        else budget
    )

    for room in dict.fromkeys([min(budget - weights, enough), budget - weights]):
        reads = _READ_FROM_DISK if from_disk else math.inf
        limits = Limits(room, host, len(devices), job.on_cpu, job.chunks or (), reads)
        correction = 1.0
        while stages := plan_stages(graph, limits, correction):
            passes = []
            # The planner's estimate chooses a tiling, and the compiler's own figure accepts it.
            for stage in stages:
                while stage.cost < math.inf:
                    attempt = Pass(job.network, constants, stage, mesh)
                    if attempt.bytes_per_device - weights <= room:
                        passes.append(attempt)
                        break
                    needed = 1.05 * (attempt.bytes_per_device - weights) / stage.estimate
                    stage = stage.tiled(limits, needed)
                else:
                    correction = max(needed, 1.2 * correction)
                    break
            else:
                return Streamed(passes)
    return None


def _why_not_tiles(job: Job) -> str:
    if job.traced is None:
        name = type(job.network.model).__name__
        return f"{name} is a module of your own, which has no graph to cut into stripes"
    if gathers := gathers_in(job.traced[0]):
        return f"tiles do not help {gathers[0]}, which needs a whole map"
    return f"the smallest tiles do not fit beside {show(job.network.weight_bytes)} of weights"


def _remedy(job: Job, budget: int) -> str:
    """A budget that is known to work and, if more devices would help, about how many."""
    weights = job.network.weight_bytes
    enough = max(budget, weights)
    while True:
        enough = math.ceil(enough * 1.5)
        if _obstacle(job, enough) is None:
            enough = job.whole.bytes_per_device
            break
        if job.traced and _streamed(job, enough):
            break
        if enough > 2**42:
            return "Use a smaller input, windows or more devices."
    # Rounded up, since `show` rounds to the nearest.
    remedy = f"It fits with --memory {show(enough * 1.006).replace(' ', '')}"
    if budget > 2.5 * weights and not (job.traced and gathers_in(job.traced[0])):
        activations = (job.whole.bytes_per_device - weights) * job.mesh.size
        count = math.ceil(1.2 * activations / (budget - 2 * weights))
        return f"{remedy}, or on about {count} devices."
    return f"{remedy}."
