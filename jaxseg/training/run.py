"""A run's folder: its checkpoints, its model, `metrics.csv` and `loss.png`."""

import csv
import os
import shutil
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxseg import store
from jaxseg.atomic import atomic
from jaxseg.errors import JaxsegError
from jaxseg.models.base import Model
from jaxseg.sharding.hosts import everyones
from jaxseg.training.checkpoint import Checkpoints, Progress
from jaxseg.training.network import Network, Tensors
from jaxseg.training.step import State

METRICS = ("dice", "iou", "foreground_accuracy")
_COLUMNS = ("step", "loss", "validation_loss", *METRICS)
_OURS = ("checkpoints", store.RUN_MODEL, "metrics.csv", "loss.png")


class Run:
    """On many hosts, every process makes the same calls and the first one writes."""

    def __init__(
        self, folder: str | os.PathLike[str], settings: dict[str, Any], overwrite: bool = False
    ) -> None:
        self.folder, self._overwrite = Path(folder), overwrite
        self.checkpoints = Checkpoints(self.folder / "checkpoints", settings)

    @staticmethod
    def check(folder: Path, overwrite: bool) -> None:
        """Refuse a folder in which a run would replace files that no run has made."""
        if folder.exists() and not folder.is_dir():
            raise JaxsegError(f"{folder} is a file. Name a folder for the run.")
        is_run = (folder / "checkpoints" / ".jaxseg").exists()
        taken = [name for name in _OURS[1:] if (folder / name).exists()]
        if taken and not (is_run or overwrite):
            raise JaxsegError(
                f"{folder / taken[0]} already exists, and is not from a run that can resume. "
                "Choose another folder, or replace it with --overwrite (in Python, overwrite=True)."
            )

    def open(self, shapes: State) -> tuple[State, Progress] | None:
        """Make the folder ready, and give what to resume from."""
        if jax.process_index() == 0:
            self._prepare()
        everyones(0)  # The others must not read what the first is about to remove.
        found = self.checkpoints.restore(shapes)
        if len(set(everyones(found[1].step if found else 0))) > 1:
            raise JaxsegError(
                f"The hosts see different checkpoints in {self.folder}. To resume, put the run on "
                "a shared disk, or copy the first host's folder to the others."
            )
        return found

    def _prepare(self) -> None:
        self.check(self.folder, self._overwrite)
        stale = [p for f in (self.folder, self.checkpoints.folder) for p in f.glob(_PARTIAL)]
        if self._overwrite:
            stale += [*self.checkpoints.paths()[::-1], *(self.folder / n for n in _OURS[1:])]
        for path in stale:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self.checkpoints.folder.mkdir(parents=True, exist_ok=True)
        (self.checkpoints.folder / ".jaxseg").touch()

    def save(self, state: State, progress: Progress) -> None:
        if jax.process_index() == 0:
            self.checkpoints.save(state, progress)

    def publish(self, network: Network, tensors: Tensors | None, progress: Progress) -> None:
        """Write the metrics and their plot, and the model if there are tensors for it."""
        if jax.process_index():
            return
        if tensors is not None and isinstance(network.model, Model):
            model = nnx.clone(network.model)
            network.write(tensors, model)
            store.save(model, self.folder / store.RUN_MODEL, overwrite=True)
        with atomic(self.folder / "metrics.csv", overwrite=True) as path:
            _write_table(path, history(progress))
        with atomic(self.folder / "loss.png", overwrite=True) as path:
            _plot(path, progress)


_PARTIAL = ".jaxseg-partial-*"


def history(progress: Progress) -> list[dict[str, Any]]:
    """A row for each step. Those that ended in a validation have its results too."""
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(progress.losses, 1)]
    for validation in progress.validations:
        rows[validation["step"] - 1] |= validation
    return rows


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, _COLUMNS)
        table.writeheader()
        table.writerows(rows)


def _plot(path: Path, progress: Progress) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    axes.plot(range(1, progress.step + 1), progress.losses, linewidth=1, label="training loss")
    steps = [row["step"] for row in progress.validations]
    for name, label in [("validation_loss", "validation loss"), ("dice", "validation Dice")]:
        values = [row[name] for row in progress.validations]
        if any(value is not None for value in values):
            axes.plot(steps, values, ".-", label=label)
    axes.set_xlabel("step")
    axes.legend()
    figure.savefig(path)
