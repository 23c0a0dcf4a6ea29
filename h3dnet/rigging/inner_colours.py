"""Procedural colours for mostly occluded parts: eyeballs, teeth, tongue, mouth cavity and eye sockets."""

import numpy as np

from h3dnet.geometry.arrays import Array, smoothstep
from h3dnet.geometry.surface import SurfacePoints
from h3dnet.rigging.subject import Subject
from h3dnet.rigging.template import Part, Template

MOUTH, GUMS, TONGUE, TEETH = np.array([(0.3, 0.1, 0.1), (0.62, 0.32, 0.32), (0.56, 0.27, 0.28), (0.8, 0.76, 0.67)])
SCLERA, DEFAULT_IRIS = np.array([(0.72, 0.68, 0.65), (0.25, 0.17, 0.11)])
IRIS_RADIUS_MM, PUPIL_RADIUS_MM, MIN_EYE_OPENING_MM = 5.9, 1.9, 5.0
MIN_IRIS_CONTRAST = 0.13  # An iris colour closer than this to the skin tone may be a closed eyelid.
BITE_PLANE_MM, CROWN_MM = -33.0, 8.5


def compute_inner_colours(template: Template, samples: SurfacePoints, subject: Subject, skin_tone: Array) -> Array:
    points = samples.interpolate_values(template.vertices)
    masks = {part: template.get_vertex_mask(part)[samples.corners].all(axis=1) for part in Part}
    colours = MOUTH * (0.3 + 0.7 * smoothstep(points[:, 2:], 50, 100))
    colours[masks[Part.SOCKETS]], colours[masks[Part.TONGUE]] = (skin_tone * 0.6 + GUMS * 0.4) * 0.8, TONGUE
    teeth = points[masks[Part.TEETH]]
    gum_weights = smoothstep(np.abs(teeth[:, 1] - BITE_PLANE_MM), CROWN_MM, CROWN_MM + 1)
    occlusion = 0.45 + 0.55 * smoothstep(teeth[:, 2:], 75, 100)  # Darkens the back teeth.
    colours[masks[Part.TEETH]] = _mix_colours(TEETH, GUMS, gum_weights) * occlusion
    for side, centre in zip(("left", "right"), template.eye_centres, strict=True):
        eye = masks[Part.EYES] & (points[:, 0] * centre[0] > 0)
        colours[eye] = _compute_eye_colours(points[eye] - centre, _estimate_iris_colour(subject, side, skin_tone))
    return colours


def _compute_eye_colours(offsets: Array, iris_colour: Array) -> Array:
    radii = np.where(offsets[:, 2] > 0, np.linalg.norm(offsets[:, :2], axis=1), np.inf)
    fibres = 1 + 0.1 * np.sin(23 * np.arctan2(offsets[:, 1], offsets[:, 0]))
    iris = iris_colour * (fibres - 0.45 * smoothstep(radii, 4.6, IRIS_RADIUS_MM))[:, None]
    colours = _mix_colours(np.full(3, 0.03), iris, smoothstep(radii, PUPIL_RADIUS_MM - 0.2, PUPIL_RADIUS_MM + 0.2))
    return _mix_colours(colours, SCLERA, smoothstep(radii, IRIS_RADIUS_MM - 0.3, IRIS_RADIUS_MM + 0.3))


def _estimate_iris_colour(subject: Subject, side: str, skin_tone: Array) -> Array:
    contours = subject.contours
    upper, lower, pupil = (contours.get(f"{side}_{name}") for name in ("upper_lid_inner", "lower_lid_inner", "pupil"))
    if upper is None or lower is None or pupil is None or upper[1] - lower[1] < MIN_EYE_OPENING_MM:
        return DEFAULT_IRIS
    offsets = subject.surface.vertices - pupil
    radii = np.linalg.norm(offsets, axis=1)
    annulus = (radii > PUPIL_RADIUS_MM) & (radii < IRIS_RADIUS_MM - 1) & (np.abs(offsets[:, 1] + 0.5) < 2.5)
    colour = np.median(subject.colours[annulus], axis=0) if annulus.any() else skin_tone
    return colour if np.abs(colour - skin_tone).max() > MIN_IRIS_CONTRAST else DEFAULT_IRIS


def _mix_colours(start: Array, end: Array, weights: Array) -> Array:
    return start + weights[:, None] * (end - start)
