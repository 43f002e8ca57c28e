"""Matching a checkpoint's names to a model's, so that every tensor is used or reported.

Wrappers put a prefix before every name, such as "module." or "model.net.". The functions at the end
of this file find and remove such prefixes.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from jaxseg._utils.formatting import abbreviate
from jaxseg.converters.loading.state_dicts import TorchWeights
from jaxseg.errors import JaxsegError, notice

# Heads that only add a loss in training, as OpenMMLab and torchvision name them.
_AUXILIARY = ("auxiliary_head.", "aux_classifier.")


@dataclass(frozen=True)
class Match:
    """How some weights fit a module.

    Attributes:
        tensors: Those that the module has a place for, under its names.
        missing: The module's tensors that the weights lack.
        reshaped: A description of each tensor that has another shape than the module's.
        left_over: The tensors that the module has no place for.
        training_only: The names that the module has no place for, and that only training uses.
    """

    tensors: TorchWeights
    missing: list[str]
    reshaped: list[str]
    left_over: TorchWeights
    training_only: list[str]

    @property
    def is_complete(self) -> bool:
        """Whether the weights give the module everything that it needs."""
        return not (self.missing or self.reshaped)


def match(module: torch.nn.Module, weights: TorchWeights) -> Match:
    """Compare weights that have no prefix with a module's."""
    expected = tensors_of(module)
    names = {uncompiled(name): name for name in expected}
    tensors = {names[name]: tensor for name, tensor in weights.items() if name in names}
    # safetensors stores a shared tensor under only one of its names.
    shared = {id(expected[name]): tensor for name, tensor in tensors.items()}
    tensors = {name: shared[id(t)] for name, t in expected.items() if id(t) in shared} | tensors
    # PyTorch before 0.4.1 did not count batches.
    missing = [n for n in expected if n not in tensors and not n.endswith("num_batches_tracked")]
    reshaped = [
        f"{name} is {tuple(tensor.shape)}, not {tuple(expected[name].shape)}"
        for name, tensor in tensors.items()
        if not torch.nn.parameter.is_lazy(expected[name]) and tensor.shape != expected[name].shape
    ]
    training_only = set(_training_only_names(weights, names))
    others = {name: tensor for name, tensor in weights.items() if name not in names}
    left_over = {name: tensor for name, tensor in others.items() if name not in training_only}
    return Match(
        tensors, missing, reshaped, left_over, [name for name in others if name in training_only]
    )


def load_weights(
    module: torch.nn.Module, weights: TorchWeights, fix: str = "", title: str = ""
) -> TorchWeights:
    """Load weights that have no prefix into `module`, strictly.

    Args:
        module: The module to load into.
        weights: The tensors, by name.
        fix: The remedy that the message ends with, if they do not fit.
        title: What that message calls the module. Default: its class's name.

    Returns:
        The tensors as they were stored, in their own types, under the module's names.
    """
    fit = match(module, weights)
    problems: dict[str, Collection[str]] = {
        "Missing": fit.missing,
        "Left over": fit.left_over,
        "Wrong shape": fit.reshaped,
    }
    if any(problems.values()):
        details = " ".join(
            f"{kind}: {abbreviate(which, 3)}." for kind, which in problems.items() if which
        )
        raise JaxsegError(
            f"The weights do not fit {title or type(module).__name__}. {details} {fix}".rstrip()
        )
    if fit.training_only:
        notice(f"Not used, since only training needs them: {abbreviate(fit.training_only)}.")
    stored = tensors_of(module) | fit.tensors
    # Loading copies into the module's tensors, and would round to their type.
    state = module.float().state_dict(keep_vars=True)
    state.update(fit.tensors)
    module.load_state_dict(state)
    return stored


def tensors_of(module: torch.nn.Module) -> TorchWeights:
    """The tensors of a module's state dict. Shared ones are the same object under each name."""
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def under(weights: TorchWeights, anchor: str) -> TorchWeights:
    """The network that has a tensor called `anchor`, without its prefix. Empty if there is none."""
    prefix = next(iter(count_prefixes(weights, {anchor})), None)
    return {} if prefix is None else without_prefix(weights, prefix)


def count_prefixes(weights: TorchWeights, wanted: Collection[str]) -> Counter[str]:
    """How many of the wanted names are under each prefix, in the order of the file."""
    return Counter(p for name in weights for p in _prefixes(name) if name[len(p) :] in wanted)


def without_prefix(weights: TorchWeights, prefix: str) -> TorchWeights:
    """The tensors whose names have this prefix, under the rest of their names."""
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def uncompiled(name: str) -> str:
    """`torch.compile` adds a level wherever it was applied, not only at the top."""
    return name.replace("_orig_mod.", "")


def _prefixes(name: str) -> Iterator[str]:
    """Each start of a name that could be a prefix: up to a dot, or up to "ema_"."""
    yield ""
    for end, letter in enumerate(name, 1):
        if letter == "." or (letter == "_" and f".{name[:end]}".endswith(".ema_")):
            yield name[:end]


def _training_only_names(weights: TorchWeights, wanted: Collection[str]) -> Iterator[str]:
    """Names that may be left over without harm: auxiliary heads, and mmcv's second set."""
    absent = tuple(head for head in _AUXILIARY if not any(n.startswith(head) for n in wanted))
    for name in weights:
        if name.startswith(absent):
            yield name
        # mmcv's hook swaps the average into the usual names before a checkpoint is saved, and
        # keeps the other set in a buffer for each tensor.
        yield "ema_" + name.replace(".", "_")
