"""What `SpatialParallel` costs beyond its programs: the first step, a restart, and the host's work.

python -m benchmarks.wrapper [--write]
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
devices, side, steps, narrowing = map(int, sys.argv[1:])
torch.manual_seed(0)
model = smp.Unet("resnet34", encoder_weights=None, classes=2)
for tensor in (*model.parameters(), *model.buffers()):
    kept = [slice(size // narrowing if size >= 16 else size) for size in tensor.shape]
    tensor.data = tensor.data[tuple(kept)].clone()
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


def steps(
    cache: Path, devices: int, side: int, count: int, narrowing: int = 1
) -> list[list[float]]:
    """In a new process. With no devices it is not wrapped. Widths are divided by `narrowing`."""
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    arguments = map(str, (devices, side, count, narrowing))
    command = [sys.executable, "-P", "-W", "ignore", "-c", _STEPS, *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


def costs() -> list[float]:
    """The seconds of a first step, of the first after a restart, and of the host in warm ones."""
    with tempfile.TemporaryDirectory() as folder:
        first, restarted = (steps(Path(folder), 2, 256, 1)[0][0] for _ in range(2))
        runs = [steps(Path(folder), 4, 32, 12, narrowing) for narrowing in (16, 1)]
    return [first, restarted, *(min(thread for _, thread in run) for run in runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plain = min(process for process, _ in steps(Path(folder), 0, 256, 5))
    table = report.Table("First step", "After a restart", "Host, tiny tensors", "Host, full widths")
    seconds = costs()
    waits = [f"{wait:.1f} s, {wait / plain:.1f}×" for wait in seconds[:2]]
    table.add(*waits, *(f"{1000 * work:.0f} ms" for work in seconds[2:]))
    caption = f"{machine()} A step in PyTorch takes {plain:.2f} s."
    print(caption)
    if arguments.write:
        table.write("benchmarks.md", "wrapper", caption)


if __name__ == "__main__":
    main()
