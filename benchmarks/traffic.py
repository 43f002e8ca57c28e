"""The bytes that a compiled GPU training step reads and writes on each card. Nothing is run.

python -m benchmarks.traffic [--write]
"""

import argparse
import math
import re
from collections import defaultdict
from dataclasses import dataclass

import jax
import optax
from flax import nnx

import jaxseg
from benchmarks import report
from jaxseg.sharding.gpus import described_gpus
from jaxseg.training.batch import Batch
from jaxseg.training.network import TrainableModel
from jaxseg.training.param_groups import grouped
from jaxseg.training.step import StepOptions
from jaxseg.training.trainer import Trainer

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:,|$)")
_WIDTHS = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2, "f16": 2, "pred": 1, "s8": 1}
_SLICES = ("slice", "dynamic-slice")


@dataclass(frozen=True)
class Instruction:
    nbytes: int
    op: str
    operands: list[str]
    line: str


def computations(hlo: str) -> dict[str, dict[str, Instruction]]:
    """Each computation's instructions in the order in which they run. The main one is ENTRY."""
    found: dict[str, dict[str, Instruction]] = {}
    for line in hlo.splitlines():
        if line.endswith("{") and not line.startswith(" "):
            own = found[line.split()[0].lstrip("%")] = {}
        elif match := _INSTRUCTION.match(line):
            shapes = re.findall(r"(\w+)\[([\d,]*)\]", match[2])
            sizes = (
                _WIDTHS.get(t, 0) * math.prod(map(int, re.findall(r"\d+", d))) for t, d in shapes
            )
            operands = re.findall(r"%([\w.\-]+)", match[4])
            own[match[1]] = Instruction(sum(sizes), match[3], operands, line)
    return found


def _fusion_bytes(body: dict[str, Instruction]) -> float:
    """An operand counts by the share that slices take of it, and an update by its patch."""
    *_, root = body
    total = float(body[root].nbytes)
    shares = defaultdict(float, {root: 1.0})
    in_place = {root, *body[root].operands} if body[root].op in ("tuple", "bitcast") else {root}
    for name, each in reversed(body.items()):
        share = min(shares[name], 1)
        operands = each.operands
        if each.op == "parameter":
            total += share * each.nbytes
        elif each.op in _SLICES:
            share *= each.nbytes / body[operands[0]].nbytes
        elif each.op == "dynamic-update-slice" and name in in_place:
            in_place.add(operands[0])
            total += body[operands[1]].nbytes
            if body[operands[0]].op in ("parameter", "bitcast"):  # It is written in place.
                total = total - each.nbytes
                operands = operands[1:]
        for operand in operands:
            shares[operand] += share
    return total


def traffic(hlo: str) -> dict[str, float]:
    """Bytes by kind of kernel, and how many convolutions run while a halo is on its way."""
    found = computations(hlo)
    main = found["ENTRY"]
    totals = defaultdict[str, float](float)
    in_flight = 0
    for each in main.values():
        in_flight += each.op == "collective-permute-start"
        in_flight -= each.op == "collective-permute-done"
        if each.op == "custom-call":
            totals["convolutions"] += each.nbytes + sum(main[n].nbytes for n in each.operands)
            totals["overlapped"] += in_flight > 0
        elif each.op == "fusion":
            body = found[re.findall(r"calls=%([\w.\-]+)", each.line)[0]]
            has_sums = any(inner.op == "reduce" for inner in body.values())
            totals["sums" if has_sums else "others"] += _fusion_bytes(body)
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="Rewrite the table in the docs.")
    arguments = parser.parse_args()
    kinds = ("convolutions", "sums", "others")
    table = report.Table("Halos", "GiB moved", *map(str.capitalize, kinds), "Overlapped")
    model = jaxseg.UNet(1, 2, 3, widths=(32, 64, 128, 256), norm="instance", rngs=nnx.Rngs(0))
    network = TrainableModel(model)
    cards = described_gpus("a100", 4)
    batch = [jax.ShapeDtypeStruct((1, 200, 300, 300, 1), kind) for kind in ("float32", "int32")]
    for halos in ("xla", "manual"):
        groups = grouped(network, optax.adam(1e-3))
        trainer = Trainer(network, groups, cards, StepOptions("bfloat16"), halos)
        totals = traffic(trainer.whole_step(Batch(*batch), "none").executable.compiled.as_text())
        moved = [totals[kind] / 2**30 for kind in kinds]
        cells = (f"{gib:.1f}" for gib in (sum(moved), *moved))
        table.add(f"`{halos}`", *cells, f"{totals['overlapped']:.0f}")
    if arguments.write:
        table.write("benchmarks.md", "traffic")


if __name__ == "__main__":
    main()
