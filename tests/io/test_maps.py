"""Maps and slides, against GDAL and OpenSlide."""

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from jaxseg.errors import JaxsegError
from jaxseg.io import find_cases, open_image, write_image
from jaxseg.io.axes import Reading, ReadRequest
from tests.io.files import GREY, RGB, geotiff_tags, write_slide

pytestmark = pytest.mark.filterwarnings("ignore:Dataset has no geotransform", "ignore:Use `@`")

TURNED = rasterio.Affine(8, 6, 5e5, 6, -8, 4e6)
LARGE = np.random.default_rng(0).integers(0, 256, (1104, 1312, 3), np.uint8)
GAPS = GREY < 60


def opened(path, channels=1, **reading):
    return open_image(path, ReadRequest(2, channels, reading=Reading(**reading)))


def save(path, pixels, driver="GTiff", **options):
    height, width, count = pixels.shape
    place = {"crs": "EPSG:32633", "transform": TURNED, "dtype": pixels.dtype}
    dataset = rasterio.open(path, "w", driver, width, height, count, **place, **options)
    dataset.write(np.moveaxis(pixels, -1, 0))
    return dataset


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("float32", np.nan), ("float32", -3.4e38), ("int16", -9999), ("uint8", 0), ("uint8", 255)],
)
def test_declared_nodata_is_where_gdal_has_it(tmp_path, dtype, nodata):
    pixels = np.where(GAPS[..., None], nodata, RGB.astype(float)).astype(dtype)
    save(tmp_path / "a.tif", pixels, nodata=nodata).close()
    values, gaps = opened(tmp_path / "a.tif", 3).read_with_gaps()
    with rasterio.open(tmp_path / "a.tif") as dataset:
        assert_array_equal(gaps, dataset.dataset_mask() == 0)
    assert_array_equal(values, RGB * ~GAPS[..., None])


@pytest.mark.parametrize("kind", ["internal", "beside", "alpha"])
def test_a_mask_band_marks_nodata_and_is_no_slice(tmp_path, kind):
    if kind == "alpha":
        pixels = np.dstack([RGB, ~GAPS * np.uint8(255)])
        save(tmp_path / "a.tif", pixels, photometric="RGB", alpha="YES").close()
    else:
        with (
            rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "internal"),
            save(tmp_path / "a.tif", GREY[..., None]) as dataset,
        ):
            dataset.write_mask(~GAPS)
            dataset.build_overviews([2])
    image = opened(tmp_path / "a.tif")
    assert image.shape == GREY.shape
    assert_array_equal(image.read_with_gaps(np.s_[3:30, 9:50])[1], GAPS[3:30, 9:50])
    assert not opened(tmp_path / "a.tif", nodata="none").has_nodata
    if kind != "alpha":
        assert opened(tmp_path / "a.tif", level=1).read_with_gaps()[1].shape == (19, 26)


def test_tiles_that_were_never_written_are_nodata(tmp_path):
    tiles = iter([np.ones((16, 16), np.int16), None])
    layout = {"shape": (16, 32), "dtype": np.int16, "tile": (16, 16)}
    tifffile.imwrite(tmp_path / "a.tif", tiles, extratags=geotiff_tags(-9), **layout)
    for box in (None, np.s_[0:9, 0:32]):
        assert_array_equal(opened(tmp_path / "a.tif").read_with_gaps(box)[1][0], np.arange(32) > 15)


@pytest.mark.parametrize("output", ["m.tif", "m.png"])
@pytest.mark.parametrize("names", [("a.tif", "a.tfw"), ("a.jpg", "a.JGW"), ("a.png", "a.wld")])
def test_a_world_file_is_kept(tmp_path, caplog, names, output):
    Image.fromarray(GREY).save(tmp_path / names[0])
    (tmp_path / names[1]).write_text("8\r\n6\r\n5\r\n-7\r\n500000.25\r\n4000000\r\n")
    (tmp_path / "a.prj").write_text("The projection")
    (case,) = find_cases([tmp_path])
    write_image(tmp_path / output, GREY[..., None], case.open(ReadRequest()))
    with rasterio.open(tmp_path / names[0]) as image, rasterio.open(tmp_path / output) as mask:
        assert mask.transform == image.transform != rasterio.Affine.identity()
    assert (tmp_path / "m.prj").read_text() == "The projection" and not caplog.text


