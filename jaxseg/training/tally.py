"""The scores of one validation, added up batch by batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxseg.training import metrics

Result = dict[str, np.ndarray]


class Tally:
    """`parts` has what `Trainer.validate` gave for each part, with its examples and its pixels."""

    def __init__(self) -> None:
        self.parts: list[tuple[Result, float, float]] = []
        self._ends: list[float] = []  # The least and the greatest value of each target image.

    def add(
        self, results: Sequence[Result], labels: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        pixels = float(labels.size if weights is None else weights.sum(dtype=np.float64))
        self.parts += [
            (part, len(labels) / len(results), pixels / len(results)) for part in results
        ]
        if "mse" in results[0] and pixels:
            counted = (
                labels if weights is None else labels.reshape(weights.size, -1)[weights.ravel() > 0]
            )
            self._ends += [float(counted.min()), float(counted.max())]

    def row(self) -> dict[str, Any]:
        """A score that is not defined is None. "only_class" is there if no other is predicted."""
        results, examples, pixels = zip(*self.parts, strict=True)
        row = {"validation_loss": np.average([part["loss"] for part in results], weights=examples)}
        only = None
        if "mse" in results[0]:
            squared = np.dot([part["mse"] for part in results], pixels) / (sum(pixels) or 1)
            row["psnr"] = metrics.psnr(squared, np.ptp(self._ends or [0]))
        else:
            counts = np.array([part["counts"] for part in results], np.float64).sum(axis=0)
            row |= metrics.scores(counts)
            row |= {
                f"dice_{number}": dice for number, dice in enumerate(metrics.class_dice(counts))
            }
            only = metrics.only_class(counts)
        plain = metrics.plain(row)
        return plain if only is None else plain | {"only_class": only}
