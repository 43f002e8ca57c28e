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
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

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

    def contenders(self) -> Iterator[tuple[str, Contender]]:
        yield from ((name, PEERS[name]) for name in self.peers)
        for count in range(1, GPUS + 1) if GPUS else self.cpu_devices:
            name = f"jaxseg, {count} device{'s' * (count > 1)}"
            yield name, partial(contenders.in_jaxseg, devices=count)
        for memory in self.budgets:
            yield f"jaxseg, `--memory {memory}`", partial(contenders.in_jaxseg, memory=memory)


_TORCH = ("PyTorch eager", "PyTorch channels-last")
SUITES = {
    "2d": Suite(Work((544, 960)), tuple(PEERS)[:5]),
    "3d": Suite(Work((96, 160, 160)), (*_TORCH, *tuple(PEERS)[4:]), repeats=2),
    "train-2d": Suite(Work((544, 960), train=True), _TORCH, repeats=2, cpu_devices=(1,)),
    "train-3d": Suite(Work((48, 80, 80), train=True), _TORCH[:1], cpu_devices=(1,)),
    "4k": Suite(Work((2160, 3840)), (), 1, (1,), ("2GiB", "1GiB")),
    # This takes minutes, so it is run once, compilation included.
    "volume": Suite(Work((200, 300, 300)), _TORCH[:1], 0, (), ("2GiB",)),
}


@dataclass(frozen=True)
class Measured:
    seconds: float
    setup: float
    peak: int
    result: np.ndarray


def _measure(contender: Contender, work: Work, repeats: int) -> Measured:
    warnings.simplefilter("ignore")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    times, results = [], []
    start = time.perf_counter()
    run = contender(work)
    ready = time.perf_counter() - start
    for _ in range(repeats + 1):
        start = time.perf_counter()
        results.append(run())
        times.append(time.perf_counter() - start)
        del results[1:]
    best = min(times)
    return Measured(best, ready + times[0] - best, _peak_memory(), results[0])


def _peak_memory() -> int:
    """On GPUs, the most on one card. Otherwise, the whole process's."""
    if not GPUS:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    devices = sys.modules["jax"].devices() if torch.cuda.max_memory_allocated() == 0 else []
    used = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in devices]
    return max([torch.cuda.max_memory_allocated(), *used])


def run_suite(suite: Suite) -> report.Table:
    header = ("", "Seconds", "Speed", "Set-up and compile, s", "Peak GiB", "Difference")
    table, first = report.Table(*header), None
    for name, contender in suite.contenders():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                found = pool.submit(_measure, contender, suite.work, suite.repeats).result()
            except (BrokenProcessPool, RuntimeError, ImportError) as error:
                table.add(name, f"failed: {type(error).__name__}", *[""] * 4)
                continue
        first = first or found
        difference = np.abs(found.result - first.result).max() / np.abs(first.result).max()
        table.add(
            *(name, f"{found.seconds:.2f}", f"{first.seconds / found.seconds:.2f}×"),
            f"{found.setup:.1f}" if suite.repeats else "included",
            *(f"{found.peak / 2**30:.1f}", f"{difference:.0e}" if difference else "0"),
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
