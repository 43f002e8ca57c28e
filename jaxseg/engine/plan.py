"""What a prediction or a training step will take, known from compiling it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from jaxseg._utils.formatting import as_html, as_text, format_shape
from jaxseg.engine.memory import format_bytes
from jaxseg.graph.graph import Graph
from jaxseg.ops.pointwise import gather
from jaxseg.sharding.hlo import Collective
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
        gathers: The ops that are exact but need a whole map on every device.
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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def facts(self) -> list[tuple[str, str]]:
        facts = [
            ("Input", f"{format_shape(self.input_shape[1:-1])}, batch of {self.input_shape[0]}"),
            ("Mesh", format_mesh(self.mesh)),
            ("Strategy", f"{self.strategy}: {self.reason}"),
            (
                "Memory",
                f"{format_bytes(self.bytes_per_device)} per device, of {format_bytes(self.budget)}",
            ),
        ]
        if self.host_bytes or self.recomputed is not None:
            facts.append(
                ("On the host", format_bytes(self.host_bytes) if self.host_bytes else "nothing")
            )
        if self.recomputed is not None:
            facts.append(("Recomputed", f"about {self.recomputed:.0%} of the convolutions' work"))
        xla = self.halos["xla"]
        manual = self.halos["manual"]
        routes = f"{xla} convolution(s) get theirs from XLA's partitioner, and {manual} by hand"
        facts.append(("Halos", routes if xla or manual else "none needed"))
        sent = [
            f"{c['count']} {kind} ({format_bytes(c['bytes'])})"
            for kind, c in self.collectives.items()
        ]
        facts.append(("Collectives", ", ".join(sent) or "none"))
        return facts + [("Gathers", line) for line in self.gathers]

    def __repr__(self) -> str:
        return as_text(self.facts())

    def _repr_html_(self) -> str:
        return as_html(self.facts())


def tally(found: Sequence[Collective]) -> dict[str, dict[str, int]]:
    """Collectives as `Plan` holds them."""
    return {
        kind: {"count": count, "bytes": sum(c.nbytes for c in found if c.kind == kind)}
        for kind, count in Counter(c.kind for c in found).items()
    }


def gathers_in(graph: Graph) -> tuple[str, ...]:
    """Why the graph gathers, once for each source line. Tiny maps are not worth a word."""
    large = (v for v in graph.values if v.op is gather and math.prod(v.shape[1:-1]) > 1024)
    return tuple(dict.fromkeys(value.options["why"] for value in large))
