"""A run's checkpoints: `checkpoints/step-N/`, with `progress.json` and Orbax `arrays`.

Arrays are stored whole, so any mesh can resume. A checkpoint is written under a temporary name and
then renamed, and the one before it is kept. docs/training.md describes the format.
"""

import errno
import itertools
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxseg import store
from jaxseg._utils import private_orbax
from jaxseg._utils.atomic import atomic
from jaxseg._utils.config import read_config
from jaxseg.engine.problem import Tensors
from jaxseg.errors import JaxsegError, notice
from jaxseg.recipe import Recipe
from jaxseg.training.state import TrainState

FORMAT = "jaxseg-checkpoint"
VERSION = 1
_KEPT = 2
# Settings that are not simply compared.
RECIPE = "the recipe"
BATCHES = "the batches"
NETWORK = "the network"
# These change the result a little, but are how a run that ran out of memory or range is saved.
_MAY_CHANGE = ("--precision", "--accumulate")


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        positions: For each source of batches, the position of the next one.
        losses: The training loss of each step.
        rates: The learning rate of each, where it is known.
        validations: A row for each, with its "step".
        best: The tensors at the best validation so far, which was at `best_step`.
        fingerprint: For a run of `fit`, the digests of its call.
    """

    positions: list[Any]
    losses: list[float] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)
    best_step: int | None = None
    best: Tensors | None = None
    rates: list[float | None] = field(default_factory=list)
    fingerprint: dict[str, Any] | None = None

    @property
    def step(self) -> int:
        return len(self.losses)


class _Damaged(Exception):
    pass


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints in `folder`, of a run that is defined by `settings`."""

    folder: Path
    settings: dict[str, Any]

    def paths(self) -> list[Path]:
        """Newest first."""
        # A folder that cannot be listed must raise. `glob` would make it look like a new run's.
        try:
            paths = [p for p in self.folder.iterdir() if re.fullmatch(r"step-\d+", p.name)]
        except FileNotFoundError:
            return []
        return sorted(paths, key=lambda path: -int(path.name[5:]))

    def save(self, state: TrainState, progress: Progress, alone: bool = False) -> None:
        """`alone`, every other checkpoint is removed once this one is whole."""
        sets = _sets(state, progress.best, np.array(progress.losses, np.float64))
        record = {
            "format": FORMAT,
            "version": VERSION,
            "step": progress.step,
            "settings": self.settings,
            **{k: v for k, v in vars(progress).items() if k not in ("losses", "best")},
            "arrays": {
                key: {name: [array.shape, store.checksum(array)] for name, array in arrays.items()}
                for key, arrays in sets.items()
            },
        }
        target = self.folder / f"step-{progress.step:08}"
        with atomic(target, overwrite=True) as path:
            path.mkdir()
            private_orbax.write_arrays(path / "arrays", sets)
            (path / "progress.json").write_text(json.dumps(record), encoding="utf-8")
        others = [path for path in self.paths() if path != target]
        for old in others[0 if alone else _KEPT - 1 :]:
            shutil.rmtree(old)

    def restore(self, shapes: TrainState) -> tuple[TrainState, Progress] | None:
        """The newest sound checkpoint, for a state of these shapes. None if the run is new."""
        paths = self.paths()
        for number, path in enumerate(paths):
            try:
                restored = self._read(path, shapes)
            except (_Damaged, OSError) as error:
                if isinstance(error, OSError) or _is_the_disks_fault(error):
                    raise JaxsegError(
                        f"Cannot read the checkpoint {path} ({str(error)[:400]}). It may be sound, "
                        "so it is left as it is. Try again, or move it out of the folder to resume "
                        "from the one before."
                    ) from error
                notice(f"The checkpoint {path} is damaged ({str(error)[:200]}).")
                continue
            for damaged in paths[:number] if jax.process_index() == 0 else ():
                _set_aside(damaged)
            return restored
        if paths:
            raise JaxsegError(f"No checkpoint in {self.folder} can be read. {AGAIN}")
        return None

    def _read(self, path: Path, shapes: TrainState) -> tuple[TrainState, Progress]:
        try:
            record = read_config(path / "progress.json")
        except JaxsegError as error:
            raise _Damaged(error) from error
        try:
            if record["format"] != FORMAT or record["version"] > VERSION:
                raise JaxsegError(f"{path} is in a newer format than {VERSION}. Upgrade jaxseg.")
            best = None if record["best_step"] is None else shapes.model
            blanks = _sets(shapes, best, jax.ShapeDtypeStruct((record["step"],), np.float64))
            self._check(record, blanks)
            sets = {key: _arrays(path, key, blanks[key], record["arrays"][key]) for key in blanks}
            losses = sets["history"]["losses"].tolist()
            kept = {name: record[name] for name in ("validations", "best_step")}
            kept["fingerprint"] = record.get("fingerprint")
            kept["rates"] = record.get("rates", [None] * len(losses))
            progress = Progress(record["positions"], losses, **kept, best=sets.get("best"))
        except JaxsegError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise _Damaged(error) from error
        return jax.tree.unflatten(jax.tree.structure(shapes), sets["state"].values()), progress

    def _check(self, record: dict[str, Any], blanks: dict[str, Tensors]) -> None:
        """Refuse to carry on another run."""
        before = record["settings"]
        now = json.loads(json.dumps(self.settings))
        # A setting that an earlier release did not record cannot be compared.
        shared = [name for name in before if name in now]
        if record.get("fingerprint"):
            # That compares the code itself. A UNet with a new head has other arguments once loaded.
            shared.remove(NETWORK)
        changed = [n for n in shared if not _is_same(n, before[n], now[n], record["step"])]
        if set(changed) - set(_MAY_CHANGE):
            changed = [name for name in changed if name not in _MAY_CHANGE]
            raise another_run(self.folder.parent, changed)
        for name in changed:
            notice(f"The run goes on with {name} {now[name]}, where it had {before[name]}.")
        stored = {name: tuple(shape) for name, (shape, _) in record["arrays"]["state"].items()}
        wanted = {name: blank.shape for name, blank in blanks["state"].items()}
        if odd := sorted(stored.items() ^ wanted.items()):
            raise JaxsegError(
                f"{self.folder.parent} holds a run of another model or optimiser: they differ in "
                f"{odd[0][0]}. {AGAIN}"
            )


