"""Which files are held out for validation. It goes by file, so a volume's slices stay together."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxseg._utils.formatting import abbreviate
from jaxseg.errors import JaxsegError
from jaxseg.training.data.pairing import Pair, Pairing, find_pairs


@dataclass(frozen=True)
class Holdout:
    """How to choose the validation set.

    It is the files in `folders`, or else a `fold` as (K, N), or else a fraction `share` of the
    files, chosen by `seed`.
    """

    share: float
    seed: int
    fold: tuple[int, int] | None
    folders: tuple[Path, Path] | None

    @staticmethod
    def of(
        share: float | None, seed: int, fold: str | None, images: Path | None, masks: Path | None
    ) -> "Holdout":
        """Read `--validation`, `--seed`, `--fold` and the two validation folders."""
        if (images is None) != (masks is None):
            raise JaxsegError("Give --validation-images and --validation-masks together.")
        if sum(flag is not None for flag in (share, fold, images)) > 1:
            raise JaxsegError("Give only one of --validation, --fold and --validation-images.")
        return Holdout(
            share=0.2 if share is None else share,
            seed=seed,
            fold=None if fold is None else _parse_fold(fold),
            folders=(images, masks) if images and masks else None,
        )

    def split(
        self, pairs: Sequence[Pair], channel_files: bool, pairing: Pairing
    ) -> tuple[list[Pair], list[Pair]]:
        """Return the pairs to train on, and the pairs to validate on."""
        if self.folders:
            held_out = find_pairs(*self.folders, channel_files, pairing)
            seen = {pair.image.path.resolve() for pair in pairs}
            if both := [p.image.name for p in held_out if p.image.path.resolve() in seen]:
                raise JaxsegError(
                    f"The validation images are training images too ({abbreviate(both)}), so "
                    "their scores would mean nothing. Keep them in a folder of their own, or use "
                    "--fold."
                )
            return list(pairs), held_out
        indices = set(self._held_out_indices(len(pairs)).tolist())
        training = [pair for i, pair in enumerate(pairs) if i not in indices]
        return training, [pairs[i] for i in sorted(indices)]

    def _held_out_indices(self, files: int) -> np.ndarray:
        if self.fold is None:
            count = min(math.ceil(round(self.share * files, 6)), files - 1)
            return np.random.default_rng(self.seed).permutation(files)[:count]
        fold, folds = self.fold
        if folds > files:
            raise JaxsegError(
                f"{files} file(s) do not make {folds} folds. Give --fold a smaller N."
            )
        # The seed is not used, because runs with different seeds must still hold out each file
        # once.
        return np.random.default_rng(0).permutation(files)[fold::folds]


def _parse_fold(text: str) -> tuple[int, int]:
    """Parse "K/N". Some people count folds from 0 and some from 1, so 0/5 and 5/5 are the same."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    fold, folds = map(int, match.groups()) if match else (0, 0)
    if folds < 2 or fold > folds:
        raise JaxsegError(f"Cannot read --fold {text!r}. Write it as in --fold 1/5, up to 5/5.")
    return fold % folds, folds
