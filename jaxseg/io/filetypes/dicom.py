"""DICOM, through pydicom: decoding scans, and telling them from slides and other files.

A scan is one file for each slice, or one file with many frames. Every slice has its own position
and its own rescaling of values. `dicom_stacks.py` sorts them into volumes from their headers, and
this module builds an `Image` of each. Whole slides go to `slide.py`.
"""

import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxseg._utils.formatting import printable
from jaxseg._utils.lazy_array import Box, Lazy
from jaxseg.errors import JaxsegError, notice
from jaxseg.io.axes import ReadRequest
from jaxseg.io.failures import damaged, reading
from jaxseg.io.filetypes import dicom_stacks, slide
from jaxseg.io.filetypes.dicom_stacks import DicomFrame, Stack, cached_header
from jaxseg.io.image import LPS_TO_RAS, Image, is_dicom
from jaxseg.io.series import Entry

if TYPE_CHECKING:
    from pydicom import Dataset

_LEAST_TILT = 0.1  # In degrees. A gantry tilt below this gets no notice.
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# These attributes are all that a decoder needs to know.
_LAYOUT = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PlanarConfiguration"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
)


def is_series(files: list[Path]) -> bool:
    """Whether some of the files are slices of one volume. Radiographs are separate images."""
    first_frames: list[DicomFrame] = []
    for file in files:
        try:
            header = cached_header(file)
        except JaxsegError:
            # This raises if pydicom is missing. Any other fault is reported when the file is read.
            dicom_stacks.require_pydicom()
            continue
        if header.is_scan:
            first_frames.append(header.frames[0])
    slices_by_series = Counter(frame.series for frame in first_frames if frame.is_placed)
    return max(slices_by_series.values(), default=0) > 1


def is_ancillary(file: Path) -> bool:
    """Whether a file is sound DICOM but no scan or slide, such as a treatment plan or a report."""
    try:
        return not cached_header(file).is_scan and cached_header(file).slide is None
    except JaxsegError:
        return False


def slide_uid(file: Path) -> str | None:
    """Return the series UID of the whole slide that a file belongs to, if it belongs to one."""
    try:
        return cached_header(file).slide
    except JaxsegError:
        return None


def slide_files(file: Path) -> list[Path]:
    """List all the files of the slide that `file` belongs to.

    OpenSlide needs them in one folder.
    """
    beside = filter(is_dicom, sorted(file.parent.glob("[!.]*")))
    return [other for other in beside if slide_uid(other) == slide_uid(file)] or [file]


def entries(path: Path, name: str, wanted: ReadRequest) -> list[Entry]:
    """Each whole slide, and each stack of slices. An irregular one is refused when it is opened."""
    files = list(filter(is_dicom, sorted(path.glob("[!.]*")))) if path.is_dir() else [path]
    slides = {uid: file for file in files if (uid := cached_header(file).slide) is not None}
    images = [
        Entry(partial(_slide, file, name, wanted), (uid,), f"a whole slide, UID {uid}")
        for uid, file in slides.items()
    ]
    if slides and not any(cached_header(file).is_scan for file in files):
        return images
    for stack in dicom_stacks.stacks(_frames(path, name)):
        names = (stack.frames[0].series, stack.frames[0].title)
        images.append(Entry(partial(_read, stack, name, wanted), names, stack.describe()))
    return images


def _slide(file: Path, name: str, wanted: ReadRequest) -> Image:
    if any(cached_header(level).has_planes for level in slide_files(file)):
        notice("Of a slide's focal planes and optical paths, OpenSlide reads only one.")
    return slide.read(file, name, wanted)


