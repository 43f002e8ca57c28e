"""What `SpatialParallel` costs beyond its programs: the first step, a restart, and the host's work.

python -m benchmarks.wrapper [--write] [--against OTHER/bin/python]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.speed import machine

# Prints the CPU time of each step: the whole process's, and the calling thread's. The devices
# compute on threads of their own, so the latter is the host's work.
_STEPS = """
import json, sys, time
import jaxseg, segmentation_models_pytorch as smp, torch
devices, side, steps = map(int, sys.argv[1:])
torch.manual_seed(0)
model = smp.Unet("resnet34", encoder_weights=None, classes=2)
if devices:
    jaxseg.use_cpu_devices(devices)
    model = jaxseg.SpatialParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
x, labels = torch.rand(2, 3, side, side), torch.randint(2, (2, side, side))
times = []
for _ in range(steps):
    optimizer.zero_grad()
    process, thread = time.process_time(), time.thread_time()
    torch.nn.functional.cross_entropy(model(x), labels).backward()
    times.append((time.process_time() - process, time.thread_time() - thread))
    optimizer.step()
print(json.dumps(times))
"""


def steps(python: str, cache: Path, devices: int, side: int, count: int) -> list[list[float]]:
    """In a new process. With no devices, the model is not wrapped."""
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [python, "-c", _STEPS, *map(str, (devices, side, count))]
    return json.loads(subprocess.check_output(command, cwd=cache, env=environment))


def costs(python: str) -> list[float]:
    """The seconds of a first step, of the first after a restart, and of the host in a warm one."""
    with tempfile.TemporaryDirectory() as folder:
        first, restarted = (steps(python, Path(folder), 2, 256, 1)[0][0] for _ in range(2))
        host = min(thread for _, thread in steps(python, Path(folder), 4, 32, 12))
    return [first, restarted, host]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", help="The Python of another install of jaxseg.")
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plain = min(process for process, _ in steps(sys.executable, Path(folder), 0, 256, 5))
    table = report.Table("", "First step", "After a restart", "Host's work in a warm step")
    for name, python in (("This install", sys.executable), ("The other", arguments.against)):
        if python is not None:
            *waits, host = costs(python)
            cells = [f"{seconds:.1f} s, {seconds / plain:.1f}×" for seconds in waits]
            table.add(name, *cells, f"{1000 * host:.0f} ms")
    caption = f"{machine()} A step in PyTorch takes {plain:.2f} s."
    print(caption)
    if arguments.write:
        table.write("benchmarks.md", "wrapper", caption)


if __name__ == "__main__":
    main()
