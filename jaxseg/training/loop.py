"""The training loop: steps, validation, early stopping, checkpoints and progress."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxseg.errors import JaxsegError, notice
from jaxseg.inference.budget import explaining_exhaustion
from jaxseg.training import metrics
from jaxseg.training.batches import Batch, Source
from jaxseg.training.checkpoint import Progress
from jaxseg.training.run import METRICS, Run, history
from jaxseg.training.trainer import ADVICE, Trainer

# A source of batches, and the groups that it updates. None is all of them.
Feed = tuple[Source, tuple[int, ...] | None]


@dataclass(frozen=True)
class Schedule:
    """When to validate and when to stop. `jaxseg.fit` describes each."""

    steps: int | None = None
    epochs: int | None = None
    every: int | None = None
    monitor: str = "dice"
    patience: int | None = None

    def __post_init__(self) -> None:
        if self.monitor not in (*METRICS, "loss"):
            raise JaxsegError(f"Cannot monitor {self.monitor!r}. Use {', '.join(METRICS)} or loss.")
        for name in ("steps", "epochs", "every", "patience"):
            if (value := getattr(self, name)) is not None and not value >= 1:
                raise JaxsegError(f"{name} must be at least 1, not {value}.")

    def score(self, row: dict[str, Any]) -> float:
        """Higher is better."""
        value = row["validation_loss" if self.monitor == "loss" else self.monitor]
        return -math.inf if value is None else -value if self.monitor == "loss" else value


class Loop:
    """Trains the trainer's model in place. Epochs are passes over the first feed."""

    def __init__(
        self,
        trainer: Trainer,
        feeds: Sequence[Feed],
        validation: Source | None,
        schedule: Schedule,
        run: Run | None,
    ) -> None:
        if schedule.patience and validation is None:
            raise JaxsegError("Early stopping needs validation data. Give some, or no patience.")
        self.trainer, self.feeds, self.validation = trainer, feeds, validation
        self.schedule, self.run = schedule, run
        self.progress = Progress([(0, 0)] * len(feeds))

    def __call__(self) -> list[dict[str, Any]]:
        network, state = self.trainer.network, None
        if self.run and (found := self.run.open(self.trainer.spread.shapes)):
            state, self.progress = found
            notice(f"Resuming {self.run.folder} after step {self.progress.step}.")
        with explaining_exhaustion(f"Give a smaller --memory, which recomputes more. {ADVICE}"):
            self.trainer.start(state)
            try:
                with _bar(self._total(), self.progress.step) as advance:
                    self._steps(advance)
            except KeyboardInterrupt:
                # A step that was cut short has given its buffers away.
                held = jax.tree.leaves(self.trainer.state)
                if jax.process_count() == 1 and not any(array.is_deleted() for array in held):
                    network.write(self.trainer.tensors(), network.model)
                raise
        tensors = self.progress.best or self.trainer.tensors()
        network.write(tensors, network.model)
        if self.run:
            self.run.publish(network, tensors, self.progress)
        return history(self.progress)

    def _steps(self, advance: Callable[[float], None]) -> None:
        progress, every = self.progress, self.schedule.every
        if self._is_over(progress.step, progress.positions[0][0]) or self._has_stalled():
            return
        starts = zip(self.feeds, progress.positions, strict=True)
        stream = zip(*(source.endless(start) for (source, _), start in starts), strict=False)
        ahead = next(stream, None)
        if ahead is None and not progress.step:
            raise JaxsegError("There are no batches to train on.")
        while ahead:
            positions, batches = zip(*ahead, strict=True)
            results = [
                self.trainer.train(x, labels, active)
                for (x, labels), (_, active) in zip(batches, self.feeds, strict=True)
            ]
            # The next batch is read while the devices work.
            is_last = progress.step + 1 == self.schedule.steps
            ahead = None if is_last else next(stream, None)
            progress.losses.append(self._loss(jax.device_get(results), batches))
            taken = [(epoch, index + 1) for epoch, index in positions]
            progress.positions = [position for position, _ in ahead] if ahead else taken
            advance(progress.losses[-1])

            epoch = progress.positions[0][0]
            is_over = not ahead or self._is_over(progress.step, epoch)
            is_due = progress.step % every == 0 if every else epoch > positions[0][0]
            if is_over or is_due:
                self._pause(is_over)
            if is_over or self._has_stalled():
                break
        if progress.step < (self.schedule.steps or 0) and not ahead:
            notice(f"The batches ran out after {progress.step} of {self.schedule.steps} steps.")

    def _loss(self, results: Sequence[Any], batches: Sequence[Batch]) -> float:
        for result, batch in zip(results, batches, strict=True):
            if result["failed"]:
                step = self.progress.step + 1
                raise self._stop("The loss or its gradient", step, self._cause(*batch))
        return float(results[0]["loss"])

    def _stop(self, what: str, step: int, cause: str) -> JaxsegError:
        kept = self.run.checkpoints.paths() if self.run else []
        return JaxsegError(
            f"{what} is not finite at step {step}, so training has stopped. {cause}"
            + (f" The last good checkpoint is {kept[0]}." if kept else "")
        )

    def _cause(self, x: np.ndarray, labels: np.ndarray) -> str:
        if not (np.isfinite(x).all() and np.isfinite(labels).all()):
            return "The batch holds NaN or infinite values."
        outputs = self.trainer.network.outputs
        if labels.max() >= (classes := max(outputs, 2) if labels.shape[-1] == 1 else 2):
            return (
                f"The batch holds the label {labels.max():g}, and the model's classes are 0 to "
                f"{classes - 1}. Map it to one, or pass ignore={labels.max():g}."
            )
        is_half = self.trainer.options.precision == "float16"
        return "Lower the learning rate" + (", or use bfloat16." if is_half else ".")

    def _pause(self, is_over: bool) -> None:
        """Validate, report and write a checkpoint."""
        progress, trainer = self.progress, self.trainer
        row = self._validate(self.validation) if self.validation else {}
        if row:
            scores = [self.schedule.score(earlier) for earlier in progress.validations]
            if self.schedule.score(row) > max(scores, default=-math.inf):
                progress.best_step, progress.best = progress.step, trainer.tensors()
            progress.validations.append(row)
        is_best = progress.best_step == progress.step
        if (row or self.run) and jax.process_index() == 0:
            shown = {"loss": progress.losses[-1], **row}
            figures = [f"{k} {v:.4f}" for k, v in shown.items() if k != "step" and v is not None]
            line = f"Step {progress.step}: {', '.join(figures)}".replace("_", " ")
            print(line + " (best)" * is_best, file=sys.stderr, flush=True)
        if self.run:
            state = trainer.spread.fetch(trainer.state)
            if not all(np.isfinite(state["model"][n]).all() for n in trainer.network.parameters):
                raise self._stop("A parameter", progress.step, "Lower the learning rate.")
            self.run.save(state, progress)
            if not is_over:
                tensors = state["model"] if is_best or not progress.best else None
                self.run.publish(trainer.network, tensors, progress)

    def _validate(self, source: Source) -> dict[str, Any]:
        found = []
        for x, labels in source.one_pass():
            results = self.trainer.validate(x, labels)
            if not all(np.isfinite(part["loss"]) for part in results):
                raise self._stop("The validation loss", self.progress.step, self._cause(x, labels))
            found += [(len(x) / len(results), part) for part in results]
        if not found:
            raise JaxsegError("There are no validation batches. Give a list or a loader of them.")
        sizes, parts = zip(*found, strict=True)
        scores = metrics.scores(np.sum([part["counts"] for part in parts], 0, np.float64))
        scores["validation_loss"] = np.average([part["loss"] for part in parts], weights=sizes)
        row = {name: scores[name] for name in ("validation_loss", *METRICS)}
        finite = {name: float(value) if np.isfinite(value) else None for name, value in row.items()}
        return {"step": self.progress.step, **finite}

    def _is_over(self, step: int, epoch: int) -> bool:
        steps, epochs = self.schedule.steps, self.schedule.epochs
        return step >= (steps or math.inf) or epoch >= (epochs or math.inf)

    def _has_stalled(self) -> bool:
        best, patience = self.progress.best_step or 0, self.schedule.patience
        if not patience or sum(row["step"] > best for row in self.progress.validations) < patience:
            return False
        notice(f"Stopping early: {self.schedule.monitor} has not improved since step {best}.")
        return True

    def _total(self) -> int | None:
        length, epochs = self.feeds[0][0].length(), self.schedule.epochs
        limits = [self.schedule.steps, length and epochs and length * epochs]
        return min((limit for limit in limits if limit), default=None)


@contextmanager
def _bar(total: int | None, done: int) -> Iterator[Callable[[float], None]]:
    """On a terminal, a bar with the latest loss."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal or jax.process_index() > 0,
    ) as bar:
        task = bar.add_task("Compiling", total=total, completed=done)
        yield lambda loss: bar.update(task, advance=1, description=f"Loss {loss:.4f}")
