"""Non-rigid registration of the template: to the canonical head, through the prior's warp, then to the subject's skin.

Every update is a smooth deformation of space, which also moves the occluded mouth and sockets and keeps the lips apart.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from igl.predicates import find_self_intersections
from scipy.interpolate import RBFInterpolator
from scipy.spatial.distance import cdist

from h3dnet.fields.head import HeadNetwork
from h3dnet.fields.sdf import sample_sdf
from h3dnet.geometry.arrays import Array, BoolMask, smoothstep
from h3dnet.geometry.keypoints import CONTOUR_KEYPOINTS, add_mirrored_points
from h3dnet.geometry.surface import Surface
from h3dnet.prior.prior import load_prior
from h3dnet.rigging.subject import Subject
from h3dnet.rigging.template import EYE_RADIUS_MM, Part, Template, build_template

TEMPLATE_CONTOURS = add_mirrored_points(
    left_eye=(17.0, 35.6, 94.2),
    left_upper_lid_inner=(27.0, 41.0, 95.9),
    left_upper_lid_outer=(38.3, 40.7, 95.2),
    left_eye_outer=(44.5, 36.6, 90.4),
    left_lower_lid_outer=(38.2, 32.1, 94.0),
    left_lower_lid_inner=(27.5, 32.1, 94.9),
    upper_lip=(0.0, -24.0, 115.3),
    left_lip_peak=(7.8, -22.8, 114.1),
    left_upper_lip=(17.5, -25.5, 108.0),
    left_lips=(25.8, -30.8, 97.3),
    left_lower_lip=(11.0, -40.5, 107.2),
    lower_lip=(0.0, -42.0, 110.9),
    upper_stomion=(0.0, -30.5, 111.2),
    left_upper_stomion=(10.0, -30.3, 110.0),
    lower_stomion=(0.0, -31.9, 109.1),
    left_lower_stomion=(10.0, -31.8, 107.1),
)
LANDMARK_PAIRS = np.array(
    [
        [(0, 0, 123.1), (0, 4.1, 130.7)], [(0, -11.5, 112.3), (0, -12, 115.7)], [(0, 38, 105.8), (0, 37.4, 107.3)],
        [(16.9, -3, 106), (18.3, -4, 107)], [(0, -69, 100.8), (0, -75.7, 104.3)], [(82, 39, 5), (88.4, 32, -2)],
        [(73.2, -8.5, 13), (74.2, -19, 12)], [(84.7, 21, -8), (90.1, 15, -14)], [(73.2, 20, 15.5), (75.2, 7, 13)],
        [(0, 157, 20), (0, 145, 15)], [(0, 60, -84), (0, 55, -86)], [(45, -75, -15), (56, -80, -10)],
    ]
)  # fmt: skip
"""Correspondences (template, canonical head) on the nose, chin, left ear, skull and neck."""
CANONICAL_SIGMAS_MM, SUBJECT_SIGMAS_MM, ITERATIONS_PER_SIGMA = (18, 8, 4), (10, 4, 2, 1.2), 3
MIN_CONTOUR_SIGMA_MM, MIN_OPENING_MM = 5.0, 0.9
CLOSED_LIPS_MM = 7.0  # The largest opening that the face landmarker reports for full lips that are closed.
JAW_SEPARATION_MM = 5.0  # Added to the kernel distance between the lips, so that they can move independently.
HAIR_CLEARANCE_MM, EYELID_CLEARANCE_MM = 1.5, 0.5

Matcher = Callable[[Array], tuple[Array, Array, Array]]
"""Maps points to their signed distances from the target surface, the target's normals, and confidence weights."""


class Registration(NamedTuple):
    template: Template
    vertices: Array
    joints: Array

    @property
    def skin(self) -> Surface:
        return Surface(self.vertices, self.template.get_triangles(Part.SKIN))


