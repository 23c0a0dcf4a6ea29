"""Iterative closest point (ICP) alignment."""

import numpy as np
import trimesh

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import fit_similarity, get_scale, transform_points

MAX_ITERATIONS, MAX_POINTS, TOLERANCE_MM = 40, 1500, 5e-4
SAME_UNIT_RATIO, MAX_TANGENTIAL_MM = 1.25, 0.5


def align_points(points: Array, surface: Surface, with_scale: bool = False) -> Array:
    """Return the `surface_from_points` transform that ICP finds for roughly aligned `points`."""
    source = aligned = points[:: len(points) // MAX_POINTS + 1]
    for _ in range(MAX_ITERATIONS * (1 + 2 * with_scale)):
        transform = fit_similarity(source, surface.find_closest_points(aligned)[0], with_scale)
        previous, aligned = aligned, transform_points(transform, source)
        if np.abs(aligned - previous).max() < TOLERANCE_MM:
            break
    return transform


def estimate_scan_from_mesh(mesh: Surface, scan_face: Array, mesh_landmarks: Array, scan_landmarks: Array) -> Array:
    """Align `mesh`, in any frame and unit, by its landmarks, then refine by ICP on the `scan_face` vertices."""
    # A mesh that is already in the scan's unit is not rescaled, so that its size error is scored.
    with_scale = not 1 / SAME_UNIT_RATIO < get_scale(fit_similarity(mesh_landmarks, scan_landmarks)) < SAME_UNIT_RATIO
    initial = fit_similarity(mesh_landmarks, scan_landmarks, with_scale)
    aligned = Surface(transform_points(initial, mesh.vertices), mesh.faces)
    # Scan points beyond the boundary of a face-only mesh would stretch it. They have a tangential offset.
    closest, triangles = aligned.find_closest_points(scan_face)
    normals = trimesh.unitize(trimesh.triangles.cross(aligned.vertices[aligned.faces[triangles]]))
    inliers = np.linalg.norm(np.cross(scan_face - closest, normals), axis=1) < MAX_TANGENTIAL_MM
    points = scan_face[inliers] if inliers.sum() > 3 else scan_face
    return np.linalg.inv(align_points(points, aligned, with_scale)) @ initial
