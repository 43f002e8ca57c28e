"""Matching a checkpoint's names to a model's, so that every tensor is used or reported."""

from collections import Counter
from collections.abc import Collection, Iterator

import torch

from jaxseg.converters.checkpoint import Weights
from jaxseg.display import few
from jaxseg.errors import JaxsegError, notice


def under(weights: Weights, anchor: str) -> Weights:
    """The network that has a tensor called `anchor`, without its prefix. Empty if there is none."""
    weights = {_uncompiled(name): tensor for name, tensor in weights.items()}
    prefix = _best_prefix(weights, {anchor})
    inside = _strip(weights, prefix)
    return inside if anchor in inside else {}


def load_weights(
    module: torch.nn.Module, weights: Weights, fix: str = "", title: str = ""
) -> Weights:
    """Load a checkpoint's tensors into `module`, strictly, whatever prefixes they have.

    Gives them back as they were stored, under the module's names. If they do not fit, the message
    calls the module `title` and ends with `fix`.
    """
    state = module.state_dict(keep_vars=True)
    expected = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    names = {_uncompiled(name): name for name in expected}
    weights = {_uncompiled(name): tensor for name, tensor in weights.items()}
    prefix = _best_prefix(weights, names)
    found = {names.get(name, name): tensor for name, tensor in _strip(weights, prefix).items()}
    # safetensors stores a shared tensor under only one of its names.
    shared = {id(expected[name]): tensor for name, tensor in found.items() if name in expected}
    found = {name: shared[id(t)] for name, t in expected.items() if id(t) in shared} | found

    # PyTorch before 0.4.1 did not count batches.
    missing = [n for n in expected if n not in found and not n.endswith("num_batches_tracked")]
    extra = [name for name in found if name not in expected]
    reshaped = [
        f"{name} is {tuple(tensor.shape)}, not {tuple(expected[name].shape)}"
        for name, tensor in found.items()
        if name in expected
        and not torch.nn.parameter.is_lazy(expected[name])
        and tensor.shape != expected[name].shape
    ]
    problems = {"Missing": missing, "Left over": extra, "Wrong shape": reshaped}
    if any(problems.values()):
        details = " ".join(f"{kind}: {few(which, 3)}." for kind, which in problems.items() if which)
        raise JaxsegError(
            f"The weights do not fit {title or type(module).__name__}. {details} {fix}".rstrip()
        )
    if outside := [name for name in weights if not name.startswith(prefix)]:
        notice(f"Not used, being outside the network {prefix[:-1]!r}: {few(outside, 8)}.")
    state.update(found)
    # Loading copies into the module's tensors, and would round to their type.
    module.float().load_state_dict(state)
    return {name: found.get(name, tensor) for name, tensor in expected.items()}


def _uncompiled(name: str) -> str:
    """`torch.compile` adds a level wherever it was applied, not only at the top."""
    return name.replace("_orig_mod.", "")


def _prefixes(name: str) -> Iterator[str]:
    yield ""
    yield from (name[: i + 1] for i, letter in enumerate(name) if letter == ".")


def _best_prefix(weights: Weights, wanted: Collection[str]) -> str:
    """The prefix under which most wanted names are found. Of equals, the first in the file."""
    hits = Counter(p for name in weights for p in _prefixes(name) if name[len(p) :] in wanted)
    return max(hits, key=hits.__getitem__, default="")


def _strip(weights: Weights, prefix: str) -> Weights:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
