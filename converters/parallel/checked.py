"""Capturing a module as it is now, for one size, and checking that against the module."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from jaxseg.converters import branches, lines, mending, nested, torch_private, train_check
from jaxseg.converters.capture import Capture, Subject, capture_at, first_capture
from jaxseg.converters.messages import gist
from jaxseg.converters.parallel import onlookers
from jaxseg.converters.randomness import seeded
from jaxseg.converters.replay import replay
from jaxseg.display import by, few
from jaxseg.errors import JaxsegError, notice
from jaxseg.graph import guards
from jaxseg.graph.program import StoredGraph
from jaxseg.graph.structure import input_name


@dataclass(frozen=True, eq=False)
class Checked:
    """A graph whose outputs, gradients and buffers were the module's.

    Attributes:
        guards: The sizes that it holds for.
        size: The `(batch, *spatial)` that it was compared at.
        template: The module's outputs, emptied.
        kinds: Each tensor that the graph reads or writes, and its kind.
        constants: The values of those that the module does not hold.
        reached: For each output, the parameters and inputs that get a gradient from it.
    """

    graph: StoredGraph
    guards: Sequence[str]
    size: tuple[int, ...]
    template: Any
    kinds: dict[str, str]
    constants: dict[str, np.ndarray]
    reached: dict[str, frozenset[str]]

    @cached_property
    def is_random(self) -> bool:
        """Whether it draws random numbers. Dropout that is switched off does not."""
        nodes = enumerate(self.graph.nodes)
        live = [n for n, node in nodes if "dropout." not in node.op or all(node.args[1:3])]
        return self.graph.is_random(live)


def checked(subject: Subject, size: tuple[int, ...]) -> Checked:
    """Raises JaxsegError unless a graph does all that the module would at `(batch, *spatial)`."""
    # PyTorch itself will run the parameters' hooks, on the gradients that it is given.
    with torch_private.without_gradient_hooks(subject.module.parameters()):
        capture = _capture(subject, size)
        assert capture.translation is not None
        small = branches.step_size(capture)
        _refuse_what_cannot_run(subject, capture, small)
        graph = StoredGraph.from_json(capture.translation.graph, subject.tensors.arrays)
        verdict = train_check.compare(subject, graph, small)
    if verdict.difference:
        raise JaxsegError(
            f"SpatialParallel would not do what PyTorch does: {verdict.difference}. Rewrite that "
            "with plain tensor ops."
        )
    tensors = subject.tensors
    used = {name for node in graph.nodes for name in (*node.reads, node.writes)}
    used |= {ref.to for ref in graph.outputs.values()}
    kinds = {name: kind for name, kind in tensors.kinds.items() if name in used}
    reached = _reached(subject, graph, small) if subject.has_backward else {}
    return Checked(
        graph,
        capture.guards,
        small,
        capture.template,
        kinds,
        constants={name: tensors.arrays[name] for name in tensors.nameless if name in used},
        reached={name: found.difference(verdict.unreached) for name, found in reached.items()},
    )


def _capture(subject: Subject, size: tuple[int, ...]) -> Capture:
    """For as many sizes as can be had with this one."""
    capture = first_capture(subject, size[1:], batches=list(dict.fromkeys([2, size[0]])))
    if not guards.hold(capture.guards, size)[0]:
        capture = capture_at(subject, size, any_size=capture.has_open_sizes)
    if capture.error is not None:
        raise JaxsegError(
            f"The model fails on a batch of {size[0]} at {by(size[1:])}, at "
            f"{lines.of_error(capture.error)} ({gist(capture.error)})."
        ) from capture.error
    return replace(mending.widened(subject, capture, lambda _: np.zeros(1, bool))[0], size=size)


def _refuse_what_cannot_run(subject: Subject, capture: Capture, size: Sequence[int]) -> None:
    idle = [*capture.unfollowed, *capture.onlookers] if subject.has_backward else []
    if idle := [*idle, *onlookers.idle_forward_hooks(subject, size)]:
        raise JaxsegError(
            f"SpatialParallel cannot run {few(dict.fromkeys(idle))}: the model runs as one "
            "program, with no Python in it. Remove it, return what it records as an output, or "
            "register it on the wrapper or on a parameter."
        )
    if subject.tensors.has_outsiders and subject.has_backward:
        raise JaxsegError(
            "The model reads a tensor that needs a gradient, and is neither an input nor a "
            "parameter of its own. Pass that tensor to the model as an argument."
        )
    for name, leaf in nested.leaves(capture.template):
        if not isinstance(leaf, nested.Slot | int | float | str | None):
            raise JaxsegError(
                f"The model's output {name} is a {type(leaf).__name__}. Return tensors, in tuples, "
                "lists, dicts or dataclasses."
            )
    if kept := onlookers.kept_attributes(subject, size):
        notice(
            f"The model's forward pass sets {few(kept)}, which SpatialParallel does not. Return "
            "any that you read as an output."
        )


def _reached(
    subject: Subject, graph: StoredGraph, size: Sequence[int]
) -> dict[str, frozenset[str]]:
    """PyTorch's optimisers skip a parameter that has no gradient, so None must stay None."""
    tensors = subject.tensors.in_torch(subject.dtype)
    inputs = subject.signature.inputs(subject.example(size))
    named = {n: t for n, t in tensors.items() if subject.tensors.kinds[n] == "parameter"}
    named |= {input_name(number): x for number, x in enumerate(inputs)}
    names = {id(x.requires_grad_()): name for name, x in named.items() if x.is_floating_point()}
    with seeded(), torch.enable_grad():
        outputs = replay(graph, inputs, tensors)[0]
    return {
        name: frozenset(names[id(leaf)] for leaf in torch_private.leaves_behind(y))
        for name, y in outputs.items()
    }
