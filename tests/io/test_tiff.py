import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from jaxseg.errors import JaxsegError
from jaxseg.io import open_image, write_image
from jaxseg.io.axes import ReadRequest
from tests.io.files import GREY, RGB, VOLUME, seen

PLANES = np.moveaxis(RGB, -1, 0)
FORMS = {
    "plain": (RGB, {}),
    "bigtiff": (RGB, {"bigtiff": True, "byteorder": ">"}),
    "strips": (RGB, {"rowsperstrip": 5, "compression": "lzw", "predictor": True}),
    "tiled": (RGB, {"tile": (16, 32), "compression": "zstd"}),
    "planar": (PLANES, {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 16)}),
    "pages": (PLANES, {"photometric": "minisblack", "metadata": None}),
    "bare": (PLANES, {"photometric": "minisblack"}),
    "ome": (PLANES, {"photometric": "minisblack", "ome": True, "metadata": {"axes": "CYX"}}),
    "imagej": (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_layout_reads_the_same_whole_and_in_boxes(tmp_path, form):
    tifffile.imwrite(tmp_path / "a.TIFF", FORMS[form][0], **FORMS[form][1])
    image = open_image(tmp_path / "a.TIFF", ReadRequest(2, 3))
    assert_array_equal(image.read(), RGB)
    for box in np.s_[0:1, 0:1], np.s_[7:33, 15:51], np.s_[36:37, 3:40]:
        assert_array_equal(image.read(box), RGB[box])


@pytest.mark.parametrize(
    "options",
    [{}, {"ome": True, "metadata": {"axes": "ZYX"}}, {"tile": (16, 16, 16), "volumetric": True}],
    ids=str,
)
def test_a_stack_is_a_volume(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, **options)
    for spatial_dims in (2, 3):
        image = open_image(tmp_path / "a.tif", ReadRequest(spatial_dims))
        assert_array_equal(image.read()[..., 0], VOLUME)
        assert_array_equal(image.read(np.s_[2:5, 3:18, 0:9])[..., 0], VOLUME[2:5, 3:18, 0:9])


def test_a_stack_that_was_written_page_by_page(tmp_path):
    for plane in VOLUME:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    assert_array_equal(seen(tmp_path / "a.tif", 1, 3)[..., 0], VOLUME)


def test_jpeg_tiles_and_a_pyramid(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB, tile=(16, 16), compression="jpeg", subifds=1)
        file.write(RGB[::2, ::2], tile=(16, 16), compression="jpeg", subfiletype=1)
    found = open_image(tmp_path / "a.tif", ReadRequest(2, 3)).read(np.s_[3:30, 9:50])
    assert_array_equal(found, tifffile.imread(tmp_path / "a.tif")[3:30, 9:50])


@pytest.mark.parametrize("axis", [0, -1])
def test_five_float_bands_first_or_last(tmp_path, axis):
    bands = np.random.default_rng(0).normal(0, 1e4, (37, 51, 5)).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(bands, -1, axis))
    assert_array_equal(seen(tmp_path / "a.tif", 5), bands)


def test_depth_or_channels_is_asked_and_the_flag_settles_it(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES, photometric="minisblack")
    with pytest.raises(JaxsegError, match="--axes"):
        seen(tmp_path / "a.tif", 1)
    assert_array_equal(seen(tmp_path / "a.tif", 1, axes="zyx")[..., 0], PLANES)


def test_a_mask_keeps_geotiff_tags(tmp_path):
    tags = [
        (33550, "d", 3, (10.0, 10.0, 0.0), True),
        (33922, "d", 6, (0, 0, 0, 5e5, 4.2e6, 0), True),
        (34735, "H", 12, (1, 1, 0, 2, 1026, 34737, 4, 0, 3072, 0, 1, 32633), True),
        (34737, "s", 0, "UTM|", True),
    ]
    tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=tags, resolution=(300, 150))
    write_image(
        tmp_path / "m.tif", GREY[..., None], open_image(tmp_path / "a.tif", ReadRequest(2, 3))
    )
    with (
        tifffile.TiffFile(tmp_path / "a.tif") as image,
        tifffile.TiffFile(tmp_path / "m.tif") as mask,
    ):
        for key in ("ModelPixelScale", "ModelTiepoint"):
            assert mask.geotiff_metadata[key] == image.geotiff_metadata[key]
        assert mask.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32633
        assert mask.pages[0].resolution == (300, 150)
        assert_array_equal(mask.asarray(), GREY)


@pytest.mark.parametrize(
    "options",
    [
        {
            "ome": True,
            "metadata": {
                "axes": "ZYX",
                "PhysicalSizeX": 0.25,
                "PhysicalSizeY": 0.5,
                "PhysicalSizeZ": 2,
            },
        },
        {
            "imagej": True,
            "resolution": (4, 2),
            "metadata": {"axes": "ZYX", "spacing": 2, "unit": "um"},
        },
    ],
    ids=["ome", "imagej"],
)
def test_a_mask_keeps_a_microscopes_spacing(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, **options)
    mask = (VOLUME > 0).astype(np.uint8)
    write_image(tmp_path / "m.tif", mask[..., None], open_image(tmp_path / "a.tif", ReadRequest(3)))
    with tifffile.TiffFile(tmp_path / "m.tif") as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert [pixels[f"PhysicalSize{axis}"] for axis in "ZYX"] == [2, 0.5, 0.25]
        assert_array_equal(file.asarray(), mask)


