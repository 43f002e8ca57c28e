"""One training step and one validation pass, as pure functions for `Trainer` to compile.

The state is a dict: "model" has the model's tensors by name, "optimizer" a state for each group,
and "scale" the loss scale of float16 with the number of steps since it changed.
"""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxseg.engine.remat import rematerialised
from jaxseg.errors import JaxsegError
from jaxseg.models.base import Outputs
from jaxseg.ops.numerics import resolve_precision
from jaxseg.ops.pointwise import apply, cast
from jaxseg.sharding.annotate import replicate
from jaxseg.training import batch as parts
from jaxseg.training.batch import Part
from jaxseg.training.network import PureModel, Tensors
from jaxseg.training.param_groups import Group
from jaxseg.training.scoring import losses, metrics

State = dict[str, Any]
Loss = Callable[..., jax.Array]
# From the trained tensors, the others and a part: the loss, and the tensors as they are left.
LossOf = Callable[[Tensors, Tensors, Any], tuple[jax.Array, Tensors]]

# As in PyTorch's GradScaler.
FIRST_SCALE = {"factor": np.float32(2**16), "steps": np.int32(0)}
_GROWTH_INTERVAL = 2000
_PYTORCH = ("torch", "torchvision", "monai", "fastai", "segmentation_models_pytorch")
_PYTORCH_LOSS = (
    "The loss is PyTorch's, but fit computes in JAX. To keep it, and your own training loop, wrap "
    "the PyTorch model: model = jaxseg.SpatialParallel(model). Or use one of jaxseg.losses."
)


@dataclass(frozen=True)
class StepOptions:
    """How a step computes. `jaxseg.fit` describes each."""

    precision: str = "float32"
    memory: str | int | None = None
    accumulate: int = 1
    shard_weights: bool = False
    loss: Loss = losses.dice_cross_entropy

    def __post_init__(self) -> None:
        resolve_precision(self.precision)
        function = getattr(self.loss, "func", self.loss)
        if any(map(_is_of_pytorch, (function, *type(function).__mro__))):
            raise JaxsegError(_PYTORCH_LOSS)
        if self.accumulate < 1:
            raise JaxsegError(f"accumulate must be at least 1, not {self.accumulate}.")