def register_template(subject: Subject) -> Registration:
    template, canonical = _register_to_canonical()

    def match_points(points: Array) -> tuple[Array, Array, Array]:
        closest = subject.head_surface.locate_points(points)
        normals, skin = map(closest.interpolate_values, (subject.surface.normals, subject.skin_weights))
        distances = ((points - closest.interpolate_values(subject.surface.vertices)) * normals).sum(axis=1)
        # Under hair, the scalp keeps the prior's shape unless it would protrude.
        protrusion = (distances + HAIR_CLEARANCE_MM).clip(min=0)
        return skin * distances + (1 - skin) * protrusion, normals, np.maximum(skin, 0.1 + 0.9 * (protrusion > 0))

    warped = subject.field.warp.from_canonical(torch.from_numpy(canonical).float()).double().numpy()
    points = _resolve_folds(template, canonical, warped)
    contours = dict(zip(CONTOUR_KEYPOINTS, points[-len(CONTOUR_KEYPOINTS) :], strict=True)) | dict(subject.contours)
    points = _run_nonrigid_icp(template, points, match_points, _separate_contours(contours), SUBJECT_SIGMAS_MM)
    vertices, joints = np.split(points[: -len(CONTOUR_KEYPOINTS)], [len(template.vertices)])
    for joint, side in ((-2, "left"), (-1, "right")):
        eye = template.get_vertex_mask(Part.EYES) & (template.bone_weights[:, joint] == 1)
        joints[joint] = _estimate_eye_centre(subject, side, vertices[template.outer_skin_mask])
        vertices[eye] = template.vertices[eye] - template.joints[joint] + joints[joint]
    return Registration(template, vertices, joints)


@cache
def _register_to_canonical() -> tuple[Template, Array]:
    """Return the template, and its vertices, joints and contours (concatenated in that order) on the canonical head."""
    template, network = build_template(), load_prior().network
    assert isinstance(network, HeadNetwork)

    def match_points(points: Array) -> tuple[Array, Array, Array]:
        queries = torch.tensor(points).float()
        _, distances, gradients = sample_sdf(lambda chunk: network.coarse(chunk) + network.fine(chunk), queries)
        return distances.numpy(), torch.nn.functional.normalize(gradients).numpy(), np.ones(len(points))

    contours = np.array([(TEMPLATE_CONTOURS[name], point) for name, point in CONTOUR_KEYPOINTS.items()])
    pairs = np.concatenate([contours, LANDMARK_PAIRS, LANDMARK_PAIRS * [-1, 1, 1]])
    spline = RBFInterpolator(pairs[:, 0], pairs[:, 1] - pairs[:, 0], kernel="linear", smoothing=2, degree=1)
    rest = np.r_[template.vertices, template.joints, contours[:, 0]]
    points = _resolve_folds(template, rest, rest + spline(rest))
    return template, _run_nonrigid_icp(template, points, match_points, contours[:, 1], CANONICAL_SIGMAS_MM)


def _separate_contours(contours: dict[str, Array]) -> Array:
    """Stack `contours`, with each upper eyelid and lip at least MIN_OPENING_MM above the lower one."""
    points = {name: contours[name].copy() for name in CONTOUR_KEYPOINTS}
    for name in (name for name in points if "upper_lid" in name or "upper_stomion" in name):
        upper, lower = points[name], points[name.replace("upper", "lower")]
        midpoint, opening = (upper[1] + lower[1]) / 2, upper[1] - lower[1] - CLOSED_LIPS_MM * ("stomion" in name)
        upper[1], lower[1] = (midpoint + sign * max(opening, MIN_OPENING_MM) / 2 for sign in (1, -1))
    return np.array([*points.values()])


