import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from jaxseg.errors import JaxsegError
from jaxseg.io import open_image, write_image
from jaxseg.io.axes import Wanted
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
    image = open_image(tmp_path / "a.TIFF", Wanted(2, 3))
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
        image = open_image(tmp_path / "a.tif", Wanted(spatial_dims))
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
    found = open_image(tmp_path / "a.tif", Wanted(2, 3)).read(np.s_[3:30, 9:50])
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
    write_image(tmp_path / "m.tif", GREY[..., None], open_image(tmp_path / "a.tif", Wanted(2, 3)))
    with (
        tifffile.TiffFile(tmp_path / "a.tif") as image,
        tifffile.TiffFile(tmp_path / "m.tif") as mask,
    ):
        assert mask.geotiff_metadata == image.geotiff_metadata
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
    write_image(tmp_path / "m.tif", mask[..., None], open_image(tmp_path / "a.tif", Wanted(3)))
    with tifffile.TiffFile(tmp_path / "m.tif") as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert [pixels[f"PhysicalSize{axis}"] for axis in "ZYX"] == [2, 0.5, 0.25]
        assert_array_equal(file.asarray(), mask)
