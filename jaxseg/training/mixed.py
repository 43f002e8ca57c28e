"""Steps and validations on examples of mixed sizes, with their padding left out."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxseg.engine.choose import cheapest
from jaxseg.engine.remat import rematerialised
from jaxseg.engine.runtime import Executable, Runtime
from jaxseg.errors import notice
from jaxseg.models.base import Model
from jaxseg.sharding import transfer
from jaxseg.sharding.sharded_state import ShardedState
from jaxseg.training import batch as parts
from jaxseg.training.batch import Part, Size
from jaxseg.training.compiled import CompiledStep, lower_step
from jaxseg.training.network import Tensors
from jaxseg.training.ragged import RaggedFunction
from jaxseg.training.step import State, StepFunctions

# The true size of each example, if a batch is padded.
Sizes = Sequence[Size] | None


def without_padding(batch: Part, sizes: Sizes) -> Part:
    """For where no program serves many sizes. Examples of one size then get their own."""
    if sizes and len(set(sizes)) == 1:
        return parts.cropped(batch, sizes[0])
    if sizes:
        notice(
            "This network's code, or a step in tiles, cannot mask the padding of a batch of mixed "
            "sizes. It is made of mirrored pixels, which enter the norms' statistics. "
            "--batch-size 1 avoids that."
        )
    return batch


class MixedSizes:
    """Its methods give None where the network or the budget allows no such program."""

    def __init__(self, functions: StepFunctions, runtime: Runtime, spread: ShardedState) -> None:
        self._functions = functions
        self._runtime = runtime
        self._spread = spread
        self._ragged: dict[Hashable, RaggedFunction] = {}
        self._programs: dict[Hashable, Executable | None] = {}

    def step(
        self, batch: Sequence[Part], sizes: Sequence[Size], active: Sequence[int]
    ) -> Callable[[State], Any] | None:
        """For the parts of a batch."""
        function = self._function(self._functions.loss_and_buffers, batch[0])
        # All sizes first, since a new one may change the tables of the others.
        if function is None or function.sizing(sizes) is None:
            return None
        examples = iter(sizes)
        count = len(sizes) // len(batch)
        sizings = [function.sizing(list(itertools.islice(examples, count))) for _ in batch]
        key = function, function.version, len(batch), tuple(active)
        if key not in self._programs:
            lower = partial(self._lower_step, function, batch[0], sizings, active)
            found: CompiledStep = cheapest(self._runtime, lower, tiles=None)
            self._programs[key] = self._if_it_fits(found.executable)
        if (program := self._programs[key]) is None:
            return None

        def run(state: State) -> Any:
            placed = [parts.placed(part, function.mesh) for part in batch]
            return program.compiled(state, placed, transfer.replicated(sizings, function.mesh))

        return run

    def validate(self, state: State, batch: Part, sizes: Sequence[Size]) -> Any:
        function = self._function(self._functions.validate, batch)
        if function is None or (sizing := function.sizing(sizes)) is None:
            return None
        if (key := (function, function.version)) not in self._programs:
            self._programs[key] = self._if_it_fits(self._lower_validation(function, batch, sizing))
        if (program := self._programs[key]) is None:
            return None
        given = parts.placed(batch, function.mesh), transfer.replicated(sizing, function.mesh)
        return jax.device_get(program.compiled(state["model"], *given))

    def _function(self, function: Callable[..., Any], part: Part) -> RaggedFunction | None:
        if not isinstance(self._functions.network.model, Model):
            return None
        if (key := (function.__name__, parts.key(part))) not in self._ragged:
            tensors = self._spread.shapes["model"]
            self._ragged[key] = RaggedFunction(function, tensors, parts.shapes(part), self._runtime)
        return self._ragged[key]

    def _if_it_fits(self, program: Executable) -> Executable | None:
        fits = program.fits(self._runtime.budget) and not program.is_too_large_for_cudnn()
        return program if fits else None

    def _lower_step(
        self,
        function: RaggedFunction,
        part: Part,
        sizings: Sequence[Any],
        active: Sequence[int],
        level: str,
        halos: str,
    ) -> CompiledStep:
        shapes = parts.shapes(part)
        mesh = function.mesh
        forward = rematerialised(lambda p, new, old: function(old[0] | new, p, old[1]), level)

        def loss_of(trained: Tensors, rest: Tensors, given: Any) -> Any:
            return forward(parts.constrained(given[0]), trained, (rest, given[1]))

        def step(state: State, placed: Sequence[Part], sizings: Sequence[Any]) -> Any:
            batch = [(parts.trimmed(p, shapes), s) for p, s in zip(placed, sizings, strict=True)]
            return self._functions.train(state, batch, loss_of, active, parts.image(shapes).shape)

        arguments = [parts.padded(shapes, mesh)] * len(sizings), _blanks(sizings, mesh)
        spread = replace(self._spread, mesh=mesh)
        return CompiledStep(lower_step(step, arguments, spread, self._runtime, halos), level)

    def _lower_validation(self, function: RaggedFunction, part: Part, sizing: Any) -> Executable:
        shapes = parts.shapes(part)
        mesh = function.mesh
        weights = replace(self._spread, shapes=self._spread.shapes["model"], mesh=mesh)

        def validate(tensors: Tensors, placed: Part, sizing: Any) -> Any:
            return function(weights.trim(tensors), parts.trimmed(placed, shapes), sizing)

        jitted = jax.jit(validate, out_shardings=NamedSharding(mesh, PartitionSpec()))
        arguments = weights.stored(), parts.padded(shapes, mesh), _blanks(sizing, mesh)
        return self._runtime.lower(jitted, arguments, mesh)


def _blanks(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    narrowed = jax.dtypes.canonicalize_dtype
    return jax.tree.map(lambda a: transfer.whole(a.shape, narrowed(a.dtype), mesh), tree)
