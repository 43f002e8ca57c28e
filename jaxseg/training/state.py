"""What a training step changes, and a checkpoint stores under these fields' names."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxseg.engine.problem import Array, Tensors

# As in PyTorch's GradScaler.
_FIRST_FACTOR = 2**16
_GROWTH_INTERVAL = 2000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LossScale:
    """In float16, the loss is multiplied by `factor`, so that small gradients do not vanish.

    Attributes:
        steps: How many steps have passed since the factor changed.
    """

    factor: Array
    steps: Array

    @staticmethod
    def first() -> "LossScale":
        return LossScale(np.array(_FIRST_FACTOR, np.float32), np.array(0, np.int32))

    def updated(self, is_finite: jax.Array) -> "LossScale":
        """Halve the factor on overflow, and double it after a long run without one."""
        steps = jnp.where(is_finite, self.steps + 1, 0)
        grown = jnp.where(steps < _GROWTH_INTERVAL, self.factor, self.factor * 2)
        factor = jnp.where(is_finite, grown, self.factor / 2).clip(1.0, 2.0**40)
        return LossScale(factor, steps % _GROWTH_INTERVAL)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """`model` has the model's tensors by name, and `optimizer` a state for each parameter group."""

    model: Tensors
    optimizer: list[optax.OptState]
    scale: LossScale


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gradients:
    """What the forward and backward passes over a batch give to the optimisers.

    Attributes:
        loss: The mean over the batch's parts.
        gradients: Those of the trained parameters, by name.
        buffers: The tensors that the forward passes may change, such as running statistics.
    """

    loss: Array
    gradients: Tensors
    buffers: Tensors


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepResult:
    """A step has `failed` if its loss or gradient is not finite, and no loss scale can help."""

    loss: Array
    failed: Array
