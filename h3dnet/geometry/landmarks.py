"""Named facial landmarks, which align any mesh with the head frame."""

from collections.abc import Mapping

import numpy as np

from h3dnet.geometry.arrays import Array, BoolMask
from h3dnet.geometry.transforms import fit_similarity, get_scale

Landmarks = Mapping[str, Array]

FACE_RADIUS_MM = 95.0  # The evaluated face region is the ball of this radius around the nose tip.

UNITS_MM = {"mm": 1.0, "cm": 10.0, "inches": 25.4, "metres": 1000.0}
HEAD_SIZE_MARGIN = 0.12
"""About 95% of adult heads are within this fraction of the mean head's size."""

CORE_LANDMARKS = {
    "right_eye": (-18.0, 33.0, 92.0),
    "left_eye": (18.0, 33.0, 92.0),
    "nose_tip": (0.0, 4.0, 131.0),
    "nose_base": (0.0, -12.0, 116.0),
    "right_lips": (-25.0, -35.0, 102.0),
    "left_lips": (25.0, -35.0, 102.0),
}
"""The six H3DS landmarks on the mean head. The eye landmarks are the inner corners."""


def is_on_face(points: Array) -> BoolMask:
    return np.linalg.norm(points - CORE_LANDMARKS["nose_tip"], axis=-1) < FACE_RADIUS_MM


def match_landmarks(first: Landmarks, second: Landmarks) -> tuple[Array, Array]:
    """Return the corresponding points of the landmarks that are in both `first` and `second`."""
    names = [name for name in second if name in first]
    return np.array([first[name] for name in names]), np.array([second[name] for name in names])


def fit_head_frame(landmarks: Landmarks) -> Array:
    """Return the similarity transform from the frame of `landmarks` to the head frame."""
    mean_landmarks = {name: np.array(point) for name, point in CORE_LANDMARKS.items()}
    return fit_similarity(*match_landmarks(landmarks, mean_landmarks))


def infer_unit(estimated_unit_mm: float) -> str | None:
    """Return the unit, if any, that gives a plausible head size. `estimated_unit_mm` assumes the mean head size."""
    for name, unit_mm in UNITS_MM.items():
        # Scenes are in mm by convention, so its range includes children. Other units can match by coincidence.
        min_ratio, max_ratio = (0.7, 1.4) if name == "mm" else (0.85, 1.18)
        if min_ratio < unit_mm / estimated_unit_mm < max_ratio:
            return name
    return None


def compute_guessed_unit_margin(relative_size: float) -> float:
    """Return the size margin where a guessed unit makes the head `relative_size` times the mean head's size.

    An arbitrary scale can resemble a unit, so the margin covers every usual head size as well.
    """
    return (abs(relative_size - 1) + HEAD_SIZE_MARGIN) / relative_size


def estimate_mm_per_unit(landmarks: Landmarks) -> float:
    """Return mm per unit of `landmarks`: from a standard unit if one is plausible, else from the mean head size."""
    estimate = get_scale(fit_head_frame(landmarks))
    return UNITS_MM.get(infer_unit(estimate) or "", estimate)
