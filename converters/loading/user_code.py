"""The user's own code, named by `--model FILE.py:NAME` or `--model MODULE:NAME`."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from jaxseg._utils.formatting import abbreviate, summarise_error
from jaxseg.errors import JaxsegError


def build(spec: str, arguments: Mapping[str, Any]) -> torch.nn.Module:
    """Call the class or function that `spec` names. It may also name a finished module."""
    python_module = namespace(spec)
    name = _split(spec)[1]
    try:
        target = attrgetter(name)(python_module)
    except AttributeError:
        classes = [
            key
            for key, value in vars(python_module).items()
            if isinstance(value, type) and issubclass(value, torch.nn.Module)
        ]
        raise JaxsegError(
            f"{_split(spec)[0]} has no {name}. Its models are: {abbreviate(classes, 8) or 'none'}."
        ) from None
    if isinstance(target, torch.nn.Module) and not arguments:
        return target
    with importable(Path.cwd(), *_folders(spec)):
        return construct(target, name, arguments)


def construct(factory: Any, name: str, arguments: Mapping[str, Any]) -> torch.nn.Module:
    """Build a network, and turn a failure into a message."""
    try:
        module = factory(**arguments)
    except Exception as error:  # Its own code may raise anything.
        raise JaxsegError(
            f"Cannot build {name}: {summarise_error(error)}. Give the arguments that it was built "
            "with, as "
            """in --model-args '{"classes": 2}'."""
        ) from error
    if not isinstance(module, torch.nn.Module):
        raise JaxsegError(
            f"{name} gives {type(module).__name__}, not a torch.nn.Module. Name the network's "
            "class, or a function that returns the network."
        )
    return module


def namespace(spec: str) -> ModuleType:
    """Import the file or module that `spec` names."""
    where = _split(spec)[0]
    if where.endswith(".py") and not Path(where).is_file():
        raise JaxsegError(f"--model names the file {where}, which does not exist.")
    try:
        with importable(Path.cwd(), *_folders(spec)):
            if where.endswith(".py"):
                return _import_file(Path(where).resolve())
            return importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise JaxsegError(
            f"Cannot import {where}: {summarise_error(error)}. Install what it needs, and keep "
            "any training code in it under `if __name__ == '__main__':`."
        ) from error


@contextmanager
def importable(*folders: Path) -> Iterator[None]:
    """Let code import from these folders, as it could when it was run from them."""
    names = [str(folder) for folder in folders]
    sys.path[:0] = names
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in names:
            sys.path.remove(name)


def _split(spec: str) -> tuple[str, str]:
    """The file or module of a `--model`, and the name in it."""
    where, _, name = spec.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise JaxsegError(f"Cannot read --model {spec!r}. Write FILE.py:NAME or MODULE:NAME.")
    return where, name


def _folders(spec: str) -> list[Path]:
    where = _split(spec)[0]
    return [Path(where).resolve().parent] if where.endswith(".py") else []


def _import_file(path: Path) -> ModuleType:
    """Import a file by its path, once for each time that it was changed."""
    # A package of its own lets the file's relative imports work. It clashes with no other name,
    # and does not run the folder's `__init__.py`, which may import a whole application.
    name = f"_jaxseg_model_{abs(hash((path, path.stat().st_mtime_ns)))}"
    folders = [path.parent]
    while (folders[0] / "__init__.py").exists() and folders[0].parent != folders[0]:
        folders.insert(0, folders[0].parent)
    for depth, folder in enumerate(folders):
        if depth > 0:
            name += f".{folder.name.replace('.', '_')}"
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [str(folder)]
    name += f".{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            with importable(folders[0]):
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
