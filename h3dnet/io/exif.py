"""Focal length hypotheses from EXIF. Editors copy EXIF unchanged, so the tags are only a hint."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

FILM_DIAGONAL_MM, SENSOR_DIAGONALS_MM = 43.27, (3.0, 100.0)
FILM_FOCALS_MM, ZOOM_RATIOS = (8.0, 3000.0), (1.01, 100.0)
"""The valid ranges. A tag outside its range is malformed or has no effect."""
RESOLUTION_UNITS_MM = {2.0: 25.4, 3.0: 10.0, 4.0: 1.0, 5.0: 0.001}
Tag = ExifTags.Base


def read_exif(image: Image.Image) -> dict[int, Any]:
    """Return the main and Exif IFDs' tags, as far as they can be parsed."""
    tags: dict[int, Any] = {}
    with suppress(Exception):  # Pillow raises many types on a damaged block, and viewers still show the pixels.
        tags |= image.getexif()
        tags |= image.getexif().get_ifd(ExifTags.IFD.Exif)
    return tags


def list_focal_hypotheses(tags: Mapping[int, Any], size: tuple[int, int]) -> tuple[float, ...]:
    """Return each focal length in pixels that `tags` allow for an image of `size`: none, one, or several.

    A `size` that differs from the recorded one is a crop, or a resize that keeps the full width or height. Some
    cameras include DigitalZoomRatio in the 35 mm equivalent, and others do not.
    """
    recorded_size = [_read_number(tags, tag) for tag in (Tag.ExifImageWidth, Tag.ExifImageHeight)]
    (short, long), (recorded_short, recorded_long) = sorted(size), sorted(recorded_size if all(recorded_size) else size)
    recorded_diagonal = math.hypot(recorded_short, recorded_long)
    film_focal_mm = _read_number(tags, Tag.FocalLengthIn35mmFilm) or _compute_film_focal(tags, recorded_diagonal)
    if not FILM_FOCALS_MM[0] <= film_focal_mm <= FILM_FOCALS_MM[1]:
        return ()
    diagonals = {recorded_diagonal} if short <= recorded_short and long <= recorded_long else set()
    diagonals.add(recorded_diagonal * max(long / recorded_long, short / recorded_short))
    zoom = _read_number(tags, Tag.DigitalZoomRatio)
    zooms = (zoom, 1.0) if ZOOM_RATIOS[0] <= zoom <= ZOOM_RATIOS[1] else (1.0,)
    return tuple(film_focal_mm / FILM_DIAGONAL_MM * pixels * ratio for ratio in zooms for pixels in sorted(diagonals))


def _compute_film_focal(tags: Mapping[int, Any], diagonal_pixels: float) -> float:
    """Return the 35 mm equivalent from the focal plane's resolution, or 0."""
    unit_mm = RESOLUTION_UNITS_MM.get(_read_number(tags, Tag.FocalPlaneResolutionUnit) or 2, 0)
    sensor_mm = diagonal_pixels * unit_mm / (_read_number(tags, Tag.FocalPlaneXResolution) or math.inf)
    if not SENSOR_DIAGONALS_MM[0] < sensor_mm < SENSOR_DIAGONALS_MM[1]:
        return 0
    return _read_number(tags, Tag.FocalLength) * FILM_DIAGONAL_MM / sensor_mm


def _read_number(tags: Mapping[int, Any], tag: int) -> float:
    """Return a tag's finite, positive value, or 0 if it is missing or malformed."""
    try:
        value = float(tags[tag])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return 0
    return value if 0 < value < math.inf else 0
