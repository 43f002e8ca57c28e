"""The first run on a GPU: parity with PyTorch, planned against real memory, and speed.

python -m benchmarks.gpu [--out results.jsonl] [--write] [--tiny] [NAME ...]

It needs jaxseg's core dependencies and torch. Each result is saved as it arrives.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import report
from jaxseg._utils.formatting import format_shape

PRECISIONS = ("float32", "tf32", "bfloat16")
PEERS = {"PyTorch eager": False, "torch.compile": True}
Size = tuple[int, ...]


@dataclass(frozen=True)
class Sizes:
    image: Size = (2160, 3840)
    volume: Size = (96, 160, 160)
    training: Size = (544, 960)
    window: Size = (720, 1280)
    budget: str = "2GiB"


TINY = Sizes((64, 96), (8, 16, 16), (32, 48), (32, 48), "2GiB")


@dataclass(frozen=True)
class Measurement:
    """A call of `function` in `benchmarks.gpu_jobs`."""

    name: str
    function: str
    arguments: dict[str, Any]


def checks(sizes: Sizes) -> Iterator[Measurement]:
    """What is not timed, and so may share the card."""
    image = {"size": sizes.image}
    volume = {"size": sizes.volume}
    forward = {
        "2-D": image,
        "2-D, manual halos": {**image, "halos": "manual"},
        "2-D, converted": {**image, "convert": True},
        f"2-D in {sizes.budget}": {**image, "memory": sizes.budget},
        "2-D, tf32": {**image, "precision": "tf32"},
        "2-D, bfloat16": {**image, "precision": "bfloat16"},
        "3-D": volume,
        f"3-D in {sizes.budget}": {"size": [2 * n for n in sizes.volume], "memory": sizes.budget},
    }
    for name, arguments in forward.items():
        yield Measurement(name, "parity", arguments)
    yield Measurement("2-D, windows", "windows_parity", {**image, "window": sizes.window})
    yield Measurement("2-D, gradients", "training_parity", {"size": sizes.training})


def timings(sizes: Sizes) -> Iterator[Measurement]:
    works = {
        f"Forward, {format_shape(sizes.image)}": {"size": sizes.image},
        f"Forward, {format_shape(sizes.volume)}": {"size": sizes.volume},
        f"Training step, {format_shape(sizes.training)}": {"size": sizes.training, "train": True},
    }
    for work, given in works.items():
        for precision in PRECISIONS:
            arguments = {**given, "precision": precision}
            yield Measurement(f"{work}|{precision}|jaxseg", "jaxseg_speed", arguments)
            for peer, is_compiled in PEERS.items():
                name = f"{work}|{precision}|{peer}"
                yield Measurement(name, "torch_speed", {**arguments, "compile": is_compiled})


def work_here(listed: str, out: Path) -> None:
    """Take measurements in this process, and add each result to the file."""
    from benchmarks import gpu_jobs

    for name, function, arguments in json.loads(listed):
        start = time.perf_counter()
        arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
        try:
            result = getattr(gpu_jobs, function)(**arguments)
        except Exception as error:  # One failure must not cost the other results.
            result = {"failed": f"{type(error).__name__}: {error}"[:500]}
        device = gpu_jobs.in_use("torch" if function == "torch_speed" else "jax")
        line = json.dumps(
            {"name": name, "device": device, "took": time.perf_counter() - start, **result}
        )
        print(line, file=sys.stderr, flush=True)
        with out.open("a", encoding="utf-8") as file:
            file.write(line + "\n")


def work_apart(measurements: list[Measurement], out: Path) -> None:
    """A fresh process, so that its peak memory is its own, and is given back when it ends."""
    listed = json.dumps([[m.name, m.function, m.arguments] for m in measurements])
    command = [sys.executable, "-m", "benchmarks.gpu", "--out", str(out), "--worker", listed]
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    subprocess.run(command, env=settings, check=False)


def measure(untimed: list[Measurement], timed: list[Measurement], out: Path, lanes: int) -> None:
    # torch.compile spends minutes on the host, so its cache is filled beside the checks.
    warming = [m for m in timed if m.arguments.get("compile")]
    with ThreadPoolExecutor(lanes) as checking, ThreadPoolExecutor(lanes) as compiling:
        for measurement in untimed:
            checking.submit(work_apart, [measurement], out)
        for measurement in warming:
            arguments = {**measurement.arguments, "tune": False}
            untuned = Measurement(f"warming {measurement.name}", measurement.function, arguments)
            compiling.submit(work_apart, [untuned], Path(os.devnull))
    for function in ("jaxseg_speed", "torch_speed"):
        if mine := [m for m in timed if m.function == function]:
            work_apart(mine, out)


def _gib(nbytes: int | None) -> str:
    return "" if nbytes is None else f"{nbytes / 2**30:.2f}"


def parity_table(untimed: list[Measurement], results: dict[str, Any]) -> report.Table:
    table = report.Table("Work", "Size", "Run as", "Error", "Planned GiB", "Peak GiB")
    for measurement in untimed:
        found = results.get(measurement.name, {"failed": "its process died"})
        if "failed" in found:
            error = f"failed: {found['failed'][:80]}"
        elif "differing" in found:
            error = f"{found['differing']:.0e} of the pixels"
        else:
            own = f" (PyTorch's own: {found['own']:.0e})" if "own" in found else ""
            error = f"{found['error']:.0e}{own}"
        size = format_shape(measurement.arguments["size"])
        strategy = found.get("strategy", "")
        memory = _gib(found.get("planned")), _gib(found.get("peak"))
        table.add(measurement.name, size, strategy, error, *memory)
    return table


def speed_table(timed: list[Measurement], results: dict[str, Any], device: str) -> report.Table:
    """Milliseconds, and for a peer its time as a multiple of jaxseg's."""
    table = report.Table("Work", "Precision", "jaxseg, first call", "jaxseg", *PEERS)
    for row in dict.fromkeys(m.name.rpartition("|")[0] for m in timed):
        ours = results.get(f"{row}|jaxseg", {})
        cells = [f"{ours['first']:.0f} s" if "first" in ours else ""]
        for contender in ("jaxseg", *PEERS):
            found = results.get(f"{row}|{contender}", {})
            if "seconds" not in found:
                cells.append("failed" if found else "")
            elif (found["device"] == "cpu") != (device == "cpu"):
                cells.append(f"left out: it ran on {found['device']}")
            elif found is ours or "seconds" not in ours:
                cells.append(f"{found['seconds'] * 1000:.0f} ms")
            else:
                ratio = found["seconds"] / ours["seconds"]
                cells.append(f"{found['seconds'] * 1000:.0f} ms ({ratio:.2f}×)")
        table.add(*row.split("|"), *cells)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only measurements whose name has one of these.")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.jsonl"))
    parser.add_argument(
        "--tiny", action="store_true", help="Rehearse at tiny sizes, on any device."
    )
    parser.add_argument("--lanes", type=int, default=4, help="Checks at once. Each needs 18 GiB.")
    parser.add_argument("--write", action="store_true", help="Rewrite the tables in the docs.")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work_here(arguments.worker, arguments.out)

    sizes = TINY if arguments.tiny else Sizes()
    untimed, timed = (
        [m for m in each if not arguments.names or any(part in m.name for part in arguments.names)]
        for each in (checks(sizes), timings(sizes))
    )
    # A run that was cut short goes on from the results that it saved.
    done = _saved(arguments.out)
    remaining = ([m for m in each if m.name not in done] for each in (untimed, timed))
    measure(*remaining, arguments.out, arguments.lanes)

    results = _saved(arguments.out)
    ours = (results.get(m.name) for m in (*untimed, *timed) if m.function != "torch_speed")
    device = next((found["device"] for found in ours if found), "cpu")
    print(f"jaxseg ran on: {device}")
    tables = {"gpu-parity": parity_table(untimed, results)}
    tables["gpu-speed"] = speed_table(timed, results, device)
    if arguments.write and device == "cpu":
        raise SystemExit("jaxseg ran on no GPU, so the docs are left as they are.")
    if arguments.write:
        for name, table in tables.items():
            table.write("benchmarks.md", name)
    if any("failed" in results.get(m.name, {"failed": True}) for m in (*untimed, *timed)):
        raise SystemExit(f"Some measurements failed. See {arguments.out}.")


def _saved(out: Path) -> dict[str, Any]:
    lines = out.read_text(encoding="utf-8").splitlines() if out.exists() else []
    return {result["name"]: result for result in map(json.loads, lines)}


if __name__ == "__main__":
    main()