@dataclass(frozen=True)
class StepFunctions:
    """The arithmetic. Each map of a part has a channel axis, and `flat` says which came without."""

    network: PureModel
    groups: Sequence[Group]
    options: StepOptions

    def trained(self, active: Sequence[int]) -> list[str]:
        return [name for i in active for name in self.groups[i].names]

    def buffers(self, tensors: Tensors) -> Tensors:
        """Those that a forward pass may change."""
        steady = set(self.network.parameters) - self.network.written
        return {name: array for name, array in tensors.items() if name not in steady}

    @property
    def compares_images(self) -> bool:
        """Whether the labels are images, and not classes."""
        return self.network.gives_images or losses.compares_images(self.options.loss)

    def train(
        self,
        state: State,
        batch: Sequence[Any],
        loss_of: LossOf,
        active: Sequence[int],
        shape: Sequence[int],
    ) -> tuple[State, dict[str, jax.Array]]:
        """Update the `active` groups from the mean gradient of a batch's parts."""
        tensors = state["model"]
        factor = state["scale"]["factor"] if self.options.precision == "float16" else 1
        found = self._gradients(self.trained(active), tensors, batch, loss_of, factor)

        def value_fn(candidate: Tensors) -> jax.Array:
            others = tensors | found[2]
            return jnp.stack([loss_of(candidate, others, p)[0] for p in batch]).mean()

        return self.update(state, found, active, shape, value_fn)

    def update(
        self,
        state: State,
        found: tuple[jax.Array, Tensors, Tensors],
        active: Sequence[int],
        shape: Sequence[int],
        value_fn: Callable[[Tensors], jax.Array] | None = None,
    ) -> tuple[State, dict[str, jax.Array]]:
        """Take the loss, gradients and buffers that were `found` on inputs of this shape.

        A step whose loss or gradient is not finite changes no parameter. It reports that it
        `failed`, unless a smaller loss scale may mend it. `value_fn` gives the loss at other
        parameters, for the optimisers that search along a line.
        """
        tensors = state["model"]
        scale = state["scale"]
        loss, gradients, written = found
        is_scaled = self.options.precision == "float16"
        factor = scale["factor"] if is_scaled else 1
        tensors = tensors | _either(jnp.isfinite(loss), written, {n: tensors[n] for n in written})
        unreached = self.network.unreached(shape)
        # A sum is not finite if any term is not, and costs less than asking of each.
        finite = jnp.isfinite(loss + sum((g * 0).sum() for g in gradients.values()))

        updated: Tensors = {}
        optimizers = list(state["optimizer"])
        for i in active:
            own, slopes = ({n: t[n] for n in self.groups[i].names} for t in (tensors, gradients))
            changes, optimizer = self.groups[i].optimizer.update(
                slopes, optimizers[i], own, value=loss, grad=slopes, value_fn=value_fn or _no_search
            )
            updated |= _either(finite, optax.apply_updates(own, changes), own)
            optimizers[i] = _either(finite, optimizer, optimizers[i])
        # PyTorch's optimisers skip a parameter that has no gradient, weight decay and all.
        updated = {name: array for name, array in updated.items() if name not in unreached}
        failed = ~finite & (~jnp.isfinite(loss) | (factor <= 1))
        scale = _rescaled(scale, finite) if is_scaled else scale
        state = {"model": tensors | updated, "optimizer": optimizers, "scale": scale}
        return state, {"loss": loss, "failed": failed}

    def validate(self, tensors: Tensors, part: Part, flat: Part) -> dict[str, jax.Array]:
        """The loss and what the metrics are made from, in eval mode."""
        outputs = self.forward(part[0], tensors, False)[0]
        found = {"loss": self.criterion(outputs, part, flat)}
        maps = self._aligned(outputs.heads[0], part)
        if self.compares_images:
            return found | {"mse": metrics.squared_errors(*maps)}
        return found | {"counts": metrics.counts(maps[0], maps[1])}

    def loss_and_buffers(
        self, tensors: Tensors, part: Part, flat: Part
    ) -> tuple[jax.Array, Tensors]:
        """The forward half of a step, built from `ops` alone, so that it has a graph."""
        outputs, left = self.forward(part[0], tensors, True)
        buffers = self.buffers(tensors).items()
        kept = {name: cast(left[name], array.dtype, is_map=False) for name, array in buffers}
        return self.criterion(outputs, part, flat), kept

    def _gradients(
        self,
        names: Sequence[str],
        tensors: Tensors,
        batch: Sequence[Any],
        loss_of: LossOf,
        factor: Any,
    ) -> tuple[jax.Array, Tensors, Tensors]:
        """The loss, its gradient in `names`, and the tensors that the forward passes may change."""
        buffers = self.buffers(tensors)

        def scaled(trained: Tensors, buffers: Tensors, part: Part) -> Any:
            loss, left = loss_of(trained, tensors | buffers, part)
            return loss * factor, (loss, {n: left[n].astype(a.dtype) for n, a in buffers.items()})

        def add(carried: Any, part: Part) -> Any:
            total, buffers = carried
            trained = {name: buffers.get(name, tensors[name]) for name in names}
            found, (loss, buffers) = jax.grad(scaled, has_aux=True)(trained, buffers, part)
            return (jax.tree.map(jnp.add, total, found), buffers), loss

        start = {name: jnp.zeros_like(tensors[name]) for name in names}, buffers
        if len(batch) == 1:
            (total, buffers), loss = add(start, batch[0])
        else:
            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *batch)
            (total, buffers), loss = jax.lax.scan(add, start, stacked)
        mean = {name: (g / (factor * len(batch))).astype(g.dtype) for name, g in total.items()}
        return loss.mean(), mean, buffers

    def loss(self, trained: Tensors, rest: Tensors, part: Part, flat: Part, level: str) -> Any:
        """With `flat` and `level` given, a `LossOf`."""
        part = parts.constrained(part)
        run = rematerialised(lambda x, new, old: self.forward(x, old | new, True), level)
        outputs, left = run(part[0], trained, rest)
        return self.criterion(outputs, part, flat), left

    def forward(self, inputs: Any, tensors: Tensors, train: bool) -> tuple[Outputs, Tensors]:
        if self.options.shard_weights:
            tensors = jax.tree.map(replicate, tensors)
        dtype = resolve_precision(self.options.precision)[0]
        inputs = jax.tree.leaves(inputs)
        return self.network(inputs, tensors, train, None if dtype == jnp.float32 else dtype)

    def _aligned(self, logits: jax.Array, part: Part) -> list[jax.Array]:
        """The logits, the labels that are scored and any weight map, on one grid."""
        shape = parts.image(part).shape
        targets = (parts.mask(part), *part[2:])
        pairs = [self.network.aligned(logits, target, shape) for target in targets]
        return [pairs[0][0], *(target for _, target in pairs)]

    def criterion(self, outputs: Outputs, part: Part, flat: Part) -> jax.Array:
        """A user's own loss gets whole arrays, with a channel axis only if they came with one."""
        loss = self.options.loss
        if losses.is_built_in(loss):
            maps = self._aligned(outputs.heads[0], part)
            return losses.deep_supervision_loss(partial(_called, loss), maps, outputs.heads[1:])
        if len(outputs.named) == 1 and "" in outputs.named and parts.has_one_target(part):
            logits, *targets = self._aligned(outputs.heads[0], part)
            given = [Outputs([], {"": logits}), *targets]
        else:
            given = [Outputs([], outputs.named, outputs.structure), *part[1:]]
        return apply(*given, fn=partial(_own_loss, loss, flat[1:]))


