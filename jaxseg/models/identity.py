"""What tells one network from another that has the same weights."""

from dataclasses import asdict

from flax import nnx

from jaxseg._utils.digests import digest
from jaxseg.models.ensemble import Ensemble
from jaxseg.models.imported import Imported
from jaxseg.models.unet import UNet


def network_digest(model: nnx.Module) -> str:
    """Of the network as its model folder stores it. A module of the user's own has only a name."""
    if isinstance(model, Ensemble):
        return digest([network_digest(member) for member in model.members])
    if isinstance(model, UNet):
        return digest(asdict(model.config))
    if isinstance(model, Imported):
        return digest(model.program.text)
    return type(model).__name__
