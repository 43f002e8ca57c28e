"""What a checkpoint family is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from jaxseg.converters import checkpoint
from jaxseg.converters.checkpoint import Checkpoint, Format, Weights

if TYPE_CHECKING:
    from jaxseg.recipe import Recipe


@dataclass(frozen=True)
class Options:
    """What the user says about a source, beyond where it is."""

    model: str | None = None  # FILE.py:NAME or MODULE:NAME
    model_args: Mapping[str, Any] = field(default_factory=dict)
    trust: bool = False
    input_shape: tuple[int, ...] | None = None  # (channels, *spatial)
    output: str | None = None  # An index or a key.
    recipe_fields: frozenset[str] = frozenset()  # Given by flags, so not assumed.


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
        return checkpoint.read(self.path, trust=self.options.trust)

    @cached_property
    def weights(self) -> Weights:
        """The checkpoint's tensors, with their prefixes still on. Empty if it has none."""
        found = self.checkpoint
        return found.weights() if found and found.state_dicts() else {}


@dataclass(frozen=True)
class Network:
    """A source rebuilt in PyTorch, ready to be imported and then to be checked against.

    Attributes:
        modules: One module a fold, with its weights loaded.
        stored: For each fold, what `state.load_weights` gave back. Default: the module's own.
        recipe: The source's own pre- and post-processing, where it is known.
        input_shape: `(channels, *spatial)` of an input that works. Default: found by trial.
        details: JSON to keep in the model's `source`.
        build: Makes the Flax model from a module, an input shape and the choice of output.
            Default: capture it with `torch.export`.
    """

    modules: tuple[torch.nn.Module, ...]
    stored: tuple[Weights, ...] = ()
    recipe: "Recipe | None" = None
    input_shape: tuple[int, ...] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    build: Callable[[Any, tuple[int, ...], str | None], Any] | None = None
