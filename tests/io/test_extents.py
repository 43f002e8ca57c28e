"""From every format to every other, a mask covers the physical extent of its image.

Each file is written, and each mask is read, by its format's own library. Sizes are along z, y, x.
"""

import json

import h5py
import mrcfile
import nibabel
import numpy as np
import pytest
import rasterio
import tensorstore
import tifffile
from numpy.testing import assert_allclose
from PIL import Image

from jaxseg.io import open_image, write_image
from jaxseg.io.axes import ReadRequest
from tests.io import slides

nrrd = pytest.importorskip("nrrd")
pydicom = pytest.importorskip("pydicom")
sitk = pytest.importorskip("SimpleITK")
zarr = pytest.importorskip("zarr")

# The metres in each unit, and its name in OME-Zarr, in OME-TIFF and in plain ASCII.
UNITS = [
    (1e-10, "angstrom", "Å", "angstrom"),
    (1e-9, "nanometer", "nm", "nm"),
    (1e-6, "micrometer", "µm", "um"),
    (1e-3, "millimeter", "mm", "mm"),
    (1e-2, "centimeter", "cm", "cm"),
    (1.0, "meter", "m", "m"),
]
METRES = {name: metres for metres, *names in UNITS for name in names} | {"micron": 1e-6}
ANY = {
    kind: [None, *(unit[i] for unit in UNITS)] for i, kind in enumerate(("zarr", "ome", "ascii"), 1)
}


def write_nifti(path, array, sizes, unit):
    volume = nibabel.Nifti1Image(array.T, np.diag([*sizes[::-1], 1, 1][:4]))
    volume.header.set_xyzt_units(unit)
    nibabel.save(volume, path)


def write_nrrd(path, array, sizes, unit):
    header = {"space dimension": array.ndim, "space directions": np.diag(sizes[::-1])}
    nrrd.write(str(path), array.T, header | ({"space units": [unit] * array.ndim} if unit else {}))


def write_unoriented_nrrd(path, array, sizes, unit):
    header = {"spacings": sizes[::-1], **({"units": [unit] * array.ndim} if unit else {})}
    nrrd.write(str(path), array.T, header)


def write_metaimage(path, array, sizes, unit):
    volume = sitk.GetImageFromArray(array)
    volume.SetSpacing(sizes[::-1])
    sitk.WriteImage(volume, path)


def write_dicom(path, array, sizes, unit):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage
    dataset.set_pixel_data(array, "MONOCHROME2", 8)
    if unit:
        dataset.PixelSpacing = sizes[-2:]
        dataset.SpacingBetweenSlices = sizes[0]
    dataset.save_as(path, enforce_file_format=True)


def write_ome_tiff(path, array, sizes, unit):
    metadata = {"axes": "ZYX"[-array.ndim :]}
    for axis, size in zip(metadata["axes"] if unit else "", sizes, strict=False):
        metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
    tifffile.imwrite(path, array, metadata=metadata)


def write_imagej(path, array, sizes, unit):
    metadata = {"axes": "ZYX"[-array.ndim :], "spacing": sizes[0], "unit": unit or "a.u."}
    tifffile.imwrite(
        path, array, imagej=True, resolution=1 / np.array(sizes[::-1][:2]), metadata=metadata
    )


def write_tiff_slices(path, array, sizes, unit):
    path.mkdir()
    for z, plane in enumerate(array):
        write_imagej(path / f"{z}.tif", plane, sizes, unit)


def write_ome_zarr(path, array, sizes, unit, version="0.4"):
    group = zarr.open_group(path, mode="w", zarr_format=2 if version == "0.4" else 3)
    group.create_array("0", data=array)
    axes = [{"name": name, "type": "space"} | ({"unit": unit} if unit else {}) for name in "zyx"]
    scale = {"type": "scale", "scale": sizes}
    pyramid = {"datasets": [{"path": "0", "coordinateTransformations": [scale]}]}
    if version == "0.4":
        group.attrs["multiscales"] = [pyramid | {"axes": axes[-array.ndim :]}]
    else:
        scale |= {"input": {"path": "0"}, "output": {"name": "physical"}}
        pyramid["coordinateSystems"] = [{"name": "physical", "axes": axes[-array.ndim :]}]
        group.attrs["ome"] = {"version": version, "multiscales": [pyramid]}


