"""Recording what a model tells autograd, which `torch.export` would leave out of the graph.

That is a `Function`'s own backward, hooks on tensors, checkpoints, and writes through `.data`.

A backward pass is recorded by running it during the forward pass, on a stand-in for the gradient.
For `y = MyFunction.apply(x)`, the graph gets:

    y = <the ops of MyFunction.forward>
    g = cotangent(y)
    dx = <the ops of MyFunction.backward, on g>
    y = with_gradient(y, g, [x], [dx])

The interpreter later runs the nodes that depend on `g` in the backward pass alone.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from jaxseg.converters import nested, source_lines, torch_private
from jaxseg.converters.capture import custom_ops
from jaxseg.converters.isolation.threads import replaced_here
from jaxseg.converters.torch_private import tree_leaves, tree_map

# These match the names of functions that draw random numbers, and that may write to a buffer.
_RANDOM = re.compile(r"dropout|^rand|bernoulli|^normal|^uniform|rrelu|multinomial")
_UPDATING = re.compile(r"batch_norm|instance_norm|[^_]_$|^__i\w+__$|^__set")
# A backward pass that calls one of these is not a formula that a graph can hold.
_NOT_RECORDABLE = re.compile(
    r"item|tolist|numpy|grad|backward|__(bool|float|int|format|repr|array)__"
)


class _NotAFormula(Exception):
    """A backward pass reads values in Python, or runs autograd itself."""


class _Unknown:
    """Stands for a gradient that is not at hand. Any use of it raises an error."""


@dataclass
class _Checkpoint:
    """A checkpointed call, which the backward pass repeats, so that it updates its buffers twice.

    Attributes:
        repeat: Makes the call again.
        drawn: The results of its random ops, in order.
        may_update: Whether it called an op that may write to a buffer.
    """

    repeat: Callable[[], Any]
    drawn: list[Any] = field(default_factory=list)
    may_update: bool = False


class _SavedForBackward(SimpleNamespace):
    """Stands for a Function's `ctx`."""

    _saved: Sequence[Any] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self._saved = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        # Copies, so that a backward pass that writes to them leaves the forward pass alone.
        return tuple(None if tensor is None else tensor.clone() for tensor in self._saved)

    saved_variables = saved_tensors

    def mark_dirty(self, *_: Any) -> None:
        """Do nothing, because the graph has the write already."""

    mark_non_differentiable = set_materialize_grads = save_for_forward = mark_dirty


