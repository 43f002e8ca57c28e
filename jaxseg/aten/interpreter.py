"""Running a stored graph at one shape, by lowering each PyTorch op to `ops`."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxseg.aten.context import Context
from jaxseg.aten.custom_gradient import with_gradient
from jaxseg.aten.io_structure import input_name
from jaxseg.aten.lowerings import find
from jaxseg.aten.lowerings.matmul import Product, forced
from jaxseg.aten.lowerings.tokens import by_parts
from jaxseg.aten.schema import WITH_GRADIENT, Node, Ref, StoredGraph, references
from jaxseg.aten.spatial_view import Spatial, in_order
from jaxseg.aten.tensor import Map, Tensor, cast, is_tensor, plain, reshape
from jaxseg.aten.tokens import Tokens
from jaxseg.errors import JaxsegError
from jaxseg.ops.pointwise import apply

# By the input (None), a node's number or a tensor's name.
Values = MutableMapping[Any, Any]
# Ops that read only the shape and type of their argument.
_OF_SHAPES = ("sym_size", "sym_numel", "new_zeros", "new_ones", "new_empty", "new_full")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Output:
    """A tensor that has `shape` in PyTorch.

    If it `is_map`, `data` is `(batch, *spatial, channels)`, where the channels stand for all the
    axes between the batch and space, if any. Otherwise `data` has PyTorch's layout.
    """

    data: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    is_map: bool = field(metadata={"static": True})

    @staticmethod
    def of(y: Tensor, dims: int) -> "Output":
        shape = tuple(y.shape)
        if y.ndim == dims + 2:
            return Output(in_order(y, dims).data, shape, is_map=True)
        if isinstance(y, Map) and y.ndim > dims:
            merged = reshape(y, (shape[0], -1, *shape[-dims:]))
            if Spatial.in_place(merged, dims):
                return Output(in_order(merged, dims).data, shape, is_map=True)
        return Output(plain(y), shape, is_map=False)

    @property
    def array(self) -> Any:
        """Channels-last if it has as many axes as the image, and otherwise as in PyTorch."""
        if not self.is_map or self.data.ndim == len(self.shape):
            return self.data
        return apply(self.data, fn=lambda a: jnp.moveaxis(a, -1, 1).reshape(self.shape))


@dataclass
class Interpreter:
    """Runs a graph once.

    Attributes:
        varying: The input, the parameters, and the nodes so far that depend on their values.
        differentiable: Whether to follow the gradients that the model's own code defines.
    """

    graph: StoredGraph
    context: Context
    varying: set[Any]
    differentiable: bool

    def __call__(
        self, inputs: Sequence[Any], tensors: Mapping[str, Any], wanted: Sequence[Ref]
    ) -> tuple[list[Output], dict[str, Any]]:
        """The values that are wanted, and the new value of each tensor written.

        The image comes first. It is channels-last, and so is any input with as many axes.
        """
        x = inputs[0]
        values: Values = {**tensors, None: Map.of(x)}
        for number, other in enumerate(inputs[1:], start=1):
            values[input_name(number)] = Map.of(other) if other.ndim == x.ndim else other
            self.varying.add(input_name(number))
        try:
            with self.context.as_current():
                self._run(self.graph.forward, values)
                self.context.where = "the model's output"
                self.context.op_dtype = None
                outputs = [Output.of(_resolved(ref, values), x.ndim - 2) for ref in wanted]
        except JaxsegError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise JaxsegError(
                f"The model cannot run on an input of shape {x.shape}: {self.context.where} fails "
                f"({str(error).splitlines()[0][:200] if str(error) else type(error).__name__}). "
                "Check that PyTorch takes this size, and convert the model again at it."
            ) from error
        nodes = [self.graph.nodes[number] for number in self.graph.forward]
        return outputs, {node.writes: values[node.writes] for node in nodes if node.writes}

    def _run(self, numbers: Iterable[int], values: Values) -> None:
        for number in numbers:
            node = self.graph.nodes[number]
            name = node.op.partition(".")[0]
            if name not in _OF_SHAPES and not self.varying.isdisjoint(node.reads):
                self.varying |= {number, node.writes or number}
            self.context.where = f"{name} at {node.at or 'an unknown line'}"
            self.context.is_coordinates = number not in self.varying
            self.context.op_dtype = jnp.dtype(node.dtype) if "float" in str(node.dtype) else None
            if node.op == WITH_GRADIENT:
                values[number] = self._with_gradient(node, values)
                continue
            with self._drawing(node, values):
                values[number] = _typed(_lowered(node, values), node.dtype)
            if node.writes:
                values[node.writes] = plain(forced(values[number]))

    def _drawing(self, node: Node, values: Values) -> AbstractContextManager[None]:
        """A context in which a node with a seed of its own draws from that."""
        if node.seed is None:
            return nullcontext()
        key = jax.random.wrap_key_data(values[node.seed.to].astype(jnp.uint32))
        draws = itertools.count()
        return replace(self.context, key=lambda: jax.random.fold_in(key, next(draws))).as_current()

    def _with_gradient(self, node: Node, values: Values) -> Any:
        result, cotangent, inputs, gradients = node.args
        if not self.differentiable:
            return _resolved(result, values)
        numbers = self.graph.backward[cotangent.to]
        read = [to for number in numbers for to in self.graph.nodes[number].reads]
        needed = {*read, *references(gradients)} - {cotangent.to, *numbers}
        saved = {to: forced(values[to]) for to in sorted(needed, key=str)}
        if self.graph.is_random([n for n in numbers if self.graph.nodes[n].seed is None]):
            saved["random key"] = self.context.key()

        def backward(arriving: Any, saved: Mapping[Any, Any]) -> list[Any]:
            """Runs later, when JAX builds the backward pass."""
            keys = (jax.random.fold_in(saved["random key"], n) for n in range(len(numbers)))
            context = replace(self.context, key=keys.__next__)
            later = replace(self, context=context, varying={*self.varying, cotangent.to})
            local: Values = ChainMap({cotangent.to: arriving}, dict(saved))
            with context.as_current():
                later._run(numbers, local)
                return list(_resolved(gradients, local))

        return with_gradient(_resolved(result, values), _resolved(inputs, values), saved, backward)


def _lowered(node: Node, values: Values) -> Any:
    lowering = find(node.op)
    kwargs = {key: _resolved(value, values) for key, value in node.kwargs.items()}
    lower = partial(lowering.function, **kwargs)
    result = by_parts(node.op, lower, _resolved(node.args, values, lazy=True))
    return lower(*_resolved(node.args, values, lowering.is_lazy)) if result is None else result


def _typed(value: Any, dtype: str | None) -> Any:
    """A node's result in the type that the graph gives it. Either integer type stands for int64."""
    if dtype is None or (dtype == "int64" and getattr(value, "dtype", None) == jnp.int32):
        return value
    if isinstance(value, Product):
        return replace(value, result_dtype=jnp.dtype(dtype))
    if isinstance(value, Tokens):
        return value.each(partial(cast, dtype=jnp.dtype(dtype)), value.axis)
    return cast(value, jnp.dtype(dtype)) if is_tensor(value) else value


def _resolved(argument: Any, values: Values, lazy: bool = False) -> Any:
    if isinstance(argument, list):
        return [_resolved(item, values, lazy) for item in argument]
    if isinstance(argument, Ref):
        return values[argument.to] if lazy else forced(values[argument.to])
    return argument
