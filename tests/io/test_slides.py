"""The slides that are more than a plain TIFF."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxseg.errors import JaxsegError
from jaxseg.io import find_cases, formats, open_image, write_image
from jaxseg.io.axes import Reading, ReadRequest
from jaxseg.io.filetypes import slide
from jaxseg.io.sources import source_files
from tests.io import slides

openslide = pytest.importorskip("openslide")

TISSUE = np.full((128, 192, 3), 255, np.uint8)
TISSUE[:64, :128] = np.random.default_rng(0).integers(0, 255, (64, 128, 3))
WRITERS = {
    "philips.tiff": slides.write_philips,
    "aperio.svs": slides.write_aperio,
    "ventana.bif": slides.write_ventana,
    "leica.scn": slides.write_leica,
    "mirax.mrxs": slides.write_mirax,
    "dicom": slides.write_dicom_slide,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_slide_is_its_scan_on_white_glass_and_its_mask_has_its_scale(tmp_path, caplog, name):
    (tmp_path / "in").mkdir()
    WRITERS[name](tmp_path / "in" / name, TISSUE)
    (case,) = find_cases([tmp_path / "in"])
    assert "Not images" not in caplog.text and formats.mask_suffix(case.path).startswith(".tif")
    image = case.open(ReadRequest(2, 3))
    assert image.chunked
    assert_array_equal(image.read(), TISSUE)
    assert_array_equal(image.read(np.s_[50:90, 100:191]), TISSUE[50:90, 100:191])
    write_image(tmp_path / "m.tif", TISSUE[..., :1], image)
    with openslide.OpenSlide(tmp_path / "m.tif") as mask:
        assert (mask.dimensions, mask.properties["openslide.mpp-x"]) == ((192, 128), "0.25")


@pytest.mark.parametrize("name", ["philips.tiff", "dicom"])
def test_levels(tmp_path, monkeypatch, name):
    monkeypatch.setattr(slide, "_LARGEST_REGION", 20)
    path = WRITERS[name](tmp_path / name, TISSUE)
    level = open_image(path, ReadRequest(2, 3, reading=Reading(level=1)))
    assert level.spacing == {"X": 0.5, "Y": 0.5}
    assert_array_equal(level.read(np.s_[7:60, 9:90]), TISSUE[::2, ::2][7:60, 9:90])


def test_any_file_of_a_dicom_slide_stands_for_all_of_it(tmp_path):
    slides.write_dicom_slide(tmp_path, TISSUE)
    slides.write_dicom_slide(tmp_path, TISSUE[::-1], series="1.2.4")
    for inputs in ([tmp_path], sorted(tmp_path.iterdir())):
        first, second = find_cases(inputs)
        assert_array_equal(first.open(ReadRequest(2, 3)).read(), TISSUE)
        assert_array_equal(second.open(ReadRequest(2, 3)).read(), TISSUE[::-1])
    assert source_files(second) == sorted(tmp_path.glob("1.2.4*"))


def test_a_fluorescence_scan_is_not_left_to_openslide(tmp_path):
    slides.write_leica(tmp_path / "a.scn", TISSUE, "fluorescence")
    assert_array_equal(open_image(tmp_path / "a.scn", ReadRequest(2, 3)).read(), TISSUE[:-32])


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "aperio.svs"])
def test_the_missing_extra_is_named(tmp_path, monkeypatch, name):
    path = WRITERS[name](tmp_path / name, TISSUE)
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(JaxsegError, match=r"jaxseg\[slides\]"):
        open_image(path, ReadRequest(2, 3))
