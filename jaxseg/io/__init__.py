"""Images and volumes on disk. Each format's library is imported when a file needs it."""

from jaxseg.io.discovery import Case, find_cases
from jaxseg.io.formats import open_image, read_mask, write_image
from jaxseg.io.image import Image, from_array

__all__ = ["Case", "Image", "find_cases", "from_array", "open_image", "read_mask", "write_image"]
