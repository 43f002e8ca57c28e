"""Choosing the cheapest exact way to run an input within a memory budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import jax

from jaxseg._utils.formatting import format_shape
from jaxseg.engine.flips import UNFLIPPED, Flips, mean_over_flips
from jaxseg.engine.memory import MAX_GPU_ELEMENTS, as_flag, format_bytes, parse_memory
from jaxseg.engine.padded import Outline
from jaxseg.engine.plan import Plan, gathers_in, tally
from jaxseg.engine.tiled.compiled_pass import TiledProgram, Traced
from jaxseg.engine.tiled.fitting import fit_tiles
from jaxseg.errors import JaxsegError
from jaxseg.graph.graph import Value
from jaxseg.inference.snapshot import Decision, Snapshot
from jaxseg.inference.whole import WholeProgram
from jaxseg.sharding.hlo import collectives

_TOO_MANY = "the whole has a tensor of 2^31 elements or more, where cuDNN is reported to fail"


class Workload:
    """A network on one shape of input, and the programs that run it whole.

    Those give the mean over `mirrors`, which tiles cannot.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        x: jax.ShapeDtypeStruct,
        rule: Decision,
        mirrors: Flips = UNFLIPPED,
    ) -> None:
        self.snapshot = snapshot
        self.runtime = snapshot.runtime
        self.x = x
        self.rule = rule
        self.mesh = self.runtime.mesh_for(x.shape)
        self.size = x.shape[1:-1]
        self._mirrors = mirrors
        self._whole: dict[str, WholeProgram] = {}

    @cached_property
    def traced(self) -> Traced | None:
        return self.snapshot.trace(self.x, self.rule)

    @cached_property
    def outline(self) -> Outline:
        return self.snapshot.outline(self.x, self.rule)

    @property
    def values(self) -> Sequence[Value]:
        return self.traced.graph.values if self.traced else ()

    @property
    def gathers(self) -> tuple[str, ...]:
        return gathers_in(self.traced.graph) if self.traced else ()

    @property
    def is_compiled(self) -> bool:
        """Whether it has a program of its own."""
        return bool(self._whole)

    def whole(self, halos: str | None = None) -> WholeProgram:
        """Default halos: the runtime's first choice."""
        halos = halos or self.runtime.halo_choices[0]
        if halos not in self._whole:
            # The graph is traced here, because that cannot be done inside the program's jit.
            forward = partial(self._forward, self.traced)
            weights = self.snapshot.weights
            self._whole[halos] = WholeProgram(forward, weights, self.x, self.runtime, halos)
        return self._whole[halos]

    def _forward(
        self, traced: Traced | None, weights: Sequence[jax.Array], x: jax.Array
    ) -> jax.Array:
        if traced is None:
            network = partial(self.snapshot.call, weights, rule=self.rule)
        else:
            network = partial(traced.graph.run, constants=traced.constants(weights))
        return mean_over_flips(network, x, self._mirrors)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Known without compiling."""
        if self.traced is None:
            return self.whole().output.shape
        return self.values[self.traced.graph.outputs].shape

    @property
    def layer_bytes(self) -> int:
        """One device's share of the largest layer. A window holds its input beside its result."""

        def layer(value: Value) -> int:
            read = value.maps if value.slides else ()
            return value.nbytes + max((self.values[n].nbytes for n in read), default=0)

        return max(map(layer, self.values), default=0) // self.mesh.size

    @property
    def map_elements(self) -> int:
        """One device's share of the largest map."""
        return max((math.prod(value.shape) for value in self.values), default=0) // self.mesh.size

    def is_roomy(self, budget: int) -> bool:
        """Whether the budget would hold all values at once."""
        total = sum(value.nbytes for value in self.values) // self.mesh.size
        return self.traced is not None and total + 2 * self.snapshot.weights.nbytes <= budget


@dataclass(frozen=True)
class Choice:
    """A program for a workload, and why."""

    workload: Workload
    program: WholeProgram | TiledProgram
    reason: str

    @cached_property
    def plan(self) -> Plan:
        workload = self.workload
        program = self.program
        strategy = "whole"
        reason = self.reason
        if isinstance(program, TiledProgram):
            cut_axes = {a for each in program.plans for a, n in enumerate(each.counts) if n > 1}
            strategy = "stripes" if len(cut_axes) <= 1 else "streamed"
            reason += f", so it takes {_describe_tiles(program)}, one a device"
        return Plan(
            input_shape=workload.x.shape,
            output_shape=program.output.shape,
            mesh=dict(workload.mesh.shape),
            strategy=strategy,
            reason=reason,
            bytes_per_device=program.bytes_per_device,
            budget=workload.runtime.budget,
            host_bytes=program.host_bytes,
            collectives=tally(collectives(program.executable.measured)),
            gathers=workload.gathers,
            halos=program.executable.halos,
        )


