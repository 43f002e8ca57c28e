"""The benchmark for a first GPU, rehearsed at a tiny size on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gpu_run_saves_its_results_and_writes_none_from_a_cpu(tmp_path):
    pytest.importorskip("torch")
    out, names = tmp_path / "results.jsonl", ["3-D in", "8x16x16|float32|jaxseg", "16|tf32|PyTorch"]
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--write", "--out", out, *names]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert "ran on no GPU, so the docs are left" in run.stderr
    parity, *speeds = map(json.loads, out.read_text().splitlines())
    assert parity["error"] < 1e-4 and parity["planned"] > 0
    assert len(speeds) == 2 and all(speed["seconds"] > 0 for speed in speeds)


def test_a_peer_that_fell_back_to_the_cpu_is_no_gpu_row():
    timed = list(gpu.timings(gpu.TINY))[:3]
    devices = ("NVIDIA H100", "cpu", "NVIDIA H100")
    results = {m.name: {"seconds": 1, "device": d} for m, d in zip(timed, devices, strict=True)}
    row = gpu.speed_table(timed, results, devices[0]).lines[-1]
    assert row.endswith("| 1000 ms | left out: it ran on cpu | 1000 ms (1.00×) |")