def _read(stack: Stack, name: str, wanted: ReadRequest) -> Image:
    first = stack.frames[0]
    count = len(stack.frames)
    step = _step(stack, name)
    down, across = first.spacing or (1.0, 1.0)
    affine = np.eye(4)
    affine[:3, 0] = np.multiply(first.cosines[:3], across)
    affine[:3, 1] = np.multiply(first.cosines[3:], down)
    affine[:3, 2] = step
    affine[:3, 3] = first.position
    spacing = {"X": across, "Y": down, "Z": float(np.linalg.norm(step))}
    rows, columns, colours = first.shape
    axes = "XYT" if first.is_timed and count > 1 else "XYZ"

    def decode(box: Box) -> np.ndarray:
        """Any box costs the whole volume. The image is not `chunked`, so it is read only once."""
        return _volume(stack, wanted).transpose(2, 1, 0, 3)[box]

    return Image(
        name=name,
        stored=Lazy((columns, rows, count, colours), decode),
        # The pixels come as integers if no slice is rescaled, which only decoding can tell.
        dtype=np.dtype(np.float32),
        axes=axes + ("C" if colours > 1 else "-"),  # A dash is an axis to leave out.
        kind="medical",
        affine=LPS_TO_RAS @ affine,
        spacing=spacing if first.spacing else {},
        unit="mm" if first.spacing else None,
        customary_unit="mm",
    )


def _frames(path: Path, name: str) -> list[DicomFrame]:
    """Collect the frames of one file, or of all the scans in a folder."""
    if not path.is_dir():
        if not (header := cached_header(path)).frames:
            raise JaxsegError(
                f"{name} holds no image: it is DICOM of the kind {header.kind or 'unknown'!r}. "
                "Give the folder of the scan's slices."
            )
        return list(header.frames)
    visible = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    headers = [cached_header(file) for file in visible if is_dicom(file)]
    if others := sorted({header.kind or "unknown" for header in headers if not header.is_scan}):
        notice(f"Not slices, so left out of {name}: {printable(', '.join(others))}.")
    if not any(header.is_scan for header in headers):
        raise JaxsegError(f"{name} holds no DICOM slices. Subfolders are not searched.")
    return [frame for header in headers if header.is_scan for frame in header.frames]


def _step(stack: Stack, name: str) -> np.ndarray:
    """Return the vector from one slice to the next, or raise if the slices are unevenly spaced."""
    first = stack.frames[0]
    if len(stack.frames) == 1:
        return first.normal * first.thickness
    if not stack.is_regular:
        gaps = np.linalg.norm(stack.steps, axis=1)
        raise JaxsegError(
            f"The slices of {name} are {gaps.min():g} to {gaps.max():g} mm apart, so some are "
            "missing or repeated. Export the series again, or resample it to NIfTI."
        )
    step = stack.steps.mean(0)
    sideways = np.linalg.norm(np.cross(step, first.normal))
    if (tilt := np.degrees(np.arctan2(sideways, step @ first.normal))) > _LEAST_TILT:
        notice(
            f"The slices of {name} are tilted by {tilt:.1f} degrees. The model sees them as they "
            "are, and the mask has a voxel for each of theirs. ITK opens both without the shear."
        )
    return step


def _volume(stack: Stack, wanted: ReadRequest) -> np.ndarray:
    """Decode a stack as `(slices, rows, columns, colours)`, in a type that suits every slice."""
    by_file = defaultdict(list)
    for depth, frame in enumerate(stack.frames):
        by_file[frame.path].append((depth, frame))
    planes: dict[int, np.ndarray] = {}
    for path, frames in by_file.items():
        with reading(printable(path)):
            dataset = dicom_stacks.require_pydicom().dcmread(path, force=True)
            _check_mosaic(dataset, printable(path), wanted)
            stored = _raw_pixels(dataset, printable(path))
            planes |= {
                depth: _calibrated(stored[frame.index], frame, dataset) for depth, frame in frames
            }
    return np.stack([planes.pop(depth) for depth in range(len(stack.frames))])


def _check_mosaic(dataset: "Dataset", name: str, wanted: ReadRequest) -> None:
    if "MOSAIC" not in (dataset.get("ImageType") or ()):
        return
    if wanted.spatial_dims == 3:
        raise JaxsegError(
            f"{name} is a Siemens mosaic, whose slices lie side by side in one picture, but the "
            "model takes volumes. Convert it to NIfTI with dcm2niix."
        )
    notice("A Siemens mosaic is read as one picture. For a volume, convert it with dcm2niix.")


