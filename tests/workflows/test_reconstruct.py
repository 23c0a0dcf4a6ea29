from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage
import torch
import trimesh
from scipy.spatial.transform import Rotation

import h3dnet
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.evaluation.scores import Evaluator
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.head_frame import CLOTHES
from h3dnet.geometry.landmarks import fit_head_frame, is_on_face
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import transform_points
from h3dnet.io.capture import UNCALIBRATED_CAPTURE, ImageRecord
from h3dnet.io.scene import Scene
from h3dnet.rendering.images import raycast_mesh
from tests.shapes import DEMO_DIRECTORY, extract_head_mesh, load_coarse_method
from tests.workflows.fits import fit_coarse_head, fit_sparse_head


def mirror_second_view(images):
    return [images[0], images[1][:, ::-1].copy(), images[2]]


@pytest.fixture(scope="module")
def ground_truth():
    return read_ground_truth(DEMO_DIRECTORY)


@pytest.fixture(scope="module")
def coarse_head(demo_scene):
    return fit_coarse_head(demo_scene)


@pytest.fixture(scope="module")
def evaluator(ground_truth):
    return Evaluator(ground_truth)


@pytest.fixture(scope="module")
def coarse_error(coarse_head, evaluator):
    return evaluator.compute_face_error(coarse_head.mesh)


def test_fit_is_more_accurate_than_aligned_mean_head(demo_head, prior, ground_truth):
    mean_head = extract_head_mesh(prior, torch.zeros(prior.network.size.code), cell_mm=4)
    mean_head.apply_transform(np.linalg.inv(fit_head_frame(ground_truth.landmark_points)))
    fitted, unfitted = (h3dnet.evaluate(mesh, DEMO_DIRECTORY) for mesh in (demo_head.mesh, mean_head))
    assert fitted["face_mm"] < min(0.5, unfitted["face_mm"] / 3)
    assert fitted["head_mm"] < unfitted["head_mm"] / 2
    assert fitted["face_unaligned_mm"] < 0.6
    assert fitted["stray_percent"] < 1


def test_mesh_is_single_watertight_component_with_accurate_landmarks(demo_head, ground_truth, tmp_path):
    demo_head.save(tmp_path)
    mesh = trimesh.load_mesh(tmp_path / "mesh.ply")
    assert mesh.is_watertight
    assert mesh.body_count == 1
    assert mesh.volume > 0
    assert b"property float confidence" in (tmp_path / "mesh.ply").read_bytes()[:500]
    offsets = [demo_head.landmarks[name] - point for name, point in ground_truth.landmark_points.items()]
    assert np.linalg.norm(offsets, axis=1).mean() < 3


def test_mesh_silhouettes_match_masks(demo_head, demo_scene):
    surface = Surface(demo_head.mesh.vertices, demo_head.mesh.faces)
    for view, mask in enumerate(demo_scene.masks):
        fragments = raycast_mesh(surface, demo_scene.cameras, view, mask.shape)
        silhouette = fragments.to_image(np.ones(len(fragments.pixels))) > 0
        assert (silhouette & (mask > 127)).sum() / (silhouette | (mask > 127)).sum() > 0.98


def test_high_confidence_vertices_have_lower_error(demo_head, ground_truth):
    errors = Surface(ground_truth.mesh.vertices, ground_truth.mesh.faces).compute_distances(demo_head.mesh.vertices)
    is_confident = demo_head.mesh.vertex_attributes["confidence"] > 0.5
    assert 0.1 < is_confident.mean() < 0.6
    assert errors[is_confident].mean() < errors[~is_confident].mean() / 3


def test_mesh_is_deterministic_for_seed(demo_scene):
    mesh, same_seed_mesh, other_seed_mesh = (fit_sparse_head(demo_scene, seed=seed).mesh for seed in (0, 0, 1))
    assert np.array_equal(same_seed_mesh.vertices, mesh.vertices)
    assert not np.array_equal(other_seed_mesh.vertices, mesh.vertices)


