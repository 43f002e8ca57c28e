"""A stretch of recorded ops that runs as one program. Most calls are a single segment.

A segment is open while ops are added to it. Closing it runs what is needed then. It remains a pure
function of its leaves, so any other of its values can be computed whenever it is first used.
"""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from jaxseg.converters.capture.functionalize import Cell
from jaxseg.converters.parallel import torch_private, transfer
from jaxseg.converters.parallel.autograd import Junction
from jaxseg.converters.parallel.bounds import Bounds
from jaxseg.converters.parallel.devices import Devices
from jaxseg.converters.parallel.listing import Request
from jaxseg.converters.parallel.record import ActivationRecord
from jaxseg.converters.parallel.run import Run
from jaxseg.converters.parallel.snapshots import Snapshots
from jaxseg.converters.parallel.sources import Sources, SourceTensor
from jaxseg.converters.parallel.tape import Tape, TensorLayout
from jaxseg.converters.parallel.taps import Repeat, Tap
from jaxseg.converters.parallel.usage import Usage

# A value of up to this many elements, such as a loss, is cheap to keep.
_SMALL = 4096
_ONE_INDEX = TensorLayout((), (), torch.int64)


class CallHandlerLike(Protocol):
    """What a segment and its recorder need of the `CallHandler`."""

    devices: Devices
    usage: Usage
    last_packs: Sequence[transfer.Pack]

    def new_segment(self, home: torch.device) -> "Segment": ...
    def prepare(self, segment: "Segment", request: Request) -> Run: ...
    def backward(
        self, segment: "Segment", cotangents: dict[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]: ...
    def notice_whole(self, what: str, line: str) -> None: ...


class ActivationLike(Protocol):
    """What a segment needs of an `Activation`."""

    record: ActivationRecord["Segment"]
    device: torch.device

    def in_pytorch(self) -> torch.Tensor: ...
    def prepare_for_later_use(self) -> None: ...
    def observe_gradient(self) -> None: ...
    def owner(self) -> torch.Tensor: ...
    def become_view_of(self, owner: torch.Tensor) -> None: ...


class BackwardPassLike(Protocol):
    """What a segment needs of a `BackwardPass`."""

    def find_gradients(self, numbers: Iterable[int], /) -> None: ...


class Segment:
    """A tape, its leaves' values, and all that autograd and the model still hold of it.

    Attributes:
        home: The device of PyTorch's that the call's image is on.
        sources: The PyTorch tensors that its steps read and write.
        snapshots: The copies of its leaves.
        taps: The model's own backward code, by step.
        repeats: The checkpoints that the backward pass repeats.
        junction: Its node in autograd's graph, once it is closed, if any leaf needs a gradient.
        checks: For each step that gives an extreme index, the step that reads it and its
            bounds.
        retained: The activations that `retain_grad` was called on while it was open.
        saved: The cells that Functions and checkpoints will read in the backward pass.
        backward_pass: While there is one, the model's own backward code adds to the tape.
        forward_length: How many steps the tape had when it was closed, and None until then.
        run: The latest run that a backward pass could start from.
    """

    def __init__(self, handler: CallHandlerLike, home: torch.device) -> None:
        self.handler = handler
        self.home = home
        self.tape = Tape()
        self.sources = Sources(self.tape)
        self.snapshots = Snapshots(self.tape, handler.devices.platform, handler.last_packs)
        self.taps: dict[int, Tap] = {}
        self.repeats: list[Repeat] = []
        self.checks: dict[int, tuple[int, Bounds]] = {}
        self.retained: list[ActivationLike] = []
        self.backward_pass: BackwardPassLike | None = None
        self.forward_length: int | None = None
        self.junction: Junction | None = None
        self.run: Run | None = None
        self.has_had_backward = False
        self.saved: list[Cell] = []
        self._activations: list[weakref.ref[ActivationLike]] = []
        # The computed values by step. Each is an array on the devices, or a tensor that no one else
        # has.
        self._results: dict[int, Any] = {}
        self._tape_hash = 0

    @property
    def is_open(self) -> bool:
        return self.forward_length is None

    def track(self, activation: ActivationLike) -> None:
        """Note a new activation, without keeping it alive."""
        self._activations.append(weakref.ref(activation))

    def alive(self) -> list[ActivationLike]:
        """The activations that Python still holds."""
        referents = (reference() for reference in self._activations)
        activations = [activation for activation in referents if activation is not None]
        self._activations = list(map(weakref.ref, activations))
        return [activation for activation in activations if activation.record.segment is self]

    def number_of(self, record: ActivationRecord) -> int:
        """The step that gives an activation's present value."""
        return self.tape.memory.read(record.cell).to

    def read(self, values: Mapping[int, TensorLayout], device: torch.device) -> list[torch.Tensor]:
        """Run what it takes to give some steps' values, without their history."""
        missing = {number: values[number] for number in values if number not in self._results}
        with torch_private.plain_pytorch():
            if missing:
                self._compute(Request(missing))
            return [self._fetched(number, layout, device) for number, layout in values.items()]

    def apply_writes(self) -> None:
        """Bring the tensors that recorded ops have written to up to date."""
        writes = self._writes()
        if self.is_open and any(self.tape.steps[number].requires_grad for number, _ in writes):
            self.cut()
            return
        with torch_private.plain_pytorch():
            if writes:
                self._compute(Request({n: TensorLayout.of(source.tensor) for n, source in writes}))
            with self.sources.changing(source.tensor for _, source in writes):
                self._write(writes)

    def close(self, wanted: Sequence[ActivationLike] = (), writes: bool = True) -> None:
        """End the recording. Run what the `wanted` activations and the `writes` depend on."""
        request, written = self.seal(wanted, writes)
        with torch_private.plain_pytorch():
            if request.outputs:
                self._compute(request)
            self._write(written)

    def seal(
        self, wanted: Sequence[ActivationLike], writes: bool = True
    ) -> tuple[Request, list[tuple[int, SourceTensor]]]:
        """End the recording without running anything.

        Returns the request to run, and each pending write with the step that gives its value.
        """
        with torch_private.plain_pytorch():
            written = self._writes() if writes else []
            alive = self.alive()
            layouts = {
                self.number_of(activation.record): activation.record.layout for activation in alive
            }
            wanted_steps = [self.number_of(activation.record) for activation in wanted]
            outputs = {number: layouts[number] for number in wanted_steps}
            outputs |= {number: TensorLayout.of(source.tensor) for number, source in written}
            self._join_autograd([*layouts, *outputs])
            returned = set(map(id, wanted))
            not_returned = [activation for activation in alive if id(activation) not in returned]
            for activation in not_returned:
                activation.prepare_for_later_use()
            for activation in self.retained:
                activation.observe_gradient()
            self.retained = []
        if not_returned:
            # The model has kept some activations. Those that earlier calls went on to use are
            # computed now.
            self._tape_hash = hash(tuple((step.op.key, step.inputs) for step in self.tape.steps))
            expected = self.handler.usage.expected(self._tape_hash)
            outputs |= {number: layouts[number] for number in expected if number in layouts}
        return self._request(outputs), written

    def cut(self) -> None:
        """Close in the middle of a call, whose later ops may use any activation that is alive."""
        alive = self.alive()
        # A view must go on sharing memory, so its owner is computed, and it is taken from that.
        views = [
            activation for activation in alive if self._shares_memory(activation.record, alive)
        ]
        owners: dict[Any, Any] = {}
        for view in views:
            root = view.record.cell.root
            if root not in owners:
                source = self.sources.tensor_of(root)
                owners[root] = view.owner() if source is None else source
        wanted = [
            activation
            for activation in self.alive()
            if not any(activation is view for view in views)
        ]
        self.close(wanted)
        with torch_private.plain_pytorch():
            for activation in wanted:
                activation.prepare_for_later_use()
        read = {source for step in self.tape.steps if step.requires_grad for source in step.inputs}
        for view in views:
            view.record.has_lost_history = self.number_of(view.record) in read
            view.become_view_of(owners[view.record.cell.root])

    def _shares_memory(self, record: ActivationRecord, alive: Sequence[ActivationLike]) -> bool:
        """Whether this is a view through which a later write could come, or could be seen."""
        root = record.cell.root
        if (
            record.cell is root
            or record.gradients is not None
            or self.number_of(record) in self.taps
        ):
            return False
        relatives = sum(activation.record.cell.root is root for activation in alive)
        return relatives > 1 or self.sources.tensor_of(root) is not None

    def tensor_of(
        self, record: ActivationRecord, device: torch.device, is_late: bool
    ) -> torch.Tensor:
        """A closed segment's value, as a tensor with its history.

        It `is_late` if no call returned it, so that the next such call should compute it at once.
        """
        number = self.number_of(record)
        with torch_private.plain_pytorch():
            if is_late:
                self.handler.usage.note(self._tape_hash, number)
            if number not in self._results:
                self._compute_late(number, record.layout)
            tensor = self._fetched(number, record.layout, device, keeps_strides=is_late)
            if not self.has_gradient(number):
                return tensor
            assert self.junction is not None
            with torch.inference_mode(False), torch.enable_grad():
                tensor = tensor.clone() if tensor.is_inference() else tensor
                return self.junction.attach(tensor, number, not self.has_had_backward)

    def used_inside(self, activations: Sequence[ActivationLike]) -> list[ActivationLike]:
        """Those of these activations that get a part of their gradient from inside the segment."""
        alive = self.alive()
        if self.junction is None or len(alive) == 1:
            return [
                activation for activation in activations if activation.record.gradients is not None
            ]
        steps = self.tape.steps
        ends = [steps[self.number_of(activation.record)] for activation in alive]
        read = [source for step in ends if step.requires_grad for source in step.inputs]
        reached = self.tape.upstream(read, by_gradient=True)
        return [
            activation
            for activation in activations
            if self.number_of(activation.record) in reached
            or activation.record.gradients is not None
        ]

    def has_gradient(self, number: int) -> bool:
        return self.tape.steps[number].requires_grad

    def backward(self, cotangents: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        return self.handler.backward(self, cotangents)

    def keep_result(self, number: int, tensor: torch.Tensor) -> None:
        self._results[number] = tensor

    def try_to_release(self) -> bool:
        """Free what its activations keep alive, once its call is long past.

        A list of every step's loss would otherwise keep every step's weights. Returns False if that
        must wait for a backward pass.
        """
        if self.junction is not None and self.junction.awaits_backward:
            return False
        self.run = None
        alive = self.alive()
        for activation in alive:
            layout = activation.record.layout
            is_smaller = math.prod(layout.shape) * layout.dtype.itemsize <= self.snapshots.nbytes
            if is_smaller or activation.device != self.home:
                activation.in_pytorch()
        for activation in alive:
            if activation.record.tensor is not None:
                activation.record.release()
        return True

    def _join_autograd(self, numbers: Sequence[int]) -> None:
        """Copy the leaves that these steps depend on, and join PyTorch's autograd graph."""
        tape = self.tape
        saved = [tape.memory.read(cell).to for cell in self.saved]
        self.forward_length = len(tape.steps)
        with self.handler.devices.in_use():
            self.snapshots.take(tape.upstream([*numbers, *saved]))
        self.snapshots.forget_earlier()
        self.handler.last_packs = self.snapshots.packs[:] or self.handler.last_packs
        if trained := sorted(tape.upstream(numbers, by_gradient=True).intersection(tape.leaves)):
            leaves: Any = {number: tape.leaves[number].tensor for number in trained}
            with torch.inference_mode(False), torch.enable_grad():
                self.junction = Junction(self, leaves, self.home)
        self.forget_tensors()

    def forget_tensors(self) -> None:
        """Drop the references to PyTorch's tensors. The snapshots have all that is needed."""
        for leaf in self.tape.leaves.values():
            leaf.tensor = None
        self.sources = Sources(self.tape)

    def _request(self, outputs: Mapping[int, TensorLayout]) -> Request:
        """The request for these outputs, with a backward pass if that program is known already.

        It is not known if a tap has code, which decides the program and has not run yet.
        """
        trained = [number for number in outputs if self.has_gradient(number)]
        reached = self.tape.upstream(trained, by_gradient=True) if self.taps else set()
        has_code = any(tap.has_code for number, tap in self.taps.items() if number in reached)
        return Request(outputs, has_backward=bool(trained) and not has_code)

    def _compute_late(self, number: int, layout: TensorLayout) -> None:
        """Compute a value that was not asked for at the close.

        Other activations of its size are likely to be used next, so one program gives them all.
        """
        is_small = math.prod(layout.shape) <= _SMALL
        outputs = {number: layout}
        for activation in self.alive():
            other = activation.record.layout
            if not is_small or math.prod(other.shape) <= _SMALL:
                outputs[self.number_of(activation.record)] = other
        if self.run is not None and not self.has_had_backward:
            # The next such call will ask for these from the start, and so can use this program.
            self._compute(self._request({**self.run.request.outputs, **outputs}))
        else:
            self._compute(Request({n: outputs[n] for n in outputs if n not in self._results}))

    def with_checks(self, request: Request) -> Request:
        """A request that also asks for the extremes of its indices, with its outputs in order."""
        needed = self.tape.upstream(request.outputs) if self.checks else set()
        checked = [extreme for extreme, (reader, _) in self.checks.items() if reader in needed]
        outputs = {**request.outputs, **dict.fromkeys(checked, _ONE_INDEX)}
        return replace(request, outputs=dict(sorted(outputs.items())))

    def _compute(self, request: Request) -> None:
        """Run a program, keep its results, and raise PyTorch's error for an index out of range."""
        if self.backward_pass is not None:
            self.backward_pass.find_gradients(request.outputs)
        if request.has_backward:
            self.run = None  # Its residuals would take the room of the new ones.
        run = self.handler.prepare(self, self.with_checks(request))
        self._results |= run.forward(self.home)
        for extreme in filter(run.request.outputs.__contains__, self.checks):
            self.checks[extreme][1].check(int(self._results[extreme]))
        if request.has_backward:
            self.run = run

    def _fetched(
        self, number: int, layout: TensorLayout, device: torch.device, keeps_strides: bool = True
    ) -> torch.Tensor:
        """A new PyTorch tensor with a computed step's value."""
        result = self._results[number]
        if isinstance(result, torch.Tensor):
            tensor = result.to(device, copy=True)
        else:
            is_map = len(result.shape) == len(self.tape.image_shape or (1, 1, 1, 1))
            with self.handler.devices.in_use():
                tensor = transfer.to_torch(result, layout, device, is_map)
        if not keeps_strides or tensor.stride() == layout.strides:
            return tensor
        blank = torch.empty_strided(layout.shape, layout.strides, device="meta")
        return torch.empty_like(blank, dtype=layout.dtype, device=device).copy_(tensor)

    def _writes(self) -> list[tuple[int, SourceTensor]]:
        """Each pending write, with the step that gives its value."""
        written: Iterable[SourceTensor] = self.sources.written.values()
        return [(source.cell.value.to, source) for source in written]

    def _write(self, writes: Sequence[tuple[int, SourceTensor]]) -> None:
        """Copy computed values into the PyTorch tensors that recorded ops wrote to."""
        self.sources.written.clear()
        for number, source in writes:
            tensor = source.tensor
            value = self._results[number]
            if not isinstance(value, torch.Tensor):
                value = self._fetched(number, TensorLayout.of(tensor), tensor.device, False)
            if self.has_gradient(number) and self.junction and not _is_untracked(self.tape, number):
                with torch.enable_grad():
                    tensor.copy_(self.junction.attach(value, number, keeps_alive=True))
            else:
                tensor.data.copy_(value)


def _is_untracked(tape: Tape, number: int) -> bool:
    """Whether this is a write to a tensor that needs a gradient, made where autograd was off."""
    step = tape.steps[number]
    if step.op.name != "straight_through":
        return False
    return step.inputs[0] in tape.leaves or _is_untracked(tape, step.inputs[0])
