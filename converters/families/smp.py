"""segmentation_models.pytorch: `save_pretrained` folders, and bare weights of a ResNet `Unet`."""

import inspect
import warnings
from itertools import count
from pathlib import Path
from typing import Any

from jaxseg._utils.config import read_config
from jaxseg._utils.formatting import abbreviate
from jaxseg.converters import require
from jaxseg.converters.families import resnet, smp_recipe
from jaxseg.converters.loading import split_weights, user_code
from jaxseg.converters.loading.checkpoint import needs_trust
from jaxseg.converters.loading.key_matching import under
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.converters.loading.state_dicts import TorchWeights
from jaxseg.errors import JaxsegError
from jaxseg.recipe import Normalize

# Every smp `Unet` has a tensor of this name. What comes before it in a file is a wrapper's prefix.
_ANCHOR = "decoder.blocks.0.conv1.0.weight"
_STAGES = [f"encoder.layer{i}" for i in (1, 2, 3, 4)]
# These are the files to fetch from the Hugging Face Hub.
FILES = ("config.json", smp_recipe.PIPELINE, *split_weights.SAVED_NAMES)


def recognises(source: Source) -> bool:
    if _folder(source) is not None:
        return True
    weights = under(source.weights, _ANCHOR)
    is_unet = {"segmentation_head.0.weight", "encoder.conv1.weight"} <= weights.keys()
    return is_unet and resnet.identify(weights, _STAGES) is not None


def load(source: Source) -> Rebuilt:
    """Build the model from its folder's config, or else from the shapes of its weights."""
    require("segmentation_models_pytorch", "An smp model", "segmentation-models-pytorch")
    import segmentation_models_pytorch as smp

    if folder := _folder(source):
        config = read_config(folder / "config.json")
    else:
        config = _infer(under(source.weights, _ANCHOR), source)
    sets = source.weight_sets(_weights_file(source.path))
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
        module = user_code.construct(factory, name, {**arguments, "encoder_weights": None})
    stored = source.load_into(module, sets, "Check --model-args.", is_inferred=folder is None)

    channels = arguments.get("in_channels", 3)
    defaults = inspect.signature(factory.__init__).parameters
    encoder = arguments.get("encoder_name") or defaults["encoder_name"].default
    pretraining = arguments.get("encoder_weights", "imagenet") if channels == 3 else None
    normalize = _normalisation(encoder, pretraining) if pretraining else None
    recipe = smp_recipe.stored_recipe(folder, source, normalize) if folder else None
    if recipe is None and normalize is not None:
        recipe = resnet.assumed_recipe(source, normalize)
    return Rebuilt((module,), (stored,), recipe, details={"encoder": encoder})


def _normalisation(encoder: str, weights: Any) -> Normalize:
    """The normalisation that an encoder was pretrained with.

    smp keeps that on the Hub for its own encoders, and not on disk, so the rules are repeated here.
    """
    import timm

    if encoder.startswith("tu-") and (timm_config := timm.models.get_pretrained_cfg(encoder[3:])):
        return Normalize(timm_config.mean, timm_config.std)
    if encoder.startswith("dpn"):
        return Normalize(timm.data.IMAGENET_DPN_MEAN, timm.data.IMAGENET_DPN_STD)
    if encoder.startswith(("inception", "xception", "timm-tf_")) or weights == "advprop":
        return Normalize((0.5,) * 3, (0.5,) * 3)
    return resnet.IMAGENET


def _folder(source: Source) -> Path | None:
    """The `save_pretrained` folder that the source is, or holds the weights of."""
    folder = split_weights.saved_folder(source.path)
    config = folder / "config.json"
    return folder if config.is_file() and "_model_class" in read_config(config) else None


def _weights_file(path: Path) -> Path:
    if path.is_file():
        return path
    saved = [path / name for name in split_weights.SAVED_NAMES if (path / name).is_file()]
    return saved[0] if saved else split_weights.weights_in(path)


def _check(config: dict[str, Any], factory: type, path: Path) -> None:
    """Refuse an untrusted config that could load files.

    Arguments that smp does not take go on to timm, where text can name files and places to fetch.
    """

    def has_text(value: Any) -> bool:
        return (
            any(map(has_text, value)) if isinstance(value, list) else isinstance(value, str | dict)
        )

    parameters = inspect.signature(factory.__init__).parameters  # type: ignore[misc]
    risky = [key for key, value in config.items() if key not in parameters and has_text(value)]
    if any(mark in str(config.get("encoder_name")) for mark in ":/\\"):
        risky.append("encoder_name")
    if risky:
        raise needs_trust(path, f"settings that can load other files ({abbreviate(risky)})")


def _infer(weights: TorchWeights, source: Source) -> dict[str, Any]:
    """The config of a `Unet`, from its weights."""
    from segmentation_models_pytorch.encoders.resnet import resnet_encoders

    encoder = resnet.identify(weights, _STAGES)
    names = [name for name, entry in resnet_encoders.items() if _resnet(entry["params"]) == encoder]
    if not names:
        raise JaxsegError(f"smp has no encoder like this {encoder}. Name your class with --model.")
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
    """The ResNet that an entry of smp's table of encoders describes."""
    widths = {key: params[key] for key in ("groups", "width_per_group") if key in params}
    return resnet.ResNet(params["block"].expansion > 1, tuple(params["layers"]), **widths)
