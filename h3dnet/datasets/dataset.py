"""Access to one subject's ground truth, which reconstruction methods must not read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from h3dnet.datasets import faw
from h3dnet.datasets import ground_truth as gt
from h3dnet.datasets.ground_truth import SCAN_FILE, SCORED_REGIONS, GroundTruth
from h3dnet.geometry.landmarks import FACE_RADIUS_MM, estimate_mm_per_unit
from h3dnet.io.meshes import read_mesh
from h3dnet.runs.files import read_text, wrap_read_errors


@dataclass(frozen=True)
class Dataset:
    """A scene in the H3DS layout, which user scenes also have. The scan is optional."""

    scene: Path

    @property
    def has_ground_truth(self) -> bool:
        return (self.scene / SCAN_FILE).exists()

    @property
    def ground_truth_files(self) -> list[Path]:
        regions = (f"regions/{name}.txt" for name in SCORED_REGIONS)
        return [self.scene / name for name in (SCAN_FILE, "landmarks.txt", *regions)]

    def load_ground_truth(self) -> GroundTruth:
        scan_path, landmark_path, *region_paths = self.ground_truth_files
        landmarks, regions = gt.read_landmark_indices(landmark_path, mesh := read_mesh(scan_path)), {}
        for path in region_paths:
            with wrap_read_errors(path, "a list of the scan's vertices"):
                regions[path.stem] = np.array(read_text(path).split(), np.int64)
                gt.validate_vertex_indices(regions[path.stem], mesh, path)
        return GroundTruth(mesh, landmarks, regions)


class FawDataset(Dataset):
    """A scene in the 3DFAW layout, where `scene` is the path of the scan."""

    has_ground_truth = True

    @property
    def ground_truth_files(self) -> list[Path]:
        return [self.scene, faw.get_landmark_path(self.scene)]

    def load_ground_truth(self) -> GroundTruth:
        scan_path, landmark_path = self.ground_truth_files
        landmarks = gt.read_landmark_indices(landmark_path, mesh := read_mesh(scan_path))
        gt.require_landmarks(landmarks, faw.OUTER_EYES.values(), landmark_path)
        scale = estimate_mm_per_unit({name: mesh.vertices[index] for name, index in landmarks.items()})
        nose_distances = scale * np.linalg.norm(mesh.vertices - mesh.vertices[landmarks["nose_tip"]], axis=1)
        face = np.intersect1d(np.flatnonzero(nose_distances < FACE_RADIUS_MM), mesh.faces)
        return GroundTruth(mesh, landmarks, dict.fromkeys(SCORED_REGIONS, face), "3dfaw")


def open_dataset(scene: Path) -> Dataset:
    return FawDataset(scene) if faw.parse_subject_id(scene) else Dataset(scene)


def read_ground_truth(scene: Path) -> GroundTruth:
    return open_dataset(scene).load_ground_truth()
