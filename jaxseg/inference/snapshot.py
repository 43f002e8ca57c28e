"""A model in eval mode, as a pure function of its weights that programs are traced from."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import ClosedJaxpr

from jaxseg import private_jax
from jaxseg.errors import JaxsegError
from jaxseg.graph.rewrites import emit
from jaxseg.inference.padded import Outline
from jaxseg.models.base import Model, Outputs, outputs_at_any_size
from jaxseg.ops.fingerprint import fingerprint
from jaxseg.ops.pointwise import pointwise
from jaxseg.ops.rows import keeping_row_maps
from jaxseg.runtime.plan import gathers_in
from jaxseg.runtime.runtime import Runtime
from jaxseg.runtime.weights import Weights
from jaxseg.tiling.program import Traced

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
        self.model, self.runtime = nnx.clone(model), runtime
        self.model.eval()
        self.has_graph = isinstance(model, Model)
        self.structure, state = nnx.split(self.model)
        arrays, self._tree = jax.tree.flatten(state)
        self.weights = Weights(arrays)

    def call(self, weights: Sequence[jax.Array], x: jax.Array, rule: Decision) -> jax.Array:
        """The network on an array or a placeholder, padded and cropped if its size needs it."""
        exact, y = x.dtype, self.outputs(weights, [x]).heads[0]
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
        with keeping_row_maps():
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
