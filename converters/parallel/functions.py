"""A model's own `autograd.Function`s and checkpoints, inside a recording.

A Function's `forward` is recorded at once, and its `backward` when the backward pass reaches it.
One that calls a compiled extension, or runs autograd itself, runs whole in PyTorch instead. A
checkpoint is a plain call, since the program recomputes activations in its own way.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from inspect import unwrap
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from jaxseg.aten.schema import Ref
from jaxseg.converters import source_lines
from jaxseg.converters.capture.functionalize import Cell
from jaxseg.converters.parallel import taps, torch_private
from jaxseg.converters.parallel.activation import Activation, in_pytorch, this_thread
from jaxseg.converters.parallel.autograd import OWN_FUNCTIONS
from jaxseg.converters.parallel.recorder import Recorder
from jaxseg.converters.parallel.tape import FUNCTION, TensorLayout, current_line, mapped, tensors_in
from jaxseg.converters.torch_private import has_setup_context


@cache
def intercept() -> None:
    """Route Functions and checkpoints here. A thread that is not recording gets PyTorch's own."""
    torch_private.intercept_functions(_attribute)
    torch_private.intercept_checkpoints(_around_checkpoint)


def _attribute(function: Any, name: str, value: Any) -> Any:
    """What `Function.apply` gets in place of `value`, when it looks up the attribute `name`."""
    recorder = this_thread.recorder
    if recorder is None or function in OWN_FUNCTIONS:
        return value
    if name == torch_private.FIRST_LOOKUP:
        recorder.applying = function, torch.is_grad_enabled()
    elif name == "forward" and recorder.applying and recorder.applying[0] is function:
        return wraps(value)(partial(_forward, recorder, value))
    elif name == "setup_context" and value is not _DEFAULT_SETUP:
        return partial(_set_up_unless_recorded, value)
    return value


_DEFAULT_SETUP = torch.autograd.Function.setup_context


def _set_up_unless_recorded(set_up: Any, context: Any, inputs: Any, output: Any) -> None:
    """Skip PyTorch's call of `setup_context` where `_recorded` has made its own."""
    if isinstance(context, _Context) or Activation not in map(type, tensors_in([output])):
        set_up(context, inputs, output)


