"""Picking the segmentation out of a tuple, list or dict of outputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from jaxseg.converters import nested
from jaxseg.converters.nested import tensors
from jaxseg.errors import JaxsegError

# In place of an output's name, it keeps them all.
ALL = "all"
_QUERY_KEYS = ("masks_queries_logits", "pred_masks")
_MAIN_KEYS = ("out", "logits", "main", "output", "seg", "segmentation", "pred", "mask", "masks")


@dataclasses.dataclass(frozen=True)
class Head:
    """Where a model's segmentation is among its outputs.

    Attributes:
        name: The output's name, or None for the likeliest.
        stacked: The axis and the index along it, if the output is a stack of several maps.
        keeps_all: Whether the other outputs are kept too.
        auxiliary: Those of them that are the same segmentation, for deep supervision.
    """

    name: str | None = None
    stacked: tuple[int, int] | None = None
    keeps_all: bool = False
    auxiliary: tuple["Head", ...] = ()

    def of(self, outputs: Any) -> torch.Tensor:
        found = select(outputs, self.name)
        return found.select(*self.stacked) if self.stacked else found

    def kept(self, outputs: Any) -> dict[str, torch.Tensor]:
        """What a graph gives, by name."""
        return tensors(outputs) if self.keeps_all else {"": self.of(outputs)}

    def channels(self, outputs: Any) -> dict[str, Any]:
        """The fields of graph.json that count the maps' channels."""
        main = self.of(outputs)
        found = tensors(outputs).items() if self.keeps_all else ()
        maps = {name: int(y.shape[1]) for name, y in found if y.dim() == main.dim()}
        return {"classes": int(main.shape[1]), "maps": maps}

    def fields(self, outputs: Any) -> dict[str, Any]:
        """The fields of a graph's JSON that tell of its outputs, with tensors for references."""
        if not self.keeps_all:
            return {"output": self.of(outputs)}
        return {
            "output": self.of(outputs),
            "auxiliary": [head.of(outputs) for head in self.auxiliary],
            "outputs": tensors(outputs),
            "structure": nested.to_json(nested.emptied(outputs)),
        }


def heads(outputs: Any, shape: Sequence[int]) -> list[Head]:
    """Every map among the outputs for an input of `shape`, the likeliest to be the main first."""
    found = []
    for name, tensor in tensors(outputs).items():
        if tensor.dim() == len(shape):
            found.append(Head(name))
        elif tensor.dim() == len(shape) + 1:
            axes = [axis for axis in (1, 0) if tensor.shape[1 - axis] == shape[0]]
            found += [Head(name, (axis, i)) for axis in axes for i in range(tensor.shape[axis])]
    return sorted(found, key=lambda h: (_rank(str(h.name)), -h.of(outputs).shape[2:].numel()))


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
    queries = [key for key in maps if key in _QUERY_KEYS]
    if queries and name is None and not maps.keys() & set(_MAIN_KEYS):
        raise JaxsegError(
            f"This is a query model, such as Mask2Former: {queries[0]} has a mask for each query, "
            "not for each class. Wrap it so that it returns the classes' scores, as its own "
            "post-processing computes them."
        )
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
