"""The ops that a call has recorded, in order, and the PyTorch tensors that they start from.

`F.relu(F.conv2d(x, weight))` makes this tape, on which a step's number is its position:

    0: leaf (x)    1: leaf (weight)    2: conv2d of (0, 1)    3: relu of (2,)
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from jaxseg.aten.schema import COTANGENT, Ref
from jaxseg.converters import source_lines
from jaxseg.converters.capture.functionalize import CellMemory


class TensorLayout(NamedTuple):
    """A tensor's shape, strides and type."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorLayout":
        return TensorLayout(tensor.shape, tensor.stride(), tensor.dtype)


@dataclass(frozen=True)
class Number:
    """Stands, among an op's arguments, for the entry of its `numbers` at `position`."""

    position: int
    kind: type


@dataclass(frozen=True, eq=False)
class Op:
    """An op with its arguments, among which `Ref(i)` stands for the step's input number i.

    Attributes:
        dtype: The type of its result, or None to follow the wrapper's `precision`.
        numbers: The arguments whose values a program can take as inputs, should they change.
        is_random: Whether its last input is a seed.
    """

    name: str
    args: list[Any] = field(default_factory=list)
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    numbers: tuple[float, ...] = ()
    is_random: bool = False

    @cached_property
    def key(self) -> str:
        """All that decides its part of a program, but for the values of its numbers."""
        return repr((self.name, self.args, self.kwargs, self.dtype))


PIECE = "python_getitem"
LEAF = Op("leaf")
# This stands for a gradient that the backward pass has not computed yet.
GRADIENT = Op(COTANGENT)
DETACH = Op("detach.default", [Ref(0)])
# This passes on its first input, which an `autograd.Function` computed from the other inputs.
FUNCTION = Op("alias.default", [Ref(0)])


@cache
def piece_of(position: int, dtype: str | None) -> Op:
    """The op that takes one of several results."""
    return Op(PIECE, [Ref(0), position], dtype=dtype)


class TapeStep(NamedTuple):
    """One op on the results of earlier steps. `line` is where the model's code called it."""

    op: Op
    inputs: tuple[int, ...]
    requires_grad: bool
    line: tuple[str, int] | None = None


@dataclass(eq=False)
class Leaf:
    """A PyTorch tensor that a step reads.

    Attributes:
        tensor: Holds the values that it had then, until they are copied for the devices.
        is_split: Whether it is split over the mesh, as an image is. Otherwise all devices get it.
    """

    tensor: torch.Tensor | None
    layout: TensorLayout
    device: torch.device
    is_split: bool


class Tape:
    """The recorded steps. A step's number is its position in `steps`.

    Attributes:
        image_shape: The shape of the first leaf that is split.
        full_float32: Which of "convolutions" and "products" ran where PyTorch forbids TF32.
    """

    def __init__(self) -> None:
        self.steps: list[TapeStep] = []
        self.leaves: dict[int, Leaf] = {}
        self.image_shape: tuple[int, ...] | None = None
        self.full_float32: set[str] = set()

    @property
    def memory(self) -> CellMemory:
        """What turns views and writes in place into steps."""
        return CellMemory(self._emit)

    def add(
        self,
        op: Op,
        inputs: tuple[int, ...],
        requires_grad: bool,
        line: tuple[str, int] | None = None,
    ) -> Ref:
        """Add a step, and return a reference to it."""
        self.steps.append(TapeStep(op, inputs, requires_grad, line))
        return Ref(len(self.steps) - 1)

    def add_leaf(self, tensor: torch.Tensor, is_split: bool = False) -> Ref:
        """Add a step that reads an ordinary tensor."""
        self.leaves[len(self.steps)] = Leaf(
            tensor, TensorLayout.of(tensor), tensor.device, is_split
        )
        return self.add(LEAF, (), tensor.requires_grad)

    def requires_grad(self, value: Ref) -> bool:
        return self.steps[value.to].requires_grad  # type: ignore[index]

    def upstream(self, numbers: Iterable[int], by_gradient: bool = False) -> set[int]:
        """These steps and all that they depend on, or with `by_gradient` give gradients to."""
        steps = self.steps
        reached: set[int] = set()
        pending = list(numbers)
        while pending:
            number = pending.pop()
            if number not in reached and (not by_gradient or steps[number].requires_grad):
                reached.add(number)
                pending += steps[number].inputs
        return reached

    def _emit(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        at: Any = None,
    ) -> Ref:
        """Add a step for `CellMemory`, whose arguments refer to steps."""
        if name == "straight_through" and not self.requires_grad(args[0]):
            new = args[1]
            return self.add(DETACH, (new.to,), False) if self.requires_grad(new) else new
        inputs: list[int] = []

        def renumbered(value: Any) -> Any:
            if isinstance(value, Ref):
                inputs.append(value.to)  # type: ignore[arg-type]
                return Ref(len(inputs) - 1)
            return value

        op = Op(name, mapped(renumbered, list(args)), kwargs or {})
        requires_grad = name != DETACH.name and any(self.steps[n].requires_grad for n in inputs)
        return self.add(op, tuple(inputs), requires_grad, at or None)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Arguments with `function` applied to each item, inside any tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)([mapped(function, item) for item in value])
    if type(value) is dict:
        return {name: mapped(function, item) for name, item in value.items()}
    return function(value)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among some arguments, in the order in which `mapped` meets them."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif type(value) in (tuple, list):
            tensors += tensors_in(value)
    return tensors


def current_line() -> tuple[str, int] | None:
    """The file and line that the model's own code has reached."""
    frame = source_lines.models_frame(sys._getframe(1))
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def line_name(line: tuple[str, int] | None) -> str:
    return source_lines.named(*line) if line else "an unknown line"
