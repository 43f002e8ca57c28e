"""Pairing each image in one folder with its mask in another, by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxseg._utils.formatting import printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.io import Case, Image, find_cases, formats, open_image
from jaxseg.io.axes import Wanted
from jaxseg.io.containers import split_path
from jaxseg.io.discovery import is_folder
from jaxseg.io.series import ALL
from jaxseg.training.data.grids import Align

_CITYSCAPES = r"gt(?:fine|coarse)_"
_MASK = rf"{_CITYSCAPES}label(?:train)?ids|masks?|p|l|labels?|seg|segmentation|gt|manual1?"
_IMAGE = r"0000|images?|img|volume|sat|training|leftimg8bit"
_WEIGHTS = r"weights?|weight_?map|w"
_SHOWN = 10


@dataclass(frozen=True)
class Pair:
    """An image with its mask or target image, and perhaps its weight map."""

    image: Case
    mask: Path
    weights: Path | None = None
    align: Align = None
    mask_series: str | None = None

    @property
    def files(self) -> list[Path]:
        return [*self.image.files, self.mask, *filter(None, [self.weights])]

    def open_mask(self, wanted: Wanted) -> Image:
        reading = replace(wanted.reading, series=self.mask_series)
        return open_image(self.mask, replace(wanted, reading=reading))


@dataclass(frozen=True)
class Pairing:
    """What the names of images and of masks end in, if a mask may be missing, and how it lies.

    Attributes:
        mask_series: Which image of a mask file is the mask. Default: as for the images.
        wanted: What the images are opened with, which says what counts as one.
    """

    image_suffix: str | None = None
    mask_suffix: str | None = None
    skip_unlabelled: bool = False
    align: Align = None
    mask_series: str | None = None
    wanted: Wanted = field(default_factory=Wanted)


def find_pairs(
    images: Path, masks: Path, channel_files: bool = False, pairing: Pairing | None = None
) -> list[Pair]:
    """Names match as they are, or else without a word such as `_mask` or `_image` at either end."""
    pairing = pairing or Pairing()
    wanted = pairing.wanted
    cases = _cases(images, channel_files, wanted.stacks_slices)
    others = _cases(masks, stacks_slices=wanted.stacks_slices)
    if not any(is_folder(path, wanted.stacks_slices) for path in (images, masks)):
        others = [replace(others[0], name=cases[0].name)]  # One image, and its mask.
    cases = _ending_in(cases, pairing.image_suffix, "--image-suffix")
    others = _ending_in(others, pairing.mask_suffix, "--mask-suffix")
    if pairing.mask_suffix is None:
        others = _without_cityscapes_extras(others)
    is_one_folder = images.is_dir() and masks.is_dir() and images.samefile(masks)
    if is_one_folder and not _are_within_images(others, pairing):
        if pairing.image_suffix and not pairing.mask_suffix:
            others = [case for case in others if case.files not in {one.files for one in cases}]
        elif not pairing.mask_suffix:
            others = [case for case in others if _bare(case.name, _MASK) != _plain(case.name)]
        taken = {case.files for case in others}
        cases = [case for case in cases if case.files not in taken]
    if wanted.reading.series == ALL:
        cases = [each for case in cases for each in case.each_series(wanted)]
        others = [each for case in others for each in _each_mask(case, wanted)]
    pairs = []
    problems = []
    for image_words, mask_words in (("", ""), ("", _MASK), (_IMAGE, _MASK)):
        ours = _by_name(cases, image_words)
        theirs = _by_name(others, mask_words)
        for name in [name for name in ours if name in theirs]:
            image, *more_images = ours.pop(name)
            mask, *more_masks = theirs.pop(name)
            if more_images or more_masks:
                files = _files([image, *more_images, mask, *more_masks])
                problems.append(f"{', '.join(files)} share a name.")
            pairs.append(_pair(image, mask, pairing))
        cases, others = ([c for left in table.values() for c in left] for table in (ours, theirs))
    if cases and pairs and pairing.skip_unlabelled:
        notice(f"Skipping {len(cases)} image(s) without a mask, such as {_files(cases)[0]}.")
    else:
        problems += [f"{name} has no mask." for name in _files(cases)]
    problems += [f"{name} has no image." for name in _files(others)]
    refuse(
        problems,
        "An image a.png goes with one mask, such as a.png, a_mask.png or a_P.png. Give other "
        "endings with --image-suffix and --mask-suffix. --skip-unlabelled leaves out images that "
        "have no mask. With --spatial-dims 3, a folder of numbered slices is one volume.",
    )
    if not pairs:
        raise JaxsegError(f"{printable(images)} holds no pairs of an image and a mask.")
    return sorted(pairs, key=lambda pair: _plain(pair.image.name))


def _are_within_images(masks: list[Case], pairing: Pairing) -> bool:
    """Whether each file holds its own mask, since no names tell images and masks apart."""
    has_mask_names = any(_bare(case.name, _MASK) != _plain(case.name) for case in masks)
    has_suffixes = pairing.image_suffix or pairing.mask_suffix
    return bool(pairing.mask_series) and not (has_mask_names or has_suffixes)


def _pair(image: Case, mask: Case, pairing: Pairing) -> Pair:
    series = mask.series or pairing.mask_series
    picked = pairing.wanted.reading.series
    if series is None and picked not in (None, ALL) and len(mask.each_series(pairing.wanted)) > 1:
        series = picked
    if mask.path == image.path and series == (image.series or picked):
        raise JaxsegError(
            f"{image.title} would be its own mask. Name the one in it with --mask-series."
        )
    return Pair(image, mask.path, align=pairing.align, mask_series=series)


def _each_mask(mask: Case, wanted: Wanted) -> list[Case]:
    """The images in `plate_mask.zarr` are named as those in `plate.zarr` are."""
    each = replace(mask, name=_bare(mask.name, _MASK)).each_series(wanted)
    return each if len(each) > 1 else [mask]


def with_weight_maps(
    pairs: Sequence[Pair], folder: Path, stacks_slices: bool = False
) -> list[Pair]:
    """A weight map has the name of its image or its mask, perhaps with `_weights` added."""
    maps = _by_name(_cases(folder, stacks_slices=stacks_slices), _WEIGHTS)
    found = []
    problems = []
    for pair in pairs:
        names = (
            _plain(pair.image.name),
            _bare(pair.image.name, _IMAGE),
            _plain(formats.stem(pair.mask)),
        )
        own = next((maps[name] for name in names if name in maps), [])
        if len(own) == 1:
            found.append(replace(pair, weights=own[0].path))
        else:
            problems.append(
                f"{_files([pair.image])[0]} has {len(own)} weight maps in {printable(folder)}."
            )
    refuse(problems, "An image a.png goes with one weight map, such as a.tif or a_weights.tif.")
    return found


def _cases(path: Path, channel_files: bool = False, stacks_slices: bool = False) -> list[Case]:
    """One image, or a folder's. If that has only folders, such as one for each city, theirs."""
    if not split_path(path)[0].exists():
        raise JaxsegError(f"{printable(path)} is not a folder or an image.")
    inside = sorted(path.glob("[!.]*")) if is_folder(path, stacks_slices) else []
    is_nested = inside and all(is_folder(one, stacks_slices) for one in inside)
    return find_cases(inside if is_nested else [path], channel_files, stacks_slices)


