"""A whole training step, compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxseg.engine.runtime import Executable, Runtime
from jaxseg.sharding.sharded_state import ShardedState
from jaxseg.training import batch as parts
from jaxseg.training.batch import Part
from jaxseg.training.step import State


@dataclass(frozen=True)
class CompiledStep:
    """A step for one shape, at a `level` of rematerialisation."""

    executable: Executable
    level: str

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self.executable.compiled

    @property
    def bytes_per_device(self) -> int:
        return self.executable.bytes_per_device

    def fits(self, budget: float) -> bool:
        return self.executable.fits(budget)

    def __call__(self, state: State, batch: Sequence[Part]) -> Any:
        return self.compiled(state, [parts.placed(part, self.executable.mesh) for part in batch])


def lower_step(
    step: Callable[..., tuple[State, Any]],
    arguments: Sequence[Any],
    spread: ShardedState,
    runtime: Runtime,
    halos: str | None = None,
) -> Executable:
    """`step(state, *arguments) -> (state, result)`, on the stored state, which it donates."""

    def train_step(state: State, *given: Any) -> Any:
        state, result = step(spread.trim(state), *given)
        return spread.pad(state), result

    outputs = spread.shardings(), NamedSharding(spread.mesh, PartitionSpec())
    jitted = jax.jit(train_step, out_shardings=outputs, donate_argnums=0, keep_unused=True)
    return runtime.lower(jitted, (spread.stored(), *arguments), spread.mesh, halos)
