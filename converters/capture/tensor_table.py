"""The tensors that an imported model stores, and the names that its graphs know them by.

All the captures of a module share one table, so a tensor has the same name in every graph.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import torch

from jaxseg.converters.checks.reference import plain_tensors
from jaxseg.converters.isolation.copier import identity
from jaxseg.errors import JaxsegError

# This is the module's name inside capture's wrapper, which export puts before every tensor's.
PREFIX = "network"


class TensorTable:
    """Every tensor that a model holds, once, under the first of its names.

    `attributes` are the tensors that the module holds without registering them. They are stored
    only once a graph is seen to use them.

    Attributes:
        arrays: Each tensor's values.
        kinds: Whether each is a "parameter", a "buffer" or a "constant".
        aliases: The further names of shared tensors, each with the name that is stored.
        nameless: The constants that are in none of the module's attributes.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        parameters: Mapping[str, torch.Tensor],
        attributes: Iterable[tuple[str, torch.Tensor]] = (),
    ) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.kinds: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self._types: dict[str, torch.dtype] = {}
        self._names: dict[Any, str] = {}
        self.nameless: list[str] = []
        self._attributes = {identity(tensor): name for name, tensor in attributes}
        for name, tensor in {**state, **parameters}.items():
            if isinstance(tensor, torch.Tensor):
                stored_name = self._add(
                    name, tensor, "parameter" if name in parameters else "buffer"
                )
                if stored_name != name:
                    self.aliases[name] = stored_name

    @staticmethod
    def of(module: torch.nn.Module, state: Mapping[str, Any]) -> "TensorTable":
        """A module's tensors. Those in `state` go by the names that they have there."""
        plain = list(plain_tensors(module))
        # Export would freeze a plain tensor that needs a gradient, without a word.
        parameters = [*module.named_parameters(), *((n, t) for n, t in plain if t.requires_grad)]
        return TensorTable({**state, **dict(module.named_buffers())}, dict(parameters), plain)

    def _add(self, name: str, tensor: torch.Tensor, kind: str) -> str:
        """Store a tensor, unless it is stored already. Returns the name that it is stored under."""
        stored_name = self._names.setdefault(identity(tensor) or name, name)
        if stored_name == name:
            self._store(name, tensor, kind)
        return stored_name

    def _store(self, name: str, tensor: torch.Tensor, kind: str) -> None:
        self.arrays[name] = _array(name, tensor)
        self.kinds[name] = kind
        self._types[name] = tensor.dtype

    def name_of(self, target: str, tensor: torch.Tensor) -> str:
        """The stored name of a tensor that an exported program calls `target`.

        A constant is stored when it is first asked for.
        """
        name = target.removeprefix(f"{PREFIX}.")
        name = self.aliases.get(name, name)
        if self.kinds.get(name, "constant") != "constant":
            return name
        if (key := identity(tensor)) in self._names:
            return self._names[key]
        if key and key in self._attributes:
            return self._add(self._attributes[key], tensor, "constant")
        # Export numbers constants afresh for each capture, so they are matched by value.
        array = _array("a constant", tensor)
        for known in self.nameless:
            if self._types[known] == tensor.dtype and np.array_equal(self.arrays[known], array):
                return known
        self.nameless.append(f"constant.{len(self.arrays)}")
        self._store(self.nameless[-1], tensor, "constant")
        return self.nameless[-1]

    def in_torch(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Fresh copies, with floats as `dtype` and integers as they were."""
        return {
            name: torch.tensor(array, dtype=dtype if array.dtype.kind == "f" else self._types[name])
            for name, array in self.arrays.items()
        }

    def to_json(self) -> dict[str, Any]:
        return {
            name: {"shape": list(array.shape), "dtype": array.dtype.name, "kind": self.kinds[name]}
            for name, array in self.arrays.items()
        }


def float_type(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    """The type that floats are stored in."""
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double and jax.enable_x64.value else torch.float32


def _array(name: str, tensor: torch.Tensor) -> np.ndarray:
    """A tensor's values, in the type that they are stored in."""
    if tensor.is_complex() or tensor.is_quantized or tensor.is_sparse:
        raise JaxsegError(
            f"The model holds a {tensor.dtype} tensor of layout {tensor.layout}. Convert a model "
            "with dense, real and unquantised weights."
        )
    dtype = float_type([tensor]) if tensor.is_floating_point() else torch.int32
    dtype = torch.bool if tensor.dtype == torch.bool else dtype
    stored = tensor.detach().to("cpu", dtype, copy=True).contiguous()
    if tensor.dtype == torch.int64 and not torch.equal(stored.long(), tensor.cpu()):
        raise JaxsegError(
            f"The model holds integers beyond 32 bits in {name}, and jaxseg stores int32. Write "
            "them as plain Python numbers in the model's code."
        )
    return stored.numpy()