@pytest.mark.parametrize("channels", [1, 2])
def test_a_large_maps_mask_is_cloud_optimised(tmp_path, channels):
    save(tmp_path / "a.tif", LARGE).close()
    mask = LARGE[..., :channels] % 3
    write_image(tmp_path / "m.tif", mask, opened(tmp_path / "a.tif", 3), nodata=255)
    with rasterio.open(tmp_path / "m.tif") as dataset:
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (dataset.transform, dataset.crs, dataset.nodata) == (TURNED, "EPSG:32633", 255)
        assert dataset.overviews(1) == [2, 4, 8]
        assert_array_equal(dataset.read(channels), mask[..., -1])
    with rasterio.open(tmp_path / "m.tif", overview_level=1) as dataset:
        assert_array_equal(dataset.read(1), mask[::4, ::4, 0])
    with tifffile.TiffFile(tmp_path / "m.tif") as file:
        order = [page.offset for page in file.pages]
        order += [offset for page in list(file.pages)[::-1] for offset in page.dataoffsets]
    assert order == sorted(order)
    again = opened(tmp_path / "m.tif", channels, nodata="none")
    assert_array_equal(again.read(), mask)
    assert_array_equal(again.levels[1].read(), mask[::4, ::4])


@pytest.mark.parametrize("anchor", ["Area", "Point"])
def test_an_overviews_mask_covers_the_same_ground(tmp_path, anchor):
    with save(tmp_path / "a.tif", RGB) as dataset:
        dataset.update_tags(AREA_OR_POINT=anchor)
        dataset.build_overviews([4])
    image = opened(tmp_path / "a.tif", 3, level=1)
    write_image(tmp_path / "m.tif", image.read(), image)
    with (
        rasterio.open(tmp_path / "a.tif", overview_level=0) as level,
        rasterio.open(tmp_path / "m.tif") as mask,
    ):
        assert_array_equal(mask.read(), level.read())
        assert_allclose(mask.transform, level.transform, rtol=1e-12)


def write_mosaic(path, source):
    band = (
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource>'
    )
    path.write_text(
        '<VRTDataset rasterXSize="51" rasterYSize="37"><SRS>EPSG:32633</SRS>'
        f"<GeoTransform>{str(TURNED.to_gdal())[1:-1]}</GeoTransform>"
        f'<VRTRasterBand dataType="Byte" band="1"><NoDataValue>7</NoDataValue>{band}'
        "</VRTRasterBand></VRTDataset>"
    )


@pytest.mark.parametrize("name", ["a.jp2", "a.vrt"])
def test_jpeg_2000_and_mosaics(tmp_path, name):
    save(tmp_path / "a.jp2", GREY[..., None], "JP2OpenJPEG", quality=100, reversible=True).close()
    write_mosaic(tmp_path / "a.vrt", "a.jp2")
    image = opened(tmp_path / name)
    expected = np.where(image.nodata == GREY, 0, GREY)
    assert image.nodata == (7 if name == "a.vrt" else None)
    assert_array_equal(image.read(np.s_[3:30, 9:50])[..., 0], expected[3:30, 9:50])
    write_image(tmp_path / "m.tif", image.read(), image)
    with rasterio.open(tmp_path / "m.tif") as mask:
        assert (mask.transform, mask.crs, mask.nodata) == (TURNED, "EPSG:32633", None)


def test_a_mosaic_is_only_ever_made_of_files(tmp_path):
    write_mosaic(tmp_path / "inner.vrt", "/vsimem/elsewhere.tif")
    write_mosaic(tmp_path / "a.vrt", "inner.vrt")
    with pytest.raises(JaxsegError, match="not a file on this machine"):
        opened(tmp_path / "a.vrt")


@pytest.mark.parametrize("kind", ["svs", "ndpi", "ome", "generic"])
def test_a_slide_has_microns_and_levels(tmp_path, caplog, kind):
    levels = write_slide(tmp_path / "a.tif", LARGE, kind)
    for number, level in enumerate(levels):
        image = opened(tmp_path / "a.tif", 3, level=number)
        assert image.spacing == pytest.approx(dict.fromkeys("XY", 0.25 * 4**number))
        assert_array_equal(image.read(np.s_[3:60, 9:70]), level[3:60, 9:70])
    assert "images" not in caplog.text
    with pytest.raises(JaxsegError, match="no level 3: 0 is 1104x1312, 1 is 276x328"):
        opened(tmp_path / "a.tif", 3, level=3)


