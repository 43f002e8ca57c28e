"""The model that runs a graph captured from PyTorch."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxseg.display import by
from jaxseg.errors import JaxsegError
from jaxseg.graph import guards
from jaxseg.graph.interpret import interpret
from jaxseg.graph.passes import optimised
from jaxseg.graph.program import Mode, Program
from jaxseg.models.base import Model


class Constant(nnx.Variable):
    """A tensor that the source computed with but did not keep in its state dict."""


_VARIABLES = {"parameter": nnx.Param, "buffer": nnx.BatchStat, "constant": Constant}


class Imported(Model):
    """A PyTorch model, with its parameters and buffers under their own names and layouts.

    It starts with zeros for weights. `model.train()` and `model.eval()` choose between its graphs.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program.traced[1], program.classes, len(program.traced) - 2)
        self.program = program
        self.use_running_average = True
        self.tensors_by_name = nnx.Dict(
            {
                name: _VARIABLES[held.kind](np.broadcast_to(np.zeros((), held.dtype), held.shape))
                for name, held in program.tensors.items()
            }
        )
        is_random = program.eval.is_random or (program.train and program.train.is_random)
        self.rngs = nnx.Rngs(dropout=0) if is_random else None

    @property
    def aliases(self) -> dict[str, str]:
        return self.program.aliases

    @property
    def traced_size(self) -> tuple[int, ...]:
        return self.program.traced[2:]

    @property
    def _mode(self) -> Mode:
        return (
            self.program.eval
            if self.use_running_average
            else self.program.train or self.program.eval
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        self.check_input(x.shape, x.dtype)
        if failed := guards.failing(self._mode.guards, x.shape[0], x.shape[1:-1]):
            raise self._refusal(x.shape, failed[0])
        tensors = {name: variable.get_value() for name, variable in self.tensors_by_name.items()}

        def key() -> jax.Array:
            assert self.rngs is not None
            return jax.random.key(0) if self.use_running_average else self.rngs.dropout()

        y, written = optimised(lambda x: interpret(self._mode, x, tensors, key), x)
        if not self.use_running_average:
            for name, value in written.items():
                self.tensors_by_name[name].set_value(value.astype(tensors[name].dtype))
        return y

    def architecture(self) -> str:
        return f"a graph of {len(self.program.eval.nodes)} ops, captured at {by(self.traced_size)}"

    def set_view(self, use_running_average: bool | None = None, **others: Any) -> dict[str, Any]:
        """Follow `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average
        return others

    def fit_size(self, spatial: Sequence[int]) -> tuple[int, ...]:
        traced = (self.program.traced[0], *self.traced_size)
        fitted = guards.fit(self._mode.guards, spatial, traced)
        if fitted == tuple(spatial) or (fitted and self.program.complete):
            return fitted
        if self.program.complete:
            raise JaxsegError(
                f"This model takes {by(self.traced_size)}, and nothing as large as {by(spatial)}. "
                f"Run it in windows, with --window {by(self.traced_size)}."
            )
        # Padding would not give PyTorch's answer, since PyTorch may take this size as it is.
        raise JaxsegError(
            f"This model's code depends on the input's size, and the path captured at "
            f"{by(self.traced_size)} does not hold at {by(spatial)}. Convert it again with "
            f"--input-shape {by((self.in_channels, *spatial))} (in Python, input_shape)"
            + (f", pad the input to {by(fitted)}," if fitted else "")
            + f" or run it in windows, with --window {by(self.traced_size)}."
        )

    def fit_batch(self, batch: int, spatial: Sequence[int]) -> int:
        return (
            self.program.traced[0] if guards.failing(self._mode.guards, batch, spatial) else batch
        )

    def _refusal(self, shape: Sequence[int], guard: str) -> JaxsegError:
        fitted = self.fit_size(shape[1:-1])
        if fitted == tuple(shape[1:-1]):
            return JaxsegError(
                f"This model does not take a batch of {shape[0]} at {by(fitted)}: it needs "
                f"{guard}. Use a batch of {self.program.traced[0]}."
            )
        return JaxsegError(
            f"This model does not take {by(shape[1:-1])}, in PyTorch either. Pad the input to "
            f"{by(fitted)}, or use jaxseg.Predictor, which pads and crops."
        )
