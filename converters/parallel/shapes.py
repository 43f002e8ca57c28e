"""What an ATen op would give, and how to record it.

The op is run on meta tensors, which have shapes and no values. That gives its results' shapes and
strides, or PyTorch's own error. The answer is cached for each op and signature, so a later call of
the model pays only for a look-up.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from jaxseg.aten.lowerings import knows
from jaxseg.aten.lowerings.maths import ELEMENTWISE
from jaxseg.aten.schema import Ref
from jaxseg.converters.capture import aten_calls
from jaxseg.converters.parallel import torch_private
from jaxseg.converters.parallel.tape import Number, Op, TensorLayout, mapped, tensors_in
from jaxseg.converters.torch_private import decomposition, is_aten, schema

_META = torch.device("meta")
_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
# A program can take these numbers as inputs, because their lowerings accept a tensor too. So a new
# dropout rate needs no new program. Elementwise ops accept one for any number.
_VARIABLE_ARGUMENTS = {
    *("p", "momentum", "label_smoothing", "fill_value", "value", "from", "to", "mean", "std"),
}
_OPS_WITH_VARIABLE_ARGUMENTS = {
    *("dropout", "batch_norm", "instance_norm", "cross_entropy_loss", "bernoulli", "uniform"),
    *("normal", "full", "full_like", "fill", "scatter"),
}
# These read only the shape of their argument, or else pass no gradient on.
_WITHOUT_GRADIENT = re.compile(r"detach|bernoulli|\w+_like")
# PyTorch's own definitions of these are better than their lowerings. The first few then read no
# second tensor, and whole channels are dropped by PyTorch's own generator.
_BY_DEFINITION = {
    *("view_as", "reshape_as", "expand_as", "type_as", "to.other", "narrow"),
    *("feature_dropout", "feature_alpha_dropout"),
}
# A meta tensor passes through these with operands of any types, which PyTorch's kernels refuse.
_OF_ONE_TYPE = re.compile(r"conv(_transpose)?\dd|linear|matmul|b?mm|addmm|baddbmm|scaled_dot\w+")
OF_LABELS = re.compile(r"cross_entropy_loss|nll_loss\w*")
# The lowerings of these need an axis, where PyTorch also takes a tensor that has none.
_ALONG_AN_AXIS = re.compile(
    r"\w*softmax|cum(sum|prod)|(max|min|median|prod)\.dim\w*|arg(max|min)|sort|topk|transpose"
    r"|swap\w+|move\w+|flip|prelu|unfold|index_select|gather|scatter"
)
# The lowerings of these take only floats.
_OF_FLOATS = re.compile(r"\w*max_pool\w+|_?upsample_\w*(linear|cubic)\w+")
_CONVOLUTIONS = re.compile(r"_?conv(olution|(_transpose)?[23]d)")
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
# The lowering of `scatter` has a step for each entry along its axis.
_LONGEST_SCATTER = 64
_MULTIPLYING = {
    "convolutions": re.compile(r"_?conv\w+"),
    "products": re.compile(r"linear|matmul|b?mm|mv|v?dot|addmm|baddbmm|einsum|scaled_dot\w+"),
}


@dataclass(frozen=True)
class OpResult:
    """One tensor that an op gives.

    Attributes:
        offset: Its storage offset, from the start of the tensor that it is a view of.
        dtype: The type that it is computed in, or None to follow the wrapper's `precision`.
    """

    layout: TensorLayout
    offset: int
    dtype: str | None


@dataclass(frozen=True)
class Recordable:
    """An op that has a lowering. A position counts among the tensors that the op is given.

    Attributes:
        container: The class that holds its results, if there are several.
        written: The position of the tensor that it overwrites.
        running: The positions of the running statistics that a norm updates.
        is_view: Whether its results share the memory of its first argument.
        is_identity: Whether it gives back its first argument as it is.
        device: The device that it asks for, if any.
        multiplies: "convolutions" or "products", if one of PyTorch's TF32 settings bears on it.
    """

    op: Op
    results: tuple[OpResult, ...]
    container: type | None
    written: int | None
    running: tuple[int, ...]
    is_view: bool
    is_identity: bool
    passes_gradient: bool
    device: torch.device | None
    multiplies: str | None


# An op is recorded as it is, or through this function of simpler ops, or (None) not at all.
Way = Recordable | Callable[..., Any] | None


def way_to_record(op: Any, args: Any, kwargs: Mapping[str, Any], follows_precision: bool) -> Way:
    """Decide how to record a call. Raises PyTorch's own error if the op refuses the arguments.

    Args:
        op: The ATen op.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        follows_precision: Whether float32 is to be narrowed to the wrapper's `precision`.
    """
    signature = _frozen(args), tuple(kwargs), _frozen(tuple(kwargs.values()))
    return _way(op, signature, follows_precision, torch.get_default_dtype())


def _frozen(values: Sequence[Any]) -> tuple[Any, ...]:
    """Arguments as a key. Each is paired with its class, since 1, 1.0 and True are equal."""
    frozen: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            frozen.append((TensorLayout, (value.shape, value.stride(), value.dtype)))
        elif isinstance(value, list | tuple):
            frozen.append((list, _frozen(value)))
        else:
            frozen.append((type(value), value))
    return tuple(frozen)


def _thawed(frozen: Sequence[Any], device: torch.device = _META) -> list[Any]:
    """The arguments again, with blank tensors on a device."""
    values: list[Any] = []
    for kind, value in frozen:
        if kind is list:
            value = _thawed(value, device)
        elif kind is torch.device:
            value = device
        elif kind is TensorLayout:
            shape, strides, dtype = value
            value = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            value = value if dtype.is_floating_point else torch.zeros_like(value)
        values.append(value)
    return values


@lru_cache(maxsize=8192)
def _way(op: Any, signature: Any, follows_precision: bool, default_dtype: torch.dtype) -> Way:
    """`way_to_record` for frozen arguments. `default_dtype` is only a part of the cache's key."""
    frozen_args, names, frozen_kwargs = signature
    name = aten_calls.graph_name(op)
    base = name.partition(".")[0]

    def blanks(device: torch.device) -> tuple[list[Any], dict[str, Any]]:
        keywords = dict(zip(names, _thawed(frozen_kwargs, device), strict=True))
        return _thawed(frozen_args, device), keywords

    def raise_pytorchs_error() -> None:
        """Run the real kernel, which checks its arguments before it allocates anything."""
        args, kwargs = blanks(torch.device("cpu"))
        with torch.autocast("cpu", enabled=False):
            op(*args, **kwargs)

    args, kwargs = blanks(_META)
    if not is_aten(op) or any(argument.is_out for argument in schema(op).arguments):
        return None
    if {name, base} & _BY_DEFINITION:
        return torch_private.composite(op)
    if not knows(name) or name == "view.dtype":
        return _decomposition_to_record(op, args, kwargs, follows_precision)
    if _has_wrong_types(base, tensors_in(args)):
        raise_pytorchs_error()
    if _depends_on_values(base, args):
        return None
    try:
        # The strides of a meta tensor are not always those that PyTorch's kernel would give it.
        returned = torch.reshape(*args) if name == "view.default" else op(*args, **kwargs)
    except Exception:  # A meta kernel words its errors in its own way, and some are missing.
        raise_pytorchs_error()
        return None
    if base == "cat" and any(x.numel() for x in args[0]) and not all(x.numel() for x in args[0]):
        return partial(_cat_without_empty, returned.dtype)
    if _is_beyond_lowering(name, aten_calls.arguments(op, args, kwargs)[0]):
        return None
    if _CONVOLUTIONS.fullmatch(base):
        returned = _in_format_of(args[:2], returned)
    devices = [value for kind, value in (*frozen_args, *frozen_kwargs) if kind is torch.device]
    return _recordable(op, args, kwargs, returned, follows_precision, next(iter(devices), None))


