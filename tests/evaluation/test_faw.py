import json

import numpy as np
import pytest
import trimesh

import h3dnet
from h3dnet.datasets.collections import list_scenes
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.datasets.faw import LANDMARK_NAMES
from h3dnet.evaluation.official import compute_armse
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import sample_similarity, transform_points
from tests.input_files import write_video
from tests.shapes import DEMO_DIRECTORY, FAST_FIT_OPTIONS


def test_armse_is_symmetric_rms_over_interocular_distance():
    """Planes at z = 1 and -1 mm cannot be aligned closer to the scan. The plane at z = 120 mm is cropped."""
    points = np.indices((21, 21, 1)).reshape(3, -1).T * 4.0 - [40, 40, 0]
    cells = np.arange(441).reshape(21, 21)[:-1, :-1].ravel()
    faces = np.concatenate([np.c_[cells, cells + 21, cells + 22], np.c_[cells, cells + 22, cells + 1]])
    planes = trimesh.util.concatenate([trimesh.Trimesh(points + np.array([0, 0, z]), faces) for z in (1, -1, 120)])
    landmarks = {"nose_tip": [0, 0, 0], "right_eye_outer": [-25, 30, 0], "left_eye_outer": [25, 30, 0]}
    scan_landmarks = {name: np.array(point, float) for name, point in landmarks.items()}
    transform = sample_similarity(np.random.default_rng(0), max_translation=9, scale=0.1)
    mesh_landmarks = {name: transform_points(transform, point) for name, point in scan_landmarks.items()}
    armse = compute_armse(
        Surface(transform_points(transform, planes.vertices), planes.faces),
        Surface(points, faces),
        mesh_landmarks,
        scan_landmarks,
    )
    assert armse == pytest.approx(100 * 1 / 50, rel=0.002)


def write_subject(directory, stem, mesh, landmarks):
    directory.mkdir(parents=True)
    mesh.export(directory / f"{stem}313.obj")
    indices = [
        np.linalg.norm(mesh.vertices - landmarks[name], axis=1).argmin() if name in landmarks else -1
        for name in LANDMARK_NAMES
    ]
    np.savetxt(directory / "VertexLandmarks313.txt", indices, fmt="%d")


@pytest.fixture
def faw_root(tmp_path):
    """A 3DFAW directory with a face as subject 313's scan, and the full head in another frame as its prediction."""
    ground_truth = read_ground_truth(DEMO_DIRECTORY)
    points = ground_truth.landmark_points
    offset = 0.8 * (points["left_eye"] - points["right_eye"])
    points |= {"left_eye_outer": points["left_eye"] + offset, "right_eye_outer": points["right_eye"] - offset}
    in_face = np.isin(ground_truth.mesh.faces, ground_truth.regions["face_sphere"]).all(axis=1)
    write_subject(
        tmp_path / "truth/subject-313",
        "mesh",
        ground_truth.mesh.submesh([np.flatnonzero(in_face)], append=True),
        points,
    )
    transform = sample_similarity(np.random.default_rng(0), max_translation=9, scale=0.1)
    transformed = {name: transform_points(transform, point) for name, point in points.items()}
    write_subject(tmp_path / "predictions", "pred", ground_truth.mesh.copy().apply_transform(transform), transformed)
    return tmp_path


def test_evaluate_scores_prediction_directory_against_scan_directory(faw_root, cli):
    cli("evaluate", f"scene={faw_root}/truth", f"mesh={faw_root}/predictions", f"out={faw_root}/runs")
    (path,) = faw_root.glob("runs/*/metrics.json")
    scores = json.loads(path.read_text())
    assert scores["3dfaw"] == pytest.approx({"face_mm": 0, "armse_percent": 0}, abs=0.1)
    assert scores["face_mm"] < 0.01
    assert "head_mm" not in scores


def test_evaluate_accepts_reconstruction_landmarks(faw_root, demo_head):
    scores = h3dnet.evaluate(demo_head.mesh, faw_root / "truth/subject-313/mesh313.obj", demo_head.landmarks)
    assert 0.1 < scores["3dfaw"]["armse_percent"] < 2
    assert scores["3dfaw"]["face_mm"] > scores["face_mm"]


def test_reconstruct_reads_dataset_videos_and_writes_scores(faw_root, cli, demo_scene, monkeypatch):
    masks = iter(demo_scene.masks[view] for view in (0, 2, 1))
    monkeypatch.setattr("h3dnet.preprocess.masks.make_mask", lambda *_: next(masks))
    write_video(faw_root / "truth/subject-313/iPhone_313.MOV", [demo_scene.images[view] for view in (0, 2, 1)])
    cli("reconstruct", f"scene={faw_root}/truth", f"out={faw_root}/runs", *FAST_FIT_OPTIONS)
    (run,) = (faw_root / "runs").glob("mesh313*")
    records = json.loads((run / "scene/capture.json").read_text())["shots"]
    assert [record["name"][-5:] for record in records] == ["0.0 s", "0.2 s", "0.4 s"]
    assert json.loads((run / "metrics.json").read_text())["3dfaw"]["armse_percent"] < 5


def test_paper_tag_lists_all_ten_subjects(faw_root):
    scans = list_scenes(faw_root / "truth", "h3d-net").scenes
    assert [path.stem[4:] for path in scans] == ["313", "315", "316", "318", "320", "321", "323", "325", "338", "345"]
    assert [path.exists() for path in scans] == [True] + [False] * 9


def test_missing_nose_tip_raises_input_error(faw_root):
    path = faw_root / "truth/subject-313/VertexLandmarks313.txt"
    np.savetxt(path, np.where(np.arange(51) == 13, -1, np.loadtxt(path)), fmt="%d")
    with pytest.raises(h3dnet.InputError, match="nose_tip"):
        read_ground_truth(path.with_name("mesh313.obj"))
