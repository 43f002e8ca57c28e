"""What a prediction or a training step will take, read from the program that runs it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax

from jaxseg._utils.formatting import as_html, as_text, format_shape
from jaxseg.engine.call import Call
from jaxseg.engine.estimate import TINY, Estimate
from jaxseg.engine.memory import format_bytes
from jaxseg.engine.problem import Problem
from jaxseg.engine.program import TILES
from jaxseg.sharding.hlo import Collective, collectives
from jaxseg.sharding.mesh import format_mesh


@dataclass(frozen=True, repr=False)
class Plan:
    """How an input of one shape is run.

    Attributes:
        strategy: "whole", or tiles: "stripes" if one axis is cut, and "streamed" if several are.
            In training, what is recomputed, or "tiles". `reason` says why.
        bytes_per_device: From the compiler's buffer plan, weights included.
        host_bytes: Activations held on the host between passes, beside the input and the result.
        collectives: For each kind, how many there are and the bytes that they leave on a device.
        gathers: The ops that are exact but need a whole activation on every device.
        halos: Of the convolutions that need one, how many get it from "xla" and how many "manual".
        recomputed: In training, the share of the convolutions' work that is done more than once.
    """

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    mesh: dict[str, int]
    strategy: str
    reason: str
    bytes_per_device: int
    budget: int
    host_bytes: int
    collectives: dict[str, dict[str, int]]
    gathers: tuple[str, ...]
    halos: dict[str, int]
    recomputed: float | None = None

    @staticmethod
    def of(call: Call, output_shape: Sequence[int] | None = None) -> "Plan":
        """The plan of a call. Default `output_shape`: that of its largest output."""
        problem = call.workload.problem
        program = call.program
        estimate = program.workload.estimate
        if output_shape is None:
            output_shape = max(call.output_shapes or call.workload.output_shapes, key=math.prod)
        reason = program.reason
        if call.sizing:
            padded = format_shape(program.workload.problem.size)
            reason += f". It is padded to {padded}, in a program that other sizes share"
        # Tiles have many programs, of which the largest stands for all.
        executables = [program.executable] if program.level == TILES else program.executables
        exchanges = [c for each in executables for c in collectives(each.measured)]
        named = estimate.gathers if estimate else []
        return Plan(
            input_shape=problem.maps[0].shape,
            output_shape=tuple(output_shape),
            mesh=dict(program.executable.mesh.shape),
            strategy=program.strategy,
            reason=reason,
            bytes_per_device=program.bytes_per_device,
            budget=problem.runtime.budget,
            host_bytes=program.host_bytes,
            collectives=_totals(exchanges),
            gathers=(*named, *_gathered_by_xla(exchanges, problem, estimate)),
            halos=executables[0].halos,
            recomputed=program.repeated if problem.has_backward else None,
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def facts(self) -> list[tuple[str, str]]:
        """The lines that `jaxseg plan` and a notebook show."""
        memory = f"{format_bytes(self.bytes_per_device)} per device, of {format_bytes(self.budget)}"
        facts = [
            ("Input", f"{format_shape(self.input_shape[1:-1])}, batch of {self.input_shape[0]}"),
            ("Mesh", format_mesh(self.mesh)),
            ("Strategy", f"{self.strategy}: {self.reason}"),
            ("Memory", memory),
        ]
        if self.host_bytes or self.recomputed is not None:
            on_host = format_bytes(self.host_bytes) if self.host_bytes else "nothing"
            facts.append(("On the host", on_host))
        if self.recomputed is not None:
            facts.append(("Recomputed", f"about {self.recomputed:.0%} of the convolutions' work"))
        xla = self.halos["xla"]
        manual = self.halos["manual"]
        routes = f"{xla} convolution(s) get theirs from XLA's partitioner, and {manual} by hand"
        if not (xla or manual):
            has_others = "collective-permute" in self.collectives
            routes = "only for ops other than convolutions" if has_others else "none needed"
        facts.append(("Halos", routes))
        exchanges = [
            f"{total['count']} {kind} ({format_bytes(total['bytes'])})"
            for kind, total in self.collectives.items()
        ]
        facts.append(("Collectives", ", ".join(exchanges) or "none"))
        return facts + [("Gathers", line) for line in self.gathers]

    def __repr__(self) -> str:
        return as_text(self.facts())

    def _repr_html_(self) -> str:
        return as_html(self.facts())


def _gathered_by_xla(
    exchanges: Sequence[Collective], problem: Problem, estimate: Estimate | None
) -> list[str]:
    """What the compiled program gathers though no op says so, as it may for a user's own loss."""
    weights = (math.prod(spec.shape) for spec in jax.tree.leaves(problem.unpacked_specs()))
    # The gradient of a weight is summed over the devices, and a transposed conv pads its own.
    largest_weight = 3 * max(weights, default=0)

    kinds = {"all-gather", "all-to-all"}
    # XLA may gather by a sum. But it also sums shards, to even out a batch that is split unevenly.
    if problem.maps[0].shape[0] % problem.mesh.shape["batch"] == 0:
        kinds.add("all-reduce")

    def is_activation(each: Collective) -> bool:
        size = math.prod(each.shape)
        # An op's own gather is that large, or somewhat larger where shards are evened out.
        if estimate and each.kind != "all-to-all" and size <= 1.5 * estimate.largest_gather:
            return False
        is_large = len(each.shape) > 2 and size > max(largest_weight, TINY * each.shape[-1])
        return is_large and each.kind in kinds and "attention" not in each.origin

    lines = (
        f"{each.origin.rpartition('/')[2] or 'an op'}, for which XLA has chosen an {each.kind}"
        for each in filter(is_activation, exchanges)
    )
    return list(dict.fromkeys(lines))


def _totals(exchanges: Sequence[Collective]) -> dict[str, dict[str, int]]:
    return {
        kind: {"count": count, "bytes": sum(c.nbytes for c in exchanges if c.kind == kind)}
        for kind, count in Counter(c.kind for c in exchanges).items()
    }
