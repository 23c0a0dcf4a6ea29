import numpy as np
import pytest
import trimesh

import h3dnet
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.evaluation.shape_metrics import compute_emd, compute_f_score, compute_object_metrics
from h3dnet.geometry.transforms import make_similarity, sample_similarity, transform_points
from tests.shapes import DEMO_DIRECTORY, write_sphere_ground_truth


@pytest.fixture(scope="module")
def ground_truth():
    return read_ground_truth(DEMO_DIRECTORY)


def test_translation_affects_only_unaligned_score(ground_truth):
    scores = h3dnet.evaluate(ground_truth.mesh.copy().apply_translation([0, 0, 2]), DEMO_DIRECTORY)
    assert max(scores["face_mm"], scores["head_mm"], scores["pixel2mesh"]["chamfer_mm"]) < 0.02
    assert scores["face_unaligned_mm"] > 1
    assert scores["pixel2mesh"]["f_score_1mm"] == 100


def test_only_official_score_is_scale_invariant(ground_truth):
    scaling = make_similarity(np.eye(3), -0.03 * ground_truth.landmark_points["nose_tip"], 1.03)
    landmarks = {name: transform_points(scaling, point) for name, point in ground_truth.landmark_points.items()}
    scores = h3dnet.evaluate(ground_truth.mesh.copy().apply_transform(scaling), DEMO_DIRECTORY, landmarks)
    assert scores["h3ds"] == {"face_mm": 0, "head_mm": 0}
    assert scores["face_mm"] > 0.3


def test_concentric_sphere_error_equals_radius_difference(tmp_path):
    write_sphere_ground_truth(tmp_path, radius=40)
    scores = h3dnet.evaluate(trimesh.creation.icosphere(5, 41.5), tmp_path)
    metrics = scores["pixel2mesh"]
    assert [scores["face_mm"], scores["head_mm"], metrics["chamfer_mm"]] == pytest.approx([1.5] * 3, abs=0.05)
    assert metrics["hausdorff_mm"] == pytest.approx(1.5, abs=0.1)  # Tessellation and ICP subsampling add error.
    assert (metrics["f_score_1mm"], metrics["f_score_2mm"], scores["stray_percent"]) == (0, 100, 0)
    assert scores["face_normal_deg"] < 0.2


def test_stray_percent_measures_spurious_surface(tmp_path):
    write_sphere_ground_truth(tmp_path, radius=40)
    nested = trimesh.creation.icosphere(4, 40) + trimesh.creation.icosphere(4, 20)
    assert h3dnet.evaluate(nested, tmp_path)["stray_percent"] == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize("with_landmarks", [True, False], ids=["explicit landmarks", "detected landmarks"])
def test_evaluate_aligns_mesh_in_any_frame_and_unit(ground_truth, with_landmarks):
    transform = sample_similarity(np.random.default_rng(0), max_translation=3, scale=0.004)
    landmarks = {
        name: transform_points(transform, point + np.array([1.0, -1, 0]))
        for name, point in ground_truth.landmark_points.items()
    }
    scores = h3dnet.evaluate(
        ground_truth.mesh.copy().apply_transform(transform), DEMO_DIRECTORY, landmarks if with_landmarks else None
    )
    assert scores["face_mm"] < 0.1
    assert "face_unaligned_mm" not in scores


def test_alignment_does_not_enlarge_cropped_face(ground_truth):
    in_face = np.linalg.norm(ground_truth.mesh.triangles_center - ground_truth.landmark_points["nose_tip"], axis=1) < 80
    face = ground_truth.mesh.submesh([np.flatnonzero(in_face)], append=True)
    expected = h3dnet.evaluate(face, DEMO_DIRECTORY, face_only=True)
    landmarks = {name: point / 100 for name, point in ground_truth.landmark_points.items()}
    scores = h3dnet.evaluate(face.copy().apply_scale(0.01), DEMO_DIRECTORY, landmarks, face_only=True)
    assert scores["face_mm"] == pytest.approx(expected["face_mm"], abs=0.02)
    assert "head_mm" not in scores | scores["h3ds"]


def test_f_score_is_harmonic_mean_of_precision_and_recall():
    assert compute_f_score(np.array([0, 0, 0, 9]), np.array([0, 9]), 1) == pytest.approx(60)
    assert compute_f_score(np.array([9]), np.array([9]), 1) == 0


def test_emd_of_translated_points_equals_translation_norm():
    points = np.random.default_rng(0).normal(size=(200, 3))
    assert compute_emd(points, points[::-1] + np.array([3, 4, 0])) == pytest.approx(5)


def test_object_metrics_threshold_squared_distances():
    grid = np.indices((10, 10, 1)).reshape(3, -1).T / 10
    scores = compute_object_metrics(grid, grid + np.array([0, 0, 0.012]))
    expected = {"f_score_tau": 0, "f_score_2tau": 100, "chamfer": 0.288, "earth_movers": 0.012, "hausdorff": 0.012}
    assert scores == pytest.approx(expected)


def test_mesh_file_as_scene_selects_object_metrics(tmp_path):
    trimesh.creation.icosphere(4, 0.2).export(tmp_path / "ball.ply")
    scores = h3dnet.evaluate(trimesh.creation.icosphere(4, 0.3), tmp_path / "ball.ply")["pixel2mesh"]
    assert (scores["f_score_2tau"], scores["chamfer"]) == (0, pytest.approx(20, rel=0.01))
