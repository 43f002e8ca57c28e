"""Weights for a class that the user names with `--model`."""

from pathlib import Path

from jaxseg.converters import checkpoint, definitions, shards
from jaxseg.converters.families import milesial, pt2, smp_recipe, torchscript, transformers
from jaxseg.converters.source import Rebuilt, Source
from jaxseg.converters.state import uncompiled
from jaxseg.converters.weight_sets import WeightSets
from jaxseg.recipe import Recipe


def recognises(source: Source) -> bool:
    return source.options.model is not None


def load(source: Source) -> Rebuilt:
    file = shards.weights_in(source.path) if source.path.is_dir() else source.path
    sets = weight_sets(source, file)
    module = definitions.build(str(source.options.model), source.options.model_args)
    stored = source.load_into(module, sets, "Check --model and --model-args.")
    return Rebuilt((module,), (stored,), _recipe(source))


def weight_sets(source: Source, file: Path, for_inference: str | None = None) -> WeightSets:
    """The weights in a file of any format."""
    kind, options = checkpoint.format_of(file), source.options
    if kind == "torchscript":
        weights = torchscript.read(file, trust=options.trust).state_dict()
    elif kind == "pt2":
        weights = pt2.read(file, trust=options.trust).state_dict
    else:
        return source.weight_sets(file, for_inference)
    return WeightSets(file, {"": weights}, options.weights).renamed(uncompiled)


def _recipe(source: Source) -> Recipe | None:
    """The user's class replaces the source's network, and not the steps around it."""
    if source.checkpoint and source.checkpoint.entry("mask_values") is not None:
        return milesial.recipe(source)
    folder = shards.saved_folder(source.path)
    return smp_recipe.stored_recipe(folder, source) or transformers.stored_recipe(folder, source)
