"""HDF5, N5, MRC and folders of slices, as their own libraries and programs write them."""

import json

import h5py
import mrcfile
import numpy as np
import pytest
import tensorstore
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from jaxseg.errors import JaxsegError
from jaxseg.io import find_cases, open_image, write_image
from jaxseg.io.axes import Reading, ReadRequest
from jaxseg.io.sources import source_files
from tests.io.files import VOLUME, seen, write_n5, write_slices

BYTES = VOLUME.astype(np.uint8)
BOX = np.s_[2:6, 3:18, 5:9]
NANOMETRES = {"Z": 40, "Y": 5, "X": 4}


@pytest.mark.parametrize(
    ("attributes", "unit"),
    [
        ({"element_size_um": np.float32([0.04, 0.005, 0.004])}, "nm"),
        ({"resolution": [40, 5, 4]}, None),
        ({"voxel_size": [40, 5, 4], "units": np.bytes_(["nm"] * 3)}, "nm"),
        ({"resolution": [1, 1, 1], "element_size_um": [0.04, 0.005, 0.004]}, "nm"),
    ],
)
def test_hdf5s_conventions_for_a_spacing(tmp_path, attributes, unit):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("volumes/raw", data=VOLUME.astype(">i2")).attrs.update(attributes)
    for path in ("a.h5", "a.h5/volumes", "a.h5/volumes/raw"):
        image = open_image(tmp_path / path, ReadRequest(2)).in_unit("nm")
        assert (image.spacing, image.unit) == (NANOMETRES, unit)
        assert_array_equal(image.read(BOX)[..., 0], VOLUME[BOX])
    with pytest.raises(JaxsegError, match=r"(?s)has no 'raw'.*volumes/raw"):
        open_image(tmp_path / "a.h5/raw", ReadRequest(3))


