"""Sample files, written by each format's own library."""

import json

import numpy as np
import pytest

from jaxseg.io import open_image
from jaxseg.io.axes import ReadRequest
from jaxseg.io.channels import fit_channels

_RNG = np.random.default_rng(0)
RGB = _RNG.integers(0, 256, (37, 51, 3), np.uint8)
GREY = RGB[..., 0].copy()
VOLUME = _RNG.integers(-900, 900, (7, 18, 21)).astype(np.int16)  # z, y, x

_COS, _SIN = np.cos(0.2), np.sin(0.2)
AFFINE = np.array(  # Anisotropic, oblique and not RAS.
    [[-0.8 * _COS, 0, 3 * _SIN, 40], [0, -0.9, 0, 12], [0.8 * _SIN, 0, 3 * _COS, -7], [0, 0, 0, 1]]
)


def seen(path, channels=3, spatial_dims=2, axes=None):
    """The pixels that a model with so many channels is given, before its recipe."""
    image = open_image(path, ReadRequest(spatial_dims, channels, axes))
    return fit_channels(image, image.read(), channels)


def write_zarr(path, array, version=3, chunks=None, **metadata):
    import tensorstore

    spec = {"driver": "zarr3" if version == 3 else "zarr", "kvstore": f"file://{path}"}
    layout = tensorstore.ChunkLayout(chunk_shape=chunks or [16] * array.ndim)
    options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": layout}
    tensorstore.open({**spec, "metadata": metadata}, create=True, **options).result()[...] = array


def read_zarr(path):
    import tensorstore

    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    return (
        tensorstore.open({"driver": driver, "kvstore": f"file://{path}"}).result().read().result()
    )


def write_ome_zarr(path, array, version):
    """`array` is (t, c, z, y, x)."""
    write_zarr(path / "0", array, version)
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    moves = [
        {"type": "scale", "scale": [1, 1, 2.0, 0.5, 0.25]},
        {"type": "translation", "translation": [0, 0, 3.0, 4.0, 5.0]},
    ]
    scales = {
        "multiscales": [
            {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": moves}]}
        ]
    }
    if version == 3:
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"ome": scales}}
        (path / "zarr.json").write_text(json.dumps(group))
    else:
        (path / ".zgroup").write_text('{"zarr_format": 2}')
        (path / ".zattrs").write_text(json.dumps(scales))


def write_dicom(folder, volume=VOLUME, series="1.2.3"):
    """A CT series whose file names have no suffix, and are not in slice order."""
    sitk = pytest.importorskip("SimpleITK")
    folder.mkdir(exist_ok=True)
    for z, plane in enumerate(volume):
        image = sitk.GetImageFromArray(plane)
        image.SetSpacing((0.8, 0.9))
        tags = {
            "0008|0060": "CT",
            "0020|000d": "1.2",
            "0020|000e": series,
            "0008|0018": f"{series}.{z + 1}",
            "0020|0032": f"10\\{20 + 2.5 * z}\\30",
            "0020|0037": "1\\0\\0\\0\\0\\-1",
        }
        for tag, value in tags.items():
            image.SetMetaData(tag, value)
        writer = sitk.ImageFileWriter()
        writer.KeepOriginalImageUIDOn()
        writer.SetImageIO("GDCMImageIO")
        writer.SetFileName(str(folder / f"IM{series[-1]}{3 * z % len(volume)}"))
        writer.Execute(image)


def geotiff_tags(nodata=None, east=500_000):
    """Ten-metre pixels in UTM zone 33."""
    return [
        (33550, "d", 3, (10.0, 10.0, 0.0), True),
        (33922, "d", 6, (0, 0, 0, east, 4.2e6, 0), True),
        (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633), True),
        *([] if nodata is None else [(42113, "s", 0, str(nodata), True)]),
    ]


def write_slide(path, pixels, kind="svs", microns=0.25):
    """A pyramid whose levels are 1, 4 and 16 times coarser, laid out as each scanner does."""
    import tifffile

    levels = [pixels[step // 2 :: step, step // 2 :: step] for step in (1, 4, 16)]
    tiled = {"tile": (64, 64), "photometric": "rgb"}
    with tifffile.TiffWriter(path, ome=kind == "ome") as file:
        if kind == "ome":
            sizes = {f"PhysicalSize{axis}": 1000 * microns for axis in "XY"}
            units = {f"{key}Unit": "nm" for key in sizes}
            file.write(levels[0], subifds=2, metadata=sizes | units, **tiled)
            for level in levels[1:]:
                file.write(level, subfiletype=1, **tiled)
        elif kind == "svs":
            text = {"description": f"Aperio Image Library\n|MPP = {microns}", "metadata": None}
            file.write(levels[0], **text, **tiled)
            file.write(pixels[:30, :40], **text)  # The thumbnail.
            for level in levels[1:]:
                file.write(level, **text, **tiled)
            file.write(pixels[:20, :20], subfiletype=1, description="Aperio\nlabel", metadata=None)
        else:
            marks = [(65420, "I", 1, 1), (271, "s", 0, "Hamamatsu"), (65421, "f", 1, 40.0)]
            for number, level in enumerate(levels):
                file.write(
                    level,
                    resolution=(1e4 / microns / 4**number,) * 2,
                    resolutionunit="centimeter",
                    metadata=None,
                    **({"extratags": marks} if kind == "ndpi" else tiled),
                    subfiletype=int(number > 0 and kind != "ndpi"),
                )
    return levels


def write_n5(path, array, **attributes):
    import tensorstore

    spec = {"driver": "n5", "kvstore": f"file://{path}", "metadata": attributes}
    layout = {"dtype": array.dtype, "shape": array.T.shape}
    tensorstore.open(spec, create=True, **layout).result()[...] = array.T


def write_slices(folder, volume, pattern="{}.png"):
    """They are numbered from 7, so that their names are not in alphabetical order."""
    from PIL import Image

    folder.mkdir(exist_ok=True, parents=True)
    for number, plane in enumerate(volume, 7):
        Image.fromarray(plane).save(folder / pattern.format(number))
