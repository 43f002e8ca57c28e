"""A tensor that has no values, and only names a step of a recording.

An activation is in one of four states, and most methods here ask which:

| State | How to tell | What a use of it does |
| --- | --- | --- |
| Recording | `segment.is_open` | The `Recorder` adds a step. PyTorch's own code cuts the segment |
| Closed | It has a segment, not open | It is computed once, and kept as `record.tensor` |
| In a backward pass | `segment.backward_pass` | A hook's ops are recorded, and join that program |
| Ordinary | `record.segment is None` | It is forwarded to `record.tensor` |

It becomes ordinary, by `record.become`, when its tensor is written to or its segment is freed.

Autograd knows nothing of the steps inside a segment. A closed segment is one node to it, the
*junction*, and asking for the gradient of the junction's *anchor*, a dummy leaf, makes that node
run. So the methods for autograd imitate its answers, by adding code to the step's *tap*.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, Self

import torch
from torch.utils.hooks import RemovableHandle

from jaxseg.converters.capture.functionalize import Cell
from jaxseg.converters.parallel import taps, torch_private
from jaxseg.converters.parallel.record import ActivationRecord
from jaxseg.converters.parallel.segment import Segment
from jaxseg.converters.parallel.sources import detached
from jaxseg.converters.parallel.tape import TensorLayout, mapped
from jaxseg.errors import JaxsegError

_Tensor: Any = torch.Tensor
# These functions ask what a tensor can tell without its values.
METADATA = {
    *(getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")),
    *(
        getattr(_Tensor, f"is_{name}").__get__
        for name in ("cuda", "cpu", "meta", "sparse", "nested")
    ),
    *(_Tensor.size, _Tensor.dim, _Tensor.numel, _Tensor.stride, _Tensor.storage_offset),
    *(_Tensor.is_contiguous, _Tensor.is_floating_point, _Tensor.is_complex, _Tensor.__len__),
    *(_Tensor.element_size, _Tensor.get_device, torch.numel, torch.is_floating_point),
}


class _ThisThread(threading.local):
    """Holds the `Recorder` of the call that this thread is in, if it is in one."""

    recorder: Any = None


this_thread = _ThisThread()


class Activation(torch.Tensor):
    """A tensor with a shape and no memory, which stands for a step's result.

    The recorder, a torch function mode, sees ops on it first. The methods here are for what is not
    an op, for autograd, and for uses outside a call. Its state is all in `record`.
    """

    record: ActivationRecord[Segment]

    @staticmethod
    def of(
        segment: Segment,
        cell: Cell,
        layout: TensorLayout,
        device: torch.device,
        offset: int = 0,
        owner_layout: TensorLayout | None = None,
    ) -> "Activation":
        """A new activation of a segment.

        Args:
            segment: The segment that computes it.
            cell: Points to the step that gives its present value.
            layout: Its shape, strides and type.
            device: The device of PyTorch's that it claims to be on.
            offset: Its storage offset, if it is a view.
            owner_layout: The layout of the tensor that it is a view of, if any.
        """
        activation: Any = torch_private.without_data(Activation, layout, device, offset)
        activation.record = ActivationRecord(segment, cell, layout, owner_layout or layout)
        segment.track(activation)
        return activation

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only a function that the recorder has not taken gets here. It runs on real tensors."""
        kwargs = kwargs or {}
        if function in METADATA:
            with torch_private.without_torch_function():
                return function(*args, **kwargs)
        if function is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        if function in (torch.autograd.backward, _Tensor.backward) and kwargs.get("inputs"):
            kwargs = {**kwargs, "inputs": mapped(_retaining, kwargs["inputs"])}
        return function(*mapped(in_pytorch, args), **mapped(in_pytorch, kwargs))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Compiled code, such as TorchScript's, calls ops without `__torch_function__`."""
        kwargs = kwargs or {}
        with torch_private.without_torch_function():
            if this_thread.recorder is not None:
                return this_thread.recorder.record_call(op, args, kwargs)
            return op(*mapped(_value, args), **mapped(_value, kwargs))

    def in_pytorch(self, is_late: bool = True) -> torch.Tensor:
        """Compute it, as an ordinary tensor with its history. That cuts an open segment.

        In a backward pass it has no history, since second derivatives are not supported.

        Args:
            is_late: Whether it is read after a call that did not return it. The next such call
                then computes it with its outputs, and saves a second run.
        """
        record = self.record
        segment = record.segment
        if segment is not None and segment.backward_pass is not None:
            return self.value()
        if segment is not None and segment.is_open:
            segment.cut()
        if record.tensor is None:
            assert segment is not None
            record.tensor = segment.tensor_of(record, self.device, is_late)
            # A later version will show that the tensor was written to.
            record.version = torch_private.version(record.tensor)
        return record.tensor

    def value(self) -> torch.Tensor:
        """Compute it, with no history. An open segment runs as far as it must, and stays open."""
        record = self.record
        segment = record.segment
        if segment is None or not (segment.is_open or segment.backward_pass):
            tensor = self.in_pytorch()
            with torch_private.plain_pytorch():
                return tensor.detach()
        return segment.read({segment.number_of(record): record.layout}, self.device)[0]

    def saved(self) -> "Activation":
        """A copy to save for the backward pass, which does not keep its segment alive."""
        segment = self.record.segment
        assert segment is not None
        with torch_private.without_torch_function():
            offset = int(self.storage_offset())
            other: Any = torch_private.without_data(
                Activation, self.record.layout, self.device, offset
            )
        other.record = ActivationRecord(
            segment, self.record.cell, self.record.layout, self.record.owner_layout
        )
        other.record.release()
        segment.saved.append(self.record.cell)
        vars(other).update({**vars(self), "record": other.record})
        return other

    def prepare_for_later_use(self) -> None:
        """Get ready to be used after the segment has closed."""
        segment = self.record.segment
        assert segment is not None
        number = segment.number_of(self.record)
        if segment.junction is None or not segment.has_gradient(number):
            return
        # An `autograd.Function` reads its inputs' real `grad_fn`, and not the property below.
        with torch.inference_mode(False), torch.enable_grad():
            segment.junction.attach(self, number, keeps_alive=False)

    def __getattr__(self, name: str) -> Any:
        """Forward to the real tensor, which has the image's attributes, such as MONAI's `meta`."""
        tensor = vars(self)["record"].tensor if "record" in vars(self) else None
        if tensor is None or name.startswith("_"):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(tensor, name)

    def owner(self) -> Any:
        """An activation for all the memory that this is a view of."""
        record = self.record
        assert record.segment is not None
        for activation in record.segment.alive():
            if activation.record.cell is record.cell.root:
                return activation
        return Activation.of(record.segment, record.cell.root, record.owner_layout, self.device)

    def become_view_of(self, owner: torch.Tensor) -> None:
        """Become an ordinary view of `owner`, so that later writes to either show in both."""
        owner = in_pytorch(owner)
        requires_grad = self.requires_grad
        with torch_private.plain_pytorch(), torch.enable_grad():
            view = owner.as_strided(self.shape, self.stride(), self.storage_offset())
            self.record.become(view if requires_grad else view.detach())

    def tap(self) -> taps.Tap:
        """Its hooks, which may change its gradient, and its observers, which only see it."""
        record = self.record
        segment = record.segment
        assert segment is not None
        return segment.taps.setdefault(
            segment.number_of(record), taps.Tap(record.layout, self.device)
        )

    @property
    def _is_recording(self) -> bool:
        segment = self.record.segment
        return segment is not None and (segment.is_open or segment.backward_pass is not None)

    # These answer for autograd, which itself knows nothing of the steps inside a segment.

    @property
    def requires_grad(self) -> bool:
        segment = self.record.segment
        if segment is None:
            return self.in_pytorch().requires_grad
        return segment.has_gradient(segment.number_of(self.record))

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, mode: bool = True) -> Self:
        """Set the flag. Autograd starts a graph only at an ordinary tensor, so this becomes one."""
        segment = self.record.segment
        if mode != self.requires_grad and (segment is None or segment.backward_pass is None):
            tensor = self.in_pytorch() if self.requires_grad else self.value()
            self.record.become(tensor.requires_grad_(mode))
        return self

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return self.grad_fn is None

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        record = self.record
        if record.segment is None:
            return self.in_pytorch().grad_fn
        if record.grad_fn is None and self.requires_grad:
            record.grad_fn = taps.RecordedBackward(self)
        return record.grad_fn

    @property
    def grad(self) -> torch.Tensor | None:
        record = self.record
        if record.gradients:
            first, *others = map(in_pytorch, record.gradients)
            record.gradients[:] = [sum(others, first)]
            return record.gradients[0]
        return self.in_pytorch().grad if record.segment is None else None

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        if self.record.gradients is None:
            self.in_pytorch().grad = gradient
        else:
            self.record.gradients[:] = [] if gradient is None else [gradient]

    def retain_grad(self) -> None:
        record = self.record
        record.require_complete_gradient()
        if record.segment is None or not self.requires_grad:
            self.in_pytorch().retain_grad()
        elif record.gradients is None:
            record.gradients = []
            # While the segment is open, a write in place would move this to a later step.
            if record.segment.is_open:
                record.segment.retained.append(self)
            else:
                self.observe_gradient()

    def observe_gradient(self) -> None:
        """Have each backward pass leave this step's gradient in `record.gradients`."""
        assert self.record.gradients is not None
        taps.register(self.tap().observers, self.record.gradients.append)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        self.record.require_complete_gradient()
        if self.record.segment is None:
            return self.in_pytorch().register_hook(hook)
        if not self.requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        return taps.register(self.tap().hooks, hook)

    # These change the tensor in place, without writing to its memory.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        segment = self.record.segment
        recorder = this_thread.recorder
        if recorder is None or segment is not recorder.segment or value.shape != self.shape:
            self.in_pytorch().data = in_pytorch(value)
            self._take_layout_of(self.in_pytorch())
            return
        # Views of the old memory keep the old values, and the history stays as it was.
        self.record.cell = Cell(segment.tape.memory.read(self.record.cell))
        with torch.no_grad():
            self.copy_(value)

    def detach_(self) -> Self:
        segment = self.record.segment
        if segment is None or not self._is_recording:
            self.record.become(self.value())
        else:
            self.record.cell = detached(segment.tape, self.record.cell)
        return self

    def _change_view(self, name: str, *args: Any, **kwargs: Any) -> Self:
        """Carry out a method such as `squeeze_`, by taking the view and becoming it."""
        view = getattr(self, name)(*args, **kwargs)
        if isinstance(view, Activation):
            self.record = copy.copy(view.record)
        else:
            self.record.become(view)
        self._take_layout_of(view)
        return self

    squeeze_ = partialmethod(_change_view, "squeeze")
    unsqueeze_ = partialmethod(_change_view, "unsqueeze")
    transpose_ = partialmethod(_change_view, "transpose")
    swapaxes_ = swapdims_ = transpose_
    t_ = partialmethod(_change_view, "t")

    def _take_layout_of(self, other: torch.Tensor) -> None:
        with torch_private.without_torch_function():
            layout = TensorLayout.of(other)
            offset = int(other.storage_offset())
            blank = torch_private.without_data(Activation, layout, other.device, offset)
            _Tensor.data.__set__(self, blank)

    def as_subclass(self, cls: Any) -> Any:
        """Ignore the subclass while recording. The outputs come back in that of the image."""
        return self if self._is_recording else self.in_pytorch().as_subclass(cls)

    # These read the values.

    def _read(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the real tensor, computing it first."""
        with torch_private.plain_pytorch():
            tensor = self.value() if self._is_recording else self.in_pytorch()
            return getattr(tensor, name)(*args, **kwargs)

    tolist = partialmethod(_read, "tolist")
    numpy = partialmethod(_read, "numpy")
    __array__ = partialmethod(_read, "__array__")
    __repr__ = partialmethod(_read, "__repr__")  # type: ignore[assignment]
    __format__ = partialmethod(_read, "__format__")
    __reduce_ex__ = partialmethod(_read, "__reduce_ex__")

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()


def in_pytorch(value: Any) -> Any:
    """An activation as an ordinary tensor with its history, and anything else as it is."""
    return value.in_pytorch() if isinstance(value, Activation) else value


def _value(value: Any) -> Any:
    return value.value() if isinstance(value, Activation) else value


def _retaining(x: Any) -> Any:
    """What `backward(inputs=...)` must be given, to leave a gradient in `x.grad`."""
    if not isinstance(x, Activation):
        return x
    x.retain_grad()
    segment = x.record.segment
    if segment is not None and segment.is_open:
        segment.cut()
    return segment.junction.anchor if segment and segment.junction else x.in_pytorch()


def _gradients(outputs: Any, inputs: Sequence[Any], **options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`, where an input may lie inside a segment."""
    recorder = this_thread.recorder
    if recorder is not None and recorder.segment.backward_pass is not None:
        raise JaxsegError(
            "SpatialParallel cannot run autograd inside a hook or a backward method. Call "
            "torch.autograd.grad in the backward method's own body, or use torch.utils.checkpoint."
        )
    outputs = mapped(in_pytorch, outputs)
    # Autograd cannot see an activation. It is asked for the segment's anchor in its place, which
    # makes it run the segment's backward pass, and an observer collects the gradient there.
    observed: dict[int, list[torch.Tensor]] = {}
    asked = list(inputs)
    handles = []
    for position, x in enumerate(inputs):
        if not isinstance(x, Activation):
            continue
        x.record.require_complete_gradient()
        segment = x.record.segment
        if segment is not None and segment.junction is not None and x.requires_grad:
            handles.append(
                taps.register(x.tap().observers, observed.setdefault(position, []).append)
            )
            asked[position] = segment.junction.anchor
    lenient = {**options, "allow_unused": True, "materialize_grads": False}
    try:
        gradients = list(
            torch.autograd.grad(outputs, mapped(in_pytorch, asked), **mapped(in_pytorch, lenient))
        )
    finally:
        for handle in handles:
            handle.remove()
    for position, step_gradients in observed.items():
        # An observer is called once in a backward pass, or never if no gradient reaches it.
        gradients[position] = in_pytorch(step_gradients[0]) if step_gradients else None
    if options.get("materialize_grads"):
        pairs = zip(gradients, inputs, strict=True)
        return tuple(torch.zeros_like(x) if gradient is None else gradient for gradient, x in pairs)
    if not options.get("allow_unused") and any(gradient is None for gradient in gradients):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    return tuple(gradients)
