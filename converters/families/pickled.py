"""A whole model from `torch.save(model)`, or a fastai `export.pkl`. Only if trusted."""

from collections.abc import Mapping
from typing import Any

import torch

from jaxseg.converters import checkpoint
from jaxseg.converters.checkpoint import needs_trust
from jaxseg.converters.families import fastai
from jaxseg.converters.source import Rebuilt, Source
from jaxseg.display import few
from jaxseg.errors import JaxsegError, notice


def recognises(source: Source) -> bool:
    found = source.checkpoint
    if found is None or found.state_dicts():
        return False
    return bool(found.skipped) or found.unpickled


def load(source: Source) -> Rebuilt:
    found = source.checkpoint
    assert found is not None
    if not source.options.trust:
        raise needs_trust(source.path, f"pickled Python objects ({few(found.skipped)})")
    source.refuse_model_args()
    contents = found.contents
    if not found.unpickled:
        contents = checkpoint.unpickle(source.path, source.options.model)
    if fastai.is_learner(contents):
        return fastai.from_learner(contents, source)
    return Rebuilt((_module(contents, source),))


def _module(contents: Any, source: Source) -> torch.nn.Module:
    if isinstance(contents, torch.nn.Module):
        return contents
    entries = contents.items() if isinstance(contents, Mapping) else ()
    # A loss is a module too, but has nothing to learn.
    modules = {k: v for k, v in entries if isinstance(v, torch.nn.Module) and list(v.parameters())}
    if not modules:
        raise JaxsegError(
            f"{source.path} holds a {type(contents).__name__}, with no model or weights in it. "
            "Save the weights with torch.save(model.state_dict(), path)."
        )
    used, *others = sorted(modules, key=lambda key: key not in checkpoint.WRAPPERS)
    if others:
        notice(f"Using the model under {used!r}, not {few(map(repr, others))}.")
    return modules[used]
