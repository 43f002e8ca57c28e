"""When a run validates and writes a checkpoint, and when it stops."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jaxseg.errors import JaxsegError
from jaxseg.training.runs.checkpoint import Progress
from jaxseg.training.runs.run_folder import METRICS


@dataclass(frozen=True)
class Schedule:
    """When to validate and when to stop. `jaxseg.fit` describes each."""

    steps: int | None = None
    epochs: int | None = None
    every: int | None = None
    monitor: str = "dice"
    patience: int | None = None

    def __post_init__(self) -> None:
        if self.monitor not in (*METRICS, "psnr", "loss"):
            names = ", ".join(METRICS)
            raise JaxsegError(f"Cannot monitor {self.monitor!r}. Use {names}, psnr or loss.")
        for name in ("steps", "epochs", "every", "patience"):
            if (value := getattr(self, name)) is not None and not value >= 1:
                raise JaxsegError(f"{name} must be at least 1, not {value}.")

    def score(self, row: dict[str, Any]) -> float:
        """A validation's score, where higher is better.

        A model that predicts only one class is worse than any other.
        """
        value = row["validation_loss" if self.monitor == "loss" else self.monitor]
        if value is None:
            return -math.inf
        return -value if self.monitor == "loss" else value - ("only_class" in row)

    def for_labels(self, compares_images: bool) -> "Schedule":
        """This schedule for labels that are images, or classes. For images, the default is PSNR."""
        if compares_images and self.monitor == "dice":
            return replace(self, monitor="psnr")
        if self.monitor != "loss" and compares_images != (self.monitor == "psnr"):
            kind = "images: use psnr" if compares_images else "classes: use dice"
            raise JaxsegError(
                f"Cannot monitor {self.monitor}, since the model gives {kind} or loss."
            )
        return self

    def is_due(self, progress: Progress, has_new_epoch: bool) -> bool:
        """Whether it is time to validate and to write a checkpoint."""
        return progress.step % self.every == 0 if self.every else has_new_epoch

    def is_over(self, progress: Progress) -> bool:
        """Whether the run has had all its steps, or all its epochs."""
        epoch, _ = progress.positions[0]
        return progress.step >= (self.steps or math.inf) or epoch >= (self.epochs or math.inf)

    def is_exceeded(self, progress: Progress) -> bool:
        """Whether a run that is to be resumed is already longer than this."""
        is_past_epochs = tuple(progress.positions[0]) > (self.epochs or math.inf, 0)
        return is_past_epochs or progress.step > (self.steps or math.inf)

    def has_stalled(self, progress: Progress) -> bool:
        """Whether `patience` validations have passed since the best one."""
        best = progress.best_step or 0
        since = sum(row["step"] > best for row in progress.validations)
        return since >= (self.patience or math.inf)

    def total_steps(self, batches: int | None) -> int | None:
        """How long the run will be, given how many batches an epoch has, if either is known."""
        limits = [self.steps, batches and self.epochs and batches * self.epochs]
        return min((limit for limit in limits if limit), default=None)
