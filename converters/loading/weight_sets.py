"""Choosing the set of weights to convert, where a checkpoint holds several.

A "set" is the tensors under one prefix of one state dict. A Lightning checkpoint
whose "state_dict" has the names "model.*" and "ema.*" holds two, with the keys "state_dict.model"
and
"state_dict.ema". The sets that fit the module are the candidates. If they differ, and neither the
user nor the file's format says which is for inference, the choice is refused and never guessed.

An "average" is a running average of the weights, such as an EMA. It often lacks the buffers, or
even the names, which are then taken from the plain weights.
"""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from jaxseg._utils.formatting import abbreviate, printable
from jaxseg.converters.loading import key_matching
from jaxseg.converters.loading.averages import (
    kernel_names,
    match_by_name,
    match_by_position,
    prefix_of_average,
    suffix_as_prefix,
)
from jaxseg.converters.loading.checkpoint import Checkpoint
from jaxseg.converters.loading.state_dicts import (
    TorchWeights,
    joined,
    names_average,
    names_training_aid,
)
from jaxseg.errors import JaxsegError, notice

# `--weights` uses this for the set that has neither a key nor a prefix.
TOP_LEVEL = "."
_MOST_LISTED = 12


class _Keyed(Protocol):
    @property
    def key(self) -> str: ...


Keyed = TypeVar("Keyed", bound=_Keyed)


@dataclass(frozen=True)
class WeightSet:
    """Weights that could be a network's.

    Attributes:
        location: The key of the state dict that holds them.
        prefix: What their names start with there, such as `model.` or `ema_`.
        tensors: The weights, without that prefix.
    """

    location: str
    prefix: str
    tensors: TorchWeights

    @property
    def key(self) -> str:
        """What `--weights` calls them."""
        return joined(self.location, self.prefix.rstrip("._"))


