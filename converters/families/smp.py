"""segmentation_models.pytorch: `save_pretrained` folders, and bare weights of a ResNet `Unet`."""

import inspect
import warnings
from itertools import count
from pathlib import Path
from typing import Any

from jaxseg.config import read_config
from jaxseg.converters import checkpoint, definitions, require, resnet
from jaxseg.converters.checkpoint import Weights, needs_trust
from jaxseg.converters.source import Rebuilt, Source
from jaxseg.converters.state import load_weights, under
from jaxseg.display import few
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Normalize, Recipe, Rescale

_ANCHOR = "decoder.blocks.0.conv1.0.weight"
_STAGES = [f"encoder.layer{i}" for i in (1, 2, 3, 4)]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_PREPROCESSING = "albumentations_config_eval.json"
# What to fetch from the Hugging Face Hub.
FILES = ("config.json", _PREPROCESSING, *_WEIGHTS)


def recognises(source: Source) -> bool:
    if _folder(source) is not None:
        return True
    weights = under(source.weights, _ANCHOR)
    is_unet = {"segmentation_head.0.weight", "encoder.conv1.weight"} <= weights.keys()
    return is_unet and resnet.identify(weights, _STAGES) is not None


def load(source: Source) -> Rebuilt:
    require("segmentation_models_pytorch", "An smp model", "segmentation-models-pytorch")
    import segmentation_models_pytorch as smp

    if folder := _folder(source):
        config, weights = read_config(folder / "config.json"), _weights(source)
    else:
        config, weights = _infer(under(source.weights, _ANCHOR), source), source.weights
    name = str(config.pop("_model_class"))
    if (factory := smp.MODEL_ARCHITECTURES_MAPPING.get(name.lower())) is None:
        raise JaxsegError(
            f"smp {smp.__version__} has no model {name!r}. Upgrade it, or give the file of "
            "weights and name your class with --model."
        )
    if not source.options.trust:
        _check(config, factory, source.path)
    arguments = {**config, **source.options.model_args}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = definitions.construct(factory, name, {**arguments, "encoder_weights": None})
    stored = load_weights(module, weights, "Check --model-args.")

    channels = arguments.get("in_channels", 3)
    recipe = _stored_recipe(folder / _PREPROCESSING) if folder else None
    defaults = inspect.signature(factory.__init__).parameters
    encoder = arguments.get("encoder_name") or defaults["encoder_name"].default
    if recipe is None and channels == 3 and (kind := arguments.get("encoder_weights", "imagenet")):
        recipe = resnet.assumed_recipe(source, _normalisation(encoder, kind))
    return Rebuilt((module,), (stored,), recipe, details={"encoder": encoder})


def _normalisation(encoder: str, weights: Any) -> Normalize:
    """What an encoder was pretrained with. smp keeps this for its own on the Hub, not on disk."""
    import timm

    if encoder.startswith("tu-") and (own := timm.models.get_pretrained_cfg(encoder[3:])):
        return Normalize(own.mean, own.std)
    if encoder.startswith("dpn"):
        return Normalize(timm.data.IMAGENET_DPN_MEAN, timm.data.IMAGENET_DPN_STD)
    if encoder.startswith(("inception", "xception", "timm-tf_")) or weights == "advprop":
        return Normalize((0.5,) * 3, (0.5,) * 3)
    return resnet.IMAGENET


def _folder(source: Source) -> Path | None:
    """The `save_pretrained` folder that the source is, or holds the weights of."""
    folder = source.path.parent if source.path.name in _WEIGHTS else source.path
    config = folder / "config.json"
    return folder if config.is_file() and "_model_class" in read_config(config) else None


def _weights(source: Source) -> Weights:
    if source.path.is_file():
        return source.weights
    for name in _WEIGHTS:
        if (source.path / name).is_file():
            return checkpoint.read(source.path / name, trust=source.options.trust).weights()
    raise JaxsegError(f"{source.path} has no {_WEIGHTS[0]}. Copy the whole folder.")


def _check(config: dict[str, Any], factory: type, path: Path) -> None:
    """Other arguments go on to timm, where text can name files to load and places to fetch."""

    def has_text(value: Any) -> bool:
        return (
            any(map(has_text, value)) if isinstance(value, list) else isinstance(value, str | dict)
        )

    own = inspect.signature(factory.__init__).parameters  # type: ignore[misc]
    risky = [key for key, value in config.items() if key not in own and has_text(value)]
    if any(mark in str(config.get("encoder_name")) for mark in ":/\\"):
        risky.append("encoder_name")
    if risky:
        raise needs_trust(path, f"settings that can load other files ({few(risky)})")


def _infer(weights: Weights, source: Source) -> dict[str, Any]:
    """The config of a `Unet`, from its weights."""
    from segmentation_models_pytorch.encoders.resnet import resnet_encoders

    found = resnet.identify(weights, _STAGES)
    names = [name for name, entry in resnet_encoders.items() if _resnet(entry["params"]) == found]
    if not names:
        raise JaxsegError(f"smp has no encoder like this {found}. Name your class with --model.")
    depth = next(i for i in count() if f"decoder.blocks.{i}.conv1.0.weight" not in weights)
    blocks = [f"decoder.blocks.{i}" for i in range(depth)]
    has_attention = any(name.startswith(f"{blocks[0]}.attention1.") for name in weights)
    head = [t for name, t in weights.items() if name.startswith("classification_head.")]
    source.assume("the smp Unet", {"activation": None, "decoder_interpolation": "nearest"})
    return {
        "_model_class": "Unet",
        "encoder_name": names[0],
        "encoder_depth": depth,
        "decoder_channels": [weights[f"{block}.conv1.0.weight"].shape[0] for block in blocks],
        "decoder_use_norm": f"{blocks[0]}.conv1.1.running_mean" in weights,
        "decoder_attention_type": "scse" if has_attention else None,
        "in_channels": weights["encoder.conv1.weight"].shape[1],
        "classes": weights["segmentation_head.0.weight"].shape[0],
        "aux_params": {"classes": head[0].shape[0]} if head else None,
    }


def _resnet(params: dict[str, Any]) -> resnet.ResNet:
    widths = {key: params[key] for key in ("groups", "width_per_group") if key in params}
    return resnet.ResNet(params["block"].expansion > 1, tuple(params["layers"]), **widths)


def _stored_recipe(path: Path) -> Recipe | None:
    """The normalisation in the Albumentations pipeline that Hub models come with."""
    if not path.is_file():
        return None
    config = read_config(path)
    try:
        steps = {step["__class_fullname__"]: step for step in config["transform"]["transforms"]}
        step = steps.pop("Normalize")
        if step.get("normalization", "standard") != "standard":
            raise KeyError("a fixed mean and std")
        scaling = (Rescale(0, step["max_pixel_value"]), Normalize(step["mean"], step["std"]))
    except (KeyError, TypeError, AttributeError, JaxsegError):
        notice(f"{path.name} gives no fixed mean and std that can be read, so it is not used.")
        return None
    if steps:
        notice(
            f"Of {path.name}, only Normalize is applied, not {few(map(str, steps))}. Images run "
            "at their own size, unless you pass --resize or --scale."
        )
    return Recipe(steps=scaling)
