"""Run and train PyTorch segmentation models on images too large for one GPU.

The names below are the public surface. Each is imported on first use, so importing jaxseg is
quick and starts no JAX backend.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from jaxseg._utils import environment

if TYPE_CHECKING:
    from jaxseg import plot as plot
    from jaxseg import recipe as recipe
    from jaxseg.converters import from_torch as from_torch
    from jaxseg.converters import to_torch as to_torch
    from jaxseg.converters.parallel.module import SpatialParallel as SpatialParallel
    from jaxseg.errors import JaxsegError as JaxsegError
    from jaxseg.jaxpr.spatial import spatial as spatial
    from jaxseg.models import layers as layers
    from jaxseg.models.unet import UNet as UNet
    from jaxseg.ops.halo.target import halos as halos
    from jaxseg.predictor import Predictor as Predictor
    from jaxseg.sharding.devices import use_cpu_devices as use_cpu_devices
    from jaxseg.sharding.mesh import make_mesh as make_mesh
    from jaxseg.store import load as load
    from jaxseg.store import save as save
    from jaxseg.training.fit import fit as fit
    from jaxseg.training.scoring import losses as losses
    from jaxseg.training.scoring import metrics as metrics

_HOMES = {
    "JaxsegError": "jaxseg.errors",
    "Predictor": "jaxseg.predictor",
    "SpatialParallel": "jaxseg.converters.parallel.module",
    "UNet": "jaxseg.models.unet",
    "fit": "jaxseg.training.fit",
    "from_torch": "jaxseg.converters",
    "halos": "jaxseg.ops.halo.target",
    "load": "jaxseg.store",
    "make_mesh": "jaxseg.sharding.mesh",
    "save": "jaxseg.store",
    "spatial": "jaxseg.jaxpr.spatial",
    "to_torch": "jaxseg.converters",
    "use_cpu_devices": "jaxseg.sharding.devices",
}
_MODULES = {
    "layers": "jaxseg.models.layers",
    "losses": "jaxseg.training.scoring.losses",
    "metrics": "jaxseg.training.scoring.metrics",
    "plot": "jaxseg.plot",
    "recipe": "jaxseg.recipe",
}

# Without `SpatialParallel`, so that `from jaxseg import *` needs no PyTorch.
__all__ = [name for name in (*_HOMES, *_MODULES) if name != "SpatialParallel"]

environment.skip_check_of_idle_cuda()


def __getattr__(name: str) -> Any:
    if name == "SpatialParallel":
        import_module("jaxseg.converters").require_torch()
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _MODULES:
        return import_module(_MODULES[name])
    raise AttributeError(f"module 'jaxseg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES] if find_spec("torch") else __all__)
