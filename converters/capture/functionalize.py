"""Views and writes in place, as a graph of values that never change."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
# Names a node of the graph that is being built. Only its builder looks inside.
Reference = Any
# Adds a node from an op, its arguments and further fields, and gives a reference to it.
Emit = Callable[..., Reference]

_RESHAPES = (
    *("view", "view_as", "reshape", "reshape_as", "_unsafe_view", "flatten", "unflatten", "ravel"),
    *("squeeze", "unsqueeze", "alias", "detach", "contiguous", "to", "type_as", "dropout"),
)
_SWAPS = ("transpose", "swapaxes", "swapdims", "t", "mT", "numpy_T")


@dataclass(frozen=True)
class View:
    """`op(base, *args, **kwargs)`, or one `piece` of the `pieces` that it gives."""

    op: str
    args: list[Any]
    kwargs: Json
    at: str
    piece: int | None = None
    pieces: int = 0


@dataclass(eq=False)
class Cell:
    """A tensor as the model's code sees it, whose value a later write may change.

    Attributes:
        value: A reference to its value, as of the `version` of its memory.
        stored: Its name, if it is a parameter, buffer or constant.
        has_gradient: False if it was made where autograd was off.
    """

    value: Reference
    base: "Cell | None" = None
    view: View | None = None
    stored: str | None = None
    has_gradient: bool = True
    version: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.version = self.root.version

    @property
    def root(self) -> "Cell":
        """The tensor that owns the memory."""
        return self if self.base is None else self.base.root


class Memory:
    """Reads and writes cells. What nothing reads later is pruned from the graph with the rest."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit

    def read(self, cell: Cell) -> Reference:
        if cell.base is not None and cell.view is not None and cell.version != cell.root.version:
            cell.value = self._viewed(cell.view, self.read(cell.base), cell.view.piece)
            cell.version = cell.root.version
        return cell.value

    def write(self, cell: Cell, value: Reference, is_tracked: bool) -> None:
        """Give a tensor, and all that share its memory, a new value.

        If autograd does not track the write, gradients go where they would have gone without it.
        """
        kept = value
        if not is_tracked and cell.has_gradient:
            kept = self._emit("straight_through", [self.read(cell), value])
        if cell.base is not None and cell.view is not None:
            whole = self._put_back(cell.view, self.read(cell.base), value)
            self.write(cell.base, whole, is_tracked and not cell.view.op.startswith("detach"))
            cell.value = kept
            cell.version = cell.root.version
            return
        cell.version += 1
        if cell.stored is None:
            cell.value = kept
        else:
            self._emit("alias.default", [kept], writes=cell.stored)

    def _viewed(self, view: View, base: Reference, piece: int | None) -> Reference:
        result = self._emit(view.op, [base, *view.args], kwargs=view.kwargs, at=view.at)
        return result if piece is None else self._emit("python_getitem", [result, piece])

    def _put_back(self, view: View, base: Reference, part: Reference) -> Reference:
        """The base, with `part` where the view looks at it."""
        name = view.op.partition(".")[0]
        args = view.args
        if view.piece is not None:
            pieces = [self._viewed(view, base, piece) for piece in range(view.pieces)]
            pieces[view.piece] = part
            op = "stack.default" if name == "unbind" else "cat.default"
            args = [pieces, args[-1]]
        elif name in ("slice", "select"):
            op = f"{name}_scatter.default"
            args = [base, part, *args]
        elif name == "narrow":
            stop = self._emit("python_add", args[1:])
            op = "slice_scatter.default"
            args = [base, part, args[0], args[1], stop, 1]
        elif name in _RESHAPES:
            op = "reshape_as.default"
            args = [part, base]
        elif name in _SWAPS:
            op = view.op
            args = [part, *args]
        elif name == "permute":
            order = [axis % len(args[0]) for axis in args[0]]
            op = view.op
            args = [part, [order.index(axis) for axis in range(len(order))]]
        elif name in ("movedim", "moveaxis"):
            op = view.op
            args = [part, args[1], args[0]]
        else:
            op = f"a write through {name}"
            args = [base, part]
        return self._emit(op, args, at=view.at)
