"""A model bound to its devices and precision, as functions that programs are compiled from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg.errors import JaxsegError
from jaxseg.graph.graph import Graph
from jaxseg.graph.passes import emit
from jaxseg.models.base import Model, at_any_size
from jaxseg.ops.numerics import resolve_precision
from jaxseg.ops.pointwise import pointwise
from jaxseg.sharding.gpus import compiler_options
from jaxseg.sharding.transfer import everywhere

# What is done with each position's logits on the devices, such as taking the argmax.
Rule = Callable[[jax.Array], jax.Array] | None


class Network:
    """A snapshot of a model in eval mode. The model itself is left as it is."""

    def __init__(self, model: nnx.Module, precision: str) -> None:
        if not isinstance(model, nnx.Module):
            raise JaxsegError(
                f"Predictor takes a Flax NNX model, not {type(model).__name__}. Open a model "
                "folder with jaxseg.load, or convert a PyTorch module with jaxseg.from_torch."
            )
        self.dtype, self._matmul = resolve_precision(precision)
        self.model = nnx.clone(model)
        self.model.eval()
        self._structure, state = nnx.split(self.model)
        self._weights, self._tree = jax.tree.flatten(state)
        self._placed: dict[Mesh, list[jax.Array]] = {}

    @cached_property
    def weight_bytes(self) -> int:
        return sum(weight.size * weight.dtype.itemsize for weight in self._weights)

    def weight_shapes(self, mesh: Mesh | None = None) -> list[jax.ShapeDtypeStruct]:
        sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec())
        return [jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=sharding) for w in self._weights]

    def weights(self, mesh: Mesh) -> list[jax.Array]:
        """The weights on every device. A new mesh over the same devices shares their buffers."""
        if mesh not in self._placed:
            self._placed[mesh] = everywhere(next(iter(self._placed.values()), self._weights), mesh)
        return self._placed[mesh]

    @contextmanager
    def tracing(self, mesh: Mesh) -> Iterator[None]:
        with jax.set_mesh(mesh), jax.default_matmul_precision(self._matmul):
            yield

    def compile(self, lowered: jax.stages.Lowered, mesh: Mesh) -> jax.stages.Compiled:
        return lowered.compile(compiler_options(mesh.devices.flat[0]))

    def fitted(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The spatial size at which an input of this shape goes through the network."""
        if not isinstance(self.model, Model):
            return tuple(shape[1:-1])
        return self.model.fit_size(shape[1:-1])

    def call(self, weights: Sequence[jax.Array], x: Any, rule: Rule) -> Any:
        """The network on an array or a placeholder, padded and cropped if its size needs it."""
        model: Any = nnx.merge(self._structure, jax.tree.unflatten(self._tree, weights), copy=True)
        exact = x.dtype
        if self.dtype != jnp.float32:
            x = pointwise([x], fn=lambda x: x.astype(self.dtype))
        y = at_any_size(model, x)
        return pointwise([y], fn=lambda y: rule(y.astype(exact)) if rule else y.astype(exact))

    def graph(
        self, shape: tuple[int, ...], dtype: Any, rule: Rule
    ) -> tuple[Graph, Callable[[Sequence[jax.Array]], list[jax.Array]]]:
        """The graph at one shape, and the function that makes its constants from the weights."""
        graphs = []

        def record(*weights: jax.Array) -> list[jax.Array]:
            graph, constants = emit(lambda x: self.call(weights, x, rule), shape, dtype)
            graphs.append(graph)
            return constants

        with jax.set_mesh(None), jax.default_matmul_precision(self._matmul):
            made = jax.make_jaxpr(record)(*self.weight_shapes())
        return graphs[0], lambda weights: jax.core.eval_jaxpr(made.jaxpr, made.consts, *weights)
