"""Image decoding to 8-bit sRGB, with EXIF orientation, alpha and size limits."""

import math
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import ImageArray
from h3dnet.io.colour import ColourConverter, apply_icc_profile, needs_conversion
from h3dnet.io.exif import read_exif
from h3dnet.io.video import read_colour_codes
from h3dnet.runs import limits
from h3dnet.runs.files import wrap_read_errors
from h3dnet.runs.resources import require_extra

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".hif"}
FORMATS = ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF"]
PNG_HEADER_BYTES = 1 << 16
"""The number of leading bytes of a PNG to search for its cICP chunk."""
_PILLOW_LOCK = threading.Lock()
FILL_COLOUR = (128, 128, 128)
"""The colour that replaces transparent and ignored pixels."""


class Orientation(NamedTuple):
    """The transform from stored to upright pixels: a transposition followed by flips."""

    transposes: bool = False
    flipped_axes: tuple[int, ...] = ()

    def to_upright[Value: np.generic](self, pixels: NDArray[Value]) -> NDArray[Value]:
        return np.ascontiguousarray(np.flip(pixels.swapaxes(0, 1) if self.transposes else pixels, self.flipped_axes))

    @property
    def inverse(self) -> "Orientation":
        return Orientation(self.transposes, tuple(axis ^ self.transposes for axis in self.flipped_axes))


ORIENTATIONS = {tag: Orientation(tag > 4, axes) for tag, axes in enumerate([(), (1,), (0, 1), (0,)] * 2, start=1)}
"""Keyed by the value of the EXIF orientation tag."""


def list_images(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)


@contextmanager
def open_image(path: Path, description: str) -> Iterator[Image.Image]:
    """Open `path`, detecting the format from its content and not from its suffix."""
    # Pillow warns of large sizes and bad EXIF.
    with wrap_read_errors(path, description), warnings.catch_warnings(action="ignore"):
        with path.open("rb") as file:
            header = file.read(12)
        if is_heif := header[4:8] == b"ftyp" and header[8:11] != b"avi":
            with require_extra("capture", f"Reading {path}"):
                import pillow_heif
            pillow_heif.register_heif_opener()
        float_tiff = _read_float_tiff(path) if header[:2] in (b"II", b"MM") else None
        try:
            image = float_tiff or Image.open(path, formats=[*FORMATS, "HEIF"] if is_heif else FORMATS)
        except Image.DecompressionBombError as error:  # Pillow's limit is higher. Only its message has the size.
            limits.IMAGE.check_size(int(re.findall(r"\d+", str(error))[0]), path)
            raise
        with image:
            limits.IMAGE.check_size(image.width * image.height, path)
            yield image


