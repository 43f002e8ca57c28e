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
    """The files in `folders`, or else a `fold` as (K, N), or else a `share` chosen by `seed`."""

    share: float
    seed: int
    fold: tuple[int, int] | None
    folders: tuple[Path, Path] | None

    @staticmethod
    def of(
        share: float | None, seed: int, fold: str | None, images: Path | None, masks: Path | None
    ) -> "Holdout":
        """From the flags."""
        if (images is None) != (masks is None):
            raise JaxsegError("Give --validation-images and --validation-masks together.")
        if sum(given is not None for given in (share, fold, images)) > 1:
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
        """Those to train on, and those to validate on."""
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
        held = set(self._held(len(pairs)).tolist())
        return [p for i, p in enumerate(pairs) if i not in held], [pairs[i] for i in sorted(held)]

    def _held(self, files: int) -> np.ndarray:
        if self.fold is None:
            count = min(math.ceil(round(self.share * files, 6)), files - 1)
            return np.random.default_rng(self.seed).permutation(files)[:count]
        fold, folds = self.fold
        if folds > files:
            raise JaxsegError(f"{files} file(s) do not make {folds} folds. Give --fold fewer.")
        # Not by the seed: runs with different seeds must still hold out each file once.
        return np.random.default_rng(0).permutation(files)[fold::folds]


def _parse_fold(text: str) -> tuple[int, int]:
    """Some count folds from 0 and some from 1, so 0/5 and 5/5 are the same."""
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    fold, folds = map(int, found.groups()) if found else (0, 0)
    if folds < 2 or fold > folds:
        raise JaxsegError(f"Cannot read --fold {text!r}. Write it as in --fold 1/5, up to 5/5.")
    return fold % folds, folds
