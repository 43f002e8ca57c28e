"""A sound file is read, or else its codec is named. It is never called damaged."""

import json
import sys

import h5py
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from jaxseg.errors import JaxsegError
from tests.io.files import VOLUME, seen, write_n5

hdf5plugin = pytest.importorskip("hdf5plugin")
nrrd = pytest.importorskip("nrrd")
numcodecs = pytest.importorskip("numcodecs")
zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs")

ZARRS = {
    "lz4": {"compressors": numcodecs.LZ4()},
    "zstd": {"compressors": numcodecs.Zstd(checksum=True)},
    "lzma": {"compressors": numcodecs.LZMA()},
    "delta": {"filters": [numcodecs.Delta("<i2"), numcodecs.Shuffle(2)]},
    "numcodecs.lz4": {
        "compressors": {"name": "numcodecs.lz4", "configuration": {}},
        "zarr_format": 3,
    },
}


@pytest.mark.parametrize("codec", ZARRS)
def test_zarr(tmp_path, monkeypatch, codec):
    options = {"zarr_format": 2, "chunks": (4, 8, 8), **ZARRS[codec]}
    zarr.create_array(tmp_path / "a.zarr", data=VOLUME, **options)
    assert_array_equal(seen(tmp_path / "a.zarr", 1, 3)[..., 0], VOLUME)
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(JaxsegError, match=rf"codec {codec}.*jaxseg\[codecs\]"):
        seen(tmp_path / "a.zarr", 1, 3)


@pytest.mark.parametrize("codec", ["pickle", "home-made"])
def test_a_zarr_codec_that_is_unknown_or_could_run_code_is_only_named(tmp_path, codec):
    zarr.create_array(tmp_path / "a.zarr", data=VOLUME, zarr_format=2)
    header = tmp_path / "a.zarr" / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"filters": [{"id": codec}]}))
    with pytest.raises(JaxsegError, match=f"codec {codec}, which is missing"):
        seen(tmp_path / "a.zarr", 1, 3)


@pytest.mark.parametrize("encoding", ["raw", "ascii", "gzip", "bzip2"])
@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
def test_nrrd(tmp_path, name, encoding):
    nrrd.write(str(tmp_path / name), VOLUME.T, {"encoding": encoding})
    assert_array_equal(seen(tmp_path / name, 1, 3)[..., 0], VOLUME)


def test_a_nrrd_in_hex_or_in_many_files(tmp_path):
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 21 18 7\nendian: little\nencoding: "
    (tmp_path / "a.nrrd").write_text(f"{header}hex\n\n{VOLUME.tobytes().hex()}\n")
    for z, plane in enumerate(VOLUME):
        plane.tofile(tmp_path / f"{z}.raw")
    files = "".join(f"{z}.raw\n" for z in range(7))
    (tmp_path / "a.nhdr").write_text(f"{header}raw\ndata file: LIST\n{files}")
    (tmp_path / "b.nhdr").write_text(f"{header}raw\ndata file: %d.raw 0 6 1\n")
    for name in ("a.nrrd", "a.nhdr", "b.nhdr"):
        assert_array_equal(seen(tmp_path / name, 1, 3)[..., 0], VOLUME)
    (tmp_path / "a.nrrd").write_text(f"{header}zrl\n\n")
    with pytest.raises(JaxsegError, match="codec zrl"):
        seen(tmp_path / "a.nrrd", 1, 3)


def test_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("blosc", data=VOLUME, **hdf5plugin.Blosc())
        options = {"compression": 399, "allow_unknown_filter": True, "chunks": VOLUME.shape}
        unknown = file.create_dataset("unknown", VOLUME.shape, np.int16, **options)
        unknown.id.write_direct_chunk((0, 0, 0), b"packed")
    assert_array_equal(seen(tmp_path / "a.h5/blosc", 1, 3)[..., 0], VOLUME)
    with pytest.raises(JaxsegError, match="codec number 399"):
        seen(tmp_path / "a.h5/unknown", 1, 3)


@pytest.mark.parametrize("codec", ["raw", "gzip", "bzip2", "xz", "zstd", "blosc"])
def test_n5(tmp_path, codec):
    write_n5(
        tmp_path / "a.n5",
        VOLUME,
        compression={
            "type": codec,
            **({"cname": "lz4", "clevel": 5, "shuffle": 1} if codec == "blosc" else {}),
        },
    )
    assert_array_equal(seen(tmp_path / "a.n5", 1, 3)[..., 0], VOLUME)


def test_n5_and_tiff(tmp_path):
    (tmp_path / "a.n5").mkdir()
    layout = {"dimensions": [9, 9], "blockSize": [9, 9], "dataType": "uint8"}
    (tmp_path / "a.n5/attributes.json").write_text(
        json.dumps(layout | {"compression": {"type": "lz4"}})
    )
    tifffile.imwrite(tmp_path / "a.tif", VOLUME[0])
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.JBIG)
    for name, codec in (("a.n5", "lz4"), ("a.tif", "JBIG")):
        with pytest.raises(JaxsegError, match=f"codec {codec}"):
            seen(tmp_path / name, 1)
