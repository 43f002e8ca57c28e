"""Where a map lies on the ground: GeoTIFF tags, world files, and the files that go with those."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from jaxseg.display import printable
from jaxseg.errors import JaxsegError

_SCALE, _TIES, _MATRIX, _KEYS, _POLYNOMIALS = 33550, 33922, 34264, 34735, 50844
# The type of each tag that places a GeoTIFF. The two without names hold the values of its keys.
TAGS = {
    _SCALE: "d",
    _TIES: "d",
    _MATRIX: "d",
    _KEYS: "H",
    34736: "d",
    34737: "s",
    _POLYNOMIALS: "d",
}
_PIXEL_IS_POINT = (1025, 0, 1, 2)
_GEOGRAPHIC_SYSTEM = 2048
_PROJECTED_SYSTEM = 3072
_USER_DEFINED = 32767
_TO_CENTRE = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
_SIDECARS = (".wld", ".prj", ".aux.xml", ".msk", ".ovr")


@dataclass(frozen=True)
class Place:
    """A map's position.

    Attributes:
        tags: GeoTIFF's, by their codes.
        has_world_file: The input had one, so its outputs get one.
        projection: The contents of files that name the coordinate system, by their suffixes.
    """

    tags: dict[int, Any]
    has_world_file: bool = False
    projection: dict[str, bytes] = field(default_factory=dict)

    @property
    def matrix(self) -> np.ndarray | None:
        """From (column, row, 1), with 0 at the outer corner, to (x, y, 1), if it is known."""
        if _MATRIX in self.tags:
            matrix = np.reshape(self.tags[_MATRIX], (4, 4))[np.ix_((0, 1, 3), (0, 1, 3))]
        elif _SCALE in self.tags and _TIES in self.tags:
            (width, height), (column, row, _, x, y) = self.tags[_SCALE][:2], self.tags[_TIES][:5]
            rows = [[width, 0, x - column * width], [0, -height, y + row * height], [0, 0, 1]]
            matrix = np.array(rows)
        else:
            return None
        return matrix @ np.linalg.inv(_TO_CENTRE) if self._counts_from_centre else matrix

    @property
    def epsg(self) -> int | None:
        """The code of the coordinate system, if the tags name one."""
        keys = tuple(self.tags.get(_KEYS, ()))
        values = {keys[at]: keys[at + 3] for at in range(4, len(keys) - 3, 4)}
        code = values.get(_PROJECTED_SYSTEM, values.get(_GEOGRAPHIC_SYSTEM))
        return None if code in (0, _USER_DEFINED) else code

    @property
    def _counts_from_centre(self) -> bool:
        keys = tuple(self.tags.get(_KEYS, ()))
        return any(keys[at : at + 4] == _PIXEL_IS_POINT for at in range(4, len(keys), 4))

    def coarser(self, down: float, across: float) -> "Place":
        """The same ground, in pixels that are so many times larger."""
        tags = {code: value for code, value in self.tags.items() if code != _POLYNOMIALS}
        half = 0.5 * self._counts_from_centre
        if self.matrix is not None:
            matrix = self.matrix @ np.diag([across, down, 1])
            tags = {code: value for code, value in tags.items() if code > _MATRIX}
            tags |= _placing(matrix @ _TO_CENTRE if half else matrix)
        elif _TIES in tags:
            ties = np.array(tags[_TIES]).reshape(-1, 6)
            ties[:, :2] = (ties[:, :2] + half) / (across, down) - half
            tags[_TIES] = tuple(ties.ravel())
        return replace(self, tags=tags)

    def sidecars(self, output: Path) -> dict[Path, bytes]:
        """The files that place an output, where the input was placed by such files."""
        files = {_beside(output, end): data for end, data in self.projection.items()}
        if self.has_world_file and self.matrix is not None:
            numbers = (self.matrix @ _TO_CENTRE)[:2].T.ravel().tolist()
            files[_world_names(output)[0]] = "".join(f"{n!r}\n" for n in numbers).encode()
        return files


def find(path: Path, tags: dict[int, Any] | None = None) -> Place | None:
    """A file's place, from its own GeoTIFF tags or else from the files beside it."""
    place, projection = Place(tags or {}), {}
    if {_TIES, _MATRIX, _POLYNOMIALS} & set(place.tags) and _KEYS in place.tags:
        return place
    if (prj := _existing([_beside(path, ".prj")])) is not None:
        projection[".prj"] = prj.read_bytes()
    notes = _gdal_notes(path)
    if (system := notes.find("SRS")) is not None:
        projection[".aux.xml"] = b"<PAMDataset>%s</PAMDataset>\n" % ElementTree.tostring(system)
    if {_TIES, _MATRIX, _POLYNOMIALS} & set(place.tags):
        return replace(place, projection=projection)
    if world := _existing([*_world_names(path), _beside(path, ".wld")]):
        matrix = _read_world_file(world)
    elif text := notes.findtext("GeoTransform"):
        x, *by_x, y, by_column, by_row = map(float, text.split(","))
        matrix = np.array([[*by_x, x], [by_column, by_row, y], [0, 0, 1]])
    else:
        return place if place.tags else None
    matrix = matrix @ _TO_CENTRE if place._counts_from_centre else matrix
    return Place(place.tags | _placing(matrix), True, projection)


