"""The engine's one cache in memory. It forgets what was used longest ago."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# How much of the cache each kind of entry takes up.
PROGRAM = 64
GRAPH = 16
TABLES = 1
_CAPACITY = 96 * PROGRAM


class Cache:
    """Holds some dozens of compiled programs, or the row tables of some thousands of sizes."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._total = 0

    def get(self, key: Hashable, make: Callable[[], T], weight: int = PROGRAM) -> T:
        """The entry under a key. If there is none, `make` gives one, of this `weight`."""
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
            return entry[0]
        value = make()
        self._entries[key] = value, weight
        self._total += weight
        while self._total > _CAPACITY:
            _, (_, freed) = self._entries.popitem(last=False)
            self._total -= freed
        return value

    def peek(self, key: Hashable) -> Any:
        """The entry under a key, or None. Looking does not count as a use."""
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def of_type(self, kind: type[T]) -> Iterator[T]:
        """The entries of one type, the last used first."""
        entries = reversed(list(self._entries.values()))
        return (value for value, _ in entries if isinstance(value, kind))
