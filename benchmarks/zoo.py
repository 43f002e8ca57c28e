"""Convert each model of the zoo, check it against PyTorch, and write the table in docs/models.md.

python -m benchmarks.zoo [--write] [NAME ...]
"""

import argparse
import copy
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import torch

import jaxseg
from benchmarks import report
from benchmarks.zoo_models import ZOO, Entry
from jaxseg._utils.formatting import format_shape
from jaxseg.converters.capture import outputs
from jaxseg.engine.program import Program
from jaxseg.engine.trace import trace
from jaxseg.engine.whole import WholeProgram
from jaxseg.engine.workload import Workload
from jaxseg.inference.runner import NetworkRunner, gathers
from jaxseg.sharding.gpus import described_gpus
from tests.helpers import error, gathered, picture
from tests.torch_helpers import calibrate, from_torch, to_torch

MESHES = ({"height": 1}, {"height": 3}, {"height": 2, "width": 2})


@dataclass(frozen=True)
class Accuracy:
    """The largest errors against PyTorch in float64: ours, and PyTorch's own in float32."""

    ours: float
    pytorch: float

    @property
    def is_exact(self) -> bool:
        return self.ours <= max(1e-4, 4 * self.pytorch)


@contextmanager
def _compiling_quickly() -> Iterator[None]:
    """On small inputs, nearly all the time would go on optimising the CPU's machine code."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@_compiling_quickly()
def convert(entry: Entry) -> tuple[torch.nn.Module, Any, float]:
    """The module, its conversion, and the CPU seconds that converting took."""
    torch.manual_seed(0)
    module = calibrate(entry.build(), (entry.traced[0], *entry.sizes[0]))
    start = time.process_time()
    model = jaxseg.from_torch(module, entry.traced)
    return module, model, time.process_time() - start


@_compiling_quickly()
def accuracy(
    module: torch.nn.Module,
    model: Any,
    size: tuple[int, ...],
    meshes: Any,
    halos: Sequence[str] = ("xla", "manual"),
) -> Accuracy:
    """On CPU devices, "xla" runs what a GPU would, and "manual" the CPU's own kernels."""
    x = picture((1, *size, model.in_channels))
    with torch.no_grad():
        single = from_torch(outputs.select(module(to_torch(x)), None))
        # In place, since hooks that are closures do not follow a copy.
        state = copy.deepcopy(module.state_dict())
        double = from_torch(outputs.select(module.double()(to_torch(x).double()), None))
        module.float().load_state_dict(state)
    ours = (
        jaxseg.Predictor(model, jaxseg.make_mesh(**mesh), halos=who).logits(x)
        for mesh in meshes
        for who in halos
    )
    return Accuracy(max(error(y, double) for y in ours), error(single, double))


def on_gpus(model: Any, size: tuple[int, ...], count: int) -> Program:
    """The whole program with XLA's halos, for described A100s, whether or not it would fit them."""
    runner = NetworkRunner(model, described_gpus("a100", count))
    problem = runner.problem_at((1, *size, model.in_channels))
    return WholeProgram(Workload(problem), "none", "xla")


def memory(model: Any, size: tuple[int, ...]) -> tuple[int, float, bool]:
    """On 4 devices: bytes on each, the share of one device's activations, and if halo-only."""
    one = on_gpus(model, size, 1)
    four = on_gpus(model, size, 4)
    weights = four.workload.problem.tensor_bytes
    ratio = (four.bytes_per_device - weights) / (one.bytes_per_device - weights)
    # Only this network's own maps of up to 1,024 positions are small enough to be gathered.
    maps = (value.shape for value in trace(four.workload.problem).graph.values if value.op)
    small = max((math.prod(s) for s in maps if math.prod(s[1:-1]) <= 1024), default=0)
    # The widest halo is that of DeepLab's dilation of 36.
    found = gathered(four.executable.compiled, max(small / 1024, 1), weight_room=0, halo_rows=36)
    return four.bytes_per_device, ratio, not found


def _row(name: str, entry: Entry) -> list[str]:
    module, model, seconds = convert(entry)
    found = [accuracy(module, model, size, MESHES) for size in entry.sizes]
    assert all(each.is_exact for each in found), (name, found)
    errors = [f"{max(getattr(each, who) for each in found):.0e}" for who in ("ours", "pytorch")]
    if entry.large is None:
        count = len(gathers(model, (1, *entry.traced[1:], model.in_channels)))
        sizes = f"fixed, {format_shape(entry.traced[1:])}"
        return [name, *errors, sizes, "", "", f"gathers: {count}", f"{seconds:.0f}"]
    nbytes, ratio, halo_only = memory(model, entry.large)
    assert halo_only, name
    odd = entry.sizes[-1] if math.prod(entry.sizes[-1]) % 2 else None
    sizes = "any" if odd and model.fit_size(odd) == odd else "padded"
    return [
        name,
        *errors,
        sizes,
        f"{nbytes / 2**30:.2f}",
        f"{ratio:.2f}",
        "halos",
        f"{seconds:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only models whose name has one of these.")
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    jaxseg.use_cpu_devices(4)
    logging.getLogger("jaxseg").setLevel(logging.ERROR)
    table = report.Table(
        "Model", "Error", "PyTorch's error", "Sizes", "GiB on 4", "Ratio", "Exchanges", "Convert, s"
    )
    for name, entry in ZOO.items():
        if not arguments.names or any(part in name for part in arguments.names):
            table.add(*_row(name, entry))
            jax.clear_caches()
    if arguments.write:
        table.write("models.md", "zoo")


if __name__ == "__main__":
    main()
