"""A stored model's further inputs, and the tuples, lists and dicts that hold its outputs."""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from jaxseg.aten import guards
from jaxseg.errors import JaxsegError


def input_name(number: int) -> str:
    """What a graph's values call an input, beside the tensors' own names."""
    return f"<input {number}>"


def split_inputs(inputs: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
    """Sort a model's inputs by how they are placed on the devices.

    Args:
        inputs: Channels-last arrays, of which the first is the image.

    Returns:
        The inputs that every device gets whole, by `input_name`. Then the feature maps, which have
        the image's batch and spatial size, and are sharded as it is.
    """
    size = inputs[0].shape[:-1]
    whole = {input_name(number): x for number, x in enumerate(inputs) if x.shape[:-1] != size}
    return whole, [x for x in inputs if x.shape[:-1] == size]


def joined_inputs(whole: Mapping[str, Any], maps: Sequence[Any], count: int) -> list[Any]:
    """Put the `count` inputs back in their order. This is the reverse of `split_inputs`."""
    rest = iter(maps)
    return [whole[name] if name in whole else next(rest) for name in map(input_name, range(count))]


@dataclass(frozen=True)
class OtherInput:
    """An input after the image, in PyTorch's layout.

    Its shape may hold names, as in `("batch", 1, "height", "width")`. Each stands for that extent
    of the image.
    """

    shape: tuple[int | str, ...]
    dtype: np.dtype

    @staticmethod
    def from_json(data: Mapping[str, Any], dims: int) -> "OtherInput":
        is_shape = all(n in guards.names(dims) or type(n) is int for n in data["shape"])
        if not is_shape or data["dtype"] not in ("float32", "int32", "bool"):
            raise JaxsegError(f"The graph takes an unknown kind of input: {str(data)[:80]}.")
        return OtherInput(tuple(data["shape"]), np.dtype(data["dtype"]))

    def to_json(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "dtype": self.dtype.name}

    def shape_for(self, size: Sequence[Any]) -> tuple[Any, ...]:
        """This input's shape, beside an image whose `size` is `(batch, *spatial)`."""
        extents = dict(zip(guards.names(len(size) - 1), size, strict=True))
        return tuple(extents[n] if isinstance(n, str) else n for n in self.shape)


@cache
def _named_tuple(*names: str) -> Any:
    """It stands for a model's own class, whose code a folder does not hold."""
    return namedtuple("Outputs", names, rename=True)


def assemble_outputs(structure: Any, outputs: Mapping[str, Any]) -> Any:
    """Nest the outputs in the containers that the model returned.

    Args:
        structure: The containers as JSON, with a name for each tensor: `{"tuple": ["0", "1"]}`.
        outputs: The value to put in place of each name.
    """
    match structure:
        case str(name):
            return outputs[name]
        case {"tuple": list(items)}:
            return tuple(assemble_outputs(item, outputs) for item in items)
        case {"list": list(items)}:
            return [assemble_outputs(item, outputs) for item in items]
        case {"dict": list(items)}:
            return {key: assemble_outputs(item, outputs) for key, item in items}
        case {"fields": list(items)}:
            kind = _named_tuple(*(name for name, _ in items))
            return kind(*(assemble_outputs(item, outputs) for _, item in items))
        case {"value": value}:
            return value
    raise JaxsegError(f"The graph's outputs have an unknown structure: {str(structure)[:80]}.")
