"""MONAI bundles: the folder, its inference config, or the weights inside it."""

import inspect
import re
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxseg.converters import checkpoint, definitions, require
from jaxseg.converters.families import bundle_recipe, torchscript
from jaxseg.converters.families.bundle_config import Component, Config, plain
from jaxseg.converters.families.configs import malformed, network_class
from jaxseg.converters.source import Network, Source
from jaxseg.converters.state import load_weights
from jaxseg.errors import JaxsegError
from jaxseg.recipe import Recipe, Resize

_CONFIGS = ("inference.json", "inference.yaml", "inference.yml")
_WEIGHTS = ("model.pt", "model.ts")
_PACKAGE = "monai.networks"
# Arguments with which a few of MONAI's networks fetch or unpickle a file as they are built.
_LOADS_A_FILE = re.compile(r"(\w+_)?(url|path|ckpt|checkpoint|filename)(_\w+)?")


def recognises(source: Source) -> bool:
    if source.options.model is not None and not source.path.is_dir():
        return False
    return _config(source.path) is not None


def load(source: Source) -> Network:
    path = _config(source.path)
    assert path is not None
    root, trust = path.parent.parent, source.options.trust
    is_weights = source.path.is_file() and source.path.resolve().parent.name == "models"
    found = [source.path] if is_weights else [root / "models" / name for name in _WEIGHTS]
    file = next((one for one in found if one.exists()), None)
    if file is None:
        raise JaxsegError(f"The bundle {root} has no models/model.pt. Download its weights.")
    with malformed(path, "the bundle's config"):
        config = Config(path)
        recipe = bundle_recipe.recipe(config)
        if checkpoint.format_of(file) == "torchscript" and source.options.model is None:
            module = torchscript.load(Source(file, source.options)).modules[0]
            return Network((module,), recipe=recipe, input_shape=_input_shape(module, recipe))
        if source.options.model is not None:
            module = definitions.build(source.options.model, source.options.model_args)
        else:
            with definitions.importable(root) if trust else nullcontext():
                module = _build(_definition(config, source), trust)
        weights = checkpoint.read(file, trust=trust).weights()
        stored = load_weights(module, weights, f"Check network_def in {path}.")
        return Network((module,), (stored,), recipe, _input_shape(module, recipe))


def _config(path: Path) -> Path | None:
    """The inference config of the bundle that `path` is, or is a part of."""
    if path.is_file():
        path = path.absolute()
        if path.parent.name == "configs" and path.suffix.lower() in (".json", ".yaml", ".yml"):
            return path
        if path.parent.name != "models":
            return None
        path = path.parent.parent
    return next((file for name in _CONFIGS if (file := path / "configs" / name).is_file()), None)


def _definition(config: Config, source: Source) -> Component:
    found = plain(config.first("network_def", "network"))
    if not isinstance(found, Component):
        raise JaxsegError(f"{config.path} has no network_def. Name the class with --model.")
    return Component(found.target, {**found.arguments, **source.options.model_args})


def _build(value: Any, trust: bool) -> Any:
    if isinstance(value, list):
        return [_build(item, trust) for item in value]
    if isinstance(value, dict):
        return {key: _build(item, trust) for key, item in value.items()}
    if not isinstance(value, Component):
        return plain(value)
    factory = network_class(_full_name(value.target), _PACKAGE, trust)
    arguments = _build(value.arguments, trust)
    if "pretrained" in inspect.signature(factory).parameters:
        arguments["pretrained"] = False  # It would download weights that the bundle's replace.
    for name, given in arguments.items():
        if given and _LOADS_A_FILE.fullmatch(name) and isinstance(given, str) and not trust:
            raise JaxsegError(
                f"The bundle has {value.target} load {given!r} as it is built. Set {name} to null, "
                "or, if you trust where it came from, pass --trust."
            )
    return definitions.construct(factory, value.target, arguments)


def _full_name(target: str) -> str:
    """A bundle may name MONAI's classes without their modules."""
    if "." not in target or target.startswith("monai."):
        require("monai", "Converting a MONAI bundle", "monai")
    for part in () if "." in target else ("nets", "blocks", "layers"):
        if isinstance(getattr(import_module(f"{_PACKAGE}.{part}"), target, None), type):
            return f"{_PACKAGE}.{part}.{target}"
    return target


def _input_shape(module: Any, recipe: Recipe) -> tuple[int, ...] | None:
    """What the bundle gives its network, which for a transformer is the only size that works."""
    resized = [step.size for step in recipe.steps if isinstance(step, Resize)]
    size = recipe.window.size if recipe.window else resized[-1] if resized else None
    kernel = next((tensor for tensor in module.parameters() if tensor.ndim > 3), None)
    if not size or not all(size) or kernel is None:
        return None
    channels = getattr(module, "in_channels", None)
    spatial = size * (kernel.ndim - 2) if len(size) == 1 else size
    return (channels if isinstance(channels, int) else kernel.shape[1], *spatial)
