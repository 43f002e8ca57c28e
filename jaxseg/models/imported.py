"""The model that runs a graph captured from PyTorch."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxseg._utils.digests import digest
from jaxseg._utils.formatting import format_shape
from jaxseg.aten import guards, paths
from jaxseg.aten.context import Context
from jaxseg.aten.interpreter import Interpreter, Output
from jaxseg.aten.schema import Mode, Ref, StoredGraph, StoredModel, TrainingRecord
from jaxseg.errors import JaxsegError
from jaxseg.models.base import GraphModel, Outputs, blank_tensors
from jaxseg.ops import recording
from jaxseg.ops.emit import optimised
from jaxseg.ops.pointwise import cast


class Imported(GraphModel):
    """A PyTorch model, with its parameters and buffers under their own names and layouts.

    It starts with zeros for weights. `model.train()` and `model.eval()` choose between its modes,
    and the input's size between a mode's graphs.
    """

    def __init__(self, program: StoredModel) -> None:
        super().__init__(program.traced[1], program.classes, len(program.traced) - 2)
        self.program = program
        self.use_running_average = True
        self.tensors_by_name = blank_tensors(
            {name: (held.kind, held.shape, held.dtype) for name, held in program.tensors.items()}
        )
        graphs = (*program.eval.graphs, *program.train.graphs)
        self.rngs = nnx.Rngs(dropout=0) if any(graph.is_random() for graph in graphs) else None

    @property
    def aliases(self) -> dict[str, str]:
        return self.program.aliases

    @property
    def traced_size(self) -> tuple[int, ...]:
        return self.program.traced[2:]

    @property
    def training_record(self) -> TrainingRecord | None:
        return self.program.training

    @property
    def _mode(self) -> Mode:
        return self.program.eval if self.use_running_average else self.program.train

    @property
    def input_count(self) -> int:
        return 1 + len(self.program.others)

    @property
    def has_several(self) -> bool:
        return bool(self.program.others or self.program.eval.graphs[0].structure)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "recipe" and getattr(value, "output", None) is not None:
            if value.output not in self.program.maps:
                raise JaxsegError(
                    f"The recipe names the output {value.output!r}, and this model's feature maps "
                    f"are {list(self.program.maps) or 'not named'}."
                )
            self.classes = self.program.maps[value.output]
        elif name == "recipe" and hasattr(self, "program"):
            self.classes = self.program.classes
        super().__setattr__(name, value)

    def __call__(self, x: jax.Array, *others: jax.Array) -> Any:
        return self.outputs([x, *others], x.dtype).nested()

    def in_precision(self, x: jax.Array, dtype: Any) -> jax.Array:
        return self.outputs([x], dtype).heads[0]

    def outputs(self, inputs: Sequence[jax.Array], dtype: Any) -> Outputs:
        """As under PyTorch's autocast, an input keeps its type until a convolution reads it."""
        x, *others = inputs
        self.check_input(x.shape, x.dtype)
        self._check_others(x.shape, others)
        number = self._mode.graph_number(x.shape[:-1])
        if number is None:
            raise self._refusal(x.shape[:-1])
        is_training = not self.use_running_average
        record = self.training_record
        if is_training and record and record.refusal:
            raise JaxsegError(
                f"In train mode this model would differ from PyTorch. {record.refusal} To predict "
                "with it, call model.eval()."
            )
        graph = self._mode.graphs[number]
        heads = self._heads(graph)
        wanted = list(dict.fromkeys([*heads, *graph.outputs.values()]))
        tensors = {name: variable.get_value() for name, variable in self.tensors_by_name.items()}

        def run(x: jax.Array) -> tuple[list[Output], dict[str, Any], nnx.State]:
            # A variable may be changed only in the trace that made it.
            rngs = nnx.clone(self.rngs) if is_training else None
            # A gradient's operands would only burden the tiles of a prediction.
            interpreter = self._interpreter(graph, dtype, recording.may_differentiate.value, rngs)
            return *interpreter([x, *others], tensors, wanted), nnx.state([rngs], nnx.RngCount)

        results, written, counts = optimised(run, x)
        if is_training:
            nnx.update([self.rngs], counts)
            for name, value in written.items():
                self.tensors_by_name[name].set_value(cast(value, tensors[name].dtype, is_map=False))
        arrays = {ref: output.array for ref, output in zip(wanted, results, strict=True)}
        named = {name: arrays[ref] for name, ref in graph.outputs.items()}
        return Outputs([arrays[ref] for ref in heads], named, json.dumps(graph.structure))

    def _heads(self, graph: StoredGraph) -> list[Ref]:
        """Deep supervision belongs to the output that was the main one at conversion."""
        name = self.recipe.output
        first = self.program.eval.graphs[0]
        if name is None or first.outputs[name] == first.output:
            return [graph.output, *graph.auxiliary]
        if name not in graph.outputs:
            raise JaxsegError(f"In train mode the model has no output {name!r}.")
        return [graph.outputs[name]]

    def _check_others(self, shape: Sequence[int], others: Sequence[jax.Array]) -> None:
        wanted = [other.shape for other in self.other_inputs(shape[:-1])]
        if [tuple(other.shape) for other in others] != wanted:
            raise JaxsegError(
                f"Beside an image of shape {tuple(shape)}, this model takes "
                f"{', '.join(map(str, wanted)) or 'no other input'}, but it was given "
                f"{', '.join(str(other.shape) for other in others) or 'none'}. Several inputs "
                "can be given in Python: model(a, b), or Predictor.logits(a, b)."
            )

    def other_inputs(self, size: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
        inputs = []
        for other in self.program.others:
            shape = other.shape_for(size)
            if len(shape) == len(size) + 1:
                shape = (shape[0], *shape[2:], shape[1])
            inputs.append(jax.ShapeDtypeStruct(shape, other.dtype))
        return inputs

    def _interpreter(
        self, graph: StoredGraph, dtype: Any, differentiable: bool, rngs: nnx.Rngs | None = None
    ) -> Interpreter:
        def key() -> jax.Array:
            return jax.random.key(0) if rngs is None else rngs.dropout()

        held = self.program.tensors
        parameters = {name for name in held if held[name].kind == "parameter"}
        context = Context(jax.dtypes.canonicalize_dtype(dtype), key)
        return Interpreter(graph, context, {None, *parameters}, differentiable)

    def digest(self) -> str:
        return digest(self.program.text)

    def architecture(self) -> str:
        first, *others = self.program.eval.graphs
        branches = f", and {len(others)} more for other sizes" if others else ""
        size = format_shape(self.traced_size)
        return f"a graph of {len(first.nodes)} ops, captured at {size}{branches}"

    def written_in_training(self) -> set[str]:
        """The tensors that a forward pass in train mode may change."""
        graphs = self.program.train.graphs
        return {node.writes for graph in graphs for node in graph.nodes if node.writes}

    def unreached_in_training(self, size: Sequence[int]) -> tuple[str, ...]:
        """The parameters that get no gradient from `(batch, *spatial)`, padded if it must be."""
        record = self.training_record
        if record is None or not record.unreached:
            return ()
        padded = paths.nearest_size(self.program.train.paths, size, (size[0], *self.traced_size))
        number = self.program.train.graph_number((size[0], *(padded or size[1:])))
        return () if number is None else record.unreached[number]

    def fit_size(self, spatial: Sequence[int]) -> tuple[int, ...]:
        size = (self.program.traced[0], *spatial)
        if self._mode.graph_number(size) is not None:
            return tuple(spatial)
        # Padding a size that PyTorch takes as it is would not give PyTorch's answer.
        if not self._fails_in_pytorch(size):
            raise self._not_captured(size)
        if fitted := self._nearest(size, larger=True):
            return fitted
        window = format_shape(self._nearest(size, larger=False) or self.traced_size)
        raise JaxsegError(
            f"This model does not take {format_shape(spatial)} or anything "
            f"larger{self._evidence(size)}. It takes {window}: run it in windows, with --window "
            f"{window}."
        )

    def why_padded(self, spatial: Sequence[int]) -> str:
        size = (self.program.traced[0], *spatial)
        return f"This model does not take {format_shape(spatial)}{self._evidence(size)}."

    def fit_batch(self, batch: int, spatial: Sequence[int]) -> int:
        size = (batch, *spatial)
        if self._mode.graph_number(size) is not None:
            return batch
        if not (self.program.separable or self._fails_in_pytorch(size)):
            raise self._not_captured(size)
        return self.program.traced[0]

    def _nearest(self, size: Sequence[int], larger: bool) -> tuple[int, ...] | None:
        known = (self.program.traced[0], *self.traced_size)
        return paths.nearest_size(self._mode.paths, size, known, larger)

    def _fails_in_pytorch(self, size: Sequence[int]) -> bool:
        """Whether there is evidence that PyTorch rejects a size that has no graph."""
        path, position = paths.stopping_guard(self._mode.paths, size)
        if not paths.is_error(path, position):
            return False
        # Two sizes that must be equal may also differ if one is 1, for then it is broadcast.
        if path.graph is None or self.program.version == 1:
            return True
        if not guards.compares_with_one(path.guards[position], size):
            return True
        return not self._traces(self._mode.graphs[path.graph], size)

    def _traces(self, graph: StoredGraph, size: Sequence[int]) -> bool:
        """Whether every op of a graph accepts what it is given at a size."""
        run = self._interpreter(graph, np.float32, differentiable=False)
        held = self.program.tensors
        tensors = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in held.values()]
        inputs = [jax.ShapeDtypeStruct((*size, self.in_channels), np.float32)]
        inputs += self.other_inputs(size)

        def call(*arrays: jax.Array) -> None:
            by_name = dict(zip(held, arrays[len(inputs) :], strict=True))
            run(arrays[: len(inputs)], by_name, [graph.output])

        try:
            recording.record(call, *inputs, *tensors)
        except JaxsegError:
            return False
        return True

    def _evidence(self, size: Sequence[int]) -> str:
        """Version 1 did not record which guards PyTorch needs, so nothing is claimed of it."""
        if self.program.version == 1:
            return ""
        path, position = paths.stopping_guard(self._mode.paths, size)
        line = path.lines[min(position, len(path.lines) - 1)] if path.lines else ""
        return f", in PyTorch either ({line})" if line else ", in PyTorch either"

    def _not_captured(self, size: Sequence[int]) -> JaxsegError:
        path, position = paths.stopping_guard(self._mode.paths, size)
        position = min(position, len(path.guards) - 1)
        where = f" at {path.lines[position]}" if path.lines[position] else ""
        cause = f"This model's code depends on the input's size (`{path.guards[position]}`{where})"
        if self._mode.limit:
            # A guard with no line is capture's own, and tells nothing about the model's code.
            limit = f"When this model was converted, {self._mode.limit}"
            cause = f"{cause}. {limit}" if where else limit
        if self._mode.graph_number((self.program.traced[0], *size[1:])) is not None:
            batches = [
                n for n in range(1, 65) if self._mode.graph_number((n, *size[1:])) is not None
            ]
            return JaxsegError(
                f"{cause}, and what the model does with a batch of {size[0]} was not captured. "
                f"Use a batch of {', '.join(map(str, batches[:8]))}."
            )
        near = [self._nearest(size, larger) for larger in (False, True)]
        working = [format_shape(each) for each in dict.fromkeys([*near, self.traced_size]) if each]
        return JaxsegError(
            f"{cause}, and what the model does at {format_shape(size[1:])} was not captured. "
            f"Sizes that work include {', '.join(working)}. Convert it again with --input-shape "
            f"{format_shape((self.in_channels, *size[1:]))} (in Python, input_shape), or run it "
            f"in windows, with --window {working[0]}."
        )

    def _refusal(self, size: Sequence[int]) -> JaxsegError:
        """Why a size that has no graph cannot run."""
        fitted = self.fit_size(size[1:])
        if fitted != tuple(size[1:]):
            return JaxsegError(
                f"{self.why_padded(size[1:])} Pad the input to {format_shape(fitted)}, or use "
                "jaxseg.Predictor, which pads and crops."
            )
        if not self._fails_in_pytorch(size):
            return self._not_captured(size)
        return JaxsegError(
            f"This model does not take a batch of {size[0]} at {format_shape(fitted)}"
            f"{self._evidence(size)}. Use a batch of {self.program.traced[0]}."
        )
