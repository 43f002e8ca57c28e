"""Weights that are split over several files, as Hugging Face's libraries save large models.

Each file is a shard, such as "model-00001-of-00003.safetensors". An index, such as
"model.safetensors.index.json", says which shard has each tensor. These have nothing to do with the
shards of an array on the devices.
"""

import re
from pathlib import Path

from jaxseg._utils.config import read_config
from jaxseg._utils.formatting import abbreviate, printable
from jaxseg.errors import JaxsegError

INDEX = ".index.json"
# `save_pretrained` uses these names for weights that are in one file.
SAVED_NAMES = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)(\.\w+)")
_SUFFIXES = (".safetensors", ".bin")


def saved_folder(path: Path) -> Path:
    """The `save_pretrained` folder that `path` holds the weights of, or else `path` itself."""
    return path.parent if whole_name(path) in SAVED_NAMES else path


def weights_in(folder: Path) -> Path:
    """The one file in a folder that holds its weights, or lists them, or is their first shard."""
    for suffix in _SUFFIXES:
        files = [*sorted(folder.glob(f"*{suffix}{INDEX}")), *sorted(folder.glob(f"*{suffix}"))]
        models: dict[str, Path] = {}
        for file in files:
            # A trainer saves its arguments and its optimiser under the same suffix.
            if not file.name.startswith((".", "training_args", "optimizer", "scheduler")):
                models.setdefault(whole_name(file), file)
        if len(models) > 1:
            names = abbreviate(file.name for file in models.values())
            raise JaxsegError(f"{folder} holds several files of weights ({names}). Give one.")
        if models:
            return next(iter(models.values()))
    raise JaxsegError(
        f"{folder} has no .safetensors or .bin weights. Copy the whole folder, or give the file of "
        "weights inside it."
    )


def whole_name(path: Path) -> str:
    """The name that an index's or a shard's weights would have in one file."""
    shard = _SHARD.fullmatch(path.name)
    return shard[1] + shard[3] if shard else path.name.removesuffix(INDEX)


def shards_of(path: Path) -> dict[Path, list[str] | None]:
    """The files that an index or a shard stands for, each with the tensors that are listed for it.

    It is empty for any other file.
    """
    index = path.with_name(whole_name(path) + INDEX)
    shard = _SHARD.fullmatch(path.name)
    if path == index or (shard and index.is_file()):
        return _listed(index)
    if shard is None:
        return {}
    files = [
        file
        for file in sorted(path.parent.iterdir())
        if (other := _SHARD.fullmatch(file.name)) and other.groups() == shard.groups()
    ]
    if len(files) != int(shard[2]):
        raise JaxsegError(
            f"{path} is one of {int(shard[2])} shards, but {len(files)} are there. Copy them all."
        )
    return dict.fromkeys(files)


def _listed(index: Path) -> dict[Path, list[str] | None]:
    """The shards that an index lists, each with the names of its tensors."""
    weight_map = read_config(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise JaxsegError(f"{index} has no weight_map, so it lists no weights. Copy it again.")
    shards: dict[Path, list[str]] = {}
    for name, file in weight_map.items():
        # An index may only name files beside itself.
        if Path(str(file)).name != file or not (index.parent / file).is_file():
            raise JaxsegError(
                f"{index} lists {printable(file)}, which is not a file beside it. Copy every "
                "shard into that folder."
            )
        shards.setdefault(index.parent / file, []).append(name)
    return dict(shards)
