"""A model's ops at one input shape, as a list of steps to inspect, rewrite or run in parts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxseg.ops.record import Placeholder


def history(outputs: Any) -> list[Placeholder]:
    """The placeholders that `outputs` depend on, in the order in which they were made."""
    seen: set[Placeholder] = set()
    pending = jax.tree.leaves(outputs)
    while pending:
        node = pending.pop()
        if isinstance(node, Placeholder) and node not in seen:
            seen.add(node)
            pending.extend(jax.tree.leaves(node.args))
    return sorted(seen, key=lambda node: node.serial)


@dataclass(frozen=True)
class Step:
    """One value. `args` holds other values' numbers. The input and constants have no op."""

    shape: tuple[int, ...]
    dtype: Any
    op: Callable[..., Any] | None = None
    args: Any = ()
    options: Mapping[str, Any] | None = None

    @property
    def inputs(self) -> list[int]:
        return list(jax.tree.leaves(self.args))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    def option(self, name: str, default: Any = None) -> Any:
        return (self.options or {}).get(name, default)

    def run(self, values: Mapping[int, Any], **changes: Any) -> Any:
        """Call the op on the values that it names."""
        assert self.op is not None
        arrays = jax.tree.map(values.__getitem__, self.args)
        return self.op(*arrays, **{**(self.options or {}), **changes})


@dataclass(frozen=True)
class Graph:
    """Value 0 is the input, then come the constants, then the ops in order."""

    steps: tuple[Step, ...]
    outputs: Any

    @staticmethod
    def of(x: Placeholder, outputs: Any) -> tuple["Graph", list[Any]]:
        """The graph that leads from `x` to `outputs`, and the constants that it takes."""
        nodes = [node for node in history(outputs) if node is not x]
        leaves = jax.tree.leaves([outputs, [node.args for node in nodes]])
        constants = list({id(a): a for a in leaves if not isinstance(a, Placeholder)}.values())
        numbers = {id(value): i for i, value in enumerate([x, *constants, *nodes])}

        def numbered(tree: Any) -> Any:
            return jax.tree.map(lambda value: numbers[id(value)], tree)

        steps = [Step(tuple(value.shape), value.dtype) for value in (x, *constants)]
        steps += [Step(n.shape, n.dtype, n.op, numbered(n.args), n.options) for n in nodes]
        return Graph(tuple(steps), numbered(outputs)), constants

    def run(self, x: Any, constants: Sequence[Any]) -> Any:
        """Compute the outputs."""
        values = dict(enumerate([x, *constants]))
        for number in range(len(values), len(self.steps)):
            values[number] = self.steps[number].run(values)
        return jax.tree.map(values.__getitem__, self.outputs)
