"""From a source or a module to a Flax model that has been checked against it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import torch

from jaxseg.converters import export, families, outputs, reference, script
from jaxseg.converters.messages import few
from jaxseg.converters.source import Network, Options, Source
from jaxseg.converters.verify import Check, verify
from jaxseg.errors import JaxsegError, notice
from jaxseg.models.ensemble import Ensemble
from jaxseg.models.weights import named_weights
from jaxseg.recipe import Recipe
from jaxseg.sharding.mesh import Layout, devices_of


def convert(path: Path, options: Options, layout: Layout | None = None) -> tuple[Any, Check]:
    """Convert a file or a folder, in memory. Gives the model and its worst check on `layout`."""
    source = Source(path, options)
    family, network = families.load(source)
    if source.checkpoint is not None and source.checkpoint.state_dicts():
        source.checkpoint.report()
    model, check = _convert(network, options, layout)
    model.source = {"family": family, "file": path.resolve().name, **model.source}
    if network.recipe is None and not options.recipe_fields & {"mean", "std", "input_range"}:
        notice(
            "The file does not say how images were prepared. Assuming pictures scaled to 0..1, "
            "volumes as they are, and no normalisation. See --input-range, --mean and --std."
        )
    return model, check


def convert_module(module: Any, input_shape: Sequence[int], output: str | int | None) -> Any:
    """What `jaxseg.from_torch` does."""
    if not isinstance(module, torch.nn.Module):
        raise JaxsegError(
            f"from_torch takes a torch.nn.Module, not {type(module).__name__}. Load a state dict "
            "into its class first. For a fastai Learner, pass learn.model."
        )
    options = Options(input_shape=tuple(input_shape), output=output)
    return _convert(Network((module,)), options, None)[0]


def _convert(network: Network, options: Options, layout: Layout | None) -> tuple[Any, Check]:
    # Among several hosts, each converts and checks on its own.
    devices = [d for d in devices_of(layout) if d.process_index == jax.process_index()]
    modules = [reference.unwrap(module) for module in network.modules]
    shape, found = reference.first_run(modules[0], options.input_shape or network.input_shape)
    output = outputs.choose(found, options.output, len(shape) + 1)
    tensors = outputs.tensors(found)
    if len(tensors) > 1 and options.output is None:
        notice(
            f"The model returns {outputs.describe(tensors)}. Keeping {output}; choose another "
            "with --model-output (in Python, output)."
        )
    recipe = _recipe(network, options, shape, output, tensors[output])

    members = [(network.build or _capture)(module, shape, output) for module in modules]
    checks = []
    for member, module in zip(members, modules, strict=True):
        member.eval()
        checks.append(verify(member, module, shape, output, devices))
    check = max(checks, key=lambda check: check.error)

    stored = network.stored[0] if network.stored else modules[0].state_dict()
    stored = {name: value for name, value in stored.items() if isinstance(value, torch.Tensor)}
    if not any(v[...].dtype == "float64" for v in named_weights(members[0]).values()):
        doubles = [name for name, value in stored.items() if value.dtype == torch.float64]
        if rounded := [name for name in doubles if (stored[name].float() != stored[name]).any()]:
            notice(f"Rounded from float64 to float32: {few(rounded)}.")

    model = members[0] if len(members) == 1 else Ensemble(members)
    model.recipe = recipe
    model.source = {
        "class": getattr(modules[0], "original_name", type(modules[0]).__name__),
        "torch": str(torch.__version__),
        "checked": {**asdict(check), "size": list(check.size)},
        **network.details,
        **export.record(stored, network.renamed),
    }
    return model, check


def _capture(module: Any, input_shape: tuple[int, ...], output: str) -> Any:
    from jaxseg.converters.importer import import_module  # Slow to import, and not always needed.

    if isinstance(module, torch.jit.ScriptModule):
        module = script.Interpreter(module)
    return import_module(module, input_shape, output)


def _recipe(
    network: Network, options: Options, shape: tuple[int, ...], output: str, values: torch.Tensor
) -> Recipe:
    recipe = network.recipe or Recipe()
    module = reference.unwrap(network.modules[0])
    is_known = recipe.activated or "activated" in options.recipe_fields
    if not is_known and reference.gives_probabilities(module, shape, output, values):
        recipe = replace(recipe, activated=True)
        notice("The model's outputs stay within 0..1, so they are read as probabilities.")
    recipe = options.overrides.apply(recipe)
    recipe.check_model(shape[0], values.shape[1], len(shape) - 1)
    return recipe
