"""Pairing each image in one folder with its mask in another, by name.

`a.png` goes with `a.png`, or else with a name such as `a_mask.png`, and `a_image.png` with
`a_gt.png`. Each rule is tried in turn on the files that are still unpaired. All that cannot be
paired are reported together.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxseg._utils.formatting import printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.io import Case, Image, find_cases, formats, open_image
from jaxseg.io.axes import ReadRequest
from jaxseg.io.containers import split_path
from jaxseg.io.discovery import is_folder
from jaxseg.io.series import ALL
from jaxseg.training.data.grids import Align

# These patterns are the words that datasets add to the names of each kind of file.
_CITYSCAPES = r"gt(?:fine|coarse)_"
_MASK = rf"{_CITYSCAPES}label(?:train)?ids|masks?|p|l|labels?|seg|segmentation|gt|manual1?"
_IMAGE = r"0000|images?|img|volume|sat|training|leftimg8bit"
_WEIGHTS = r"weights?|weight_?map|w"
_MAX_PROBLEMS_SHOWN = 10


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

    def open_mask(self, wanted: ReadRequest) -> Image:
        reading = replace(wanted.reading, series=self.mask_series)
        return open_image(self.mask, replace(wanted, reading=reading))


@dataclass(frozen=True)
class Pairing:
    """The user's options for pairing files.

    Attributes:
        image_suffix: What the images' names end in. Other files are left out.
        mask_suffix: The same for masks.
        skip_unlabelled: An image without a mask is left out, and is no error.
        align: What to believe where a mask's header disagrees with its image's.
        mask_series: Which image of a mask file is the mask. Default: as for the images.
        wanted: What the images are opened with, which says what counts as one.
    """

    image_suffix: str | None = None
    mask_suffix: str | None = None
    skip_unlabelled: bool = False
    align: Align = None
    mask_series: str | None = None
    wanted: ReadRequest = field(default_factory=ReadRequest)


def find_pairs(
    images: Path, masks: Path, channel_files: bool = False, pairing: Pairing | None = None
) -> list[Pair]:
    """Pair every image with its mask, or raise with all the files that cannot be paired.

    Args:
        images: A folder of images, or one image.
        masks: A folder of masks, which may be the same one, or one mask.
        channel_files: Files that end in _0000, _0001... are the channels of one image.
        pairing: The user's options.

    Returns:
        The pairs, in order of name.
    """
    pairing = pairing or Pairing()
    wanted = pairing.wanted
    image_cases = _cases(images, channel_files, wanted.stacks_slices)
    mask_cases = _cases(masks, stacks_slices=wanted.stacks_slices)
    if not any(is_folder(path, wanted.stacks_slices) for path in (images, masks)):
        mask_cases = [replace(mask_cases[0], name=image_cases[0].name)]  # One image, and its mask.
    image_cases = _ending_in(image_cases, pairing.image_suffix, "--image-suffix")
    mask_cases = _ending_in(mask_cases, pairing.mask_suffix, "--mask-suffix")
    if pairing.mask_suffix is None:
        mask_cases = _without_cityscapes_extras(mask_cases)
    is_one_folder = images.is_dir() and masks.is_dir() and images.samefile(masks)
    if is_one_folder and not _are_within_images(mask_cases, pairing):
        # Images and masks share a folder, so they are told apart by their names.
        if pairing.image_suffix and not pairing.mask_suffix:
            image_files = {case.files for case in image_cases}
            mask_cases = [case for case in mask_cases if case.files not in image_files]
        elif not pairing.mask_suffix:
            mask_cases = [
                case for case in mask_cases if _without_word(case.name, _MASK) != _folded(case.name)
            ]
        taken = {case.files for case in mask_cases}
        image_cases = [case for case in image_cases if case.files not in taken]
    if wanted.reading.series == ALL:
        image_cases = [series for case in image_cases for series in case.each_series(wanted)]
        mask_cases = [series for case in mask_cases for series in _each_mask(case, wanted)]
    pairs = []
    problems = []
    for image_words, mask_words in (("", ""), ("", _MASK), (_IMAGE, _MASK)):
        images_by_name = _by_name(image_cases, image_words)
        masks_by_name = _by_name(mask_cases, mask_words)
        for name in [name for name in images_by_name if name in masks_by_name]:
            image, *more_images = images_by_name.pop(name)
            mask, *more_masks = masks_by_name.pop(name)
            if more_images or more_masks:
                files = _titles([image, *more_images, mask, *more_masks])
                problems.append(f"{', '.join(files)} share a name.")
            pairs.append(_pair(image, mask, pairing))
        image_cases = [case for unpaired in images_by_name.values() for case in unpaired]
        mask_cases = [case for unpaired in masks_by_name.values() for case in unpaired]
    if image_cases and pairs and pairing.skip_unlabelled:
        notice(
            f"Skipping {len(image_cases)} image(s) without a mask, such as "
            f"{_titles(image_cases)[0]}."
        )
    else:
        problems += [f"{name} has no mask." for name in _titles(image_cases)]
    problems += [f"{name} has no image." for name in _titles(mask_cases)]
    refuse(
        problems,
        "An image a.png goes with one mask, such as a.png, a_mask.png or a_P.png. Give other "
        "endings with --image-suffix and --mask-suffix. --skip-unlabelled leaves out images that "
        "have no mask. With --spatial-dims 3, a folder of numbered slices is one volume.",
    )
    if not pairs:
        raise JaxsegError(f"{printable(images)} holds no pairs of an image and a mask.")
    return sorted(pairs, key=lambda pair: _folded(pair.image.name))


def _are_within_images(masks: list[Case], pairing: Pairing) -> bool:
    """Whether each file holds its own mask, since no names tell images and masks apart."""
    has_mask_names = any(_without_word(case.name, _MASK) != _folded(case.name) for case in masks)
    has_suffixes = pairing.image_suffix or pairing.mask_suffix
    return bool(pairing.mask_series) and not (has_mask_names or has_suffixes)


def _pair(image: Case, mask: Case, pairing: Pairing) -> Pair:
    """Make a pair, choosing which of the mask file's images is the mask."""
    series = mask.series or pairing.mask_series
    picked = pairing.wanted.reading.series
    if series is None and picked not in (None, ALL) and len(mask.each_series(pairing.wanted)) > 1:
        series = picked
    if mask.path == image.path and series == (image.series or picked):
        raise JaxsegError(
            f"{image.title} would be its own mask. Name the one in it with --mask-series."
        )
    return Pair(image, mask.path, align=pairing.align, mask_series=series)