def noted_nodata(path: Path) -> float | None:
    """The nodata value that GDAL keeps beside a file that has no room for it."""
    text = _gdal_notes(path).findtext("PAMRasterBand/NoDataValue")
    return float(text) if text else None


def sidecars_of(path: Path) -> list[Path]:
    """The files beside a picture that give its place, its nodata or its overviews."""
    named = _world_names(path) if path.suffix else []
    named += [path.with_suffix(end) for end in (".wld", ".prj")]
    named += [path.with_name(path.name + end) for end in (".aux.xml", ".msk", ".ovr")]
    return [file for name in named if (file := _existing([name]))]


def is_sidecar(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith((*_SIDECARS, ".tfw", ".tifw", ".tiffw", ".pgw", ".jgw", ".j2w"))


def _placing(matrix: np.ndarray) -> dict[int, Any]:
    (a, b, x), (c, d, y), _ = matrix.tolist()
    if b == c == 0 and d < 0 < a:
        return {_SCALE: (a, -d, 0.0), _TIES: (0.0, 0.0, 0.0, x, y, 0.0)}
    return {_MATRIX: (a, b, 0.0, x, c, d, 0.0, y, *[0.0] * 7, 1.0)}


def _read_world_file(path: Path) -> np.ndarray:
    try:
        numbers = np.array(path.read_text("utf-8-sig").replace(",", ".").split(), float)
        return np.vstack([numbers.reshape(3, 2).T, (0, 0, 1)]) @ np.linalg.inv(_TO_CENTRE)
    except ValueError:
        raise JaxsegError(
            f"The world file {printable(path)} must hold six numbers. Mend it, or move it away."
        ) from None


def _gdal_notes(path: Path) -> ElementTree.Element:
    notes = _beside(path, ".aux.xml")
    try:
        return ElementTree.fromstring(notes.read_bytes() if notes.is_file() else b"<none/>")
    except ElementTree.ParseError as error:
        raise JaxsegError(
            f"{printable(notes)} is not XML ({error}). Mend it, or move it away."
        ) from None


def _world_names(path: Path) -> list[Path]:
    """`a.tif` has `a.tfw` or `a.tifw`."""
    end = path.suffix.lower()
    return [path.with_suffix(f"{end[:2]}{end[-1]}w"), path.with_suffix(f"{end}w")]


def _beside(path: Path, end: str) -> Path:
    return path.with_name(path.name + end) if end == ".aux.xml" else path.with_suffix(end)


def _existing(paths: list[Path]) -> Path | None:
    both = (one for path in paths for one in (path, path.with_suffix(path.suffix.upper())))
    return next((path for path in both if path.is_file()), None)
