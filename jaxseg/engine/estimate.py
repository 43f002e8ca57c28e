"""What a graph tells of its program before anything is compiled.

Compiling a large program can take minutes, so these figures rule out the ones that cannot fit.
They never admit a program: only the compiler's own figure does that.
"""

import math
from dataclasses import dataclass

import jax

from jaxseg.engine.trace import Traced
from jaxseg.graph.graph import Graph, Value
from jaxseg.ops.conv import conv
from jaxseg.ops.pointwise import gather

# The backward pass of a U-Net's finest level holds about this many maps, whatever it recomputes.
_MAPS_AT_ONCE = 5
# Gathering a map of up to this many positions costs too little to be worth a word.
TINY = 1024


@dataclass(frozen=True)
class Estimate:
    """Sizes are those of all the devices together. Every field is one that JSON can hold.

    Attributes:
        output_shapes: The shape of each of the function's outputs.
        layer_bytes: The most that one op holds, with its input.
        total_bytes: What it would take to hold every value at once.
        largest_tensor: The elements of the largest value.
        saved_bytes: For each level of recomputation, the least that a backward pass holds.
        gathers: Why the graph gathers a map on every device, once for each source line.
        largest_gather: The elements of the largest such map.
    """

    output_shapes: list[list[int]]
    layer_bytes: int
    total_bytes: int
    largest_tensor: int
    saved_bytes: dict[str, int]
    gathers: list[str]
    largest_gather: int

    @staticmethod
    def of(traced: Traced) -> "Estimate":
        graph = traced.graph
        values = graph.values
        gathered = [value for value in values if value.op is gather]
        large = (value for value in gathered if math.prod(value.shape[1:-1]) > TINY)
        return Estimate(
            output_shapes=[list(values[n].shape) for n in jax.tree.leaves(graph.outputs[0])],
            layer_bytes=max(_layer_bytes(graph, value) for value in values),
            total_bytes=sum(value.nbytes for value in values),
            largest_tensor=max(math.prod(value.shape) for value in values),
            saved_bytes=_saved_bytes(traced),
            gathers=list(dict.fromkeys(value.options["why"] for value in large)),
            largest_gather=max((math.prod(value.shape) for value in gathered), default=0),
        )


def _layer_bytes(graph: Graph, value: Value) -> int:
    """An op with a stencil cannot work in place, so it holds its input beside its result."""
    sources = value.maps if value.slides else ()
    return value.nbytes + max((graph.values[number].nbytes for number in sources), default=0)


def _saved_bytes(traced: Traced) -> dict[str, int]:
    """With norms or without, each trained convolution but the last leaves one map behind."""
    convs = (value for value in traced.graph.values if value.op is conv)
    results = [value.nbytes for value in convs if value.others[0] in traced.varied]
    every_layer = sum(results[:-1])
    finest_level = min(every_layer, _MAPS_AT_ONCE * max(results, default=0))
    return {"none": every_layer, "layers": every_layer, "blocks": finest_level}
