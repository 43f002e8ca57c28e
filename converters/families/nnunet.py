"""nnU-Net v2: a results folder, one of its folds, or a lone checkpoint, which describes itself."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from jaxseg.config import check_size, read_config
from jaxseg.converters import checkpoint, definitions, require
from jaxseg.converters.families import nnunet_plans, nnunet_postprocessing
from jaxseg.converters.families.configs import malformed, network_class
from jaxseg.converters.source import Rebuilt, Source
from jaxseg.converters.state import load_weights
from jaxseg.display import few
from jaxseg.errors import JaxsegError, notice

_CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth")
_ARCHITECTURES = "dynamic_network_architectures"


def recognises(source: Source) -> bool:
    if source.options.model is not None:
        return False
    if source.path.is_dir():
        return bool(_results(source.path))
    return _is_checkpoint(source.checkpoint and source.checkpoint.contents)


def load(source: Source) -> Rebuilt:
    source.refuse_model_args()
    folder, files = _files(source.path) if source.path.is_dir() else (None, [source.path])
    modules: list[torch.nn.Module] = []
    stored = []
    with malformed(source.path, "nnU-Net's plans, dataset or checkpoint"):
        for file in files:
            found = source.checkpoint or checkpoint.read(file, trust=source.options.trust)
            if not _is_checkpoint(found.contents):
                raise JaxsegError(f"{file} is not a checkpoint of nnU-Net v2.")
            if not modules:
                plans = _plans(found.contents, folder)
                recipe = plans.recipe(found.contents.get("inference_allowed_mirroring_axes"))
                trainer = str(found.contents.get("trainer_name", "nnUNetTrainer"))
                factory, arguments = _architecture(plans, trainer, source.options.trust)
            modules.append(definitions.construct(factory, factory.__name__, arguments))
            fix = f"If {trainer} builds a network of its own, name its class with --model."
            stored.append(load_weights(modules[-1], found.contents["network_weights"], fix))
        if path := source.options.postprocessing:
            labels = recipe.labels or tuple(range(plans.outputs))
            recipe = replace(recipe, largest=nnunet_postprocessing.read(path, labels))
        elif folder or source.path.absolute().parent.name.startswith("fold_"):
            nnunet_postprocessing.mention(folder or source.path.absolute().parent.parent)
        return Rebuilt(
            tuple(modules),
            tuple(stored),
            recipe,
            (plans.in_channels, *plans.configuration["patch_size"]),
            {
                "trainer": trainer,
                "configuration": plans.name,
                "checkpoints": [f"{file.parent.name}/{file.name}" for file in files],
            },
        )


def _is_checkpoint(contents: Any) -> bool:
    return isinstance(contents, Mapping) and {"network_weights", "init_args"} <= set(contents)


def _results(folder: Path) -> list[Path]:
    """The results folders at or just under `folder`, or `folder` itself if it is a fold."""
    if any((folder / name).exists() for name in _CHECKPOINTS) or any(folder.glob("fold_*/")):
        return [folder]
    return sorted({fold.parent for fold in folder.glob("*__*__*/fold_*/")})


def _files(path: Path) -> tuple[Path, list[Path]]:
    """The folder with the plans, and the checkpoint of each fold."""
    folder, *others = _results(path)
    if others:
        names = few(one.name for one in (folder, *others))
        raise JaxsegError(f"{path} holds several nnU-Net results ({names}). Give one of them.")
    if any(folder.glob("fold_*/*.model")):
        raise JaxsegError(f"{folder} is from nnU-Net v1, which is not supported. Only v2 is.")
    folds = sorted(folder.glob("fold_*/"))
    for name in _CHECKPOINTS:
        files = [fold / name for fold in folds or [folder] if (fold / name).exists()]
        # As in nnU-Net, the model that saw all the data is no part of the ensemble.
        files = [file for file in files if file.parent.name != "fold_all"] or files
        if files:
            unused = [fold.name for fold in folds if fold / name not in files]
            notice(
                f"Using {name} of {', '.join(file.parent.name for file in files)}"
                + (f", and not {', '.join(unused)}." if unused else ".")
            )
            return folder if folds else folder.parent, files
    raise JaxsegError(f"{folder} has no {_CHECKPOINTS[0]} in any fold. Give a checkpoint's path.")


def _plans(contents: Mapping[str, Any], folder: Path | None) -> nnunet_plans.Plans:
    """The predictor reads the folder's files, which people edit, so they win over the embedded."""
    embedded = contents["init_args"]

    def read(name: str, key: str) -> Any:
        if folder and (folder / name).exists():
            return read_config(folder / name)
        check_size(embedded[key], f"The checkpoint's {key}")
        return embedded[key]

    plans, dataset = read("plans.json", "plans"), read("dataset.json", "dataset_json")
    return nnunet_plans.Plans(plans, dataset, embedded["configuration"])


def _architecture(plans: nnunet_plans.Plans, trainer: str, trust: bool) -> tuple[Any, Any]:
    require(_ARCHITECTURES, "Converting nnU-Net", _ARCHITECTURES.replace("_", "-"))
    if "Primus" in trainer:
        raise JaxsegError(f"nnU-Net's {trainer} is not supported: its network is not in the plans.")
    described = plans.architecture()
    arguments = dict(described["arch_kwargs"])
    for key in described["_kw_requires_import"]:
        if arguments[key] is not None:
            arguments[key] = network_class(arguments[key], "torch.nn", trust)
    if trainer == "nnUNetTrainerBN":
        rank = len(plans.configuration["patch_size"])
        arguments["norm_op"] = getattr(torch.nn, f"BatchNorm{rank}d")
        arguments["norm_op_kwargs"] = {"eps": 1e-5, "affine": True}
    elif trainer != "nnUNetTrainer":
        notice(f"Assuming that {trainer} builds the network that the plans describe.")
    # Plans from one release name a module that a later one folded into `unet`.
    name = described["network_class_name"].replace(".residual_unet.", ".unet.")
    sizes = {"input_channels": plans.in_channels, "num_classes": plans.outputs}
    factory = network_class(name, f"{_ARCHITECTURES}.architectures", trust)
    return factory, {**arguments, **sizes, "deep_supervision": False}
