"""Evaluate finished runs on held-out data: the masks of unused views, the scan and its landmarks.

python scripts/check_runs.py RUNS
"""

import argparse
from pathlib import Path

import numpy as np
import trimesh

import h3dnet
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.landmarks import fit_head_frame
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import transform_points
from h3dnet.rendering.images import raycast_mesh
from h3dnet.reporting.formats import to_terminal
from h3dnet.reporting.results import FINISHED, read_results
from h3dnet.reporting.tables import Table
from h3dnet.runs.files import read_json
from h3dnet.runs.records import read_run

CONFIDENCE_THRESHOLD = 0.5
MAX_ELEVATION_DEG = 20.0
HEADER = ["Run", "Landmarks mm", "IoU", "IoU above chin", "Confident %", "Confident mm", "Others mm"]


def compute_mask_ious(
    surface: Surface, scene_directory: Path, input_views: list[int], landmarks: dict[str, Array]
) -> list[float]:
    """Return the mean mask IoU of all held-out views, and above the chin for those within MAX_ELEVATION_DEG."""
    scene, head_from_world = h3dnet.load_scene(scene_directory), fit_head_frame(landmarks)
    full_ious, above_chin_ious = [], []
    for view, mask in enumerate(scene.masks):
        if scene.views[view] in input_views:
            continue
        fragments = raycast_mesh(surface, scene.cameras, view, (mask.shape[0], mask.shape[1]))
        rendered, expected = fragments.to_image(np.ones(len(fragments.pixels))) > 0, mask > 127
        intersection, union = rendered & expected, rendered | expected
        full_ious.append(intersection.sum() / union.sum())
        sin_elevation = trimesh.unitize(transform_points(head_from_world, scene.cameras.centres[view].numpy()))[1]
        if abs(np.degrees(np.arcsin(sin_elevation))) < MAX_ELEVATION_DEG:
            chin = scene.cameras.centres.new_tensor(landmarks["chin"][None])
            chin_row = int(scene.cameras.project_points(chin)[0][view, 0, 1])
            above_chin_ious.append(intersection[:chin_row].sum() / union[:chin_row].sum())
    return [float(np.mean(ious)) if ious else np.nan for ious in (full_ious, above_chin_ious)]


def evaluate_run(run_directory: Path, scene_directory: Path) -> list[float]:
    """Return the metrics in the order of HEADER[1:]."""
    mesh = trimesh.load_mesh(run_directory / "mesh.ply", process=False)
    ground_truth = read_ground_truth(scene_directory)
    landmarks = {
        name: np.array(point) for name, point in read_json(run_directory / "landmarks.json", "landmarks").items()
    }
    surface = Surface(mesh.vertices, mesh.faces)
    landmark_errors = [np.linalg.norm(landmarks[name] - point) for name, point in ground_truth.landmark_points.items()]
    # Distances are scan-to-mesh, because the scan may be incomplete.
    nearest = surface.locate_points(ground_truth.mesh.vertices)
    errors = np.linalg.norm(nearest.interpolate_values(surface.vertices) - ground_truth.mesh.vertices, axis=1)
    confidence = nearest.interpolate_values(mesh.metadata["_ply_raw"]["vertex"]["data"]["confidence"])
    is_confident = confidence > CONFIDENCE_THRESHOLD
    mean_errors = [errors[mask].mean() if mask.any() else np.nan for mask in (is_confident, ~is_confident)]
    ious = compute_mask_ious(surface, scene_directory, read_run(run_directory)["views"], landmarks)
    return [float(np.mean(landmark_errors)), *ious, 100 * is_confident.mean(), *mean_errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    rows = [
        [result.directory.name, *(f"{metric:.3f}" for metric in evaluate_run(result.directory, result.scene))]
        for result in read_results(parser.parse_args().runs)
        if result.directory and result.status == FINISHED
    ]
    print(to_terminal(Table("Metrics on held-out data", [HEADER, *rows])))


if __name__ == "__main__":
    main()
