"""A model as a pure function of its tensors, which have names."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseg.errors import JaxsegError
from jaxseg.models.base import Model, at_any_size
from jaxseg.models.weights import weight_name
from jaxseg.ops.numerics import widened
from jaxseg.ops.resize import resize
from jaxseg.ops.rows import centre
from jaxseg.sharding.transfer import fetch

Tensors = dict[str, Any]
# Names with `*` for any text. A name also stands for everything under it.
Patterns = str | Sequence[str]
_PROBE = 64


class Network:
    """A model's structure in both modes. Its tensors are parameters, buffers and random state."""

    def __init__(self, model: nnx.Module) -> None:
        if not isinstance(model, nnx.Module):
            raise JaxsegError(
                f"Training takes a Flax NNX model, not {type(model).__name__}. Open a model "
                "folder with jaxseg.load, or convert a PyTorch module with jaxseg.from_torch."
            )
        self.model: Any = model
        self.outputs = 0  # Known once the model has been traced.
        self._structures = {}
        for train in (True, False):
            copy = nnx.clone(model)
            copy.train() if train else copy.eval()
            self._structures[train], state = nnx.split(copy)
        self._tree, leaves = jax.tree.structure(state), _named(state)
        self._names = list(leaves)
        self._keys = {name: jax.random.key_impl(a) for name, a in leaves.items() if _is_key(a)}
        parameters = _named(nnx.state(model, nnx.Param))
        self.parameters = [n for n, a in parameters.items() if jnp.issubdtype(a.dtype, jnp.inexact)]

    def read(self) -> Tensors:
        """A copy of the model's tensors, on the host."""
        tensors = self._tensors(self.model).items()
        return {name: fetch(a) if isinstance(a, jax.Array) else np.array(a) for name, a in tensors}

    def write(self, tensors: Tensors, model: nnx.Module) -> None:
        """Give these tensors to the model, or to a clone of it."""
        nnx.update(model, self._state(jax.device_put(tensors)))

    def select(self, patterns: Patterns) -> list[str]:
        """The parameters that any pattern matches, under any of their names."""
        names = {name: name for name in self.parameters} | getattr(self.model, "aliases", {})
        chosen: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            forms = (pattern, pattern.rstrip(".") + ".*")
            found = {held for n, held in names.items() if any(fnmatchcase(n, f) for f in forms)}
            if not found.intersection(self.parameters):
                starts = list(dict.fromkeys(".".join(n.split(".")[:2]) for n in self.parameters))
                raise JaxsegError(
                    f"No parameter is named {pattern!r}. This model's names start with "
                    f"{', '.join(starts[:12])}{'...' * (len(starts) > 12)}."
                )
            chosen |= found
        return [name for name in self.parameters if name in chosen]

    def in_batch_norm(self, name: str) -> bool:
        """Whether a parameter's layer keeps a running mean, under PyTorch's name or Flax's."""
        layer = name[: name.rfind(".") + 1]
        return any(layer + mean in self._names for mean in ("running_mean", "mean"))

    def __call__(self, x: jax.Array, tensors: Tensors, train: bool) -> tuple[jax.Array, Tensors]:
        """The logits, and the tensors as the call leaves them."""
        model: Any = nnx.merge(self._structures[train], self._state(tensors), copy=True)
        y = at_any_size(model, x)
        self.outputs = y.shape[-1]
        return self._as_logits(widened(y)), self._tensors(model)

    def aligned(self, logits: jax.Array, labels: jax.Array, x: jax.Array, tensors: Tensors) -> Any:
        """Both on one grid: labels lose a border if the network does, or logits are resized."""
        size, given = x.shape[1:-1], logits.shape[1:-1]
        if labels.shape[1:-1] == given or labels.shape[1:-1] != size:
            return logits, labels
        with suppress(JaxsegError):  # A graph of one size has no other to try.
            probe = jax.ShapeDtypeStruct(
                (len(x), *(n + _PROBE for n in size), x.shape[-1]), x.dtype
            )
            larger = jax.eval_shape(lambda x: self(x, tensors, False)[0], probe).shape[1:-1]
            if (abs(np.subtract(larger, given) - _PROBE) <= _PROBE / 4).all():
                return logits, centre(labels, given)
        return resize(logits, size), labels

    def _as_logits(self, y: jax.Array) -> jax.Array:
        """Undo a sigmoid or softmax that the network ends in."""
        if not (isinstance(self.model, Model) and self.model.recipe.activated):
            return y
        log = jnp.log(y + 1e-12)
        is_softmax = self.model.recipe.decision == "argmax" and y.shape[-1] > 1
        return log if is_softmax else log - jnp.log(jnp.maximum(1 - y, 1e-12))

    def _tensors(self, model: nnx.Module) -> Tensors:
        leaves = _named(nnx.state(model))
        return {
            name: jax.random.key_data(leaves[name]) if name in self._keys else leaves[name]
            for name in self._names
        }

    def _state(self, tensors: Mapping[str, Any]) -> Any:
        keys = {n: jax.random.wrap_key_data(tensors[n], impl=i) for n, i in self._keys.items()}
        return jax.tree.unflatten(self._tree, [keys.get(n, tensors[n]) for n in self._names])


def _named(state: Any) -> Tensors:
    return {
        weight_name(tuple(key.key for key in path if hasattr(key, "key"))): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
