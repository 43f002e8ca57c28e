"""Tiny slides as each scanner lays them out, at 0.25 microns."""

import io
import struct

import numpy as np
import tifffile
from PIL import Image

TILE = 32
TILED = {"tile": (TILE, TILE), "photometric": "rgb", "metadata": None}


def tiles(pixels):
    """In rows. Those that are all white are None, since scanners leave out empty glass."""
    height, width = (range(0, size, TILE) for size in pixels.shape[:2])
    parts = (pixels[y : y + TILE, x : x + TILE] for y in height for x in width)
    return [None if part.min() == 255 else part for part in parts]


def write_sparse(file, pixels, **options):
    layout = {"shape": pixels.shape, "dtype": np.uint8, "compression": "zlib"}
    file.write(iter(tiles(pixels)), **layout, **TILED, **options)


def write_philips(path, pixels):
    def attribute(name, text):
        return f'<Attribute Name="{name}">{text}</Attribute>'

    def array(kind, items):
        objects = "".join(f'<DataObject ObjectType="{kind}">{item}</DataObject>' for item in items)
        return f"<Array>{objects}</Array>"

    spacings = [attribute("DICOM_PIXEL_SPACING", f'"{mm}" "{mm}"') for mm in (25e-5, 5e-4)]
    levels = array("PixelDataRepresentation", spacings)
    scan = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacings[0]
    scan += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", levels)
    scans = attribute("PIM_DP_SCANNED_IMAGES", array("DPScannedImage", [scan]))
    xml = f'<DataObject ObjectType="DPUfsImport">{scans}</DataObject>'
    with tifffile.TiffWriter(path) as file:
        write_sparse(file, pixels, software="Philips DP v1.0", description=xml)
        write_sparse(file, pixels[::2, ::2], subfiletype=1)
    return path


def write_aperio(path, pixels):
    with tifffile.TiffWriter(path) as file:
        write_sparse(file, pixels, description="Aperio Image Library\n|MPP = 0.25")
    return path


def write_ventana(path, pixels):
    xml = b'<iScan Magnification="40" ScanRes="0.25"/>'
    with tifffile.TiffWriter(path) as file:
        label = {"description": "Label Image", "extratags": [(700, "B", len(xml), xml)]}
        file.write(pixels[:20, :10], metadata=None, **label)
        file.write(pixels, description="level=0 mag=40 quality=90", **TILED)
    return path


def write_leica(path, pixels, light="brightfield"):
    """An overview of all the glass, and then a scan of all but its last rows."""
    height, width, _ = pixels.shape
    parts = {"overview": pixels[::2, ::2], "scan": pixels[:-TILE]}
    images = ""
    for page, (title, part) in enumerate(parts.items()):
        size = f'sizeX="{part.shape[1]}" sizeY="{part.shape[0]}"'
        view = f'sizeX="{250 * width}" sizeY="{250 * (height - page * TILE)}"'
        images += (
            f'<image name="{title}"><pixels {size}><dimension {size} r="0" ifd="{page}"/></pixels>'
            f'<view {view} offsetX="0" offsetY="0"/><scanSettings><objectiveSettings><objective>40'
            "</objective></objectiveSettings><illuminationSettings><illuminationSource>"
            f"{light}</illuminationSource></illuminationSettings></scanSettings></image>"
        )
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{250 * width}" sizeY="{250 * height}">{images}</collection></scn>'
    )
    with tifffile.TiffWriter(path) as file:
        file.write(parts["overview"], description=xml, **TILED)
        file.write(parts["scan"], resolution=(4e4, 4e4), resolutionunit="centimeter", **TILED)
    return path


def write_mirax(path, pixels):
    folder = path.with_suffix("")
    folder.mkdir()
    path.write_bytes(b"")
    data = io.BytesIO()
    records = []
    for index, tile in enumerate(tiles(pixels)):
        if tile is not None:
            start = data.tell()
            Image.fromarray(tile).save(data, "PNG")
            records += [index, start, data.tell() - start, 0]
    (folder / "Data0.dat").write_bytes(data.getvalue())
    # After the version and the name: two roots, the one level, its list, and that list's one page.
    numbers = [16, 0, 20, 0, 28, len(records) // 4, 0, *records]
    (folder / "Index.dat").write_bytes(b"01.02abc" + struct.pack(f"<{len(numbers)}i", *numbers))
    down, across = (size // TILE for size in pixels.shape[:2])
    settings = f"""[GENERAL] SLIDE_ID=abc IMAGENUMBER_X={across} IMAGENUMBER_Y={down}
        [HIERARCHICAL] HIER_COUNT=1 NONHIER_COUNT=0 INDEXFILE=Index.dat HIER_0_COUNT=1
        HIER_0_NAME=Slide~zoom~level HIER_0_VAL_0_SECTION=LEVEL
        [DATAFILE] FILE_COUNT=1 FILE_0=Data0.dat
        [LEVEL] IMAGE_CONCAT_FACTOR=0 OVERLAP_X=0 OVERLAP_Y=0 IMAGE_FORMAT=PNG
        MICROMETER_PER_PIXEL_X=0.25 MICROMETER_PER_PIXEL_Y=0.25 IMAGE_FILL_COLOR_BGR={2**24 - 1}
        DIGITIZER_WIDTH={TILE} DIGITIZER_HEIGHT={TILE}"""
    (folder / "Slidedat.ini").write_text("\n".join(settings.split()).replace("~", " "))
    return path


def write_dicom_slide(folder, pixels, series="1.2.3", millimetres=25e-5):
    """Two levels and a label, in a file each."""
    import pydicom

    def item(**attributes):
        dataset = pydicom.Dataset()
        dataset.update(attributes)
        return dataset

    folder.mkdir(exist_ok=True)
    parts = [("LABEL", pixels[:TILE, :TILE]), ("VOLUME", pixels[::2, ::2]), ("VOLUME", pixels)]
    for number, (kind, part) in enumerate(parts):
        size = millimetres * len(pixels) / len(part)
        measures = item(PixelMeasuresSequence=[item(PixelSpacing=[f"{size:.8g}"] * 2)])
        dataset = item(
            SOPClassUID=pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            SeriesInstanceUID=series,
            ImageType=["ORIGINAL", "PRIMARY", kind, "NONE"],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixRows=part.shape[0],
            TotalPixelMatrixColumns=part.shape[1],
            SharedFunctionalGroupsSequence=[measures],
        )
        white = np.full((TILE, TILE, 3), 255, np.uint8)
        frames = [white if tile is None else tile for tile in tiles(part)]
        dataset.set_pixel_data(np.squeeze(frames), "RGB", 8)
        dataset.NumberOfFrames = len(frames)
        dataset.save_as(folder / f"{series}.{number}.dcm", enforce_file_format=True)
    return folder
