"""Devices, precision, halos and a budget, and the programs that are compiled for them."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial

import jax
from jax.sharding import Mesh

from jaxseg._utils import private_jax
from jaxseg._utils.signals import interruptibly
from jaxseg.engine.memory import MAX_GPU_ELEMENTS, default_budget, is_exhaustion, parse_memory
from jaxseg.errors import notice, working
from jaxseg.ops.halo.route import counting_halos
from jaxseg.ops.halo.target import Target, checked_halos, chosen_halos, tracing_for
from jaxseg.ops.numerics import convolving_with, resolve_precision
from jaxseg.sharding.gpus import can_autotune, compiler_options, precision_advice
from jaxseg.sharding.hlo import bytes_per_device, largest_tensor
from jaxseg.sharding.mesh import Layout, default_layout, devices_of, mesh_for

# For advice on the default precision, which would otherwise come with every `Predictor`.
_notice_once = cache(notice)


@dataclass(frozen=True)
class Tf32:
    """Where a GPU may round float32 to TF32. PyTorch has a setting for each."""

    convolutions: bool
    products: bool


class Runtime:
    """Where and how programs run. `jaxseg.Predictor` describes the arguments.

    A caller that follows the user's own TF32 settings gives them as `tf32`.

    Attributes:
        budget: The bytes that a program may hold on each device.
        workspace: What cuDNN may take beyond the budget: the margin that a default one leaves.
        halo_choices: Who is to exchange the halos, in the order in which to try them.
    """

    def __init__(
        self,
        layout: Layout | None = None,
        memory: str | int | None = None,
        precision: str = "float32",
        halos: str = "auto",
        tf32: Tf32 | None = None,
    ) -> None:
        self.precision = precision
        self.tf32 = tf32
        self.dtype, self._matmul = resolve_precision(precision)
        self._convolutions = None
        if tf32 is not None:
            self._matmul = "high" if tf32.products else "highest"
            self._convolutions = "high" if tf32.convolutions else "highest"
        self._layout = default_layout() if layout is None else layout
        if isinstance(self._layout, Mesh):  # In the order that every mesh made from it has.
            self.devices = devices_of(mesh_for(self._layout, (1,) * 5))
        else:
            self.devices = devices_of(self._layout)
        self.platform = self.devices[0].platform
        if memory is None:
            self.budget, self.workspace = default_budget(self.devices)
        else:
            self.budget = parse_memory(memory)
            self.workspace = 0

        halos = chosen_halos() if checked_halos(halos) == "auto" else halos
        self.halo_choices = [Target.of(self.platform, halos).halos]
        if halos == "auto" and not self.on_cpu:
            self.halo_choices.append("manual")
        advice = precision_advice(self.devices[0], precision)
        if advice and precision != "float32":
            notice(advice)
        elif advice and tf32 is None:
            _notice_once(advice)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def has_fixed_mesh(self) -> bool:
        """Whether the user has said how to split."""
        return isinstance(self._layout, Mesh)

    def with_budget(self, budget: int) -> "Runtime":
        """A runtime like this one, whose programs may hold `budget` bytes on each device."""
        other = copy.copy(self)
        other.budget = budget
        return other

    def mesh_for(self, shape: Sequence[int]) -> Mesh:
        """The mesh for inputs of shape `(batch, *spatial, channels)`."""
        return mesh_for(self._layout, shape)

    @contextmanager
    def tracing(self, mesh: Mesh | None, halos: str | None = None) -> Iterator[None]:
        """What is traced inside is for this mesh and precision. Default halos: the first choice."""
        with (
            jax.set_mesh(mesh),
            jax.default_matmul_precision(self._matmul),
            convolving_with(self._convolutions),
            tracing_for(self.platform, halos or self.halo_choices[0]),
        ):
            yield

    def lower(
        self,
        jitted: jax.stages.Wrapped,
        arguments: Sequence[object],
        mesh: Mesh,
        halos: str | None = None,
    ) -> "Executable":
        """Trace a function for arguments of which only the shapes and shardings are needed."""
        with self.tracing(mesh, halos), counting_halos() as tally, working("Tracing"):
            lowered = jitted.lower(*arguments)
        return Executable(lowered, mesh, dict(tally), self.workspace, self.dtype.itemsize == 2)

    def export(
        self, jitted: jax.stages.Wrapped, arguments: Sequence[object], mesh: Mesh, halos: str
    ) -> tuple[jax.export.Exported, dict[str, int]]:
        """As `lower`, in a form that can be stored, and with its `Executable.halos`."""
        platform = {"gpu": "cuda"}.get(self.platform, self.platform)
        with self.tracing(mesh, halos), counting_halos() as tally, working("Tracing"):
            return jax.export.export(jitted, platforms=[platform])(*arguments), dict(tally)


class Executable:
    """A lowered program, which is compiled when it is first measured or run.

    On a real GPU, autotuning runs each convolution on operands of full size, and may itself run out
    of memory. So a program is measured untuned, and only one that fits is tuned.

    Attributes:
        halos: How many convolutions get their halo from "xla", and how many "manual".
        ran_out: Memory ran out while it was tuned.
        was_cached: It came from JAX's cache on disk.
    """

    def __init__(
        self,
        lowered: jax.stages.Lowered,
        mesh: Mesh,
        halos: dict[str, int],
        workspace: int,
        is_16_bits: bool = False,
    ) -> None:
        self.lowered = lowered
        self.mesh = mesh
        self.halos = halos
        self.ran_out = False
        self._device = mesh.devices.flat[0]
        self._workspace = workspace
        self._is_16_bits = is_16_bits
        self.was_cached = False
        self._tuned: jax.stages.Compiled | None = None
        # XLA takes tens of milliseconds to answer, and every training step asks whether it fits.
        self._bytes_of = cache(bytes_per_device)

    @property
    def compiled(self) -> jax.stages.Compiled:
        """The program to run."""
        if self._tuned is None:
            is_distinct = can_autotune(self._device)
            self._tuned = self._compile(autotune=True) if is_distinct else self._untuned
        return self._tuned

    @property
    def measured(self) -> jax.stages.Compiled:
        """The program to read figures from. Once it is tuned, they include cuDNN's workspace."""
        return self._tuned or self._untuned

    @property
    def bytes_per_device(self) -> int:
        return self._bytes_of(self.measured)

    def fits(self, budget: float = math.inf, is_likely: bool = False) -> bool:
        """Whether it runs within a budget. If that `is_likely`, it is tuned straight away."""
        if not can_autotune(self._device):
            return self.bytes_per_device <= budget
        if self.ran_out or not (is_likely or self._bytes_of(self._untuned) <= budget):
            return False
        try:
            return self._bytes_of(self.compiled) <= budget + self._workspace
        except jax.errors.JaxRuntimeError as error:
            if not is_exhaustion(error):
                raise
            self.ran_out = True
            return False

    def is_too_large_for_cudnn(self) -> bool:
        return self._device.platform == "gpu" and largest_tensor(self.measured) >= MAX_GPU_ELEMENTS

    @cached_property
    def _untuned(self) -> jax.stages.Compiled:
        return self._compile(autotune=False)

    def _compile(self, autotune: bool) -> jax.stages.Compiled:
        compile = partial(
            self.lowered.compile, compiler_options(self._device, autotune, self._is_16_bits)
        )
        with (
            working(f"Compiling for {self.mesh.size} {self._device.device_kind} device(s)"),
            private_jax.noting_cache_hits() as hits,
        ):
            # Several processes must stop at the same point, which this is not.
            compiled = compile() if jax.process_count() > 1 else interruptibly(compile)
        self.was_cached |= bool(hits)
        return compiled
