"""A MONAI bundle's config, read as data: references are followed, and expressions never run."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxseg.config import MAX_DEPTH, read_config
from jaxseg.errors import JaxsegError

_MOST_VALUES = 200_000  # References can double a config's size at each level.
_REFERENCE = re.compile(r"\$?@([\w:#]+)")  # "$@name" is only a reference, written as Python.
_MACRO = re.compile(r"%(.*\.(?:json|ya?ml))?(.*)", re.IGNORECASE | re.DOTALL)

Address = tuple[str, ...]


@dataclass(frozen=True)
class Expression:
    """Python in a config. It is harmless until its value is needed."""

    where: str
    text: str

    def refusal(self) -> JaxsegError:
        return JaxsegError(
            f"In the bundle's config, {self.where} is the Python expression {self.text[:80]!r}, "
            "and jaxseg never runs those. Write its value in its place."
        )


@dataclass(frozen=True)
class Component:
    """An entry with a `_target_`, which names a class, and the arguments for it."""

    target: str
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        """The class's own name if it is MONAI's, and otherwise all of `target`."""
        return self.target.rpartition(".")[2] if self.target.startswith("monai.") else self.target


def plain(value: Any) -> Any:
    """The value, refused if any part of it would have to be evaluated."""
    if isinstance(value, Expression):
        raise value.refusal()
    for part in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        plain(part)
    return value


class Config:
    def __init__(self, path: Path) -> None:
        self.path, self._root, self._count = path, read_config(path), 0
        self._files: dict[Path, Any] = {}

    def first(self, *names: str) -> Any:
        """The value of the first of these ids that the config has. None if it has none."""
        for name in names:
            address = tuple(name.split("::"))
            try:
                raw = _descend(self._root, address)
            except LookupError:
                continue
            return self._resolve(raw, address, 0)
        return None

    def _resolve(self, value: Any, address: Address, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > _MOST_VALUES:
            raise JaxsegError(
                f"In {self.path}, references near {'::'.join(address)[:80]!r} are circular, or go "
                f"beyond the limits of {MAX_DEPTH} levels and {_MOST_VALUES:,} values."
            )
        if isinstance(value, str):
            return self._text(value, address, depth + 1)
        if not isinstance(value, dict | list):
            return value
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        parts: dict[Any, Any] = {
            key: self._resolve(item, (*address, str(key)), depth + 1)
            for key, item in entries
            if key not in ("_requires_", "_desc_") and not self._is_disabled(item, address, depth)
        }
        if isinstance(value, list):
            return list(parts.values())
        if "_target_" not in parts:
            return parts
        target = plain(parts.pop("_target_"))
        if not isinstance(target, str) or parts.pop("_mode_", "default") != "default":
            raise JaxsegError(
                f"In {self.path}, {'::'.join(address)} does not plainly name a class."
            )
        return None if _is_true(parts.pop("_disabled_", False)) else Component(target, parts)

    def _is_disabled(self, item: Any, address: Address, depth: int) -> bool:
        if not isinstance(item, dict) or "_target_" not in item:
            return False
        return _is_true(self._resolve(item.get("_disabled_"), (*address, "", ""), depth + 1))

    def _text(self, text: str, address: Address, depth: int) -> Any:
        try:
            if match := _REFERENCE.fullmatch(text):
                target = _address(match[1], address)
                return self._resolve(_descend(self._root, target), target, depth)
            if match := _MACRO.fullmatch(text):  # A copy, as if it were written here.
                file, name = match.groups()
                target = _address(name.lstrip(":#") if file else name, address)
                return self._resolve(_descend(self._file(file), target), address, depth)
        except LookupError:
            raise JaxsegError(f"In {self.path}, {text[:80]!r} refers to nothing.") from None
        return Expression("::".join(address), text) if text.startswith("$") else text

    def _file(self, name: str | None) -> Any:
        if name is None:
            return self._root
        path = self.path.parent / Path(name).name  # Only ever a config of the same bundle.
        if path not in self._files:
            self._files[path] = read_config(path)
        return self._files[path]


def _is_true(value: Any) -> bool:
    return value.strip().lower() == "true" if isinstance(value, str) else bool(plain(value))


def _address(name: str, here: Address) -> Address:
    """Each separator at the start of an id goes up one level from where it is written."""
    parts = name.replace("#", "::").split("::")
    up = next((i for i, part in enumerate(parts) if part), 0)
    return (*(here[:-up] if up else ()), *filter(None, parts))


def _descend(value: Any, address: Address) -> Any:
    for key in address:
        if isinstance(value, list) and key.isdecimal() and len(key) < 10:
            value = value[int(key)]
        elif isinstance(value, dict):
            value = value[key]
        else:
            raise LookupError(key)
    return value
