"""An exported program's graph as the JSON that `jaxseg.graph.program` reads."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from jaxseg.converters.capture import inputs_of
from jaxseg.graph.lowerings import knows

Json = dict[str, Any]

# Arguments that say where and how a tensor is stored, which changes no value.
_STORAGE = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "copy", "generator")
_CHECKS = ("_assert", "sym_constrain_range", "_check")
# Where each norm has its running mean, with the variance and then the switch after it.
_RUNNING = {"batch_norm": 3, "instance_norm": 3}
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def translate(
    program: ExportedProgram, name_of: Callable[[str, Any], str], output: int = 0
) -> Json:
    """The nodes that an output depends on. `name_of` stores a tensor and gives its name."""
    graph = _Translation(program, name_of, output)
    return {"nodes": graph.nodes, "output": graph.output}


def missing_ops(program: ExportedProgram, output: int = 0) -> dict[str, Any]:
    """The ops that an output needs and that have no lowering, by name and source line."""
    return _Translation(program, lambda name, tensor: name, output).missing


def _source_line(node: fx.Node) -> str:
    """The innermost line that is not PyTorch's own, with no more of its path than its folder."""
    frames = [
        (Path(file), line) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")
    ]
    inside = (Path(torch.__file__).parent, Path(__file__).parent)
    theirs = [frame for frame in frames if not any(map(frame[0].is_relative_to, inside))]
    return next((f"{'/'.join(file.parts[-2:])}:{n}" for file, n in reversed(theirs or frames)), "")


def _references(value: Any) -> Iterator[Json]:
    if isinstance(value, dict) and "node" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


