"""Finding the code that only watches a module run.

A captured module's Python never runs again. What changes its result is in the graph, but what
records an activation or a gradient would record nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from jaxseg.converters import lines, nested, reference, torch_private
from jaxseg.converters.capture import Subject


def idle_forward_hooks(subject: Subject, size: Sequence[int]) -> Iterator[str]:
    """Those that give nothing back, and without which the outputs are the same."""
    hooks = [
        (table, key)
        for part in subject.module.modules()
        for table in torch_private.forward_hook_tables(part)
        for key, hook in table.items()
        if not type(hook).__module__.startswith("torch.nn.utils")
    ]
    if not hooks:
        return
    answering: set[Any] = set()

    def watched(key: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (answer := hook(*args, **kwargs)) is not None:
                answering.add(key)
            return answer

        return call

    # Two trials take turns, so that what a hook kept from the last run is of no use in the next.
    x = subject.example(size)
    trials = [(x, 1.0), (x.flip(-1), 0.9)]
    with ExitStack() as undo:
        for table, key in hooks:
            undo.enter_context(mock.patch.dict(table, {key: watched(key, table[key])}))
        expected = [nested.tensors(subject.run(*trial)) for trial in trials]
    for table, key in hooks:
        if key in answering:
            continue
        subject.run(*trials[1])
        try:
            with mock.patch.dict(table, {key: lambda *_: None}):
                found = nested.tensors(subject.run(*trials[0]))
        except Exception:  # The model's own code may raise anything without its hook.
            continue
        if all(map(torch.equal, found.values(), expected[0].values())):
            yield f"the forward hook at {lines.of_function(table[key])}"


def kept_attributes(subject: Subject, size: Sequence[int]) -> list[str]:
    """The attributes in which the forward pass leaves a tensor."""
    module, signature = subject.module, subject.signature
    with reference.borrowed(module, None, subject.dtype), reference.seeded(), torch.no_grad():
        before = dict(reference.plain_tensors(module))
        signature.call(module, signature.inputs(subject.example(size)))
        after = dict(reference.plain_tensors(module))
    # Weight norm, spectral norm and pruning keep what they compute under the parameter's old name.
    own = {name.rpartition("_")[0] for name, _ in module.named_parameters()}
    own |= subject.tensors.kinds.keys()
    return [name for name, x in after.items() if x is not before.get(name) and name not in own]
