"""Finding the sets of weights among everything else that a checkpoint holds.

A training script may save `{"epoch": 9, "model": {...}, "ema": {...}, "optimizer": {...}}`. The
search goes through dicts, lists and objects, and here finds the state dicts "model" and "ema".
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

TorchWeights = dict[str, torch.Tensor]

# Training loops put the weights under these keys, the likeliest first.
WRAPPERS = ("state_dict", "model_state_dict", "network_weights", "model", "net", "network")
_MOST_LEVELS = 6
# What these hold is no network, unless it is named as an average.
_BOOKKEEPING = re.compile(r"opt($|_|im|s)|sched|scaler|loops|rng", re.IGNORECASE)
# Lightning stores a module here if it was an argument, beside its weights in the state dict.
_ARGUMENTS = ("hyper_parameters", "hparams")
_AVERAGES = {"ema", "swa", "shadow", "average", "averaged", "emas"}
# Alone, "avg" would also match the moments of an optimiser.
_AVERAGED_MODEL = re.compile(r"(model|net|weights|params)_?avg|avg_?(model|net|weights|params)")
_TRAINING_AIDS = re.compile(
    r".*loss(es)?|criteri(on|a)|metrics?|perceptual|lpips|fid|vgg|aux(iliary)?"
    r"|(net)?d|disc|discriminators?|critic"
)


@dataclass(frozen=True)
class StateDict:
    """Tensors by name, and where in the checkpoint they are.

    Attributes:
        key: The keys that lead to it, joined by dots. It is empty for the top level.
        entries: Its tensors, with any entries that are not tensors.
        is_pickled: It is part of a Python object, and was not saved as plain data.
        module: The pickled module whose state this is, or its stand-in.
    """

    key: str
    entries: Mapping[str, Any]
    is_pickled: bool = False
    module: Any = None

    @property
    def tensors(self) -> TorchWeights:
        """The tensors, with their prefixes still on."""
        # Pytorch-UNet keeps its label values among the weights.
        return {
            name: value.detach()
            for name, value in self.entries.items()
            if isinstance(value, torch.Tensor) and name != "mask_values"
        }


def find_state_dicts(contents: Any) -> list[StateDict]:
    """Every state dict in a checkpoint, with those under the usual keys first."""
    visited: set[int] = set()

    def search(value: Any, keys: tuple[str, ...], is_pickled: bool) -> Iterator[StateDict]:
        key = ".".join(keys)
        attributes = _attributes(value)
        if "_parameters" in attributes and "_modules" in attributes:
            if state := _module_state(value):
                yield StateDict(key, state, is_pickled=True, module=value)
            return
        items = _items(value)
        if _holds_weights(items, keys):
            yield StateDict(key, items, is_pickled)
        if id(value) in visited or len(keys) == _MOST_LEVELS:
            return
        visited.add(id(value))
        for name in sorted(items, key=_rank):
            if name not in _ARGUMENTS:
                yield from search(items[name], (*keys, name), is_pickled)
        for name, attribute in attributes.items():
            yield from search(attribute, (*keys, name), True)

    return list(search(contents, (), False))


def joined(*keys: str) -> str:
    """One key from its parts, some of which may be empty."""
    return ".".join(filter(None, keys))


def names_average(key: str) -> bool:
    """Whether a key says that its weights are a running average, as `params_ema` does."""
    return not _AVERAGES.isdisjoint(_words(key)) or bool(_AVERAGED_MODEL.search(key.lower()))


def names_training_aid(key: str) -> bool:
    """Whether a key names a loss, a discriminator or the like, which predicting never runs."""
    return any(_TRAINING_AIDS.fullmatch(word) for word in _words(key))


def _words(key: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)]


def _rank(name: str) -> int:
    return WRAPPERS.index(name) if name in WRAPPERS else len(WRAPPERS)


def _items(value: Any) -> dict[str, Any]:
    """The entries of a dict, a list or a tuple, with keys as text. Anything else has none."""
    if isinstance(value, dict):
        # A stand-in has its object's attributes, and one of them may be called `items`.
        return {str(name): item for name, item in dict.items(value)}
    if isinstance(value, Mapping):
        return _items(dict(value))
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    return {}


def _attributes(value: Any) -> Mapping[str, Any]:
    """The attributes of a pickled object. Its stand-in has them too, so nothing needs to be run."""
    if isinstance(value, torch.Tensor | type):
        return {}
    return getattr(value, "__dict__", {})


def _holds_weights(items: Mapping[str, Any], keys: tuple[str, ...]) -> bool:
    """Whether the entries that `keys` lead to are a network's weights."""
    tensors = {name: item for name, item in items.items() if isinstance(item, torch.Tensor)}
    if names_average(".".join(keys)):  # An average may be a bare list of tensors.
        return any(tensor.dim() > 1 for tensor in tensors.values())
    if any(_BOOKKEEPING.match(key) for key in keys):
        return False
    # A wrapper may hold tensors too, such as the last loss, but not under a layer's name.
    return any("." in name or name == "weight" for name in tensors)


def _module_state(module: Any, parents: tuple[int, ...] = ()) -> dict[str, Any]:
    """The state dict of a module, or of the stand-in for one."""
    if isinstance(module, torch.nn.Module):
        return module.state_dict()
    attributes = _attributes(module)
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    tensors = _items(attributes.get("_parameters")) | _items(attributes.get("_buffers"))
    state = {name: value for name, value in tensors.items() if name not in unsaved}
    parents = (*parents, id(module))
    for prefix, child in _items(attributes.get("_modules")).items():
        if id(child) in parents:
            continue
        for name, value in _module_state(child, parents).items():
            state[f"{prefix}.{name}"] = value
    return {name: value for name, value in state.items() if value is not None}
