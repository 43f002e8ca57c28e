"""Telling a path from the name of a model on the Hugging Face Hub, and fetching the model."""

import re
from pathlib import Path

from jaxseg._utils.formatting import summarise_error
from jaxseg.converters import require
from jaxseg.converters.families import smp
from jaxseg.converters.families.huggingface import load
from jaxseg.errors import JaxsegError, notice

_FILE_SUFFIXES = (".pth", ".pt", ".pt2", ".ts", ".ckpt", ".pkl", ".bin", ".tar", ".safetensors")


def locate(source: str) -> Path:
    """The file or folder that `source` names, downloaded if it is `owner/name` on the Hub."""
    path = Path(source)
    if path.exists():
        return path
    is_name = re.fullmatch(r"\w[\w-]*/\w[\w.-]*", source) and not path.parent.exists()
    if not is_name or path.suffix.lower() in (*_FILE_SUFFIXES, ".jaxseg"):
        raise JaxsegError(f"{source} does not exist. Give a checkpoint file or a model's folder.")
    require("huggingface_hub", "A model from the Hub", "huggingface-hub")
    import huggingface_hub

    notice(f"{source} is not a file here, so fetching it from the Hugging Face Hub.")
    files = [*smp.FILES, *load.FILES]
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=files))
    except Exception as error:  # The client's errors share no base with its transport's.
        raise JaxsegError(
            f"Cannot fetch {source} from the Hub ({summarise_error(error)}). Check the name, or "
            "download the folder and give its path."
        ) from error
