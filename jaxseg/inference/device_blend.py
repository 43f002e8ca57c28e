"""Blending the outputs of overlapping windows on the devices.

The sum is held in slabs along the first axis. Windows come in the order of that axis, so only a few
slabs are open at once, and each leaves for the host when no later window reaches it. Every device
holds some of the classes of every open slab, so wherever a window lies, adding it is local.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxseg._utils.arithmetic import ceil_div
from jaxseg.engine.runtime import Executable, Runtime
from jaxseg.inference.snapshot import Decision
from jaxseg.inference.whole import WholeProgram
from jaxseg.sharding import transfer

# The weighted sum of the outputs, and the sum of the weights.
Slab = tuple[jax.Array, jax.Array]
# DeviceBlend to a window's length. Thinner ones hold less, and take more calls.
_SLABS_A_WINDOW = 4
# A slab's other sides are rounded up to this, so that images of like sizes share its programs.
_ROUND = 32


@dataclass(frozen=True)
class _Steps:
    """The arithmetic on slabs of a `shape`, for the network's `outputs` on windows of a `size`."""

    mesh: Mesh
    outputs: jax.ShapeDtypeStruct
    size: tuple[int, ...]
    shape: tuple[int, ...]
    rule: Decision

    @property
    def classes(self) -> int:
        """With those that even out the devices' shares."""
        return self.outputs.shape[-1] + -self.outputs.shape[-1] % self.mesh.size

    def by_class(self, axis: int) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.mesh.axis_names))

    def blank(self) -> Slab:
        return jnp.zeros((*self.shape, self.classes), "f4"), jnp.zeros((*self.shape, 1), "f4")

    def exchange(self, placed: jax.Array) -> jax.Array:
        """From a window for each device to some classes of every window."""
        y = transfer.trim(placed, self.outputs.shape)
        return jnp.pad(y, [*[(0, 0)] * (y.ndim - 1), (0, self.classes - y.shape[-1])])

    def add(
        self, slab: Slab, y: jax.Array, weights: jax.Array, corners: jax.Array, span: jax.Array
    ) -> Slab:
        """Add the windows from `span[0]` to `span[1]`. Their corners are relative to the slab's."""
        y = y.reshape(len(y), *self.size, -1)

        def add_one(i: jax.Array, slab: Slab) -> Slab:
            rows = jnp.arange(self.shape[0]) - corners[i, 0]
            inside = ((rows >= 0) & (rows < self.size[0])).reshape(-1, *[1] * len(self.size))
            rows = rows.clip(0, self.size[0] - 1)
            weight = weights[rows][..., None]
            zero = jnp.zeros((), corners.dtype)
            start = (zero, *corners[i, 1:], zero)

            def plus(total: jax.Array, term: jax.Array) -> jax.Array:
                old = lax.dynamic_slice(total, start, term.shape)
                return lax.dynamic_update_slice(total, old + jnp.where(inside, term, 0), start)

            return plus(slab[0], y[i, rows] * weight), plus(slab[1], weight)

        return lax.fori_loop(span[0], span[1], add_one, slab)

    def finish(self, slab: Slab) -> jax.Array:
        """The decision or else the logits, class by class, which is how they will be resampled."""
        mean = slab[0] / slab[1]
        result = self.rule(mean[..., : self.outputs.shape[-1]]) if self.rule else mean
        return jnp.moveaxis(result, -1, 0)


@lru_cache(maxsize=16)
def _lowered(steps: _Steps, runtime: Runtime) -> dict[str, Executable]:
    mesh = steps.mesh
    outputs = steps.outputs
    dims = len(steps.size)
    whole = NamedSharding(mesh, PartitionSpec())

    def lower(function: Callable[..., Any], out: Any, *arguments: Any, **how: Any) -> Executable:
        return runtime.lower(jax.jit(function, out_shardings=out, **how), arguments, mesh)

    def array(shape: Sequence[int], dtype: Any, sharding: NamedSharding = whole) -> Any:
        return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=sharding)

    held = (steps.by_class(dims), whole)
    shared_out = steps.by_class(outputs.ndim - 1)
    slab = array((*steps.shape, steps.classes), "f4", held[0]), array((*steps.shape, 1), "f4")
    y = array((*outputs.shape[:-1], steps.classes), "f4", shared_out)
    places = array((outputs.shape[0], dims), "i4"), array((2,), "i4")
    programs = {
        "blank": lower(steps.blank, held),
        "add": lower(steps.add, held, slab, y, array(steps.size, "f4"), *places, donate_argnums=0),
        "finish": lower(steps.finish, whole if steps.rule else steps.by_class(0), slab),
    }
    if mesh.size > 1:
        placed = transfer.padded(outputs.shape, outputs.dtype, mesh)
        programs["exchange"] = lower(steps.exchange, shared_out, placed)
    return programs


