"""A MONAI bundle's config, read as data. Python in it runs only if it is trusted and needed.

A config is JSON or YAML, with this syntax of MONAI's:

    "a::b"               the id of the entry b inside the entry a
    "@a::b"              a reference to that entry
    "%a::b"              a macro, which is a copy of that entry, perhaps from another file
    "$1 + @a"            a Python expression
    {"_target_": "UNet"} an instance of a class, whose arguments are the other keys

Reading resolves references and macros, and evaluates the expressions that are only data (see
`expressions`). Any other becomes an `Expression`, and an instance becomes a `Component`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxseg._utils.config import MAX_DEPTH, read_config
from jaxseg.converters.families.monai_bundle.expressions import NotData, evaluate
from jaxseg.converters.families.monai_bundle.trusted import TrustedParser
from jaxseg.errors import JaxsegError

_MOST_VALUES = 200_000  # References can double a config's size at each level.
_REFERENCE = re.compile(r"\$?\s*@([\w:#]+)\s*")  # "$@name" is only a reference, written as Python.
_MACRO = re.compile(r"%(.*\.(?:json|ya?ml))?(.*)", re.IGNORECASE | re.DOTALL)

# An address is the keys that lead to an entry, which are the parts of its id.
Address = tuple[str, ...]


@dataclass(frozen=True)
class Expression:
    """Python in a config that is more than data. It is harmless until its value is needed."""

    where: str = field(compare=False)
    text: str
    parser: TrustedParser | None = field(default=None, compare=False)

    def run(self) -> Any:
        if self.parser is None:
            raise JaxsegError(
                f"In the bundle's config, {self.where} is the Python expression "
                f"{self.text[:80]!r}, which could run any code, so nothing was run. Write its "
                "value in its place, or, if you trust where it came from, pass --trust."
            )
        return self.parser.value(self.where)


@dataclass(frozen=True)
class Component:
    """An entry with a `_target_`, which names a class, and the arguments for it."""

    target: str
    arguments: dict[str, Any]
    where: str = field(default="", compare=False)

    @property
    def name(self) -> str:
        """The class's own name if it is MONAI's, and otherwise all of `target`."""
        return self.target.rpartition(".")[2] if self.target.startswith("monai.") else self.target


def plain(value: Any) -> Any:
    """The value with its expressions run, which is refused unless the bundle is trusted."""
    if isinstance(value, Expression):
        return value.run()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


class Config:
    """One config file, whose entries are resolved only when they are asked for."""

    def __init__(self, path: Path, trust: bool = False) -> None:
        self.path = path
        self.folder = path.absolute().parent.parent
        self._count = 0
        # As when MONAI runs a bundle, its root is wherever it now lies.
        self._root = {**read_config(path), "bundle_root": str(self.folder)}
        self._files: dict[Path, Any] = {}
        self._parser = TrustedParser(self._root, self.folder) if trust else None

    def ids_of(self, name: str) -> Iterator[str]:
        """The ids of the components of this class that are not plainly disabled."""
        pending: list[tuple[Address, Any]] = [((), self._root)]
        for address, value in pending:
            if isinstance(value, dict) and str(value.get("_target_")).rpartition(".")[2] == name:
                disabled = self.first("::".join((*address, "_disabled_")))
                if isinstance(disabled, Expression) or not _is_true(disabled):
                    yield "::".join(address)
            elif isinstance(value, dict | list):
                entries = value.items() if isinstance(value, dict) else enumerate(value)
                pending += [((*address, str(key)), item) for key, item in entries]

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
        """The value that was written at `address`, with all the syntax inside it resolved."""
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
            if key not in ("_requires_", "_desc_")
            and not self._is_disabled(item, (*address, str(key)), depth)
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
        if _is_true(parts.pop("_disabled_", False)):
            return None
        return Component(target, parts, "::".join(address))

    def _is_disabled(self, item: Any, address: Address, depth: int) -> bool:
        if not isinstance(item, dict) or "_target_" not in item:
            return False
        return _is_true(self._resolve(item.get("_disabled_"), (*address, "_disabled_"), depth + 1))

    def _text(self, text: str, address: Address, depth: int) -> Any:
        """Resolve a string, which may be a reference, a macro, an expression or plain text."""
        try:
            if match := _REFERENCE.fullmatch(text):
                target = _address(match[1], address)
                return self._resolve(_descend(self._root, target), target, depth)
            if match := _MACRO.fullmatch(text):  # A copy, as if it were written here.
                file, name = match.groups()
                target = _address(name.lstrip(":#") if file else name, address)
                return self._resolve(_descend(self._file(file), target), address, depth)
        except LookupError:
            raise JaxsegError(
                f"In {self.path}, {text[:80]!r} at {'::'.join(address)} refers to nothing. "
                "Correct the name, so that it is one of the config's entries."
            ) from None
        return self._expression(text, address, depth) if text.startswith("$") else text

    def _expression(self, text: str, address: Address, depth: int) -> Any:
        """An expression's value if it is only data, and otherwise an `Expression`."""

        def follow(name: str) -> Any:
            target = _address(name, address)
            value = self._resolve(_descend(self._root, target), target, depth)
            if _holds_expression(value):
                raise NotData
            return value

        try:
            return evaluate(text, follow)
        except NotData:
            return Expression("::".join(address), text, self._parser)

    def _file(self, name: str | None) -> Any:
        if name is None:
            return self._root
        path = self.path.parent / Path(name).name  # Only ever a config of the same bundle.
        if path not in self._files:
            self._files[path] = read_config(path)
        return self._files[path]


def _holds_expression(value: Any) -> bool:
    """Whether a value has an `Expression` in it, other than in a component's arguments."""
    if isinstance(value, dict | list):
        return any(map(_holds_expression, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Expression)


def _is_true(value: Any) -> bool:
    value = plain(value)
    return value.strip().lower() == "true" if isinstance(value, str) else bool(value)


def _address(name: str, here: Address) -> Address:
    """The address of an id that is written at `here`. Each leading separator goes up one level."""
    parts = name.replace("#", "::").split("::")
    up = next((i for i, part in enumerate(parts) if part), 0)
    return (*(here[:-up] if up else ()), *filter(None, parts))


def _descend(value: Any, address: Address) -> Any:
    """The entry at an address, as it was written. Raises LookupError if there is none."""
    for key in address:
        if isinstance(value, list) and key.isdecimal() and len(key) < 10:
            value = value[int(key)]
        elif isinstance(value, dict):
            value = value[key]
        else:
            raise LookupError(key)
    return value