def test_fit_is_invariant_to_world_frame_and_exposure(
    transformed_head, world_transform, coarse_head, coarse_error, evaluator
):
    restored_vertices = transform_points(np.linalg.inv(world_transform), transformed_head.mesh.vertices)
    distances = Surface(coarse_head.mesh.vertices, coarse_head.mesh.faces).compute_distances(restored_vertices)
    error = evaluator.compute_face_error(trimesh.Trimesh(restored_vertices, transformed_head.mesh.faces))
    assert error == pytest.approx(coarse_error, abs=0.1)
    assert distances[is_on_face(restored_vertices)].mean() < 0.25
    # In unobserved regions, rounding errors grow as much as a change of seed does.
    attributes = transformed_head.mesh.vertex_attributes
    is_observed, is_clothing = attributes["confidence"] > 0.2, attributes["part"] == CLOTHES
    assert distances[is_observed & ~is_clothing].mean() < 0.6
    assert distances[is_observed & is_clothing].mean() < 4  # The predicted labels depend on the exposure.


def test_fit_tolerates_one_degree_camera_error(demo_scene, coarse_error, evaluator):
    axes = trimesh.unitize(np.random.default_rng(0).normal(size=(3, 3)))
    perturbations = torch.from_numpy(Rotation.from_rotvec(axes, degrees=True).as_matrix())
    cameras = replace(demo_scene.cameras, rotations=perturbations @ demo_scene.cameras.rotations)
    head = fit_coarse_head(replace(demo_scene, cameras=cameras))
    assert evaluator.compute_face_error(head.mesh) < coarse_error + 0.2


def test_mirrored_calibrated_view_is_rejected_with_warning(demo_scene, evaluator):
    images, masks = mirror_second_view(demo_scene.images), mirror_second_view(demo_scene.masks)
    head = fit_coarse_head(replace(demo_scene, images=images, masks=masks))
    assert [record["used"] for record in head.pictures] == [True, False, True]
    assert any(warning.startswith("view 1 was rejected") for warning in head.warnings)
    assert evaluator.compute_face_error(head.mesh) < 1


def test_mask_without_hair_is_flagged_and_ignored(demo_scene, demo_head):
    masks = [mask.copy() for mask in demo_scene.masks]
    eye_row = demo_scene.cameras.project_points(torch.from_numpy(demo_head.landmarks["left_eye"][None]))[0][1, 0, 1]
    masks[1][: int(eye_row) - 45] = 0
    head = fit_sparse_head(replace(demo_scene, masks=masks), steps=5, cell_mm=4)
    assert head.pictures[1] == {"name": "view 1", "used": True, "problems": ["bad_mask"]}
    distances = Surface(head.mesh.vertices, head.mesh.faces).compute_distances(demo_head.mesh.vertices)
    assert np.median(distances[demo_head.mesh.vertices[:, 1] > demo_head.mesh.bounds[1, 1] - 50]) < 3


def test_mirrored_uncalibrated_view_is_rejected(demo_scene):
    images, masks = mirror_second_view(demo_scene.images), mirror_second_view(demo_scene.masks)
    capture = replace(UNCALIBRATED_CAPTURE, records=[ImageRecord(f"{view}.jpg", view) for view in range(3)])
    cameras = demo_scene.cameras[[0, 2, 2]]  # The mirrored left view resembles a right view.
    head = fit_sparse_head(Scene(images, masks, cameras, range(3), capture), steps=3, cell_mm=4)
    assert head.warnings[0].startswith("1.jpg was rejected")
    assert head.pictures[1] == {"name": "1.jpg", "used": False, "problems": ["different_face"]}
    assert head.views == [0, 2]


def test_different_identity_is_rejected_with_short_schedule(demo_scene):
    rng, image = np.random.default_rng(0), scipy.ndimage.gaussian_filter(demo_scene.images[1] / 1, (2, 2, 0))
    shifts = 350 * scipy.ndimage.gaussian_filter(rng.normal(size=(2, 512, 512)), (0, 14, 14))
    coordinates = np.indices((512, 512)) + shifts
    texture_noise = 1 + 0.12 * scipy.ndimage.gaussian_filter(rng.normal(size=(512, 512)), 1)
    channels = [scipy.ndimage.map_coordinates(channel, coordinates, order=1) for channel in image.transpose(2, 0, 1)]
    warped_image = texture_noise[..., None] * np.dstack(channels)
    images = [demo_scene.images[0], warped_image.clip(0, 255).astype(np.uint8), demo_scene.images[2]]
    capture = replace(UNCALIBRATED_CAPTURE, records=[ImageRecord(f"{view}.jpg", view) for view in range(3)])
    head = fit_sparse_head(replace(demo_scene, images=images, capture=capture), steps=2, cell_mm=4)
    assert [record["problems"] for record in head.pictures] == [[], ["different_face"], []]


