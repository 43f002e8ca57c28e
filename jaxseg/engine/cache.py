"""The engine's one cache in memory. It forgets what was used longest ago."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# The kinds of entry, and how many of each are kept. Each kind has its own room, so that a run over
# many sizes, which makes a graph and tables for each, never pushes out a compiled program.
PROGRAM = "program"
GRAPH = "graph"
TABLES = "tables"
_CAPACITY = {PROGRAM: 64, GRAPH: 128, TABLES: 4096}


class Cache:
    """Holds some dozens of compiled programs, and the row tables of some thousands of sizes."""

    def __init__(self) -> None:
        self._entries: dict[str, OrderedDict[Hashable, Any]] = {k: OrderedDict() for k in _CAPACITY}

    def get(self, key: Hashable, make: Callable[[], T], kind: str = PROGRAM) -> T:
        """The entry under a key. If there is none, `make` gives one."""
        entries = self._entries[kind]
        if key not in entries:
            entries[key] = make()
            if len(entries) > _CAPACITY[kind]:
                entries.popitem(last=False)
        entries.move_to_end(key)
        return entries[key]

    def peek(self, key: Hashable, kind: str = PROGRAM) -> Any:
        """The entry under a key, or None. Looking does not count as a use."""
        return self._entries[kind].get(key)

    def of_type(self, cls: type[T], kind: str = PROGRAM) -> Iterator[T]:
        """The entries of one class, the last used first."""
        values = reversed(list(self._entries[kind].values()))
        return (value for value in values if isinstance(value, cls))
