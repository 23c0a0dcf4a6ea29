"""Evaluate a mesh against a scene's ground-truth scan."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from h3dnet.datasets import faw
from h3dnet.datasets.collections import find_scene_file
from h3dnet.datasets.dataset import open_dataset, read_ground_truth
from h3dnet.datasets.ground_truth import read_landmarks, validate_landmarks_type
from h3dnet.evaluation.metrics_file import DISTANCES_FILE, METRICS_FILE, format_scores, write_evaluation
from h3dnet.evaluation.scores import Evaluation, Evaluator, Scores, round_scores
from h3dnet.evaluation.shape_metrics import METRIC_SAMPLE_COUNT, compute_object_metrics
from h3dnet.geometry.landmarks import Landmarks
from h3dnet.geometry.surface import Surface
from h3dnet.io.meshes import MESH_SUFFIXES, read_mesh, to_mesh
from h3dnet.runs.files import hash_file, to_path
from h3dnet.runs.records import serialise_job
from h3dnet.runs.run import Run


def evaluate(
    mesh: trimesh.Trimesh | Path | str,
    scene: Path | str,
    landmarks: Landmarks | None = None,
    *,
    face_only: bool = False,
) -> Scores:
    """Score `mesh` against the scene's scan. `landmarks` align a mesh that is in another coordinate frame."""
    scene = to_path(scene, "scene")
    return _assess_mesh(to_mesh(mesh), scene, validate_landmarks_type(landmarks), face_only).scores


def _is_object(scene: Path) -> bool:
    return scene.suffix.lower() in MESH_SUFFIXES and not scene.is_dir() and not faw.parse_subject_id(scene)


def _assess_mesh(mesh: trimesh.Trimesh, scene: Path, landmarks: Landmarks | None, face_only: bool) -> Evaluation:
    if _is_object(scene):
        rng = np.random.default_rng(0)
        surface, truth = surfaces = [Surface(shape.vertices, shape.faces) for shape in (mesh, read_mesh(scene))]
        points = (
            shape.sample_points(METRIC_SAMPLE_COUNT, rng).interpolate_values(shape.vertices) for shape in surfaces
        )
        scores = round_scores({"pixel2mesh": compute_object_metrics(*points)})
        return Evaluation(scores, surface.compute_distances(truth.vertices))
    evaluator = Evaluator(read_ground_truth(scene))
    if not landmarks and not evaluator.is_in_scan_frame(mesh):
        from h3dnet.preprocess.scan_alignment import find_mesh_landmarks  # Lazy import: it loads torch.

        landmarks = find_mesh_landmarks(mesh)
    return evaluator.evaluate_mesh(mesh, landmarks, face_only)


@dataclass
class EvaluateJob:
    scene: Path
    mesh: Path
    landmarks: Path | None
    face_only: bool
    label: str
    views: Any
    out: Path
    overwrite: bool
    tag: str | None = field(compare=False)

    def get_unused_options(self) -> dict[str, str]:
        """Map the settings that would have no effect to the reason."""
        return dict.fromkeys(["landmarks", "face_only"], "objects are not aligned") if _is_object(self.scene) else {}


def run_evaluate(job: EvaluateJob) -> str:
    mesh_file = find_scene_file(job.scene, job.mesh, MESH_SUFFIXES)
    landmark_file = job.landmarks and find_scene_file(job.scene, job.landmarks, {".json", ".txt"})
    if not landmark_file and faw.parse_subject_id(mesh_file) and faw.get_landmark_path(mesh_file).exists():
        landmark_file = faw.get_landmark_path(mesh_file)
    mesh = read_mesh(mesh_file)
    landmarks = read_landmarks(landmark_file, mesh) if landmark_file else None
    truth_files = [job.scene] if _is_object(job.scene) else open_dataset(job.scene).ground_truth_files
    sources = {f"scene/{path.name}": path for path in truth_files}
    sources |= {"mesh": mesh_file} | ({"landmarks": landmark_file} if landmark_file else {})
    inputs = {name: hash_file(path) for name, path in sources.items()}
    run = Run(job.out, "evaluate", serialise_job(job), inputs, [METRICS_FILE, DISTANCES_FILE])
    with run.acquire_lock(job.overwrite, list(sources.values())):
        if run.is_finished:
            return f"Already finished: {job.out / METRICS_FILE}"
        with run.stage_outputs() as staged:
            write_evaluation(staged, assessment := _assess_mesh(mesh, job.scene, landmarks, job.face_only))
            run.commit_outputs(staged)
    return f"{format_scores(assessment.scores)}: {job.out / METRICS_FILE}"
