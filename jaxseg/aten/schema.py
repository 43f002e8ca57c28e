"""The stored, size-generic graphs of an imported model. docs/format.md describes their JSON.

A `StoredModel` has a `Mode` for eval and one for training. A mode has a `StoredGraph` for each code
path, and a graph is a list of `Node`s, each of which is one PyTorch op. The JSON may come from
anyone, so it is checked as it is read.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxseg.aten import guards
from jaxseg.aten.io_structure import OtherInput, assemble_outputs, input_name
from jaxseg.aten.lowerings import find
from jaxseg.aten.paths import NO_GRAPH, CodePath, graph_numbers
from jaxseg.errors import JaxsegError

VERSION = 2
KINDS = ("parameter", "buffer", "constant")
# Two ops hold a backward pass that the model's own code defines. The first stands for the gradient
# of a value. The second attaches to that value the input gradients that were computed from it.
COTANGENT = "cotangent"
WITH_GRADIENT = "with_gradient"
_MAX_ELEMENTS = 2**34


@dataclass(frozen=True)
class Ref:
    """Refers to the image (None), a node (its number), or a tensor or further input (its name)."""

    to: int | str | None


@dataclass(frozen=True)
class Node:
    """One PyTorch op.

    Attributes:
        at: Its source line.
        writes: The name of the tensor that it overwrites.
        dtype: The type that it must compute in and give. A graph on disk leaves that to the run.
        seed: Two integers that decide its random numbers, in place of the run's next key.
    """

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    at: str
    writes: str | None = None
    dtype: str | None = None
    seed: Ref | None = None

    @property
    def reads(self) -> list[int | str | None]:
        """What its arguments refer to."""
        return list(references([self.args, list(self.kwargs.values()), self.seed]))


def references(argument: Any) -> Iterator[int | str | None]:
    """What an argument refers to."""
    if isinstance(argument, Ref):
        yield argument.to
    elif isinstance(argument, list):
        for item in argument:
            yield from references(item)


@dataclass(frozen=True)
class StoredGraph:
    """The ops of one way through the model's code, at any size that takes that way.

    Attributes:
        output: The segmentation.
        outputs: All that is kept, by name, with `structure` to say how it is nested.
        auxiliary: The further outputs that deep supervision trains on, the finest first.
    """

    nodes: tuple[Node, ...]
    output: Ref
    outputs: dict[str, Ref] = field(default_factory=dict)
    structure: Any = ""
    auxiliary: tuple[Ref, ...] = ()

    @staticmethod
    def from_json(data: Mapping[str, Any], tensors: Mapping[str, Any]) -> "StoredGraph":
        """Read and check a graph. `tensors` has the names that it may refer to."""
        nodes: list[Node] = []

        def argument(value: Any) -> Any:
            match value:
                case list():
                    return [argument(item) for item in value]
                case {"input": 0}:
                    return Ref(None)
                case {"input": int(number)}:
                    return Ref(input_name(number))
                case {"node": int(number)} if 0 <= number < len(nodes):
                    return Ref(number)
                case {"tensor": str(name)} if name in tensors:
                    return Ref(name)
                case {"float": "inf" | "-inf" | "nan" as text}:
                    return float(text)
                case dict():
                    raise JaxsegError(f"The graph refers to {str(value)[:80]}, which it lacks.")
            return value

        for entry in data["nodes"]:
            if entry["op"] not in (COTANGENT, WITH_GRADIENT):
                find(entry["op"])
            args = argument(list(entry["args"]))
            kwargs = {name: argument(value) for name, value in entry.get("kwargs", {}).items()}
            if (writes := entry.get("writes")) is not None and writes not in tensors:
                raise JaxsegError(f"The graph writes to {writes!r}, which it does not hold.")
            nodes.append(Node(entry["op"], args, kwargs, str(entry.get("at", "")), writes))
        output = argument(data["output"])
        auxiliary = argument(data.get("auxiliary", []))
        outputs = {
            name: argument(y) for name, y in data.get("outputs", {"": data["output"]}).items()
        }
        if not all(isinstance(y, Ref) for y in (output, *auxiliary, *outputs.values())):
            raise JaxsegError("The graph's output is not one of its values.")
        assemble_outputs(structure := data.get("structure", ""), outputs)
        return StoredGraph(tuple(nodes), output, outputs, structure, tuple(auxiliary))

    @cached_property
    def backward(self) -> dict[int, list[int]]:
        """For each `COTANGENT` node, the nodes that depend on it, which make up a backward pass."""
        cotangent_of: dict[Any, int] = {}
        backward_nodes: dict[int, list[int]] = {}
        for number, node in enumerate(self.nodes):
            if node.op == COTANGENT:
                cotangent_of[number] = number
                backward_nodes[number] = []
            elif node.op != WITH_GRADIENT and (read := cotangent_of.keys() & node.reads):
                cotangent_of[number] = cotangent_of[read.pop()]
                backward_nodes[cotangent_of[number]].append(number)
        return backward_nodes

    @cached_property
    def forward(self) -> list[int]:
        """The nodes of the forward pass."""
        later = set(self.backward).union(*self.backward.values())
        return [number for number in range(len(self.nodes)) if number not in later]

    def is_random(self, numbers: Sequence[int] | None = None) -> bool:
        """Whether any of these nodes (default: all) may draw random numbers."""
        nodes = self.nodes if numbers is None else [self.nodes[number] for number in numbers]
        return any(n.op not in (COTANGENT, WITH_GRADIENT) and find(n.op).is_random for n in nodes)


@dataclass(frozen=True)
class Mode:
    """The model in eval or in train mode: its graphs, and the paths that choose among them.

    Attributes:
        limit: Why some sizes have no graph, if the cause is in jaxseg and not in the model.
    """

    graphs: tuple[StoredGraph, ...]
    paths: tuple[CodePath, ...]
    limit: str | None = None

    def graph_number(self, size: Sequence[int]) -> int | None:
        """Which graph holds for `(batch, *spatial)`, if any does."""
        number = int(graph_numbers(self.paths, size)[0])
        return None if number == NO_GRAPH else number


@dataclass(frozen=True)
class TrainingRecord:
    """What the comparison of a training step with PyTorch's found.

    Attributes:
        refusal: How the step differs, if it does.
        frozen: The parameters that had `requires_grad=False`.
        unreached: For each train-mode graph, the parameters that get no gradient.
        activated: Whether the train-mode output is probabilities. None if it is as in eval mode.
    """

    refusal: str | None = None
    frozen: tuple[str, ...] = ()
    unreached: tuple[tuple[str, ...], ...] = ()
    activated: bool | None = None


@dataclass(frozen=True)
class TensorSpec:
    """The shape, type and kind of a tensor that the weights file holds."""

    shape: tuple[int, ...]
    dtype: np.dtype
    kind: str


class StoredModel:
    """A checked graph.json. Equal text means equal programs, which lets jit reuse its work.

    Attributes:
        traced: The input's shape when it was captured, in PyTorch's order.
        others: The inputs after the image.
        maps: The channels of each output that could make the mask, if several are kept.
        aliases: Further state-dict names of shared tensors, each with the name that is held.
        separable: Whether, in eval mode, a batch may be run in parts.
        training: None in version 1, whose training was never compared with PyTorch's.
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.text = json.dumps(data, separators=(",", ":"))
        self.version = int(data.get("version", 1))
        data = _from_version_1(data) if self.version == 1 else data
        self.traced = _counts(data["traced"], least=1)
        (self.classes,) = _counts([data["classes"]], least=1)
        if len(self.traced) not in (4, 5):
            raise JaxsegError(f"The graph's input {self.traced} is not an image or a volume.")
        dims = len(self.traced) - 2
        self.others = tuple(OtherInput.from_json(entry, dims) for entry in data.get("inputs", ()))
        self.maps = {name: _counts([n], least=1)[0] for name, n in data.get("maps", {}).items()}
        self.tensors = {name: _stored(entry) for name, entry in data["tensors"].items()}
        self.aliases: dict[str, str] = dict(data["aliases"])
        self.separable = bool(data["separable"])
        self.eval = self._mode(data["eval"])
        self.train = self.eval if data["train"] is None else self._mode(data["train"])
        self.training = None if data["training"] is None else _record(data["training"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredModel) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"StoredModel({len(self.eval.graphs[0].nodes)} ops, traced at {self.traced})"

    def _mode(self, data: Mapping[str, Any]) -> Mode:
        graphs = tuple(StoredGraph.from_json(graph, self.tensors) for graph in data["graphs"])
        paths = tuple(map(_path, data["paths"]))
        if {path.graph for path in paths} - {None} != set(range(len(graphs))) or not graphs:
            raise JaxsegError("The graph's paths do not lead to its graphs.")
        return Mode(graphs, paths, str(data["limit"]) if "limit" in data else None)


def _from_version_1(data: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 has one graph a mode, and says of all its guards at once if they are required."""

    def mode(graph: Mapping[str, Any]) -> dict[str, Any]:
        texts = list(graph["guards"])
        required = list(range(len(texts))) if data["complete"] else []
        path = {"guards": texts, "lines": [""] * len(texts), "required": required, "graph": 0}
        return {"graphs": [graph], "paths": [path]}

    train = None if data["train"] is None else mode(data["train"])
    return {**data, "eval": mode(data["eval"]), "train": train, "training": None, "separable": True}


def _path(entry: Mapping[str, Any]) -> CodePath:
    for guard, _ in zip(entry["guards"], entry["lines"], strict=True):
        guards.parse(guard)
    return CodePath(
        guards=tuple(entry["guards"]),
        lines=tuple(map(str, entry["lines"])),
        required=tuple(map(int, entry["required"])),
        graph=None if entry["graph"] is None else int(entry["graph"]),
    )


def _record(entry: Mapping[str, Any]) -> TrainingRecord:
    return TrainingRecord(
        refusal=entry["refusal"] and str(entry["refusal"]),
        frozen=tuple(map(str, entry["frozen"])),
        unreached=tuple(tuple(map(str, names)) for names in entry["unreached"]),
        activated=None if entry["activated"] is None else bool(entry["activated"]),
    )


def _counts(values: Any, least: int) -> tuple[int, ...]:
    """The values as a shape, checked to be integers of at least `least` and not absurdly large."""
    if not all(type(n) is int and n >= least for n in values) or math.prod(values) > _MAX_ELEMENTS:
        raise JaxsegError(f"The graph has the impossible size {str(values)[:80]}.")
    return tuple(values)


def _stored(entry: Mapping[str, Any]) -> TensorSpec:
    if entry["kind"] not in KINDS or entry["dtype"] not in ("float32", "float64", "int32", "bool"):
        raise JaxsegError(f"The graph holds an unknown kind of tensor: {str(entry)[:80]}.")
    return TensorSpec(_counts(entry["shape"], least=0), np.dtype(entry["dtype"]), entry["kind"])
