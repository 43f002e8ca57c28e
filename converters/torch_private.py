"""Every private detail of PyTorch that capture relies on. `parallel` has a file of its own.

tests/converters/test_torch_private.py fails if one of them moves.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch.fx.experimental._config as symbolic_config
import torch.utils.checkpoint
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.fx._symbolic_trace import _Patcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.printers import PythonPrinter

from jaxseg.converters.isolation.threads import here_or_elsewhere, replaced_here

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
tree_map = pytree.tree_map
tree_map_only = pytree.tree_map_only
tree_leaves = pytree.tree_leaves
SET_GRAD_ENABLED = torch._C._set_grad_enabled
_SAVED_SIZE = re.compile(r"L\[[^\]]*\](?:\[[^\]]*\])*\.size\(\)\[(\d)\]")


def sizes_may_be_one() -> AbstractContextManager[Any]:
    """Let a symbolic size be 1. Otherwise export assumes that none is, and records no guard."""
    return symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def without_op_cache() -> AbstractContextManager[Any]:
    """Turn off export's cache of ops. With symbolic sizes, a look-up costs more than the op."""
    return torch._dynamo.config.patch(fake_tensor_cache_enabled=False)


def without_solving_for_sizes() -> AbstractContextManager[Any]:
    """Skip export's last step, which solves the guards to suggest ranges for the sizes.

    Capture keeps the guards as they are, and SymPy's solver fails on some ordinary ones.
    """
    from torch.export import _trace  # Slow to import, and not needed for every conversion.

    def freeze(fake_mode: Any, **_: Any) -> None:
        fake_mode.shape_env.frozen = True

    return replaced_here(_trace, "produce_guards_and_solve_constraints", freeze)


def tracing_this_thread_alone() -> AbstractContextManager[Any]:
    """Keep export's tracer to this thread.

    It replaces `nn.Module.__call__`, and would follow other threads' modules too.
    """
    patch_method = _Patcher.patch_method

    def patch(patcher: Any, owner: type, name: str, method: Any, **options: Any) -> None:
        either = here_or_elsewhere(method, getattr(owner, name))
        patch_method(patcher, owner, name, either, **options)

    return mock.patch.object(_Patcher, "patch_method", patch)


def is_fake(value: Any) -> bool:
    """Whether this is one of the tensors without data that export runs a model on."""
    return issubclass(type(value), FakeTensor)


