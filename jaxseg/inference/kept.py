"""Whole programs on disk, so that a later run neither traces nor compiles them.

JAX's own cache is keyed by the lowered program, so it saves only the compiling. These lie in the
same folder, and are trusted as far as its machine code is.
"""

import pickle
import platform
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path

import jax
import numpy as np

from jaxseg._utils import private_jax
from jaxseg._utils.atomic import atomic
from jaxseg.engine import disk_cache
from jaxseg.errors import JaxsegError
from jaxseg.inference.strategy import Workload
from jaxseg.inference.whole import WholeProgram
from jaxseg.models.base import require_model
from jaxseg.models.identity import network_digest
from jaxseg.sharding import transfer


@dataclass(frozen=True)
class KeptProgram:
    """It is called as the `WholeProgram` that it was."""

    workload: Workload
    compiled: jax.stages.Compiled
    output_shape: tuple[int, ...]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        mesh = self.workload.mesh
        weights = self.workload.snapshot.weights
        y = self.compiled(weights.on(mesh), transfer.place(x, mesh))
        return transfer.fetch(y, self.output_shape)


def find(workload: Workload) -> KeptProgram | None:
    """What `keep` was given, in this run or an earlier one."""
    if (path := _path(workload)) is None or not path.exists():
        return None
    devices = list(workload.mesh.devices.flat)
    try:
        shape, parts = pickle.loads(path.read_bytes())
        compiled = private_jax.deserialised(parts, devices)
    except Exception:  # A damaged file may fail in any way. It is then made again.
        return None
    return KeptProgram(workload, compiled, shape)


def keep(workload: Workload, program: WholeProgram) -> None:
    if (path := _path(workload)) is None:
        return
    compiled = program.executable.compiled
    if program.executable.was_cached:  # It would be serialised without its machine code.
        return
    # A cache that cannot be written only stops saving time.
    with suppress(OSError, ValueError, NotImplementedError, JaxsegError):
        parts = private_jax.serialised(compiled)
        with atomic(path, overwrite=True) as temporary:
            temporary.write_bytes(pickle.dumps((program.output.shape, parts)))


def _path(workload: Workload) -> Path | None:
    """Named by all that decides the program. None if there is no cache, or that is not known."""
    snapshot = workload.snapshot
    runtime = workload.runtime
    is_ours = snapshot.has_graph and type(snapshot.model).__module__.startswith("jaxseg.")
    is_plain_rule = workload.rule is None or is_dataclass(workload.rule)
    if not (disk_cache.folder() and is_ours and is_plain_rule):
        return None
    device = runtime.devices[0]
    model = require_model(snapshot.model, "keep")
    facts = (
        (network_digest(model), model.recipe.output, str(snapshot.structure)),
        (snapshot.weights.shapes(), workload.x, workload.rule),
        (workload.mesh.shape, workload.mesh.device_ids.tolist()),
        (runtime.precision, runtime.halo_choices, runtime.budget),
        (platform.node(), device.device_kind, device.client.platform_version),
    )
    return disk_cache.path_for(facts)
