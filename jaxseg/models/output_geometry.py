"""How a network's output lies on its input, read from its graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from jaxseg.graph.graph import Graph
from jaxseg.graph.locality import Local, Span
from jaxseg.models.base import Model, at_any_size
from jaxseg.ops.rewrites import emit

# How much larger an input a module with no graph is tried on.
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
    if graph is None:
        larger, _ = _trace(model, (shape[0], *(given + _GROWTH).tolist(), shape[-1]))
        spacing = _GROWTH / np.maximum(larger - size, 1)
    else:
        spacing = np.array([_spacing(graph, axis) for axis in range(len(given))])
    # Pixels that are one apart leave a border. Those that are `given / size` apart leave none.
    is_nearer_one = abs(spacing - 1) <= abs(spacing - given / size)
    return OutputGeometry(tuple(size.tolist()), bool(is_nearer_one[size < given].all()))


def _trace(model: nnx.Module, shape: Sequence[int]) -> tuple[np.ndarray, Graph | None]:
    """The output's spatial size, and the graph if the model has one."""
    graphs = []

    def call(model: nnx.Module, x: jax.Array) -> jax.Array:
        if not isinstance(model, Model):
            return at_any_size(model, x)
        graph, _ = emit(lambda x: at_any_size(model, x), x)
        graphs.append(graph)
        return jax.numpy.zeros(graph.values[graph.outputs].shape)

    if isinstance(model, Model):
        shape = (model.fit_batch(shape[0], model.fit_size(shape[1:-1])), *shape[1:])
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        y = nnx.eval_shape(call, model, jax.ShapeDtypeStruct(tuple(shape), np.float32))
    return np.array(y.shape[1:-1]), next(iter(graphs), None)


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
