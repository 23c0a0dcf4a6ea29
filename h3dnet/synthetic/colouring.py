"""Procedural albedo for synthetic subjects: skin, hair, clothing, and facial features from the 68 landmarks."""

import numpy as np
from skimage.measure import points_in_poly

from h3dnet.geometry.arrays import Array, smoothstep
from h3dnet.geometry.head_frame import compute_neck_height
from h3dnet.geometry.surface import SurfacePoints
from h3dnet.synthetic.hair import SmoothNoise
from h3dnet.synthetic.population import Subject
from h3dnet.synthetic.renderer import Albedo

LIGHT_SKIN, DARK_SKIN = np.array([0.78, 0.55, 0.44]), np.array([0.16, 0.08, 0.05])
BROWS, EYES = (slice(17, 22), slice(22, 27)), (slice(36, 42), slice(42, 48))
LIPS, MOUTH_LINE = slice(48, 60), slice(60, 65)


def compute_line_distance(points: Array, polyline: Array) -> Array:
    """Return the distance from `points` to `polyline` in the XY plane."""
    starts, segments = polyline[:-1, :2], np.diff(polyline[:, :2], axis=0)
    offsets = points[:, None, :2] - starts
    fractions = ((offsets * segments).sum(axis=2) / np.square(segments).sum(axis=1).clip(min=1e-9)).clip(0, 1)
    return np.linalg.norm(offsets - fractions[..., None] * segments, axis=2).min(axis=1)


def compute_polygon_sdf(points: Array, polygon: Array) -> Array:
    """Return the signed distance from `points` to `polygon` in the XY plane."""
    signs = np.where(points_in_poly(points[:, :2], polygon[:, :2]), -1, 1)
    return signs * compute_line_distance(points, np.vstack([polygon, polygon[:1]]))


def sample_skin_noise(points: Array, rng: np.random.Generator) -> Array:
    """Return multiplicative noise with mean 1 that imitates skin pigmentation and pores."""
    noise = sum(SmoothNoise.from_rng(rng, (scale_mm,) * 3)(points) for scale_mm in (0.9, 0.9, 1.3, 2, 3, 6))
    return 1 + 0.022 * np.asarray(noise)[:, None]


def compute_face_colours(points: Array, landmarks: Array, rng: np.random.Generator) -> Array:
    """Return linear RGB at `points` of the head with the 68 `landmarks`, both in the head frame."""
    skin = LIGHT_SKIN + rng.beta(1, 1.8) * (DARK_SKIN - LIGHT_SKIN)
    colours = np.tile(skin, (len(points), 1))
    face_indices = np.flatnonzero((points[:, 2] > 65) & (np.abs(points[:, 1] - 15) < 75))
    points_2d = points[face_indices, :2]

    def blend_colour(colour: Array, alpha: Array) -> None:
        colours[face_indices] += alpha[:, None] * (colour - colours[face_indices])

    blend_colour(skin * [0.85, 0.55, 0.6], smoothstep(compute_polygon_sdf(points_2d, landmarks[LIPS]), 1.0, -1.0))
    blend_colour(skin * 0.25, smoothstep(compute_line_distance(points_2d, landmarks[MOUTH_LINE]), 1.4, 0.3))
    iris, brow_mm = rng.uniform(0.02, 0.12, 3), rng.uniform(3.5, 6)
    for brow, eye in zip(BROWS, EYES, strict=True):
        brow_distances = compute_line_distance(points_2d, landmarks[brow] - [0, 2, 0])
        blend_colour(skin * 0.15, 0.85 * smoothstep(brow_distances, brow_mm, 1.0))
        eye_sdf = compute_polygon_sdf(points_2d, landmarks[eye])
        pupil_distances = np.linalg.norm(points_2d - landmarks[eye][[1, 2, 4, 5], :2].mean(axis=0), axis=1)
        blend_colour(skin * 0.2, smoothstep(eye_sdf, 1.8, 0.6))
        blend_colour(np.full(3, 0.65), smoothstep(eye_sdf, 0.4, -0.4))
        blend_colour(iris, smoothstep(eye_sdf, 0.4, -0.4) * smoothstep(pupil_distances, 6.4, 5.2))
    return colours


def build_albedo(
    subject: Subject, vertices: Array, landmarks: Array, rng: np.random.Generator, noise_strength: float = 1.0
) -> Albedo:
    """Build the albedo of the mesh `vertices` of `subject`. `noise_strength` scales the skin noise."""
    cover_mask = smoothstep(subject.skin(vertices)[0], 0.5, 1.5)
    is_hair = (subject.hair.compute_sdf(vertices) < 2) | (compute_neck_height(vertices) > -75)
    hair_colour = rng.uniform(0.03, 0.4) * np.array([1, 0.62, 0.36])
    cover_colours = np.where(is_hair[:, None], hair_colour, rng.uniform(0.05, 0.6, 3))
    strand_noise = [SmoothNoise.from_rng(rng, (scale_mm, 5 * scale_mm, scale_mm)) for scale_mm in (1.0, 2.5)]
    seed = rng.integers(2**32)

    def compute_albedo(samples: SurfacePoints) -> Array:
        points, noise_rng = samples.interpolate_values(vertices), np.random.default_rng(seed)
        skin = compute_face_colours(points, landmarks, noise_rng)
        skin *= sample_skin_noise(points, noise_rng) ** noise_strength
        strand_gain = 1 + 0.12 * sum(noise(points)[:, None] for noise in strand_noise)
        cover = samples.interpolate_values(cover_colours) * strand_gain
        return skin + samples.interpolate_values(cover_mask)[:, None] * (cover - skin)

    return compute_albedo
