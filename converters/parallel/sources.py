"""The PyTorch tensors that a recording reads and writes, such as inputs, weights and buffers.

The recorded ops run later than the Python around them. So a tensor that PyTorch is about to change
is copied first, and a recorded write waits here until the recording has run.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from jaxseg.aten.schema import Ref
from jaxseg.converters.capture.functionalize import Cell, TensorView
from jaxseg.converters.parallel import torch_private
from jaxseg.converters.parallel.tape import DETACH, Tape, TensorLayout


@dataclass(eq=False)
class SourceTensor:
    """A tensor, the cell that follows it, and the leaf that stands for what its memory holds."""

    tensor: torch.Tensor
    cell: Cell
    leaf: Ref


class Sources:
    """The ordinary tensors of one segment.

    They are known by their identity, and those that share memory by their storage.

    Attributes:
        written: For each storage that a recorded op has written to, the tensor that it wrote
            through.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._by_identity: dict[int, SourceTensor] = {}
        self._by_cell: dict[Cell, SourceTensor] = {}
        self._by_storage: dict[int, list[SourceTensor]] = {}
        self.written: dict[int, SourceTensor] = {}

    def cell_of(self, tensor: torch.Tensor, is_split: bool) -> Cell:
        """The cell through which an op reads a tensor, which must not be `out_of_reach`."""
        storage = torch_private.storage_key(tensor)
        source = self.written.get(storage) or self._by_identity.get(id(tensor))
        if source is None:
            leaf = self._tape.add_leaf(tensor, is_split)
            source = SourceTensor(tensor, Cell(leaf), leaf)
            self._by_identity[id(tensor)] = source
            self._by_cell[source.cell] = source
            self._by_storage.setdefault(storage, []).append(source)
        if source.tensor is tensor and _has_foreign_memory(tensor) and storage not in self.written:
            # NumPy could change the memory between two reads, and PyTorch would not see it.
            copy = self._tape.leaves[source.leaf.to].tensor  # type: ignore[index]
            if copy is not None and copy is not tensor and not torch.equal(copy, tensor):
                self._read_again(source)
            self._preserve(source)
        return source.cell if source.tensor is tensor else detached(self._tape, source.cell)

    def tensor_of(self, cell: Cell) -> torch.Tensor | None:
        """The tensor that a cell follows, if it follows an ordinary one."""
        source = self._by_cell.get(cell)
        return None if source is None else source.tensor

    def is_written(self, tensor: torch.Tensor) -> bool:
        """Whether a recorded write has yet to reach this tensor's memory."""
        return bool(self.written) and _storage(tensor) in self.written

    def out_of_reach(self, tensor: torch.Tensor) -> bool:
        """Whether a pending write came through another tensor, whose cell cannot serve here.

        The pending writes must then be applied before this tensor is read.
        """
        source = self.written.get(_storage(tensor)) if self.written else None
        if source is None or source.tensor is tensor:
            return False
        other = source.tensor
        is_alike = TensorLayout.of(other) == TensorLayout.of(tensor)
        is_alike &= bool(other.storage_offset() == tensor.storage_offset())
        return not is_alike or tensor.requires_grad or self._tape.requires_grad(source.cell.value)

    def note_write(self, cell: Cell) -> None:
        """Note a recorded write, if it is to the memory of an ordinary tensor."""
        if source := self._by_cell.get(cell.root):
            self.written[torch_private.storage_key(source.tensor)] = source

    @contextmanager
    def changing(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Let PyTorch change these tensors. Only the steps so far keep the old values."""
        storages = self._by_storage.keys() & map(_storage, tensors)
        sources = [source for storage in storages for source in self._by_storage.pop(storage)]
        for source in sources:
            self._preserve(source)
        try:
            yield
        finally:
            for source in sources:
                self._read_again(source)
                self._by_storage.setdefault(_storage(source.tensor), []).append(source)

    def is_read(self, tensor: torch.Tensor) -> bool:
        """Whether a step has read this tensor's memory."""
        return _storage(tensor) in self._by_storage

    def _preserve(self, source: SourceTensor) -> None:
        """Give a leaf its own copy of the tensor's present values."""
        leaf = self._tape.leaves[source.leaf.to]  # type: ignore[index]
        if leaf.tensor is source.tensor:
            with torch_private.plain_pytorch(), torch.enable_grad():
                leaf.tensor = source.tensor.clone()

    def _read_again(self, source: SourceTensor) -> None:
        """Start a new leaf, so that later steps read the tensor's new values."""
        old = self._tape.leaves[source.leaf.to]  # type: ignore[index]
        with torch_private.without_torch_function():
            is_split = old.is_split and old.layout.shape == source.tensor.shape
            source.leaf = self._tape.add_leaf(source.tensor, is_split)
        self._tape.memory.write(source.cell, source.leaf, is_tracked=True)


def detached(tape: Tape, cell: Cell) -> Cell:
    """A view of a cell that passes no gradient on."""
    value = tape.memory.read(cell)
    return Cell(tape.add(DETACH, (value.to,), False), cell, TensorView(DETACH.name, [], {}, ""))


def _has_foreign_memory(tensor: torch.Tensor) -> bool:
    """Whether something beside PyTorch may hold its memory. A weight's is often a mapped file."""
    return not isinstance(tensor, torch.nn.Parameter) and not tensor.untyped_storage().resizable()


def _storage(tensor: torch.Tensor) -> int:
    """A key for a tensor's memory. It is zero for a tensor that has none, such as a sparse one."""
    return torch_private.storage_key(tensor) if torch_private.has_storage(tensor) else 0
