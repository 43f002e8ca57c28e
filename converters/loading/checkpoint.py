"""Reading a checkpoint file without running anything in it.

The file goes through `torch.load(weights_only=True)`. Training scripts often pickle a config or an
optimiser beside the weights, which that would refuse. So each class that it does not know is
replaced by an empty container, and the weights still load.
"""

import pickle
import pickletools
import warnings
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch

from jaxseg._utils.formatting import abbreviate, summarise_error
from jaxseg.converters.loading import split_weights, user_code
from jaxseg.converters.loading.state_dicts import StateDict, find_state_dicts
from jaxseg.errors import JaxsegError, notice

Format = Literal["torch", "safetensors", "torchscript", "pt2"]

# In the old format, PyTorch's restricted loader knows these names itself.
_LEGACY_OWN = ("torch.", "numpy.", "collections.OrderedDict", "_codecs.", "__builtin__.")


@dataclass(frozen=True)
class Checkpoint:
    """What a file holds.

    Attributes:
        path: The file.
        contents: All that was read.
        skipped: The Python classes and functions that the file asks for and was not given. Empty
            containers stand in for their objects.
        unpickled: Whether the file was trusted and run instead.
    """

    path: Path
    contents: Any
    skipped: tuple[str, ...] = ()
    unpickled: bool = False

    @cached_property
    def state_dicts(self) -> list[StateDict]:
        """Every set of tensors by name, the likeliest to be the model's first."""
        return find_state_dicts(self.contents)

    def require_weights(self) -> None:
        """Raise, with the likely cause, if the file has no state dict."""
        if self.state_dicts:
            return
        if self.skipped:
            raise needs_trust(self.path, f"pickled Python objects ({abbreviate(self.skipped)})")
        raise JaxsegError(
            f"{self.path} holds no model weights. Save them with "
            "torch.save(model.state_dict(), path)."
        )

    def entry(self, name: str) -> Any:
        """What is stored under this name among the weights or at the top level, or else None."""
        dicts = [*(state.entries for state in self.state_dicts), self.contents]
        for entries in dicts:
            if isinstance(entries, dict) and name in entries:
                return entries[name]
        return None

    def report(self) -> None:
        """Say what in the file was not read."""
        if self.skipped:
            notice(
                f"Left the Python objects in {self.path.name} unread ({abbreviate(self.skipped)}). "
                "Its weights load without them, and without --trust."
            )


def format_of(path: Path) -> Format:
    """Tell the kind of file from its contents, because `.pt` is used for all of them."""
    if path.name.endswith(split_weights.INDEX):
        return "torch" if path.name.endswith(f".bin{split_weights.INDEX}") else "safetensors"
    with path.open("rb") as file:
        head = file.read(9)
    if head.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(path) as archive:
                names = {name.partition("/")[2] or name for name in archive.namelist()}
        except zipfile.BadZipFile:
            raise damaged(path) from None
        if names & {"archive_format", "serialized_exported_program.json"}:
            return "pt2"
        if "constants.pkl" in names:
            return "torchscript"
        if "data.pkl" in names:
            return "torch"
    elif head[8:] == b"{":
        return "safetensors"
    elif head.startswith(pickle.PROTO):
        return "torch"
    elif head == b"version h":
        raise JaxsegError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    raise JaxsegError(
        f"{path} is not a PyTorch checkpoint. Give a file written by torch.save, torch.jit.save, "
        "torch.export.save or safetensors. If it is an archive, unpack it first."
    )


def read(path: Path, *, trust: bool = False, model: str | None = None) -> Checkpoint:
    """Read a `torch.save` or safetensors file, or all the shard files that it stands for.

    Args:
        path: The file.
        trust: Whether it may be unpickled, should that be the only way to read it.
        model: The user's `--model`, whose file may define the pickled classes.
    """
    parts = split_weights.shards_of(path)
    if not parts:
        return _read_file(path, trust, model)
    weights: dict[str, Any] = {}
    for file, listed in parts.items():
        tensors = _read_file(file, trust, model).contents
        if not isinstance(tensors, dict):
            raise damaged(file)
        if absent := [name for name in listed or () if name not in tensors]:
            raise JaxsegError(
                f"{file} lacks tensors that its index lists ({abbreviate(absent, 3)}). The shards "
                "may be from different saves: copy them all again."
            )
        weights |= {name: tensors[name] for name in listed or tensors}
    return Checkpoint(path, weights)


