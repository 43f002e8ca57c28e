"""The scores of one validation, added up batch by batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxseg.training.scoring import metrics

Result = dict[str, np.ndarray]


@dataclass(frozen=True)
class Scoring:
    """What the batches themselves do not say about their scores.

    Attributes:
        include_background: Class 0 is a class like any other.
        data_range: The peak of PSNR. Default: from the type of the targets.
        gains: For each batch, how far its channels move for one unit of the targets' files.
    """

    include_background: bool = False
    data_range: float | None = None
    gains: Sequence[np.ndarray] = ()


class MetricAccumulator:
    """`parts` has what `Trainer.validate` gave for each part, with its examples and its pixels."""

    def __init__(self, scoring: Scoring) -> None:
        self.parts: list[tuple[Result, float, float]] = []
        self._scoring = scoring
        self._gains = iter(scoring.gains)
        self._ends: list[float] = []  # The least and the greatest value of each target image.
        self._errors: list[float] = []  # Each part's mean squared error, in the targets' units.

    def add(
        self, results: Sequence[Result], labels: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        pixels = float(labels.size if weights is None else weights.sum(dtype=np.float64))
        self.parts += [
            (part, len(labels) / len(results), pixels / len(results)) for part in results
        ]
        if "mse" not in results[0]:
            return
        gains = next(self._gains, np.ones(1))
        self._errors += [np.mean(p["mse"] / np.where(gains, gains, 1) ** 2) for p in results]
        if pixels:
            counted = (
                labels if weights is None else labels.reshape(weights.size, -1)[weights.ravel() > 0]
            )
            self._ends += [float(counted.min()), float(counted.max())]

    def row(self, label_type: np.dtype) -> dict[str, Any]:
        """A score that is not defined is None. "only_class" is there if no other is predicted."""
        results, examples, _ = zip(*self.parts, strict=True)
        row = {"validation_loss": np.average([part["loss"] for part in results], weights=examples)}
        only = None
        if self._errors:
            own_range = metrics.DataRange.of(label_type, np.array(self._ends))
            peak = self._scoring.data_range or own_range.size
            row |= {"psnr": metrics.psnr(self._pooled(self._errors), peak), "data_range": peak}
        else:
            counts = np.array([part["counts"] for part in results], np.float64).sum(axis=0)
            row |= metrics.scores(counts, self._scoring.include_background)
            row |= {
                f"dice_{number}": dice for number, dice in enumerate(metrics.class_dice(counts))
            }
            only = metrics.only_class(counts)
        plain = metrics.plain(row)
        return plain if only is None else plain | {"only_class": only}

    def rescale(self, earlier: Sequence[dict[str, Any]], row: dict[str, Any]) -> None:
        """Give a resumed run's PSNRs the present range, so that the best of them stays the best."""
        if row.get("psnr") is None:
            return
        # Rows that name no range are in the network's units, over the range of the targets' values.
        errors = [part["mse"].mean() for part, _, _ in self.parts]
        unnamed = metrics.psnr(self._pooled(errors), np.ptp(self._ends))
        for old in earlier:
            if old.get("psnr") is None:
                continue
            if "data_range" in old:
                old["psnr"] += float(20 * np.log10(row["data_range"] / old["data_range"]))
            else:
                old["psnr"] += row["psnr"] - unnamed
            old["data_range"] = row["data_range"]

    def _pooled(self, errors: Sequence[float]) -> float:
        pixels = [count for _, _, count in self.parts]
        return np.dot(errors, pixels) / (sum(pixels) or 1)
