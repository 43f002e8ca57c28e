"""MONAI bundles: the folder, its inference config, or the weights inside it.

A bundle has its weights in `models/`, and in `configs/inference.json` the network's class and
arguments, its transforms and its inferer. This file builds the network, and `recipe` reads the
rest.
"""

import inspect
import re
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from jaxseg.converters import require
from jaxseg.converters.families import custom, torchscript
from jaxseg.converters.families.configs import malformed, network_class
from jaxseg.converters.families.monai_bundle.config import Component, Config, plain
from jaxseg.converters.families.monai_bundle.recipe import read_procedure
from jaxseg.converters.families.monai_bundle.trusted import own_code
from jaxseg.converters.loading import checkpoint, user_code
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.converters.loading.state_dicts import TorchWeights
from jaxseg.errors import JaxsegError
from jaxseg.recipe import Recipe, Resize

_CONFIGS = ("inference.json", "inference.yaml", "inference.yml")
# MONAI's networks once took these arguments. Each has its name today, or None if it has gone.
_FORMER = {
    "dimensions": "spatial_dims",
    "n_classes": "num_classes",
    "pos_embed": "proj_type",
    "img_size": None,
}
_PACKAGE = "monai.networks"
# With these arguments, a few of MONAI's networks fetch or unpickle a file as they are built.
_LOADS_A_FILE = re.compile(r"(\w+_)?(url|path|ckpt|checkpoint|filename)(_\w+)?")


def recognises(source: Source) -> bool:
    return _config(source.path) is not None


def load(source: Source) -> Rebuilt:
    """Build the bundle's network, load its weights, and read its recipe."""
    path = _config(source.path)
    options = source.options
    assert path is not None
    with malformed(path, "the bundle's config"):
        config = Config(path, options.trust)
        procedure = read_procedure(config, source.omissions)
        file, entry = _weights_file(config, source.path)
        stored: tuple[TorchWeights, ...] = ()
        if checkpoint.format_of(file) == "torchscript" and options.model is None:
            module = torchscript.load(Source(file, options)).modules[0]
        else:
            module = _network(config, source)
            sets = custom.weight_sets(source, file, entry)
            stored = (source.load_into(module, sets, f"Check network_def in {path}."),)
        recipe = procedure.recipe(_outputs(config, module))
        return Rebuilt((module,), stored, recipe, _input_shape(config, module, recipe))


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


def _weights_file(config: Config, source_path: Path) -> tuple[Path, str | None]:
    """The file that the bundle loads, and the entry of it that holds the network."""
    name = "model.pt"
    entry = None
    for loader in config.ids_of("CheckpointLoader"):
        entry = next(iter(config.first(f"{loader}::load_dict") or ()), None)
        if not _is_weights(source_path):
            parts = PurePosixPath(plain(config.first(f"{loader}::load_path"))).parts
            if "models" in parts and ".." not in parts:  # Only ever a file of this bundle.
                last_models = len(parts) - 1 - parts[::-1].index("models")
                name = "/".join(parts[last_models + 1 :])
            elif (config.folder / "models" / parts[-1]).is_file():
                name = parts[-1]
        break
    named = source_path if _is_weights(source_path) else config.folder / "models" / name
    for file in (named, named.with_suffix(".ts")):
        if file.is_file():
            return file, entry
    raise JaxsegError(
        f"The bundle {config.folder} has no models/{name}. Download its weights, or give the path "
        "of another file in its models folder."
    )


def _is_weights(path: Path) -> bool:
    return path.is_file() and path.absolute().parent.name == "models"


def _network(config: Config, source: Source) -> torch.nn.Module:
    """Build the network that the config defines, or the one that the user names."""
    options = source.options
    if options.model is not None:
        return user_code.build(options.model, options.model_args)
    definition = plain(config.first("network_def", "network"))
    if isinstance(definition, torch.nn.Module):  # A trusted expression has built it.
        source.refuse_model_args()
        return definition
    if not isinstance(definition, Component):
        raise JaxsegError(f"{config.path} has no network_def. Name the class with --model.")
    arguments = {**definition.arguments, **options.model_args}
    definition = Component(definition.target, arguments, definition.where)
    with own_code(config.folder) if options.trust else nullcontext():
        return _build(definition, options.trust)


def _build(value: Any, trust: bool) -> Any:
    """A value of the config, with each component in it constructed."""
    if isinstance(value, list):
        return [_build(item, trust) for item in value]
    if isinstance(value, dict):
        return {key: _build(item, trust) for key, item in value.items()}
    if not isinstance(value, Component):
        return plain(value)
    factory = network_class(_full_name(value.target), _PACKAGE, trust, value.where)
    arguments = _build(_updated_arguments(value, factory), trust)
    for name, argument in arguments.items():
        if not trust and isinstance(argument, str) and argument and _LOADS_A_FILE.fullmatch(name):
            raise JaxsegError(
                f"The bundle has {value.target} load {argument!r} as it is built. Set "
                f"{value.where}::{name} to null, or, if you trust where it came from, pass --trust."
            )
    return user_code.construct(factory, value.target, arguments)


def _updated_arguments(component: Component, factory: Any) -> dict[str, Any]:
    """A component's arguments, adapted to the installed MONAI, to a CPU, and to no downloads."""
    known = inspect.signature(factory).parameters
    arguments = dict(component.arguments)
    if "pretrained" in known:
        arguments["pretrained"] = False  # The bundle's weights replace those.
    if "device" in arguments:
        arguments["device"] = "cpu"
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return arguments
    for name in [name for name in arguments if name not in known]:
        if name not in _FORMER or _FORMER[name] not in (None, *known):
            raise JaxsegError(
                f"The installed {component.target} has no argument {name!r}. Remove "
                f"{component.where}::{name} from the bundle's config or from --model-args, or "
                "install the version of MONAI that the bundle's metadata.json names."
            )
        value = arguments.pop(name)
        if new_name := _FORMER[name]:
            arguments.setdefault(new_name, value)
    return arguments


def _outputs(config: Config, module: Any) -> int:
    """How many outputs there are, which a table of labels needs. Converting checks the table."""
    for name in ("out_channels", "num_classes"):
        if isinstance(count := getattr(module, name, None), int):
            return count
    kernels = [tensor for tensor in module.parameters() if tensor.ndim > 3]
    stated = config.first("network_def::out_channels", "network_def::num_classes")
    if isinstance(stated, int):
        return stated
    return len(kernels[-1]) if kernels else 0


def _full_name(target: str) -> str:
    """The dotted name of a class. A bundle may name MONAI's without their modules."""
    if "." not in target or target.startswith("monai."):
        require("monai", "Converting a MONAI bundle", "monai")
    for part in () if "." in target else ("nets", "blocks", "layers"):
        if isinstance(getattr(import_module(f"{_PACKAGE}.{part}"), target, None), type):
            return f"{_PACKAGE}.{part}.{target}"
    return target


def _input_shape(config: Config, module: Any, recipe: Recipe) -> tuple[int, ...] | None:
    """The shape that the bundle gives its network. For a transformer, no other size works."""
    resized = [step.size for step in recipe.steps if isinstance(step, Resize)]
    size = resized[-1] if resized else None
    if recipe.window:
        size = recipe.window.size
    kernel = next((tensor for tensor in module.parameters() if tensor.ndim > 3), None)
    if not size or not all(size) or kernel is None:
        return None
    channels = getattr(module, "in_channels", None) or config.first("network_def::in_channels")
    spatial = size * (kernel.ndim - 2) if len(size) == 1 else size
    return (channels if isinstance(channels, int) else kernel.shape[1], *spatial)
