"""Programs on disk, so that a later run neither traces nor compiles them again.

The folder holds two kinds of entry. JAX's persistent cache puts machine code there, under a digest
of the lowered program, which saves the compiling. The engine puts the lowered program there, as
`jax.export` writes it, under a digest of the graph, which saves the tracing. Neither is a pickle.

Each file starts with a checksum. One that fails it counts as missing, and is made again.
"""

import hashlib
import io
import json
import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import jaxlib

from jaxseg._utils.atomic import atomic
from jaxseg._utils.digests import digest
from jaxseg._utils.environment import default_cache, is_command_line
from jaxseg.engine.trace_digests import versions
from jaxseg.errors import JaxsegError

# The most that the entries may hold together, unless JAX's own limit is set.
_MOST_BYTES = 4 * 2**30
_PREFIX = "jaxseg-"
# XLA keeps what it learns by tuning a GPU's kernels in this folder, beside JAX's cache.
_TUNING = "xla_gpu_per_fusion_autotune_cache_dir"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class DiskCache:
    """Bytes by key. A cache that cannot be read or written only stops saving time."""

    folder: Path
    limit: int

    def get(self, key: str) -> bytes | None:
        """What `put` was given, unless the file is missing or damaged."""
        path = self._path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        value = data[_CHECKSUM_BYTES:]
        if data[:_CHECKSUM_BYTES] != _checksum(key, value):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: str, value: bytes) -> None:
        """Store a value, and remove the entries that were used longest ago to make room."""
        with suppress(OSError, JaxsegError):
            with atomic(self._path(key), overwrite=True) as temporary:
                temporary.write_bytes(_checksum(key, value) + value)
            self._trim()

    def _path(self, key: str) -> Path:
        return self.folder / f"{_PREFIX}{key}"

    def _trim(self) -> None:
        """The folder may be the user's own, so no other file is counted or removed."""
        paths = [*self.folder.glob(f"{_PREFIX}*"), *self.folder.glob(f"{_TUNING}/*.*")]
        total = 0
        for path in sorted(filter(Path.is_file, paths), key=lambda path: -path.stat().st_mtime_ns):
            total += path.stat().st_size
            if total > self.limit:
                path.unlink()


def _checksum(key: str, value: bytes) -> bytes:
    """It covers the key, so that a sound file under another's name fails too."""
    checksum = hashlib.sha256(key.encode())
    checksum.update(value)
    return checksum.digest()


def open_disk_cache(by_default: bool) -> DiskCache | None:
    """The cache in the folder that JAX has been given, or else in jaxseg's own.

    Args:
        by_default: Whether to use jaxseg's own folder. The command line always does.

    Returns:
        None if there is to be no cache. JAX keeps one in a cloud store by itself.
    """
    settings = jax.config.values
    name = settings["jax_compilation_cache_dir"]
    # Only process 0 writes machine code. On a rerun it would skip its share of the autotuning, for
    # which hosts with homes of their own would wait. A folder that the user names may be shared.
    tunes_together = jax.process_count() > 1 and jax.default_backend() == "gpu"
    if name is None and (by_default or is_command_line()) and not tunes_together:
        name = str(default_cache())
    if not name or "://" in name or not settings["jax_enable_compilation_cache"]:
        return None
    with suppress(OSError):
        Path(name).mkdir(parents=True, exist_ok=True)
    if settings["jax_compilation_cache_dir"] is None and not os.access(name, os.W_OK):
        return None
    limit = settings["jax_compilation_cache_max_size"]
    return DiskCache(Path(name), limit if limit >= 0 else _MOST_BYTES)


@dataclass(frozen=True)
class LoweredProgram:
    """A program as `jax.export` gives it, with its count of halos, which only tracing tells."""

    exported: jax.export.Exported
    halos: dict[str, int]


class StoredPrograms:
    """Lowered programs that belong together, such as a forward and a backward one, by name."""

    def __init__(self, cache: DiskCache, key: str) -> None:
        self._cache = cache
        self._key = key
        self.programs: dict[str, LoweredProgram] = {}
        data = cache.get(key)
        self._is_new = data is None
        if data is None:
            return
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name, halos in json.loads(archive.read("halos.json")).items():
                exported = jax.export.deserialize(bytearray(archive.read(name)))
                self.programs[name] = LoweredProgram(exported, halos)

    def save(self, count: int) -> None:
        """Write them if they are new, and all `count` of them could be exported."""
        if not self._is_new or len(self.programs) < count:
            return
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            halos = {name: program.halos for name, program in self.programs.items()}
            archive.writestr("halos.json", json.dumps(halos))
            for name, program in self.programs.items():
                archive.writestr(name, program.exported.serialize())
        self._cache.put(self._key, data.getvalue())


def software_digest() -> str:
    """A digest of jaxseg's source and of JAX's version and settings, which decide any lowering."""
    settings = repr(sorted(jax.config.values.items()))
    return digest([versions(), jaxlib.__version__, settings, os.environ.get("XLA_FLAGS")])