@pytest.mark.parametrize(("name", "steps"), [("fast", 4), ("idr", 12)])
def test_resumed_fit_matches_uninterrupted_fit(demo_scene, tmp_path, monkeypatch, name, steps):
    monkeypatch.setattr("h3dnet.methods.fitted.CHECKPOINT_SECONDS", 0)
    method, stages = load_coarse_method() if name == "fast" else h3dnet.load_method(name, "small"), []
    options = {"steps": steps, "cell_mm": 8, "checkpoint": tmp_path / "progress"}
    uninterrupted = h3dnet.reconstruct(demo_scene, method, **options)
    resumed = h3dnet.reconstruct(demo_scene, method, on_stage=stages.append, **options)
    assert len(stages) == 1
    surface = Surface(uninterrupted.mesh.vertices, uninterrupted.mesh.faces)
    assert surface.compute_distances(resumed.mesh.vertices).mean() < 0.1


def test_vertex_colours_preserve_left_right_asymmetry(ring_scene, tmp_path):
    ground_truth = read_ground_truth(ring_scene)
    is_left = ground_truth.mesh.vertices[:, :1] > 0
    ground_truth.mesh.visual.vertex_colors = np.where(is_left, [230, 150, 130], [150, 150, 220])
    h3dnet.synthesize(ground_truth.mesh, tmp_path, ground_truth.landmark_points, views=3, pixels=256)
    mesh = fit_sparse_head(h3dnet.load_scene(tmp_path)).mesh
    is_red = mesh.visual.vertex_colors[:, 0] > mesh.visual.vertex_colors[:, 2]
    is_observed = mesh.vertex_attributes["confidence"] > 0.2  # Other vertices may be coloured from either side.
    assert is_red[is_observed & (mesh.vertices[:, 0] > 20)].mean() > 0.95
    assert is_red[is_observed & (mesh.vertices[:, 0] < -20)].mean() < 0.05


def test_inconsistent_cameras_raise_fit_error(demo_scene):
    cameras = demo_scene.cameras
    shifted_cameras = Cameras(
        cameras.intrinsics, cameras.rotations, cameras.centres + torch.tensor([[0, 0, 0], [0, 60, 0], [0, -60, 0]])
    )
    with pytest.raises(h3dnet.FitError, match="cameras"):
        fit_sparse_head(replace(demo_scene, cameras=shifted_cameras))


@pytest.mark.parametrize("name", ["no_prior", "prior_only", "no_matching"])
def test_ablation_increases_face_error(demo_scene, coarse_error, evaluator, name):
    ablated = fit_coarse_head(demo_scene, name)
    assert 1.1 * coarse_error < evaluator.compute_face_error(ablated.mesh) < 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
def test_cuda_and_cpu_face_errors_match(demo_scene):
    errors = [
        h3dnet.evaluate(h3dnet.reconstruct(demo_scene, device=device).mesh, DEMO_DIRECTORY)["face_mm"]
        for device in ("cpu", "cuda")
    ]
    assert errors[0] == pytest.approx(errors[1], abs=0.05)


def test_single_view_produces_mesh_and_size_warning():
    head = fit_sparse_head(h3dnet.load_scene(DEMO_DIRECTORY, "V1"), steps=6)
    assert head.mesh.is_watertight
    assert "size" in head.warnings[0]


@pytest.mark.full
def test_video_frames_are_exempt_from_the_mirror_test(demo_scene):
    images, masks = mirror_second_view(demo_scene.images), mirror_second_view(demo_scene.masks)
    records = [ImageRecord(f"frame {view}", view, track=view + 1) for view in range(3)]
    scene = Scene(
        images, masks, demo_scene.cameras[[0, 2, 2]], range(3), replace(UNCALIBRATED_CAPTURE, records=records)
    )
    assert all(record["used"] for record in fit_sparse_head(scene, steps=3, cell_mm=4).pictures)
