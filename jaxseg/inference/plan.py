"""What a prediction will take, known from compiling it and without running it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxseg.display import as_html, as_text, by
from jaxseg.graph.graph import Graph
from jaxseg.inference.budget import show
from jaxseg.inference.network import Network
from jaxseg.models.base import Model
from jaxseg.ops.pointwise import gather
from jaxseg.sharding.collectives import Collective
from jaxseg.sharding.mesh import describe


@dataclass(frozen=True, repr=False)
class Plan:
    """How an input of one shape is run.

    Attributes:
        strategy: "whole", "stripes" or "streamed". `reason` says why.
        bytes_per_device: From the compiler's buffer plan, weights included.
        host_bytes: Activations held on the host between passes, beside the input and the result.
        collectives: For each kind, how many there are and the bytes that they leave on a device.
        gathers: The ops that are exact but need a whole map on every device.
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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def facts(self) -> list[tuple[str, str]]:
        sent = [f"{c['count']} {kind} ({show(c['bytes'])})" for kind, c in self.collectives.items()]
        return [
            ("Input", f"{by(self.input_shape[1:-1])}, batch of {self.input_shape[0]}"),
            ("Mesh", describe(self.mesh)),
            ("Strategy", f"{self.strategy}: {self.reason}"),
            ("Memory", f"{show(self.bytes_per_device)} per device, of {show(self.budget)}"),
            *([("On the host", show(self.host_bytes))] if self.host_bytes else []),
            ("Collectives", ", ".join(sent) or "none"),
            *(("Gathers", line) for line in self.gathers),
        ]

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
    large = (s for s in graph.steps if s.op is gather and math.prod(s.shape[1:-1]) > 1024)
    return tuple(dict.fromkeys(step.option("why") for step in large))


def gathers(model: nnx.Module, shape: Sequence[int]) -> list[str]:
    """The ops that have to gather, for an input of `(batch, *spatial, channels)`."""
    if not isinstance(model, Model):
        return []
    return list(gathers_in(Network(model, "float32").graph(tuple(shape), jnp.float32, None)[0]))
