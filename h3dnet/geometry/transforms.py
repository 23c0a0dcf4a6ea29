"""Similarity transforms as 4 x 4 matrices, named `target_from_source`."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial.transform import Rotation

from h3dnet.geometry.arrays import Array

if TYPE_CHECKING:
    from torch import Tensor


def make_similarity(rotation: Array, translation: Array, scale: float = 1.0) -> Array:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = scale * rotation, translation
    return matrix


def get_scale(transform: Array) -> float:
    return float(np.cbrt(np.linalg.det(transform[:3, :3])))


def transform_points[Values: (Array, Tensor)](transform: Values, points: Values) -> Values:
    return points @ transform[:3, :3].T + transform[:3, 3]


def fit_similarity(source: Array, target: Array, with_scale: bool = True) -> Array:
    """Return the least-squares similarity `target_from_source`, excluding reflections."""
    source_centre, target_centre = source.mean(axis=0), target.mean(axis=0)
    left, singular_values, right = np.linalg.svd((target - target_centre).T @ (source - source_centre))
    signs = np.array([1, 1, np.sign(np.linalg.det(left @ right))])
    rotation = left * signs @ right
    scale = singular_values @ signs / np.square(source - source_centre).sum() if with_scale else 1.0
    return make_similarity(rotation, target_centre - scale * rotation @ source_centre, scale)


def sample_similarity(rng: np.random.Generator, max_translation: float, scale: float = 1.0) -> Array:
    rotation = Rotation.random(rng=rng).as_matrix()
    return make_similarity(rotation, rng.uniform(-max_translation, max_translation, 3), scale)


def sample_perturbation(
    rng: np.random.Generator, sigma_deg: float, shift_sigma: float, scale_sigma: float = 0.0
) -> Array:
    """Sample a similarity with these per-axis standard deviations. `scale_sigma` applies to the log scale."""
    rotation = Rotation.from_rotvec(rng.normal(0, sigma_deg, 3), degrees=True)
    return make_similarity(rotation.as_matrix(), rng.normal(0, shift_sigma, 3), np.exp(rng.normal(0, scale_sigma)))


def make_rotation_2d(angle: float) -> Array:
    """Return the 2 x 2 matrix that rotates the x axis toward the y axis by `angle` radians."""
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
