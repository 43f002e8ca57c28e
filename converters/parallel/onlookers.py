"""Finding the code that only watches a module run.

A captured module's Python never runs again. What changes its result is in the graph, but what
records an activation or a gradient would record nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jaxseg.converters import lines, nested, reference, torch_private
from jaxseg.converters.capture import Subject
from jaxseg.converters.copying import Copy
from jaxseg.converters.randomness import seeded

# A table of hooks, and the key of one of them.
Hook = tuple[dict[int, Callable[..., Any]], int]


def idle_forward_hooks(subject: Subject, size: Sequence[int]) -> Iterator[str]:
    """Those that give nothing back, and without which the outputs are the same."""
    hooks: list[Hook] = [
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

    def outputs(copy: Copy) -> list[torch.Tensor]:
        with seeded():
            result = reference.call(copy, subject.example(size), subject.signature)
        return list(nested.tensors(result).values())

    copy = _prepared(subject)
    for table, key in hooks:
        copy.copy_of(table)[key] = watched(key, copy.copy_of(table)[key])
    expected = outputs(copy)
    for table, key in hooks:
        if key in answering:
            continue
        copy = _prepared(subject)
        copy.copy_of(table)[key] = lambda *_: None
        try:
            actual = outputs(copy)
        except Exception:  # The model's own code may raise anything without its hook.
            continue
        if all(map(torch.equal, actual, expected)):
            yield f"the forward hook at {lines.of_function(table[key])}"


def kept_attributes(subject: Subject, size: Sequence[int]) -> list[str]:
    """The attributes in which the forward pass leaves a tensor."""
    copy = _prepared(subject)
    before = dict(reference.plain_tensors(copy.module))
    with seeded():
        reference.call(copy, subject.example(size), subject.signature)
    after = dict(reference.plain_tensors(copy.module))
    # Weight norm, spectral norm and pruning keep what they compute under the parameter's old name.
    own = {name.rpartition("_")[0] for name, _ in subject.module.named_parameters()}
    own |= subject.tensors.kinds.keys()
    return [name for name, x in after.items() if x is not before.get(name) and name not in own]


def _prepared(subject: Subject) -> Copy:
    return reference.prepared(subject.module, subject.train, subject.dtype)
