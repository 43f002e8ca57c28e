"""Units of length: their spellings, and the one place where a length changes its unit.

A unit is its symbol in OME, such as "µm". None is a unit that nobody has stated.
"""

import math
import re
import unicodedata
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple


class _Unit(NamedTuple):
    metres: str
    name: str  # As OME-Zarr has it.
    other_spellings: tuple[str, ...] = ()


_UNITS = {
    "fm": _Unit("1e-15", "femtometer"),
    "pm": _Unit("1e-12", "picometer"),
    "Å": _Unit("1e-10", "angstrom", ("a", "ang", "ångström", "angstroem", r"\u00c5", r"\u212b")),
    "nm": _Unit("1e-9", "nanometer"),
    "µm": _Unit("1e-6", "micrometer", ("um", "micron", r"\u00b5m", r"\u03bcm")),
    "mm": _Unit("1e-3", "millimeter"),
    "cm": _Unit("1e-2", "centimeter"),
    "dm": _Unit("1e-1", "decimeter"),
    "m": _Unit("1", "meter"),
    "dam": _Unit("10", "decameter"),
    "hm": _Unit("100", "hectometer"),
    "km": _Unit("1000", "kilometer"),
    "in": _Unit("0.0254", "inch", ("inches",)),
    "ft": _Unit("0.3048", "foot", ("feet",)),
    "yd": _Unit("0.9144", "yard"),
    "mi": _Unit("1609.344", "mile"),
}
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LENGTH = re.compile(rf"({_NUMBER})\s*([^\W\d]*)(?:\s+|$)")


def _plain(text: str) -> str:
    """Normalise a spelling. Unicode has two signs for micro and for ångström, and English two
    metres.
    """
    return unicodedata.normalize("NFKC", text).strip().lower().replace("metre", "meter")


_SYMBOLS = {
    _plain(spelling): symbol
    for symbol, unit in _UNITS.items()
    for spelling in (symbol, unit.name, *unit.other_spellings)
}


def unit_named(text: object) -> str | None:
    """The unit that a file or a user means by `text`. None if that is no unit of length."""
    spelling = _plain(str(text))
    singular = spelling.removesuffix("s") if len(spelling) > 3 else spelling  # "ms" is a time.
    return _SYMBOLS.get(spelling) or _SYMBOLS.get(singular)


def full_name(unit: str) -> str:
    """Return the unit's name in OME-Zarr, such as "micrometer"."""
    return _UNITS[unit].name


def ascii_symbol(unit: str) -> str:
    """Return the unit's symbol, for formats that hold only ASCII."""
    return {"µm": "um", "Å": "angstrom"}.get(unit, unit)


def convert(length: float, unit: str, target: str) -> float:
    """Convert a length to the unit `target`, in exact decimals, so that 250 nm is just 0.25 µm."""
    if unit == target or not math.isfinite(length):
        return float(length)
    ratio = Fraction(_UNITS[unit].metres) / Fraction(_UNITS[target].metres)
    return float(Fraction(repr(float(length))) * ratio)


def in_one_unit(
    sizes: Mapping[str, tuple[float, str | None]], target: str | None = None
) -> tuple[dict[str, float], str | None]:
    """Express the pixel sizes of several axes in one unit.

    Sizes that are not positive are left out. So is a size without a unit beside sizes with one.

    Args:
        sizes: A size and its unit for each axis, by the axis's letter.
        target: The unit to convert to. By default it is that of the first letter, normally X.

    Returns:
        The size for each axis that has a usable one, and their unit, or None if none is stated.
    """
    usable = {axis: pair for axis, pair in sizes.items() if 0 < pair[0] < math.inf}
    stated = {axis: (size, unit) for axis, (size, unit) in usable.items() if unit}
    if not stated:
        return {axis: float(size) for axis, (size, _) in usable.items()}, None
    target = target or stated[min(stated)][1]
    return {axis: convert(size, unit, target) for axis, (size, unit) in stated.items()}, target


def parse(text: str) -> tuple[tuple[float, ...], str | None]:
    """Read `0.5`, `0.5um`, `2,0.5,0.5um` or `2um,250nm,250nm`. The last unit is the result's.

    Raises:
        ValueError: If the text is anything else.
    """
    words = re.sub("[,xX×]", " ", text.strip("[]() ")).strip()
    parts = _LENGTH.findall(words)
    if not parts or _LENGTH.sub("", words) or not all(unit_named(u) for _, u in parts if u):
        raise ValueError(text)
    sizes = [float(size) for size, _ in parts]
    units = [unit_named(unit) for _, unit in parts]
    last = units[-1]
    if not all(map(math.isfinite, sizes)) or (any(units) and last is None):
        raise ValueError(text)
    if last is None:
        return tuple(sizes), None
    pairs = zip(sizes, units, strict=True)
    return tuple(convert(size, unit or last, last) for size, unit in pairs), last