@dataclass(frozen=True)
class WeightSets:
    """The weights in a file, and what is known of which to use.

    Attributes:
        state_dicts: The tensors of each state dict, by the keys that lead to it.
        key: The user's choice.
        for_inference: The state dict that the file's own format predicts with, if it says.
    """

    path: Path
    state_dicts: Mapping[str, TorchWeights]
    key: str | None = None
    for_inference: str | None = None

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, key: str | None, for_inference: str | None = None
    ) -> "WeightSets":
        """The weights in a checkpoint, with the user's choice and the format's own."""
        checkpoint.require_weights()
        state_dicts = {
            weight_set.key: suffix_as_prefix(weight_set.tensors)
            for weight_set in checkpoint.state_dicts
        }
        if for_inference not in state_dicts:
            for_inference = _for_inference(checkpoint.contents)
        sets = cls(checkpoint.path, state_dicts, key, for_inference)
        return sets.renamed(key_matching.uncompiled)

    def renamed(self, rename: Callable[[str], str]) -> "WeightSets":
        """The same weights, with each tensor under another name."""
        state_dicts = {
            location: {rename(name): tensor for name, tensor in tensors.items()}
            for location, tensors in self.state_dicts.items()
        }
        return replace(self, state_dicts=state_dicts)

    def to_recognise(self) -> TorchWeights:
        """The tensors that tell what the network is, each under its whole key."""
        tensors = {
            joined(location, name): tensor
            for location, weights in self.state_dicts.items()
            for name, tensor in weights.items()
        }
        # An average may lack names or buffers, and is of the same network as the plain weights.
        if self.key is None or names_average(self.key):
            return tensors
        chosen = f".{_normalised(self.key)}."
        return {name: t for name, t in tensors.items() if chosen in f".{name}"} or tensors

    def choose(
        self, module: torch.nn.Module, is_inferred: bool = False
    ) -> tuple[TorchWeights, TorchWeights]:
        """Choose the weights for a module, and tell the user what is left unused.

        Args:
            module: The module that they must fit.
            is_inferred: Whether the module was worked out from the weights. Other layers in the
                file may then be the real network, or a part of it, so they are refused.

        Returns:
            The weights, and the tensors that stand beside them in their state dict.
        """
        candidates = self._candidates(module)
        sets = candidates
        if self.key is not None:
            sets = named(sets, self.key) or self._named_misfit(module, sets)
        elif self.for_inference is not None:
            sets = [
                weight_set for weight_set in sets if weight_set.location == self.for_inference
            ] or sets
        chosen = sets[0]
        if not all(are_equal(chosen.tensors, other.tensors) for other in sets[1:]):
            raise several_sets(self.path, sets)

        unused = self._tensors_outside([chosen, *candidates])
        if is_inferred and self.key is None:
            self._refuse_other_layers(chosen, unused)
        beside = unused.pop(chosen.location)
        others = [weight_set.key for weight_set in candidates if weight_set.key != chosen.key]
        others += [location for location, tensors in unused.items() if tensors]
        if others:
            keys = abbreviate(map(_shown, dict.fromkeys(others)))
            notice(f"Using the weights {_shown(chosen.key)}, not {keys}. --weights chooses.")
        if beside:
            notice(
                f"Not used, being outside the network {chosen.prefix[:-1]!r}: "
                f"{abbreviate(beside, 8)}."
            )
        return chosen.tensors, beside

    def _candidates(self, module: torch.nn.Module) -> list[WeightSet]:
        """The sets that fit the module, or else the one that comes nearest."""
        near = self._near_matches(module)
        complete = [
            weight_set
            for weight_set in near
            if key_matching.match(module, weight_set.tensors).is_complete
        ]
        if not complete:
            return near[:1]
        averages = list(self._partial_averages(module, complete))
        complete = [
            _without_inner_sets(weight_set, [*complete, *averages]) for weight_set in complete
        ]
        # A deeper network of the same kind, such as a teacher, has all of this one's names.
        exact = [
            weight_set
            for weight_set in complete
            if not kernel_names(key_matching.match(module, weight_set.tensors).left_over)
        ]
        complete = exact or complete
        return complete + [_completed(weight_set, module, complete) for weight_set in averages]

    def _near_matches(self, module: torch.nn.Module) -> list[WeightSet]:
        """The sets that have many of the module's names, those with most first."""
        names = set(map(key_matching.uncompiled, key_matching.tensors_of(module)))
        counts = {
            (location, prefix): count
            for location, tensors in self.state_dicts.items()
            for prefix, count in (key_matching.count_prefixes(tensors, names) or {"": 0}).items()
        }
        most = max(counts.values())
        return [
            WeightSet(
                location, prefix, key_matching.without_prefix(self.state_dicts[location], prefix)
            )
            for location, prefix in sorted(counts, key=lambda place: -counts[place])
            if 2 * counts[location, prefix] >= most
        ]

    def _partial_averages(
        self, module: torch.nn.Module, complete: Sequence[WeightSet]
    ) -> Iterator[WeightSet]:
        """Running averages that lack buffers, frozen parameters or names."""
        shapes = {tensor.shape for tensor in complete[0].tensors.values()}
        used = [
            replace(weight_set, tensors=_used_by(module, weight_set.tensors))
            for weight_set in complete
        ]
        for location, tensors in self._tensors_outside(used).items():
            prefixes = dict.fromkeys(prefix_of_average(location, name) for name in tensors)
            for prefix in prefixes:
                if prefix is None:
                    continue
                average = WeightSet(location, prefix, key_matching.without_prefix(tensors, prefix))
                kernels = {t.shape for t in average.tensors.values() if t.dim() > 1}
                if kernels and kernels <= shapes:
                    yield average

    def _tensors_outside(self, sets: Sequence[WeightSet]) -> dict[str, TorchWeights]:
        """The tensors of each state dict that are in none of these sets."""
        used_names = {
            (weight_set.location, weight_set.prefix + name)
            for weight_set in sets
            for name in weight_set.tensors
        }
        used_tensors = {
            (weight_set.location, id(tensor))
            for weight_set in sets
            for tensor in weight_set.tensors.values()
        }
        return {
            location: {
                name: tensor
                for name, tensor in tensors.items()
                if (location, name) not in used_names and (location, id(tensor)) not in used_tensors
            }
            for location, tensors in self.state_dicts.items()
        }

    def _named_misfit(
        self, module: torch.nn.Module, fitting: Sequence[WeightSet]
    ) -> list[WeightSet]:
        """The set that the user chose although it does not fit, so that loading can say why."""
        assert self.key is not None
        state_dicts = [
            WeightSet(location, "", tensors) for location, tensors in self.state_dicts.items()
        ]
        if sets := named([*self._near_matches(module), *state_dicts], self.key):
            return sets[:1]
        raise no_such_set(self.path, self.key, fitting)

    def _refuse_other_layers(self, chosen: WeightSet, unused: Mapping[str, TorchWeights]) -> None:
        """Refuse a file with further layers, unless they are a loss's or a discriminator's."""
        names = [
            joined(location, name) for location in unused for name in kernel_names(unused[location])
        ]
        if layers := [name for name in names if not names_training_aid(name)]:
            raise JaxsegError(
                f"{self.path} holds layers beyond the network that was recognised "
                f"({printable(abbreviate(layers, 3))}). If they are part of the model, name its "
                "class with --model. If not, choose one "
                f"network:\n{_command(self.path, chosen.key)}"
            )


