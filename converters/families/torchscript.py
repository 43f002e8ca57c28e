"""Files from `torch.jit.save`, scripted or traced.

`capture.torchscript` makes such a module capturable. This file loads it, and unless the file is
trusted, refuses any code that could do more than compute.
"""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from jaxseg._utils.formatting import abbreviate, summarise_error
from jaxseg.converters import torch_private
from jaxseg.converters.capture import torchscript
from jaxseg.converters.loading.checkpoint import needs_trust
from jaxseg.converters.loading.source import Rebuilt, Source
from jaxseg.errors import JaxsegError

# TorchScript cannot reach Python, but these ops of its own read and write files.
_FILE_OPS = ("save", "from_file")
# `torch.jit.load` itself runs `__setstate__`.
_UNSAFE_TEXT = re.compile(rf"\b(__setstate__|(?<=\.)(?:{'|'.join(_FILE_OPS)})(?=\())")


def recognises(source: Source) -> bool:
    return source.format == "torchscript" and source.options.model is None


def load(source: Source) -> Rebuilt:
    source.refuse_model_args()
    source.refuse_weights_key()
    module = read(source.path, trust=source.options.trust)
    torchscript.check(module, str(source.path))
    return Rebuilt((module,))


def read(path: Path, *, trust: bool) -> Any:
    """Load the file. Unless trusted, it may do nothing but compute."""
    if not hasattr(torch.jit, "load"):
        raise JaxsegError(
            f"{path} is TorchScript, which PyTorch {torch.__version__} no longer loads. Convert "
            "it with an earlier one: pip install 'jaxseg[convert]'"
        )
    try:
        if not trust:
            _check_text(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript is deprecated; people's files remain.
            module = torch.jit.load(path, map_location="cpu")
    except (RuntimeError, zipfile.BadZipFile) as error:
        raise JaxsegError(
            f"PyTorch cannot load {path}: {summarise_error(error)}. Copy it again, or save its "
            "weights and convert those with --model."
        ) from error
    if not trust:
        _check_ops(path, module)
    return module.eval()


def _check_text(path: Path) -> None:
    """Refuse unsafe code by its text. This comes before loading, which would run some of it."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            is_code = entry.filename.lower().endswith(".py")
            if is_code and (match := _UNSAFE_TEXT.search(archive.read(entry).decode("latin-1"))):
                raise needs_trust(path, f"TorchScript code that uses {match[0]}")


def _check_ops(path: Path, module: Any) -> None:
    """Refuse a loaded module that has ops from outside PyTorch, or ops that touch files."""
    kinds = {
        node.kind()
        for submodule in module.modules()
        for method in torch_private.script_methods(submodule).values()
        for node in torchscript.nodes(method.inlined_graph)
    }
    unsafe = [
        kind
        for kind in sorted(kinds)
        if not kind.startswith(("aten::", "prim::"))
        or kind.partition("::")[2] in (*_FILE_OPS, "PythonOp")
    ]
    if unsafe:
        raise needs_trust(path, f"TorchScript code that uses {abbreviate(unsafe)}")
