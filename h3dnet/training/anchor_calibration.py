"""Calibration of a prior's landmark anchors on renders of synthetic heads."""

from collections.abc import Iterable

import numpy as np
import trimesh

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras, angles_to_directions
from h3dnet.geometry.head_frame import FACE_CENTRE
from h3dnet.geometry.surface import Surface
from h3dnet.predictors.detection import find_face
from h3dnet.prior.prior import YAWS_DEG, Anchors
from h3dnet.synthetic.colouring import compute_face_colours
from h3dnet.synthetic.renderer import Lighting, MeshRenderer, build_vertex_albedo

IMAGE_SIZE = 256


def calibrate_anchors(
    heads: Iterable[Surface], canonical: Surface, landmarks: Array, rng: np.random.Generator
) -> Anchors:
    """Render `heads` at every yaw and locate the detected keypoints. `landmarks` are the 68 of `canonical`."""
    observations: list[list[tuple[Array, Array, Array]]] = [[] for _ in YAWS_DEG]
    frontal_hits, target = [], np.array(FACE_CENTRE)
    for head in heads:
        colours = compute_face_colours(canonical.vertices, landmarks, rng)
        renderer = MeshRenderer(head, build_vertex_albedo(colours), Lighting(shadows=False))
        centres = target + rng.uniform(500, 900) * angles_to_directions(YAWS_DEG, rng.normal(0, 6, len(YAWS_DEG)))
        focal_length = 0.0031 * IMAGE_SIZE * float(np.linalg.norm(centres[0] - target))
        cameras = Cameras.from_look_at(centres, target, focal_length, IMAGE_SIZE)
        for view, centre in enumerate(centres):
            if (face := find_face(*renderer.render_view(cameras, view, IMAGE_SIZE, rng))) is None:
                continue
            directions = cameras.generate_rays(view, cameras.centres.new_tensor(face.points[:, :2])).directions.numpy()
            observations[view].append((head.vertices, centre, directions))
            if view == len(YAWS_DEG) // 2:
                frontal_hits.append(_raycast_to_canonical(head, canonical, centre, directions))
    anchors = canonical.locate_points(np.median(frontal_hits, axis=0))
    if not all(observations):
        raise InputError("Too few synthetic faces were detected to calibrate the anchors: increase data.anchor_heads.")

    def compute_residuals(vertices: Array, origin: Array, directions: Array) -> Array:
        """Return the vector from every anchor to the closest point on its ray."""
        offsets = anchors.interpolate_values(vertices) - origin
        return directions * trimesh.util.diagonal_dot(offsets, directions)[:, None] - offsets

    residuals = [np.stack([compute_residuals(*row) for row in rows]) for rows in observations]
    biases = np.stack([np.median(rows, axis=0) for rows in residuals])
    deviations = [np.median(np.linalg.norm(rows - biases[view], axis=2), axis=0) for view, rows in enumerate(residuals)]
    # A large bias means that the keypoint is off its nominal feature, so it increases the sigma.
    sigmas = np.hypot(deviations, np.linalg.norm(biases, axis=2) / 3)
    return Anchors(anchors.interpolate_values(canonical.vertices) + biases, sigmas)


def _raycast_to_canonical(head: Surface, canonical: Surface, origin: Array, directions: Array) -> Array:
    """Map ray hits on `head` to `canonical`. A miss uses the point closest to its intersection with the ear plane."""
    plane_points = origin + directions * ((30 - origin[2]) / directions[:, 2:])
    points = head.locate_points(plane_points).interpolate_values(canonical.vertices)
    hit_indices, hits = head.cast_rays(origin, directions)
    points[hit_indices] = hits.interpolate_values(canonical.vertices)
    return points
