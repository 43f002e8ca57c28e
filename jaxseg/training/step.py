"""One training step and one validation pass, as pure functions for `Trainer` to compile.

The state is a dict: "model" has the model's tensors by name, "optimizer" a state for each group,
and "scale" the loss scale of float16 with the number of steps since it changed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxseg.errors import JaxsegError
from jaxseg.ops.numerics import resolve_precision
from jaxseg.sharding.annotate import constrain, replicate
from jaxseg.training import losses, metrics
from jaxseg.training.groups import Group
from jaxseg.training.network import Network, Tensors
from jaxseg.training.remat import rematerialised

State = dict[str, Any]
Pair = tuple[jax.Array, jax.Array]
Loss = Callable[[jax.Array, jax.Array], jax.Array]

# As in PyTorch's GradScaler.
FIRST_SCALE = {"factor": np.float32(2**16), "steps": np.int32(0)}
_GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class Options:
    """How a step computes. `jaxseg.fit` describes each."""

    precision: str = "float32"
    memory: str | int | None = None
    accumulate: int = 1
    shard_weights: bool = False
    loss: Loss = losses.dice_cross_entropy

    def __post_init__(self) -> None:
        resolve_precision(self.precision)
        if self.accumulate < 1:
            raise JaxsegError(f"accumulate must be at least 1, not {self.accumulate}.")


@dataclass(frozen=True)
class Step:
    """The arithmetic. Inputs and labels are channels-last, and have their real shapes."""

    network: Network
    groups: Sequence[Group]
    options: Options

    def train(
        self, state: State, parts: Sequence[Pair], active: Sequence[int], level: str
    ) -> tuple[State, dict[str, jax.Array]]:
        """Update the `active` groups from the mean gradient of a batch's parts.

        A step whose loss or gradient is not finite changes no parameter. It reports that it
        `failed`, unless a smaller loss scale may mend it.
        """
        tensors, scale = state["model"], state["scale"]
        is_scaled = self.options.precision == "float16"
        factor = scale["factor"] if is_scaled else 1
        trained = {name: tensors[name] for i in active for name in self.groups[i].names}
        loss, gradients, buffers = self._gradients(trained, tensors, parts, level, factor)
        # A sum is not finite if any term is not, and costs less than asking of each.
        finite = jnp.isfinite(loss + sum((g * 0).sum() for g in gradients.values()))

        updated: Tensors = {}
        optimizers = list(state["optimizer"])
        for i in active:
            own, slopes = ({n: t[n] for n in self.groups[i].names} for t in (tensors, gradients))

            def value_fn(candidate: Tensors) -> jax.Array:
                """For the optimisers that search along a line."""
                return jnp.stack(
                    [self._loss(candidate, tensors, p, level)[0] for p in parts]
                ).mean()

            changes, optimizer = self.groups[i].optimizer.update(
                slopes, optimizers[i], own, value=loss, grad=slopes, value_fn=value_fn
            )
            updated |= _either(finite, optax.apply_updates(own, changes), own)
            optimizers[i] = _either(finite, optimizer, optimizers[i])
        updated |= _either(jnp.isfinite(loss), buffers, {name: tensors[name] for name in buffers})
        failed = ~finite & (~jnp.isfinite(loss) | (factor <= 1))
        scale = _rescaled(scale, finite) if is_scaled else scale
        state = {"model": tensors | updated, "optimizer": optimizers, "scale": scale}
        return state, {"loss": loss, "failed": failed}

    def validate(self, tensors: Tensors, x: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
        """The loss and the counts behind the metrics, in eval mode."""
        logits, labels = self._paired(self._forward(x, tensors, False)[0], labels, x, tensors)
        return {"loss": self.options.loss(logits, labels), "counts": metrics.counts(logits, labels)}

    def _gradients(
        self, trained: Tensors, tensors: Tensors, parts: Sequence[Pair], level: str, factor: Any
    ) -> tuple[jax.Array, Tensors, Tensors]:
        parameters = set(self.network.parameters)
        buffers = {name: array for name, array in tensors.items() if name not in parameters}

        def scaled(trained: Tensors, buffers: Tensors, part: Pair) -> Any:
            loss, left = self._loss(trained, tensors | buffers, part, level)
            return loss * factor, (loss, {n: left[n].astype(a.dtype) for n, a in buffers.items()})

        def add(carried: Any, part: Pair) -> Any:
            total, buffers = carried
            found, (loss, buffers) = jax.grad(scaled, has_aux=True)(trained, buffers, part)
            return (jax.tree.map(jnp.add, total, found), buffers), loss

        start = jax.tree.map(jnp.zeros_like, trained), buffers
        if len(parts) == 1:
            (total, buffers), loss = add(start, parts[0])
        else:
            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts)
            (total, buffers), loss = jax.lax.scan(add, start, stacked)
        mean = {name: (g / (factor * len(parts))).astype(g.dtype) for name, g in total.items()}
        return loss.mean(), mean, buffers

    def _loss(self, trained: Tensors, rest: Tensors, part: Pair, level: str) -> Any:
        x, labels = map(constrain, part)
        forward = rematerialised(lambda x, new, old: self._forward(x, old | new, True), level)
        logits, left = forward(x, trained, rest)
        loss = self.options.loss(*self._paired(logits, labels, x, rest))
        if jnp.shape(loss):
            raise JaxsegError(f"The loss must be one number, not {loss.shape}. Take its mean.")
        return loss, left

    def _forward(self, x: jax.Array, tensors: Tensors, train: bool) -> tuple[jax.Array, Tensors]:
        if self.options.shard_weights:
            tensors = jax.tree.map(replicate, tensors)
        dtype = resolve_precision(self.options.precision)[0]
        return self.network(x if dtype == jnp.float32 else x.astype(dtype), tensors, train)

    def _paired(self, logits: jax.Array, labels: jax.Array, x: jax.Array, tensors: Tensors) -> Pair:
        logits, labels = self.network.aligned(logits, labels, x, tensors)
        return logits, labels[..., 0] if labels.shape[-1] == 1 else labels


def _either(take_new: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(take_new, a, b).astype(b.dtype), new, old)


def _rescaled(scale: dict[str, jax.Array], finite: jax.Array) -> dict[str, jax.Array]:
    """Halve the loss scale on overflow, and double it after a long run without one."""
    steps = jnp.where(finite, scale["steps"] + 1, 0)
    grown = jnp.where(steps < _GROWTH_INTERVAL, scale["factor"], scale["factor"] * 2)
    factor = jnp.where(finite, grown, scale["factor"] / 2).clip(1.0, 2.0**40)
    return {"factor": factor, "steps": steps % _GROWTH_INTERVAL}