def as_class(tensor: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    """A tensor in a subclass. Unlike `as_subclass`, this makes no view, whose type must stay."""
    return torch.Tensor._make_subclass(kind, tensor)


def ignoring_subclasses() -> AbstractContextManager[Any]:
    """Let ops on a subclass of `Tensor` run none of that class's own code."""
    return torch._C.DisableTorchFunctionSubclass()


class DrawingFrom(TorchDispatchMode):
    """Makes this thread's random ops use a generator, unless they are given one."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing the compiler would take seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        names = [argument.name for argument in func._schema.arguments]
        if "generator" not in names:
            # Such an op, as `rand_like` is, calls another that does take a generator.
            with self:
                cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return func.redispatch(cpu, *args, **kwargs)
        if len(args) <= names.index("generator") and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self.generator}
        return func(*args, **kwargs)


def expression(size: Any) -> Any:
    """A symbolic number's SymPy expression, or a plain number as it is."""
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def example_value(size: Any) -> Any:
    """What a size was in the example that it was traced with."""
    return size.node.hint if isinstance(size, SYMBOLIC) else size


class _Printer(PythonPrinter):
    """Writes a SymPy expression as Python, with a name for each symbol."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        super().__init__()
        self.names = names

    def _print_Symbol(self, symbol: Any) -> str:
        return self.names[symbol]

    def _print_Float(self, number: Any) -> str:
        return repr(float(number))

    def _print_Not(self, negation: Any) -> str:
        return f"(not ({self._print(negation.args[0])}))"


def as_python(expression: Any, names: Mapping[Any, str]) -> str:
    """A SymPy expression as a guard's text. Raises KeyError for a symbol that has no name."""
    is_plain = isinstance(expression, int | float)
    return _bare(repr(expression) if is_plain else _Printer(names).doprint(expression))


def saved_guards(program: ExportedProgram, axes: list[str]) -> list[str]:
    """The guards that a loaded program keeps beside its graph, given a name for each input axis."""
    return [_bare(_SAVED_SIZE.sub(lambda m: axes[int(m[1])], c)) for c in program._guards_code]


def _bare(text: str) -> str:
    """A formula without the `math.` or `torch.` before its functions."""
    return re.sub(r"\b(math\.|torch\.(_?sym_)?)", "", text)


@dataclass(frozen=True)
class TracedCall:
    """An op that is being recorded, with its symbolic arguments. `node` gets its result."""

    op: Any
    args: Any
    kwargs: Any
    node: fx.Node | None


def call_in_progress(frame: FrameType | None) -> TracedCall | None:
    """The op inside which `frame` runs. None between ops, where the model's own code runs."""
    while frame is not None:
        if frame.f_code.co_name == "proxy_call" and "proxy_out" in frame.f_locals:
            variables = frame.f_locals
            return TracedCall(
                variables["func"],
                variables["args"],
                variables["kwargs"],
                variables["proxy_out"].node,
            )
        frame = frame.f_back
    return None


# A listener is told of an expression, its value, whether that became a new guard, and the frame.
Listener = Callable[[Any, Any, bool, FrameType], None]


@contextmanager
def watching_sizes(listener: Listener) -> Iterator[None]:
    """Report each time that a symbolic size is turned into a plain truth value or number."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(node: SymNode, *args: Any) -> Any:
            asked = node.expr
            guards = node.shape_env.guards  # type: ignore[union-attr]
            count = len(guards)
            value = method(node, *args)
            if asked.free_symbols:
                listener(asked, value, len(guards) > count, sys._getframe(1))
            return value

        return call

    with ExitStack() as undo:
        # Not every release has the last of these.
        names = ("guard_bool", "guard_int", "guard_float", "guard_size_oblivious")
        for name in filter(vars(SymNode).__contains__, names):
            undo.enter_context(mock.patch.object(SymNode, name, watched(getattr(SymNode, name))))
        yield


def is_aten(target: Any) -> bool:
    """Whether an fx node's target is one of PyTorch's built-in ops."""
    return isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"


def schema(op: Any) -> Any:
    """An op's signature: its arguments, its results, and which of them share memory."""
    return op._schema


def decomposition(op: Any) -> Callable[..., Any] | None:
    """The function that writes an op in terms of simpler ones, if PyTorch has one."""
    rule = torch._decomp.decomposition_table.get(op)
    return op.decompose if rule is None and op._can_decompose() else rule


def decomposed(node: fx.Node) -> fx.GraphModule | None:
    """A node's op in terms of simpler ones, if PyTorch knows how. It takes `all_input_nodes`."""
    rule = decomposition(node.target)
    if rule is None:
        return None
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        by_node = dict(zip(inputs, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), by_node.__getitem__)
        # Tracing would take a call of the op's own C++ for a call of the op.
        with torch._C.DisableTorchFunction():
            return rule(*args, **kwargs)

    examples = [source.meta["val"] for source in inputs]
    try:
        with torch._guards.detect_fake_mode([examples, node.meta["val"]]), sizes_may_be_one():  # type: ignore[union-attr]
            return make_fx(call, pre_dispatch=True)(*examples)
    except Exception:  # A rule may refuse its arguments in any way.
        return None


def set_grad_enabled_unseen(enabled: bool) -> None:
    """Switch autograd as its own C++ does, which export does not record."""
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(enabled)


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """What `register_hook` has added to a tensor."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """What `register_post_accumulate_grad_hook` has added to a tensor."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def backward_hooks(module: torch.nn.Module) -> dict[str, list[Callable[..., Any]]]:
    """A module's hooks on the gradients of its "output" and "input", and the "legacy" ones."""
    full, legacy = module._get_backward_hooks()
    return {"output": module._get_backward_pre_hooks(), "input": full, "legacy": legacy}


def leaves_behind(y: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that autograd's graph leads to from `y`."""
    if y.grad_fn is None:
        return [y] if y.requires_grad else []
    seen = set[Any]()
    pending = list[Any]([y.grad_fn])
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The dict that holds a module's own parameters."""
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """The dict that holds a module's own buffers."""
    return module._buffers


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    """The dict that holds a module's children, with one that is used twice under both names."""
    return module._modules


def has_setup_context(function: type[torch.autograd.Function]) -> bool:
    """Whether a Function's `forward` takes no context."""
    return function.setup_context is not torch.autograd.Function.setup_context


@contextmanager
def plain_checkpoints(
    around: Callable[[Callable[[], Any]], AbstractContextManager[Any]],
) -> Iterator[None]:
    """Make `checkpoint(use_reentrant=False)` a plain call, inside `around(a way to repeat it)`."""

    def stand_in(*_: Any, **__: Any) -> Iterator[None]:
        # A generator starts at the first `next`, so the frame above is that of `checkpoint`.
        caller = sys._getframe(1).f_locals
        function = caller["function"]
        args = caller["args"]
        kwargs = caller["kwargs"]
        with around(lambda: function(*args, **kwargs)):
            yield

    names = (f"_checkpoint_without_reentrant_generator{end}" for end in ("_impl", ""))
    name = next(name for name in names if hasattr(torch.utils.checkpoint, name))
    with replaced_here(torch.utils.checkpoint, name, stand_in):
        yield


def script_methods(script: Any) -> dict[str, Any]:
    """A TorchScript module's own compiled methods, by name."""
    return {name: script._c._get_method(name) for name in script._c._method_names()}


def script_attribute(script: Any, name: str) -> Any:
    return script._c.getattr(name)


def script_has_hooks(script: Any) -> bool:
    """Whether forward hooks were compiled with this module. Its children's do not count."""
    return bool(script._c._get_forward_hooks() or script._c._get_forward_pre_hooks())


def script_schema(node: Any) -> Any:
    """The signature of the op that a TorchScript node calls."""
    return torch._C.parse_schema(node.schema())


def inline_calls(graph: Any) -> None:
    """Replace the calls in a TorchScript graph with their bodies."""
    torch._C._jit_pass_inline(graph)
