"""Any PyTorch module as an `Imported` model: its graphs, its guards and its tensors."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import torch
from torch.export import ExportedProgram

from jaxseg.converters import capture, outputs
from jaxseg.converters.messages import gist
from jaxseg.converters.simplify import simplified
from jaxseg.converters.translate import Json, translate
from jaxseg.display import by
from jaxseg.errors import JaxsegError, notice
from jaxseg.graph import guards
from jaxseg.graph.program import Program
from jaxseg.models.imported import Imported


class _Tensors:
    """Every tensor that a model holds, once, under the first of its names."""

    def __init__(self, state: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.kinds: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self._names: dict[Any, str] = {}
        for name, tensor in {**state, **parameters}.items():
            if isinstance(tensor, torch.Tensor):
                held = self._add(name, tensor, "parameter" if name in parameters else "buffer")
                self.aliases |= {name: held} if held != name else {}

    def _add(self, name: str, tensor: torch.Tensor, kind: str) -> str:
        held = self._names.setdefault(_identity(tensor) or name, name)
        if held == name:
            self.arrays[name], self.kinds[name] = _array(tensor), kind
        return held

    def name_of(self, target: str, tensor: torch.Tensor) -> str:
        """The name under which an exported program's tensor is held."""
        name = target.removeprefix(capture.PREFIX)
        if self.kinds.get(self.aliases.get(name, name), "constant") != "constant":
            return self.aliases.get(name, name)
        if _identity(tensor) in self._names:
            return self._names[_identity(tensor)]
        # Export numbers constants afresh for each mode, so they are matched by value.
        array = _array(tensor)
        for known, other in self.arrays.items():
            same = other.dtype == array.dtype and np.array_equal(other, array)
            if same and self.kinds[known] == "constant":
                return known
        name = f"constant.{len(self.arrays)}"
        self.arrays[name], self.kinds[name] = array, "constant"
        return name

    def to_json(self) -> Json:
        return {
            name: {"shape": list(array.shape), "dtype": array.dtype.name, "kind": self.kinds[name]}
            for name, array in self.arrays.items()
        }


