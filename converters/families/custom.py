"""Weights for a class that the user names with `--model`."""

from jaxseg.converters import definitions
from jaxseg.converters.families import milesial, pt2, torchscript
from jaxseg.converters.source import Rebuilt, Source
from jaxseg.converters.state import load_weights
from jaxseg.errors import JaxsegError


def recognises(source: Source) -> bool:
    return source.options.model is not None


def load(source: Source) -> Rebuilt:
    path, options = source.path, source.options
    if source.checkpoint is not None:
        weights = source.checkpoint.weights()
    elif source.format == "torchscript":
        weights = torchscript.read(path, trust=options.trust).state_dict()
    elif source.format == "pt2":
        weights = pt2.read(path, trust=options.trust).state_dict
    else:
        raise JaxsegError(f"{path} is a folder. With --model, give the file of weights inside it.")
    module = definitions.build(str(options.model), options.model_args)
    stored = load_weights(module, weights, "Check --model and --model-args.")
    # A network that was changed from milesial's, but trained by its script.
    by_milesial = source.checkpoint and "mask_values" in source.checkpoint.state_dict()
    recipe = milesial.recipe(source) if by_milesial else None
    return Rebuilt((module,), (stored,), recipe)
