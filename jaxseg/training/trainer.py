"""A model's training state on the devices, and the compiled steps that change it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxseg._utils.formatting import format_shape
from jaxseg.engine.choose import cheapest
from jaxseg.engine.memory import as_flag, format_bytes
from jaxseg.engine.runtime import Runtime
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.snapshot import gathers
from jaxseg.models.base import Model
from jaxseg.sharding.mesh import Layout, make_mesh
from jaxseg.sharding.sharded_state import ShardedState
from jaxseg.training import batch as parts
from jaxseg.training.batch import Part
from jaxseg.training.compiled import CompiledStep, lower_step
from jaxseg.training.estimates import least_bytes
from jaxseg.training.mixed import MixedSizes, Sizes, without_padding
from jaxseg.training.network import PureModel, Tensors
from jaxseg.training.param_groups import Group
from jaxseg.training.scoring import losses
from jaxseg.training.step import FIRST_SCALE, State, StepFunctions, StepOptions
from jaxseg.training.tiled_step import TiledStep, Tiler

# An array or a tree of them, or only their shapes and types.
Shaped = Any
# The groups that a step updates. None is all of them.
Active = tuple[int, ...] | None

ADVICE = (
    "Use more devices, --precision bfloat16, --accumulate, --shard-weights, a smaller batch or "
    "--crop."
)


class Trainer:
    """Compiles once for each shape. `start` puts the state on the devices, and `train` steps it.

    Inputs and labels are channels-last NumPy arrays. Labels and weight maps need not have a
    channel axis.
    """

    def __init__(
        self,
        network: PureModel,
        groups: Sequence[Group],
        layout: Layout | None,
        options: StepOptions,
        halos: str = "auto",
    ) -> None:
        self.network = network
        self.groups = groups
        self.options = options
        self.functions = StepFunctions(network, groups, options)
        self.runtime = Runtime(layout, options.memory, options.precision, halos)
        shapes = jax.eval_shape(self.first_state, network.read())
        self.spread = ShardedState(
            shapes, make_mesh(devices=self.runtime.devices), options.shard_weights
        )
        self._weights = replace(self.spread, shapes=shapes["model"])
        self._steps: dict[tuple[Hashable, Active], CompiledStep | TiledStep] = {}
        self._validations: dict[Hashable, Callable[[Part], Any]] = {}
        # A module of the user's own has no graph to cut.
        self._has_graph = isinstance(network.model, Model)
        self._tiler = Tiler(self.functions, self.runtime, self.spread)
        self._mixed = MixedSizes(self.functions, self.runtime, self.spread)
        self.state: State = {}

    def start(self, state: State | None = None) -> None:
        """Take a state from the host. Default: the model's tensors, and fresh optimisers."""
        if state is not None:
            self.state = self.spread.place(state)
            return

        def first(tensors: Tensors) -> State:
            return self.spread.pad(self.first_state(self._weights.trim(tensors)))

        with self.runtime.tracing(self.spread.mesh):
            make = jax.jit(first, out_shardings=self.spread.shardings(), donate_argnums=0)
            self.state = make(self._weights.place(self.network.read()))

    def tensors(self) -> Tensors:
        """The model's tensors as they are now, on the host."""
        return self._weights.fetch(self.state["model"])

    def train(
        self, *batch: Any, active: Active = None, sizes: Sizes = None
    ) -> dict[str, jax.Array]:
        """Start a step for these groups (default: all). Reading its result waits for it."""
        self.state, result = self.step_for(batch, active, sizes)(self.state)
        return result

    def step_for(self, batch: Part, active: Active, sizes: Sizes) -> Callable[[State], Any]:
        """Compile what a batch needs. Raises JaxsegError if that does not fit."""
        if sizes and (step := self._mixed.step(self._parts(batch), sizes, self._numbers(active))):
            return step
        batch = without_padding(batch, sizes)
        self.require_fit([batch], active)
        return partial(self.program(*batch, active=active), batch=self._parts(batch))

    def validate(self, *batch: Any, sizes: Sizes = None) -> list[dict[str, np.ndarray]]:
        """The loss and what the metrics are made from, for each part of a batch."""
        if sizes and (found := self._mixed.validate(self.state, batch, sizes)):
            return [found]
        batch = tuple(without_padding(batch, sizes))
        if (key := parts.key(batch)) not in self._validations:
            self._validations[key] = self._validation(self.part_shapes(batch))
        return [self._validations[key](part) for part in self._parts(batch)]

    def _validation(self, shapes: Part) -> Callable[[Part], Any]:
        """Whole, unless only tiles fit."""
        mesh = self.runtime.mesh_for(parts.image(shapes).shape)
        weights = replace(self._weights, mesh=mesh)

        def validate(tensors: Tensors, part: Any) -> Any:
            return self.functions.validate(
                weights.trim(tensors), parts.trimmed(part, shapes), parts.flat(shapes)
            )

        jitted = jax.jit(validate, out_shardings=NamedSharding(mesh, PartitionSpec()))
        whole = self.runtime.lower(jitted, (weights.stored(), parts.padded(shapes, mesh)), mesh)
        fits = whole.fits(self.runtime.budget - self._tiler.resident)
        needs_tiles = self._has_graph and (not fits or whole.is_too_large_for_cudnn())
        if needs_tiles and (tiled := self._tiler.validation(shapes)):

            def in_tiles(part: Part) -> Any:
                vectors, maps = parts.split(part)
                return tiled.forward(self._tiler.tensors(self.state) | vectors, *maps)[0]

            return in_tiles
        return lambda p: jax.device_get(whole.compiled(self.state["model"], parts.placed(p, mesh)))

    def program(self, *batch: Shaped, active: Active = None) -> CompiledStep | TiledStep:
        """The quickest step that fits the budget, or else the smallest whole one."""
        key = (parts.key(batch), active)
        if key not in self._steps:
            self._steps[key] = best = self._search(batch, active)
            if isinstance(best, TiledStep):
                notice(
                    f"A step on {format_shape(parts.image(batch).shape[1:-1])} takes "
                    f"{best.describe()}."
                )
            elif best.executable.is_too_large_for_cudnn():
                notice(
                    "This step has a tensor of 2^31 elements or more on one card, where cuDNN is "
                    "reported to fail. If it does, use more devices, --accumulate or --crop."
                )
        return self._steps[key]

    def _search(self, batch: Sequence[Shaped], active: Active) -> CompiledStep | TiledStep:
        def whole(level: str, halos: str) -> CompiledStep:
            return self.compile(batch[0], batch[1], level, active, halos, *batch[2:])

        if not self._has_graph:
            return cheapest(self.runtime, whole, tiles=None)
        part = self.part_shapes(batch)
        numbers = self._numbers(active)
        model = self.network.model
        trains_all = len(self.functions.trained(numbers)) == len(self.network.parameters)
        least = None
        if trains_all and not model.has_several:
            with suppress(JaxsegError):  # Eval mode may refuse what train mode takes.
                least = least_bytes(model, parts.image(part).shape, self.runtime)
        return cheapest(self.runtime, whole, partial(self._tiler.step, part, numbers), least=least)

    def fits(self, step: CompiledStep | TiledStep) -> bool:
        return isinstance(step, TiledStep) or step.fits(self.runtime.budget)

    def require_fit(self, batches: Sequence[Sequence[Shaped]], active: Active = None) -> None:
        """Refuse unless a step on each of these batches fits, and name a budget that suits all."""
        steps = [
            (self.program(*batch, active=active), parts.image(batch).shape) for batch in batches
        ]
        over = [(step, shape) for step, shape in steps if not self.fits(step)]
        if not over:
            return
        step, shape = max(over, key=lambda found: found[0].bytes_per_device)
        what = f"A training step on {shape[0]} of {format_shape(shape[1:-1])}"
        # With no limit, a real GPU tunes it, and its figure then includes cuDNN's workspace.
        if self.options.memory is not None:
            step.executable.fits()
        if step.executable.ran_out:
            raise JaxsegError(f"{what} ran out of memory as it was compiled. {ADVICE}")
        raise JaxsegError(
            f"{what} needs at least {format_bytes(step.bytes_per_device, round_up=True)} on each "
            f"of {step.executable.mesh.size} device(s), and the budget is "
            f"{format_bytes(self.runtime.budget)}. If they have that much, give --memory "
            f"{as_flag(step.bytes_per_device)}. {ADVICE} {self._why_not_tiles(shape)}"
        )

    def _why_not_tiles(self, shape: Sequence[int]) -> str:
        if not self._has_graph:
            return "Only a jaxseg.UNet or a converted model can be trained in tiles."
        model = self.network.model
        if not model.has_several and (whole := gathers(model, shape)):
            return f"Tiles do not help {whole[0]}, which needs a whole map."
        why = "No tiles fit beside the weights, their gradients and the optimiser's state"
        if losses.is_built_in(self.options.loss):
            return f"{why}."
        return f"{why}, and the whole logits that a loss of your own is given."

    def compile(
        self,
        x: Shaped,
        labels: Shaped,
        level: str,
        active: Active = None,
        halos: str | None = None,
        weight_map: Shaped | None = None,
    ) -> CompiledStep:
        """The jitted step, `(state, parts) -> (state, result)`, which donates the state."""
        batch = (x, labels) if weight_map is None else (x, labels, weight_map)
        count = self._count(parts.image(batch).shape[0])
        shapes = self.part_shapes(batch)
        mesh = self.runtime.mesh_for(parts.image(shapes).shape)
        loss_of = partial(self.functions.loss, flat=parts.flat(shapes), level=level)

        def step(state: State, placed: Sequence[Part]) -> Any:
            trimmed = [parts.trimmed(p, shapes) for p in placed]
            shape = parts.image(shapes).shape
            return self.functions.train(state, trimmed, loss_of, self._numbers(active), shape)

        spread = replace(self.spread, mesh=mesh)
        arguments = [[parts.padded(shapes, mesh)] * count]
        return CompiledStep(lower_step(step, arguments, spread, self.runtime, halos), level)

    def first_state(self, tensors: Tensors) -> State:
        optimizers = [g.optimizer.init({n: tensors[n] for n in g.names}) for g in self.groups]
        return {"model": tensors, "optimizer": optimizers, "scale": dict(FIRST_SCALE)}

    def _count(self, batch: int) -> int:
        """Into how many equal parts a batch is cut: `accumulate`, or the next that divides it."""
        least = min(self.options.accumulate, batch)
        return next(count for count in range(least, batch + 1) if batch % count == 0)

    def _numbers(self, active: Active) -> Sequence[int]:
        return range(len(self.groups)) if active is None else active

    def _parts(self, batch: Part) -> list[Part]:
        return parts.cut(batch, self._count(len(parts.image(batch))))

    def part_shapes(self, batch: Part) -> Part:
        return parts.shapes(self._parts(parts.blanks(batch))[0])