def _identity(tensor: torch.Tensor) -> Any:
    return tensor.numel() and (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _float_type(tensors: Sequence[torch.Tensor]) -> torch.dtype:
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double and jax.enable_x64.value else torch.float32


def _array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_complex() or tensor.is_quantized or tensor.is_sparse:
        raise JaxsegError(
            f"The model holds a {tensor.dtype} tensor of layout {tensor.layout}. Convert a model "
            "with dense, real and unquantised weights."
        )
    dtype = _float_type([tensor]) if tensor.is_floating_point() else torch.int32
    dtype = torch.bool if tensor.dtype == torch.bool else dtype
    return tensor.detach().to("cpu", dtype, copy=True).contiguous().numpy()


def _loose_parameters(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Plain tensors that need a gradient. Export would freeze them without a word."""

    def search(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf:
            yield name, value
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from search(f"{name}.{key}", item)

    seen = {id(parameter) for parameter in module.parameters()}
    for prefix, part in module.named_modules():
        # A tensor's own attribute names it better than a list that also holds it.
        for key, value in sorted(vars(part).items(), key=lambda item: not torch.is_tensor(item[1])):
            for name, tensor in search(f"{prefix}.{key}".lstrip("."), value):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield name, tensor


def import_module(
    module: torch.nn.Module, input_shape: Sequence[int], output: str | None = None
) -> Imported:
    """Capture a module in both modes. `input_shape` is `(channels, *spatial)`."""
    parameters = dict([*module.named_parameters(), *_loose_parameters(module)])
    tensors = _Tensors({**module.state_dict(), **dict(module.named_buffers())}, parameters)
    dtype = _float_type(list(parameters.values()))
    program, kept, complete = _widest(module, tuple(input_shape), output, dtype)
    evaluating = {**translate(program, tensors.name_of), "guards": kept}
    dropped = set(capture.guards_of(program)) - set(kept)
    traced = capture.traced_shape(program)
    try:
        x = torch.zeros(traced, dtype=dtype)
        trained = simplified(capture.export(module, x, output, True, not capture.is_fixed(program)))
        needed = [guard for guard in capture.guards_of(trained) if guard not in dropped]
        training = {**translate(trained, tensors.name_of), "guards": needed}
    except Exception as error:  # The model's own code may raise anything.
        training = None
        if any("batch_norm" in n["op"] or "dropout" in n["op"] for n in evaluating["nodes"]):
            notice(
                f"The model could be captured only in eval mode ({gist(error)}). It can be "
                "trained, but batch norm will keep its statistics and dropout will be off."
            )
    graphs = {"eval": evaluating, "train": None if training == evaluating else training}
    return _build(program, 0, tensors, {"complete": complete, **graphs})


def import_program(program: ExportedProgram, output: str | None = None) -> Imported:
    """Take a program that was exported already. It has one mode, and its own guards."""
    tensors = _Tensors(program.state_dict, dict(program.named_parameters()))
    markers = [torch.tensor(i) for i, _ in enumerate(program.graph_signature.user_outputs)]
    chosen = int(outputs.select(program.call_spec.out_spec.unflatten(markers), output))
    saved = capture.guards_of(program)
    program = simplified(program, chosen)
    kept = list(dict.fromkeys([*saved, *capture.guards_of(program)]))
    fixed_batch = f"batch == {capture.traced_shape(program)[0]}"
    if fixed_batch in kept and capture.takes_any_batch(program, chosen):
        kept.remove(fixed_batch)
    graph = {**translate(program, tensors.name_of, chosen), "guards": kept}
    return _build(program, chosen, tensors, {"complete": True, "eval": graph, "train": None})


def _widest(
    module: torch.nn.Module, shape: tuple[int, ...], output: str | None, dtype: torch.dtype
) -> tuple[ExportedProgram, list[str], bool]:
    """The eval-mode capture that holds for most sizes, with its guards and `complete`."""
    program = simplified(capture.first_export(module, shape, output, dtype))
    batch = capture.traced_shape(program)[0]
    kept, complete = capture.widen(program, module, output)
    if complete or capture.is_fixed(program):
        return program, kept, complete

    # Code such as "if the sizes differ, resize" takes every such branch at a size that is odd at
    # each level, and the branch that mends a size usually leaves a right one alone.
    for offset in (-1, 1):
        odd = torch.zeros(batch, shape[0], *(n + -n % 64 + offset for n in shape[1:]), dtype=dtype)
        with suppress(Exception):
            other = simplified(capture.export(module, odd, output))
            wider, complete = capture.widen(other, module, output)
            if complete and not guards.failing(wider, batch, shape[1:]):
                return other, wider, True
    return program, kept, False


def _build(program: ExportedProgram, output: int, tensors: _Tensors, graphs: Json) -> Imported:
    if capture.is_fixed(program):
        notice(f"The model's graph is fixed to inputs of {by(capture.traced_shape(program)[2:])}.")
    elif not graphs["complete"]:
        notice(
            "The model's code depends on the input's size, so some sizes will be refused. "
            "--input-shape (in Python, input_shape) chooses one that is sure to work."
        )
    name = program.graph_signature.user_outputs[output]
    result = next(node.meta["val"] for node in program.graph.nodes if node.name == name)
    classes = result.shape[1] if isinstance(result.shape[1], int) else result.shape[1].node.hint
    data = {
        "traced": list(capture.traced_shape(program)),
        "classes": int(classes),
        "tensors": tensors.to_json(),
        "aliases": tensors.aliases,
        **graphs,
    }
    # Through text, so that the model is the same now as after it is saved and loaded.
    model = Imported(Program(json.loads(json.dumps(data))))
    for key, array in tensors.arrays.items():
        model.tensors_by_name[key].set_value(jax.device_put(array))
    return model