def write_hdf5(path, array, sizes, unit):
    with h5py.File(path, "w") as file:
        attributes = {"resolution": sizes, **({"unit": unit} if unit else {})}
        file.create_dataset("raw", data=array).attrs.update(
            {"element_size_um": sizes} if unit == "um" else attributes
        )


def write_n5(path, array, sizes, unit):
    metadata = {"resolution": sizes[::-1], **({"units": [unit] * array.ndim} if unit else {})}
    spec = {"driver": "n5", "kvstore": f"file://{path}", "metadata": metadata}
    layout = {"dtype": array.dtype, "shape": array.T.shape}
    tensorstore.open(spec, create=True, **layout).result()[...] = array.T


def write_mrc(path, array, sizes, unit):
    with mrcfile.new(path, array) as file:
        file.voxel_size = (*sizes[::-1], 1)[:3] if unit else 0


def write_geotiff(path, array, sizes, unit):
    transform = rasterio.Affine(sizes[1], 0, 9, 0, -sizes[0], 50)
    place = {"crs": "EPSG:32633" if unit else "EPSG:4326", "transform": transform}
    with rasterio.open(path, "w", "GTiff", *array.shape[::-1], 1, dtype="uint8", **place) as file:
        file.write(array, 1)


def write_slide(path, array, sizes, unit):
    sizes[1] = sizes[0]
    slides.write_dicom_slide(path, np.dstack([array] * 3), millimetres=sizes[0])


# Each input's writer, the units that it can state, and its numbers of axes.
INPUTS = {
    "a.nii.gz": (write_nifti, [None, "micron", "mm", "meter"], (2, 3)),
    "a.nrrd": (write_nrrd, ANY["ascii"], (2, 3)),
    "unoriented.nrrd": (write_unoriented_nrrd, ANY["ascii"], (2, 3)),
    "a.mha": (write_metaimage, ["mm"], (2, 3)),
    "a.dcm": (write_dicom, [None, "mm"], (3,)),
    "a.ome.tif": (write_ome_tiff, ANY["ome"], (2, 3)),
    "imagej.tif": (write_imagej, ANY["ascii"], (2, 3)),
    "slices": (write_tiff_slices, ANY["ascii"], (3,)),
    "a.zarr": (write_ome_zarr, ANY["zarr"], (2, 3)),
    "0.6.zarr": (lambda *arguments: write_ome_zarr(*arguments, "0.6"), ANY["zarr"], (2, 3)),
    "a.h5": (write_hdf5, ANY["ascii"], (2, 3)),
    "a.n5": (write_n5, ANY["ascii"], (2, 3)),
    "a.mrc": (write_mrc, [None, "Å"], (2, 3)),
    "map.tif": (write_geotiff, [None, "m"], (2,)),
    "slide": (write_slide, ["mm"], (2,)),
    "a.png": (lambda path, array, *_: Image.fromarray(array).save(path), [None], (2,)),
    "a.npy": (lambda path, array, *_: np.save(path, array), [None], (2, 3)),
}


def read_nifti(path):
    volume = nibabel.load(path)
    sizes = volume.header.get_zooms()
    assert_allclose(nibabel.affines.voxel_sizes(volume.affine)[: len(sizes)], sizes, rtol=1e-5)
    return volume.shape[::-1], sizes[::-1], volume.header.get_xyzt_units()[0]


def read_nrrd(path):
    header = nrrd.read_header(str(path))
    (unit,) = set(header.get("space units", [None]))
    return header["sizes"][::-1], np.linalg.norm(header["space directions"], axis=1)[::-1], unit


def read_metaimage(path):
    volume = sitk.ReadImage(path)
    return volume.GetSize()[::-1], volume.GetSpacing()[::-1], "mm"


