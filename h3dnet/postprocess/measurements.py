"""Anthropometric head measurements (ISO 7250-1; Farkas, 1994) and their uncertainties."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull
from trimesh import Trimesh

from h3dnet.geometry.arrays import Array, BoolMask, smoothstep
from h3dnet.geometry.keypoints import ANATOMICAL_KEYPOINTS
from h3dnet.geometry.landmarks import Landmarks, fit_head_frame
from h3dnet.geometry.surface import Surface, build_kd_tree
from h3dnet.geometry.transforms import transform_points

Mesh = Surface | Trimesh
ENDPOINTS = {
    "pupil_distance": ("right_pupil", "left_pupil"),
    "ear_to_ear_breadth": ("right_tragion", "left_tragion"),
    "face_height": ("sellion", "menton"),
    "nose_length": ("sellion", "nose_base"),
    "nose_width": ("right_nostril_wing", "left_nostril_wing"),
    "mouth_width": ("right_lips", "left_lips"),
}
EAR_CLEARANCE_MM, MIDLINE_TOLERANCE_MM = 6.0, 20.0
HAIR_DEPTH_RAMP_MM, CONFIDENCE_RAMP = (1.0, 6.0), (0.05, 0.4)
NO_PARALLAX_MARGIN = 0.08
"""The additional relative error of a length when all views are from one direction."""
HAIR_ERROR_FACTOR = 4.0
"""The error of a path over the hair, relative to that of a path on the estimated scalp."""
MARGINS = {
    "head_circumference": (5, 25, 38),
    "head_breadth": (2, 6, 16),
    "head_length": (2.5, 15, 19),
    "pupil_distance": (2.5, 3, 3),
    "ear_to_ear_breadth": (7.5, 6, 11),
    "face_height": (5, 3, 7),
    "nose_length": (3, 2, 3),
    "nose_width": (3, 2, 2),
    "mouth_width": (5.5, 2, 3),
    "ear_length": (11, 9, 8),
}
"""95% error bounds in mm, added in quadrature: for any path, for an unobserved path, and for a path under hair."""
MEASUREMENT_NAMES = tuple(MARGINS)


class MeasurementPath(NamedTuple):
    """The polylines (line x point x 3) of one measurement: one, or one per ear, whose lengths are averaged."""

    polylines: Array

    @property
    def length(self) -> float:
        return float(np.linalg.norm(np.diff(self.polylines, axis=1), axis=2).sum(axis=1).mean())


class Measurement(NamedTuple):
    mm: float
    uncertainty_mm: float


def compute_measurement_paths(skin: Surface, landmarks: Landmarks) -> dict[str, MeasurementPath]:
    """`skin` and `landmarks` must be upright, face +Z, and be approximately in mm."""
    landmarks = _complete_landmarks(skin, landmarks)
    lines = {name: np.array([[landmarks[start], landmarks[end]]]) for name, (start, end) in ENDPOINTS.items()}
    ears = np.array([[landmarks[f"{side}_ear_top"], landmarks[f"{side}_ear_lobe"]] for side in ("right", "left")])
    points, glabella = skin.vertices, landmarks["glabella"]
    above_ears = ears[:, 0].mean(axis=0) + np.array([0, EAR_CLEARANCE_MM, 0])
    on_midline = np.abs(points[:, 0] - glabella[0]) < MIDLINE_TOLERANCE_MM
    candidates = points[on_midline & (points[:, 1] > ears[:, 1, 1].mean() + 25)]
    opisthocranion = candidates[np.linalg.norm(candidates - glabella, axis=1).argmax()]
    cranium = points[points[:, 1] > above_ears[1]]
    right, left = cranium[cranium[:, 0].argmin()], cranium[cranium[:, 0].argmax()]
    slope = min((point[1] - glabella[1]) / (point[2] - glabella[2]) for point in (opisthocranion, above_ears))
    lines |= {
        "head_circumference": _compute_section_hull(skin, glabella, np.array([0, slope, 1]) / np.hypot(slope, 1))[None],
        "head_breadth": np.c_[[right[0], left[0]], np.tile((right + left)[1:] / 2, (2, 1))][None],  # The euryons.
        "head_length": np.array([[glabella, opisthocranion]]),
        "ear_length": ears,
    }
    return {name: MeasurementPath(lines[name]) for name in MEASUREMENT_NAMES}


class UprightHead(NamedTuple):
    """A head that is upright, faces +Z and is approximately in mm, with the paths that are measured on it."""

    surface: Surface
    skin: Surface
    """The surface under the hair. If that is unknown it is `surface`, and `paths` may include the hair's thickness."""
    paths: dict[str, MeasurementPath]

    @classmethod
    def from_meshes(cls, frame: Array, head: Mesh, skin: Mesh | None, landmarks: Landmarks) -> "UprightHead":
        surfaces = [Surface(transform_points(frame, mesh.vertices), mesh.faces) for mesh in (head, skin) if mesh]
        paths = compute_measurement_paths(surfaces[-1], transform_landmarks(frame, landmarks))
        return cls(surfaces[0], surfaces[-1], paths)


def measure_paths(head: UprightHead, confidence: Array, on_hair: BoolMask, margin: float) -> dict[str, Measurement]:
    """`confidence` and `on_hair` are per vertex of `head.surface`, and `margin` is the relative error of the scale."""
    tree, measurements = build_kd_tree(head.surface.vertices), {}
    for name, path in head.paths.items():
        depths, nearest = tree.query(path.polylines.reshape(-1, 3), 8)
        occluded = np.maximum(smoothstep(depths[:, 0] - 1, *HAIR_DEPTH_RAMP_MM), on_hair[nearest].mean(axis=1))
        unobserved = (1 - occluded) * smoothstep(confidence[nearest].mean(axis=1), *CONFIDENCE_RAMP[::-1])
        weights = [1, unobserved.mean(), occluded.mean() * (HAIR_ERROR_FACTOR**2 if head.skin is head.surface else 1)]
        variance = np.square(MARGINS[name]) @ weights + (margin * path.length) ** 2
        measurements[name] = Measurement(round(path.length, 1), round(float(np.sqrt(variance)), 1))
    return measurements


def _complete_landmarks(skin: Surface, landmarks: Landmarks) -> dict[str, Array]:
    """Add the landmarks that version 0.1.0 did not store, by projecting those of the mean head onto `skin`."""
    missing = [name for name in ANATOMICAL_KEYPOINTS if name not in landmarks]
    if not missing:
        return dict(landmarks)
    defaults = np.array([ANATOMICAL_KEYPOINTS[name] for name in missing])
    points = skin.find_closest_points(transform_points(np.linalg.inv(fit_head_frame(landmarks)), defaults))[0]
    return {**landmarks, **dict(zip(missing, points, strict=True))}


def transform_landmarks(transform: Array, landmarks: Landmarks) -> dict[str, Array]:
    return {name: transform_points(transform, point) for name, point in landmarks.items()}


def _compute_section_hull(skin: Surface, origin: Array, forward: Array) -> Array:
    """Return the closed convex hull of `skin` in the plane through `origin` spanned by `forward` and the X axis."""
    heights = (skin.vertices - origin) @ np.cross(forward, [1, 0, 0])
    edges = skin.faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    start, end = edges[(heights[edges[:, 0]] > 0) & (heights[edges[:, 1]] <= 0)].T
    fractions = (heights[start] / (heights[start] - heights[end]))[:, None]
    section = skin.vertices[start] + fractions * (skin.vertices[end] - skin.vertices[start])
    hull = ConvexHull(np.c_[section[:, 0], section @ forward]).vertices
    return section[np.r_[hull, hull[0]]]
