"""A training step in tiles, for when recomputing is not enough. It has the whole step's result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxseg.engine.runtime import Executable, Runtime
from jaxseg.engine.tiled.program import TiledFunction, fit_function
from jaxseg.engine.whole import Problem
from jaxseg.sharding import transfer
from jaxseg.sharding.sharded_state import ShardedState
from jaxseg.training import batch as parts
from jaxseg.training.batch import Part
from jaxseg.training.compiled import lower_step
from jaxseg.training.network import Tensors
from jaxseg.training.step import State, StepFunctions

TILES = "tiles"


@dataclass(frozen=True)
class Tiler:
    """Makes the tiled forms of a trainer's programs."""

    functions: StepFunctions
    runtime: Runtime
    spread: ShardedState

    def step(self, part: Part, active: Sequence[int]) -> "TiledStep | None":
        """For parts of these shapes. None if no tiles fit the budget."""
        names = self.functions.trained(active)
        update = self._update(parts.image(part).shape, names, active)
        if not update.fits(self.runtime.budget):
            return None
        tiled = self._fitted(self.functions.loss_and_buffers, part, names)
        return TiledStep(self, tiled, update) if tiled else None

    def validation(self, part: Part) -> TiledFunction | None:
        """Its outputs are those of `StepFunctions.validate`."""
        return self._fitted(lambda *given: (self.functions.validate(*given), ()), part, ())

    def tensors(self, state: State) -> Tensors:
        """Whole, as every tile needs them."""
        if not self.spread.split:
            return state["model"]
        return jax.tree.map(
            lambda array, real: transfer.fetch(array, real.shape),
            state["model"],
            self.spread.shapes["model"],
        )

    @property
    def resident(self) -> int:
        """The bytes of the state that a device holds beside a tile's program and its tensors."""
        stored = self.spread.stored() | ({} if self.spread.split else {"model": ()})
        return sum(
            math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
            for array in jax.tree.leaves(stored)
        )

    def _fitted(self, function: Any, part: Part, names: Sequence[str]) -> TiledFunction | None:
        whole, maps = parts.split(parts.blanks(part))
        flat = parts.flat(part)

        def of_maps(tensors: Tensors, *maps: jax.Array) -> Any:
            own = {name: array for name, array in tensors.items() if name not in whole}
            return function(own, parts.joined(part, tensors, maps), flat)

        problem = Problem(of_maps, self.spread.shapes["model"] | whole, maps, trained=names)
        return fit_function(problem, self.runtime, self.runtime.budget - self.resident)

    def _update(
        self, shape: Sequence[int], names: Sequence[str], active: Sequence[int]
    ) -> Executable:
        """The program `(state, loss, gradients, buffers) -> (state, result)`."""
        spread = self.spread
        tensors = self.spread.shapes["model"]

        def update(state: State, *found: Any) -> Any:
            return self.functions.update(state, found, active, shape)

        found = (
            jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float)),
            {name: tensors[name] for name in names},
            self.functions.buffers(tensors),
        )
        found = jax.tree.map(lambda a: transfer.whole(a.shape, a.dtype, spread.mesh), found)
        return lower_step(update, found, spread, self.runtime)


class TiledStep:
    """Passes forward and back for each part of a batch, and then the optimisers' own program.

    Attributes:
        executable: The program that needs most memory.
    """

    level = TILES

    def __init__(self, tiler: Tiler, tiled: TiledFunction, update: Executable) -> None:
        self._tiler = tiler
        self.tiled = tiled
        self._update = update
        self.executable, self.bytes_per_device = max(
            (tiled.executable, tiled.bytes_per_device + tiler.resident),
            (update, update.bytes_per_device),
            key=lambda found: found[1],
        )

    def __call__(self, state: State, batch: Sequence[Part]) -> tuple[State, dict[str, jax.Array]]:
        """It donates the state."""
        found = transfer.replicated(self._gradients(state, batch), self._update.mesh)
        return self._update.compiled(state, *found)

    @np.errstate(over="ignore", invalid="ignore")  # A loss scale that is too large overflows.
    def _gradients(self, state: State, batch: Sequence[Part]) -> tuple[Any, Tensors, Tensors]:
        """The mean loss, its gradients, and the buffers as the last part leaves them."""
        is_scaled = self._tiler.functions.options.precision == "float16"
        factor = float(transfer.fetch(state["scale"]["factor"])) if is_scaled else 1
        tensors = self._tiler.tensors(state)
        losses = []
        total: Tensors = {}
        buffers: Tensors = {}
        for part in batch:
            whole, maps = parts.split(part)
            loss, buffers, saved = self.tiled.forward(tensors | buffers | whole, *maps)
            gradients, _ = self.tiled.backward(saved, factor)
            total = {name: total.get(name, 0) + g for name, g in gradients.items()}
            losses.append(loss)
        mean = {name: np.asarray(g / (factor * len(batch)), g.dtype) for name, g in total.items()}
        return np.asarray(np.mean(losses), jax.dtypes.canonicalize_dtype(float)), mean, buffers

    def describe(self) -> str:
        return self.tiled.describe()