def _describe_tiles(program: TiledProgram) -> str:
    counts = [format_shape(each.counts) for each in program.plans]
    passes = "1 pass" if len(counts) == 1 else f"{len(counts)} passes"
    shown = counts if len(counts) <= 8 else [*counts[:8], "..."]
    return f"{passes} in overlapping tiles ({', '.join(shown)})"


def choose(workload: Workload, chunks: tuple[int, ...] | None = None) -> Choice:
    """The program for the runtime's budget. With `chunks`, it streams from disk to disk."""
    budget = workload.runtime.budget
    found = _within(workload, budget, chunks)
    if isinstance(found, Choice):
        return found
    raise JaxsegError(
        f"An input of {format_shape(workload.x.shape[1:-1])} does not fit in "
        f"{format_bytes(budget)} a device: {found}, and {_why_not_tiles(workload)}. "
        f"{_remedy(workload, budget, chunks)}"
    )


def whole_if_it_fits(workload: Workload) -> WholeProgram | None:
    """The program for the whole input, with no search for tiles."""
    budget = workload.runtime.budget
    found = "" if _is_hopeless(workload, budget) else _whole_within(workload, budget)
    program = found.program if isinstance(found, Choice) else None
    return program if isinstance(program, WholeProgram) else None


def _is_hopeless(workload: Workload, budget: int) -> bool:
    """Whether the whole is not worth compiling. The margin is for maps that fusion spares."""
    return workload.layer_bytes > 1.5 * budget


def _within(workload: Workload, budget: int, chunks: tuple[int, ...] | None) -> Choice | str:
    """The whole input if it fits, since that computes nothing twice. Or tiles, or the obstacle."""
    is_hopeless = _is_hopeless(workload, budget)
    found: Choice | str
    if chunks is not None:
        found = "it is streamed from disk"
    elif is_hopeless:
        found = f"one layer alone holds {format_bytes(workload.layer_bytes)} a device"
    else:
        found = _whole_within(workload, budget)
    if isinstance(found, Choice) or workload.traced is None:
        return found
    if tiled := fit_tiles(workload.traced, workload.runtime, budget, chunks):
        return Choice(workload, tiled, found)
    # With no tiles to fall back on, only the compiler may refuse the whole.
    return _whole_within(workload, budget) if is_hopeless and chunks is None else found


def _whole_within(workload: Workload, budget: int) -> Choice | str:
    """XLA's halos if they fit, or else manual ones, which hold less. Or else the obstacle."""
    if not workload.runtime.on_cpu and workload.map_elements >= MAX_GPU_ELEMENTS:
        return _TOO_MANY
    reason = "it fits, so nothing is computed twice"
    obstacle = ""
    for halos in workload.runtime.halo_choices:
        program = workload.whole(halos)
        executable = program.executable
        if executable.fits(budget, is_likely=workload.is_roomy(budget)):
            is_refused = executable.is_too_large_for_cudnn()
            return _TOO_MANY if is_refused else Choice(workload, program, reason)
        needs = format_bytes(program.bytes_per_device)
        reason = f"it fits with manual halos, where XLA's need {needs} a device"
        obstacle = f"the whole needs {needs} a device"
        if executable.ran_out:
            obstacle = "memory ran out while the whole was compiled"
        if not executable.halos["xla"]:  # Manual halos would change nothing.
            break
    return obstacle


def _why_not_tiles(workload: Workload) -> str:
    if workload.traced is None:
        name = type(workload.snapshot.model).__name__
        return f"{name} is a module of your own, which has no graph to cut into tiles"
    if workload.gathers:
        return f"tiles do not help {workload.gathers[0]}, which needs a whole map"
    weights = format_bytes(workload.snapshot.weights.nbytes)
    return f"the smallest tiles do not fit beside {weights} of weights"


def _remedy(workload: Workload, budget: int, chunks: tuple[int, ...] | None) -> str:
    """A budget that has been tried and, if more devices would help, about how many."""
    weights = workload.snapshot.weights.nbytes
    enough = max(budget, weights)
    found: Choice | str = ""
    while not isinstance(found, Choice):
        # As the user will give it: tiles that fit one budget need not fit a slightly larger one.
        flag = as_flag(enough * 1.5)
        enough = parse_memory(flag)
        if enough > 2**42:
            return "Use a smaller input, windows or more devices."
        found = _within(workload, enough, chunks)
    if isinstance(found.program, WholeProgram):
        flag = as_flag(found.program.bytes_per_device)
    if chunks is not None or workload.gathers or budget <= 2.5 * weights:
        return f"It fits with --memory {flag}."
    activations = (workload.whole().bytes_per_device - weights) * workload.mesh.size
    count = math.ceil(1.2 * activations / (budget - 2 * weights))
    return f"It fits with --memory {flag}, or on about {count} devices."