def _forward(recorder: Recorder, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """What `apply` calls in the place of a Function's `forward`, with autograd off."""
    assert recorder.applying is not None
    function, had_grad = recorder.applying
    recorder.applying = None
    inputs = args if has_setup_context(function) else args[1:]
    if issubclass(function, CheckpointFunction):
        return _reentrant_checkpoint(recorder, had_grad, *inputs)
    if not recorder.concerns(tensors_in(inputs)):
        with recorder.paused():
            return forward(*args, **kwargs)
    if not _runs_autograd(function):
        try:
            return _recorded(recorder, function, forward, had_grad, inputs, kwargs)
        except RuntimeError as error:
            if "data pointer" not in str(error):  # It calls a compiled extension.
                raise
    recorder.segment.handler.notice_whole(function.__name__, source_lines.of_function(forward))
    with recorder.paused(), torch.set_grad_enabled(had_grad):
        outputs = function.apply(*mapped(in_pytorch, inputs), **kwargs)
    return mapped(partial(_as_activation, recorder), outputs)


def _runs_autograd(function: Any) -> bool:
    """Whether its `backward` builds a graph of its own, as a home-made checkpoint's does."""
    code = getattr(unwrap(function.backward), "__code__", None)
    return code is not None and not {"enable_grad", "set_grad_enabled"}.isdisjoint(code.co_names)


def _as_activation(recorder: Recorder, value: Any) -> Any:
    """A new activation for a tensor. `apply` would replace the history of any other result."""
    if not isinstance(value, torch.Tensor):
        return value
    with torch_private.without_torch_function():
        number = recorder.dispatcher.step_of(value)
        layout = TensorLayout.of(torch.empty(value.shape, dtype=value.dtype, device="meta"))
        return Activation.of(recorder.segment, Cell(Ref(number)), layout, value.device)


def _recorded(
    recorder: Recorder, function: Any, forward: Any, had_grad: bool, inputs: Any, kwargs: Any
) -> Any:
    """Record a Function's `forward`, and leave its `backward` in a tap on the results."""
    had_grad = had_grad and recorder.segment.backward_pass is None
    needs_grad = tuple(had_grad and torch.is_tensor(x) and x.requires_grad for x in inputs)
    context = _Context(function, needs_grad)
    if has_setup_context(function):
        outputs = forward(*inputs, **kwargs)
        function.setup_context(context, inputs, outputs)
    else:
        outputs = forward(context, *inputs, **kwargs)

    output_list = list(outputs) if isinstance(outputs, tuple) else [outputs]
    positions = [
        i for i, y in enumerate(output_list) if any(needs_grad) and context.is_differentiable(y)
    ]
    results = [
        _as_activation(recorder, y.detach() if torch.is_tensor(y) else y) for y in output_list
    ]
    if positions:
        needing_grad = [x for x, is_needed in zip(inputs, needs_grad, strict=True) if is_needed]
        joined = _joined([results[position] for position in positions])
        context.describe(needing_grad, output_list, positions)
        result = _with_backward(recorder, joined, needing_grad, context.gradients)
        with torch.enable_grad():
            for position, y in zip(positions, context.separated(result), strict=True):
                y.record.grad_fn = context
                results[position] = y
                if any(output_list[position] is x for x in context.dirty):
                    output_list[position].copy_(y)
        context.saved_tensors = mapped(partial(_saved, recorder), context.saved_tensors)
        context.dirty = ()
    return tuple(results) if isinstance(outputs, tuple) else results[0]


def _saved(recorder: Recorder, value: Any) -> Any:
    """A value as the backward pass will read it. See `Activation.saved`."""
    is_of_segment = type(value) is Activation and value.record.segment is recorder.segment
    return value.saved() if is_of_segment else value


def _with_backward(recorder: Recorder, y: Any, inputs: Sequence[Any], backward: Any) -> Activation:
    """An activation with the value of `y`, whose gradient goes to `inputs` as `backward` says."""
    with torch_private.without_torch_function():
        sources = tuple(map(recorder.dispatcher.step_of, (y, *inputs)))
        value = recorder.segment.tape.add(FUNCTION, sources, True, current_line())
        result = Activation.of(recorder.segment, Cell(value), y.record.layout, y.device)
    result.tap().backward = backward
    return result


def _are_alike(shapes: Sequence[Any]) -> bool:
    """Whether tensors differ only in their channels, along which joining keeps them split."""
    return all(len(shape) > 1 for shape in shapes) and len({(s[0], s[2:]) for s in shapes}) == 1


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A Function's outputs as one tensor, because a program takes its gradient at one step."""
    if len(tensors) == 1:
        return tensors[0]
    if _are_alike([y.shape for y in tensors]):
        return torch.cat(list(tensors), 1)
    return torch.cat([y.reshape(-1) for y in tensors])


class _Context:
    """Stands for a Function's `ctx`, which is also its results' `grad_fn`."""

    def __init__(self, function: Any, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.dirty: tuple[Any, ...] = ()
        self._function = function
        self._non_differentiable: list[int] = []
        self._hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        return self.saved_tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._non_differentiable = list(map(id, tensors))

    def set_materialize_grads(self, *_: Any) -> None:
        """Do nothing. A missing gradient always comes as zeros, which any `backward` takes."""

    save_for_forward = set_materialize_grads

    def name(self) -> str:
        return f"{self._function.__name__}Backward"

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Add a hook on the gradients. A module's full backward hooks come this way."""
        return taps.register(self._hooks, hook)

    def is_differentiable(self, y: Any) -> bool:
        return (
            torch.is_tensor(y) and y.is_floating_point() and id(y) not in self._non_differentiable
        )

    def describe(
        self, needing_grad: Sequence[Any], outputs: Sequence[Any], positions: list[int]
    ) -> None:
        """Note the inputs that need a gradient, and the positions of the outputs that give one."""
        self._inputs = list(map(TensorLayout.of, needing_grad))
        self._outputs = [
            (TensorLayout.of(y), y.device) if torch.is_tensor(y) else None for y in outputs
        ]
        self._positions = positions

    def separated(self, joined: torch.Tensor) -> list[Any]:
        """The reverse of `_joined`."""
        layouts = [self._outputs[position][0] for position in self._positions]  # type: ignore[index]
        if len(layouts) == 1:
            return [joined]
        if _are_alike([layout.shape for layout in layouts]):
            parts = joined.split([layout.shape[1] for layout in layouts], 1)
        else:
            parts = joined.split([torch.Size(layout.shape).numel() for layout in layouts])
        pairs = zip(parts, layouts, strict=True)
        return [part.reshape(layout.shape).to(layout.dtype, copy=True) for part, layout in pairs]

    def gradients(self, joined: torch.Tensor) -> list[torch.Tensor | None]:
        """Run the Function's `backward`, given the gradient of its joined outputs.

        Returns a gradient for each input that needs one.
        """
        parts = dict(zip(self._positions, self.separated(joined), strict=True))
        grad_outputs = tuple(
            parts[position] if position in parts else _zeros(output)
            for position, output in enumerate(self._outputs)
        )
        gradients = self._function.backward(self, *grad_outputs)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        for hook in list(self._hooks.values()):
            changed = hook(gradients, grad_outputs)
            gradients = gradients if changed is None else changed
        needed = [gradients[i] for i, is_needed in enumerate(self.needs_input_grad) if is_needed]
        return [
            None if gradient is None else gradient.sum_to_size(layout.shape).to(layout.dtype)
            for gradient, layout in zip(needed, self._inputs, strict=True)
        ]


def _zeros(output: tuple[TensorLayout, torch.device] | None) -> torch.Tensor | None:
    if output is None:
        return None
    layout, device = output
    return torch.zeros(layout.shape, dtype=layout.dtype, device=device)


def _reentrant_checkpoint(
    recorder: Recorder, had_grad: bool, function: Any, _: bool, *args: Any
) -> Any:
    """Stand in for `CheckpointFunction.forward`, and record the function as a plain call."""
    # PyTorch gives such a call no gradient at all, unless one of its inputs needs one.
    has_gradient = had_grad and any(x.requires_grad for x in tensors_in(args))
    with torch.set_grad_enabled(has_gradient), _checkpointed(recorder, function, args, {}):
        outputs = function(*args)
    return mapped(partial(_as_activation, recorder), outputs)


def _around_checkpoint(function: Any, args: Any, kwargs: Any) -> Any:
    recorder = this_thread.recorder
    if recorder is None or function is None:
        return None
    return _checkpointed(recorder, function, args, kwargs)


@contextmanager
def _checkpointed(recorder: Recorder, function: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """Have the backward pass repeat a call as PyTorch would, for its updates of running means."""
    segment = recorder.segment
    first_step = len(segment.tape.steps)
    random_state = torch.get_rng_state()
    device_type = segment.home.type
    autocast = (
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    )
    yield
    if not torch.is_grad_enabled() or recorder.segment.backward_pass is not None:
        return
    args, kwargs = mapped(partial(_saved, recorder), (args, kwargs))

    def again() -> None:
        with ExitStack() as contexts:
            contexts.enter_context(torch.random.fork_rng(devices=[]))
            torch.set_rng_state(random_state)
            if autocast is not None:
                contexts.enter_context(torch.autocast(device_type, autocast))
            function(*args, **kwargs)

    steps = range(
        first_step if recorder.segment is segment else 0, len(recorder.segment.tape.steps)
    )
    recorder.segment.repeats.append(taps.Repeat(steps, again))
