"""Files that hold several images."""

import h5py
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from jaxseg.errors import JaxsegError
from jaxseg.io import find_cases, open_image
from jaxseg.io.axes import Reading, ReadRequest
from tests.io.files import GREY, RGB, VOLUME, write_ome_zarr

zarr = pytest.importorskip("zarr")

SCANS = [GREY, GREY[::-1], 255 - GREY]


def opened(path, series=None, spatial_dims=2, channels=1):
    return open_image(path, ReadRequest(spatial_dims, channels, reading=Reading(series)))


def write_positions(path):
    with tifffile.TiffWriter(path) as file:
        for number, scan in enumerate(SCANS, 1):
            file.write(scan, metadata={"PhysicalSizeX": number, "PhysicalSizeY": number})


def write_mosaic(path):
    tifffile.imwrite(path, SCANS, photometric="minisblack", metadata={"axes": "RYX"})


def write_store(path, folders, **attributes):
    zarr.open_group(path, mode="w", zarr_format=2).attrs.update(attributes)
    for folder, scan in zip(folders, SCANS, strict=True):
        write_ome_zarr(path / folder, scan[None, None, None], 2)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["notes"] = np.arange(3)
        for key, scan in zip(("t/2", "t/10", "u"), SCANS, strict=True):
            file[key] = scan


def write_group(path):
    group = zarr.open_group(path, mode="w")
    for key, scan in zip("abc", SCANS, strict=True):
        group.create_array(key, data=scan)


SEVERAL = {
    "a.ome.tif": (write_positions, "1 2 3"),
    "a.tif": (write_mosaic, "1 2 3"),
    "a.ome.zarr": (lambda p: write_store(p, "012", **{"bioformats2raw.layout": 3}), "1 2 3"),
    "a.zarr": (
        lambda p: write_store(p, ["A/2/0", "A/10/0", "B/1/0"], plate={}),
        "A_2_0 A_10_0 B_1_0",
    ),
    "a.ZARR": (write_group, "a b c"),
    "a.h5": (write_hdf5, "t_2 t_10 u"),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_images_are_listed_and_each_can_be_picked(tmp_path, name):
    write, endings = SEVERAL[name]
    write(tmp_path / name)
    for spatial_dims in (2, 3):
        with pytest.raises(JaxsegError, match=r"(?s)holds 3 images.*--series.*3: .*37x51"):
            opened(tmp_path / name, spatial_dims=spatial_dims)
    with pytest.raises(JaxsegError, match="'4' names 0 of them"):
        opened(tmp_path / name, "4")
    wanted = ReadRequest(reading=Reading("all"))
    cases = find_cases([tmp_path])[0].each_series(wanted)
    assert [case.name for case in cases] == [f"a_{ending}" for ending in endings.split()]
    for number, (case, scan) in enumerate(zip(cases, SCANS, strict=True), 1):
        assert_array_equal(case.open(wanted).read().squeeze(), scan)
        assert_array_equal(opened(tmp_path / name, str(number)).read().squeeze(), scan)


def test_an_ome_dataset_with_a_file_for_each_position(tmp_path):
    pixels = (
        'DimensionOrder="XYZCT" Type="uint8" SizeX="51" SizeY="37" SizeZ="1" SizeC="1" SizeT="1"'
    )
    images = "".join(
        f'<Image><Pixels {pixels} PhysicalSizeX="{n + 1}"><Channel/><TiffData>'
        f'<UUID FileName="{n}.ome.tif">id{n}</UUID></TiffData></Pixels></Image>'
        for n in range(3)
    )
    for number, scan in enumerate(SCANS):
        xml = f'<?xml version="1.0"?><OME UUID="id{number}">{images}</OME>'
        tifffile.imwrite(
            tmp_path / f"{number}.ome.tif", scan, description=xml, metadata=None, ome=False
        )
    for number, scan in enumerate(SCANS):
        image = opened(tmp_path / f"{number}.ome.tif")
        assert_array_equal(image.read(np.s_[1:30, 2:50])[..., 0], scan[1:30, 2:50])
        assert image.spacing == {"X": number + 1}
    (tmp_path / "2.ome.tif").unlink()
    with pytest.raises(JaxsegError, match=r"2\.ome\.tif, which is missing"):
        opened(tmp_path / "0.ome.tif")


def test_each_position_has_its_own_spacing(tmp_path):
    write_positions(tmp_path / "a.ome.tif")
    assert opened(tmp_path / "a.ome.tif", "Image2").spacing == {"X": 3, "Y": 3}


@pytest.mark.parametrize("title", ["macro", "label image", "slide.vsi - Overview"])
def test_an_overview_is_never_taken_for_the_scan(tmp_path, caplog, title):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(np.tile(RGB, (2, 1, 1)), metadata={"Name": title})
        file.write(RGB, metadata={"Name": "20x"})
    for series in (None, "all", "2", "20x"):
        assert_array_equal(opened(tmp_path / "a.ome.tif", series, channels=3).read(), RGB)
    assert title in caplog.text
    assert opened(tmp_path / "a.ome.tif", title, channels=3).shape == (74, 51)


def test_nor_is_one_that_only_bioformats_xml_names(tmp_path):
    store = tmp_path / "a.zarr"
    zarr.open_group(store, mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    write_ome_zarr(store / "0", GREY[None, None, None, :9], 2)
    write_ome_zarr(store / "1", GREY[None, None, None], 2)
    (store / "OME").mkdir()
    (store / "OME/METADATA.ome.xml").write_text('<OME><Image Name="macro image"/><Image/></OME>')
    assert_array_equal(opened(store).read().squeeze(), GREY)


def test_nor_is_a_thumbnail_that_comes_first(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(GREY[:9, :20], subfiletype=1, metadata=None)
        file.write(GREY, metadata=None)
    assert_array_equal(opened(tmp_path / "a.tif").read().squeeze(), GREY)


def test_nor_is_a_thumbnail_of_the_scans_size(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        for pixels, tile in ((RGB, (16, 16)), (~RGB, None)):
            file.write(pixels, tile=tile, description="Aperio Image Library", metadata=None)
    assert_array_equal(opened(tmp_path / "a.svs", channels=3).read(), RGB)


def test_a_label_of_the_scans_size_is_an_image(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        for title in ("raw", "label"):
            file.write(GREY, metadata={"Name": title})
    with pytest.raises(JaxsegError, match="holds 2 images"):
        opened(tmp_path / "a.ome.tif")


def test_ome_zarr_06_has_axes_units_and_a_sequence_of_transformations(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("s0", data=VOLUME[:3])
    space = [
        {"name": name, "type": "space", "unit": unit}
        for name, unit in (("row", "micrometer"), ("column", "nanometer"))
    ]
    steps = [
        {"type": "scale", "scale": [1, 0.5, 250]},
        {"type": "translation", "translation": [0, 2, 7]},
    ]
    ends = {"input": {"path": "s0"}, "output": {"name": "own"}}
    sequence = {"type": "sequence", "transformations": steps, **ends}
    systems = [
        {"name": "other", "axes": []},
        {"name": "own", "axes": [{"name": "stain", "type": "channel"}, *space]},
    ]
    datasets = [{"path": "s0", "coordinateTransformations": [sequence]}]
    group.attrs["ome"] = {"multiscales": [{"coordinateSystems": systems, "datasets": datasets}]}
    image = opened(tmp_path / "a.zarr", spatial_dims=3)
    assert (image.axes, image.unit) == ("CYX", "nm")
    assert (image.spacing, image.origin) == ({"Y": 500, "X": 250}, {"Y": 2000, "X": 7})
