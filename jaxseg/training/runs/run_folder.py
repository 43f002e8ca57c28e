"""A run's folder: its checkpoints, its model, `metrics.csv`, `loss.png` and `split.json`."""

import csv
import json
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxseg import store
from jaxseg._utils.atomic import all_or_none, atomic, explaining_full_disk, locked, remove
from jaxseg.engine.problem import Tensors
from jaxseg.errors import JaxsegError
from jaxseg.models.base import Model
from jaxseg.models.edits import first_edit
from jaxseg.sharding.multihost import from_each_process, hosts_differ
from jaxseg.training.network import TrainableModel
from jaxseg.training.runs.checkpoint import Checkpoints, Progress
from jaxseg.training.state import TrainState

METRICS = ("dice", "iou", "foreground_accuracy")
_COLUMNS = ("step", "loss", "validation_loss", *METRICS, "learning_rate")
_OURS = (store.RUN_MODEL, "metrics.csv", "loss.png", "split.json")


class Run:
    """On many hosts, every process makes the same calls and the first one writes.

    `split` has the names of the files that are for "training" and for "validation".
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        settings: dict[str, Any],
        overwrite: bool = False,
        split: dict[str, list[str]] | None = None,
    ) -> None:
        self.folder = Path(folder)
        self._split = split
        self._overwrite = overwrite
        self._is_replacing = overwrite  # The checkpoints in the folder are still another run's.
        self.checkpoints = Checkpoints(self.folder / "checkpoints", settings)

    @staticmethod
    def check_folder(folder: Path, overwrite: bool) -> None:
        """Refuse a folder in which a run would replace files that no run has made."""
        if folder.exists() and not folder.is_dir():
            raise JaxsegError(f"{folder} is a file. Name a folder for the run.")
        is_run = (folder / "checkpoints" / ".jaxseg").exists()
        taken = [name for name in _OURS if (folder / name).exists()]
        if taken and not (is_run or overwrite):
            raise JaxsegError(
                f"{folder / taken[0]} already exists, and is not from a run that can resume. "
                "Choose another folder, or replace it with --overwrite (in Python, overwrite=True)."
            )

    def locked(self) -> AbstractContextManager[None]:
        """Keep other runs out of the folder."""
        if jax.process_index():
            return nullcontext()
        self.check_folder(self.folder, self._is_replacing)
        return locked(self.folder, self.folder / ".jaxseg-lock")

    def open(self, shapes: TrainState) -> tuple[TrainState, Progress] | None:
        """Make the folder ready, and give what to resume from."""
        if jax.process_index() == 0:
            for folder in (self.folder, self.checkpoints.folder):
                for half_written in folder.glob(".jaxseg-partial-*"):
                    remove(half_written)
        from_each_process(0)  # The others must not read what the first is about to remove.
        restored = None if self._is_replacing else self.checkpoints.restore(shapes)
        if hosts_differ(restored[1].step if restored else 0):
            raise JaxsegError(
                f"The hosts see different checkpoints in {self.folder}. To resume, put the run on "
                "a shared disk, or copy the first host's folder to the others."
            )
        return restored

    def own_checkpoints(self) -> list[Path]:
        """Newest first, and none of a run that this one is to replace."""
        return [] if self._is_replacing else self.checkpoints.paths()

    def save(self, state: TrainState, progress: Progress) -> None:
        """Write a checkpoint. A run that is replaced keeps its own until this one is whole."""
        if jax.process_index() == 0:
            with explaining_full_disk(self.checkpoints.folder):
                self.checkpoints.folder.mkdir(parents=True, exist_ok=True)
                (self.checkpoints.folder / ".jaxseg").touch()
            self.checkpoints.save(state, progress, alone=self._is_replacing)
        self._is_replacing = False

    def publish(self, network: TrainableModel, tensors: Tensors | None, progress: Progress) -> None:
        """Write the metrics and their plot, and the model if there are tensors for it."""
        if jax.process_index():
            return
        can_store = first_edit(network.model) is None
        with all_or_none():
            if tensors is not None and can_store:
                model = nnx.clone(network.model)
                network.write(tensors, model)
                store.save(model, self.folder / store.RUN_MODEL, overwrite=True)
            with atomic(self.folder / "metrics.csv", overwrite=True) as path:
                _write_table(path, history(progress))
            with atomic(self.folder / "loss.png", overwrite=True) as path:
                _plot(path, progress)
            if self._split:
                with atomic(self.folder / "split.json", overwrite=True) as path:
                    text = json.dumps(self._split, indent=1, ensure_ascii=False)
                    path.write_text(text, encoding="utf-8", errors="backslashreplace")
        # A model folder that is there is the replaced run's, or an earlier state of this model.
        # Beside a module of the user's own, no run has written one, so it is the user's.
        if not can_store and (self._overwrite or isinstance(network.model, Model)):
            remove(self.folder / store.RUN_MODEL)


def history(progress: Progress, start: int = 0) -> list[dict[str, Any]]:
    """A row for each step after `start`. Those that ended in a validation have its results too."""
    rows = []
    for done in range(start, progress.step):
        rate = progress.rates[done]
        known = {} if rate is None else {"learning_rate": rate}
        rows.append({"step": done + 1, "loss": progress.losses[done], **known})
    for validation in progress.validations:
        if validation["step"] > start:
            rows[validation["step"] - start - 1] |= validation
    return rows


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        columns = dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)])
        table = csv.DictWriter(file, list(columns))
        table.writeheader()
        table.writerows(rows)


def _plot(path: Path, progress: Progress) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    axes.plot(range(1, progress.step + 1), progress.losses, linewidth=1, label="training loss")
    steps = [row["step"] for row in progress.validations]
    for name, label in [("validation_loss", "validation loss"), ("dice", "validation Dice")]:
        values = [row.get(name) for row in progress.validations]
        if any(value is not None for value in values):
            axes.plot(steps, np.array(values, float), ".-", label=label)
    axes.set_xlabel("step")
    axes.legend()
    figure.savefig(path)