def read_tiff(path):
    with tifffile.TiffFile(path) as file:
        shape = file.series[0].shape
        if not file.is_geotiff:
            ome = tifffile.xml2dict(file.ome_metadata)["OME"] if file.is_ome else None
            pixels = ome["Image"]["Pixels"] if ome else {}
            sizes = [pixels[key] for axis in "ZYX" if (key := f"PhysicalSize{axis}") in pixels]
            unit = pixels.get("PhysicalSizeXUnit", "µm") if sizes else None
            assert unit or file.pages.first.resolutionunit == tifffile.RESUNIT.NONE
            return shape, sizes, unit
    with rasterio.open(path) as dataset:
        return shape, dataset.res[::-1], "m" if dataset.crs.linear_units == "metre" else None


def read_slices(path):
    shape, sizes, unit = read_tiff(path / "0.tif")
    return (len(list(path.glob("*.tif"))), *shape), sizes, unit


def read_zarr(path):
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        sizes = dict(
            zip(
                getattr(node.metadata, "dimension_names", "zyx"[-node.ndim :]),
                node.shape,
                strict=True,
            )
        )
        return [sizes[axis] for axis in "zyx" if axis in sizes], (), None
    (pyramid,) = node.attrs.get("ome", node.attrs)["multiscales"]
    (unit,) = {axis.get("unit") for axis in pyramid["axes"]}
    return node["0"].shape, pyramid["datasets"][0]["coordinateTransformations"][0]["scale"], unit


def read_hdf5(path):
    with h5py.File(path) as file:
        sizes = file["mask"].attrs.get("element_size_um")
        return file["mask"].shape, sizes, None if sizes is None else "um"


def read_n5(path):
    array = tensorstore.open({"driver": "n5", "kvstore": f"file://{path}"}).result().T
    units = array.dimension_units
    if not (units[0] and units[0].base_unit):
        assert "pixelResolution" not in json.loads((path / "attributes.json").read_text())
        return array.shape, (), None
    return array.shape, [unit.multiplier for unit in units], units[0].base_unit


def read_mrc(path):
    assert mrcfile.validate(path)
    with mrcfile.open(path) as file:
        sizes = file.voxel_size.item()[: file.data.ndim][::-1]
        return file.data.shape, sizes, "Å" if any(sizes) else None


OUTPUTS = {
    "m.nii": read_nifti,
    "m.nrrd": read_nrrd,
    "m.mha": read_metaimage,
    "m.tif": read_tiff,
    "m.zarr": read_zarr,
    "m.h5": read_hdf5,
    "m.n5": read_n5,
    "m.mrc": read_mrc,
}


def check(folder, name, unit, rank, rng):
    shape = (64, 128) if name == "slide" else tuple(rng.permutation([5, 6, 7, 9])[:rank].tolist())
    sizes = rng.uniform(0.2, 20, rank).round(3).tolist()
    INPUTS[name][0](folder / name, np.ones(shape, np.uint8), sizes, unit)
    image = open_image(folder / name, ReadRequest(rank))
    outputs = OUTPUTS | ({"masks": read_slices} if name == "slices" else {})
    for output, read in outputs.items():
        write_image(folder / output, np.ones((*shape, 1), np.uint8), image)
        mask_shape, mask_sizes, mask_unit = read(folder / output)
        where = f"{name} in {unit} as {output}"
        assert tuple(mask_shape) == shape, where
        if unit:
            expected = np.multiply(sizes, METRES[unit])
            assert_allclose(
                np.multiply(mask_sizes, METRES[mask_unit]), expected, 1e-5, err_msg=where
            )
        else:  # MetaImage cannot state a unit, nor that it has none.
            assert mask_unit in (None, "unknown") or output == "m.mha", where


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_mask_covers_its_images_extent(tmp_path, name, every):
    """The quick form draws one unit for each input, beside none."""
    if name == "slide":
        pytest.importorskip("openslide")
    rng = np.random.default_rng(list(name.encode()))
    _, units, ranks = INPUTS[name]
    draws = [(unit, rank) for unit in units for rank in ranks]
    if not every:
        drawn = dict.fromkeys([units[0], rng.choice(units[1:] or units)])
        draws = [(unit and str(unit), int(rng.choice(ranks))) for unit in drawn]
    for number, (unit, rank) in enumerate(draws):
        (folder := tmp_path / str(number)).mkdir()
        check(folder, name, unit, rank, rng)
