"""Giving the weights back to PyTorch, under the names and in the types that they came in."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from flax import nnx

from jaxseg._utils.atomic import atomic
from jaxseg._utils.formatting import abbreviate
from jaxseg.converters.loading.state_dicts import Weights
from jaxseg.errors import JaxsegError, notice
from jaxseg.models.base import named_weights, require_model
from jaxseg.models.ensemble import Ensemble
from jaxseg.store import checksum


def record(member: nnx.Module, stored: Weights, renamed: Mapping[str, str]) -> dict[str, Any]:
    """What `state_dict` needs to know about a checkpoint, as JSON for the model's `source`."""
    types = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in stored.items()}
    homes = _homes(member, types, renamed).values()
    unlisted = {name: _checksum(variable) for name, variable in _unlisted(member, homes).items()}
    optional = {"renamed": dict(renamed), "unlisted": unlisted}
    return {"state_dict": types, **{key: value for key, value in optional.items() if value}}


def state_dict(model: Any, fold: int | None = None) -> Weights:
    """The weights of a model, or of one of its folds."""
    source = require_model(model, "export").source
    member = _fold(model, fold)
    held = named_weights(member)
    if "state_dict" not in source:
        return {name: _tensor(variable) for name, variable in held.items()}

    types = source["state_dict"]
    try:
        homes = _homes(member, types, source.get("renamed", {}))
        tensors = {home: _tensor(held[home]) for home in homes.values()}
        as_stored = {home: tensors[home].to(getattr(torch, types[n])) for n, home in homes.items()}
    except (KeyError, AttributeError, TypeError) as error:
        raise JaxsegError(
            f"The model's record of its original weights does not match it ({error}). "
            "Convert it again."
        ) from None
    rounded = [
        home
        for home, tensor in tensors.items()
        if not torch.allclose(as_stored[home].to(tensor.dtype), tensor, 0, 0, equal_nan=True)
    ]
    if rounded:
        notice("The weights have changed, and half precision would round them: giving float32.")
        as_stored |= {home: t for home, t in tensors.items() if t.is_floating_point()}
    weights = {name: as_stored[home] for name, home in homes.items()}
    return weights | _changed(_unlisted(member, tensors), source.get("unlisted", {}))


def write(weights: Weights, path: Path, *, overwrite: bool = False) -> None:
    """Write safetensors if the suffix says so, and otherwise as `torch.save` does."""
    with atomic(path, overwrite=overwrite) as temporary:
        if path.suffix.lower() == ".safetensors":
            # The format has no shared tensors.
            safetensors.torch.save_file({k: v.clone() for k, v in weights.items()}, temporary)
        else:
            torch.save(weights, temporary)


def _homes(member: Any, names: Iterable[str], renamed: Mapping[str, str]) -> dict[str, str]:
    """The name under which the model holds each tensor of the state dict."""
    renamed = {**getattr(member, "aliases", {}), **renamed}
    return {name: renamed.get(name, name) for name in names}


def _unlisted(member: nnx.Module, listed: Iterable[str]) -> dict[str, nnx.Variable]:
    """The trainable tensors that the module held in plain attributes, outside its state dict."""
    held = named_weights(member)
    names = sorted(held.keys() - set(listed))
    return {name: held[name] for name in names if isinstance(held[name], nnx.Param)}


def _changed(unlisted: Mapping[str, nnx.Variable], checksums: Mapping[str, int]) -> Weights:
    """Those that training has changed. Without them, the state dict would be another model's."""
    changed = [
        name
        for name, variable in unlisted.items()
        if name in checksums and _checksum(variable) != checksums[name]
    ]
    if left := [name for name in unlisted if name not in changed]:
        notice(
            f"Left out, since the module's state dict has no place for them: {abbreviate(left)}."
        )
    if changed:
        notice(
            f"Training has changed {abbreviate(changed)}, which the module's own state dict "
            "lacks. They are given too: take them out and assign them, and then load the rest."
        )
    return {name: _tensor(unlisted[name]) for name in changed}


def _checksum(variable: nnx.Variable) -> int:
    return checksum(np.asarray(variable[...]))


def _fold(model: Any, fold: int | None) -> Any:
    members = list(model.members) if isinstance(model, Ensemble) else [model]
    if fold is None and len(members) == 1:
        return members[0]
    if fold is None or fold not in range(len(members)):
        raise JaxsegError(
            f"The model has {len(members)} set(s) of weights, and a state dict holds one. Choose "
            f"it with --fold (in Python, fold), from 0 to {len(members) - 1}."
        )
    return members[fold]


def _tensor(variable: nnx.Variable) -> torch.Tensor:
    array = np.asarray(variable[...])
    # JAX holds PyTorch's int64 as int32, and NumPy's bfloat16 is not PyTorch's.
    wider = {"int32": np.int64, "bfloat16": np.float32}.get(array.dtype.name, array.dtype)
    return torch.from_numpy(np.array(array, wider, order="C"))
