"""Running a network that takes several inputs, or gives several outputs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxseg.aten.io_structure import joined_inputs, split_inputs
from jaxseg.engine.whole import Problem
from jaxseg.engine.within_budget import within_budget
from jaxseg.errors import JaxsegError
from jaxseg.inference.snapshot import Snapshot
from jaxseg.models.base import Outputs
from jaxseg.ops.pointwise import cast


class SeveralRunner:
    """Inputs are batches on the host, the image first."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._programs = lru_cache(maxsize=32)(self._new_program)

    def __call__(self, inputs: Sequence[np.ndarray]) -> Outputs:
        x = inputs[0]
        if any(other.dtype.kind not in "fiub" for other in inputs[1:]):
            raise JaxsegError("The network takes real numbers, in every input.")
        inputs = [np.asarray(a, _stored_type(a.dtype, x.dtype)) for a in inputs]
        program = self._programs(*(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in inputs))
        mesh = self._snapshot.runtime.mesh_for(x.shape)
        tensors, maps = split_inputs(inputs)
        weights = {str(n): array for n, array in enumerate(self._snapshot.weights.on(mesh))}
        return jax.tree.map(np.asarray, program.forward(weights | tensors, *maps)[0])

    def _new_program(self, *inputs: jax.ShapeDtypeStruct) -> Any:
        snapshot = self._snapshot
        weights = {str(n): shape for n, shape in enumerate(snapshot.weights.shapes())}

        def function(tensors: dict[str, Any], *maps: Any) -> tuple[Outputs, tuple[()]]:
            given = joined_inputs(tensors, maps, len(inputs))
            outputs = snapshot.outputs([tensors[name] for name in weights], given)
            return outputs.each(lambda y: cast(y, maps[0].dtype) if _is_16_bits(y) else y), ()

        tensors, maps = split_inputs(inputs)
        return within_budget(Problem(function, weights | tensors, maps), snapshot.runtime)


def _stored_type(given: np.dtype, floats: np.dtype) -> np.dtype:
    return {"f": floats, "b": given}.get(given.kind, np.dtype(np.int32))


def _is_16_bits(y: Any) -> bool:
    return y.dtype.name in ("bfloat16", "float16")