def named(sets: Sequence[Keyed], key: str) -> list[Keyed]:
    """The sets that `--weights` means: by their whole key, else its start, end or any part."""
    wanted = _normalised(key)
    tests: tuple[Callable[[str], bool], ...] = (
        lambda full_key: full_key == wanted,
        lambda full_key: full_key.startswith(f"{wanted}."),
        lambda full_key: f"{full_key.partition('.')[2]}.".startswith(f"{wanted}."),
        lambda full_key: f".{wanted}." in f".{full_key}.",
    )
    for test in tests:
        if matches := [weight_set for weight_set in sets if test(weight_set.key)]:
            return matches
    return []


def are_equal(first: TorchWeights, second: TorchWeights) -> bool:
    """Whether two sets hold the same values, so that there is nothing to choose."""
    return first.keys() == second.keys() and all(
        tensor.dtype == second[name].dtype and torch.equal(tensor, second[name])
        for name, tensor in first.items()
    )


def several_sets(path: Path, sets: Sequence[_Keyed]) -> JaxsegError:
    """The refusal to guess which set is for inference."""
    return JaxsegError(
        f"{path} holds {len(sets)} different sets of weights, and does not say which is for "
        f"inference. Choose one:\n{_commands(path, sets)}"
    )


def no_such_set(path: Path, key: str, sets: Sequence[_Keyed]) -> JaxsegError:
    """The refusal for a key that the file lacks."""
    return JaxsegError(
        f"{path} has no weights called {key!r}. Choose among these:\n{_commands(path, sets)}"
    )


def _commands(path: Path, sets: Sequence[_Keyed]) -> str:
    return "\n".join(_command(path, weight_set.key) for weight_set in sets[:_MOST_LISTED])


def _command(path: Path, key: str) -> str:
    return f"  jaxseg convert {shlex.quote(str(path))} --weights {_shown(key)}"


def _shown(key: str) -> str:
    return shlex.quote(printable(key or TOP_LEVEL))


def _normalised(key: str) -> str:
    return key_matching.uncompiled(f"{key}.").lstrip(".").rstrip("._")


def _for_inference(contents: Any) -> str | None:
    """The state dict that a format predicts with, if the format is one that says.

    mmengine and Lightning move the average to `state_dict` as they save, and the plain weights
    aside.
    """
    if not isinstance(contents, Mapping) or "state_dict" not in contents:
        return None
    aside = contents.get("ema_state_dict")
    is_mmengine = (
        isinstance(aside, Mapping)
        and torch.is_tensor(aside.get("steps"))
        and all(name == "steps" or str(name).startswith("module.") for name in aside)
    )
    is_lightning = "current_model_state" in contents and "averaging_state" in contents
    return "state_dict" if is_mmengine or is_lightning else None


def _used_by(module: torch.nn.Module, tensors: TorchWeights) -> TorchWeights:
    """The tensors without those that the module has no place for."""
    left_over = key_matching.match(module, tensors).left_over
    return {name: tensor for name, tensor in tensors.items() if name not in left_over}


def _without_inner_sets(outer: WeightSet, sets: Sequence[WeightSet]) -> WeightSet:
    """A set without the others that lie within it, as `ema.*` does beside names with no prefix."""
    inner = [
        weight_set.prefix.removeprefix(outer.prefix)
        for weight_set in sets
        if weight_set.location == outer.location
        and weight_set.prefix.startswith(outer.prefix)
        and weight_set.key != outer.key
    ]
    # An average's counters stand one level above its weights.
    prefixes = tuple(prefix_of_average("", prefix) or prefix for prefix in inner)
    tensors = {name: t for name, t in outer.tensors.items() if not name.startswith(prefixes)}
    return replace(outer, tensors=tensors)


def _completed(
    average: WeightSet, module: torch.nn.Module, complete: Sequence[WeightSet]
) -> WeightSet:
    """An average under the module's names, with what it lacks taken from the plain weights.

    If that cannot be done it stays as it is, and loading it says what is wrong.
    """
    plain = complete[0].tensors
    renamed = match_by_name(average.tensors, plain) or match_by_position(
        average.tensors, module, plain
    )
    if not renamed or not all(are_equal(plain, other.tensors) for other in complete[1:]):
        return average
    return replace(average, tensors=plain | renamed)
