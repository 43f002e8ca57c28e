"""Picking the segmentation out of a tuple, list or dict of outputs."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from jaxseg.errors import JaxsegError

_MAIN_KEYS = ("out", "logits", "main", "output", "seg", "segmentation", "pred", "mask", "masks")


def tensors(outputs: Any) -> dict[str, torch.Tensor]:
    """Every tensor, by its keys and indices joined with dots. A lone tensor's name is empty."""
    return dict(_walk(outputs, ()))


def select(outputs: Any, name: str | None) -> torch.Tensor:
    """The output called `name`, or else the likeliest. It reads no sizes, so it adds no guards."""
    found = tensors(outputs)
    if not found:
        raise JaxsegError(f"The model returns {type(outputs).__name__}, with no tensor in it.")
    # Many models have several outputs in one mode and a lone tensor in the other.
    if name is None or "" in found:
        return found[min(found, key=_rank)]
    return found[_find(found, str(name))]


def choose(outputs: Any, name: str | int | None, rank: int) -> str:
    """Name the output that was asked for, or else the main one: the first of the finest maps.

    `rank` is the number of axes of the input.
    """
    found = tensors(outputs)
    maps = {key: value for key, value in found.items() if value.dim() == rank}
    if name is not None:
        name = _find(found, str(name))
    elif maps:
        name = min(maps, key=lambda key: (_rank(key), -maps[key].shape[2:].numel()))
    if name not in maps:
        raise JaxsegError(
            f"The model's output is not a map of shape (batch, classes, {rank - 2} spatial axes). "
            f"It returns {describe(found)}. Wrap the model so that it returns its logits."
        )
    return name


def describe(found: Mapping[str, torch.Tensor]) -> str:
    """Outputs and their shapes, for a message."""
    return ", ".join(f"{key} {tuple(t.shape)}".strip() for key, t in found.items()) or "no tensor"


def _rank(name: str) -> int:
    key = name.partition(".")[0]
    return _MAIN_KEYS.index(key) if key in _MAIN_KEYS else len(_MAIN_KEYS)


def _find(found: Mapping[str, torch.Tensor], name: str) -> str:
    if name in found:
        return name
    if name.removeprefix("-").isdecimal() and -len(found) <= int(name) < len(found):
        return list(found)[int(name)]
    raise JaxsegError(
        f"The model has no output {name!r}. It returns {describe(found)}. "
        "Name one of those, or leave the choice out."
    )


def _walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(path), value
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple | list):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        return
    for key, item in items:
        yield from _walk(item, (*path, str(key)))
