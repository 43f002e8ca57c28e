"""One graph for code such as `if x.shape != skip.shape: x = resize(x, skip.shape)`.

A U-Net has such a branch at each level and on each axis, which makes hundreds of paths. But a
resize to the same size, a padding of nothing and a crop of everything change no value. So if the
path that mends every size is, but for those ops, the path that mends none, it serves for all.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch

from jaxseg.aten import guards
from jaxseg.converters.capture import trial_sizes
from jaxseg.converters.capture.export import Capture, Subject, capture_at
from jaxseg.converters.capture.guards import Condition, Kind, texts
from jaxseg.converters.torch_private import SYMBOLIC

# Ops that give their input back if the result has its shape.
_SHAPE_KEEPING = ("slice", "narrow", "adaptive_avg_pool", "alias", "clone", "contiguous")
_PADS = ("pad", "constant_pad_nd", "reflection_pad", "replication_pad")
# Sizes that divide at every level, and are far from where code usually branches.
_DIVISIBLE = np.array([[3, 5, 7], [11, 9, 13]]) * 2048


def widened(
    subject: Subject, capture: Capture, is_known: Callable[[Any], np.ndarray]
) -> list[Capture]:
    """A capture for all sizes that `capture` would mend, or else the captures that were made."""
    pair = _even_and_odd(capture) if capture.translation else None
    if pair is None or is_known(pair).any():
        return [capture]
    even, odd = (
        capture if guards.hold(capture.guards, size)[0] else capture_at(subject, size)
        for size in pair
    )
    made = list({id(each): each for each in (capture, even, odd)}.values())
    if even.translation is None or odd.translation is None:
        return made
    lasting = [condition for condition in odd.conditions if not _alternates(condition, odd.size)]
    wide = replace(odd, size=capture.size, conditions=lasting)
    if not guards.hold(wide.guards, capture.size)[0] or not _is_same_where_even(even, wide):
        return made
    # Between all mended and none, each branch is tried on its own against the module.
    for size in dict.fromkeys(s for each in made for s in _one_branch_apart(each, wide)):
        if trial_sizes.positions(size) > trial_sizes.MOST_TO_RUN or subject.differs(
            odd.translation, size
        ):
            return made
    return [wide]


def _alternates(condition: Condition, size: Sequence[int]) -> bool:
    """Whether a branch goes by the remainder of a size, and not by how large it is."""
    if condition.kind != Kind.BRANCH or condition.number is not None:
        return False
    for divisible in _DIVISIBLE[:, : len(size) - 1]:
        near = [(size[0], *(divisible + step)) for step in (0, -1, 1)]
        if len(set(guards.hold([condition.text], near))) == 1:
            return False
    return True


def _even_and_odd(capture: Capture) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Two sizes that differ on most of the alternating branches, and agree on all else."""
    alternating = [c for c in capture.conditions if _alternates(c, capture.size)]
    if not alternating:
        return None
    lasting = texts([c for c in capture.conditions if c not in alternating])
    batch, *spatial = capture.size
    pairs = []
    for stride, step, turn in product((512, 256, 128, 64, 32, 16), (-1, 1), (1, -1)):
        even = [max(n + turn * (-turn * n % stride), stride) for n in spatial]
        pair = (batch, *even), (batch, *(n + step for n in even))
        if (
            guards.hold(lasting, pair).all()
            and trial_sizes.positions(pair[1]) <= trial_sizes.MOST_TO_CAPTURE
        ):
            apart = sum(len(set(guards.hold([c.text], pair))) == 2 for c in alternating)
            pairs.append((apart, pair))
    return max(pairs, key=lambda found: found[0])[1] if pairs else None


def _one_branch_apart(capture: Capture, wide: Capture) -> list[tuple[int, ...]]:
    """For each alternating branch of a capture, a small size that leaves its path there."""
    trials = trial_sizes.trials(capture.size, capture.guards)
    trials = trials[guards.hold(wide.guards, trials)]
    positions = guards.first_failing(capture.guards, trials)
    numbers = (n for n, c in enumerate(capture.conditions) if _alternates(c, capture.size))
    return [tuple(trials[positions == n][0].tolist()) for n in numbers if n in positions]


def _is_same_where_even(even: Capture, wide: Capture) -> bool:
    """Whether the two graphs do the same wherever the first takes its alternating branches."""
    trials = trial_sizes.trials(even.size, [*even.guards, *wide.guards])
    alternating = texts([c for c in even.conditions if _alternates(c, even.size)])
    trials = trials[guards.hold([*alternating, *wide.guards], trials)]
    position = guards.first_failing(even.guards, trials)
    is_error = np.array([*(c.kind == Kind.ERROR for c in even.conditions), False])
    trials = trials[~is_error[position]]
    if not len(trials) or not guards.hold(even.guards, trials).all():
        return False
    seen: dict[Any, int] = {}
    try:
        return _effects(even, trials, seen) == _effects(wide, trials, seen)
    except KeyError:  # A size that depends on data.
        return False


def _effects(capture: Capture, trials: np.ndarray, seen: dict[Any, int]) -> list[Any]:
    """A graph's output and writes, named by how they are computed at these sizes.

    `seen` gives each distinct computation a number. An op that changes nothing has its input's.
    """
    assert capture.translation is not None
    names: list[Any] = []
    effects = []

    def number(value: Any) -> Any:
        values = guards.evaluate(capture.recorder.text(value), trials).astype(np.float64)
        return float(values[0]) if (values == values[0]).all() else values.tobytes()

    def name(argument: Any) -> Any:
        if isinstance(argument, list):
            return tuple(map(name, argument))
        if isinstance(argument, dict):
            return names[argument["node"]] if "node" in argument else tuple(argument.items())
        return argument

    shapes = {name({"input": 0}): tuple(map(number, capture.recorder.input_shape))}
    nodes = capture.translation.graph["nodes"]
    examples = capture.translation.examples
    for node, example in zip(nodes, examples, strict=True):
        op = node["op"]
        args = name(node["args"])
        shape = tuple(map(number, example.shape)) if torch.is_tensor(example) else ()
        if isinstance(example, (*SYMBOLIC, int, float)):
            names.append(number(example))
        elif args and _changes_nothing(op, args, bool(shape) and shapes.get(args[0]) == shape):
            names.append(args[0])
        else:
            kwargs = tuple((key, name(value)) for key, value in node.get("kwargs", {}).items())
            names.append(("value", seen.setdefault((op, args, kwargs), len(seen))))
            shapes[names[-1]] = shape
        if "writes" in node:
            effects.append((node["writes"], names[-1]))
    graph = capture.translation.graph
    outputs = [graph["output"], *graph.get("outputs", {}).values()]
    return [*effects, name(outputs), graph.get("structure")]


def _changes_nothing(op: str, args: Sequence[Any], keeps_shape: bool) -> bool:
    base = re.sub(r"([123]d)?\..*", "", op)
    if base in _PADS:
        return all(amount == 0 for amount in args[1])
    if "upsample" in base:
        return keeps_shape and args[1] is not None  # To a size, and not by a factor.
    return keeps_shape and base in _SHAPE_KEEPING