def test_ilastiks_axes_are_kept_in_the_mask(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = VOLUME.T[None, ..., None]
        file["data"].attrs["axistags"] = json.dumps({"axes": [{"key": key} for key in "txyzc"]})
    image = open_image(tmp_path / "a.h5", ReadRequest(3))
    assert_array_equal(image.read()[..., 0], VOLUME)
    write_image(tmp_path / "m.h5", image.read(), image)
    with h5py.File(tmp_path / "m.h5") as file:
        assert_array_equal(file["mask"], VOLUME.T)


def test_a_virtual_dataset_needs_its_parts(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["raw"] = VOLUME
    layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "raw", VOLUME.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    assert_array_equal(seen(tmp_path / "a.h5", 1, 3)[..., 0], VOLUME)
    assert tmp_path / "part.h5" in source_files(*find_cases([tmp_path / "a.h5"]))
    (tmp_path / "part.h5").unlink()
    with pytest.raises(JaxsegError, match=r"part\.h5, which is missing"):
        seen(tmp_path / "a.h5", 1, 3)


@pytest.mark.parametrize(
    "attributes",
    [
        {"pixelResolution": {"dimensions": [4, 5, 40], "unit": "nm"}},
        {"resolution": [4, 5, 40], "units": ["nm"] * 3},
        {"transform": {"axes": list("zyx"), "scale": [40, 5, 4], "units": ["nm"] * 3}},
    ],
)
def test_an_n5_pyramid(tmp_path, attributes):
    write_n5(tmp_path / "a.n5/raw/s0", VOLUME)
    write_n5(tmp_path / "a.n5/raw/s1", VOLUME[:, ::2, ::3], downsamplingFactors=[3, 2, 1])
    (tmp_path / "a.n5/raw/attributes.json").write_text(json.dumps(attributes))
    image = open_image(tmp_path / "a.n5", ReadRequest(3))
    assert (image.spacing, image.unit) == (NANOMETRES, "nm")
    assert_array_equal(image.read(BOX)[..., 0], VOLUME[BOX])
    for level in (*image.levels, open_image(tmp_path / "a.n5/raw/s1", ReadRequest(3))):
        assert level.spacing == {"Z": 40, "Y": 10, "X": 12}


@pytest.mark.parametrize("name", ["m.h5", "m.n5", "m.mrc"])
@pytest.mark.parametrize("rank", [2, 3])
def test_probabilities_keep_their_channels_and_their_spacing(tmp_path, name, rank):
    values = np.random.default_rng(0).random((*VOLUME.shape[-rank:], 2), np.float32)
    np.save(tmp_path / "a.npy", values)
    wanted = ReadRequest(rank, 2, reading=Reading(spacing=(40, 5, 4)[-rank:], unit="nm"))
    like = open_image(tmp_path / "a.npy", wanted)
    write_image(tmp_path / name, values, like)
    again = open_image(
        tmp_path / name, ReadRequest(rank, 2, "CYX" if (name, rank) == ("m.mrc", 2) else None)
    )
    assert_array_equal(again.read(), values)
    assert again.in_unit("nm").spacing == pytest.approx(like.spacing)
    if name == "m.n5":
        array = tensorstore.open({"driver": "n5", "kvstore": f"file://{tmp_path / name}"}).result()
        assert array.domain.labels == (*"xyz"[:rank], "c")


@pytest.mark.parametrize("name", ["a.mrc", "a.map.gz"])
def test_an_mrc_mask_lies_in_its_images_cell(tmp_path, name):
    placing = {"mapc": 3, "mapr": 1, "maps": 2, "nystart": -21, "origin": (1, 2, 3)}
    with mrcfile.new(tmp_path / name, VOLUME, "gzip" if "gz" in name else None) as file:
        file.voxel_size = (2, 3, 13.5)
        for key, value in placing.items():
            file.header[key] = value
    image = open_image(tmp_path / name, ReadRequest(3))
    assert (image.spacing, image.unit) == ({"X": 13.5, "Y": 2, "Z": 3}, "Å")
    assert_array_equal(image.read(BOX)[..., 0], VOLUME[BOX])
    write_image(tmp_path / "m.mrc", BYTES[..., None], image)
    assert mrcfile.validate(tmp_path / "m.mrc")
    with mrcfile.open(tmp_path / "m.mrc") as mask:
        assert_array_equal(mask.data, BYTES)
        assert_allclose(mask.voxel_size.item(), (2, 3, 13.5))
        assert {key: mask.header[key].item() for key in placing} == placing


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_imods_unsigned_bytes_and_a_header_without_its_stamp(tmp_path):
    mrcfile.write(tmp_path / "a.rec", BYTES.view(np.int8))
    assert_array_equal(seen(tmp_path / "a.rec", 1, 3)[..., 0], BYTES.view(np.int8))
    data = bytearray((tmp_path / "a.rec").read_bytes())
    data[152:156] = b"IMOD"
    data[208:216] = bytes(8)
    (tmp_path / "a.rec").write_bytes(data)
    assert_array_equal(seen(tmp_path / "a.rec", 1, 3)[..., 0], BYTES)
    (tmp_path / "a.rec").write_bytes(data[:-9])
    with pytest.raises(JaxsegError, match="truncated"):
        seen(tmp_path / "a.rec", 1, 3)


def test_another_programs_rec_file_is_neither_an_image_nor_damaged(tmp_path):
    mrcfile.write(tmp_path / "a.rec", VOLUME)
    VOLUME.tofile(tmp_path / "philips.REC")
    assert [case.name for case in find_cases([tmp_path])] == ["a"]
    with pytest.raises(JaxsegError, match="PAR/REC"):
        seen(tmp_path / "philips.REC", 1, 3)


def test_mrcs_stacks_are_not_volumes(tmp_path):
    mrcfile.write(tmp_path / "a.mrcs", VOLUME)
    mrcfile.write(tmp_path / "a.mrc", np.stack([VOLUME, -VOLUME]))
    for name, message in (("a.mrcs", "7 separate pictures"), ("a.mrc", "holds 2 images")):
        with pytest.raises(JaxsegError, match=message):
            seen(tmp_path / name, 1, 3)
    second = open_image(tmp_path / "a.mrc", ReadRequest(3, reading=Reading("2")))
    assert_array_equal(second.read()[..., 0], -VOLUME)


@pytest.mark.parametrize("pattern", ["{}.png", "scan2_{:04}.tif", "t3_z{}_c1.bmp"])
def test_numbered_slices_are_one_volume_for_a_3d_model(tmp_path, caplog, pattern):
    write_slices(tmp_path / "a", BYTES, pattern)
    Image.fromarray(BYTES[0, :5]).save(tmp_path / "a/preview.png")
    assert len(find_cases([tmp_path / "a"])) == 8
    for folder in (tmp_path, tmp_path / "a"):
        (case,) = find_cases([folder], stacks_slices=True)
        assert_array_equal(case.open(ReadRequest(3)).read(BOX)[..., 0], BYTES[BOX])
    assert "preview.png" in caplog.text


def test_slices_that_are_not_one_volume(tmp_path):
    write_slices(tmp_path, BYTES, "z{}_c1.png")
    write_slices(tmp_path, ~BYTES, "z{}_c2.png")
    with pytest.raises(JaxsegError, match=r"2: z\*_c2.png, 7 slices"):
        seen(tmp_path, 1, 3)
    second = ReadRequest(3, reading=Reading("2"))
    assert_array_equal(open_image(tmp_path, second).read()[..., 0], ~BYTES)
    Image.fromarray(BYTES[0, :5]).save(tmp_path / "z9_c2.png")
    with pytest.raises(JaxsegError, match=r"z9_c2\.png is 5x21"):
        open_image(tmp_path, second)
    (tmp_path / "z9_c2.png").unlink()
    with pytest.raises(JaxsegError, match=r"missing .* between z8_c2\.png and z10_c2\.png"):
        open_image(tmp_path, second)


def test_numbered_stacks_stay_separate_volumes(tmp_path):
    for number in range(2):
        tifffile.imwrite(tmp_path / f"{number}.tif", VOLUME)
    assert len(find_cases([tmp_path], stacks_slices=True)) == 2
