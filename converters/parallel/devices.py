"""The wrapper's use of the devices: which program runs a listing, and within how much memory."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import torch

from jaxseg.converters.parallel import transfer
from jaxseg.converters.parallel.listing import Listing
from jaxseg.converters.parallel.program import Program
from jaxseg.converters.parallel.tape import Tape
from jaxseg.engine.memory import format_bytes, least_over_hosts
from jaxseg.engine.runtime import Runtime, Tf32
from jaxseg.errors import notice
from jaxseg.ops.halo.target import chosen_halos
from jaxseg.ops.numerics import resolve_precision
from jaxseg.sharding.mesh import Layout, default_layout, devices_of

_MOST_PROGRAMS = 64
# Two threads that start programs at once could reach the devices in different orders, and then
# each device would wait for another's halo for ever.
_one_at_a_time = threading.RLock()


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
        self._programs: OrderedDict[Any, Program] = OrderedDict()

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

    def program_for(self, listing: Listing, tape: Tape) -> Program:
        """A number that has changed since the last such listing becomes an input from now on."""
        runtime = self._runtime(listing, tape)
        key = listing.key, runtime
        program = self._programs.get(key)
        if program is None:
            program = Program(listing, (), self._beside_pytorch(runtime), self.narrows)
        elif not program.serves(listing.numbers):
            open_numbers = program.changed(listing.numbers).union(program.open_numbers)
            program = Program(listing, open_numbers, program.runtime, self.narrows)
        self._programs[key] = program
        self._programs.move_to_end(key)
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs.popitem(last=False)
        return program

    def smaller(self, program: Program) -> Program:
        """Replace a program that has run out of memory by one that takes the next way to save."""
        torch.cuda.empty_cache()
        needed = program.function.bytes_per_device
        notice(
            f"Memory ran out at {format_bytes(needed)} a device, so SpatialParallel will use less."
        )
        runtime = program.runtime.with_budget(int(0.9 * min(needed, program.runtime.budget)))
        runtime.workspace = 0
        other = Program(program.listing, program.open_numbers, runtime, self.narrows)
        self._programs.update({key: other for key, old in self._programs.items() if old is program})
        return other

    def _runtime(self, listing: Listing, tape: Tape) -> Runtime:
        dtypes = {op.dtype for op, _ in listing.entries}
        narrow = [name for name in ("bfloat16", "float16") if name in dtypes]
        precision = narrow[0] if narrow and not self.narrows else self.precision or "float32"
        tf32 = Tf32(True, True) if self.precision == "tf32" else None
        if self.precision is None:
            tf32 = Tf32(*(kind not in tape.full_float32 for kind in ("convolutions", "products")))
        key = precision, tf32, chosen_halos()
        if key not in self._runtimes:
            self._runtimes[key] = Runtime(self.layout, self.memory, precision, tf32=tf32)
        return self._runtimes[key]

    def _beside_pytorch(self, runtime: Runtime) -> Runtime:
        """With a default budget that leaves out what PyTorch holds on the same cards."""
        if self.memory is not None or runtime.platform != "gpu":
            return runtime
        room = runtime.budget
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            for device in set(runtime.devices).intersection(jax.local_devices()):
                total = torch.cuda.get_device_properties(device.local_hardware_id).total_memory
                taken = torch.cuda.memory_reserved(device.local_hardware_id)
                room = min(room, total - taken - runtime.workspace)
        return runtime.with_budget(least_over_hosts(max(room, 0), runtime.devices))


def allows_tf32(kind: str) -> bool:
    """PyTorch's own setting for "convolutions" or "products"."""
    cudnn: Any = torch.backends.cudnn
    setting = cudnn.conv if kind == "convolutions" else torch.backends.cuda.matmul
    return bool(setting.fp32_precision == "tf32")
