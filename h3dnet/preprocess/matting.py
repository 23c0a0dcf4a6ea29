"""Alpha matting that refines the boundary of a coarse mask using image edges."""

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

from h3dnet.geometry.arrays import Array, ImageArray

CONTRAST_SCALE = 0.05


def refine_matte(image: ImageArray, distances: Array, radius: float) -> Array:
    """Estimate alpha near the boundary by projecting each colour between the local background and foreground means.

    `distances` is the signed distance in pixels to the coarse boundary, positive inside. `radius` is in pixels.
    """
    alpha, downscale = (distances > 0).astype(np.float32), max(int(radius / 2), 1)
    band = np.array(np.nonzero(np.abs(distances) < 1.6 * radius))
    colours, distances = image[*band].T / np.float32(255), distances[*band]
    shape = np.array(alpha.shape) // downscale + 1
    cells = np.ravel_multi_index(band // downscale, shape)

    def compute_mean_colour(sign: int) -> Array:
        is_sample = sign * distances > 0.6 * radius
        sums = [np.bincount(cells, is_sample * values, shape.prod()) for values in (*colours, 1.0)]
        smoothed = gaussian_filter(np.array(sums, np.float32).reshape(4, *shape), radius / downscale, axes=(1, 2))
        means = smoothed[:3] / (smoothed[3] + 1e-6)
        coordinates = (band + 0.5) / downscale - 0.5
        return np.array([map_coordinates(channel, coordinates, order=1, mode="nearest") for channel in means])

    background = compute_mean_colour(-1)
    difference = compute_mean_colour(1) - background
    contrast = np.square(difference).sum(axis=0)
    weights, offsets = contrast / (contrast + CONTRAST_SCALE**2), np.zeros_like(alpha)
    projected = ((colours - background) * difference).sum(axis=0) / (contrast + 1e-9)
    offsets[*band] = weights * (projected.clip(0, 1) - 0.5)
    alpha[*band] = (0.5 + gaussian_filter(offsets, 0.6)[*band] + (1.3 - weights) * distances / radius * 1.5).clip(0, 1)
    return alpha
