"""A problem together with the program that serves it, which other sizes may share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxseg.engine.padded import Sizing, stacked
from jaxseg.engine.problem import Array, Spec, Tensors
from jaxseg.engine.program import Program
from jaxseg.engine.workload import Workload
from jaxseg.sharding import transfer
from jaxseg.sharding.transfer import OnMesh, is_on_mesh


@dataclass(frozen=True)
class Call:
    """It takes and gives maps at the problem's own size, whatever size its program is for.

    Attributes:
        sizing: The tensors that tell a shared program the true size.
        output_shapes: The true shapes of the outputs, if the program is shared.
        lanes: How many inputs the program runs at once. With several, each has a device to itself.
        waste: The operations that one run spends on padding.
    """

    workload: Workload
    program: Program
    sizing: Sizing = field(default_factory=dict)
    output_shapes: Sequence[tuple[int, ...]] | None = None
    lanes: int = 1
    waste: float = 0.0

    def count_run(self) -> None:
        """A size that keeps coming gets a program of its own, once that would have paid."""
        self.workload.wasted += self.waste

    def forward(self, tensors: Mapping[str, Array], *maps: Any) -> tuple[Any, Any, Any]:
        """See `Program.forward`."""
        if self.lanes > 1:
            return forward_side_by_side([self], tensors, [maps])[0], (), None
        self.count_run()
        outputs, extras, saved = self.program.forward({**tensors, **self.sizing}, *maps)
        if self.output_shapes is not None:
            outputs = _with_shapes(outputs, self.output_shapes)
        return outputs, extras, saved

    def backward(self, saved: Any, cotangents: Any) -> tuple[Tensors, list[Any]]:
        """See `Program.backward`. The padding of each output gets a zero cotangent."""
        gradients, map_gradients = self.program.backward(saved, cotangents)
        problem = self.workload.problem
        shapes = [problem.maps[position].shape for position in problem.varied_maps]
        return gradients, _with_shapes(map_gradients, shapes)


def _with_shapes(tree: Any, shapes: Sequence[tuple[int, ...]]) -> Any:
    """Give the maps in a tree their true shapes, so that fetching them leaves the padding out."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_on_mesh)
    pairs = zip(leaves, shapes, strict=True)
    return jax.tree.unflatten(
        structure, [replace(y, shape=shape) if isinstance(y, OnMesh) else y for y, shape in pairs]
    )


def forward_side_by_side(
    calls: Sequence[Call], tensors: Mapping[str, Array], inputs: Sequence[Sequence[np.ndarray]]
) -> list[Any]:
    """Run calls that have one program, each on a device of its own.

    Args:
        calls: At most as many as the program has lanes. Their outputs must all be maps.
        tensors: What all the calls share.
        inputs: The maps of each call.

    Returns:
        The outputs of each call, on the host.
    """
    first = calls[0]
    specs = first.program.workload.problem.maps
    by_position = zip(*inputs, strict=True)
    maps = [
        _in_lanes(each, spec, first.lanes) for each, spec in zip(by_position, specs, strict=True)
    ]
    idle = [calls[-1]] * (first.lanes - len(calls))
    sizing = stacked([call.sizing for call in (*calls, *idle)])
    outputs = transfer.to_host(first.program.forward({**tensors, **sizing}, *maps)[0])
    leaves, structure = jax.tree.flatten(outputs)
    results = []
    for lane, call in enumerate(calls):
        call.count_run()
        assert call.output_shapes is not None
        padded = (np.split(y, first.lanes)[lane] for y in leaves)
        pairs = zip(padded, call.output_shapes, strict=True)
        results.append(
            jax.tree.unflatten(
                structure, [y[tuple(map(slice, shape))].copy() for y, shape in pairs]
            )
        )
    return results


def _in_lanes(arrays: Sequence[np.ndarray], spec: Spec, lanes: int) -> np.ndarray:
    """The arrays one after another along the batch, each padded to the program's size."""
    joined = transfer.aligned_zeros(spec.shape, spec.dtype)
    for lane, array in zip(np.split(joined, lanes), arrays, strict=False):
        lane[tuple(map(slice, array.shape))] = array
    return joined
