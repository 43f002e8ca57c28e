import pytest

from jaxseg._utils import lengths


@pytest.mark.parametrize(
    ("unit", "spellings"),
    [
        ("µm", ["um", "\u00b5m", "\u03bcm", "Microns", "micrometre", r"\u00B5m"]),
        ("Å", ["A", "\u212b", "\u00c5", "angstroms"]),
        ("in", ["inch", "inches"]),
        (None, ["", "pixel", "ms", "a.u.", "reference frame", None]),
    ],
)
def test_spellings(unit, spellings):
    assert {lengths.unit_named(text) for text in spellings} == {unit}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5", ((0.5,), None)),
        ("[1.5, 1.5, 2]", ((1.5, 1.5, 2), None)),
        ("0.5um", ((0.5,), "µm")),
        ("13.5 Å", ((13.5,), "Å")),
        ("2x.5x.5mm", ((2, 0.5, 0.5), "mm")),
        ("2um,250nm,250nm", ((2000, 250, 250), "nm")),
        ("1e-3m", ((0.001,), "m")),
    ],
)
def test_lengths_as_people_type_them(text, expected):
    assert lengths.parse(text) == expected


@pytest.mark.parametrize(
    "text", ["", "um", "0.5furlong", "0.5px", "2um,1", "1e999", "1.2.3", "1-2"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError):
        lengths.parse(text)
