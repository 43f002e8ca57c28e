"""What a checkpoint family is given, and what it gives back."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from jaxseg.converters import checkpoint
from jaxseg.converters.checkpoint import Checkpoint, Format, Weights
from jaxseg.converters.outputs import Head
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Recipe
from jaxseg.recipe.overrides import Overrides


@dataclass(frozen=True)
class Options:
    """What the user says about a source, beyond where it is."""

    model: str | None = None  # FILE.py:NAME or MODULE:NAME
    model_args: Mapping[str, Any] = field(default_factory=dict)
    trust: bool = False
    input_shape: tuple[int, ...] | None = None  # (channels, *spatial)
    output: str | int | None = None  # An index or a key.
    overrides: Overrides = field(default_factory=Overrides)
    postprocessing: Path | None = None  # nnU-Net's postprocessing.pkl

    @property
    def recipe_fields(self) -> frozenset[str]:
        """The parts of the recipe that flags give, so that they need not be assumed."""
        return self.overrides.given


@dataclass(frozen=True)
class Source:
    """A file or a folder to convert. It is read once, however many families look at it."""

    path: Path
    options: Options = field(default_factory=Options)

    @cached_property
    def format(self) -> Format | None:
        """The kind of file, or None for a folder."""
        return None if self.path.is_dir() else checkpoint.format_of(self.path)

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The contents of a `torch.save` or safetensors file. None for anything else."""
        if self.format not in ("torch", "safetensors"):
            return None
        return checkpoint.read(self.path, trust=self.options.trust, model=self.options.model)

    @cached_property
    def weights(self) -> Weights:
        """The checkpoint's tensors, with their prefixes still on. Empty if it has none."""
        found = self.checkpoint
        return found.weights() if found and found.state_dicts() else {}

    def assume(self, what: str, defaults: Mapping[str, Any]) -> None:
        """Say which arguments weights cannot tell and the user has not given."""
        if assumed := {k: v for k, v in defaults.items() if k not in self.options.model_args}:
            notice(
                f"The weights do not tell every argument of {what}. Assuming "
                f"--model-args '{json.dumps(assumed)}'. Pass that flag to change any."
            )

    def refuse_model_args(self) -> None:
        """For a family that has nothing to give them to."""
        if self.options.model_args:
            raise JaxsegError(
                f"{self.path} describes its own network, so --model-args would be ignored. "
                "Leave it out, or name the class that takes them with --model."
            )


@dataclass(frozen=True)
class Rebuilt:
    """A source rebuilt in PyTorch, ready to be imported and then to be checked against.

    Attributes:
        modules: One module a fold, with its weights loaded.
        stored: For each fold, what `state.load_weights` gave back. Default: the module's own.
        recipe: The source's own pre- and post-processing, where it is known.
        input_shape: `(channels, *spatial)` of an input that works. Default: found by trial.
        details: JSON to keep in the model's `source`.
        renamed: The Flax model's name for each stored tensor, where it differs.
        build: Makes the Flax model from a module, an input shape and the choice of output.
            Default: capture it with `torch.export`.
    """

    modules: tuple[torch.nn.Module, ...]
    stored: tuple[Weights, ...] = ()
    recipe: Recipe | None = None
    input_shape: tuple[int, ...] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)
    build: Callable[[Any, tuple[int, ...], Head], Any] | None = None
