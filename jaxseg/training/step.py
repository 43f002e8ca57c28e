"""The arithmetic of a training step and of a validation, as pure functions for the engine."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxseg.engine.problem import Array, Tensors
from jaxseg.errors import JaxsegError
from jaxseg.models.base import Outputs
from jaxseg.ops.numerics import resolve_precision
from jaxseg.ops.pointwise import apply, cast
from jaxseg.training.batch import Batch
from jaxseg.training.network import TrainableModel
from jaxseg.training.param_groups import Group
from jaxseg.training.scoring import losses, metrics
from jaxseg.training.state import Gradients, LossScale, StepResult, TrainState

T = TypeVar("T")
Loss = Callable[..., jax.Array]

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
    """Each map of a `batch` here has a channel axis. `lacks_channels` says which came without one.

    `active` are the numbers of the parameter groups that a step updates.
    """

    network: TrainableModel
    groups: Sequence[Group]
    options: StepOptions

    def trained(self, active: Sequence[int]) -> list[str]:
        return [name for i in active for name in self.groups[i].names]

    def buffers(self, tensors: dict[str, T]) -> dict[str, T]:
        """Those of the model's tensors that a forward pass may change."""
        steady = set(self.network.parameters) - self.network.written
        return {name: tensors[name] for name in self.network.names if name not in steady}

    @property
    def compares_images(self) -> bool:
        """Whether the labels are images, and not classes."""
        return self.network.gives_images or losses.compares_images(self.options.loss)

    def first_state(self, tensors: Tensors) -> TrainState:
        optimizers = [g.optimizer.init({n: tensors[n] for n in g.names}) for g in self.groups]
        return TrainState(tensors, optimizers, LossScale.first())

    def loss_factor(self, state: TrainState) -> Array | int:
        """What the loss is multiplied by before it is differentiated."""
        return state.scale.factor if self.options.precision == "float16" else 1

    def loss_and_buffers(
        self, tensors: Tensors, batch: Batch, lacks_channels: Batch
    ) -> tuple[jax.Array, Tensors]:
        """The forward half of a step. It is built from `ops` alone, so that it has a graph."""
        outputs, written = self.forward(batch.inputs, tensors, train=True)
        buffers: Tensors = {
            name: cast(written[name], old.dtype, is_map=False)
            for name, old in self.buffers(tensors).items()
        }
        return self.criterion(outputs, batch, lacks_channels), buffers

    def validate(
        self, tensors: Tensors, batch: Batch, lacks_channels: Batch
    ) -> tuple[dict[str, jax.Array], tuple[()]]:
        """The loss and what the metrics are made from, in eval mode. There are no extras."""
        outputs, _ = self.forward(batch.inputs, tensors, train=False)
        loss = self.criterion(outputs, batch, lacks_channels)
        maps = self._aligned(outputs.heads[0], batch)
        if self.compares_images:
            return {"loss": loss, "mse": metrics.squared_errors(*maps)}, ()
        return {"loss": loss, "counts": metrics.counts(maps[0], maps[1])}, ()

    def update(
        self,
        state: TrainState,
        step: Gradients,
        active: Sequence[int],
        shape: Sequence[int],
        value_fn: Callable[[Tensors], jax.Array] | None = None,
    ) -> tuple[TrainState, StepResult]:
        """Apply a step's gradients and buffers. If any is not finite, no parameter changes.

        Args:
            state: The state before the step.
            step: What the forward and backward passes gave.
            active: The groups to update.
            shape: The shape of the image, on which it depends which parameters PyTorch skips.
            value_fn: Gives the loss at other parameters, for an optimiser with a line search.
        """
        loss = step.loss
        old_buffers = {name: state.model[name] for name in step.buffers}
        tensors = state.model | _select(jnp.isfinite(loss), step.buffers, old_buffers)
        # A sum is not finite if any term is not, and costs less than asking of each.
        is_finite = jnp.isfinite(loss + sum((g * 0).sum() for g in step.gradients.values()))

        updated: Tensors = {}
        optimizers = list(state.optimizer)
        for i in active:
            group = self.groups[i]
            parameters = {name: tensors[name] for name in group.names}
            gradients = {name: step.gradients[name] for name in group.names}
            changes, optimizer = group.optimizer.update(
                gradients,
                optimizers[i],
                parameters,
                value=loss,
                grad=gradients,
                value_fn=value_fn or _no_line_search,
            )
            updated |= _select(is_finite, optax.apply_updates(parameters, changes), parameters)
            optimizers[i] = _select(is_finite, optimizer, optimizers[i])
        # PyTorch's optimisers skip a parameter that has no gradient, weight decay and all.
        unreached = self.network.unreached(shape)
        updated = {name: array for name, array in updated.items() if name not in unreached}

        failed = ~is_finite & (~jnp.isfinite(loss) | (self.loss_factor(state) <= 1))
        is_scaled = self.options.precision == "float16"
        scale = state.scale.updated(is_finite) if is_scaled else state.scale
        return TrainState(tensors | updated, optimizers, scale), StepResult(loss, failed)

    def forward(
        self, inputs: Any, tensors: Tensors, train: bool
    ) -> tuple[Outputs, dict[str, jax.Array]]:
        """The outputs, and the model's tensors as the call leaves them."""
        dtype, _ = resolve_precision(self.options.precision)
        return self.network.logits(tensors, jax.tree.leaves(inputs), train, dtype)

    def criterion(self, outputs: Outputs, batch: Batch, lacks_channels: Batch) -> jax.Array:
        """The loss. A user's own gets whole arrays, with a channel axis only if they came so."""
        loss = self.options.loss
        if losses.is_built_in(loss):
            maps = self._aligned(outputs.heads[0], batch)
            return losses.deep_supervision_loss(partial(_called, loss), maps, outputs.heads[1:])
        if list(outputs.named) == [""] and batch.has_one_label_array:
            logits, *targets = self._aligned(outputs.heads[0], batch)
            arguments = [Outputs([], {"": logits}), *targets]
        else:
            arguments = [replace(outputs, heads=[]), *batch.targets]
        return apply(*arguments, fn=partial(_own_loss, loss, lacks_channels.targets))

    def _aligned(self, logits: jax.Array, batch: Batch) -> list[jax.Array]:
        """The logits, the labels that are scored and any weight map, on one grid."""
        targets = (batch.mask, *batch.targets[1:])
        pairs = [self.network.aligned(logits, target, batch.image.shape) for target in targets]
        return [pairs[0][0], *(target for _, target in pairs)]


def _called(loss: Loss, logits: jax.Array, labels: jax.Array, *weights: jax.Array) -> jax.Array:
    return loss(logits, labels, weight_map=weights[0]) if weights else loss(logits, labels)


def _own_loss(loss: Loss, lacks_channels: Any, outputs: Outputs, *targets: Any) -> jax.Array:
    targets = jax.tree.map(lambda x, lacks: x[..., 0] if lacks else x, targets, lacks_channels)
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


def _is_of_pytorch(thing: object) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in _PYTORCH


def _no_line_search(candidate: Tensors) -> jax.Array:
    raise JaxsegError(
        "An optimiser with a line search cannot take a step in tiles. Choose another, or give more "
        "memory or devices."
    )


def _select(take_new: jax.Array, new: Any, old: Any) -> Any:
    """One of two trees of arrays, in the old one's types."""
    return jax.tree.map(lambda a, b: jnp.where(take_new, a, b).astype(b.dtype), new, old)
