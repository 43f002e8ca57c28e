"""The least that a step can need, known without compiling it."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxseg.engine.runtime import Runtime
from jaxseg.inference.snapshot import Snapshot
from jaxseg.models.base import Model
from jaxseg.ops.conv import conv

# The backward pass of a U-Net's finest level holds about this many maps, whatever it recomputes.
_MAPS_AT_ONCE = 5


def least_bytes(model: Model, shape: Sequence[int], runtime: Runtime) -> dict[str, int]:
    """For each level of recomputation, on each device, if every parameter is trained."""
    traced = Snapshot(model, runtime).trace(jax.ShapeDtypeStruct(shape, np.float32), rule=None)
    assert traced is not None
    devices = len(runtime.devices)
    results = [value.nbytes // devices for value in traced.graph.values if value.op is conv]
    # With norms or without, each convolution leaves one map for the backward pass.
    kept = sum(results[:-1])
    at_once = min(kept, _MAPS_AT_ONCE * max(results, default=0))
    return {"none": kept, "layers": kept, "blocks": at_once}
