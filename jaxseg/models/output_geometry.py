"""How a network's output lies on its input, read from its graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxseg.graph.graph import Graph
from jaxseg.graph.locality import Local, Span
from jaxseg.models.base import as_model
from jaxseg.models.functional import FunctionalModel
from jaxseg.ops.emit import GraphFunction, NoGraph
from jaxseg.ops.recording import in_plain_form

# How much larger an input a network is tried on, if its graph does not tell.
_GROWTH = 64


@dataclass(frozen=True)
class OutputGeometry:
    """An output's spatial size, and why that is not the input's.

    Attributes:
        loses_border: Its pixels are the input's own, less a border, as after unpadded convolutions.
            Otherwise it covers the whole input, at whatever resolution.
    """

    size: tuple[int, ...]
    loses_border: bool


def output_geometry(model: nnx.Module, shape: Sequence[int]) -> OutputGeometry:
    """For an input of `(batch, *spatial, channels)`, in eval mode. Nothing is compiled."""
    model = nnx.clone(model)
    given = np.array(shape[1:-1])
    model.eval()
    size, graph = _trace(model, shape)
    if (size > given).any() or (size == given).all():
        return OutputGeometry(tuple(size.tolist()), loses_border=False)
    spacing = np.array([_spacing(graph, axis) if graph else np.nan for axis in range(len(given))])
    if np.isnan(spacing).any():
        larger, _ = _trace(model, (shape[0], *(given + _GROWTH).tolist(), shape[-1]))
        spacing = _GROWTH / np.maximum(larger - size, 1)
    # Pixels that are one apart leave a border. Those that are `given / size` apart leave none.
    is_nearer_one = abs(spacing - 1) <= abs(spacing - given / size)
    return OutputGeometry(tuple(size.tolist()), bool(is_nearer_one[size < given].all()))


def _trace(model: nnx.Module, shape: Sequence[int]) -> tuple[np.ndarray, Graph | None]:
    """The output's spatial size, and the graph if the model has one."""
    network = FunctionalModel(model, "Training", modes=[False])
    described = as_model(model)
    batch = described.fit_batch(shape[0], described.fit_size(shape[1:-1]))
    x = jax.ShapeDtypeStruct((batch, *shape[1:]), np.float32)

    def logits(tensors: Mapping[str, Any], x: jax.Array) -> jax.Array:
        return network.apply(tensors, [x], train=False)[0].heads[0]

    with in_plain_form():
        tensors = jax.eval_shape(lambda: network.tensors_of(model))
        try:
            graph = GraphFunction.of(logits, tensors, [x]).graph
        except NoGraph:
            return np.array(jax.eval_shape(logits, tensors, x).shape[1:-1]), None
    return np.array(graph.values[graph.outputs].shape[1:-1]), graph


def _spacing(graph: Graph, axis: int) -> float:
    """How many of the input's rows apart the output's rows are. NaN if the graph does not tell."""
    spacings = {0: 1.0}
    for number, value in enumerate(graph.values):
        if not isinstance(value.locality, Local):
            continue
        maps = [n for n in jax.tree.leaves(value.args[0]) if n in spacings]
        if not maps:
            continue
        source = max(maps, key=lambda n: graph.values[n].shape[axis + 1])
        have = graph.values[source].shape[axis + 1]
        rows = value.shape[axis + 1]
        if have == 1:  # It is broadcast.
            continue
        # A stencil, a crop or a padding moves evenly, away from the edges. A resize need not.
        middle = Span(np.arange(rows // 4, rows - rows // 4), length=1)
        steps = set(np.diff(value.locality.reads(middle, axis, value.options).start).tolist())
        step = abs(steps.pop()) if len(steps) == 1 and 0 not in steps else have / rows
        spacings[number] = spacings[source] * step
    return spacings.get(graph.outputs, np.nan)
