"""All that a capture of a module rests on, but for the input's size and the tensors' values."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from jaxseg.converters import nested
from jaxseg.converters.signature import Signature

# Each setting with its name.
Settings = tuple[tuple[str, Hashable], ...]
_PLAIN = (type(None), numbers.Number, str, bytes, np.generic, nested.Slot)
_SMALL_ARRAY = 4096


class _Same:
    """Equal only for the very same object, which it keeps from being replaced by another."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def settings(module: torch.nn.Module, signature: Signature, has_backward: bool) -> Settings:
    """Every attribute of every part: modes, hooks, numbers, and which tensors are frozen."""

    def summary(value: Any, depth: int = 0) -> Any:
        if isinstance(value, _PLAIN):
            return type(value), value
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype, has_backward and value.requires_grad
        if isinstance(value, np.ndarray) and value.size <= _SMALL_ARRAY:
            return value.shape, value.tobytes()
        if depth < 4 and isinstance(value, Mapping):
            return tuple((key, summary(item, depth + 1)) for key, item in value.items())
        if depth < 4 and isinstance(value, list | tuple | set):
            return tuple(summary(item, depth + 1) for item in value)
        # Of another object, such as a config, only the plain fields are watched.
        fields = {} if isinstance(value, torch.nn.Module) else getattr(value, "__dict__", {})
        return _Same(value), *((k, v) for k, v in fields.items() if isinstance(v, _PLAIN))

    found = [
        (f"{prefix}.{name}".lstrip("."), summary(value))
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if not isinstance(value, dict | set) or value  # Most of PyTorch's own tables are empty.
    ]
    arguments = summary(signature.template), signature.others, has_backward and signature.varied
    return ("the arguments", arguments), ("no_grad", has_backward), *found


def first_change(old: Settings, new: Settings) -> str:
    """The name of a setting that differs."""
    changed = set(old) ^ set(new)
    return next((name for name, value in (*new, *old) if (name, value) in changed), "")
