"""A model's training state on the devices, and the compiled steps that change it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg.display import by
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference import budget
from jaxseg.ops.numerics import resolve_precision
from jaxseg.sharding import transfer
from jaxseg.sharding.collectives import bytes_per_device, largest_tensor
from jaxseg.sharding.gpus import compiler_options
from jaxseg.sharding.mesh import Layout, default_layout, devices_of, make_mesh, mesh_for
from jaxseg.sharding.spread import Spread
from jaxseg.training.groups import Group
from jaxseg.training.network import Network, Tensors
from jaxseg.training.remat import LEVELS
from jaxseg.training.step import FIRST_SCALE, Options, State, Step

ADVICE = (
    "Use more devices, --precision bfloat16, --accumulate, --shard-weights, a smaller batch or "
    "--crop."
)


@dataclass(frozen=True)
class Program:
    """A step compiled for one shape, at a `level` of rematerialisation."""

    compiled: jax.stages.Compiled
    mesh: Mesh
    level: str
    bytes_per_device: int


class Trainer:
    """Compiles once for each shape. `start` puts the state on the devices, and `train` steps it.

    Inputs and labels are channels-last NumPy arrays, both with a channel axis.
    """

    def __init__(
        self, network: Network, groups: Sequence[Group], layout: Layout | None, options: Options
    ) -> None:
        self.network, self.groups, self.options = network, groups, options
        self._step = Step(network, groups, options)
        self._matmul = resolve_precision(options.precision)[1]
        self._layout = default_layout() if layout is None else layout
        if isinstance(self._layout, Mesh):
            devices = devices_of(mesh_for(self._layout, (1,) * 5))
        else:
            devices = devices_of(self._layout)
        given = options.memory
        self.budget = budget.device_memory(devices) if given is None else budget.parse_memory(given)
        shapes = jax.eval_shape(self._first_state, network.read())
        self.spread = Spread(shapes, make_mesh(devices=devices), options.shard_weights)
        self._weights = replace(self.spread, shapes=shapes["model"])
        self._programs: dict[Any, Any] = {}
        self.state: State = {}

    def start(self, state: State | None = None) -> None:
        """Take a state from the host. Default: the model's tensors, and fresh optimisers."""
        if state is not None:
            self.state = self.spread.place(state)
            return

        def first(tensors: Tensors) -> State:
            return self.spread.pad(self._first_state(self._weights.trim(tensors)))

        with self._tracing(self.spread.mesh):
            make = jax.jit(first, out_shardings=self.spread.shardings(), donate_argnums=0)
            self.state = make(self._weights.place(self.network.read()))

    def tensors(self) -> Tensors:
        """The model's tensors as they are now, on the host."""
        return self._weights.fetch(self.state["model"])

    def train(
        self, x: np.ndarray, labels: np.ndarray, active: tuple[int, ...] | None = None
    ) -> dict[str, jax.Array]:
        """Start a step for these groups (default: all). Reading its result waits for it."""
        program = self.program(x, labels, active)
        if program.bytes_per_device > self.budget:
            raise self.refusal(program, x.shape)
        parts = [_placed(part, program.mesh) for part in self._parts(x, labels)]
        self.state, result = program.compiled(self.state, parts)
        return result

    def validate(self, x: np.ndarray, labels: np.ndarray) -> list[dict[str, np.ndarray]]:
        """The loss and the counts of each part of a batch."""
        parts = self._parts(x, labels)
        shapes = _shapes(parts[0])
        mesh = mesh_for(self._layout, shapes[0].shape)

        def validate(tensors: Tensors, part: Any) -> Any:
            tensors = replace(self._weights, mesh=mesh).trim(tensors)
            return self._step.validate(tensors, *_trimmed(part, shapes))

        if shapes not in self._programs:
            jitted = jax.jit(validate, out_shardings=NamedSharding(mesh, PartitionSpec()))
            stored = replace(self._weights, mesh=mesh).stored()
            self._programs[shapes] = self._compile(jitted, mesh, stored, _padded(shapes, mesh))
        run = self._programs[shapes]
        return [jax.device_get(run(self.state["model"], _placed(part, mesh))) for part in parts]

    def program(self, x: Any, labels: Any, active: tuple[int, ...] | None = None) -> Program:
        """The quickest step that fits the budget, or else the smallest. It needs only shapes."""
        key = (_shapes((x, labels)), active)
        if key not in self._programs:
            tried = []
            for level in LEVELS:
                tried.append(self.compile(x, labels, level, active))
                if tried[-1].bytes_per_device <= self.budget:
                    break
            self._programs[key] = best = min(tried, key=lambda program: program.bytes_per_device)
            on_gpus = best.mesh.devices.flat[0].platform == "gpu"
            if on_gpus and largest_tensor(best.compiled) >= budget.MAX_GPU_ELEMENTS:
                notice(
                    "This step has a tensor of 2^31 elements or more on one card, where cuDNN is "
                    "reported to fail. If it does, use more devices, --accumulate or --crop."
                )
        return self._programs[key]

    def compile(
        self, x: Any, labels: Any, level: str, active: tuple[int, ...] | None = None
    ) -> Program:
        """The jitted step, `(state, parts) -> (state, result)`, which donates the state."""
        count = self._count(x.shape[0])
        shapes = tuple(
            jax.ShapeDtypeStruct((a.shape[0] // count, *a.shape[1:]), a.dtype) for a in (x, labels)
        )
        mesh = mesh_for(self._layout, shapes[0].shape)
        spread = replace(self.spread, mesh=mesh)
        groups = range(len(self.groups)) if active is None else active

        def train_step(state: State, parts: Any) -> Any:
            parts = [_trimmed(part, shapes) for part in parts]
            state, result = self._step.train(spread.trim(state), parts, groups, level)
            return spread.pad(state), result

        outputs = spread.shardings(), NamedSharding(mesh, PartitionSpec())
        jitted = jax.jit(train_step, out_shardings=outputs, donate_argnums=0, keep_unused=True)
        compiled = self._compile(jitted, mesh, spread.stored(), [_padded(shapes, mesh)] * count)
        return Program(compiled, mesh, level, bytes_per_device(compiled))

    def refusal(self, program: Program, shape: Sequence[int]) -> JaxsegError:
        """Why a step that is over the budget is not run."""
        return JaxsegError(
            f"A training step on {shape[0]} of {by(shape[1:-1])} needs at least "
            f"{budget.show(program.bytes_per_device)} on each of {program.mesh.size} device(s), "
            f"and the budget is {budget.show(self.budget)}. {ADVICE}"
        )

    def _first_state(self, tensors: Tensors) -> State:
        optimizers = [g.optimizer.init({n: tensors[n] for n in g.names}) for g in self.groups]
        return {"model": tensors, "optimizer": optimizers, "scale": dict(FIRST_SCALE)}

    def _count(self, batch: int) -> int:
        """Into how many equal parts a batch is cut: `accumulate`, or the next that divides it."""
        least = min(self.options.accumulate, batch)
        return next(count for count in range(least, batch + 1) if batch % count == 0)

    def _parts(self, x: np.ndarray, labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        count = self._count(len(x))
        return list(zip(np.split(x, count), np.split(labels, count), strict=True))

    @contextmanager
    def _tracing(self, mesh: Mesh) -> Iterator[None]:
        with jax.set_mesh(mesh), jax.default_matmul_precision(self._matmul):
            yield

    def _compile(self, jitted: Callable[..., Any], mesh: Mesh, *arguments: Any) -> Any:
        with self._tracing(mesh):
            lowered = jitted.lower(*arguments)  # type: ignore[attr-defined]
        return lowered.compile(compiler_options(mesh.devices.flat[0]))


def _shapes(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def _padded(shapes: Sequence[Any], mesh: Mesh) -> tuple[Any, ...]:
    return tuple(transfer.padded(shape.shape, shape.dtype, mesh) for shape in shapes)


def _placed(part: Sequence[np.ndarray], mesh: Mesh) -> tuple[jax.Array, ...]:
    return tuple(transfer.place(array, mesh) for array in part)


def _trimmed(part: Sequence[jax.Array], shapes: Sequence[Any]) -> Any:
    return tuple(transfer.trim(a, real.shape) for a, real in zip(part, shapes, strict=True))
