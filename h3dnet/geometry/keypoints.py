"""Named keypoints of the canonical head that supplement a prior's landmarks, defined on the subject's left side."""

import numpy as np

from h3dnet.geometry.arrays import Array


def add_mirrored_points(**points: tuple[float, float, float]) -> dict[str, Array]:
    """Return `points` plus a mirrored right_* point for every left_* point."""
    left = {name: np.array(point, float) for name, point in points.items()}
    mirrored = {name.replace("left", "right"): point * [-1, 1, 1] for name, point in left.items() if "left_" in name}
    return left | mirrored


ANATOMICAL_KEYPOINTS = add_mirrored_points(
    left_pupil=(31.3, 35.5, 95.2),
    left_tragion=(75.2, 7.0, 13.0),
    left_nostril_wing=(18.5, -3.0, 108.0),
    left_ear_top=(85.0, 35.7, -3.0),
    left_ear_lobe=(73.5, -20.3, 12.0),
    glabella=(0.0, 56.0, 107.6),
    sellion=(0.0, 42.0, 106.2),
    menton=(0.0, -80.0, 95.0),
)
"""The keypoints that measurements require. They are added to landmarks.json."""

CONTOUR_KEYPOINTS = add_mirrored_points(
    left_eye=(18.4, 32.5, 92.0),
    left_upper_lid_inner=(27.8, 39.4, 95.3),
    left_upper_lid_outer=(38.7, 38.7, 93.6),
    left_eye_outer=(44.6, 34.3, 87.5),
    left_lower_lid_outer=(38.6, 30.7, 92.3),
    left_lower_lid_inner=(27.3, 30.8, 94.1),
    upper_lip=(0.0, -24.8, 118.4),
    left_lip_peak=(7.3, -24.2, 117.3),
    left_upper_lip=(17.0, -27.8, 112.2),
    left_lips=(25.3, -35.2, 101.9),
    left_lower_lip=(10.3, -43.0, 113.9),
    lower_lip=(0.0, -43.8, 115.5),
    upper_stomion=(0.0, -33.0, 112.8),
    left_upper_stomion=(10.0, -32.8, 110.9),
    lower_stomion=(0.0, -34.2, 112.5),
    left_lower_stomion=(10.7, -34.0, 110.4),
)
"""Keypoints on the eyelid and lip contours. A stomion is a point on the contact line of the lips."""
