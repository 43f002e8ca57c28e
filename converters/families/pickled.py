"""A whole model from `torch.save(model)`, or a fastai `export.pkl`.

Unpickling runs code, so these load only with --trust. A checkpoint may hold several pickled models,
or a model beside plain weights, and `--weights` chooses among them.
"""

from dataclasses import replace

import torch

from jaxseg._utils.formatting import abbreviate
from jaxseg.converters.families import fastai
from jaxseg.converters.loading import checkpoint, weight_sets
from jaxseg.converters.loading.checkpoint import Checkpoint, needs_trust
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.converters.loading.state_dicts import StateDict, joined, names_training_aid
from jaxseg.converters.loading.weight_sets import WeightSets
from jaxseg.errors import JaxsegError, notice


def recognises(source: Source) -> bool:
    stored = source.checkpoint
    options = source.options
    if stored is None or not (stored.skipped or stored.unpickled):
        return False
    if all(state.is_pickled for state in stored.state_dicts):
        return True
    # The file has plain weights too, which need a class. Its pickled model can be that.
    return options.model is None and stored.state_dicts[0].module is not None


def load(source: Source) -> Rebuilt:
    """Unpickle the file, and pick the model in it."""
    stored = source.checkpoint
    assert stored is not None
    if not source.options.trust:
        raise needs_trust(source.path, f"pickled Python objects ({abbreviate(stored.skipped)})")
    source.refuse_model_args()
    if not stored.unpickled:
        contents = checkpoint.unpickle(source.path, source.options.model)
        stored = Checkpoint(source.path, contents, unpickled=True)
    if fastai.is_learner(stored.contents):
        source.refuse_weights_key()
        return fastai.from_learner(stored.contents, source)
    if isinstance(stored.contents, torch.nn.Module) and source.options.weights is None:
        return Rebuilt((stored.contents,))

    key = source.options.weights
    models = _models(stored)
    if key is not None and (chosen := _named(models, key)):
        return Rebuilt((_only(chosen, source).module,))
    networks = [state for state in models if not names_training_aid(state.key)] or models
    if all(state.module is not None for state in stored.state_dicts):
        if key is not None:
            raise weight_sets.no_such_set(source.path, key, models)
        model = _only(networks, source)
        if others := [repr(state.key) for state in models if state is not model]:
            notice(
                f"Using the model under {model.key!r}, not {abbreviate(others)}. --weights chooses."
            )
        return Rebuilt((model.module,))
    # Some of the sets are only weights, which could be the model's too.
    module = _only(networks, source).module
    fix = "Name their class with --model."
    return Rebuilt((module,), (source.load_into(module, WeightSets.of(stored, key), fix),))


def _models(stored: Checkpoint) -> list[StateDict]:
    """The pickled modules that could be the model."""
    modules = [state for state in stored.state_dicts if isinstance(state.module, torch.nn.Module)]
    # A loss is a module too, but has nothing to learn.
    if models := [state for state in modules if list(state.module.parameters())]:
        return models
    raise JaxsegError(
        f"{stored.path} holds a {type(stored.contents).__name__}, with no model or weights in it. "
        "Save the weights with torch.save(model.state_dict(), path)."
    )


def _named(models: list[StateDict], key: str) -> list[StateDict]:
    """The models that `--weights` names, or else their submodules that it names."""
    submodules = [
        replace(model, key=joined(model.key, name), module=submodule)
        for model in models
        for name, submodule in model.module.named_modules()
        if f".{joined(model.key, name)}".endswith(f".{key}")
    ]
    submodules = [
        replace(submodule, entries=submodule.module.state_dict()) for submodule in submodules
    ]
    return weight_sets.named(models, key) or weight_sets.named(submodules, key)


def _only(models: list[StateDict], source: Source) -> StateDict:
    """The one model among these. Several are refused, unless their weights are equal."""
    first, *others = models
    if not all(weight_sets.are_equal(first.tensors, other.tensors) for other in others):
        raise weight_sets.several_sets(source.path, models)
    return first