def _each_mask(mask: Case, wanted: ReadRequest) -> list[Case]:
    """Split a mask file into its images.

    Those in `plate_mask.zarr` are named as in `plate.zarr`.
    """
    cases = replace(mask, name=_without_word(mask.name, _MASK)).each_series(wanted)
    return cases if len(cases) > 1 else [mask]


def with_weight_maps(
    pairs: Sequence[Pair], folder: Path, stacks_slices: bool = False
) -> list[Pair]:
    """Give each pair its weight map from a folder.

    That has the name of the image or the mask, perhaps with `_weights` added.
    """
    weight_maps = _by_name(_cases(folder, stacks_slices=stacks_slices), _WEIGHTS)
    weighted = []
    problems = []
    for pair in pairs:
        names = (
            _folded(pair.image.name),
            _without_word(pair.image.name, _IMAGE),
            _folded(formats.stem(pair.mask)),
        )
        matches = next((weight_maps[name] for name in names if name in weight_maps), [])
        if len(matches) == 1:
            weighted.append(replace(pair, weights=matches[0].path))
        else:
            problems.append(
                f"{_titles([pair.image])[0]} has {len(matches)} weight maps in {printable(folder)}."
            )
    refuse(problems, "An image a.png goes with one weight map, such as a.tif or a_weights.tif.")
    return weighted


def _cases(path: Path, channel_files: bool = False, stacks_slices: bool = False) -> list[Case]:
    """List the images at a path. If it has only folders, such as one for each city, list theirs."""
    if not split_path(path)[0].exists():
        raise JaxsegError(f"{printable(path)} is not a folder or an image.")
    inside = sorted(path.glob("[!.]*")) if is_folder(path, stacks_slices) else []
    is_nested = inside and all(is_folder(child, stacks_slices) for child in inside)
    return find_cases(inside if is_nested else [path], channel_files, stacks_slices)


def _ending_in(cases: list[Case], suffix: str | None, flag: str) -> list[Case]:
    """Keep the cases whose names end in `suffix`, and strip it. It may include the file's type."""
    if not suffix:
        return cases
    extension = formats.suffix(Path(suffix))
    end = _folded(formats.stem(Path(suffix)))
    matching = [
        replace(case, name=_folded(case.name).removesuffix(end).rstrip("-_. " if end else ""))
        for case in cases
        if _folded(case.name).endswith(end) and extension in ("", formats.suffix(case.files[0]))
    ]
    if not matching:
        raise JaxsegError(f"No name ends in {flag} {suffix!r}. One is {_titles(cases)[0]}.")
    return matching


def _without_cityscapes_extras(masks: list[Case]) -> list[Case]:
    """Cityscapes has several pictures of each mask. Its label ids are the ones to learn from."""
    kinds = [re.search(rf"_{_CITYSCAPES}(\w+)$", _folded(case.name)) for case in masks]
    present = {kind[1] for kind in kinds if kind}
    best = next((kind for kind in ("labelIds", "labelTrainIds") if kind.lower() in present), None)
    if best is None or len(present) == 1:
        return masks
    notice(f"Using Cityscapes' {best} masks. Name others with --mask-suffix.")
    return [
        case for case, kind in zip(masks, kinds, strict=True) if not kind or kind[1] == best.lower()
    ]


def refuse(problems: Sequence[str], advice: str = "") -> None:
    """Report every problem at once, so that they can be corrected in one go."""
    if problems:
        lines = list(problems[:_MAX_PROBLEMS_SHOWN])
        if len(problems) > _MAX_PROBLEMS_SHOWN:
            lines.append(f"...and {len(problems) - _MAX_PROBLEMS_SHOWN} more.")
        raise JaxsegError("\n".join([*lines, advice]).strip())


def _titles(cases: Iterable[Case]) -> list[str]:
    return [case.title for case in cases]


def _by_name(cases: Iterable[Case], words: str) -> dict[str, list[Case]]:
    table = defaultdict(list)
    for case in cases:
        table[_without_word(case.name, words)].append(case)
    return table


def _folded(name: str) -> str:
    """Return a name in the form in which names are compared: one case, and one Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def _without_word(name: str, words: str) -> str:
    """Fold a name, and strip one word that matches the pattern `words` from either end."""
    pattern = rf"[-_. ](?:{words})$|^(?:{words})[-_. ]"
    return re.sub(pattern, "", _folded(name), count=1) if words else _folded(name)
