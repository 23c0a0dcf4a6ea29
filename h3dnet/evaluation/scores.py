"""Error metrics between a mesh and a ground-truth scan. docs/evaluation.md defines each score."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import trimesh
from scipy.spatial.distance import cdist

from h3dnet.datasets.ground_truth import GroundTruth
from h3dnet.errors import InputError
from h3dnet.evaluation.alignment import align_points, estimate_scan_from_mesh
from h3dnet.evaluation.official import compute_armse, compute_h3ds_errors
from h3dnet.evaluation.shape_metrics import METRIC_SAMPLE_COUNT, compute_face_metrics
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.landmarks import FACE_RADIUS_MM, Landmarks, estimate_mm_per_unit, match_landmarks
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import transform_points

OUTLIER_DISTANCE_MM = 5.0
SAME_FRAME_DISTANCE_MM = 10.0  # A mesh this close to the scan's face is assumed to be in the scene's frame.

Scores = dict[str, Any]


class Evaluation(NamedTuple):
    scores: Scores
    distances: Array  # From each scan vertex to the mesh, in mm.


class Evaluator:
    """Scores meshes against one scan. Meshes are in the scene's unit, and scores are in mm."""

    def __init__(self, ground_truth: GroundTruth) -> None:
        self._dataset, self._regions = ground_truth.dataset, ground_truth.regions
        self._mm_per_unit = estimate_mm_per_unit(landmarks := ground_truth.landmark_points)
        self._scan, self._landmarks = self._scale_mesh(ground_truth.mesh), self._scale_landmarks(landmarks)
        self._face = self._scan.vertices[self._regions["face_sphere"]]

    def is_in_scan_frame(self, mesh: trimesh.Trimesh) -> bool:
        samples = self._face[:: len(self._face) // 50 + 1] / self._mm_per_unit
        distances = cdist(samples, mesh.vertices[:: len(mesh.vertices) // 50_000 + 1]).min(axis=1)
        return bool(self._mm_per_unit * np.median(distances) < SAME_FRAME_DISTANCE_MM)

    def compute_face_error(self, mesh: trimesh.Trimesh) -> float:
        surface = self._scale_mesh(mesh)
        return float(surface.compute_distances(transform_points(align_points(self._face, surface), self._face)).mean())

    def evaluate_mesh(
        self, mesh: trimesh.Trimesh, landmarks: Landmarks | None = None, face_only: bool = False
    ) -> Evaluation:
        """Compute all scores. Without `landmarks`, `mesh` must be in the scene's frame."""
        surface, landmarks = self._scale_mesh(mesh), self._scale_landmarks(landmarks or {})
        with_head = self._dataset == "h3ds" and not face_only
        with ThreadPoolExecutor(1) as executor:  # Both computations are single-threaded.
            official = executor.submit(self._compute_official_scores, surface, landmarks, with_head)
            scores, distances = self._compute_rigid_scores(surface, landmarks, with_head)
            return Evaluation(round_scores(scores | {self._dataset: official.result()}), distances)

    def _compute_rigid_scores(self, mesh: Surface, landmarks: Landmarks, with_head: bool) -> Evaluation:
        if landmarks:
            scan_from_mesh = estimate_scan_from_mesh(mesh, self._face, *match_landmarks(landmarks, self._landmarks))
            mesh = Surface(transform_points(scan_from_mesh, mesh.vertices), mesh.faces)
        mesh_from_face = align_points(self._face, mesh)
        mesh_from_head = align_points(self._scan.vertices[self._regions["face"]], mesh) if with_head else mesh_from_face
        distances = mesh.compute_distances(transform_points(mesh_from_head, self._scan.vertices))
        scores = self._compute_face_scores(mesh, mesh_from_face) | ({"head_mm": distances.mean()} if with_head else {})
        if not landmarks:
            scores["face_unaligned_mm"] = mesh.compute_distances(self._face).mean()
        return Evaluation(scores, distances)

    def _scale_mesh(self, mesh: trimesh.Trimesh) -> Surface:
        return Surface(self._mm_per_unit * mesh.vertices, mesh.faces)

    def _scale_landmarks(self, landmarks: Landmarks) -> dict[str, Array]:
        return {name: self._mm_per_unit * np.asarray(point) for name, point in landmarks.items()}

    def _compute_face_areas(self, surface: Surface) -> Array:
        """Return triangle areas, set to zero beyond FACE_RADIUS_MM from the scan's nose tip."""
        centroids = sum(surface.vertices[corner] for corner in surface.faces.T) / 3
        return surface.areas * (np.linalg.norm(centroids - self._landmarks["nose_tip"], axis=1) < FACE_RADIUS_MM)

    def _compute_face_scores(self, mesh: Surface, mesh_from_face: Array) -> Scores:
        face, scan, rng = transform_points(mesh_from_face, self._face), self._scan, np.random.default_rng(0)
        closest = mesh.locate_points(face)
        normals = scan.normals[self._regions["face_sphere"]] @ mesh_from_face[:3, :3].T
        cosines = (trimesh.unitize(closest.interpolate_values(mesh.normals)) * normals).sum(axis=1)
        if not (areas := self._compute_face_areas(mesh)).any():
            raise InputError(f"The mesh has no surface within {FACE_RADIUS_MM:.0f} mm of the scan's nose tip.")
        # Scan-to-mesh distances cannot detect spurious surface, so outliers use mesh-to-scan distances.
        outliers = scan.compute_distances(mesh.vertices[mesh.faces[areas > 0]].mean(axis=1)) > OUTLIER_DISTANCE_MM
        mesh_points, scan_points = (
            surface.sample_points(METRIC_SAMPLE_COUNT, rng, weights).interpolate_values(surface.vertices)
            for surface, weights in ((mesh, areas), (scan, self._compute_face_areas(scan)))
        )
        mesh_points = transform_points(np.linalg.inv(mesh_from_face), mesh_points)
        to_scan = scan.compute_distances(mesh_points)
        to_mesh = mesh.compute_distances(transform_points(mesh_from_face, scan_points))
        return {
            "face_mm": np.linalg.norm(face - closest.interpolate_values(mesh.vertices), axis=1).mean(),
            "face_normal_deg": np.degrees(np.arccos(np.abs(cosines).clip(max=1))).mean(),
            "stray_percent": 100 * np.average(outliers, weights=areas[areas > 0]),
            "pixel2mesh": compute_face_metrics(mesh_points, scan_points, to_scan, to_mesh),
        }

    def _compute_official_scores(self, mesh: Surface, landmarks: Landmarks, with_head: bool) -> dict[str, float]:
        pairs = match_landmarks(landmarks, self._landmarks) if landmarks else None
        scores = compute_h3ds_errors(mesh.vertices, self._scan.vertices, self._regions, pairs, with_head)
        if self._dataset == "3dfaw":
            scores["armse_percent"] = compute_armse(mesh, self._scan, landmarks or self._landmarks, self._landmarks)
        return scores


def round_scores(scores: Mapping[str, Any]) -> Scores:
    return {
        name: round_scores(value) if isinstance(value, dict) else round(float(value), 4)
        for name, value in scores.items()
    }