def _read_file(path: Path, trust: bool, model: str | None) -> Checkpoint:
    """Read one file, with stand-ins for foreign objects, and unpickle it as a last resort."""
    if format_of(path) == "safetensors":
        try:
            return Checkpoint(path, safetensors.torch.load_file(path))
        except safetensors.SafetensorError:
            raise damaged(path) from None
    foreign = _foreign_globals(path) if zipfile.is_zipfile(path) else _legacy_globals(path)
    for stand_in in (_StandIn, _Sequence):
        try:
            return Checkpoint(path, _load(path, [(stand_in, name) for name in foreign]), foreign)
        except (pickle.UnpicklingError, TypeError, ValueError):
            continue
        except Exception:  # A cut-off pickle fails in whatever way the next byte leads to.
            raise damaged(path) from None
    if not trust:
        raise needs_trust(
            path, f"pickled Python objects ({abbreviate(foreign) or 'of unknown kinds'})"
        )
    return Checkpoint(path, unpickle(path, model), unpickled=True)


def unpickle(path: Path, model: str | None = None) -> Any:
    """Load a trusted file, running its code. Names that do not import come from `model`'s file."""
    fallback = vars(user_code.namespace(model)) if model else {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                if name in fallback:
                    return fallback[name]
                raise JaxsegError(
                    f"{path} needs {module}.{name}, which cannot be imported. Install its "
                    f"package, or name the file that defines it: --model FILE.py:{name}."
                ) from None

    finder = type("finder", (), {"Unpickler": Unpickler, "load": staticmethod(pickle.load)})
    try:
        with user_code.importable(Path.cwd()):
            return torch.load(path, "cpu", pickle_module=finder, weights_only=False)
    except JaxsegError:
        raise
    except Exception as error:
        raise JaxsegError(
            f"Cannot unpickle {path}: {summarise_error(error)}. In the environment that wrote it, "
            "save the weights with torch.save(model.state_dict(), path), and convert those."
        ) from error


def needs_trust(path: Path, what: str) -> JaxsegError:
    """The refusal for a file that cannot be read without running it."""
    return JaxsegError(
        f"{path} holds {what}. Loading it can run any code, so nothing was run. "
        "If you trust where it came from, pass --trust."
    )


def damaged(path: Path) -> JaxsegError:
    """The refusal for a file that starts like a checkpoint and does not go on like one."""
    return JaxsegError(
        f"{path} is truncated or damaged, or is not a PyTorch checkpoint. "
        "Copy or download it again."
    )


class _StandIn:
    """Stands in for an object or a kind of dict. PyTorch fills only its own kinds of dict."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


class _Sequence(list):
    """Stands in for a kind of list, or for an object whose state is not a dict."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _numpy_globals() -> list[Any]:
    """What NumPy scalars and arrays are pickled as, by NumPy 1 and 2."""
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")
    builders: Any = (np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0])
    return [
        *[(f, f"{module}.{f.__name__}") for f in builders for module in modules],
        np.ndarray,
        np.dtype,
        *[getattr(np.dtypes, name) for name in np.dtypes.__all__],
    ]


def _allowing(extra: list[Any]) -> torch.serialization.safe_globals:
    """A context in which the restricted loader also accepts NumPy's types, and `extra`."""
    # The context manager forgets its names on exit, even those that were allowed before.
    before = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals(
        [item for item in (*_numpy_globals(), *extra) if item not in before]
    )


def _foreign_globals(path: Path) -> tuple[str, ...]:
    """The classes and functions in a file that the restricted loader would refuse."""
    try:
        with _allowing([]):
            return tuple(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)))
    except Exception:  # Damaged, or pickled in a newer way. Loading will tell which.
        return ()


def _legacy_globals(path: Path) -> tuple[str, ...]:
    """`_foreign_globals` for the format before PyTorch 1.6, which is five pickles in a row."""
    try:
        with path.open("rb") as file:
            ops = [(op.name, arg) for _ in range(5) for op, arg, _ in pickletools.genops(file)]
    except (ValueError, OverflowError, MemoryError):
        raise damaged(path) from None
    if ("LONG1", torch.serialization.MAGIC_NUMBER) not in ops[:3]:
        raise damaged(path)
    names = {str(arg).replace(" ", ".") for op, arg in ops if op == "GLOBAL"}
    return tuple(sorted(name for name in names if not name.startswith(_LEGACY_OWN)))


def _load(path: Path, stand_ins: list[Any]) -> Any:
    with _allowing(stand_ins), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True)
