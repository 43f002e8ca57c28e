"""The wrapper's use of the engine: which function runs a listing, and within how much memory."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import torch

from jaxseg.converters.parallel import transfer
from jaxseg.converters.parallel.listed_function import ListedFunction, has_long_numbers
from jaxseg.converters.parallel.listing import Listing
from jaxseg.converters.parallel.tape import Tape
from jaxseg.engine.cache import GRAPH, TABLES
from jaxseg.engine.engine import Engine
from jaxseg.engine.memory import format_bytes, least_over_hosts
from jaxseg.engine.program import Program
from jaxseg.engine.runtime import Runtime, Tf32
from jaxseg.errors import notice
from jaxseg.ops.halo.target import chosen_halos
from jaxseg.ops.numerics import resolve_precision
from jaxseg.sharding.mesh import Layout, default_layout, devices_of

# Two threads that start programs at once could reach the devices in different orders, and then
# each device would wait for another's halo for ever.
_one_at_a_time = threading.RLock()


@dataclass
class _Numbers:
    """The Python numbers in the first listing of a structure, and which have changed since."""

    first: Sequence[float]
    changed: set[int] = field(default_factory=set)

    def note(self, numbers: Sequence[float]) -> None:
        if numbers != self.first:
            pairs = enumerate(zip(numbers, self.first, strict=False))
            self.changed |= {position for position, (new, old) in pairs if new != old}


class Devices:
    """`SpatialParallel` describes the arguments.

    Attributes:
        narrows: Whether float32 ops outside autocast are to run in 16 bits.
    """

    def __init__(
        self, layout: Layout | None, memory: str | int | None, precision: str | None
    ) -> None:
        self.layout = layout
        self.memory = memory
        self.precision = precision
        self.narrows = resolve_precision(precision or "float32")[0].itemsize == 2
        self._runtimes: dict[Any, Runtime] = {}
        self.engine = Engine()

    @property
    def platform(self) -> str:
        """The first call settles which devices a default layout has."""
        if self.layout is None:
            self.layout = default_layout()
        return str(devices_of(self.layout)[0].platform)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """All work of JAX's happens inside this, whatever mesh the caller has set."""
        with _one_at_a_time, transfer.leaving_cuda_as_it_was(), jax.set_mesh(None):
            yield

    def function_for(self, listing: Listing, tape: Tape) -> ListedFunction:
        """A number that has changed since the first such listing is an input from now on."""
        runtime = self._runtime(listing, tape)
        cache = self.engine.cache
        numbers = cache.get(
            ("numbers", listing.structure), lambda: _Numbers(listing.numbers), TABLES
        )
        numbers.note(listing.numbers)
        fixed = tuple(value for i, value in enumerate(listing.numbers) if i not in numbers.changed)
        key = (
            listing.key,
            runtime,
            fixed,
            frozenset(numbers.changed),
            has_long_numbers(listing.numbers),
        )

        def make() -> ListedFunction:
            return ListedFunction(
                listing, numbers.changed, self._beside_pytorch(runtime), self.narrows
            )

        return cache.get(key, make, GRAPH)

    def use_less_memory(self, function: ListedFunction, program: Program) -> None:
        """After a program has run out of memory, lower its function's budget below that."""
        torch.cuda.empty_cache()
        needed = program.bytes_per_device
        notice(
            f"Memory ran out at {format_bytes(needed)} a device, so SpatialParallel will use less."
        )
        runtime = function.problem.runtime
        smaller = runtime.with_budget(int(0.9 * min(needed, runtime.budget)), workspace=0)
        function.problem = replace(function.problem, runtime=smaller)

    def _runtime(self, listing: Listing, tape: Tape) -> Runtime:
        """There is one for each precision that autocast and PyTorch's TF32 settings lead to."""
        dtypes = {op.dtype for op, _ in listing.entries}
        narrow = [name for name in ("bfloat16", "float16") if name in dtypes]
        precision = narrow[0] if narrow and not self.narrows else self.precision or "float32"
        tf32 = Tf32(True, True) if self.precision == "tf32" else None
        if self.precision is None:
            tf32 = Tf32(*(kind not in tape.full_float32 for kind in ("convolutions", "products")))
        key = precision, tf32, chosen_halos()
        if key not in self._runtimes:
            self._runtimes[key] = Runtime(
                self.layout, self.memory, precision, tf32=tf32, caches_by_default=True
            )
        return self._runtimes[key]

    def _beside_pytorch(self, runtime: Runtime) -> Runtime:
        """The runtime, whose default budget leaves out what PyTorch holds on the same cards."""
        if self.memory is not None or runtime.platform != "gpu":
            return runtime
        room = runtime.budget
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            for device in set(runtime.devices).intersection(jax.local_devices()):
                total = torch.cuda.get_device_properties(device.local_hardware_id).total_memory
                taken = torch.cuda.memory_reserved(device.local_hardware_id)
                room = min(room, total - taken - runtime.workspace)
        return runtime.with_budget(
            least_over_hosts(max(room, 0), runtime.devices), runtime.workspace
        )


def allows_tf32(kind: str) -> bool:
    """PyTorch's own setting for "convolutions" or "products"."""
    cudnn: Any = torch.backends.cudnn
    setting = cudnn.conv if kind == "convolutions" else torch.backends.cuda.matmul
    return bool(setting.fp32_precision == "tf32")