@pytest.mark.parametrize("name", ["m.tif", "m.ome.tif"])
def test_a_slides_mask_is_a_pyramid_with_its_scale(tmp_path, name):
    write_slide(tmp_path / "a.svs", LARGE)
    mask = LARGE[..., :1] % 3
    write_image(tmp_path / name, mask, opened(tmp_path / "a.svs", 3))
    again = opened(tmp_path / name)
    assert (again.spacing, len(again.levels)) == ({"X": 0.25, "Y": 0.25}, 3)
    assert_array_equal(again.read(), mask)
    assert_array_equal(again.levels[1].read(), mask[::4, ::4])
    with pytest.importorskip("openslide").OpenSlide(tmp_path / name) as slide:
        assert slide.level_downsamples == (1, 2, 4, 8)
        assert float(slide.properties["openslide.mpp-x"]) == 0.25
        region = np.asarray(slide.read_region((0, 0), 1, slide.level_dimensions[1]))
    assert_array_equal(region[..., :1], mask[::2, ::2])


def test_an_ome_zarr_pyramid_has_levels_and_so_has_its_mask(tmp_path):
    write_slide(tmp_path / "a.svs", LARGE)
    write_image(tmp_path / "m.zarr", LARGE[..., :1], opened(tmp_path / "a.svs", 3))
    level = opened(tmp_path / "m.zarr", level=2)
    assert (level.spacing, level.unit) == ({"X": 1, "Y": 1}, "µm")
    assert_array_equal(level.read(), LARGE[::4, ::4, :1])


@pytest.mark.parametrize("name", ["a.tif", "a.jp2", "a.png"])
def test_a_fourth_band_that_the_model_takes_is_data(tmp_path, name):
    bands = np.dstack([RGB, GREY * ~GAPS])
    lossless = {"quality": 100, "reversible": True, "alpha": True}
    driver, options = {"tif": ("GTiff", {}), "jp2": ("JP2OpenJPEG", lossless), "png": ("PNG", {})}[
        name[2:]
    ]
    save(tmp_path / name, bands, driver, **options).close()
    assert opened(tmp_path / name, 3).alpha
    image = opened(tmp_path / name, 4)
    assert not (image.alpha or image.has_nodata)
    assert_array_equal(image.read(), bands)


@pytest.mark.parametrize("size", [GREY.shape, LARGE.shape[:2]], ids=["small", "large"])
def test_control_points_reach_the_mask(tmp_path, size):
    corners = [(0, 0, 5, 9), (0, 30, 8, 9), (20, 0, 5, 7)]
    place = {
        "gcps": [rasterio.control.GroundControlPoint(*row) for row in corners],
        "crs": "EPSG:4326",
    }
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", *size[::-1], 1, dtype="uint8", **place).close()
    write_image(tmp_path / "m.tif", np.ones((*size, 4), np.uint8), opened(tmp_path / "a.tif"))
    with rasterio.open(tmp_path / "m.tif") as mask:
        points, system = mask.gcps
        assert "alpha" not in [kind.name for kind in mask.colorinterp]
    assert ([(p.row, p.col, p.x, p.y) for p in points], system) == (corners, "EPSG:4326")


def test_overviews_that_gdal_adds_to_any_tiff_do_not_damage_it(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=geotiff_tags())
    with rasterio.open(tmp_path / "a.tif", "r+") as dataset:
        dataset.build_overviews([2])
    assert_array_equal(opened(tmp_path / "a.tif", 3).read(), RGB)


def test_a_stack_of_maps_keeps_its_slices_and_its_place(tmp_path):
    stack = np.stack([GREY] * 5)
    tifffile.imwrite(tmp_path / "a.tif", stack, extratags=geotiff_tags())
    write_image(tmp_path / "m.tif", stack[..., None], opened(tmp_path / "a.tif"))
    assert_array_equal(opened(tmp_path / "m.tif").read()[..., 0], stack)
    with rasterio.open(tmp_path / "m.tif") as mask:
        assert (mask.res, mask.crs) == ((10, 10), "EPSG:32633")
