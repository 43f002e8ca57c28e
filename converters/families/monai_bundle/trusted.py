"""With --trust, MONAI's own parser runs the expressions of a bundle that are more than data."""

import enum
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from jaxseg._utils.formatting import summarise_error
from jaxseg.converters import require
from jaxseg.converters.loading import user_code
from jaxseg.errors import JaxsegError

_GPU = re.compile(r"""(^|['"])cuda(?::\d+)?(\1$|['"])""")


class TrustedParser:
    """Runs only what is asked for, with the config's imports, and always on the CPU."""

    def __init__(self, settings: dict[str, Any], root: Path) -> None:
        self._settings = settings
        self._root = root

    def value(self, where: str) -> Any:
        """The value of the entry whose id is `where`."""
        require("monai", "Converting a MONAI bundle", "monai")
        # Bundles were written when `torch.load` unpickled anything by default.
        unrestricted_load = mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
        try:
            with own_code(self._root), unrestricted_load:
                return _as_data(self._parser.get_parsed_content(where))
        except Exception as error:  # The bundle's code may raise anything.
            cause: Any = error
            while cause.__cause__:
                cause = cause.__cause__
            raise JaxsegError(
                f"MONAI could not work out {where} in the bundle's config: "
                f"{summarise_error(cause)}. Supply the file or package that it needs, or write "
                "its value in its place."
            ) from error

    @cached_property
    def _parser(self) -> Any:
        return import_module("monai.bundle").ConfigParser(_on_cpu(self._settings))


@contextmanager
def own_code(root: Path) -> Iterator[None]:
    """Let a bundle import its code. Every bundle calls that `scripts`, so another's is dropped."""
    folders = getattr(sys.modules.get("scripts"), "__path__", ())
    if (root / "scripts").is_dir() and str(root / "scripts") not in folders:
        for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
            del sys.modules[name]
    with user_code.importable(root):
        yield


def _on_cpu(value: Any) -> Any:
    """A config with "cpu" wherever it names a CUDA device."""
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return _GPU.sub(r"\1cpu\2", value) if isinstance(value, str) else value


def _as_data(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_data(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value
