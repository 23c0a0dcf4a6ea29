"""Operations on binary masks and single-channel images."""

from collections.abc import Sequence

import numpy as np
import scipy.ndimage
from PIL import Image

from h3dnet.geometry.arrays import Array, BoolMask


def compute_mask_sdf(mask: BoolMask) -> Array:
    """Return the signed distance in pixels to the boundary of `mask`, negative inside."""
    if mask.all() or not mask.any():
        return np.where(mask, -1, 1) * np.float32(sum(mask.shape))
    edges_x, edges_y = mask[:, 1:] != mask[:, :-1], mask[1:] != mask[:-1]
    boundary = np.zeros_like(mask)  # Both sides of the boundary, so that one distance transform serves both signs.
    for edges, sides in ((edges_x, (boundary[:, 1:], boundary[:, :-1])), (edges_y, (boundary[1:], boundary[:-1]))):
        for side in sides:
            np.logical_or(side, edges, out=side)
    nearest = scipy.ndimage.distance_transform_edt(~boundary, return_distances=False, return_indices=True)
    rows, columns = np.indices((len(mask), mask.shape[1]), np.int32, sparse=True)
    y, x = (nearest[0] - rows).astype(np.float32), (nearest[1] - columns).astype(np.float32)
    return np.copysign(np.sqrt(x * x + y * y) + 0.5, np.float32(0.5) - mask)


def resize_map(values: Array, shape: Sequence[int] | np.ndarray) -> Array:
    """Resize the single-channel image `values` to `shape` (height, width) with bicubic interpolation."""
    image = Image.fromarray(values.astype(np.float32))
    return np.asarray(image.resize((int(shape[1]), int(shape[0])), Image.Resampling.BICUBIC))
