"""Time jaxseg beside its peers in one run, and write the tables in docs/benchmarks.md.

    python -m benchmarks.speed [--write] [SUITE ...]

Each contender has a process of its own. On a machine with GPUs, they all use the GPUs, and jaxseg
is also timed on each number of cards.
"""

import argparse
import multiprocessing
import os
import platform
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import contenders, report
from benchmarks.contenders import PEERS, Runner, Work

Contender = Callable[[Work], Runner]
GPUS = torch.cuda.device_count()


@dataclass(frozen=True)
class Suite:
    """The first row is the reference. `budgets` are further runs of jaxseg on one device."""

    work: Work
    peers: tuple[str, ...]
    repeats: int = 3
    cpu_devices: tuple[int, ...] = (1, 2)
    budgets: tuple[str, ...] = ()
    wrapped: bool = False

    def contenders(self) -> Iterator[tuple[str, Contender]]:
        yield from ((name, PEERS[name]) for name in self.peers)
        for count in range(1, GPUS + 1) if GPUS else self.cpu_devices:
            name = "jaxseg, 1 device" if count == 1 else f"jaxseg, {count} devices"
            yield name, partial(contenders.in_jaxseg, devices=count)
            if self.wrapped:
                wrapper = partial(contenders.spatial_parallel, devices=count)
                yield name.replace("jaxseg", "`SpatialParallel`"), wrapper
        for memory in self.budgets:
            yield f"jaxseg, `--memory {memory}`", partial(contenders.in_jaxseg, memory=memory)


_TORCH = ("PyTorch eager", "PyTorch channels-last")
SUITES = {
    "2d": Suite(Work((544, 960)), tuple(PEERS)[:5], repeats=7),
    "3d": Suite(Work((96, 160, 160)), (*_TORCH, *tuple(PEERS)[4:])),
    "train-2d": Suite(Work((544, 960), train=True), _TORCH[:1], 2, (4,), wrapped=True),
    "train-tiles": Suite(Work((544, 960), train=True), (), 1, (1,), ("0.95GiB",)),
    "train-3d": Suite(Work((48, 80, 80), train=True), _TORCH[:1], cpu_devices=(1,)),
    "4k": Suite(Work((2160, 3840)), (), 1, (1,), ("2GiB", "1GiB")),
    # This takes minutes, so it is run once, compilation included.
    "volume": Suite(Work((200, 300, 300)), _TORCH[:1], 0, (), ("2GiB",)),
}


@dataclass
class Measured:
    """`ready` is the time to set up, and `result` is the first run's."""

    ready: float = 0
    times: list[float] = field(default_factory=list)
    peak: int = 0
    result: Any = None
    failure: str = ""


# In a contender's own process: its runner, and what has been measured so far.
_mine: list[tuple[Runner, Measured]] = []


def _run_again(contender: Contender, work: Work) -> Measured:
    if not _mine:
        warnings.simplefilter("ignore")
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        start = time.perf_counter()
        _mine.append((contender(work), Measured(ready=time.perf_counter() - start)))
    run, found = _mine[0]
    start = time.perf_counter()
    result = run()
    found.times.append(time.perf_counter() - start)
    found.result = result if found.result is None else found.result
    found.peak = _peak_memory()
    return found


def _in_turns(group: dict[str, Contender], suite: Suite) -> dict[str, Measured]:
    """Contenders take turns, so that a slow minute on a shared machine is slow for them all."""
    found = {name: Measured() for name in group}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in group}
        for name in list(group) * (suite.repeats + 1):
            try:
                if not found[name].failure:
                    found[name] = pools[name].submit(_run_again, group[name], suite.work).result()
            except (RuntimeError, ImportError) as error:
                found[name].failure = type(error).__name__
    return found


def _peak_memory() -> int:
    """On GPUs, the most on one card. Otherwise, the whole process's."""
    if not GPUS:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    devices = sys.modules["jax"].devices() if torch.cuda.max_memory_allocated() == 0 else []
    used = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices]
    return max([torch.cuda.max_memory_allocated(), *used])


def run_suite(suite: Suite) -> report.Table:
    header = ("", "Seconds", "Speed", "Set-up and compile, s", "Peak GiB", "Difference")
    table = report.Table(*header)
    first = None
    everyone = dict(suite.contenders())
    # On GPUs they go one by one, because an idle process keeps its memory.
    groups = [{name: everyone[name]} for name in everyone] if GPUS else [everyone]
    for name, found in (row for group in groups for row in _in_turns(group, suite).items()):
        if found.failure:
            table.add(name, f"failed: {found.failure}", *[""] * 4)
            continue
        first = first or found
        best = min(found.times)
        difference = np.abs(found.result - first.result).max() / np.abs(first.result).max()
        table.add(
            name,
            f"{best:.2f}",
            f"{min(first.times) / best:.2f}×",
            f"{found.ready + found.times[0] - best:.1f}" if suite.repeats else "included",
            f"{found.peak / 2**30:.1f}",
            f"{difference:.0e}" if difference else "0",
        )
    return table


def machine() -> str:
    """The hardware and the versions, for a table's caption."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next(
        (line.partition(": ")[2] for line in lines if "model name" in line), platform.machine()
    )
    hardware = (
        f"{GPUS} × {torch.cuda.get_device_name()}" if GPUS else f"{os.cpu_count()} cores of {cpu}"
    )
    versions = " and ".join(f"{name} {metadata.version(name)}" for name in ("jax", "torch"))
    return f"Run on {hardware}, with {versions}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"Any of {', '.join(SUITES)}. Default: all.")
    parser.add_argument("--write", action="store_true", help="Rewrite the tables in the docs.")
    arguments = parser.parse_args()
    for name in arguments.suites or SUITES:
        print(f"\n{name}")
        table = run_suite(SUITES[name])
        if arguments.write:
            table.write("benchmarks.md", name, machine())


if __name__ == "__main__":
    main()
