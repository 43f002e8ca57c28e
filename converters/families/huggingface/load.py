"""Hugging Face's `save_pretrained` folders of any `...ForSemanticSegmentation` model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from jaxseg._utils.config import read_config
from jaxseg._utils.formatting import abbreviate, summarise_error
from jaxseg.converters import require
from jaxseg.converters.checks import reference
from jaxseg.converters.families.huggingface.recipe import steps_of
from jaxseg.converters.loading import split_weights
from jaxseg.converters.loading.checkpoint import needs_trust
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Recipe

_PROCESSOR = "preprocessor_config.json"
# A processor that has several parts keeps its image processor's settings here.
_COMBINED = "processor_config.json"
# These are the files to fetch from the Hugging Face Hub.
FILES = (
    *("config.json", _PROCESSOR, _COMBINED, "*.py", *split_weights.SAVED_NAMES),
    *(f"*{split_weights.INDEX}", "model-*.safetensors", "pytorch_model-*.bin"),
)
# Published checkpoints hold these weights, which no prediction reads.
_UNUSED_WEIGHTS = re.compile(
    r"auxiliary_head|pooler|mask_token|position_(ids|index)|num_batches_tracked|layernorm\.\w+$"
)
_QUERY_MODELS = ("ForUniversalSegmentation", "ForInstanceSegmentation", "ForSegmentation")
# With these settings, transformers fetches code, or another model that may bring its own.
_FETCHING = ("auto_map", "backbone", "kernel_config", "quantization_config")


def recognises(source: Source) -> bool:
    path = split_weights.saved_folder(source.path) / "config.json"
    return not source.options.model and path.is_file() and "model_type" in read_config(path)


def load(source: Source) -> Rebuilt:
    """Load the model with transformers, and read its image processor as a recipe."""
    source.refuse_weights_key()
    folder = split_weights.saved_folder(source.path)
    trust = source.options.trust
    config = read_config(folder / "config.json")
    _check_task(config, folder)
    _check_trust(config, folder, trust)
    require("transformers", "A Hugging Face model", "transformers torchvision")
    import transformers

    with _loading(folder):
        module, report = transformers.AutoModelForSemanticSegmentation.from_pretrained(
            folder,
            trust_remote_code=trust,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are reported below, by name.
            **source.options.model_args,
        )
    _check_weights(report, folder, source)
    recipe = stored_recipe(folder, source, getattr(module.config, "num_channels", 3))
    if recipe is None and not source.options.gives_normalisation:
        source.omissions.add(
            f"The image processor, since the folder has no {_PROCESSOR}. Save the processor there, "
            "or give --mean and --std. Without it, pictures are only scaled to 0..1."
        )
    names = tuple(str(name) for _, name in sorted(module.config.id2label.items()))
    recipe = replace(recipe or Recipe(), names=names if len(names) > 1 else ("background", *names))
    return Rebuilt((module,), recipe=recipe, input_shape=_input_shape(module))


def stored_recipe(folder: Path, source: Source, channels: int = 3) -> Recipe | None:
    """The recipe of a folder's image processor. None if it has no processor."""
    settings = _processor_settings(folder)
    if settings is None:
        return None
    trust = source.options.trust
    _check_trust(settings, folder, trust)
    require("transformers", "A Hugging Face image processor", "transformers torchvision")
    import transformers

    # Files from before the setting was renamed are still the most common on the Hub.
    reduces = settings.get("do_reduce_labels", settings.get("reduce_labels"))
    recipe = Recipe(reduce_labels=bool(reduces))
    try:
        with _loading(folder):
            loader = transformers.AutoImageProcessor
            processor = loader.from_pretrained(folder, trust_remote_code=trust)
    except JaxsegError as error:
        source.omissions.add(
            "The image processor, which fails to load "
            f"({summarise_error(error.__cause__ or error)})."
        )
        return recipe
    return replace(recipe, steps=steps_of(processor, channels, source))


def _processor_settings(folder: Path) -> dict[str, Any] | None:
    if (folder / _COMBINED).is_file():
        settings = read_config(folder / _COMBINED).get("image_processor")
        if isinstance(settings, dict):
            return settings
    return read_config(folder / _PROCESSOR) if (folder / _PROCESSOR).is_file() else None


def _check_trust(settings: dict[str, Any], folder: Path, trust: bool) -> None:
    if not trust and (risky := list(_risky_settings(settings))):
        raise needs_trust(folder, f"settings that can fetch or run code ({abbreviate(risky)})")


def _check_task(config: dict[str, Any], folder: Path) -> None:
    """Refuse a model that does not give a score for each class at each pixel."""
    name = str((config.get("architectures") or ["ForSemanticSegmentation"])[0])
    if name.endswith(_QUERY_MODELS):
        raise JaxsegError(
            f"{folder} holds {name}, a query model: it gives a mask for each query, not for each "
            "class. Wrap it so that it returns the classes' scores, as its own post-processing "
            "computes them, and name that class with --model."
        )
    if not name.endswith("ForSemanticSegmentation") and "auto_map" not in config:
        raise JaxsegError(
            f"{folder} holds {name}, which does not segment. Give a ...ForSemanticSegmentation "
            "model, or add a head in a class of your own and use jaxseg.from_torch."
        )


def _risky_settings(config: Any) -> Iterator[str]:
    """The keys, at any depth of a config, that could make transformers fetch or run code."""
    for key, value in config.items() if isinstance(config, dict) else ():
        is_kernel = key.endswith("_implementation") and value not in ("eager", "sdpa")
        is_plain_name = key == "backbone" and str(value).replace(".", "_").isidentifier()
        if value and (key in _FETCHING or is_kernel) and not is_plain_name:
            yield key
        yield from _risky_settings(value)


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    """Hide the library's progress bars and tables, and turn its errors into one message."""
    from transformers import logging

    level = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # It raises many kinds.
        raise JaxsegError(
            f"transformers cannot load {folder} ({summarise_error(error)}). Check that the folder "
            "is whole, or upgrade transformers."
        ) from error
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _check_weights(report: dict[str, Any], folder: Path, source: Source) -> None:
    """Refuse weights that do not fit the config.

    transformers would go on with random weights, or with fewer layers than were trained.
    """
    if lacking := sorted([*report["missing_keys"], *(k for k, *_ in report["mismatched_keys"])]):
        raise JaxsegError(
            f"The weights in {folder} do not fit its config.json. Missing or of another shape: "
            f"{abbreviate(lacking, 3)}. Save the trained model again with save_pretrained."
        )
    unused = sorted(report["unexpected_keys"])
    if layers := [name for name in unused if not _UNUSED_WEIGHTS.search(name)]:
        source.omissions.add(
            f"The weights {abbreviate(layers, 3)}, for which config.json has no layer."
        )
    elif unused:
        notice(f"Not used by the model: {abbreviate(unused, 8)}.")


def _input_shape(module: Any) -> tuple[int, ...] | None:
    """A small input shape if the model takes one, as that is checked sooner, or else its own."""
    config = module.config
    backbone = getattr(config, "backbone_config", None) or config
    image_size = getattr(backbone, "image_size", 512)
    native_size = (image_size, image_size) if isinstance(image_size, int) else image_size
    channels = getattr(config, "num_channels", 3)
    for size in ((128, 192), (192, 192), native_size):
        with suppress(JaxsegError):
            return reference.first_run(module, (channels, *size))[0]
    return None
