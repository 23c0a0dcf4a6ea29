"""Removal of diffuse shading and specular highlights from skin colours."""

from itertools import combinations_with_replacement

import numpy as np
import torch

from h3dnet.fitting.lighting import fit_lighting
from h3dnet.geometry.arrays import Array, smoothstep
from h3dnet.io.colour import LUMA

GAMMA = 2.2
MAX_GAIN = 1.0  # In log luma.


def remove_lighting(colours: Array, normals: Array, skin_weights: Array, visibility: Array) -> Array:
    """De-light sRGB `colours` in [0, 1]. `skin_weights` selects uniform skin, from which the lighting is estimated."""
    if skin_weights.sum() < 100:
        return colours
    linear = colours**GAMMA + 1e-3
    # Irradiance is quadratic in the normal (Ramamoorthi and Hanrahan, 2001).
    basis = np.stack([a * b for a, b in combinations_with_replacement([np.ones(len(normals)), *normals.T], 2)], axis=1)
    indices = np.flatnonzero(skin_weights)[::4]
    samples = basis[indices].T, np.log(linear[indices] @ LUMA)[None], skin_weights[indices]
    sample_basis, log_luma, weights = map(torch.from_numpy, samples)
    shading = basis @ fit_lighting(sample_basis, log_luma, weights)[0][0].numpy()
    reference = np.quantile(shading[indices], 0.7)
    # Interreflection already brightens some shadows, so no colour is raised above the reference brightness.
    max_gain = (reference - np.log(linear @ LUMA)).clip(0, MAX_GAIN)
    linear *= np.exp(visibility * (reference - shading).clip(-MAX_GAIN, max_gain))[:, None]

    # A specular highlight adds white to the diffuse colour (Shafer, 1985), which leaves the chroma unchanged.
    min_channel, chroma, luma = linear.min(axis=1), np.ptp(linear, axis=1) + 1e-3, linear @ LUMA
    whiteness = min_channel - chroma * np.median(min_channel[indices] / chroma[indices])
    highlights = np.minimum(whiteness, luma - np.median(luma[indices])).clip(min=0) * smoothstep(visibility, 0, 1)
    return (linear - highlights[:, None]).clip(0, 1) ** (1 / GAMMA)