def _called(loss: Loss, logits: jax.Array, labels: jax.Array, *weights: jax.Array) -> jax.Array:
    return loss(logits, labels, weight_map=weights[0]) if weights else loss(logits, labels)


def _own_loss(loss: Loss, flat: Part, outputs: Outputs, *targets: Any) -> jax.Array:
    targets = jax.tree.map(lambda x, is_flat: x[..., 0] if is_flat else x, targets, tuple(flat))
    try:
        value = _called(loss, outputs.nested(), *targets)
    except (AttributeError, TypeError, ValueError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        modules = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
        if "Tensor" in str(error) or not modules.isdisjoint(_PYTORCH):
            raise JaxsegError(_PYTORCH_LOSS) from error
        if len(targets) > 1 and "weight_map" in str(error):
            raise JaxsegError(
                "The batches have weight maps, so the loss must take weight_map."
            ) from error
        raise
    if jnp.shape(value):
        raise JaxsegError(f"The loss must be one number, not {value.shape}. Take its mean.")
    return value


def _is_of_pytorch(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in _PYTORCH


def _no_search(candidate: Tensors) -> jax.Array:
    raise JaxsegError(
        "An optimiser that searches along a line cannot take a step in tiles. Choose another, or "
        "give more memory or devices."
    )


def _either(take_new: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(take_new, a, b).astype(b.dtype), new, old)


def _rescaled(scale: dict[str, jax.Array], finite: jax.Array) -> dict[str, jax.Array]:
    """Halve the loss scale on overflow, and double it after a long run without one."""
    steps = jnp.where(finite, scale["steps"] + 1, 0)
    grown = jnp.where(steps < _GROWTH_INTERVAL, scale["factor"], scale["factor"] * 2)
    factor = jnp.where(finite, grown, scale["factor"] / 2).clip(1.0, 2.0**40)
    return {"factor": factor, "steps": steps % _GROWTH_INTERVAL}
