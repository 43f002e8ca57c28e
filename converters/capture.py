"""Capturing one way through a module's code, with `torch.export`, at one size."""

import contextlib
import io
import logging
import math
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from jaxseg.converters import (
    conditions,
    lines,
    markers,
    nested,
    open_sizes,
    reference,
    sizes,
    stand_ins,
    torch_private,
)
from jaxseg.converters.autograd import Following
from jaxseg.converters.conditions import Condition, Recorder
from jaxseg.converters.messages import gist
from jaxseg.converters.outputs import Head
from jaxseg.converters.patches import exportable
from jaxseg.converters.replay import replay
from jaxseg.converters.signature import Signature
from jaxseg.converters.sizes import MOST_TO_RUN
from jaxseg.converters.tensors import PREFIX, TensorTable
from jaxseg.converters.translate import Translation, translate
from jaxseg.errors import JaxsegError
from jaxseg.graph.program import StoredGraph

# Seconds after which a capture with open sizes gives way to one at a fixed size.
_PATIENCE = 300


@dataclass(frozen=True)
class Subject:
    """A module in one mode, with the output to keep.

    Attributes:
        train: None leaves each part of the module in the mode that it has.
        has_backward: Whether a backward pass will follow.
        opened: The globals in which `int` and its like must be replaced. Capture adds to it.
    """

    module: torch.nn.Module
    tensors: TensorTable
    channels: int
    dtype: torch.dtype
    head: Head
    train: bool | None = False
    signature: Signature = reference.ONE_IMAGE
    has_backward: bool = True
    opened: list[dict[str, Any]] = field(default_factory=list)

    def example(self, size: Sequence[int]) -> torch.Tensor:
        return reference.probes(self.channels, size).to(self.dtype)

    def run(self, x: torch.Tensor, gain: float = 1) -> Any:
        """All the module's outputs, with its parameters times `gain`."""
        return reference.run(self.module, x, gain, self.train, self.signature)

    def raises(self, size: Sequence[int]) -> bool:
        """Whether PyTorch is seen to reject a size."""
        if sizes.positions(size) > MOST_TO_RUN:
            return False
        try:
            self.run(self.example(size))
        except Exception:  # The model's own code may raise anything.
            return True
        return False

    def differs(self, translation: Translation, size: Sequence[int]) -> bool:
        """Whether the module gives an answer at a size, and the graph, run in PyTorch, another."""
        x = self.example(size)
        try:
            expected = self.head.kept(self.run(x))
        except Exception:  # The model's own code may raise anything.
            return False
        graph = StoredGraph.from_json(translation.graph, self.tensors.arrays)
        try:
            with torch.no_grad(), reference.seeded():
                tensors = self.tensors.in_torch(self.dtype)
                actual, _ = replay(graph, self.signature.inputs(x), tensors)
        except Exception:  # Where a graph does not hold, it may fail in any op.
            return True
        return not reference.are_close(actual, expected)


@dataclass(frozen=True)
class Capture:
    """What one export found. It holds wherever its conditions do.

    Attributes:
        size: The input that it was made with, as `(batch, *spatial)`.
        translation: The graph, or None if there was an `error`.
        is_rejected: Whether the error is the model's own, and not export's.
        unfollowed: The backward passes and hooks that the graph lacks.
        onlookers: The hooks on tensors that only look at a gradient.
        template: The module's outputs, emptied.
    """

    size: tuple[int, ...]
    conditions: list[Condition]
    recorder: Recorder
    translation: Translation | None = None
    error: Exception | None = None
    is_rejected: bool = False
    unfollowed: Sequence[str] = ()
    onlookers: Sequence[str] = ()
    template: Any = None

    @property
    def guards(self) -> list[str]:
        return conditions.texts(self.conditions)

    @property
    def has_open_sizes(self) -> bool:
        return "width" in self.recorder.names.values()


class _Wrapper(torch.nn.Module):
    def __init__(self, subject: Subject, recorder: Recorder) -> None:
        super().__init__()
        self.add_module(PREFIX, subject.module)
        # Export undoes what `forward` does to a module's attributes, so this holds them apart.
        self.call = _Call(subject, recorder)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call(x)


