"""Deciding, for each PyTorch function that a model calls, whether to record it or let it run.

A function is recorded if it is given an activation or an image, or if it is a convolution. The
rest, such as work on weights alone, simply runs in PyTorch.
"""

import enum
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from jaxseg.converters.compat import swin_ops
from jaxseg.converters.parallel.activation import METADATA, Activation, in_pytorch, this_thread
from jaxseg.converters.parallel.dispatch import Dispatcher
from jaxseg.converters.parallel.segment import Segment
from jaxseg.converters.parallel.tape import mapped, tensors_in
from jaxseg.converters.torch_private import ignoring_subclasses


class _Kind(enum.Enum):
    """What a PyTorch function does, as far as that decides whether it is recorded."""

    ATTRIBUTE = "gets an attribute of a tensor"
    HISTORY = "asks what autograd knows of a tensor"
    OUTSIDE = "takes a tensor out of PyTorch's ops, or runs autograd"
    IN_PLACE = "writes to its first argument"
    CONVOLUTION = "starts a recording, whatever its input"
    FACTORY = "makes a tensor that may be as large as an activation"
    OP = "any other"


_OUTSIDE = re.compile(
    r"__(set|delete|array|array_wrap|repr|format|deepcopy|reduce_ex|setstate|dlpack\w*|hash)__"
    r"|numpy|tolist|data_ptr|\w*storage|register_\w*hook|retain_grad|backward|grad"
    r"|(requires_grad|detach|share_memory|apply|map|set|resize|resize_as|as_strided)_"
)
_IN_PLACE = re.compile(r"\w*[^_]_|__i(add|sub|mul|\w*div|mod|pow|and|or|xor|\wshift)__|__setitem__")
_Tensor: Any = torch.Tensor
_HISTORY = {getattr(_Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")}
_CONVOLUTIONS = {torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d}
_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full}


@lru_cache(maxsize=2048)
def _kind_of(function: Any) -> _Kind:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return _Kind.HISTORY if function in _HISTORY else _Kind.ATTRIBUTE
    if function in _CONVOLUTIONS:
        return _Kind.CONVOLUTION
    if function in _FACTORIES:
        return _Kind.FACTORY
    if _OUTSIDE.fullmatch(name):
        return _Kind.OUTSIDE
    return _Kind.IN_PLACE if _IN_PLACE.fullmatch(name) else _Kind.OP


class Recorder(TorchFunctionMode):
    """Follows one thread through one call, or through the model's own part of a backward pass.

    Attributes:
        applying: The `autograd.Function` that is about to run, and whether autograd was on.
    """

    def __init__(self, segment: Segment) -> None:
        super().__init__()
        self.dispatcher = Dispatcher(segment)
        self.applying: tuple[Any, bool] | None = None
        self._has_cuda = torch.cuda.is_available()

    @property
    def segment(self) -> Segment:
        return self.dispatcher.segment

    @contextmanager
    def recording(self) -> Iterator[None]:
        # TorchScript's optimiser would take an activation for a tensor that needs no gradient.
        with _set_recorder(self), self, torch.jit.optimized_execution(False):
            yield

    def paused(self) -> Any:
        """A context in which everything runs in PyTorch."""
        return _set_recorder(None)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Record a function, or run it in PyTorch. Every call of a PyTorch function comes here."""
        kwargs = kwargs or {}
        if function in METADATA:
            with ignoring_subclasses():
                return function(*args, **kwargs)
        kind = _kind_of(function)
        if not self._has_cuda and (function in (_Tensor.cuda, _Tensor.to) or "device" in kwargs):
            function, args, kwargs = self._without_cuda(function, args, kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        if this_thread.recorder is not self or kind is _Kind.OUTSIDE:
            return self._outside(function, args, kwargs, tensors)
        if any(map(self.dispatcher.is_foreign, tensors)):
            args, kwargs = mapped(self.dispatcher.taken_in, (args, kwargs))
            tensors = tensors_in([*args, *kwargs.values()])
        if kind is _Kind.CONVOLUTION and not isinstance(tensors[0], Activation):
            return self._convolve(function, args, kwargs, tensors[0])
        if function is _Tensor.__getitem__ and type(args[0]) is Activation and _is_crop(*args):
            return self._crop(*args)
        if self._is_recorded(kind, tensors, kwargs):
            return self.record_call(function, args, kwargs)
        if kind is _Kind.ATTRIBUTE:
            return function(*args)
        return self._in_pytorch(
            function, args, kwargs, tensors, may_write=kind is not _Kind.HISTORY
        )

    def record_call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Record the ATen ops that a function calls."""
        # Autocast would keep a weight's recorded cast, and give it to later calls.
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with ignoring_subclasses():
                if function is swin_ops.call_op:
                    return self.dispatcher.record_window_op(*args)
                return self.dispatcher.call(function, args, kwargs)
        finally:
            torch.set_autocast_cache_enabled(caches_casts)

    def concerns(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether an op on these tensors is recorded."""
        return self._is_recorded(_Kind.OP, tensors, {})

    def _is_recorded(self, kind: _Kind, tensors: Sequence[torch.Tensor], kwargs: Any) -> bool:
        if Activation in map(type, tensors) or kind is _Kind.CONVOLUTION:
            return True
        if kind is _Kind.FACTORY:
            return not kwargs.get("requires_grad")
        if kind in (_Kind.ATTRIBUTE, _Kind.HISTORY):
            return False
        if any(map(self.segment.sources.is_written, tensors)):
            return True
        return kind is _Kind.OP and any(map(self.dispatcher.is_image, tensors))

    def _convolve(self, function: Any, args: Any, kwargs: Any, x: torch.Tensor) -> Any:
        """Record a convolution. Its input counts as an image, even if the model loaded it."""
        if x.dim() == 3 and args:
            return self.__torch_function__(function, (), (x[None], *args[1:]), kwargs)[0]
        self.dispatcher.note_image(x)
        return self.record_call(function, args, kwargs)

    def _crop(self, x: torch.Tensor, index: tuple[Any, ...]) -> torch.Tensor:
        """Record a slice for each axis that has a bound, even one that keeps all of the axis.

        PyTorch skips those, so `y[..., :height]` would be other ops at some sizes than at the rest,
        and those sizes could not share a program.
        """
        has_ellipsis = index[0] is Ellipsis
        slices = index[1:] if has_ellipsis else index
        for axis, part in enumerate(slices, start=-len(slices) if has_ellipsis else 0):
            if not _is_whole(part):
                arguments = (x, axis, part.start or 0, part.stop)
                x = self.record_call(torch.ops.aten.slice.Tensor, arguments, {})
        return x

    def _outside(self, function: Any, args: Any, kwargs: Any, tensors: Sequence[Any]) -> Any:
        """Run a function that is no op, such as `numpy` or `backward`, in PyTorch."""
        is_assignment = function == _Tensor.data.__set__ and this_thread.recorder is self
        # `weight.data = <an activation>` is recorded as a copy, so that the segment is not cut.
        if is_assignment and not isinstance(args[0], Activation) and self.concerns(args[1:]):
            target, value = args
            if (target.shape, target.dtype) == (value.shape, value.dtype):
                self._in_pytorch(function, (target, torch.empty_like(target)), {}, [target])
                with torch.no_grad():
                    self.record_call(_Tensor.copy_, args, {})
                return None
        if function not in (torch.autograd.grad, torch.autograd.backward, _Tensor.backward):
            args, kwargs = mapped(in_pytorch, (args, kwargs))
        ordinary = [x for x in tensors_in([*args, *kwargs.values()]) if type(x) is not Activation]
        return self._in_pytorch(function, args, kwargs, ordinary)

    def _in_pytorch(
        self, function: Any, args: Any, kwargs: Any, tensors: Sequence[Any], may_write: bool = True
    ) -> Any:
        """Run a function in PyTorch, after any recorded writes to its tensors have been applied."""
        if any(map(self.segment.sources.is_written, tensors)):
            self.segment.apply_writes()
        sources = self.segment.sources
        if may_write and any(map(sources.is_read, tensors)):
            with sources.changing(tensors):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _without_cuda(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The same call with the image's device in place of "cuda".

        A CPU build of PyTorch can drive GPUs through JAX, and the model's code may still say
        "cuda".
        """

        def at_home(value: Any) -> Any:
            is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return self.segment.home if is_cuda else value

        if function is _Tensor.cuda:
            return _Tensor.to, (args[0], self.segment.home), {}
        return function, mapped(at_home, args), mapped(at_home, kwargs)


def _is_crop(x: Activation, index: Any) -> bool:
    """Whether an index is plain slices with some end, after a leading `...` if it has one."""
    if type(index) is not tuple or not index:
        return False
    slices = index[1:] if index[0] is Ellipsis else index
    if len(slices) > len(x.record.layout.shape) or any(type(s) is not slice for s in slices):
        return False
    is_plain = all(s.step is None and type(s.start) in (int, type(None)) for s in slices)
    return (
        is_plain
        and all(type(s.stop) is int or _is_whole(s) for s in slices)
        and not all(map(_is_whole, slices))
    )


def _is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None


@contextmanager
def _set_recorder(recorder: Recorder | None) -> Iterator[None]:
    """Make this the thread's recorder inside a `with` statement."""
    outer = this_thread.recorder
    this_thread.recorder = recorder
    try:
        yield
    finally:
        this_thread.recorder = outer