def _run_nonrigid_icp(
    template: Template, points: Array, match_points: Matcher, contours: Array, sigmas_mm: Sequence[float]
) -> Array:
    """Deform `points` from coarse to fine. `contours` constrains the tangential position of the eyelids and lips."""
    skin, triangles = np.flatnonzero(template.get_vertex_mask(Part.SKIN)), template.get_triangles(Part.SKIN)
    rest_contours = np.array([TEMPLATE_CONTOURS[name] for name in CONTOUR_KEYPOINTS])
    jaw_motion = np.linalg.norm(template.face_units["jawOpen"], axis=1)
    contour_motion = Surface(template.vertices, triangles).locate_points(rest_contours).interpolate_values(jaw_motion)
    jaw_weights = smoothstep(np.r_[jaw_motion, np.zeros(len(template.joints)), contour_motion], 0, 35)
    for sigma in sigmas_mm:
        previous, indices = points, skin[:: 1 + int(sigma / 4)]
        for _ in range(ITERATIONS_PER_SIGMA):
            points = points + _solve_contour_step(points, jaw_weights, contours, max(1.5 * sigma, MIN_CONTOUR_SIGMA_MM))
        kernel = _compute_gaussian_kernel(points, points[indices], sigma)
        for _ in range(ITERATIONS_PER_SIGMA):
            distances, normals, confidence = match_points(points[indices])
            # The inner lips, eyelids and nostrils have incompatible normals, and move only with their neighbours.
            compatibility = smoothstep((Surface(points, triangles).normals[indices] * normals).sum(axis=1), 0.4, 0.8)
            weights = (confidence * compatibility / (1 + np.square(distances / (2 * sigma))))[:, None]
            sums = (kernel @ torch.tensor(np.c_[-distances[:, None] * normals * weights, weights]).float()).numpy()
            points = points + sums[:, :3] / (sums[:, 3:] + 0.05)
        points = _resolve_folds(template, previous, points)
    return points


def _compute_gaussian_kernel(points: Array, centres: Array, sigma: float) -> torch.Tensor:
    distances = torch.cdist(torch.tensor(points / sigma).float(), torch.tensor(centres / sigma).float())
    return distances.square_().clamp_(max=60).mul_(-0.5).exp_()


def _solve_contour_step(points: Array, jaw_weights: Array, contours: Array, sigma: float) -> Array:
    """Return displacements in x and y towards `contours`, damped because a full step could fold the mesh."""
    coordinates, count = np.c_[points, JAW_SEPARATION_MM * jaw_weights], len(contours)
    basis = np.exp(-cdist(coordinates, coordinates[-count:], "sqeuclidean") / (2 * sigma**2))
    residuals = (contours - points[-count:]) * [1, 1, 0]
    return 0.6 * basis @ np.linalg.solve(basis[-count:] + 0.02 * np.eye(count), residuals)


def _resolve_folds(template: Template, source: Array, target: Array) -> Array:
    """Smooth the offsets from `source` to `target` over a growing radius until no triangle flips or intersects."""
    triangles, offsets = template.get_triangles(Part.SKIN, Part.MOUTH, Part.SOCKETS), target - source
    for radius in 1.5 ** np.arange(1, 13):
        if not len(invalid := np.unique(triangles[_find_invalid_triangles(triangles, source, source + offsets)])):
            return source + offsets
        kernel = _compute_gaussian_kernel(source, source[invalid], radius).numpy()
        smoothed = kernel @ offsets[invalid] / kernel.sum(axis=1, keepdims=True)
        offsets = offsets + kernel.max(axis=1, keepdims=True) * (smoothed - offsets)
    return source


def _find_invalid_triangles(triangles: np.ndarray, source: Array, target: Array) -> BoolMask:
    old, new = (np.cross(*np.diff(vertices[triangles], axis=1).swapaxes(0, 1)) for vertices in (source, target))
    is_invalid = (old * new).sum(axis=1) < 0.1 * np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
    is_invalid[find_self_intersections(target, triangles)[1].ravel()] = True
    return is_invalid


def _estimate_eye_centre(subject: Subject, side: str, skin: Array) -> Array:
    """Return the frontmost centre behind the pupil at which the eyeball does not intersect the `skin` vertices."""
    midpoint = (subject.contours[f"{side}_eye"] + subject.contours[f"{side}_eye_outer"]) / 2
    pupil = subject.contours.get(f"{side}_pupil", midpoint + np.array([0, 2, 5]))
    z_squared = (EYE_RADIUS_MM + EYELID_CLEARANCE_MM) ** 2 - np.square(skin[:, :2] - pupil[:2]).sum(axis=1)
    overlaps = (z_squared > 0) & (skin[:, 2] > pupil[2] - 2 * EYE_RADIUS_MM)
    return np.r_[pupil[:2], min(pupil[2] - EYE_RADIUS_MM, *(skin[overlaps, 2] - np.sqrt(z_squared[overlaps])))]
