"""Every private detail of PyTorch that recording a call relies on.

tests/converters/parallel fails if one of them moves.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.autograd.function import FunctionMeta
from torch.utils._python_dispatch import TorchDispatchMode

without_torch_function = torch._C.DisableTorchFunction
storage_key = torch._C._storage_id  # type: ignore[attr-defined]
has_storage = torch._C._has_storage
backward_pass_id = torch._C._current_graph_task_id
_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")


class DispatchMode(TorchDispatchMode):
    """Sees each ATen op that this thread calls."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Leave the compiler alone. The wrapper turns it off once, and not for each op."""
        return False

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function with autograd out of the way, and this mode in its place.

        The mode then sees `conv2d` or `linear` as such, after autocast has cast the arguments.
        """
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Ordinary tensors with autograd, even from inside `DispatchMode.call`, and no recording."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    if not torch.is_inference_mode_enabled():
        for name in _AUTOGRAD_KEYS:
            excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), without_torch_function():
        yield


def without_data(
    kind: type[torch.Tensor], like: Any, device: torch.device, offset: int = 0
) -> torch.Tensor:
    """A tensor of a subclass with the shape, strides and type of `like`, and no memory."""
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.strides, offset, dtype=like.dtype, device=device
    )
    # A compiled extension that asks for the memory then gets an error, and not a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def composite(op: Any) -> Callable[..., Any] | None:
    """PyTorch's own definition of an op, if it defines it by other ops."""
    return op.decompose if op._can_decompose() else None


def autocast_depth() -> int:
    """How many `autocast` blocks this thread is in, those that switch it off included."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def version(tensor: torch.Tensor) -> int:
    """A number that grows with each write to a tensor."""
    with without_torch_function():
        return 0 if tensor.is_inference() else tensor._version


def is_transformed() -> bool:
    """Whether this thread is inside one of `torch.func`'s transforms, or forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_graph_retained() -> bool:
    """Whether the backward pass that is running was given `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def spare_hooks_from_none(leaf: torch.Tensor) -> None:
    """Autograd calls a leaf's hooks with None if a Function gives it no gradient. Stop that."""
    for key, hook in (leaf._backward_hooks or {}).items():
        if not isinstance(hook, _UnlessNone):
            leaf._backward_hooks[key] = _UnlessNone(hook)  # type: ignore[index]


class _UnlessNone:
    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        self.hook = hook

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else self.hook(gradient)


def share_members(wrapper: torch.nn.Module, module: torch.nn.Module) -> None:
    """Give `wrapper` the module's own tables of parameters, buffers, children and load hooks."""
    members = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
    for name in (*members, "_load_state_dict_post_hooks"):
        vars(wrapper)[name] = vars(module)[name]


def set_children(module: torch.nn.Module, children: dict[str, Any]) -> None:
    vars(module)["_modules"] = children


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def intercept_functional_calls(replace: Callable[[Any], Any]) -> None:
    """From now on, `functional_call` works on `replace(module)`. It refuses any `DataParallel`."""
    original = torch.nn.utils.stateless._functional_call

    @wraps(original)
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        return original(replace(module), *args, **kwargs)

    torch.nn.utils.stateless._functional_call = call


def intercept_functions(replace: Callable[[Any, str, Any], Any]) -> None:
    """From now on, `Function.apply` looks up its class's attributes through `replace`.

    It is given the class, the name and the usual value. `apply` itself cannot be replaced, because
    models keep it under other names. It looks up `FIRST_LOOKUP` before it turns autograd off.
    """

    def look_up(function: Any, name: str) -> Any:
        return replace(function, name, type.__getattribute__(function, name))

    FunctionMeta.__getattribute__ = look_up  # type: ignore[method-assign]


FIRST_LOOKUP = "_backward_cls"

# This takes a checkpoint's function and arguments. It gives a context to call the function in, or
# None to leave the call to PyTorch.
AroundCheckpoint = Callable[[Any, Any, Any], AbstractContextManager[Any] | None]


def intercept_checkpoints(around: AroundCheckpoint) -> None:
    """From now on, `checkpoint(use_reentrant=False)` asks `around` how to call its function."""
    names = (f"_checkpoint_without_reentrant_generator{end}" for end in ("_impl", ""))
    name = next(name for name in names if hasattr(torch.utils.checkpoint, name))
    original = getattr(torch.utils.checkpoint, name)

    def inside(context: AbstractContextManager[Any]) -> Iterator[None]:
        with context:
            yield

    @wraps(original)
    def start(*args: Any, **kwargs: Any) -> Any:
        # Releases differ in how they pass these on, but not in what `checkpoint` calls them.
        caller = sys._getframe(1).f_locals
        context = around(caller.get("function"), caller.get("args"), caller.get("kwargs"))
        return original(*args, **kwargs) if context is None else inside(context)

    setattr(torch.utils.checkpoint, name, start)
