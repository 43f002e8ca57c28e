"""A Flax model as a pure function of its tensors, which is the form that the engine takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from numpy.typing import DTypeLike

from jaxseg.errors import JaxsegError
from jaxseg.jaxpr.spatial import call_split
from jaxseg.models.base import Outputs, as_model, outputs_at_any_size, weight_name
from jaxseg.ops.recording import may_differentiate, will_differentiate


class FunctionalModel:
    """A model's structure, apart from its tensors: its parameters, buffers and random state.

    Args:
        model: It is left as it is.
        caller: Who is to be named if it is no NNX module, such as "Predictor".
        modes: The values of `train` with which it will be called.

    Attributes:
        names: The dotted name of each tensor, which for a converted model is PyTorch's.
        random_keys: For each tensor that is a random key, its kind. Those travel as plain integers.
    """

    def __init__(self, model: nnx.Module, caller: str, modes: Sequence[bool]) -> None:
        if not isinstance(model, nnx.Module):
            raise JaxsegError(
                f"{caller} takes a Flax NNX model, not {type(model).__name__}. Open a model "
                "folder with jaxseg.load, convert a PyTorch module with jaxseg.from_torch, or call "
                "any other JAX model from an nnx.Module that holds its weights."
            )
        self.model: Any = model
        self._structures = {}
        for train in modes:
            copy = nnx.clone(model)
            copy.train() if train else copy.eval()
            self._structures[train], state = nnx.split(copy)
        self._tree = jax.tree.structure(state)
        leaves = named_leaves(state)
        self.names = list(leaves)
        self.random_keys = {n: jax.random.key_impl(a) for n, a in leaves.items() if _is_key(a)}

    def apply(
        self,
        tensors: Mapping[str, Any],
        inputs: Sequence[jax.Array],
        train: bool,
        dtype: DTypeLike = jnp.float32,
    ) -> tuple[Outputs, dict[str, Any]]:
        """Call the model as a graph of ops, with padding and cropping if its size needs that.

        Args:
            tensors: By name. Any that are not the model's are ignored.
            inputs: The image comes first.
            train: Whether to call it in train mode.
            dtype: The type of the activations. With float32, they follow the image's own type.

        Returns:
            Its outputs, and its tensors as a call in train mode leaves them.
        """

        def call(*inputs: jax.Array) -> tuple[Outputs, dict[str, Any]]:
            outputs, after = self.call(
                tensors, inputs, train, None if dtype == jnp.float32 else dtype
            )
            return outputs, after if train else {}

        with may_differentiate(train), will_differentiate(train):
            return call_split(call, inputs, dtype)

    def call(
        self,
        tensors: Mapping[str, Any],
        inputs: Sequence[jax.Array],
        train: bool,
        dtype: DTypeLike | None = None,
        pads: bool = True,
    ) -> tuple[Outputs, dict[str, Any]]:
        """As `apply`, but it runs the model's own code as it is."""
        module = nnx.merge(self._structures[train], self.state_from(tensors), copy=True)
        model = as_model(module)
        if pads:
            return outputs_at_any_size(model, inputs, dtype), self.tensors_of(module)
        return model.outputs(inputs, inputs[0].dtype), self.tensors_of(module)

    def tensors_of(self, model: nnx.Module) -> dict[str, Any]:
        """The tensors of this model, or of a clone of it."""
        leaves = named_leaves(nnx.state(model))
        return {name: self._as_tensor(name, leaves[name]) for name in self.names}

    def _as_tensor(self, name: str, leaf: Any) -> Any:
        if name in self.random_keys:
            return jax.random.key_data(leaf)
        return leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)

    def state_from(self, tensors: Mapping[str, Any]) -> nnx.State:
        """The reverse of `tensors_of`."""
        keys = {
            n: jax.random.wrap_key_data(tensors[n], impl=i) for n, i in self.random_keys.items()
        }
        return jax.tree.unflatten(self._tree, [keys.get(n, tensors[n]) for n in self.names])


def named_leaves(state: nnx.State) -> dict[str, Any]:
    """The arrays of a model's state by name. A variable that holds a list has several."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        name = weight_name(tuple(key.key for key in path if hasattr(key, "key")))
        leaves[f"{name}.{len(leaves)}" if name in leaves else name] = leaf
    return leaves


def _is_key(array: object) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