class _Call:
    """One call of the module under export.

    Attributes:
        template: What the module gave, emptied.
        fields: What the graph will say of its outputs, emptied.
        positions: Where each slot of `fields` is among the results.
    """

    def __init__(self, subject: Subject, recorder: Recorder) -> None:
        self.subject, self.recorder = subject, recorder
        self.following = Following(subject.module, subject.has_backward)
        self.template: Any = None
        self.fields: dict[str, Any] = {}
        self.positions: dict[str, int] = {}

    def __call__(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        subject = self.subject
        self.recorder.name_sizes(x)
        with self.recorder.recording(), open_sizes.OpenSizes():
            call = partial(subject.signature.call, subject.module, self._inputs(x))
            outputs = self.following.run(call)
            fields = subject.head.fields(outputs)
        self.template, self.fields = nested.emptied(outputs), nested.emptied(fields)
        found = nested.tensors(fields)
        distinct = {id(y): y for y in found.values()}
        self.positions = {name: list(distinct).index(id(y)) for name, y in found.items()}
        return tuple(distinct.values())

    def _inputs(self, x: torch.Tensor) -> list[torch.Tensor]:
        signature, size = self.subject.signature, (x.shape[0], *x.shape[2:])
        inputs = [markers.model_input(x, 0, x.shape, x.dtype, True) if 0 in signature.varied else x]
        for other, sample in zip(signature.others, signature.samples, strict=True):
            number, dtype = len(inputs), x.dtype if sample.is_floating_point() else sample.dtype
            shape, is_varied = other.shape_for(size), number in signature.varied
            inputs.append(markers.model_input(x, number, shape, dtype, is_varied))
        return inputs


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Export logs, warns and prints partial graphs. Its errors say all that a user needs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def capture_at(subject: Subject, size: Sequence[int], any_size: bool = True) -> Capture:
    """Capture the path that an input of `(batch, *spatial)` takes."""
    size, recorder = tuple(map(int, size)), Recorder(subject.opened)
    wrapper = _Wrapper(subject, recorder)
    call, translation, failure = wrapper.call, None, None
    try:
        with quietly():
            program = _export(subject, wrapper, size, any_size)
            with recorder.recording():
                translation = translate(
                    program, subject.tensors.name_of, call.fields, call.positions
                )
    except conditions.SizeFixed as fixed:
        subject.opened.append(fixed.namespace)
        return capture_at(subject, size, any_size)
    except Exception as error:  # The model's own code may raise anything.
        failure = error
    with quietly():
        found = conditions.judged(recorder, size, subject.raises)
    is_rejected = failure is not None and _is_rejection(failure, subject, size)
    return Capture(
        size,
        found,
        recorder,
        translation,
        error=failure,
        is_rejected=is_rejected,
        unfollowed=call.following.unfollowed,
        onlookers=call.following.onlookers,
        template=call.template,
    )


def _export(
    subject: Subject, wrapper: _Wrapper, size: Sequence[int], any_size: bool
) -> ExportedProgram:
    """Export undecomposed, with the batch and the spatial sizes left open where they can be."""
    x = torch.empty(size[0], subject.channels, *size[1:], dtype=subject.dtype)
    open_axes = dict.fromkeys([0, *range(2, x.dim() if any_size else 2)], Dim.AUTO)
    deadline = time.monotonic() + (_PATIENCE if any_size else math.inf)

    def check_time(*_: Any) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError("reasoning about sizes took too long")

    with exportable(subject.module, subject.train, subject.dtype) as undo, torch.enable_grad():
        undo.enter_context(reference.seeded())
        undo.enter_context(torch_private.sizes_may_be_one())
        undo.enter_context(torch_private.without_op_cache())
        undo.enter_context(open_sizes.opened(subject.opened))
        for part in subject.module.modules():
            undo.enter_context(part.register_forward_pre_hook(check_time))
        return torch.export.export(wrapper, (x,), dynamic_shapes=(open_axes,), strict=False)


def _is_rejection(error: Exception, subject: Subject, size: Sequence[int]) -> bool:
    if isinstance(error, TimeoutError):
        return False
    if sizes.positions(size) <= MOST_TO_RUN:
        return subject.raises(size)
    # Too large to run, so only the model's own `raise` or `assert` counts.
    last = traceback.extract_tb(error.__traceback__)[-1]
    return lines.is_models(last.filename) and (last.line or "").startswith(("raise", "assert"))


def first_capture(
    subject: Subject, spatial: Sequence[int], batches: Sequence[int] = (2, 1)
) -> Capture:
    """The most general capture that works at a size. Raises JaxsegError if none does.

    At a batch of 1, export cannot tell the batch from a broadcast, so that is best tried last.
    """
    errors = []
    for any_size in (False,) if stand_ins.has_other_windows(subject.module) else (True, False):
        for batch in batches:
            capture = capture_at(subject, (batch, *spatial), any_size)
            if capture.error is None:
                return capture
            if isinstance(capture.error, JaxsegError):
                raise capture.error
            errors.append(capture.error)
            if not capture.is_rejected and not any("batch" in guard for guard in capture.guards):
                break
    line = lines.of_error(errors[-1])
    raise JaxsegError(
        f"torch.export cannot capture this model at {line} ({gist(errors[-1])}). The usual cause "
        "is code that branches on a tensor's values, or calls NumPy. Write it with tensor ops "
        "such as torch.where."
    ) from errors[-1]