class AutogradRecorder(TorchFunctionMode):
    """Runs a module's forward pass under export, and leaves its gradients' code in the graph.

    Attributes:
        unfollowed: The backward passes and hooks that could not be recorded, with their lines.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.unfollowed = [
            f"the backward hook at {source_lines.of_function(hook)}"
            for submodule in module.modules()
            for hook in torch_private.backward_hooks(submodule)["legacy"]
        ]
        self._hooks = {n: torch_private.gradient_hooks(p) for n, p in module.named_parameters()}
        # For each tensor's id, this has the tensor itself, so that the id is not reused, and the
        # tensor that now stands for it, such as the same value with a hook's gradient attached.
        self._replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._read: set[int] = set()
        self._data_aliases: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._checkpoints: list[_Checkpoint] = []
        self._open_checkpoints: list[_Checkpoint] = []
        self._repeating: Iterator[Any] | None = None
        self._in_backward = False
        self._grad_enabled = True

    def run(self, call: Callable[[], Any]) -> Any:
        """Call the module with its Functions, hooks and checkpoints intercepted."""
        before = list(_state_tensors(self.module))
        with ExitStack() as undo:
            for function in _function_classes(torch.autograd.Function):
                is_checkpoint = issubclass(function, CheckpointFunction)
                follow = self._reentrant_checkpoint if is_checkpoint else self._record_function
                forward = partial(
                    self._with_callers_grad_mode, partial(follow, function, function.forward)
                )
                undo.enter_context(replaced_here(function, "forward", forward))
            undo.enter_context(torch_private.plain_checkpoints(self._checkpoint))
            for submodule in self.module.modules():
                self._follow_backward_hooks(submodule, undo)
            undo.enter_context(self)
            for name, parameter in self.module.named_parameters():
                for hook in reversed(self._hooks.get(name, ())):
                    self._record_hook(parameter, hook)
            outputs = call()
            self._repeat_checkpoints()
            self._keep_assigned(before)
        tensors = {name: self.current(y) for name, y in nested.tensors(outputs).items()}
        return nested.filled(nested.emptied(outputs), tensors)

    def _follow_backward_hooks(self, submodule: torch.nn.Module, undo: ExitStack) -> None:
        """Record a submodule's backward hooks, as hooks on its input and its output.

        That works only where it has just one of each.
        """
        hooks = torch_private.backward_hooks(submodule)

        def hooked(x: Any, side: str, *rest: Any) -> Any:
            for hook in reversed(hooks[side]):
                what = f"the backward hook at {source_lines.of_function(hook)}"
                if _is_float_tensor(x):
                    x = self._with_backward(
                        x, [x], partial(_call_module_hook, hook, submodule, rest), what
                    )
                else:
                    self.unfollowed.append(what)
            return x

        def before(_: Any, args: tuple[Any, ...]) -> Any:
            # Such a hook is also given the output's gradient. One that reads it is not followed.
            x = hooked(args[0] if len(args) == 1 else args, "input", _Unknown())
            return (x,) if len(args) == 1 else args

        if hooks["input"]:
            undo.enter_context(submodule.register_forward_pre_hook(before))
        if hooks["output"]:
            undo.enter_context(
                submodule.register_forward_hook(lambda _, __, y: hooked(y, "output"))
            )

    def _keep_assigned(self, before: Sequence[tuple[dict[str, Any], str, torch.Tensor]]) -> None:
        """Turn `self.mean = 0.9 * self.mean + ...` into a write to the tensor that was there."""
        read = self._read | set(map(id, self.module.buffers()))
        for table, name, old in before:
            new = table.get(name)
            table[name] = old
            if new is old or not isinstance(new, torch.Tensor) or new.dim() != old.dim():
                continue
            is_alike = all(map(statically_known_true, map(operator.eq, new.shape, old.shape)))
            # A plain tensor that was never read holds no state. It may be a layer's last output.
            if is_alike and id(old) in read:
                old.detach().copy_(new.detach())

    def current(self, value: Any) -> Any:
        """The tensor that now stands for `value`, or else `value` itself."""
        while id(value) in self._replaced:
            value = self._replaced[id(value)][1]
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        self._read.update(map(id, tree_leaves((args, kwargs))))
        if self._replaced:
            args, kwargs = tree_map(self.current, (args, kwargs))
        if self._in_backward and _NOT_RECORDABLE.fullmatch(name):
            raise _NotAFormula
        if func is torch_private.SET_GRAD_ENABLED:
            self._grad_enabled = args[0]
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            self._data_aliases.append((args[0], args[0].detach()))
            return self._data_aliases[-1][1]
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._set_data(*args)
        if func is torch.Tensor.register_hook:
            with self:
                self._record_hook(*args)
            return SimpleNamespace(remove=lambda: None)
        is_random = bool(_RANDOM.search(name))
        # A repeated checkpoint draws the same random numbers as the first time.
        result = next(self._repeating) if is_random and self._repeating else func(*args, **kwargs)
        for checkpoint in self._open_checkpoints:
            checkpoint.may_update |= bool(_UPDATING.search(name))
            if is_random:
                checkpoint.drawn.append(result)
        return result

    def _set_data(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """`tensor.data = value`, after which what `.data` gave before keeps the old values."""
        for owner, alias in self._data_aliases:
            if owner is tensor and id(alias) not in self._replaced:
                self._replaced[id(alias)] = alias, alias.clone()
        tensor.detach().copy_(self.current(value).detach())

    def _with_callers_grad_mode(
        self, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run a Function's `forward` with autograd as its caller had it, and not switched off."""
        torch_private.set_grad_enabled_unseen(self._grad_enabled)
        try:
            return tree_map(self.current, forward(*args, **kwargs))
        finally:
            torch_private.set_grad_enabled_unseen(False)

    def _record_function(self, function: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a custom `Function`'s `forward`, and record its `backward`."""
        has_setup_context = torch_private.has_setup_context(function)
        inputs = args if has_setup_context else args[1:]
        context = _SavedForBackward(needs_input_grad=tuple(map(_is_float_tensor, inputs)))
        outputs = (
            forward(*inputs, **kwargs) if has_setup_context else forward(context, *inputs, **kwargs)
        )
        if has_setup_context:
            function.setup_context(context, inputs, outputs)
        output_tuple = outputs if isinstance(outputs, tuple) else (outputs,)
        floats = [output for output in output_tuple if _is_float_tensor(output)]
        if self._in_backward or not self._grad_enabled or not floats:
            return outputs

        def backward(cotangent: torch.Tensor) -> Any:
            if len(floats) > 1:
                raise _NotAFormula
            return function.backward(
                context, *(cotangent if y is floats[0] else None for y in output_tuple)
            )

        what = f"{function.__name__}.backward at {source_lines.of_function(function.backward)}"
        result = self._with_backward(floats[0], inputs, backward, what)
        output_tuple = tuple(result if output is floats[0] else output for output in output_tuple)
        return output_tuple if isinstance(outputs, tuple) else output_tuple[0]

    def _record_hook(self, tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
        """Record a hook on a tensor. Later uses of the tensor then get the hooked value."""
        tensor = self.current(tensor)
        what = f"the hook at {source_lines.of_function(hook)}"
        result = self._with_backward(tensor, [tensor], hook, what)
        if result is not tensor:
            self._replaced[id(tensor)] = tensor, result

    def _with_backward(
        self, y: torch.Tensor, inputs: Sequence[Any], backward: Callable[..., Any], what: str
    ) -> torch.Tensor:
        """`y` with the gradients that `backward` gives, or as it is if they cannot be recorded.

        `what` names the backward pass and its line, for the message in that case.
        """
        cotangent = custom_ops.cotangent(y)
        self._in_backward = True
        try:
            # A copy, because export renames a tensor that an op gives back as it is.
            gradients = backward(cotangent.clone())
        except Exception:  # The model's own code may raise anything.
            self.unfollowed.append(what)
            return y
        finally:
            self._in_backward = False
        if gradients is None and inputs[0] is y:
            return y
        gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
        pairs = [(x, g) for x, g in zip(inputs, gradients, strict=False) if _is_float_tensor(x)]
        pairs = [(x, g.sum_to_size(x.shape)) for x, g in pairs if g is not None]
        sources = [x for x, _ in pairs]
        input_gradients = [g for _, g in pairs]
        return custom_ops.with_gradient(y, cotangent, sources, input_gradients)

    def _reentrant_checkpoint(
        self, kind: Any, forward: Any, context: Any, function: Any, keep_random: bool, *args: Any
    ) -> Any:
        """Stand in for `CheckpointFunction.forward`, and run the function with autograd on."""
        # PyTorch gives such a call no gradient at all, unless one of its inputs needs one.
        if not any(torch.is_tensor(arg) and arg.requires_grad for arg in args):
            return tree_map(lambda y: y.detach() if torch.is_tensor(y) else y, function(*args))
        with self._checkpoint(partial(function, *args)):
            return function(*args)

    @contextmanager
    def _checkpoint(self, repeat: Callable[[], Any]) -> Iterator[None]:
        """Watch a checkpointed call, and note it if repeating it could change a buffer."""
        checkpoint = _Checkpoint(repeat)
        self._open_checkpoints.append(checkpoint)
        try:
            yield
        finally:
            self._open_checkpoints.pop()
        is_training = any(p.training for p in self.module.modules())
        if self._grad_enabled and is_training and checkpoint.may_update:
            self._checkpoints.append(checkpoint)

    def _repeat_checkpoints(self) -> None:
        """Repeat the checkpointed calls, the last first, as the backward pass does.

        Only their writes will stay in the graph.
        """
        pending = [c for c in self._checkpoints if next(self.module.buffers(), None) is not None]
        for checkpoint in reversed(pending):
            self._repeating = iter(checkpoint.drawn)
            checkpoint.repeat()
        self._repeating = None


def _call_module_hook(
    hook: Any, submodule: torch.nn.Module, rest: Any, cotangent: torch.Tensor
) -> Any:
    return hook(submodule, (cotangent,), *rest)


def _state_tensors(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    """Each buffer and plain tensor, with its name and the dict that holds it."""
    for submodule in module.modules():
        for table in (torch_private.buffer_table(submodule), vars(submodule)):
            for name, value in table.items():
                if isinstance(value, torch.Tensor) and value.is_leaf and not value.requires_grad:
                    yield table, name, value


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _function_classes(base: Any) -> list[Any]:
    """The Functions that models define, and the one behind a reentrant checkpoint."""
    classes: dict[Any, None] = {}
    for function in base.__subclasses__():
        is_pytorchs = function.__module__.partition(".")[0] == "torch"
        if function is CheckpointFunction or not is_pytorchs:
            classes[function] = None
        classes |= dict.fromkeys(_function_classes(function))
    # Subclasses come first, so that each is given its parent's `forward` before that is replaced.
    return sorted(classes, key=lambda function: -len(function.__mro__))
