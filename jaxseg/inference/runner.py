"""Running a network on arrays of any size."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from jaxseg._utils.formatting import format_shape
from jaxseg._utils.lazy_array import Pixels
from jaxseg.engine.flips import UNFLIPPED, Flips
from jaxseg.engine.memory import explaining_exhaustion, format_bytes
from jaxseg.engine.plan import Plan
from jaxseg.engine.runtime import Runtime
from jaxseg.engine.sharing import SharedPrograms
from jaxseg.engine.tiled.compiled_pass import Progress, Sink, TiledProgram
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference import kept
from jaxseg.inference.several import SeveralRunner
from jaxseg.inference.snapshot import Decision, Snapshot
from jaxseg.inference.strategy import Choice, Workload, choose, whole_if_it_fits
from jaxseg.inference.whole import WholeProgram
from jaxseg.models.base import Model, Outputs
from jaxseg.sharding.mesh import Layout

_FLOAT32 = np.dtype(np.float32)


class NetworkRunner:
    """A model on its devices. `Predictor` adds the recipe."""

    def __init__(
        self,
        model: nnx.Module,
        mesh: Layout | None = None,
        *,
        memory: str | int | None = None,
        precision: str = "float32",
        halos: str = "auto",
    ) -> None:
        self._runtime = Runtime(mesh, memory, precision, halos)
        self._snapshot = Snapshot(model, self._runtime)
        self.model: Any = self._snapshot.model
        self.precision = precision
        self.devices = self._runtime.devices
        self._workloads = lru_cache(maxsize=64)(self._new_workload)
        self._choose = lru_cache(maxsize=32)(choose)
        self._kept = lru_cache(maxsize=32)(kept.find)
        self._to_run = lru_cache(maxsize=32)(self._chosen_and_kept)
        self._shared = SharedPrograms(self._runtime)
        self._several = SeveralRunner(self._snapshot)
        self._told_of_padding = False

    def logits(self, x: ArrayLike, *others: ArrayLike) -> Any:
        """The network's output for its input, `(*spatial, channels)` with or without a batch.

        A model that was converted with several inputs or outputs takes or gives them all.
        """
        return self.outputs(x, *others).nested()

    def outputs(self, x: ArrayLike, *others: ArrayLike) -> Outputs:
        """`logits`, by name. Not public."""
        if not (others or getattr(self.model, "has_several", False)):
            return Outputs.of(self.decide(x, None))
        inputs = [x := _floats(x), *map(np.asarray, others)]
        has_batch = len(self._batched(x.shape)) == x.ndim
        with self.explaining_exhaustion():
            found = self._several(inputs if has_batch else [each[None] for each in inputs])
        return found if has_batch else found.each(lambda y: y[0] if y.ndim else y)

    def plan(self, shape: Sequence[int]) -> Plan:
        """How `logits` would run an input of this shape. It compiles, but runs nothing."""
        return self._choice(shape).plan

    def lower(self, shape: Sequence[int]) -> jax.stages.Lowered:
        """The program that `logits` runs. Of several, the one that needs most memory."""
        return self._choice(shape).program.executable.lowered

    def decide(self, x: ArrayLike, rule: Decision) -> np.ndarray:
        """`logits`, with `rule` applied to each position on the devices. Not public."""
        x = _floats(x)
        shape = self._batched(x.shape)
        with self.explaining_exhaustion():
            y = self._run(x.reshape(shape), rule)
        return y if len(shape) == x.ndim else y[0]

    def decide_later(
        self, batches: Sequence[np.ndarray], rule: Decision
    ) -> list[Callable[[], np.ndarray]]:
        """For each small float32 batch, a call of `decide` to be made once. Not public.

        Knowing all the sizes saves compiling, and lets each device take a batch of its own.
        """
        waiting: dict[int, Workload] = {}
        done: dict[int, np.ndarray] = {}
        for i, x in enumerate(batches):
            with suppress(JaxsegError):  # Its own call will raise it.
                workload = self._workload(self._batched(x.shape), x.dtype, rule)
                if workload.x.shape == x.shape and workload.outline:
                    waiting[i] = workload

        def run_with_others(first: int) -> None:
            workload = waiting.pop(first)
            program = self._shared.find(workload, list(waiting.values()))
            if program is None:
                done[first] = self._choose(workload).program(batches[first])
                return
            served = (i for i, other in waiting.items() if program.sizing(other.outline))
            others = list(itertools.islice(served, program.inputs - 1))
            inputs = [(batches[i], waiting.pop(i).outline) for i in others]
            results = program([(batches[first], workload.outline), *inputs])
            done.update(zip([first, *others], results, strict=True))

        def result(i: int) -> np.ndarray:
            if i in waiting:
                with self.explaining_exhaustion():
                    run_with_others(i)
            return done.pop(i) if i in done else self.decide(batches[i], rule)

        return [partial(result, i) for i in range(len(batches))]

    def output_size(self, shape: Sequence[int], rule: Decision = None) -> tuple[int, ...]:
        """The spatial size that `decide` would give. It compiles nothing. Not public."""
        workload = self._workload(self._batched(shape), _FLOAT32, rule)
        if program := self._kept(workload):
            return program.output_shape[1:-1]
        # After the first size, the outline is the graph that is likely to be needed.
        may_share = self._shared.met and self._snapshot.has_graph and not workload.is_compiled
        return (workload.outline if may_share else workload).output_shape[1:-1]

    def fits_whole(self, shape: Sequence[int]) -> bool:
        """Whether `logits` needs no tiles. It compiles only if in doubt. Not public."""
        workload = self._workload(self._batched(shape), _FLOAT32, None)
        return workload.is_roomy(self._runtime.budget) or bool(whole_if_it_fits(workload))

    def whole_program(self, shape: Sequence[int], mirrors: Flips) -> WholeProgram | None:
        """The one program for the mean logits over some mirror images, if any fits. Not public."""
        workload = self._workload(self._batched(shape), _FLOAT32, None, mirrors)
        return whole_if_it_fits(workload) if workload.x.shape == tuple(shape) else None

    def explaining_exhaustion(self) -> AbstractContextManager[None]:
        """Turn running out of memory into advice. Not public."""
        smaller = format_bytes(self._runtime.budget * 0.6).replace(" ", "")
        return explaining_exhaustion(
            f"Other programs may be using some. Try --memory {smaller} (in Python, "
            f'memory="{smaller}"), which gives the same answer, or use more devices.'
        )

    def stream(
        self, source: Pixels, sink: Sink, rule: Decision, progress: Progress | None = None
    ) -> None:
        """`decide`, never holding all of the input or the result. Not public."""
        workload = self._workload(self._batched((1, *source.shape)), _FLOAT32, rule)
        with self.explaining_exhaustion():
            program = self._choose(workload, tuple(sink.chunks)).program
            assert isinstance(program, TiledProgram)
            program.stream(source, sink, progress)

    def _choice(self, shape: Sequence[int]) -> Choice:
        return self._choose(self._workload(self._batched(shape), _FLOAT32, None))

    def _chosen_and_kept(self, workload: Workload) -> Choice:
        choice = self._choose(workload)
        if isinstance(choice.program, WholeProgram):
            kept.keep(workload, choice.program)
        return choice

    def _run(self, x: np.ndarray, rule: Decision) -> np.ndarray:
        workload = self._workload(x.shape, x.dtype, rule)
        size = workload.x.shape[0]
        program: Callable[[np.ndarray], np.ndarray] | None = self._kept(workload)
        if not program and size == len(x) and (shared := self._shared.find(workload)):
            return shared([(x, workload.outline)])[0]
        program = program or self._to_run(workload).program
        if size == len(x):
            return program(x)
        # The graph holds only for batches of another size.
        batches = (np.arange(first, first + size) % len(x) for first in range(0, len(x), size))
        return np.concatenate([program(x[rows]) for rows in batches])[: len(x)]

    def _batched(self, shape: Sequence[int]) -> tuple[int, ...]:
        shape = tuple(int(extent) for extent in shape)
        dims = getattr(self.model, "spatial_dims", None)
        shape = (1, *shape) if len(shape) == (dims or 2) + 1 else shape
        if len(shape) not in (4, 5) or min(shape) < 1:
            raise JaxsegError(
                f"An input of shape {shape} is not an image or a volume. Give "
                "(batch, *spatial, channels), with no empty axis."
            )
        if isinstance(self.model, Model):
            self.model.check_input(shape)
        return shape

    def _workload(
        self, shape: tuple[int, ...], dtype: np.dtype, rule: Decision, mirrors: Flips = UNFLIPPED
    ) -> Workload:
        return self._workloads(shape, dtype, rule, mirrors)

    def _new_workload(
        self, shape: tuple[int, ...], dtype: np.dtype, rule: Decision, mirrors: Flips
    ) -> Workload:
        if isinstance(self.model, Model):
            fitted = self.model.fit_size(shape[1:-1])
            if fitted != shape[1:-1] and not self._told_of_padding:
                self._told_of_padding = True
                notice(
                    f"{self.model.why_padded(shape[1:-1])} Such inputs are padded with zeros at "
                    f"the end, here to {format_shape(fitted)}, and the result is cropped."
                )
            shape = (self.model.fit_batch(shape[0], fitted), *shape[1:])
        return Workload(self._snapshot, jax.ShapeDtypeStruct(shape, dtype), rule, mirrors)


def _floats(given: ArrayLike) -> np.ndarray:
    x = np.asarray(given)
    if x.dtype.kind not in "fiubV":
        raise JaxsegError(f"The network takes real numbers, not {x.dtype}.")
    return x if x.dtype == np.float64 and jax.enable_x64.value else np.asarray(x, np.float32)
