"""Per-view cues: normal, depth and other named float32 maps, in which NaN means no value."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.ndimage
import tifffile
from PIL import Image

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.io.images import IMAGE_SUFFIXES, ORIENTATIONS, Orientation, open_image, read_orientation
from h3dnet.io.mask_files import GRID_SIZE, has_same_aspect, score_edge_alignment
from h3dnet.runs import limits
from h3dnet.runs.files import wrap_read_errors

NORMAL, DEPTH, CUES_DIRECTORY = "normal", "depth", "cues"
CUE_SUFFIXES = IMAGE_SUFFIXES | {".npy"}
AXIS_RULES = {"x should point right": -0.1, "y should point up": -0.1, "z should point toward the camera": 0.25}
"""The minimum score of each axis of a normal map in `check_normal_axes`."""


def get_cue_directory(root: Path, name: str) -> Path:
    return root / name if name in (NORMAL, DEPTH) else root / CUES_DIRECTORY / name


def list_cue_files(root: Path) -> dict[str, list[Path]]:
    cue_files = {}
    for path in [root / NORMAL, root / DEPTH, *sorted(root.glob(f"{CUES_DIRECTORY}/[!.]*"))]:
        if path != get_cue_directory(root, path.name) or path.name in ("image", "mask"):
            raise InputError(f"{path} has a reserved name: a cue in cues/ cannot be image, mask, normal or depth.")
        if path.is_file() and path.suffix.lower() in CUE_SUFFIXES:
            raise InputError(f"{path} has no cue name: move it to {CUES_DIRECTORY}/NAME/.")
        files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
        if supported := [file for file in files if file.suffix.lower() in CUE_SUFFIXES]:
            cue_files[path.name] = supported
        elif files:
            raise InputError(f"{files[0]} has an unsupported format for a cue: use .npy, PNG or TIFF.")
    return cue_files


@contextmanager
def _open_cue(path: Path) -> Iterator[tuple[int, Callable[[], tuple[np.ndarray, Orientation]]]]:
    """Yield the number of values according to the header, and a function that decodes them."""
    with wrap_read_errors(path, "a cue"):
        if path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, "r")  # Rejects pickled objects.
            yield array.size, lambda: (array, Orientation())
            return
        if path.suffix.lower() in (".tif", ".tiff"):  # Pillow reduces colour TIFFs to 8 bits.
            with tifffile.TiffFile(path) as tiff:
                page = tiff.pages.first
                if page.samplesperpixel > 1 and page.bitspersample > 8:
                    axes = np.argsort([axis == "S" for axis in page.axes], stable=True).tolist()
                    orientation = ORIENTATIONS.get(page.tags.valueof("Orientation", 1), Orientation())
                    yield page.size, lambda: (page.asarray().transpose(axes), orientation)
                    return
        with open_image(path, "a cue") as image:
            yield math.prod(image.size) * len(image.getbands()), lambda: _decode_image(image, path)


def _decode_image(image: Any, path: Path) -> tuple[np.ndarray, Orientation]:
    is_16_bit_colour = image.format == "PNG" and (tile := image.tile[0]).args in ("RGB;16B", "RGBA;16B")
    orientation, values = read_orientation(image), np.asarray(image.convert() if image.mode == "P" else image)
    if is_16_bit_colour:  # Pillow keeps the high bytes. Decoding as little-endian gives the low bytes.
        with open_image(path, "a cue") as low_bytes:
            low_bytes.tile = [tile._replace(args=f"{image.mode};16L")]  # type: ignore[attr-defined]
            values = values.astype(np.uint16) << 8 | np.asarray(low_bytes)
    return values, orientation


def count_cue_values(path: Path) -> int:
    with _open_cue(path) as (value_count, _):
        return value_count


def read_cue(name: str, path: Path, colours: ImageArray, orientation: Orientation) -> Array:
    """Read a map in the pixel order of `colours`. The file may match either the stored or the upright image."""
    with _open_cue(path) as (value_count, decode):
        limits.IMAGE.check_size(value_count / 4, path)  # An image has up to 4 values per pixel.
        stored, cue_orientation = decode()
        limits.IMAGE.check_size(math.prod(stored.shape[:2]), path)
        values = _convert_values(name, stored, path)
    candidates = [orient_cue(name, orient_cue(name, values, cue_orientation), orientation.inverse)]
    candidates += [values] if cue_orientation != orientation else []
    if not (candidates := [cue for cue in candidates if has_same_aspect(cue.shape, colours.shape)]):
        sizes = f"{values.shape[1]} x {values.shape[0]}, and its image is {colours.shape[1]} x {colours.shape[0]}"
        raise InputError(f"{path} is {sizes}: the aspect ratios differ. Arrays are height x width x channels.")

    def score_candidate(cue: Array) -> float:
        grey = np.nan_to_num(cue[..., -1])
        return score_edge_alignment(255 * (grey - grey.min()) / (np.ptp(grey) or 1), colours)

    return max(candidates, key=score_candidate) if len(candidates) > 1 else candidates[0]


def _convert_values(name: str, stored: np.ndarray, path: Path) -> Array:
    if stored.ndim not in (2, 3) or not stored.size or stored.dtype.kind not in "buif":
        raise InputError(f"{path} holds {stored.dtype} of shape {stored.shape}, not height x width x channels reals.")
    values, is_image = np.array(np.atleast_3d(stored), np.float32), path.suffix.lower() != ".npy"
    if stored.dtype.kind in "ui" and (name == NORMAL or (is_image and name != DEPTH)):
        values /= np.iinfo(stored.dtype).max
    if is_image and name in (NORMAL, DEPTH) and values.shape[2] in (2, 4):  # The last channel is alpha.
        values = np.where(values[..., -1:] > 0, values[..., :-1], np.nan)
    if name == DEPTH and is_image and not (np.ptp(values, axis=2) > 0).any():
        values = values[..., :1]
    if values.shape[2] != (expected := {NORMAL: 3, DEPTH: 1}.get(name, values.shape[2])):
        raise InputError(f"{path} has {values.shape[2]} channels, but a {name} map is height x width x {expected}.")
    if name == NORMAL:  # The values are n or (n + 1) / 2: select the decoding that gives more unit vectors.
        decodings = [2 * values - 1] if stored.dtype.kind == "u" else [values, 2 * values - 1]
        counts = [np.sum(np.abs(np.linalg.norm(vectors, axis=2) - 1) < 0.05) for vectors in decodings]
        if not any(counts):
            raise InputError(f"{path} has no unit vectors, either as n or as (n + 1) / 2.")
        values = decodings[np.argmax(counts)]
    return normalise_cue(name, values)


def normalise_cue(name: str, values: Array) -> Array:
    """Replace invalid values with NaN, and scale normals to unit length. Encoded black has a length of 1.73."""
    if name == NORMAL:
        lengths = np.linalg.norm(values, axis=2, keepdims=True)
        return values / np.where(np.abs(lengths - 1) < 0.5, lengths, np.nan)
    return np.where(np.isfinite(values) & (values > 0 if name == DEPTH else True), values, np.nan)


def orient_cue(name: str, values: Array, orientation: Orientation) -> Array:
    """Apply `orientation` to the pixels and, in a normal map, to the x and y of the vectors."""
    if name == NORMAL:
        values = values[..., [1, 0, 2]] * np.float32([-1, -1, 1]) if orientation.transposes else values
        values = np.where([axis in orientation.flipped_axes for axis in (1, 0, 2)], -values, values)
    return orientation.to_upright(values)


def resample_cue(values: Array, coordinates: Array) -> Array:
    """Sample at `coordinates` (rows and columns, from 0 to 1): bilinear, or nearest next to a NaN."""
    pixels = [axis * size - 0.5 for axis, size in zip(coordinates, values.shape, strict=False)]
    sample = partial(scipy.ndimage.map_coordinates, coordinates=pixels, mode="nearest")
    nearest, bilinear = (np.dstack([sample(plane, order=k) for plane in values.transpose(2, 0, 1)]) for k in (0, 1))
    is_inside = ((coordinates >= 0) & (coordinates <= 1)).all(axis=0)[..., None]
    return np.where(is_inside, np.where(np.isnan(bilinear), nearest, bilinear), np.nan)


def check_normal_axes(normals: Array, mask: ImageArray, path: Path) -> None:
    """Raise InputError unless `normals` face the camera, and point outward at the boundary of the subject."""
    layers = map(Image.fromarray, (*np.moveaxis(normals, 2, 0), mask))
    x, y, z, coverage = (np.asarray(layer.resize(GRID_SIZE, Image.Resampling.NEAREST)) for layer in layers)
    inside = (coverage > 127) & np.isfinite(z)
    up, left = np.gradient(scipy.ndimage.gaussian_filter(inside.astype(float), 2))  # Outward components.
    pairs = (x, -left[inside]), (y, up[inside]), (z, np.ones(inside.sum()))
    scores = [component[inside] @ expected / (np.abs(expected).sum() or np.nan) for component, expected in pairs]
    # A surface's mixed partial derivatives are equal. Flipping only x or y negates one, even far from the boundary.
    slopes = np.where(inside, [x, y] / np.abs(z).clip(0.3), np.nan)
    products = np.prod([scipy.ndimage.gaussian_filter(slopes[axis], 2, (1 - axis, axis)) for axis in (0, 1)], axis=0)
    if np.sum(products > 0) > 1.5 * np.sum(products < 0) + max(GRID_SIZE):  # Rows increase downward.
        scores[np.argmin(scores[:2])] = -1
    rules = zip(AXIS_RULES.items(), scores, strict=True)
    if wrong_axes := [rule for (rule, minimum), score in rules if score < minimum]:
        raise InputError(f"{path} has normals in another convention: {', and '.join(wrong_axes)}.")