PALETTE = np.random.default_rng(1).integers(0, 256, (3, 256)).astype(np.uint16) * 257
ALPHA = GREY[::-1, :, None] | 128
PREMULTIPLIED = np.dstack([RGB * (ALPHA / 255), ALPHA]).astype(np.uint8)
KINDS = {
    "1-bit white": (GREY > 99, {"photometric": "miniswhite"}),
    "1-bit black": (GREY > 99, {"photometric": "minisblack"}),
    "2-bit white": (GREY >> 6, {"photometric": "miniswhite", "bitspersample": 2}),
    "4-bit": (GREY >> 4, {"bitspersample": 4}),
    "8-bit white": (GREY, {"photometric": "miniswhite"}),
    "palette": (GREY, {"colormap": PALETTE}),
    "premultiplied": (PREMULTIPLIED, {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
    "straight": (PREMULTIPLIED, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
    "ink": (PREMULTIPLIED, {"photometric": "separated"}),
    "lab": (RGB, {"photometric": "cielab"}),
    "ycbcr": (RGB, {"photometric": "ycbcr", "subsampling": (1, 1), "compression": "zlib"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_sample_reads_as_pillow_shows_it_or_as_stored(tmp_path, kind):
    stored, options = KINDS[kind]
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    with Image.open(tmp_path / "a.tif") as picture:
        assert_array_equal(seen(tmp_path / "a.tif"), picture.convert("RGB"))
    found = open_image(tmp_path / "a.tif", ReadRequest(stored=True)).read()
    assert_array_equal(found, np.atleast_3d(stored))


def test_inversion_leaves_opacity_alone(tmp_path):
    both = np.dstack([GREY, ALPHA])
    tifffile.imwrite(tmp_path / "a.tif", both, photometric="miniswhite", extrasamples=[2])
    found = open_image(tmp_path / "a.tif", ReadRequest()).read()
    assert_array_equal(found, np.dstack([255 - GREY, ALPHA]))


def test_each_page_has_its_own_palette(tmp_path):
    for table in (PALETTE, PALETTE[::-1]):
        tifffile.imwrite(tmp_path / "a.tif", GREY, colormap=table, metadata=None, append=True)
    colours = (PALETTE.T >> 8)[GREY]
    assert_array_equal(seen(tmp_path / "a.tif", 3, 3), [colours, colours[..., ::-1]])


@pytest.mark.parametrize("display", [{"colormap": PALETTE}, {"photometric": "miniswhite"}])
def test_fijis_display_tables_leave_intensities_alone(tmp_path, display):
    description = tifffile.imagej_description(GREY.shape)
    tifffile.imwrite(tmp_path / "a.tif", GREY, description=description, metadata=None, **display)
    assert_array_equal(seen(tmp_path / "a.tif", 1)[..., 0], GREY)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_time_is_neither_depth_nor_channels(tmp_path, caplog, kind):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, metadata={"axes": "TYX"}, **{kind: True})
    with pytest.raises(JaxsegError, match=r"7 points in time.*--axes ZYX"):
        seen(tmp_path / "a.tif", 1, 3)
    assert_array_equal(seen(tmp_path / "a.tif", 1, 3, "ZYX")[..., 0], VOLUME)
    image = open_image(tmp_path / "a.tif", ReadRequest(2, 7))
    assert (image.shape, image.channels) == (VOLUME.shape, 1) and "time" in caplog.text
    write_image(tmp_path / "m.tif", image.read(), image)
    with tifffile.TiffFile(tmp_path / "m.tif") as mask:
        assert mask.series[0].axes == "TYX"
    tifffile.imwrite(
        tmp_path / "a.tif", np.stack([VOLUME] * 2), metadata={"axes": "TZYX"}, **{kind: True}
    )
    with pytest.raises(JaxsegError, match="a volume at each of 2 points in time"):
        seen(tmp_path / "a.tif", 2, 3)


OME_SIZES = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}


@pytest.mark.parametrize(
    ("kind", "metadata", "spacing", "unit"),
    [
        (
            "ome",
            {**OME_SIZES, "PhysicalSizeZ": 2, "PhysicalSizeZUnit": "mm"},
            [0.25, 0.5, 2e3],
            "µm",
        ),
        ("imagej", {"unit": "nm", "spacing": 2, "zunit": "micron"}, [2.5e-4, 5e-4, 2], "µm"),
        ("imagej", {"unit": "mm", "spacing": 2}, [0.25, 0.5, 2], "mm"),
        ("imagej", {"unit": "pixel"}, [], None),
    ],
)
def test_every_axis_has_the_same_unit(tmp_path, kind, metadata, spacing, unit):
    options = {kind: True, "resolution": (4, 2), "metadata": {"axes": "ZYX", **metadata}}
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, **options)
    image = open_image(tmp_path / "a.tif", ReadRequest(3))
    assert image.spacing == pytest.approx(dict(zip("XYZ", spacing, strict=False)))
    assert image.unit == unit
