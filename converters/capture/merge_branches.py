"""One graph for code such as `if x.shape != skip.shape: x = resize(x, skip.shape)`.

Such a branch goes by the remainder of a size, so it is called a "remainder branch" here. A U-Net
has one at each level and on each axis, which makes hundreds of code paths. But a resize to the same
size, a padding of nothing and a crop of everything change no value. So the path that takes every
fix-up can serve for all sizes, if it is, but for those ops, the path that takes none.

`merge` checks that in four steps:

1. It captures at an "even" size, such as 256x256, which needs no fix-up, and at an "odd" one, such
   as 255x255, which needs them all.
2. It drops the guards of the remainder branches from the odd capture. That is the merged capture.
3. At even sizes, the merged graph must be the even graph, once the ops that change nothing there
   are left out. This is decided from the graphs, without running them.
4. At sizes in between, where only some fix-ups are needed, the merged graph is run and compared
   with the module, once for each branch.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from jaxseg.aten import guards
from jaxseg.converters.capture import trial_sizes
from jaxseg.converters.capture.conditions import Condition, Kind, texts
from jaxseg.converters.capture.export import Capture, Subject, capture_at
from jaxseg.converters.torch_private import SYMBOLIC

# An input's `(batch, *spatial)`.
InputSize = tuple[int, ...]

# These ops give their input back if the result has its shape.
_SHAPE_KEEPING = ("slice", "narrow", "adaptive_avg_pool", "alias", "clone", "contiguous")
_PADS = ("pad", "constant_pad_nd", "reflection_pad", "replication_pad")
# These sizes divide at every level, and are far from any threshold that code usually tests.
_DIVISIBLE = np.array([[3, 5, 7], [11, 9, 13]]) * 2048
_STRIDES = (512, 256, 128, 64, 32, 16)


def merge(
    subject: Subject, capture: Capture, is_accounted_for: Callable[[ArrayLike], np.ndarray]
) -> list[Capture]:
    """Try to replace a capture by one that holds on both sides of its remainder branches.

    Args:
        subject: The module.
        capture: A new capture of it.
        is_accounted_for: Says of each size whether an earlier capture accounts for it.

    Returns:
        The merged capture alone. Failing that, `capture` and any others that were made on the way,
        so that their exports are not wasted.
    """
    sizes = _even_and_odd_sizes(capture) if capture.translation else None
    if sizes is None or is_accounted_for(sizes).any():
        return [capture]
    even = _capture_for(subject, sizes[0], capture)
    odd = _capture_for(subject, sizes[1], capture)
    unmerged = list({id(c): c for c in (capture, even, odd)}.values())
    if even.translation is None or odd.translation is None:
        return unmerged

    other_conditions = [c for c in odd.conditions if not _is_remainder_branch(c, odd.size)]
    merged = replace(odd, size=capture.size, conditions=other_conditions)
    if not guards.hold(merged.guards, capture.size)[0]:
        return unmerged
    if not _agree_at_even_sizes(even, merged):
        return unmerged

    between = [size for c in unmerged for size in _size_for_each_branch(c, merged)]
    for size in dict.fromkeys(between):
        is_too_large = trial_sizes.positions(size) > trial_sizes.MOST_TO_RUN
        if is_too_large or subject.differs(odd.translation, size):
            return unmerged
    return [merged]


def _capture_for(subject: Subject, size: InputSize, existing: Capture) -> Capture:
    """The existing capture if it holds at `size`, and otherwise a new one."""
    return existing if guards.hold(existing.guards, size)[0] else capture_at(subject, size)


def _is_remainder_branch(condition: Condition, size: Sequence[int]) -> bool:
    """Whether a branch goes by the remainder of a size, and not by how large the size is.

    Such a branch goes the other way one step from each of the `_DIVISIBLE` sizes.
    """
    if condition.kind != Kind.BRANCH or condition.number is not None:
        return False
    batch, *spatial = size
    for divisible in _DIVISIBLE[:, : len(spatial)]:
        neighbours = [(batch, *(divisible + step)) for step in (0, -1, 1)]
        if not _tells_apart(condition, neighbours):
            return False
    return True


def _tells_apart(condition: Condition, sizes: Sequence[InputSize]) -> bool:
    """Whether a condition holds at some of these sizes and fails at others."""
    return len(set(guards.hold([condition.text], sizes))) == 2


def _even_and_odd_sizes(capture: Capture) -> tuple[InputSize, InputSize] | None:
    """Two sizes that differ on as many remainder branches as possible, and on no other guard.

    The even size is the capture's, rounded up or down to a stride. The odd one is next to it.
    """
    branches = [c for c in capture.conditions if _is_remainder_branch(c, capture.size)]
    if not branches:
        return None
    other_guards = texts([c for c in capture.conditions if c not in branches])
    batch, *spatial = capture.size
    pairs = []
    for stride, step, rounds_up in product(_STRIDES, (-1, 1), (True, False)):
        rounded = [n + -n % stride if rounds_up else n - n % stride for n in spatial]
        extents = [max(n, stride) for n in rounded]
        even = (batch, *extents)
        odd = (batch, *(n + step for n in extents))
        can_capture = trial_sizes.positions(odd) <= trial_sizes.MOST_TO_CAPTURE
        if guards.hold(other_guards, (even, odd)).all() and can_capture:
            pairs.append((even, odd))
    return max(pairs, key=lambda pair: sum(_tells_apart(c, pair) for c in branches), default=None)


def _size_for_each_branch(capture: Capture, merged: Capture) -> list[InputSize]:
    """For each remainder branch of a capture, a small size that first leaves its path there."""
    trials = trial_sizes.trials(capture.size, capture.guards)
    trials = trials[guards.hold(merged.guards, trials)]
    first_failing = guards.first_failing(capture.guards, trials)
    sizes = []
    for position, condition in enumerate(capture.conditions):
        if _is_remainder_branch(condition, capture.size) and position in first_failing:
            leaving_here = trials[first_failing == position]
            sizes.append(tuple(leaving_here[0].tolist()))
    return sizes


def _agree_at_even_sizes(even: Capture, merged: Capture) -> bool:
    """Whether the graphs compute the same wherever the remainder branches go as in `even`."""
    trials = trial_sizes.trials(even.size, [*even.guards, *merged.guards])
    branches = texts([c for c in even.conditions if _is_remainder_branch(c, even.size)])
    trials = trials[guards.hold([*branches, *merged.guards], trials)]
    # The sizes that PyTorch rejects do not matter. The last entry is for those that fail no guard.
    is_error = np.array([*(c.kind == Kind.ERROR for c in even.conditions), False])
    trials = trials[~is_error[guards.first_failing(even.guards, trials)]]
    if not len(trials) or not guards.hold(even.guards, trials).all():
        return False
    numbering: dict[Hashable, int] = {}
    try:
        return _results(even, trials, numbering) == _results(merged, trials, numbering)
    except KeyError:  # A size depends on data, so it has no formula.
        return False


def _results(capture: Capture, trials: np.ndarray, numbering: dict[Hashable, int]) -> list[Any]:
    """A graph's writes and outputs, as keys that are equal if they are computed in the same way.

    This is what compilers call value numbering. A number's key is its value at all the trial sizes.
    A tensor's key is a serial number for its op and the keys of its arguments. An op that changes
    nothing at the trial sizes has the key of its input, and so drops out.

    Args:
        capture: The capture whose graph is read.
        trials: The sizes at which the graph is compared.
        numbering: The serial numbers, which the two graphs share. This adds to it.
    """
    assert capture.translation is not None
    graph = capture.translation.graph
    node_keys: list[Hashable] = []
    writes = []

    def number_key(number: Any) -> Hashable:
        values = guards.evaluate(capture.recorder.text(number), trials).astype(np.float64)
        is_constant = (values == values[0]).all()
        return float(values[0]) if is_constant else values.tobytes()

    def argument_key(argument: Any) -> Any:
        if isinstance(argument, list):
            return tuple(map(argument_key, argument))
        if isinstance(argument, dict):
            return node_keys[argument["node"]] if "node" in argument else tuple(argument.items())
        return argument

    # This has the shape of each tensor, by its key.
    shapes = {argument_key({"input": 0}): tuple(map(number_key, capture.recorder.input_shape))}
    for node, example in zip(graph["nodes"], capture.translation.examples, strict=True):
        op = node["op"]
        args = argument_key(node["args"])
        shape = tuple(map(number_key, example.shape)) if torch.is_tensor(example) else ()
        keeps_shape = bool(args and shape) and shapes.get(args[0]) == shape
        if isinstance(example, (*SYMBOLIC, int, float)):
            key = number_key(example)
        elif args and _changes_nothing(op, args, keeps_shape):
            key = args[0]
        else:
            kwargs = tuple((k, argument_key(v)) for k, v in node.get("kwargs", {}).items())
            serial = numbering.setdefault((op, args, kwargs), len(numbering))
            key = ("value", serial)
            shapes[key] = shape
        node_keys.append(key)
        if "writes" in node:
            writes.append((node["writes"], key))
    outputs = [graph["output"], *graph.get("outputs", {}).values()]
    return [*writes, argument_key(outputs), graph.get("structure")]


def _changes_nothing(op: str, args: Sequence[Any], keeps_shape: bool) -> bool:
    """Whether an op gives its first argument back. `args` are the keys of its arguments."""
    base = re.sub(r"([123]d)?\..*", "", op)  # "reflection_pad2d.default" is "reflection_pad".
    if base in _PADS:
        return all(amount == 0 for amount in args[1])
    if "upsample" in base:
        is_to_a_size = args[1] is not None  # A factor of 1.01 may keep the shape, yet resample.
        return keeps_shape and is_to_a_size
    return keeps_shape and base in _SHAPE_KEEPING
