"""A model in eval mode, as a pure function of its weights that programs are traced from."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import ClosedJaxpr

from jaxseg._utils import private_jax
from jaxseg.engine.padded import Outline
from jaxseg.engine.plan import gathers_in
from jaxseg.engine.runtime import Runtime
from jaxseg.engine.tiled.compiled_pass import Traced
from jaxseg.engine.weights import Weights
from jaxseg.errors import JaxsegError
from jaxseg.graph.fingerprint import fingerprint
from jaxseg.models.base import Model, Outputs, outputs_at_any_size
from jaxseg.ops.pointwise import pointwise
from jaxseg.ops.rewrites import emit
from jaxseg.ops.row_tables import keeping_row_tables

# What is done with each position's logits on the devices, such as taking the argmax.
Decision = Callable[[jax.Array], jax.Array] | None


class Snapshot:
    """A copy of a model as it is now. The model itself is left as it is."""

    def __init__(self, model: nnx.Module, runtime: Runtime) -> None:
        if not isinstance(model, nnx.Module):
            raise JaxsegError(
                f"Predictor takes a Flax NNX model, not {type(model).__name__}. Open a model "
                "folder with jaxseg.load, or convert a PyTorch module with jaxseg.from_torch."
            )
        self.model = nnx.clone(model)
        self.runtime = runtime
        self.model.eval()
        self.has_graph = isinstance(model, Model)
        self.structure, state = nnx.split(self.model)
        arrays, self._tree = jax.tree.flatten(state)
        self.weights = Weights(arrays)

    def call(self, weights: Sequence[jax.Array], x: jax.Array, rule: Decision) -> jax.Array:
        """The network on an array or a placeholder, padded and cropped if its size needs it."""
        exact = x.dtype
        y = self.outputs(weights, [x]).heads[0]
        return pointwise([y], fn=lambda y: rule(y.astype(exact)) if rule else y.astype(exact))

    def outputs(self, weights: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> Outputs:
        model = nnx.merge(self.structure, jax.tree.unflatten(self._tree, weights), copy=True)
        dtype = None if self.runtime.dtype == jnp.float32 else self.runtime.dtype
        return outputs_at_any_size(model, inputs, dtype)

    def trace(self, x: jax.ShapeDtypeStruct, rule: Decision) -> Traced | None:
        """The graph at one shape. A module of the user's own has none."""
        return self._trace(x, rule)[0] if self.has_graph else None

    def outline(self, x: jax.ShapeDtypeStruct, rule: Decision) -> Outline:
        """The graph at one shape, in the form that other shapes may share."""
        with keeping_row_tables():
            traced, preparation = self._trace(x, rule)
        return Outline(traced, fingerprint(private_jax.as_data(preparation)))

    def _trace(self, x: jax.ShapeDtypeStruct, rule: Decision) -> tuple[Traced, ClosedJaxpr]:
        """The graph, and how its constants are made from the weights."""
        graphs = []

        def record(*weights: jax.Array) -> list[jax.Array]:
            graph, constants = emit(lambda x: self.call(weights, x, rule), x.shape, x.dtype)
            graphs.append(graph)
            return constants

        with self.runtime.tracing(mesh=None):
            made = jax.make_jaxpr(record)(*self.weights.shapes())
        traced = Traced(
            graph=graphs[0],
            weights=self.weights,
            constants=lambda weights: jax.core.eval_jaxpr(made.jaxpr, made.consts, *weights),
        )
        return traced, made


def gathers(model: nnx.Module, shape: Sequence[int]) -> list[str]:
    """The ops that have to gather, for an input of `(batch, *spatial, channels)`."""
    # Nothing is compiled, so neither the devices nor the budget matter.
    snapshot = Snapshot(model, Runtime(jax.local_devices()[:1], memory="1TiB", precision="tf32"))
    traced = snapshot.trace(jax.ShapeDtypeStruct(tuple(shape), jnp.float32), None)
    return list(gathers_in(traced.graph)) if traced else []