def _read_float_tiff(path: Path) -> Image.Image | None:
    """Decode a floating-point colour TIFF, which Pillow cannot read. Return None for any other TIFF."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if page.sampleformat != tifffile.SAMPLEFORMAT.IEEEFP or page.samplesperpixel == 1:
            return None
        limits.IMAGE.check_size(math.prod(page.shape) / min(page.samplesperpixel, 4), path)
        image = Image.fromarray(to_uint8(np.moveaxis(page.asarray(), page.axes.index("S"), -1)[..., :4]))
        image.info["icc_profile"] = page.iccprofile
        image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
        return image


def to_uint8(values: NDArray[Any]) -> ImageArray:
    """Convert to uint8. For floats, the white level is the first of 1, 255 and 65,535 that only highlights exceed."""
    values = np.nan_to_num(values.astype(np.float32)) if (is_float := values.dtype.kind == "f") else values
    white = next((level for level in (1, 255) if is_float and np.percentile(values[::4, ::4], 99) < 4 * level), 65535)
    return (values * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8)


def read_size(path: Path) -> tuple[int, int]:
    """Return the width and height."""
    with open_image(path, "an image") as image:
        return image.size


def check_total_pixels(paths: Iterable[Path], source: Path | str, pixel_count: int = 0) -> None:
    """Enforce the scene pixel limit from the image headers. Unreadable files are reported later, on decoding."""
    for path in paths:
        with suppress(InputError):
            pixel_count += math.prod(read_size(path))
    limits.SCENE.check_size(pixel_count, source)


def read_stored_image(path: Path) -> tuple[ImageArray, ImageArray | None, Orientation]:
    """Return the RGB values (FILL_COLOUR where transparent) and alpha in stored pixel order, and the orientation."""
    with open_image(path, "an image") as image:
        orientation, alpha = read_orientation(image), _read_alpha(image)
        opaque = Image.fromarray(to_uint8(np.asarray(image))) if image.mode[0] in "IF" else image
        if opaque.mode not in ("L", "RGB", "CMYK"):
            opaque = opaque.convert("L" if opaque.mode == "LA" else "RGB")
        profile, codes = image.info.get("icc_profile"), _read_colour_codes(image, path)
        colours = np.array(apply_icc_profile(opaque, None if needs_conversion(*codes) else profile))
        if needs_conversion(*codes):
            with require_extra("capture", f"Reading {path}"):
                from av import VideoFrame

            frame = VideoFrame.from_ndarray(colours, format="rgb24")
            colours = ColourConverter(frame, *codes)(frame)
    return fill_masked(colours, alpha), alpha, orientation


def _read_colour_codes(image: Image.Image, path: Path) -> tuple[int, int]:
    """Return the H.273 primaries and transfer that govern the image, or zeros. Pillow reports neither."""
    if image.format == "PNG":  # Its cICP chunk takes precedence over an ICC profile.
        with path.open("rb") as file:
            header = file.read(PNG_HEADER_BYTES).partition(b"IDAT")[0]
        chunk = re.search(rb"\0\0\0\x04cICP(..)", header, re.DOTALL)
        return (chunk[1][0], chunk[1][1]) if chunk else (0, 0)
    if image.info.get("icc_profile"):
        return 0, 0
    if image.format == "AVIF":
        return read_colour_codes(path)
    nclx = image.info.get("nclx_profile", {})
    return nclx.get("color_primaries", 0), nclx.get("transfer_characteristics", 0)


def read_coverage(path: Path) -> tuple[ImageArray, Orientation]:
    """Read an alpha, grey or colour mask in stored pixel order, scaled to a maximum of 255 and not thresholded."""
    with open_image(path, "a mask") as image:
        orientation, values = read_orientation(image), _read_alpha(image)
        if values is None or values.min() == values.max():
            is_grey = image.mode == "L" or image.mode[0] in "IF"
            values = np.asarray(image) if is_grey else np.asarray(image.convert("RGB")).max(axis=2)
    if not values.any():
        raise InputError(f"{path} is an empty mask: the subject should be white.")
    return normalise_coverage(values), orientation


def normalise_coverage(values: NDArray[Any]) -> ImageArray:
    """Scale a mask so that its maximum is 255."""
    return (values * np.float32(255 / (values.max() or 1))).clip(0, 255).round().astype(np.uint8)


def fill_masked(colours: ImageArray, alpha: ImageArray | None) -> ImageArray:
    if alpha is None:
        return colours
    image = Image.fromarray(colours)
    return np.array(Image.composite(image, Image.new("RGB", image.size, FILL_COLOUR), Image.fromarray(alpha)))


def read_orientation(image: Image.Image) -> Orientation:
    if image.format == "AVIF":  # Pillow limits an AVIF to half of MAX_IMAGE_PIXELS, or 45 megapixels by default.
        with _PILLOW_LOCK, patch.object(Image, "MAX_IMAGE_PIXELS", 2 * limits.IMAGE.maximum):
            image.load()
    else:
        image.load()  # Pillow rotates a TIFF on loading, and then removes the orientation tag.
    return ORIENTATIONS.get(read_exif(image).get(ExifTags.Base.Orientation, 1), Orientation())


def _read_alpha(image: Image.Image) -> ImageArray | None:
    return np.array(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
