"""Turning views and in-place writes into a graph of values that never change.

In PyTorch, `v = x[:, 0]; v += 1` changes `x` too. A stored graph has no such writes. So each tensor
of the model's code is a `Cell`, which points to its latest value. The write becomes `v2 = add(v,
1)` and `x2 = select_scatter(x, v2, 1, 0)`, and the cells of `v` and `x` then point to those. Any
other view of `x` is taken again from `x2` when it is next read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
# A reference names a node of the graph that is being built. Only `Emit`'s owner looks inside it.
Reference = Any
# This adds a node from an op, its arguments and further fields, and returns a reference to it.
Emit = Callable[..., Reference]

# These views keep the elements in order, so a reshape undoes them. The likes of `to` are views only
# when they return their input. The swaps undo themselves.
_RESHAPES = (
    *("view", "view_as", "reshape", "reshape_as", "_unsafe_view", "flatten", "unflatten", "ravel"),
    *("squeeze", "unsqueeze", "alias", "detach", "contiguous", "to", "type_as", "dropout"),
)
_SWAPS = ("transpose", "swapaxes", "swapdims", "t", "mT", "numpy_T")


@dataclass(frozen=True)
class TensorView:
    """How a view was taken: `op(base, *args, **kwargs)`, at the source line `at`.

    If the op gives several views, as `split` does, this is number `piece` of `pieces`.
    """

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
        base: The tensor that it is a view of, if any.
        view: How it was taken from that tensor.
        version: For the owner of the memory, a count of the writes. For a view, what that count was
            when `value` was computed.
        stored_name: Its name, if it is a parameter, buffer or constant.
        has_gradient: False if it was made where autograd was off.
    """

    value: Reference
    base: "Cell | None" = None
    view: TensorView | None = None
    stored_name: str | None = None
    has_gradient: bool = True
    version: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.version = self.root.version

    @property
    def root(self) -> "Cell":
        """The tensor that owns the memory."""
        return self if self.base is None else self.base.root


class CellMemory:
    """Reads and writes cells. What nothing reads later is pruned from the graph with the rest."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit

    def read(self, cell: Cell) -> Reference:
        """The tensor's present value. A view is taken again if its memory has changed."""
        if cell.base is not None and cell.view is not None and cell.version != cell.root.version:
            cell.value = self._viewed(cell.view, self.read(cell.base), cell.view.piece)
            cell.version = cell.root.version
        return cell.value

    def write(self, cell: Cell, value: Reference, is_tracked: bool) -> None:
        """Give a tensor, and all that share its memory, a new value.

        If autograd does not track the write, gradients go where they would have gone without it.
        """
        new_value = value
        if not is_tracked and cell.has_gradient:
            # This has the second argument's value, and the first one's gradient.
            new_value = self._emit("straight_through", [self.read(cell), value])
        if cell.base is not None and cell.view is not None:
            # The base gets the plain value, since its own write decides about its gradient.
            new_base = self._put_back(cell.view, self.read(cell.base), value)
            self.write(cell.base, new_base, is_tracked and not cell.view.op.startswith("detach"))
            cell.value = new_value
            cell.version = cell.root.version
            return
        cell.version += 1
        if cell.stored_name is None:
            cell.value = new_value
        else:
            # Its reference is its name, which this node binds to the new value.
            self._emit("alias.default", [new_value], writes=cell.stored_name)

    def _viewed(self, view: TensorView, base: Reference, piece: int | None) -> Reference:
        result = self._emit(view.op, [base, *view.args], kwargs=view.kwargs, at=view.at)
        return result if piece is None else self._emit("python_getitem", [result, piece])

    def _put_back(self, view: TensorView, base: Reference, part: Reference) -> Reference:
        """The base, with `part` where the view looks at it."""
        name = view.op.partition(".")[0]
        args = view.args
        if view.piece is not None:
            pieces = [self._viewed(view, base, piece) for piece in range(view.pieces)]
            pieces[view.piece] = part
            op = "stack.default" if name == "unbind" else "cat.default"
            args = [pieces, args[-1]]  # Every op that splits takes the axis last.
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
            # No such op exists. It is refused by this name, unless nothing reads its result.
            op = f"a write through {name}"
            args = [base, part]
        return self._emit(op, args, at=view.at)
