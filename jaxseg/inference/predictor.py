"""Running a model on inputs of any size."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxseg.display import by
from jaxseg.errors import JaxsegError, notice
from jaxseg.inference import budget, strategy
from jaxseg.inference.network import Network, Rule
from jaxseg.inference.plan import Plan
from jaxseg.inference.streamed import Streamed
from jaxseg.models.base import Model
from jaxseg.sharding.mesh import Layout, default_layout, devices_of, mesh_for


class Predictor:
    """Runs a model across devices, within a memory budget, with the whole-image answer.

        predictor = jaxseg.Predictor(jaxseg.load("model.jaxseg"), memory="4GiB")
        mask = predictor.segment(image)

    It takes a snapshot of the weights, runs in eval mode, and compiles once for each shape.

    Args:
        model: A `UNet`, a converted model, or any NNX module on channels-last arrays.
        mesh: A mesh, or a list of devices to split where the halo is least. Default: the mesh
            that is set, or else all devices.
        memory: The most that each device may hold, such as "4GiB", weights included. Default: what
            the devices have, less a margin for cuDNN.
        precision: "float32", "tf32", "bfloat16" or "float16".
    """

    def __init__(
        self,
        model: nnx.Module,
        mesh: Layout | None = None,
        *,
        memory: str | int | None = None,
        precision: str = "float32",
    ) -> None:
        self._network = Network(model, precision)
        self.model: Any = self._network.model
        self.precision = precision
        self._layout = default_layout() if mesh is None else mesh
        self.devices = devices_of(self._layout)
        self._budget = (
            budget.device_memory(self.devices) if memory is None else budget.parse_memory(memory)
        )
        self._choose = lru_cache(maxsize=32)(self._choose_anew)
        self._told_of_padding = False

    def logits(self, x: Any) -> np.ndarray:
        """The network's output for its input, `(*spatial, channels)` with or without a batch."""
        return self.decide(x, None)

    def segment(self, image: Any) -> np.ndarray:
        """The labels of one raw image or volume, through the model's recipe."""
        from jaxseg.inference.pipeline import segment

        return segment(self, image)

    def plan(self, shape: Sequence[int]) -> Plan:
        """How `logits` would run an input of this shape. It compiles, but runs nothing."""
        return self._choose(self._batched(shape), np.dtype(np.float32), None).plan

    def lower(self, shape: Sequence[int]) -> jax.stages.Lowered:
        """The program that `logits` runs. Of several, the one that needs most memory."""
        return self._choose(self._batched(shape), np.dtype(np.float32), None).program.lowered

    def decide(self, x: Any, rule: Rule) -> np.ndarray:
        """`logits`, with `rule` applied to each position on the devices. Not public."""
        x = np.asarray(x)
        if x.dtype.kind not in "fiubV":
            raise JaxsegError(f"The network takes real numbers, not {x.dtype}.")
        x = x if x.dtype == np.float64 and jax.enable_x64.value else np.asarray(x, np.float32)
        shape = self._batched(x.shape)
        with budget.explaining_exhaustion(self._advice()):
            y = self._run(x.reshape(shape), rule)
        return y if len(shape) == x.ndim else y[0]

    def _run(self, x: np.ndarray, rule: Rule) -> np.ndarray:
        choice = self._choose(x.shape, x.dtype, rule)
        size = choice.job.x.shape[0]
        if size == len(x):
            return choice.program(x)
        # The graph holds only for batches of another size.
        batches = (np.arange(first, first + size) % len(x) for first in range(0, len(x), size))
        return np.concatenate([choice.program(x[rows]) for rows in batches])[: len(x)]

    def stream(
        self, source: Any, sink: Any, rule: Rule, progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Segment region by region, never holding the whole input or result. Not public.

        `source[slices]` gives network input. `sink[slices] = block` takes a result, on the grid of
        `sink.chunks` if it has one, unless `sink.has(slices)` already.
        """
        shape = self._batched((1, *source.shape))
        chunks = getattr(sink, "chunks", None)
        program = self._choose(shape, np.dtype(np.float32), rule, tuple(chunks or ())).program
        assert isinstance(program, Streamed)
        with budget.explaining_exhaustion(self._advice()):
            program.stream(source, sink, progress)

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

    def _choose_anew(
        self, shape: tuple[int, ...], dtype: Any, rule: Rule, chunks: tuple[int, ...] | None = None
    ) -> strategy.Choice:
        fitted = self._network.fitted(shape)
        if fitted != shape[1:-1] and not self._told_of_padding:
            self._told_of_padding = True
            notice(
                f"This model does not take {by(shape[1:-1])}, in PyTorch either. Such inputs are "
                f"padded with zeros at the end, here to {by(fitted)}, and the result is cropped."
            )
        if isinstance(self.model, Model):
            shape = (self.model.fit_batch(shape[0], fitted), *shape[1:])
        x, mesh = jax.ShapeDtypeStruct(shape, dtype), mesh_for(self._layout, shape)
        return strategy.choose(strategy.Job(self._network, x, rule, mesh, chunks), self._budget)

    def _advice(self) -> str:
        smaller = budget.show(self._budget * 0.6).replace(" ", "")
        return (
            f"Other programs may be using some. Try --memory {smaller} (in Python, "
            f'memory="{smaller}"), which gives the same answer, or use more devices.'
        )
