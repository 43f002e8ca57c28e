"""How much memory there is: what the user allows, or what the devices and the host really have."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
import psutil

from jaxseg.errors import JaxsegError
from jaxseg.sharding.gpus import memory_of
from jaxseg.sharding.multihost import from_each_process

MIB = 2**20
GIB = 2**30
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": MIB, "gi": GIB, "ti": 2**40}

# cuDNN is reported to fail on a tensor of this many elements.
MAX_GPU_ELEMENTS = 2**31
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def parse_memory(memory: str | int) -> int:
    """Bytes, from a number of them or from text such as "4GiB" or "500MB"."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?)?(b?)\s*", str(memory).lower())
    bare_text = match and isinstance(memory, str) and not (match[2] or match[3])
    amount = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if amount < 1 or (bare_text and amount < 1024):
        raise JaxsegError(f"Cannot read the memory {memory!r}. Give a size and a unit, as in 4GiB.")
    return amount


def format_bytes(nbytes: float, round_up: bool = False) -> str:
    """Bytes in a form that `parse_memory` reads."""
    units = ((GIB, "GiB"), (MIB, "MiB"))
    unit, name = next(((u, n) for u, n in units if nbytes >= u), (1024, "KiB"))
    digits = 2 if nbytes < 10 * unit else 1
    amount = math.ceil((nbytes + 1) / unit * 10**digits) / 10**digits if round_up else nbytes / unit
    return f"{amount:.{digits}f} {name}"


def as_flag(nbytes: float) -> str:
    """A value for `--memory` that is no less than this."""
    return format_bytes(nbytes, round_up=True).replace(" ", "")


def host_memory() -> int:
    """The machine's memory, or the limit of this process's container or cluster job."""
    total = psutil.virtual_memory().total
    for limit in _cgroup_limits():
        with suppress(OSError, ValueError):
            total = min(total, int(limit.read_text()))
    return total


def _cgroup_limits() -> Iterator[Path]:
    """A container's limit is at the root. SLURM's `--mem` is on one of the process's own groups."""
    groups = {Path("/")}
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                groups |= {Path(name), *Path(name).parents}
    for group in groups:
        yield _CGROUPS / group.relative_to("/") / "memory.max"
        yield _CGROUPS / "memory" / group.relative_to("/") / "memory.limit_in_bytes"


def cudnn_margin(capacity: int) -> int:
    """What to leave of a GPU's memory for cuDNN's workspace, which is known only after tuning."""
    return min(max(capacity // 8, GIB), capacity // 2)


def default_budget(devices: Sequence[jax.Device]) -> tuple[int, int]:
    """What each device may hold, and the margin beyond that. CPU devices share the host's."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    if local[0].platform == "cpu":
        return least_over_hosts(int(0.6 * host_memory()) // len(local), devices), 0
    capacity = least_over_hosts(min(map(memory_of, local)), devices)
    return capacity - cudnn_margin(capacity), cudnn_margin(capacity)


def least_over_hosts(nbytes: int, devices: Sequence[jax.Device]) -> int:
    """The least of the hosts' figures, so that all make the same plan."""
    if len({device.process_index for device in devices}) == 1:
        return nbytes
    return int(from_each_process(nbytes // MIB).min()) * MIB


def is_exhaustion(error: Exception) -> bool:
    """Whether an error says that the host or a device ran out of memory."""
    signs = ("resource_exhausted", "out of memory", "alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


@contextmanager
def explaining_exhaustion(advice: str) -> Iterator[None]:
    """Turn a real out-of-memory error into a message with the next thing to try."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        if isinstance(error, JaxsegError) or not is_exhaustion(error):
            raise
        raise JaxsegError(f"Memory ran out. {advice}") from error