class _Translation:
    """Walks the graph once. `missing` has the ops that have no lowering, by their description."""

    def __init__(
        self, program: ExportedProgram, name_of: Callable[[str, Any], str], output: int
    ) -> None:
        self.nodes: list[Json] = []
        self._lacking: dict[int, Any] = {}
        self._buffer: dict[int, str] = {}  # The nodes that are a buffer's new value.
        specs = program.graph_signature.input_specs
        stored = zip(specs, inputs_of(program).values(), strict=True)
        inputs = [
            {"input": 0} if t is None else {"tensor": name_of(str(s.target), t)} for s, t in stored
        ]
        by_target = {spec.target: ref for spec, ref in zip(specs, inputs, strict=True)}
        results = []
        values = self._walk(program.graph_module, inputs)
        for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(value)
            elif spec.kind == OutputKind.BUFFER_MUTATION:
                self._emit("alias", [value], writes=by_target[spec.target]["tensor"])
        self.output = dict(results[output])
        self._prune()

    def _emit(self, op: str, args: list[Any], **fields: Any) -> Json:
        self.nodes.append({"op": op, "args": args, **{k: v for k, v in fields.items() if v}})
        return {"node": len(self.nodes) - 1}

    def _walk(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values: dict[fx.Node, Any] = {}
        given = iter(inputs)

        def encode(value: Any) -> Any:
            if isinstance(value, fx.Node):
                return encode(values[value])
            if isinstance(value, list | tuple):
                return [encode(item) for item in value]
            if isinstance(value, float) and not math.isfinite(value):
                return {"float": str(value)}
            if isinstance(value, torch.dtype):
                return str(value).removeprefix("torch.")
            return dict(value) if isinstance(value, dict) else value

        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                return list(encode(node.args[0]))
            else:
                kwargs = {name: encode(value) for name, value in node.kwargs.items()}
                values[node] = self._call(node, encode(node.args), kwargs)
        raise AssertionError("An fx graph ends with its output.")

    def _call(self, node: fx.Node, args: list[Any], kwargs: Json) -> Any:
        target: Any = node.target
        name, at = getattr(target, "__name__", str(target)), _source_line(node)
        if name == "wrap_with_set_grad_enabled":
            results = self._walk(args[1], args[2:])
            return results if args[0] else [self._detached(value) for value in results]
        if name == "wrap_with_autocast":
            return self._walk(args[4], args[5:])
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if name.startswith(_CHECKS):
            return None
        if getattr(target, "namespace", None) == "aten" and isinstance(
            target, torch._ops.OpOverload
        ):
            return self._aten(node, args, kwargs, at)
        is_python = not hasattr(target, "namespace")
        op = f"python_{name}" if is_python else f"{target.namespace}::{name}"
        reads_indices = (
            target is operator.getitem and args[1] and "adaptive_max" in str(node.args[0])
        )
        if reads_indices:
            op, at = "adaptive_max_pool's indices", self.nodes[args[0]["node"]].get("at", "")
        return self._checked(op, target, args, at=at)

    def _detached(self, value: Any) -> Any:
        result = self._emit("detach", [value])
        if (name := self._buffer_behind(value)) is not None:
            self._buffer[result["node"]] = name
        return result

    def _buffer_behind(self, value: Any) -> str | None:
        if not isinstance(value, dict):
            return None
        return value.get("tensor") or self._buffer.get(value.get("node", -1))

    def _checked(self, op: str, target: Any, args: list[Any], **fields: Any) -> Json:
        result = self._emit(op, args, **fields)
        if not knows(op):
            self._lacking[result["node"]] = target
        return result

    def _aten(self, node: fx.Node, args: list[Any], kwargs: Json, at: str) -> Json:
        target: Any = node.target
        base, _, overload = target.__name__.partition(".")
        positional, named, overwritten = [], {}, None
        for position, argument in enumerate(target._schema.arguments):
            given = position < len(args)
            value = args[position] if given else kwargs.get(argument.name, argument.default_value)
            if argument.alias_info and argument.alias_info.is_write and overwritten is None:
                overwritten = value
            if argument.name in _STORAGE or argument.is_out:
                continue
            if argument.kwarg_only:
                named[argument.name] = value
            else:
                positional.append(value)
        if re.fullmatch(r"__i\w+__", base):
            base = "__" + base[3:]
        elif not base.endswith("__"):
            base = base.removesuffix("_")
        if base.startswith("_native_batch_norm_legit"):
            return self._functional_norm(base, positional, at)

        buffer = self._buffer_behind(overwritten)
        result = self._checked(
            f"{base}.{overload}", target, positional, kwargs=named, at=at, writes=buffer
        )
        if buffer is not None:
            self._buffer[result["node"]] = buffer
        if base not in _RUNNING:
            return result
        *running, is_training = positional[_RUNNING[base] :][:3]
        for part, value in enumerate(running if is_training else (), start=1):
            self._emit("python_getitem", [dict(result), part], writes=self._buffer_behind(value))
        return self._emit("python_getitem", [result, 0])

    def _functional_norm(self, op: str, args: list[Any], at: str) -> Any:
        """Batch norm as it is once writes are gone: `(output, _, _, mean, variance)`."""
        if op.endswith("no_training"):
            args.insert(5, False)
        elif len(args) == 6:
            args[3:3] = [None, None]
        result = self._emit("batch_norm.default", args, at=at)
        y, *running = (self._emit("python_getitem", [dict(result), part]) for part in range(3))
        return [y, None, None, *running]

    def _prune(self) -> None:
        """Drop what neither the output nor a buffer depends on, such as an auxiliary head."""
        live = {ref["node"] for ref in _references(self.output)}
        for number in reversed(range(len(self.nodes))):
            if number in live or "writes" in self.nodes[number]:
                live |= {number, *(ref["node"] for ref in _references(self.nodes[number]))}
        lacking = [(self.nodes[n], op) for n, op in self._lacking.items() if n in live]
        self.missing = {
            f"{node['op'].partition('.')[0]} at {node.get('at', 'an unknown line')}": op
            for node, op in lacking
        }
        numbers = {old: new for new, old in enumerate(sorted(live))}
        self.nodes = [self.nodes[old] for old in numbers]
        for ref in list(_references([self.nodes, self.output])):
            ref["node"] = numbers[ref["node"]]