def _ending_in(cases: list[Case], suffix: str | None, flag: str) -> list[Case]:
    """Those whose names end so, without that ending. It may include the file's own suffix."""
    if not suffix:
        return cases
    extension = formats.suffix(Path(suffix))
    end = _plain(formats.stem(Path(suffix)))
    found = [
        replace(case, name=_plain(case.name).removesuffix(end).rstrip("-_. " if end else ""))
        for case in cases
        if _plain(case.name).endswith(end) and extension in ("", formats.suffix(case.files[0]))
    ]
    if not found:
        raise JaxsegError(f"No name ends in {flag} {suffix!r}. One is {_files(cases)[0]}.")
    return found


def _without_cityscapes_extras(masks: list[Case]) -> list[Case]:
    """Cityscapes has several pictures of each mask. Its label ids are the ones to learn from."""
    kinds = [re.search(rf"_{_CITYSCAPES}(\w+)$", _plain(case.name)) for case in masks]
    held = {kind[1] for kind in kinds if kind}
    best = next((kind for kind in ("labelIds", "labelTrainIds") if kind.lower() in held), None)
    if best is None or len(held) == 1:
        return masks
    notice(f"Using Cityscapes' {best} masks. Name others with --mask-suffix.")
    return [
        case for case, kind in zip(masks, kinds, strict=True) if not kind or kind[1] == best.lower()
    ]


def refuse(problems: Sequence[str], advice: str = "") -> None:
    """Report every problem at once, so that they can be mended in one go."""
    if problems:
        lines = list(problems[:_SHOWN])
        if len(problems) > _SHOWN:
            lines.append(f"...and {len(problems) - _SHOWN} more.")
        raise JaxsegError("\n".join([*lines, advice]).strip())


def _files(cases: Iterable[Case]) -> list[str]:
    return [case.title for case in cases]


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