class DeviceBlend:
    """The blend of a `network`'s outputs over an `extent`.

    `groups` has the corners of each batch's windows, sorted, and `weights` a window's shape.
    """

    def __init__(
        self,
        network: WholeProgram,
        groups: Sequence[np.ndarray],
        weights: np.ndarray,
        extent: Sequence[int],
        rule: Decision,
    ) -> None:
        self._network = network
        self._groups = groups
        self._weights = weights
        self._extent = tuple(map(int, extent))
        self._mesh = network.executable.mesh
        self._thickness = ceil_div(len(weights), _SLABS_A_WINDOW)
        shape = (self._thickness, *(n + -n % _ROUND for n in self._extent[1:]))
        self._steps = _Steps(self._mesh, network.output, weights.shape, shape, rule)
        self._programs = _lowered(self._steps, network.runtime)

    def _reached(self, corners: np.ndarray) -> range:
        """The slabs from the first that some windows lie in to the last."""
        stop = corners[-1, 0] + len(self._weights)
        return range(corners[0, 0] // self._thickness, ceil_div(stop, self._thickness))

    @property
    def bytes_per_device(self) -> int:
        """With the network, and with finished slabs on their way to the host."""
        steps = self._steps
        most = max(len(self._reached(corners)) for corners in self._groups)
        (result,) = jax.tree.leaves(self._programs["finish"].lowered.out_info)
        leaving = result.size * result.dtype.itemsize // (1 if steps.rule else self._mesh.size)
        slab = 4 * math.prod(steps.shape) * (steps.classes // self._mesh.size + 1)
        step = max(program.bytes_per_device for program in self._programs.values())
        return self._network.bytes_per_device + most * (slab + leaving) + step

    def blend(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        """`(*extent, channels)`. The host cuts batches and takes slabs as the devices work."""
        run = {name: program.compiled for name, program in self._programs.items()}
        (kind,) = jax.tree.leaves(self._programs["finish"].lowered.out_info)
        channels = kind.shape[0] if self._steps.rule else self._network.output.shape[-1]
        result = np.empty((channels, *self._extent), kind.dtype)
        weights = transfer.replicated(self._weights, self._mesh)
        slabs: dict[int, Slab] = {}
        finished: dict[int, jax.Array] = {}
        still_open = [*(self._reached(corners).start for corners in self._groups[1:]), math.inf]
        for batch, corners, first_open in zip(batches, self._groups, still_open, strict=True):
            x = transfer.place(batch, self._mesh)
            jax.block_until_ready((slabs, finished))
            y = self._network.on_devices(x)
            y = run["exchange"](y) if "exchange" in run else y
            for number in self._reached(corners):
                places = transfer.replicated(self._places(corners, number), self._mesh)
                slabs[number] = run["add"](slabs.get(number) or run["blank"](), y, weights, *places)
            del y
            self._collect(finished, result)
            finished = {n: run["finish"](slabs.pop(n)) for n in list(slabs) if n < first_open}
        self._collect(finished, result)
        return np.moveaxis(result, 0, -1)

    def _places(self, corners: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray]:
        """What `add` is told of a batch's windows, for one slab."""
        within = np.zeros((self._network.output.shape[0], corners.shape[1]), np.int32)
        within[: len(corners)] = corners
        within[:, 0] -= number * self._thickness
        span = np.searchsorted(within[: len(corners), 0], [1 - len(self._weights), self._thickness])
        return within, span.astype(np.int32)

    def _collect(self, finished: dict[int, jax.Array], result: np.ndarray) -> None:
        while finished:
            number, slab = finished.popitem()
            transfer.fetch_into(result[:, number * self._thickness :][:, : self._thickness], slab)
