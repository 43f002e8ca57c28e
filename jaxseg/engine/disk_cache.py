"""Programs on disk, so that a restarted script neither traces nor compiles them again.

JAX's own cache saves the compiling. It is keyed by the lowered program, so that is stored beside
it, as `jax.export` writes it, under a digest of all that decides it.
"""

import json
import os
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jaxseg._utils import private_jax
from jaxseg._utils.atomic import atomic
from jaxseg._utils.digests import digest, stamp_digest
from jaxseg._utils.environment import default_cache
from jaxseg.errors import JaxsegError

_FOLDER = "jax_compilation_cache_dir"
_SWITCH = "jax_enable_compilation_cache"
_LEAST_TIME = "jax_persistent_cache_min_compile_time_secs"
# The most that the default folder may hold. The files that were written first go first.
_MOST_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Entry:
    """Some lowered programs, and what their owner learnt while it traced them."""

    programs: Sequence[jax.export.Exported]
    notes: Any


def folder() -> Path | None:
    """That of JAX's cache, if it is on and on this machine's disk."""
    name = jax.config.values[_FOLDER]
    is_on = name and jax.config.values[_SWITCH] and "://" not in name
    return Path(name) if is_on and jax.process_count() == 1 else None


@contextmanager
def in_use() -> Iterator[None]:
    """Keep what is compiled inside in the default folder, unless the user has set JAX's cache."""
    if jax.config.values[_FOLDER] is not None or not jax.config.values[_SWITCH]:
        yield
        return
    own = default_cache() / "spatial-parallel"
    least_time = jax.config.values[_LEAST_TIME]
    with suppress(OSError):
        own.mkdir(parents=True, exist_ok=True)
    if not os.access(own, os.W_OK):
        yield
        return
    # On a full disk the cache only stops saving time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    _configure(str(own), 0)
    try:
        yield
    finally:
        _configure(None, least_time)
        _trim(own)


def _configure(name: str | None, least_time: float) -> None:
    jax.config.update(_FOLDER, name)
    jax.config.update(_LEAST_TIME, least_time)
    private_jax.reopen_cache()


def _trim(own: Path) -> None:
    with suppress(OSError):  # Another process may be trimming too.
        total = 0
        for path in sorted(own.iterdir(), key=lambda path: -path.stat().st_mtime):
            total += path.stat().st_size
            if total > _MOST_BYTES:
                path.unlink()


def path_for(facts: object) -> Path | None:
    """Where a program is kept, given all that decides it but for this process's software."""
    if (home := folder()) is None:
        return None
    software = _source_digest(), jax.__version__, jaxlib.__version__, os.environ.get("XLA_FLAGS")
    return home / f"jaxseg-{digest(repr((facts, software, sorted(jax.config.values.items()))))}"


def load(path: Path) -> Entry | None:
    """What `store` was given, unless the file is missing or its checksums show damage."""
    try:
        with zipfile.ZipFile(path) as archive:
            notes, *programs = [archive.read(name) for name in archive.namelist()]
        return Entry(
            [jax.export.deserialize(bytearray(data)) for data in programs], json.loads(notes)
        )
    except Exception:  # A damaged file may fail in any way. It is then made again.
        return None


def store(path: Path, entry: Entry) -> None:
    # A cache that cannot be written only stops saving time.
    with (
        suppress(OSError, JaxsegError),
        atomic(path, overwrite=True) as temporary,
        zipfile.ZipFile(temporary, "w") as archive,
    ):
        archive.writestr("notes.json", json.dumps(entry.notes))
        for number, program in enumerate(entry.programs):
            archive.writestr(f"{number}.exported", program.serialize())


@cache
def _source_digest() -> str:
    """In a checkout, the converters lie outside the package's own folder."""
    specs = [find_spec(name) for name in ("jaxseg", "jaxseg.converters")]
    homes = [Path(home) for spec in specs if spec for home in spec.submodule_search_locations or ()]
    return stamp_digest(sorted({path for home in homes for path in home.rglob("*.py")}))
