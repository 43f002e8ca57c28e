"""The family of weights for a class that the user names with `--model`."""

from pathlib import Path

from jaxseg.converters.families import milesial, pt2, smp_recipe, torchscript
from jaxseg.converters.families.huggingface import load as huggingface
from jaxseg.converters.loading import checkpoint, split_weights, user_code
from jaxseg.converters.loading.key_matching import uncompiled
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.converters.loading.weight_sets import WeightSets
from jaxseg.recipe import Recipe


def recognises(source: Source) -> bool:
    return source.options.model is not None


def load(source: Source) -> Rebuilt:
    file = split_weights.weights_in(source.path) if source.path.is_dir() else source.path
    sets = weight_sets(source, file)
    module = user_code.build(str(source.options.model), source.options.model_args)
    stored = source.load_into(module, sets, "Check --model and --model-args.")
    return Rebuilt((module,), (stored,), _recipe(source))


def weight_sets(source: Source, file: Path, for_inference: str | None = None) -> WeightSets:
    """The weights in a file of any format."""
    kind = checkpoint.format_of(file)
    options = source.options
    if kind == "torchscript":
        weights = torchscript.read(file, trust=options.trust).state_dict()
    elif kind == "pt2":
        weights = pt2.read(file, trust=options.trust).state_dict
    else:
        return source.weight_sets(file, for_inference)
    return WeightSets(file, {"": weights}, options.weights).renamed(uncompiled)


def _recipe(source: Source) -> Recipe | None:
    """The recipe that the source stores, if any. The user's class replaces only the network."""
    if source.checkpoint and source.checkpoint.entry("mask_values") is not None:
        return milesial.recipe(source)
    folder = split_weights.saved_folder(source.path)
    return smp_recipe.stored_recipe(folder, source) or huggingface.stored_recipe(folder, source)
