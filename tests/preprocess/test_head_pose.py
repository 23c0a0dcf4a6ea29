from dataclasses import replace

import numpy as np
import pytest
import torch

from h3dnet import FitError, InputError, load_scene
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import get_scale, sample_similarity, transform_points
from h3dnet.predictors.model_files import DETECTOR, get_model_path
from h3dnet.preprocess.head_pose import estimate_head_pose
from h3dnet.preprocess.scan_alignment import estimate_scan_pose
from tests.shapes import DEMO_DIRECTORY


def compute_landmark_error(prior, world_from_head, scene_directory=DEMO_DIRECTORY):
    expected = read_ground_truth(scene_directory).landmark_points
    return np.mean(
        [np.linalg.norm(transform_points(world_from_head, prior.landmarks[name]) - expected[name]) for name in expected]
    )


def test_head_pose_is_invariant_to_world_frame_and_view_order(prior, demo_scene):
    transform, order = sample_similarity(np.random.default_rng(0), 2000, 0.037), [2, 0, 1]
    images, masks = ([arrays[view] for view in order] for arrays in (demo_scene.images, demo_scene.masks))
    scene = replace(
        demo_scene, images=images, masks=masks, cameras=demo_scene.cameras[order].apply_transform(transform)
    )
    estimate = np.linalg.inv(transform) @ estimate_head_pose(scene, prior.anchors).world_from_head
    assert compute_landmark_error(prior, estimate) < 5
    np.testing.assert_allclose(estimate, estimate_head_pose(demo_scene, prior.anchors).world_from_head, atol=0.02)


def test_head_pose_is_estimated_with_cameras_rolled_90_degrees(prior, demo_scene):
    rotated_from_upright = torch.tensor([[0, 1, 0], [-1, 0, 511], [0, 0, 1.0]], dtype=torch.float64)
    cameras = Cameras.from_projections((rotated_from_upright @ demo_scene.cameras.projections).numpy())
    images, masks = ([np.rot90(array).copy() for array in arrays] for arrays in (demo_scene.images, demo_scene.masks))
    head_pose = estimate_head_pose(replace(demo_scene, images=images, masks=masks, cameras=cameras), prior.anchors)
    assert compute_landmark_error(prior, head_pose.world_from_head) < 5


def test_head_pose_is_estimated_without_frontal_view(prior, ring_scene):
    head_pose = estimate_head_pose(load_scene(ring_scene, "V4"), prior.anchors)
    assert compute_landmark_error(prior, head_pose.world_from_head, ring_scene) < 6


def test_head_scale_is_triangulated_from_masks_with_one_face_view(prior, ring_scene):
    scene = load_scene(ring_scene, [0, 3, 5])
    scaled_scene = replace(scene, cameras=scene.cameras.apply_transform(np.diag([0.001, 0.001, 0.001, 1])))
    assert get_scale(estimate_head_pose(scaled_scene, prior.anchors).world_from_head) == pytest.approx(0.001, rel=0.15)


def test_rear_view_alone_raises_no_face_error(prior, ring_scene):
    with pytest.raises(FitError, match="No face"):
        estimate_head_pose(load_scene(ring_scene, [4]), prior.anchors)


def test_scan_alignment_is_invariant_to_pose_unit_and_winding(prior):
    scan, transform = read_ground_truth(DEMO_DIRECTORY).mesh, sample_similarity(np.random.default_rng(1), 5, 0.001)
    estimate = estimate_scan_pose(
        Surface(transform_points(transform, scan.vertices), scan.faces[:, ::-1]), prior.anchors
    )
    assert compute_landmark_error(prior, np.linalg.inv(transform) @ estimate) < 6


def test_model_directory_variable_is_used_and_validated(tmp_path, monkeypatch):
    model_bytes = get_model_path(DETECTOR).read_bytes()
    monkeypatch.setenv("H3DNET_MODELS", str(tmp_path))
    with pytest.raises(InputError, match=f"has no {DETECTOR}"):
        get_model_path(DETECTOR)
    (tmp_path / DETECTOR).write_bytes(model_bytes[:-1])
    with pytest.raises(InputError, match="unexpected SHA-256"):
        get_model_path(DETECTOR)
    (tmp_path / DETECTOR).write_bytes(model_bytes)
    assert get_model_path(DETECTOR) == tmp_path / DETECTOR
