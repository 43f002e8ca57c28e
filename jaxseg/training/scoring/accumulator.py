"""The scores of one validation, added up batch by batch.

A batch may run in several parts, to fit in memory. Each part gives its loss, and either the counts
of `metrics.counts` or, for a model that gives images, its squared errors. These are pooled into one
row of the run's history.
"""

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
    """Collects the results of one validation.

    Attributes:
        parts: For each part of each batch: what `Trainer.validate` gave, its number of examples,
            and its number of pixels.
    """

    def __init__(self, scoring: Scoring) -> None:
        self.parts: list[tuple[Result, float, float]] = []
        self._scoring = scoring
        self._gains = iter(scoring.gains)
        self._extremes: list[float] = []  # The least and the greatest value of each target image.
        self._errors: list[float] = []  # Each part's mean squared error, in the targets' units.

    def add(
        self, results: Sequence[Result], labels: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        """Add one batch: its parts' results, its labels or target images, and any weight map."""
        pixels = float(labels.size if weights is None else weights.sum(dtype=np.float64))
        self.parts += [
            (part, len(labels) / len(results), pixels / len(results)) for part in results
        ]
        if "mse" not in results[0]:
            return
        gains = next(self._gains, np.ones(1))
        divisors = np.where(gains, gains, 1) ** 2
        self._errors += [np.mean(part["mse"] / divisors) for part in results]
        if pixels:
            counted = labels
            if weights is not None:
                counted = labels.reshape(weights.size, -1)[weights.ravel() > 0]
            self._extremes += [float(counted.min()), float(counted.max())]

    def row(self, label_type: np.dtype) -> dict[str, Any]:
        """Return the scores, for the run's history. One that is not defined is None.

        If the model predicts a single class everywhere, "only_class" says which.
        """
        results, examples, _ = zip(*self.parts, strict=True)
        row = {"validation_loss": np.average([part["loss"] for part in results], weights=examples)}
        only = None
        if self._errors:
            type_range = metrics.DataRange.of(label_type, np.array(self._extremes))
            peak = self._scoring.data_range or type_range.size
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
        unnamed = metrics.psnr(self._pooled(errors), np.ptp(self._extremes))
        for old in earlier:
            if old.get("psnr") is None:
                continue
            if "data_range" in old:
                old["psnr"] += float(20 * np.log10(row["data_range"] / old["data_range"]))
            else:
                old["psnr"] += row["psnr"] - unnamed
            old["data_range"] = row["data_range"]

    def _pooled(self, errors: Sequence[float]) -> float:
        """Average the parts' errors, weighted by their pixels."""
        pixels = [count for _, _, count in self.parts]
        return np.dot(errors, pixels) / (sum(pixels) or 1)
