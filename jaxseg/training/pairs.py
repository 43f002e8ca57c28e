"""Pairing each image in one folder with its mask in another, by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxseg.display import printable
from jaxseg.errors import JaxsegError
from jaxseg.io import Case, find_cases

_MASK = r"masks?|p|l|labels?|seg|segmentation|gt|manual1?"
_IMAGE = r"0000|images?|img|volume|sat|training"
_SHOWN = 10


@dataclass(frozen=True)
class Pair:
    image: Case
    mask: Path


def find_pairs(images: Path, masks: Path, channel_files: bool = False) -> list[Pair]:
    """Names match as they are, or else without a word such as `_mask` or `_image` at either end."""
    for folder in (images, masks):
        if not folder.is_dir():
            raise JaxsegError(f"{printable(folder)} is not a folder.")
    cases, others = find_cases([images], channel_files), find_cases([masks])
    if images.samefile(masks):
        others = [case for case in others if _bare(case.name, _MASK) != _plain(case.name)]
        cases = [case for case in cases if case not in others]
    pairs, problems = [], []
    for image_words, mask_words in (("", ""), ("", _MASK), (_IMAGE, _MASK)):
        ours, theirs = _by_name(cases, image_words), _by_name(others, mask_words)
        for name in [name for name in ours if name in theirs]:
            (image, *more_images), (mask, *more_masks) = ours.pop(name), theirs.pop(name)
            if more_images or more_masks:
                files = _files([image, *more_images, mask, *more_masks])
                problems.append(f"{', '.join(files)} share a name.")
            pairs.append(Pair(image, mask.files[0]))
        cases, others = ([c for left in table.values() for c in left] for table in (ours, theirs))
    problems += [f"{name} has no mask." for name in _files(cases)]
    problems += [f"{name} has no image." for name in _files(others)]
    refuse(problems, "An image a.png goes with one mask, such as a.png, a_mask.png or a_P.png.")
    if not pairs:
        raise JaxsegError(f"{printable(images)} holds no pairs of an image and a mask.")
    return sorted(pairs, key=lambda pair: _plain(pair.image.name))


def refuse(problems: Sequence[str], advice: str = "") -> None:
    """Report every problem at once, so that they can be mended in one go."""
    if problems:
        more = [f"...and {len(problems) - _SHOWN} more."] * (len(problems) > _SHOWN)
        raise JaxsegError("\n".join([*problems[:_SHOWN], *more, advice]).strip())


def _files(cases: Iterable[Case]) -> list[str]:
    return [printable(case.files[0]) for case in cases]


def _by_name(cases: Iterable[Case], words: str) -> dict[str, list[Case]]:
    table = defaultdict(list)
    for case in cases:
        table[_bare(case.name, words)].append(case)
    return table


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _bare(name: str, words: str) -> str:
    form = rf"[-_. ](?:{words})$|^(?:{words})[-_. ]"
    return re.sub(form, "", _plain(name), count=1) if words else _plain(name)
