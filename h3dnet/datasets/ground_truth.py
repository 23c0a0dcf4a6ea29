"""A scene's scan with its landmarks and regions, used only for evaluation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from h3dnet.datasets import faw
from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, Indices
from h3dnet.geometry.landmarks import CORE_LANDMARKS, FACE_RADIUS_MM, fit_head_frame
from h3dnet.runs.files import read_json, read_text, wrap_read_errors

SCAN_FILE, SCORED_REGIONS = "full_head.obj", ("face", "face_sphere")
MIN_CORE_LANDMARKS = 5


@dataclass(frozen=True)
class GroundTruth:
    mesh: trimesh.Trimesh
    landmarks: Mapping[str, int]  # Vertex indices by name.
    regions: Mapping[str, Indices]  # "face": face, ears and neck. "face_sphere": within 95 mm of the nose tip.
    dataset: str = "h3ds"  # The source layout, which selects the official metric.

    @property
    def landmark_points(self) -> dict[str, Array]:
        return {name: np.asarray(self.mesh.vertices[index]) for name, index in self.landmarks.items()}

    @classmethod
    def from_landmarks(cls, mesh: trimesh.Trimesh, points: Mapping[str, Array]) -> "GroundTruth":
        """Snap the landmark `points` to the nearest vertices of `mesh` (in mm), and derive the regions from them."""
        indices = {name: int(np.linalg.norm(mesh.vertices - points[name], axis=1).argmin()) for name in CORE_LANDMARKS}
        nose_distances = np.linalg.norm(mesh.vertices - mesh.vertices[indices["nose_tip"]], axis=1)
        x, y, z = trimesh.transform_points(mesh.vertices, fit_head_frame(points)).T
        masks = {
            "face": (np.abs(x) < 105) & (y > -115) & (y < 50 + 0.5 * z) & (z > -20),
            "face_sphere": nose_distances < FACE_RADIUS_MM,
            "nose": nose_distances < 25,
        }
        return cls(mesh, indices, {name: np.flatnonzero(mask) for name, mask in masks.items()})


def write_ground_truth(scan: GroundTruth, directory: Path) -> None:
    geometry = trimesh.Trimesh(scan.mesh.vertices, scan.mesh.faces, process=False)
    geometry.export(directory / SCAN_FILE, include_normals=False, digits=3, header=None)
    (directory / "landmarks.txt").write_text("".join(f"{name} {index}\n" for name, index in scan.landmarks.items()))
    (directory / "regions").mkdir()
    for name, indices in scan.regions.items():
        np.savetxt(directory / "regions" / f"{name}.txt", indices, fmt="%d")


def validate_landmarks_type(landmarks: object) -> Mapping[str, Array] | None:
    if landmarks is not None and not isinstance(landmarks, Mapping):
        raise InputError(f"landmarks should map names to points, but has type {type(landmarks).__name__}.")
    return landmarks


def read_landmarks(path: Path, mesh: trimesh.Trimesh) -> dict[str, Array]:
    """Read points by name from JSON (name to [x, y, z]), or from a text file of vertex indices into `mesh`."""
    if path.suffix.lower() != ".json":
        return {name: np.asarray(mesh.vertices[index]) for name, index in read_landmark_indices(path, mesh).items()}
    with wrap_read_errors(path, "landmarks"):
        points = {name.lower(): np.array(xyz, float).reshape(3) for name, xyz in read_json(path, "landmarks").items()}
    require_landmarks(points, CORE_LANDMARKS, path)
    if not np.isfinite(np.stack(list(points.values()))).all():
        raise InputError(f"{path} has coordinates that are not finite numbers.")
    return points


def read_landmark_indices(path: Path, mesh: trimesh.Trimesh) -> dict[str, int]:
    with wrap_read_errors(path, "lines of 'name vertex_index', or 3DFAW's 51 vertex indices"):
        tokens, required = read_text(path).split(), [*CORE_LANDMARKS]
        if len(tokens) == len(faw.LANDMARK_NAMES):
            entries = zip(faw.LANDMARK_NAMES, map(int, tokens), strict=True)
            indices = {name: index for name, index in entries if index != -1}
            if sum(name in indices for name in CORE_LANDMARKS) >= MIN_CORE_LANDMARKS:
                required = ["nose_tip"]
        elif len(tokens) % 2:
            raise ValueError(f"expected pairs of tokens with spaces between them, but the token count is {len(tokens)}")
        else:
            indices = {name.lower(): int(index) for name, index in zip(tokens[::2], tokens[1::2], strict=True)}
        require_landmarks(indices, required, path)
        validate_vertex_indices(np.array(list(indices.values()), dtype=np.int64), mesh, path)
    return indices


def require_landmarks(landmarks: Mapping[str, object], names: Iterable[str], path: Path) -> None:
    if missing := [name for name in names if name not in landmarks]:
        raise InputError(f"{path} is missing the landmarks {', '.join(missing)}.")


def validate_vertex_indices(indices: Indices, mesh: trimesh.Trimesh, path: Path) -> None:
    if not len(indices) or indices.min() < 0 or indices.max() >= len(mesh.vertices):
        raise InputError(f"{path} should list vertex indices from 0 to {len(mesh.vertices) - 1}.")
