"""A model as a pure function of its tensors, which have names."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseg._utils.formatting import abbreviate
from jaxseg.aten.schema import TrainingRecord
from jaxseg.errors import JaxsegError, notice
from jaxseg.models.base import Model, Outputs, outputs_at_any_size, weight_name
from jaxseg.models.imported import Imported
from jaxseg.models.output_geometry import OutputGeometry, output_geometry
from jaxseg.ops.numerics import widened
from jaxseg.ops.pointwise import cast, pointwise
from jaxseg.ops.resize import resize
from jaxseg.ops.row_tables import centre
from jaxseg.sharding.transfer import fetch

Tensors = dict[str, Any]
# Names with `*` for any text. A name also stands for everything under it.
Patterns = str | Sequence[str]


class PureModel:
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
        self._tree = jax.tree.structure(state)
        leaves = _named(state)
        self._names = list(leaves)
        self.random_keys = {
            name: jax.random.key_impl(a) for name, a in leaves.items() if _is_key(a)
        }
        parameters = _named(nnx.state(model, nnx.Param))
        self.parameters = [n for n, a in parameters.items() if jnp.issubdtype(a.dtype, jnp.inexact)]
        # The converted models, by what their tensors' names begin with. A module may hold several.
        self._imported = {
            weight_name((*path, "")): part
            for path, part in nnx.iter_graph(model)
            if isinstance(part, Imported)
        }
        records = self._records()
        for record in records.values():
            if record.refusal:
                raise JaxsegError(f"This model would not train as in PyTorch. {record.refusal}")
        if len(records) < len(self._imported):
            notice(
                "An earlier jaxseg converted this model, and did not compare its training with "
                "PyTorch's. Convert it again to have that checked."
            )
        # Those that had requires_grad=False, and those that the forward pass itself changes.
        self.frozen = [prefix + name for prefix, r in records.items() for name in r.frozen]
        self.written = {
            prefix + name
            for prefix, part in self._imported.items()
            for name in part.written_in_training()
        }

    @property
    def gives_images(self) -> bool:
        """Whether its recipe says that its outputs are values, and not classes."""
        return isinstance(self.model, Model) and self.model.recipe.decision == "none"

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
                    f"{abbreviate(starts, 12)}."
                )
            chosen |= found
        return [name for name in self.parameters if name in chosen]

    def in_batch_norm(self, name: str) -> bool:
        """Whether a parameter's layer keeps a running mean, under PyTorch's name or Flax's."""
        layer = name[: name.rfind(".") + 1]
        return any(layer + mean in self._names for mean in ("running_mean", "mean"))

    def __call__(
        self, inputs: Sequence[jax.Array], tensors: Tensors, train: bool, dtype: Any = None
    ) -> tuple[Outputs, Tensors]:
        """The outputs with logits for heads, and the tensors as the call leaves them."""
        model: Any = nnx.merge(self._structures[train], self._state(tensors), copy=True)
        found = outputs_at_any_size(model, inputs, dtype)
        self.outputs = found.heads[0].shape[-1]
        heads = [pointwise([y], fn=partial(self._as_logits, train=train)) for y in found.heads]
        named = {
            name: cast(y, jnp.float32) if y.dtype.name in ("bfloat16", "float16") else y
            for name, y in found.named.items()
        }
        return Outputs(heads, named, found.structure), self._tensors(model)

    def unreached(self, shape: Sequence[int]) -> set[str]:
        """The parameters that PyTorch gives no gradient at this input shape, and so never steps."""
        return {
            prefix + name
            for prefix, model in self._imported.items()
            for name in model.unreached_in_training(shape[:-1])
        }

    def aligned(self, logits: jax.Array, labels: jax.Array, shape: Sequence[int]) -> Any:
        """Both on one grid: labels lose a border if the network does, or logits are resized."""
        size = tuple(shape[1:-1])
        given = logits.shape[1:-1]
        if labels.shape[1:-1] == given or labels.shape[1:-1] != size:
            return logits, labels
        if output_geometry(self.model, shape) == OutputGeometry(given, loses_border=True):
            return logits, centre(labels, given)
        return resize(logits, size), labels

    def _as_logits(self, y: jax.Array, train: bool) -> jax.Array:
        """Undo a sigmoid or softmax that the network ends in."""
        y = widened(y)
        if not isinstance(self.model, Model) or self.gives_images:
            return y
        activated = self.model.recipe.activated
        for record in self._records().values():
            if train and record.activated is not None:
                activated = record.activated
        if not activated:
            return y
        log = jnp.log(y + 1e-12)
        is_softmax = self.model.recipe.decision == "argmax" and y.shape[-1] > 1
        return log if is_softmax else log - jnp.log(jnp.maximum(1 - y, 1e-12))

    def _records(self) -> dict[str, TrainingRecord]:
        found = {prefix: model.training_record for prefix, model in self._imported.items()}
        return {prefix: record for prefix, record in found.items() if record is not None}

    def _tensors(self, model: nnx.Module) -> Tensors:
        leaves = _named(nnx.state(model))
        return {
            name: jax.random.key_data(leaves[name]) if name in self.random_keys else leaves[name]
            for name in self._names
        }

    def _state(self, tensors: Mapping[str, Any]) -> Any:
        keys = {
            n: jax.random.wrap_key_data(tensors[n], impl=i) for n, i in self.random_keys.items()
        }
        return jax.tree.unflatten(self._tree, [keys.get(n, tensors[n]) for n in self._names])


def _named(state: Any) -> Tensors:
    return {
        weight_name(tuple(key.key for key in path if hasattr(key, "key"))): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