def _raw_pixels(dataset: "Dataset", name: str) -> np.ndarray:
    """Decode a file's stored values as `(frames, rows, columns, samples)`. YCbCr comes as RGB."""
    pydicom = dicom_stacks.require_pydicom()
    if not any(key in dataset for key in _PIXELS):
        raise damaged(name, "it ends before its pixels do")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little = dataset.original_encoding
        order = pydicom.uid.ExplicitVRLittleEndian if is_little else pydicom.uid.ExplicitVRBigEndian
        syntax = pydicom.uid.ImplicitVRLittleEndian if is_implicit else order
        dataset.file_meta.TransferSyntaxUID = syntax
    count = dicom_stacks.frame_count(dataset)
    # pydicom trusts this tag, which some files lack or get wrong.
    dataset.add_new("NumberOfFrames", "IS", count)
    try:
        pixels = pydicom.pixels.pixel_array(dataset, allow_excess_frames=False)
    except (RuntimeError, ValueError, AttributeError):
        if dataset.file_meta.TransferSyntaxUID in pydicom.uid.UncompressedTransferSyntaxes:
            raise
        pixels = _decoded_by_itk(dataset, name)
    return pixels.reshape(count, dataset.Rows, dataset.Columns, -1)


def _decoded_by_itk(dataset: "Dataset", name: str) -> np.ndarray:
    """pydicom alone lacks JPEG-LS, lossless and 12-bit JPEG, and more. ITK has those.

    It is given a copy with nothing but the pixels, so that it does not rescale or invert them.
    """
    from jaxseg.io.filetypes.itk import library

    pydicom = dicom_stacks.require_pydicom()
    sitk = library()
    bare = pydicom.Dataset({dataset[key].tag: dataset[key] for key in _LAYOUT if key in dataset})
    is_grey = dataset.SamplesPerPixel == 1
    bare.PhotometricInterpretation = "MONOCHROME2" if is_grey else dataset.PhotometricInterpretation
    bare.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID = pydicom.uid.generate_uid()
    bare.ensure_file_meta()
    syntax = dataset.file_meta.TransferSyntaxUID
    bare.file_meta.TransferSyntaxUID = syntax
    try:
        with tempfile.TemporaryDirectory() as folder:
            copy = f"{folder}/pixels.dcm"
            bare.save_as(copy, enforce_file_format=True)
            return sitk.GetArrayFromImage(sitk.ReadImage(copy, imageIO="GDCMImageIO"))
    except (RuntimeError, ValueError) as error:
        raise JaxsegError(
            f"No installed decoder reads the pixels of {name}, which are stored as "
            f"{syntax.name!r}. Export it uncompressed, or give pydicom more decoders: "
            "pip install pyjpegls 'pylibjpeg[all]'"
        ) from error


def _calibrated(plane: np.ndarray, frame: DicomFrame, dataset: "Dataset") -> np.ndarray:
    """What stored numbers stand for, such as Hounsfield units. No display window is applied."""
    lookups = dicom_stacks.require_pydicom().pixels
    photometric = dataset.get("PhotometricInterpretation")
    plane = plane.astype(plane.dtype.newbyteorder("="), copy=False)
    if photometric == "PALETTE COLOR":
        shown = lookups.apply_color_lut(plane[..., 0], dataset)[..., :3]
        # An 8-bit image may have a 16-bit palette, and is still given as 8-bit colour.
        return (shown >> 8).astype(np.uint8) if shown.itemsize > plane.itemsize else shown
    if photometric == "MONOCHROME1" and plane.dtype.kind in "iu":
        notice("Inverting MONOCHROME1 pixels, as ITK and viewers do, so that bone is bright.")
        plane = ~plane if plane.dtype.kind == "i" else 2**dataset.BitsStored - 1 - plane
    if dataset.get("ModalityLUTSequence"):
        return lookups.apply_modality_lut(plane, dataset)
    if (frame.slope, frame.intercept) == (1, 0):
        return plane
    return (plane * frame.slope + frame.intercept).astype(np.float32)