AGAIN = "Choose another folder, or start again with --overwrite (in Python, overwrite=True)."


def another_run(folder: Path, changed: Sequence[str]) -> JaxsegError:
    return JaxsegError(f"{folder} holds a run that differs in {', '.join(changed)}. {AGAIN}")


def _is_the_disks_fault(error: Exception) -> bool:
    """TensorStore has one type of error, which quotes the system's if there was one."""
    codes = errno.errorcode.keys() - {errno.ENOENT}
    return any(os.strerror(code) in str(error) for code in codes)


def _set_aside(path: Path) -> None:
    """A failing disk can look like damage. Under this name, no later save replaces or prunes it."""
    names = (path.with_name(f"damaged-{number}-{path.name}") for number in itertools.count(1))
    aside = path.rename(next(name for name in names if not name.exists()))
    notice(f"It is kept as {aside}.")


def _is_same(name: str, before: Any, now: Any, step: int) -> bool:
    if name == RECIPE:  # Later releases add fields, which are at their defaults in an old recipe.
        return Recipe.from_json(before) == Recipe.from_json(now)
    if name == BATCHES:  # Only the ones that have been used: a bad one further on may be corrected.
        return all(
            old[:step] == new[: min(step, len(old))] for old, new in zip(before, now, strict=False)
        )
    return bool(before == now)


def _sets(state: TrainState, best: Tensors | None, losses: Any) -> dict[str, dict[str, Any]]:
    """The arrays that a checkpoint holds, or their shapes, by set and by name."""
    named = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
    return {"state": named, "history": {"losses": losses}, **({"best": best} if best else {})}


def _arrays(path: Path, key: str, shapes: Tensors, listed: dict[str, Any]) -> dict[str, Any]:
    blanks = {n: np.broadcast_to(np.zeros((), s.dtype), s.shape) for n, s in shapes.items()}
    arrays = private_orbax.read_arrays(path / "arrays", key, blanks)
    for name, array in arrays.items():
        if store.checksum(array) != listed[name][1]:
            raise _Damaged(f"{name} does not match its checksum")
    return arrays
