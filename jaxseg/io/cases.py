"""Finding the images among what the user named, and in the folders that they named."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from jaxseg.config import read_config
from jaxseg.display import few, printable
from jaxseg.errors import JaxsegError, notice
from jaxseg.io import dicom, formats, places
from jaxseg.io.axes import Wanted
from jaxseg.io.image import Image, is_dicom

_CHANNEL = re.compile(r"(.+)_(\d{4})")


@dataclass(frozen=True)
class Case:
    """One image: a file, a Zarr store, a folder of DICOM slices, or one file for each channel."""

    name: str
    files: tuple[Path, ...]
    numbered: bool = False  # Its files end in _0000, _0001...

    def open(self, wanted: Wanted) -> Image:
        if not self.numbered:
            return formats.open_image(self.files[0], wanted)
        for number, file in enumerate(self.files):
            if not formats.stem(file).endswith(f"_{number:04}"):
                raise JaxsegError(
                    f"{printable(self.name)} has no file for channel {number}: "
                    f"{printable(self.name)}_{number:04}{formats.suffix(file)} is missing."
                )
        each = wanted if len(self.files) == 1 else replace(wanted, channels=1)
        image = formats.stack_channels([formats.open_image(file, each) for file in self.files])
        if image.kind == "medical":
            if image.channels != wanted.channels:
                raise JaxsegError(
                    f"{printable(self.name)} has {image.channels} channel(s), but the model takes "
                    f"{wanted.channels}: files _0000 to _{wanted.channels - 1:04}."
                )
            return image
        return image if wanted.reading.spacing else replace(image, spacing=self._spacing(image))

    def _spacing(self, image: Image) -> dict[str, float]:
        """nnU-Net takes a TIFF stack's spacing from `case.json`, and never from a picture."""
        beside = self.files[0].with_name(self.name + ".json")
        if len(image.shape) == 2 or not beside.exists():
            return {}
        spacing = read_config(beside).get("spacing")
        if not (
            isinstance(spacing, list)
            and len(spacing) == 3
            and all(isinstance(size, int | float) and 0 < size < 1e30 for size in spacing)
        ):
            raise JaxsegError(f'{beside} must give z, y and x, as in {{"spacing": [2, 1, 1]}}.')
        return dict(zip("ZYX", map(float, spacing), strict=True))


def find_cases(inputs: Iterable[Path], channel_files: bool = False) -> list[Case]:
    """The images among files and folders, in order, each once. Subfolders are not searched."""
    paths = [found for path in inputs for found in (_inside(path) if is_folder(path) else [path])]
    cases = [Case(formats.stem(path) or path.resolve().name, (path,)) for path in paths]
    if channel_files:
        cases = list(_grouped(cases))
    return list({case.files[0].absolute(): case for case in cases}.values())


def is_folder(path: Path) -> bool:
    """Whether `path` is a folder of images, and not one image that is stored as a folder."""
    if not path.is_dir() or formats.is_zarr(path) or formats.format_of(path) == "zarr":
        return False
    return not _is_series(path)


def _is_series(folder: Path) -> bool:
    files = [path for path in _visible(folder) if is_dicom(path)]
    return bool(files) and dicom.is_series(files)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _is_image(path: Path) -> bool:
    if path.is_dir():
        return not is_folder(path)
    return not dicom.is_beside_scans(path) if is_dicom(path) else bool(formats.suffix(path))


def _inside(folder: Path) -> list[Path]:
    found: list[Path] = []
    others: list[Path] = []
    for path in _visible(folder):
        if _is_image(path):
            found.append(path)
        elif not places.is_sidecar(path):
            others.append(path)
    if not found:
        raise JaxsegError(f"{printable(folder)} holds no images. Subfolders are not searched.")
    if others:
        names = few((printable(path.name) for path in others), 3)
        notice(f"Not images, so left out of {printable(folder)}: {names}")
    return found


def _grouped(cases: list[Case]) -> Iterator[Case]:
    """Any one channel's file stands for its whole case."""
    listings: dict[Path, dict[tuple[str, str], list[Path]]] = {}
    for case in cases:
        path, match = case.files[0], _CHANNEL.fullmatch(case.name)
        if not match or not path.exists():
            yield case
            continue
        if path.parent not in listings:
            listing = listings[path.parent] = {}
            for other in sorted(path.parent.iterdir()):
                if found := _CHANNEL.fullmatch(formats.stem(other)):
                    listing.setdefault((found[1], formats.suffix(other)), []).append(other)
        yield Case(match[1], tuple(listings[path.parent][match[1], formats.suffix(path)]), True)
