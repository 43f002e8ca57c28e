"""Tensors inside tuples, lists, dicts and dataclasses, by name.

A name is the keys and indices that lead to a tensor, joined with dots. A lone tensor's is empty.
In `{"out": a, "aux": [b, c]}`, the names are "out", "aux.0" and "aux.1".
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Slot:
    """Marks where a tensor was, in a container whose tensors have been taken out."""

    name: str
    dtype: torch.dtype


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The name and value of everything that is no container, in order."""
    if (items := _items(value)) is None:
        yield ".".join(path), value
    for key, item in items or ():
        yield from leaves(item, (*path, str(key)))


def tensors(value: Any) -> dict[str, torch.Tensor]:
    """The tensors at any depth, by name."""
    return {name: leaf for name, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def emptied(value: Any) -> Any:
    """A copy with a `Slot` for each tensor."""
    return mapped(value, lambda n, x: Slot(n, x.dtype) if torch.is_tensor(x) else x)


def filled(template: Any, values: Mapping[str, Any]) -> Any:
    """The reverse of `emptied`: a copy with the value of its name in each slot."""
    return mapped(template, lambda name, x: values[name] if isinstance(x, Slot) else x)


def to_json(template: Any) -> Any:
    """A template as `aten.io_structure` reads it. Only numbers and text stay beside the slots."""
    if isinstance(template, Slot):
        return template.name
    items = _items(template)
    if items is None:
        return {"value": template if isinstance(template, int | float | str) else None}
    if isinstance(template, tuple | list):
        return {"tuple" if isinstance(template, tuple) else "list": [to_json(x) for _, x in items]}
    return {"dict": [[k if type(k) is int else str(k), to_json(x)] for k, x in items]}


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and values. None if it is no container."""
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, Slot | type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def mapped(value: Any, function: Callable[[str, Any], Any], path: tuple[str, ...] = ()) -> Any:
    """A copy with `function(name, leaf)` in the place of each leaf."""
    if (items := _items(value)) is None:
        return function(".".join(path), value)
    new = {key: mapped(item, function, (*path, str(key))) for key, item in items}
    if isinstance(value, tuple | list):
        return type(value)(**new) if hasattr(value, "_fields") else type(value)(new.values())
    result = copy.copy(value)
    for key, item in new.items():
        if isinstance(value, Mapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result
