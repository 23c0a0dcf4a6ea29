"""Lookup, orientation and classification of user-supplied masks."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial import ConvexHull

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import ImageArray
from h3dnet.io.images import IMAGE_SUFFIXES, Orientation, list_images, read_coverage

MASK_DIRECTORIES = ("mask", "masks")
BLANK_FRACTION, BORDER_FRACTION, MIN_SOLIDITY = 0.995, 0.75, 0.985
"""Coverage thresholds. Shoulders and a tight crop can fill two image edges, but never most of the border."""
GRID_SIZE = (256, 256)


def list_masks(root: Path) -> list[Path]:
    return [path for directory in MASK_DIRECTORIES for path in list_images(root / directory)]


def find_mask(root: Path, name: str) -> Path | None:
    """Find the mask of `name`. For img_1.jpg: mask/img_1.png, masks/img_1.jpg.png (COLMAP), mask/mask_1.png (H3DS)."""
    stem, suffixes = str(Path(name).with_suffix("")), sorted([*IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES)])
    stems = (name, stem, stem.replace("img_", "mask_"))
    names = [stem + suffix for stem in stems for suffix in suffixes]
    return next(filter(Path.is_file, (root / parent / name for parent in MASK_DIRECTORIES for name in names)), None)


def has_same_aspect(shape: tuple[int, ...], other_shape: tuple[int, ...]) -> bool:
    """Compare aspect ratios, with a tolerance for the rounding of the smaller shape."""
    (height, width), (larger_height, larger_width) = sorted([shape[:2], other_shape[:2]])
    return abs(width * larger_height - height * larger_width) <= larger_height + larger_width


def read_mask(path: Path, colours: ImageArray, orientation: Orientation, may_resize: bool) -> ImageArray:
    """Read a mask in the pixel order of `colours`. The file may match either the stored or the upright image."""
    values, mask_orientation = read_coverage(path)
    masks = [orientation.inverse.to_upright(mask_orientation.to_upright(values))]
    masks += [values] if mask_orientation != orientation else []
    same_size = [mask for mask in masks if mask.shape == colours.shape[:2]]
    masks = same_size or [mask for mask in masks if may_resize and has_same_aspect(mask.shape, colours.shape)]
    if not masks:
        raise InputError(f"{path} is not the same size as its image.")
    best = max(masks, key=lambda mask: score_edge_alignment(mask, colours)) if len(masks) > 1 else masks[0]
    return np.array(Image.fromarray(best).resize(colours.shape[1::-1], Image.Resampling.BILINEAR))


def is_blank(mask: ImageArray) -> bool:
    """Return whether `mask` is all white, which NeuS and other tools use as a placeholder."""
    return float(np.mean(mask[::2, ::2] > 127)) > BLANK_FRACTION


def fills_border(mask: ImageArray) -> bool:
    return float(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean()) > BORDER_FRACTION * 255


def is_region_mask(mask: ImageArray) -> bool:
    """Return whether `mask` marks valid pixels (a crop, a lens circle or small holes) and is not a silhouette."""
    inside = np.asarray(Image.fromarray(mask).resize(GRID_SIZE)) > 127
    if fills_border(mask):
        return bool(inside[96:160, 96:160].mean() > 0.5)
    if (area := int(inside.sum())) <= max(GRID_SIZE):
        return False
    # The silhouette of a head and neck is not convex.
    return bool(area > MIN_SOLIDITY * ConvexHull(np.argwhere(inside), qhull_options="QJ").volume + 1.5 * np.sqrt(area))


def score_edge_alignment(mask: np.ndarray, colours: ImageArray) -> float:
    greys = (np.asarray(Image.fromarray(image).convert("L").resize(GRID_SIZE), float) for image in (mask, colours))
    outline, edges = (np.hypot(*np.gradient(image)) for image in greys)
    return float((outline * edges).sum())
