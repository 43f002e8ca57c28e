"""The stored, size-generic graph of an imported model. docs/format.md describes its JSON."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.errors import JaxsegError
from jaxseg.graph import guards
from jaxseg.graph.lowerings import find

KINDS = ("parameter", "buffer", "constant")
_MOST_NUMBERS = 2**34


@dataclass(frozen=True)
class Ref:
    """The input (None), an earlier node (its number) or a stored tensor (its name)."""

    to: int | str | None


@dataclass(frozen=True)
class Node:
    """One PyTorch op. `at` is its source line. It may overwrite the buffer called `writes`."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    at: str
    writes: str | None


@dataclass(frozen=True)
class Mode:
    """The graph in eval or in train mode, valid where its guards hold."""

    nodes: tuple[Node, ...]
    output: Ref
    guards: tuple[str, ...]

    @property
    def is_random(self) -> bool:
        return any(find(node.op).is_random for node in self.nodes)


@dataclass(frozen=True)
class Stored:
    """A tensor that the weights file holds."""

    shape: tuple[int, ...]
    dtype: np.dtype
    kind: str


class Program:
    """A checked graph.json. Equal text means equal programs, which lets jit reuse its work.

    Attributes:
        traced: The input's shape when it was captured, in PyTorch's order.
        complete: Whether PyTorch, too, rejects the sizes outside the guards.
        aliases: Further state-dict names of shared tensors, each with the name that is held.
        train: None if the model could only be captured in eval mode.
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.text = json.dumps(data, separators=(",", ":"))
        self.traced = _counts(data["traced"], least=1)
        (self.classes,) = _counts([data["classes"]], least=1)
        if len(self.traced) not in (4, 5):
            raise JaxsegError(f"The graph's input {self.traced} is not an image or a volume.")
        self.complete = bool(data["complete"])
        self.tensors = {name: _stored(entry) for name, entry in data["tensors"].items()}
        self.aliases: dict[str, str] = dict(data["aliases"])
        self.eval = self._mode(data["eval"])
        self.train = None if data["train"] is None else self._mode(data["train"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Program({len(self.eval.nodes)} ops, traced at {self.traced})"

    def _mode(self, data: Mapping[str, Any]) -> Mode:
        nodes: list[Node] = []
        for entry in data["nodes"]:
            find(entry["op"])
            args = self._argument(list(entry["args"]), len(nodes))
            kwargs = {k: self._argument(v, len(nodes)) for k, v in entry.get("kwargs", {}).items()}
            if (writes := entry.get("writes")) is not None and writes not in self.tensors:
                raise JaxsegError(f"The graph writes to {writes!r}, which it does not hold.")
            nodes.append(Node(entry["op"], args, kwargs, str(entry.get("at", "")), writes))
        for guard in data["guards"]:
            guards.parse(guard)
        output = self._argument(data["output"], len(nodes))
        if not isinstance(output, Ref):
            raise JaxsegError("The graph's output is not one of its values.")
        return Mode(tuple(nodes), output, tuple(data["guards"]))

    def _argument(self, value: Any, known: int) -> Any:
        match value:
            case list():
                return [self._argument(item, known) for item in value]
            case {"input": 0}:
                return Ref(None)
            case {"node": int(number)} if 0 <= number < known:
                return Ref(number)
            case {"tensor": str(name)} if name in self.tensors:
                return Ref(name)
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case dict():
                raise JaxsegError(f"The graph refers to {str(value)[:80]}, which it does not hold.")
        return value


def _counts(values: Any, least: int) -> tuple[int, ...]:
    if not all(type(n) is int and n >= least for n in values) or math.prod(values) > _MOST_NUMBERS:
        raise JaxsegError(f"The graph has the impossible size {str(values)[:80]}.")
    return tuple(values)


def _stored(entry: Mapping[str, Any]) -> Stored:
    if entry["kind"] not in KINDS or entry["dtype"] not in ("float32", "float64", "int32", "bool"):
        raise JaxsegError(f"The graph holds an unknown kind of tensor: {str(entry)[:80]}.")
    return Stored(_counts(entry["shape"], least=0), np.dtype(entry["dtype"]), entry["kind"])