def _has_wrong_types(base: str, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether PyTorch's kernel may refuse these types, though the meta kernel would not."""
    if OF_LABELS.fullmatch(base) and tensors[0].shape != tensors[1].shape:
        return tensors[1].dtype not in (torch.int64, torch.uint8)
    operands = tensors[:3]  # The fourth would be attention's mask.
    return bool(_OF_ONE_TYPE.fullmatch(base)) and len({x.dtype for x in operands}) > 1


def _depends_on_values(base: str, args: Sequence[Any]) -> bool:
    """Whether the op's shapes depend on values, as when a mask picks the elements that it sets."""
    if base == "one_hot":
        return len(args) < 2 or args[1] < 0
    if base not in ("index", "index_put"):
        return False
    indices = [index for index in args[1] if index is not None]
    if not any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return False
    is_one_mask = len(indices) == 1 and indices[0].dtype == torch.bool
    return base == "index" or not is_one_mask or args[2].dim() > 0


def _is_beyond_lowering(name: str, arguments: Mapping[str, Any]) -> bool:
    """Whether these are among the rare arguments that PyTorch takes and the lowering does not."""
    base = name.partition(".")[0]
    tensors = tensors_in(arguments.values())
    if not tensors:
        return False
    x = tensors[0]
    if base in ("linspace", "logspace") or name.endswith("mm.dtype"):
        return True
    if not all(tensor.numel() for tensor in tensors):
        return True
    if not x.dim() and any(map(_ALONG_AN_AXIS.fullmatch, (name, base))):
        return True
    if base in ("any", "all"):
        return arguments.get("dim") == []
    if base == "scatter":
        index = arguments["index"]
        count = index.shape[arguments["dim"]] if index.dim() else 0
        shape = list(x.shape)
        shape[arguments["dim"]] = count
        return count > _LONGEST_SCATTER or any(list(t.shape) != shape for t in tensors[1:])
    return bool(_OF_FLOATS.fullmatch(base)) and not x.is_floating_point()


def _cat_without_empty(dtype: torch.dtype, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    return torch.cat([x.to(dtype) for x in tensors if x.numel()], dim)


def _in_format_of(operands: Sequence[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
    """A convolution's result, channels-last if an operand is, as PyTorch's kernels give it.

    That decides whether a later `reshape` copies.
    """
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(y.dim())
    if last and any(
        x.is_contiguous(memory_format=last) and not x.is_contiguous() for x in operands
    ):
        return y.contiguous(memory_format=last)
    return y


def _slope_at_bound(bound_is_tensor: bool) -> float:
    """The gradient that this release of PyTorch gives a number that lies on a clamp's bound."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        y = x.clamp(min=x.detach() if bound_is_tensor else 0)
    node: Any = y.grad_fn  # Called by hand, so that importing starts none of autograd's threads.
    return float(tensors_in([node(torch.ones_like(x))])[0])


_SLOPES_AT_BOUND = {is_tensor: _slope_at_bound(is_tensor) for is_tensor in (False, True)}


class _Unrecordable(Exception):
    """A decomposition has reached an op with no lowering."""


class _DryRun(torch_private.DispatchMode):
    """Runs a decomposition on meta tensors, to see whether all of it can be recorded."""

    def __init__(self, follows_precision: bool) -> None:
        super().__init__()
        self.follows_precision = follows_precision

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if way_to_record(op, args, kwargs, self.follows_precision) is None:
            raise _Unrecordable
        return op(*args, **kwargs)


def _decomposition_to_record(op: Any, args: Any, kwargs: Any, follows_precision: bool) -> Way:
    """A function that writes an op in terms of ops that can be recorded, if PyTorch has one."""
    if torch.Tag.inplace_view in op.tags:
        return None
    for rule in filter(None, (torch_private.composite(op), decomposition(op))):
        try:
            _DryRun(follows_precision).call(rule, args, kwargs)
        except Exception:  # A rule may refuse its arguments in any way.
            continue
        return rule
    return None


def _recordable(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    returned: Any,
    follows_precision: bool,
    device: torch.device | None,
) -> Recordable | None:
    """Describe a call on meta tensors, which gave `returned`. None if it cannot be recorded."""
    name = aten_calls.graph_name(op)
    base = name.partition(".")[0]
    inputs = tensors_in([*args, *kwargs.values()])
    outputs = tensors_in([returned])
    if not outputs or any(x.dtype not in _TYPES or not x.numel() for x in outputs):
        return None
    if any(x.dtype not in _TYPES for x in inputs) or kwargs.get("generator") is not None:
        return None
    positions = {id(tensor): position for position, tensor in enumerate(inputs)}
    positional, keywords, written = aten_calls.arguments(op, args, kwargs)
    if written is not None and (len(outputs) > 1 or torch.Tag.inplace_view in op.tags):
        return None
    if base == "embedding" and (positional["padding_idx"] >= 0 or positional["scale_grad_by_freq"]):
        return None

    is_view = (
        written is None and bool(inputs) and torch_private.shares_memory(outputs[0], inputs[0])
    )
    is_random = _draws_random_numbers(op, base, positional)
    numbers: list[float] = []

    def node_argument(argument: str, value: Any) -> Any:
        if type(value) in (int, float) and not is_view and _may_vary(base, argument):
            numbers.append(value)
            return Number(len(numbers) - 1, type(value))
        return mapped(literal, value)

    def literal(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Ref(positions[id(value)])
        return _type_name(value) if isinstance(value, torch.dtype) else value

    def result(tensor: torch.Tensor) -> OpResult:
        is_untyped = follows_precision and tensor.dtype == torch.float32
        dtype = None if is_untyped else _type_name(tensor.dtype)
        return OpResult(TensorLayout.of(tensor), int(tensor.storage_offset()), dtype)

    running: tuple[int, ...] = ()
    if base in aten_calls.RUNNING:
        first = aten_calls.RUNNING[base]
        *statistics, is_training = list(positional.values())[first : first + 3]
        running = tuple(positions[id(x)] for x in statistics if is_training and x is not None)
    results = tuple(map(result, outputs))
    node_args = [node_argument(argument, value) for argument, value in positional.items()]
    node_kwargs = {argument: node_argument(argument, value) for argument, value in keywords.items()}
    if base in _CLAMPS:
        node_kwargs["slope_at_bound"] = _SLOPES_AT_BOUND[len(inputs) > 1]
    is_off = base == "dropout" and not is_random
    return Recordable(
        op=Op(name, node_args, node_kwargs, results[0].dtype, tuple(numbers), is_random),
        results=results,
        container=None if isinstance(returned, torch.Tensor) else type(returned),
        written=None if written is None else positions[id(written)],
        running=running,
        is_view=is_view,
        is_identity=is_off or (is_view and returned is inputs[0]),
        passes_gradient=not _WITHOUT_GRADIENT.fullmatch(base),
        device=device,
        multiplies=next((kind for kind, ops in _MULTIPLYING.items() if ops.fullmatch(base)), None),
    )


def _may_vary(base: str, argument: str) -> bool:
    """Whether a program can take this number as an input, should it change between calls."""
    if base in ELEMENTWISE:
        return base not in ("round", "nan_to_num")
    return base in _OPS_WITH_VARIABLE_ARGUMENTS and argument in _VARIABLE_ARGUMENTS


def _draws_random_numbers(op: Any, base: str, arguments: Mapping[str, Any]) -> bool:
    """Whether this call draws random numbers. Dropout that is switched off does not."""
    switches = ("train", "training", "dropout_p", *(["p"] if "dropout" in base else []))
    is_on = all(arguments[name] for name in switches if name in arguments)
    return torch.Tag.nondeterministic_seeded in op.tags and is_on


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
