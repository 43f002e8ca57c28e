"""The engine's candidates for a training step: the loss's gradients, and the update after them.

The engine is given the loss as its problem, and chooses as it does for any other. It builds each
candidate with the `StepBuilder` here. A whole step is one program, so that XLA can free each
activation as soon as its gradient is known, and can update the state in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg._utils.formatting import format_shape
from jaxseg.engine.choose import Builder
from jaxseg.engine.executable import Executable, compile_sharded
from jaxseg.engine.problem import Problem, Spec, Tensors
from jaxseg.engine.program import TILES, Program
from jaxseg.engine.remat import LEVELS, rematerialised
from jaxseg.engine.runtime import Runtime
from jaxseg.engine.tiled.fitting import Tiler
from jaxseg.engine.tiled.program import TiledProgram
from jaxseg.engine.workload import Workload
from jaxseg.errors import notice
from jaxseg.sharding import transfer
from jaxseg.sharding.annotate import constrain, replicate
from jaxseg.sharding.sharded_state import ShardedState
from jaxseg.training.scoring import losses
from jaxseg.training.state import Gradients, StepResult, TrainState
from jaxseg.training.step import StepFunctions

# One part of a batch, as the problem's function takes it: the tensors that are not the model's, and
# the maps.
Part = tuple[Tensors, Sequence[Any]]

ADVICE = (
    "More devices, --precision bfloat16, --accumulate, --shard-weights, a smaller batch or --crop "
    "would need less."
)


@dataclass(frozen=True)
class StepBuilder(Builder):
    """Makes the steps for one shape of batch.

    Attributes:
        layout: How the training state is held on the devices.
        active: The numbers of the parameter groups that a step updates.
        parts: Into how many parts a batch is cut, whose gradients are added up.
        shape: The true shape of the image in each part.
    """

    functions: StepFunctions
    layout: ShardedState
    active: Sequence[int]
    parts: int
    shape: tuple[int, ...]
    advice = ADVICE

    def levels(self, problem: Problem) -> Sequence[str]:
        return tuple(LEVELS)

    def whole(self, workload: Workload, level: str, halos: str) -> "WholeStep":
        return WholeStep(self, workload, level, halos)

    def tiler(self, workload: Workload) -> Callable[[int], Program | None]:
        update = self._update(workload.problem)
        tiler = cache(partial(Tiler, workload))

        def within(budget: int) -> TiledStep | None:
            tiled = tiler().within(budget) if update.fits(budget) else None
            return TiledStep(self, tiled, update) if tiled else None

        return within

    def beside_tiles(self) -> str:
        state = ", their gradients and the optimiser's state"
        if losses.is_built_in(self.functions.options.loss):
            return state
        return f"{state}, and the whole logits that a loss of your own is given"

    def announce(self, program: Program) -> None:
        if isinstance(program, TiledStep):
            notice(f"A step on {format_shape(self.shape[1:-1])} takes {program.tiled.describe()}.")

    def compile(
        self,
        step: Callable[[TrainState, Any], tuple[TrainState, StepResult]],
        argument: Any,
        runtime: Runtime,
        mesh: Mesh,
        halos: str | None = None,
    ) -> Executable:
        """Compile `step(state, argument)` for the state as it is stored, which it donates."""
        layout = replace(self.layout, mesh=mesh)

        def train_step(stored: TrainState, argument: Any) -> tuple[TrainState, StepResult]:
            state, result = step(layout.trim(stored), argument)
            return layout.pad(state), result

        results = layout.shardings(), NamedSharding(mesh, PartitionSpec())
        arguments = layout.stored(), argument
        return compile_sharded(
            train_step, arguments, runtime, mesh, halos, out_shardings=results, donate_argnums=0
        )

    def _update(self, problem: Problem) -> Executable:
        """The program that applies gradients which tiles have given."""
        tensors = self.layout.shapes.model
        specs: Any = Gradients(
            loss=np.zeros((), jax.dtypes.canonicalize_dtype(float)),
            gradients={name: tensors[name] for name in problem.trained},
            buffers=self.functions.buffers(tensors),
        )

        def update(state: TrainState, step: Gradients) -> tuple[TrainState, StepResult]:
            return self.functions.update(state, step, self.active, self.shape)

        return self.compile(update, specs, problem.runtime, self.layout.mesh)


class Step(Program):
    """A program that trains."""

    def run(self, state: TrainState, parts: Sequence[Part]) -> tuple[TrainState, StepResult]:
        """Start a step on the parts of a batch. The state is donated, so it cannot be reused."""
        raise NotImplementedError


class WholeStep(Step):
    """The forward pass, the backward pass and the update, in one program."""

    def __init__(self, builder: StepBuilder, workload: Workload, level: str, halos: str) -> None:
        problem = workload.problem
        self._builder = builder
        model = builder.layout.shapes.model
        tensors: dict[str, Spec] = {n: a for n, a in problem.tensors.items() if n not in model}
        part = tensors, [transfer.split_spec(x, problem.mesh) for x in problem.maps]
        super().__init__(workload, level, executables=[])
        parts = [part] * builder.parts
        self.executables = [
            builder.compile(self._step, parts, problem.runtime, problem.mesh, halos)
        ]

    def run(self, state: TrainState, parts: Sequence[Part]) -> tuple[TrainState, StepResult]:
        return self.executables[0](state, list(parts))

    def _step(self, state: TrainState, parts: Sequence[Part]) -> tuple[TrainState, StepResult]:
        builder = self._builder
        step = self._gradients(state, parts)

        def value_fn(trained: Tensors) -> jax.Array:
            others = state.model | step.buffers
            return jnp.stack([self._loss(trained, others, part)[0] for part in parts]).mean()

        return builder.functions.update(state, step, builder.active, builder.shape, value_fn)

    def _gradients(self, state: TrainState, parts: Sequence[Part]) -> Gradients:
        """Go through the parts in turn. Each sees the buffers as the one before left them."""
        functions = self._builder.functions
        names = self.workload.problem.trained
        factor = functions.loss_factor(state)

        def scaled_loss(trained: Tensors, buffers: Tensors, part: Part) -> tuple[jax.Array, Any]:
            loss, buffers = self._loss(trained, state.model | buffers, part)
            return loss * factor, (loss, buffers)

        def accumulate(carried: tuple[Tensors, Tensors], part: Part) -> tuple[Any, jax.Array]:
            total, buffers = carried
            trained = {name: buffers.get(name, state.model[name]) for name in names}
            gradients, (loss, buffers) = jax.grad(scaled_loss, has_aux=True)(trained, buffers, part)
            return (jax.tree.map(jnp.add, total, gradients), buffers), loss

        zeros: Tensors = {name: jnp.zeros_like(state.model[name]) for name in names}
        start = zeros, functions.buffers(state.model)
        if len(parts) == 1:
            (total, buffers), loss = accumulate(start, parts[0])
        else:
            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts)
            (total, buffers), loss = jax.lax.scan(accumulate, start, stacked)
        mean = {name: (g / (factor * len(parts))).astype(g.dtype) for name, g in total.items()}
        return Gradients(loss.mean(), mean, buffers)

    def _loss(self, trained: Tensors, others: Tensors, part: Part) -> tuple[jax.Array, Tensors]:
        """The problem's function, with a gradient that recomputes as this program's level says."""
        problem = self.workload.problem
        tensors, maps = part

        def function(maps: Sequence[jax.Array], trained: Tensors, others: Tensors) -> Any:
            tensors = others | trained
            if problem.sharded:
                tensors = jax.tree.map(replicate, tensors)
            return problem.function(tensors, *maps)

        return rematerialised(function, self.level)(
            list(map(constrain, maps)), trained, others | tensors
        )


class TiledStep(Step):
    """Passes over the tiles, forward and back for each part of a batch, and then the update."""

    def __init__(self, builder: StepBuilder, tiled: TiledProgram, update: Executable) -> None:
        super().__init__(tiled.workload, TILES, [*tiled.executables, update])
        self.tiled = tiled
        self.reason = tiled.reason
        self.host_bytes = tiled.host_bytes
        self._functions = builder.functions
        self._update = update

    @property
    def repeated(self) -> float:
        return self.tiled.repeated

    def run(self, state: TrainState, parts: Sequence[Part]) -> tuple[TrainState, StepResult]:
        return self._update(state, self._gradients(state, parts))

    @np.errstate(over="ignore", invalid="ignore")  # A loss scale that is too large overflows.
    def _gradients(self, state: TrainState, parts: Sequence[Part]) -> Gradients:
        factor = float(transfer.to_host(self._functions.loss_factor(state)))
        part_losses = []
        total: Tensors = {}
        buffers: Tensors = {}
        for tensors, maps in parts:
            loss, buffers, saved = self.tiled.forward(state.model | buffers | tensors, *maps)
            gradients, _ = self.tiled.backward(saved, factor)
            total = {name: total.get(name, 0) + g for name, g in gradients.items()}
            part_losses.append(loss)
        mean: Tensors = {
            n: np.asarray(g / (factor * len(parts)), g.dtype) for n, g in total.items()
        }
        loss = np.asarray(np.mean(part_losses), jax.dtypes.canonicalize_dtype(float))
        return Gradients(loss, mean, buffers)
