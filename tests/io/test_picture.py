import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from jaxseg.errors import JaxsegError
from jaxseg.io import open_image, read_mask, write_image
from jaxseg.io.axes import ReadRequest
from jaxseg.io.overlay import overlay
from tests.io.files import GREY, RGB, seen


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *[(mode, "a.png") for mode in ("RGB", "RGBA", "P", "L", "LA", "1")],
        *[(mode, "a.tif") for mode in ("RGB", "RGBA", "P", "L", "LA", "1", "CMYK")],
        *[(mode, "Été 1.JPG") for mode in ("RGB", "L", "CMYK")],
        *[("P", "a.gif"), ("P", "a.bmp"), ("RGB", "a.webp")],
    ],
)
def test_every_colour_mode_reads_as_pillow_shows_it(tmp_path, mode, name):
    picture = Image.fromarray(RGB).convert(mode)
    if "A" in mode:
        picture.putalpha(Image.fromarray(GREY[::-1]))
    picture.save(tmp_path / name)
    with Image.open(tmp_path / name) as saved:
        assert_array_equal(seen(tmp_path / name), saved.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA"])
def test_grey_in_any_mode_suits_a_grey_model(tmp_path, mode):
    Image.fromarray(GREY).convert(mode).save(tmp_path / "a.png")
    assert_array_equal(seen(tmp_path / "a.png", 1)[..., 0], GREY)


def test_colour_is_not_silently_made_grey(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with pytest.raises(JaxsegError, match=r"3 channel.*takes 1.*--channel-order"):
        seen(tmp_path / "a.png", 1)


@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_are_kept(tmp_path, channels):
    deep = RGB[..., :channels] * np.uint16(251)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep))
    assert_array_equal(seen(tmp_path / "a.png", channels), deep)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_every_exif_rotation(tmp_path, caplog, name):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(RGB).save(tmp_path / name, exif=exif)
        with (tmp_path / name).open("rb") as file:
            assert_array_equal(seen(tmp_path / name), ImageOps.exif_transpose(Image.open(file)))
    assert caplog.text.count("upright") == 7


def test_a_misnamed_picture_is_read_by_its_contents(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "PNG")
    assert_array_equal(seen(tmp_path / "a.jpg"), RGB)


def test_pillows_own_limit_does_not_apply_and_is_left_alone(tmp_path):
    Image.new("1", (14_000, 13_000)).save(tmp_path / "a.png", compress_level=1)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(tmp_path / "a.png")
    assert open_image(tmp_path / "a.png", ReadRequest()).read(raw=True).shape == (13_000, 14_000, 1)


def test_a_header_beyond_the_limit_is_refused(tmp_path):
    data = bytearray(imagecodecs.png_encode(GREY))
    data[16:24] = struct.pack(">II", 10**6, 10**6)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(JaxsegError, match=r"1000000x1000000 pixels.*4,294,967,296"):
        open_image(tmp_path / "a.png", ReadRequest())


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_mask_keeps_its_indices_and_colours(tmp_path, name):
    picture = Image.fromarray(GREY % 3)
    picture.putpalette([0, 0, 0, 255, 0, 0, 0, 9, 200])
    for saved, expected in (
        (picture, GREY % 3),
        (Image.fromarray(RGB), RGB),
        (Image.fromarray(GREY > 99), GREY > 99),
    ):
        saved.save(tmp_path / name)
        assert_array_equal(read_mask(tmp_path / name, 2), np.atleast_3d(expected))


def test_a_mask_is_never_a_jpeg(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    with pytest.raises(JaxsegError, match="JPEG would change"):
        write_image(
            tmp_path / "m.jpg", GREY[..., None], open_image(tmp_path / "a.png", ReadRequest())
        )


def test_an_overlay_tints_each_class_and_leaves_the_background():
    classes = np.zeros((3, *GREY.shape), np.uint8)
    classes[1, 5:15, 5:15], classes[1, 20:30, 20:30] = 1, 2
    picture = overlay(np.full((3, *RGB.shape), 100, np.uint8), classes)
    assert (picture[classes[1] == 0] == 100).all()
    assert len({tuple(picture[at]) for at in ((0, 0), (5, 5), (10, 10), (25, 25))}) == 4
