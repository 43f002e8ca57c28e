"""Picking the segmentation out of a tuple, list or dict of outputs.

Each tensor among the outputs has a name, which is its path: "out", "0" or "aux.1". A lone tensor
has the name "".
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from jaxseg.converters import nested
from jaxseg.converters.nested import tensors
from jaxseg.errors import JaxsegError

# In place of an output's name, this asks to keep them all.
ALL = "all"
_QUERY_KEYS = ("masks_queries_logits", "pred_masks")
_MAIN_KEYS = ("out", "logits", "main", "output", "seg", "segmentation", "pred", "mask", "masks")


@dataclasses.dataclass(frozen=True)
class Head:
    """Where a model's segmentation is among its outputs.

    Attributes:
        name: The output's name, or None for the likeliest.
        stacked: The axis and the index along it, if the output is a stack of several feature maps.
        keeps_all: Whether the other outputs are kept too.
        auxiliary: Those of them that are the same segmentation, for deep supervision.
    """

    name: str | None = None
    stacked: tuple[int, int] | None = None
    keeps_all: bool = False
    auxiliary: tuple["Head", ...] = ()

    def of(self, outputs: Any) -> torch.Tensor:
        """The segmentation, out of all that the module returned."""
        tensor = select(outputs, self.name)
        return tensor.select(*self.stacked) if self.stacked else tensor

    def kept(self, outputs: Any) -> dict[str, torch.Tensor]:
        """What a graph gives, by name."""
        return tensors(outputs) if self.keeps_all else {"": self.of(outputs)}

    def channels(self, outputs: Any) -> dict[str, Any]:
        """The fields of graph.json that count the channels of the outputs."""
        main = self.of(outputs)
        named = tensors(outputs).items() if self.keeps_all else ()
        maps = {name: int(y.shape[1]) for name, y in named if y.dim() == main.dim()}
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
    """A head for each feature map among the outputs, the likeliest to be the main one first.

    `shape` is the input's. An output with one more axis is taken for a stack of feature maps.
    """
    candidates = []
    for name, tensor in tensors(outputs).items():
        if tensor.dim() == len(shape):
            candidates.append(Head(name))
        elif tensor.dim() == len(shape) + 1:
            axes = [axis for axis in (1, 0) if tensor.shape[1 - axis] == shape[0]]
            candidates += [
                Head(name, (axis, i)) for axis in axes for i in range(tensor.shape[axis])
            ]
    return sorted(
        candidates, key=lambda h: (_preference(str(h.name)), -h.of(outputs).shape[2:].numel())
    )


def select(outputs: Any, name: str | None) -> torch.Tensor:
    """The output called `name`, or else the likeliest. It reads no sizes, so it adds no guards."""
    named = tensors(outputs)
    if not named:
        raise JaxsegError(f"The model returns {type(outputs).__name__}, with no tensor in it.")
    # Many models have several outputs in one mode and a lone tensor in the other.
    if name is None or "" in named:
        return named[min(named, key=_preference)]
    return named[_find(named, str(name))]


def choose(outputs: Any, name: str | int | None, rank: int) -> str:
    """Name the output that was asked for, or else the first of the finest feature maps.

    `rank` is the number of axes of the input.
    """
    named = tensors(outputs)
    maps = {key: value for key, value in named.items() if value.dim() == rank}
    queries = [key for key in maps if key in _QUERY_KEYS]
    if queries and name is None and not maps.keys() & set(_MAIN_KEYS):
        raise JaxsegError(
            f"This is a query model, such as Mask2Former: {queries[0]} has a mask for each query, "
            "not for each class. Wrap it so that it returns the classes' scores, as its own "
            "post-processing computes them."
        )
    if name is not None:
        name = _find(named, str(name))
    elif maps:
        name = min(maps, key=lambda key: (_preference(key), -maps[key].shape[2:].numel()))
    if name not in maps:
        raise JaxsegError(
            f"The model's output does not have the shape (batch, classes, {rank - 2} spatial "
            f"axes). It returns {describe(named)}. Wrap the model so that it returns its logits."
        )
    return name


def describe(named: Mapping[str, torch.Tensor]) -> str:
    """Outputs and their shapes, for a message."""
    return ", ".join(f"{key} {tuple(t.shape)}".strip() for key, t in named.items()) or "no tensor"


def _preference(name: str) -> int:
    """How likely an output of this name is to be the main one. Lower is likelier."""
    key = name.partition(".")[0]
    return _MAIN_KEYS.index(key) if key in _MAIN_KEYS else len(_MAIN_KEYS)


def _find(named: Mapping[str, torch.Tensor], name: str) -> str:
    """The output that the user means by a name, or by an index such as "-1"."""
    if name in named:
        return name
    if name.removeprefix("-").isdecimal() and -len(named) <= int(name) < len(named):
        return list(named)[int(name)]
    raise JaxsegError(
        f"The model has no output {name!r}. It returns {describe(named)}. "
        "Name one of those, or leave the choice out."
    )
