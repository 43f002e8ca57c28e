"""What training needs to know of a model: its parameters, and how PyTorch would train it."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import DTypeLike

from jaxseg._utils.formatting import abbreviate
from jaxseg.aten.schema import TrainingRecord
from jaxseg.engine.problem import Tensors
from jaxseg.errors import JaxsegError, notice
from jaxseg.models.base import Outputs, as_model, weight_name
from jaxseg.models.functional import FunctionalModel, named_leaves
from jaxseg.models.imported import Imported
from jaxseg.models.output_geometry import OutputGeometry, output_geometry
from jaxseg.ops.numerics import at_least_float32
from jaxseg.ops.pointwise import cast, pointwise
from jaxseg.ops.resize import resize
from jaxseg.ops.row_tables import centre
from jaxseg.recipe import Recipe
from jaxseg.sharding.transfer import fetch

# Names with `*` for any text. A name also stands for everything under it.
Patterns = str | Sequence[str]


class TrainableModel(FunctionalModel):
    """A model in both modes.

    Attributes:
        parameters: The names of the tensors that can be trained.
        frozen: Those that had `requires_grad=False` in PyTorch.
        written: The tensors that a converted model's forward pass changes.
        outputs: The channels of its logits, which are known once it has been traced.
    """

    def __init__(self, model: nnx.Module) -> None:
        super().__init__(model, "Training", modes=[True, False])
        self.outputs = 0
        parameters = named_leaves(nnx.state(model, nnx.Param))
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
        self.frozen = [prefix + name for prefix, r in records.items() for name in r.frozen]
        self.written = {
            prefix + name
            for prefix, part in self._imported.items()
            for name in part.written_in_training()
        }

    @property
    def _recipe(self) -> Recipe:
        return as_model(self.model).recipe

    @property
    def gives_images(self) -> bool:
        """Whether its recipe says that its outputs are values, and not classes."""
        return self._recipe.decision == "none"

    def read(self) -> dict[str, np.ndarray]:
        """A copy of the model's tensors, on the host."""
        tensors = self.tensors_of(self.model).items()
        return {name: fetch(a) if isinstance(a, jax.Array) else np.array(a) for name, a in tensors}

    def write(self, tensors: Tensors, model: nnx.Module) -> None:
        """Give these tensors to the model, or to a clone of it."""
        nnx.update(model, self.state_from(jax.device_put(tensors)))

    def select(self, patterns: Patterns) -> list[str]:
        """The parameters that any pattern matches, under any of their names."""
        names = {name: name for name in self.parameters} | getattr(self.model, "aliases", {})
        chosen: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            forms = (pattern, pattern.rstrip(".") + ".*")
            matches = {
                own for name, own in names.items() if any(fnmatchcase(name, f) for f in forms)
            }
            if not matches.intersection(self.parameters):
                starts = list(dict.fromkeys(".".join(n.split(".")[:2]) for n in self.parameters))
                raise JaxsegError(
                    f"No parameter is named {pattern!r}. This model's names start with "
                    f"{abbreviate(starts, 12)}."
                )
            chosen |= matches
        return [name for name in self.parameters if name in chosen]

    def in_batch_norm(self, name: str) -> bool:
        """Whether a parameter's layer keeps a running mean, under PyTorch's name or Flax's."""
        layer = name[: name.rfind(".") + 1]
        return any(layer + mean in self.names for mean in ("running_mean", "mean"))

    def logits(
        self, tensors: Tensors, inputs: Sequence[jax.Array], train: bool, dtype: DTypeLike
    ) -> tuple[Outputs, dict[str, jax.Array]]:
        """The outputs, whose heads are logits, and the tensors as training leaves them."""
        outputs, after = self.apply(tensors, inputs, train, dtype)
        self.outputs = outputs.heads[0].shape[-1]
        heads = [pointwise([y], fn=partial(self._as_logits, train=train)) for y in outputs.heads]
        named = {
            name: cast(y, jnp.float32) if y.dtype.name in ("bfloat16", "float16") else y
            for name, y in outputs.named.items()
        }
        return Outputs(heads, named, outputs.structure), after

    def unreached(self, shape: Sequence[int]) -> set[str]:
        """The parameters that PyTorch gives no gradient at this input shape, and so never steps."""
        return {
            prefix + name
            for prefix, model in self._imported.items()
            for name in model.unreached_in_training(shape[:-1])
        }

    def aligned(
        self, logits: jax.Array, labels: Any, shape: Sequence[int]
    ) -> tuple[jax.Array, jax.Array]:
        """Put both on one grid. Labels lose a border if the network does, or logits are resized."""
        size = tuple(shape[1:-1])
        given = logits.shape[1:-1]
        if labels.shape[1:-1] == given or labels.shape[1:-1] != size:
            return logits, labels
        if output_geometry(self.model, shape) == OutputGeometry(given, loses_border=True):
            return logits, centre(labels, given)
        return resize(logits, size), labels

    def _as_logits(self, y: jax.Array, train: bool) -> jax.Array:
        """Undo a sigmoid or softmax that the network ends in."""
        y = at_least_float32(y)
        if self.gives_images:
            return y
        activated = self._recipe.activated
        for record in self._records().values():
            if train and record.activated is not None:
                activated = record.activated
        if not activated:
            return y
        log = jnp.log(y + 1e-12)
        is_softmax = self._recipe.decision == "argmax" and y.shape[-1] > 1
        return log if is_softmax else log - jnp.log(jnp.maximum(1 - y, 1e-12))

    def _records(self) -> dict[str, TrainingRecord]:
        records = {prefix: model.training_record for prefix, model in self._imported.items()}
        return {prefix: record for prefix, record in records.items() if record is not None}
