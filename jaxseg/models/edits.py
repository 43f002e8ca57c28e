"""Whether a model's folder would give it back, or it has been edited beyond what one holds.

A folder has a `UNet`'s arguments or a graph, and weights. So the network is built again
from those, as `load` will build it, and compared with the model layer by layer.
"""

import inspect
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import jax
from flax import nnx

from jaxseg._utils.digests import digest
from jaxseg.errors import JaxsegError
from jaxseg.models import layers
from jaxseg.models.base import Model, weight_name
from jaxseg.models.ensemble import Ensemble
from jaxseg.models.imported import Imported
from jaxseg.models.saved import Saved
from jaxseg.models.unet import UNet, UNetConfig

# These do not change what a network computes in eval mode, or are stored in their own way.
_UNCOMPARED = ("use_running_average", "rngs", "recipe", "_source", "config", "classes")
_NORM_NAMES = {layers.BatchNorm: "batch", layers.InstanceNorm: "instance", type(None): None}

GraphPath = tuple[str, ...]


def folds(model: Model) -> list[Model]:
    """The networks whose weights a folder holds."""
    return list(model.members) if isinstance(model, Ensemble) else [model]


def first_edit(model: nnx.Module) -> str | None:
    """Why `load` would not give this model back, in a few words. None if it would."""
    if not isinstance(model, Model):
        return "it is a module of your own"
    members = folds(model)
    if not members or not all(isinstance(member, UNet | Imported | Saved) for member in members):
        return "it is not made of UNets or converted models"
    blank = _blank(members[0])
    if not isinstance(model, Ensemble):
        return next(_edits(model, blank, (), {}), None)
    edits = list(_own_edits(model, Ensemble([blank]), ()))
    for number, member in enumerate(members):
        edits += _edits(member, blank, ("members", str(number)), {})
        # `load` gives the recipe to the ensemble, or to its member if there is only one.
        if member.recipe.output != (model.recipe.output if len(members) == 1 else None):
            edits.append(f"members.{number} has a recipe of its own")
    return next(iter(edits), None)


def stored_graph_digest(model: nnx.Module) -> str | None:
    """A digest of the graphs or arguments that decide what a model computes.

    It is None if the model has been edited, so that only a trace can tell.
    """
    if not isinstance(model, Model) or first_edit(model):
        return None
    first = folds(model)[0]
    network = asdict(arguments(first)) if isinstance(first, UNet) else first.digest()
    return digest([network, len(folds(model)), type(model).__name__, model.recipe.output])


def arguments(model: UNet) -> UNetConfig:
    """Those that describe the layers as they are now, such as a head with other classes."""
    config = model.config
    try:
        blocks = [*model.encoder, *model.decoder]
        convs = [conv for block in blocks for conv in (block.conv1, block.conv2)]
        norms = [norm for block in blocks for norm in (block.norm1, block.norm2)]
        widths = [conv.weight.shape[0] for conv in convs]
        return replace(
            config,
            in_channels=convs[0].weight.shape[1] * convs[0].groups,
            classes=model.head.weight.shape[0],
            norm=_shared({_NORM_NAMES.get(type(norm), "group") for norm in norms}, config.norm),
            activation=_shared({block.activation for block in blocks}, config.activation),
            bias=_shared({conv.bias is not None for conv in convs}, config.bias),
            block_widths=tuple(zip(widths[::2], widths[1::2], strict=True)),
            up_widths=tuple(up.weight.shape[1] for up in model.ups) or config.up_widths,
        )
    except (AttributeError, LookupError, TypeError, JaxsegError):
        # No arguments give these layers. The comparison will name the one that is in the way.
        return config


def _shared(values: set[Any], default: Any) -> Any:
    return next(iter(values)) if len(values) == 1 else default


def _blank(model: Model) -> Model:
    if isinstance(model, UNet):
        return UNet(**asdict(arguments(model)), rngs=layers.UNDRAWN)
    if isinstance(model, Saved):
        return Saved(model.program)
    assert isinstance(model, Imported)
    return Imported(model.program)


def _edits(node: Any, blank: Any, path: GraphPath, seen: dict[int, str]) -> Iterator[str]:
    """How a part of the model differs from that of the blank. `seen` has the weights so far."""
    name = weight_name(path) or "it"
    if not isinstance(blank, nnx.Variable | nnx.Module):
        if isinstance(node, nnx.Variable | nnx.Module):
            yield f"{name} was added"
        elif node != blank:
            yield f"{name} is {node!r}, and not {blank!r}"
    elif isinstance(blank, nnx.Variable) and isinstance(node, nnx.Variable):
        if (first := seen.setdefault(id(node), name)) != name:
            yield f"{name} is tied to {first}"
        if _is_read_by_own_code(node):
            yield f"{name} has code of its own that gives its value"
        if (shape := jax.numpy.shape(node.get_value())) != blank.shape:
            yield f"{name} has the shape {shape}, and not {blank.shape}"
    elif not isinstance(node, type(blank)):
        yield f"{name} was removed" if node is None else f"{name} is now a {type(node).__name__}"
    else:
        yield from _own_edits(node, blank, path)
        for key, expected in vars(blank).items():
            if key not in _UNCOMPARED and not key.startswith(("_pytree_", "__")):
                yield from _edits(getattr(node, key, None), expected, (*path, key), seen)


def _is_read_by_own_code(variable: nnx.Variable[Any]) -> bool:
    """Whether a hook or a subclass comes between a weight and its readers, as in pruning."""
    readers = ("get_value", "value", "__getitem__", "__jax_array__")
    kind = type(variable)
    is_overridden = any(getattr(kind, n, None) is not getattr(nnx.Param, n, None) for n in readers)
    return is_overridden or "on_get_value" in variable.get_metadata()


def _own_edits(node: Any, blank: Any, path: GraphPath) -> Iterator[str]:
    """Code that was replaced, and weights that were added. Other additions are never read."""
    for key in dir(type(blank)):
        method = inspect.getattr_static(type(blank), key)
        is_code = inspect.isfunction(method) or isinstance(method, property)
        is_used = key == "__call__" or not key.startswith("__")
        if is_code and is_used and inspect.getattr_static(node, key) is not method:
            yield f"{weight_name(path) or 'it'} has a {key} of its own"
    for key in sorted(vars(node).keys() - vars(blank).keys()):
        held = (part for _, part in nnx.iter_graph([getattr(node, key)]))
        if any(isinstance(p, nnx.Variable) and not isinstance(p, nnx.RngState) for p in held):
            yield f"{weight_name((*path, key))} was added"
