"""Tests of uncalibrated images: full orbits, mixed identities and the Python API."""

import json

import numpy as np
import pytest
from degradations import FRAME_COLOUR, draw_spectacles
from PIL import Image

import h3dnet
from h3dnet.geometry.cameras import compute_yaws
from h3dnet.preprocess.head_pose import estimate_head_pose
from tests.input_files import make_rgba_image
from tests.workflows.fits import ONE_STEP_OPTIONS, fit_sparse_head


def test_prepare_registers_shuffled_profile_and_rear_views(ring_scene, prior, tmp_path):
    ring, order = h3dnet.load_scene(ring_scene), [3, 0, 6, 1, 7]
    head_from_world = np.linalg.inv(estimate_head_pose(ring, prior.anchors).world_from_head)
    expected_yaws = compute_yaws(ring.cameras.apply_transform(head_from_world).centres.numpy())
    assert not h3dnet.prepare([make_rgba_image(ring, view) for view in order], tmp_path)
    yaws = compute_yaws(h3dnet.load_scene(tmp_path).cameras.centres.numpy())
    assert yaws == pytest.approx(expected_yaws[order], abs=25)  # Only an initial estimate, from an untextured head.


def test_identity_mismatch_fails_and_writes_report_and_scene(cli, demo_scene, tmp_path, monkeypatch):
    monkeypatch.setattr("h3dnet.postprocess.verification.MIN_SIMILARITY", np.inf)
    monkeypatch.setattr("h3dnet.postprocess.face_similarity.MIN_FEATURE_SIMILARITY", np.inf)
    (tmp_path / "in").mkdir()
    for view, name in enumerate(("one", "<other>")):
        Image.fromarray(make_rgba_image(demo_scene, view)).save(tmp_path / f"in/{name}.png")
    with pytest.raises(SystemExit, match=r"<other>\.png, one\.png: its face does not match.*report\.html"):
        cli("reconstruct", f"scene={tmp_path}/in", f"out={tmp_path}/run", *ONE_STEP_OPTIONS)
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert [entry["problems"] for entry in record["pictures"]] == [["different_face"]] * 2
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert page.count("<figure>") == 2
    assert "<other>" not in page
    assert len(h3dnet.load_scene(tmp_path / "run/scene")) == 2
    assert not (tmp_path / "run/mesh.ply").exists()


def test_reconstruct_accepts_mixed_paths_and_arrays(demo_scene, tmp_path):
    Image.fromarray(make_rgba_image(demo_scene, 0)).save(tmp_path / "front.png")
    head = fit_sparse_head([tmp_path / "front.png", make_rgba_image(demo_scene, 1) / 255])
    assert [(record["name"], record["used"]) for record in head.pictures] == [("front.png", True), ("picture 1", True)]


@pytest.mark.parametrize(
    "images", [[], 3, None, [3], ["absent.jpg"], np.zeros((9, 9, 3)), [np.zeros(9)], [np.full((9, 9, 3), 7.0)]]
)
def test_reconstruct_rejects_invalid_images(images):
    with pytest.raises(h3dnet.InputError):
        h3dnet.reconstruct(images)


def test_drawn_spectacles_are_reported_and_left_out_of_the_colours(demo_scene, tmp_path):
    for view in range(2):
        Image.fromarray(demo_scene.images[view]).save(tmp_path / f"{view}.jpg", quality=95)
        draw_spectacles(tmp_path / f"{view}.jpg", tmp_path / f"{view}.jpg")
    head = fit_sparse_head(tmp_path, cell_mm=3)
    assert all("occluded" in record["problems"] for record in head.pictures)
    offsets = head.mesh.vertices - head.landmarks["nose_tip"]
    is_cheek = (np.abs(offsets[:, 1] - 8) < 8) & (np.abs(np.abs(offsets[:, 0]) - 35) < 12) & (offsets[:, 2] > -60)
    assert np.quantile(head.mesh.visual.vertex_colors[is_cheek, 0], 0.02) > 2 * FRAME_COLOUR[0]
