"""How much memory there is: what the user allows, or what the devices and the host really have."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from jaxseg.errors import JaxsegError
from jaxseg.sharding.hosts import everyones

MIB, GIB = 2**20, 2**30
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": MIB, "gi": GIB, "ti": 2**40}

# cuDNN is reported to fail on a tensor of this many elements.
MAX_GPU_ELEMENTS = 2**31


def parse_memory(memory: str | int) -> int:
    """Bytes, from a number of them or from text such as "4GiB" or "500MB"."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?)?(b?)\s*", str(memory).lower())
    bare_text = found and isinstance(memory, str) and not (found[2] or found[3])
    amount = int(float(found[1]) * _UNITS[found[2] or ""]) if found else 0
    if amount < 1 or (bare_text and amount < 1024):
        raise JaxsegError(f"Cannot read the memory {memory!r}. Give a size and a unit, as in 4GiB.")
    return amount


def show(nbytes: float) -> str:
    """Bytes in a form that `parse_memory` reads."""
    unit, name = next(
        ((u, n) for u, n in ((GIB, "GiB"), (MIB, "MiB")) if nbytes >= u), (1024, "KiB")
    )
    return f"{nbytes / unit:.2f} {name}" if nbytes < 10 * unit else f"{nbytes / unit:.1f} {name}"


def host_memory() -> int:
    """The machine's memory, or its container's limit."""
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        import psutil

        total = psutil.virtual_memory().total
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total


def less_margin(capacity: int) -> int:
    """What is left of a GPU's memory after cuDNN's workspace, which no compiled figure counts."""
    return capacity - min(max(capacity // 8, GIB), capacity // 2)


def device_memory(devices: Sequence[jax.Device]) -> int:
    """The default budget for each device. CPU devices share the host's memory."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in local]
    mine = less_margin(min(limits)) if all(limits) else int(0.6 * host_memory()) // len(local)
    return agreed(mine, devices)


def agreed(nbytes: int, devices: Sequence[jax.Device]) -> int:
    """The least of the hosts' figures, so that all make the same plan."""
    if len({device.process_index for device in devices}) == 1:
        return nbytes
    return int(everyones(nbytes // MIB).min()) * MIB


@contextmanager
def explaining_exhaustion(advice: str) -> Iterator[None]:
    """Turn a real out-of-memory error into a message with the next thing to try."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        signs = ("resource_exhausted", "out of memory", "alloc_failed")
        exhausted = isinstance(error, MemoryError) or any(s in str(error).lower() for s in signs)
        if isinstance(error, JaxsegError) or not exhausted:
            raise
        raise JaxsegError(f"Memory ran out. {advice}") from error
