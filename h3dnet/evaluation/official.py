"""The official H3DS and 3DFAW metrics, reproduced exactly. docs/evaluation.md lists their invariances."""

from collections.abc import Mapping

import numpy as np
import trimesh

from h3dnet.datasets.faw import OUTER_EYES
from h3dnet.geometry.arrays import Array, Indices
from h3dnet.geometry.landmarks import FACE_RADIUS_MM, Landmarks, match_landmarks
from h3dnet.geometry.surface import Surface, build_kd_tree
from h3dnet.geometry.transforms import fit_similarity, transform_points

ICP_ITERATIONS, ICP_TOLERANCE = 20, 1e-5


def compute_h3ds_errors(
    vertices: Array, scan: Array, regions: Mapping[str, Indices], landmarks: tuple[Array, Array] | None, with_head: bool
) -> dict[str, float]:
    """Return mean distances from the `scan` vertices to the mesh's `vertices`, after ICP with scale and reflection."""
    if landmarks:
        vertices = transform_points(trimesh.registration.procrustes(*landmarks, reflection=False)[0], vertices)
    tree, face = build_kd_tree(vertices), scan[regions["face_sphere"]]

    def compute_error(icp_points: Array, scored_points: Array) -> float:
        mesh_from_scan, previous_cost = np.eye(4), np.inf
        for _ in range(ICP_ITERATIONS):
            update, icp_points, cost = trimesh.registration.procrustes(icp_points, vertices[tree.query(icp_points)[1]])
            mesh_from_scan = update @ mesh_from_scan
            if previous_cost - cost < ICP_TOLERANCE:
                break
            previous_cost = cost
        distances = tree.query(transform_points(mesh_from_scan, scored_points))[0]
        return float(distances.mean() / np.linalg.norm(mesh_from_scan[:3, 0]))

    errors = {"face_mm": compute_error(face, face)}
    return errors | ({"head_mm": compute_error(scan[regions["face"]], scan)} if with_head else {})


def compute_armse(mesh: Surface, scan: Surface, mesh_landmarks: Landmarks, scan_landmarks: Landmarks) -> float:
    """Return 3DFAW's ARMSE: the mean of both directed RMS distances, in percent of the outer interocular distance."""
    initial = fit_similarity(*match_landmarks(mesh_landmarks, scan_landmarks))
    vertices, nose_tip = transform_points(initial, mesh.vertices), transform_points(initial, mesh_landmarks["nose_tip"])
    indices = np.intersect1d(np.flatnonzero(np.linalg.norm(vertices - nose_tip, axis=1) <= FACE_RADIUS_MM), mesh.faces)
    faces = np.searchsorted(indices, mesh.faces[np.isin(mesh.faces, indices).all(axis=1)])
    points, targets = vertices[indices], scan.vertices[np.unique(scan.faces)]
    tree = build_kd_tree(targets)
    for _ in range(ICP_ITERATIONS - 1):  # The landmark alignment counts as the first iteration.
        points = transform_points(fit_similarity(points, targets[tree.query(points)[1]]), points)
    directed = scan.compute_distances(points[::4]), Surface(points, faces).compute_distances(targets[::4])
    interocular = np.linalg.norm(np.subtract(*(scan_landmarks[name] for name in OUTER_EYES.values())))
    return float(100 * np.mean([np.sqrt(np.square(distances).mean()) for distances in directed]) / interocular)
