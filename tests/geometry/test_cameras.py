import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from h3dnet.geometry.cameras import Cameras, angles_to_directions
from h3dnet.geometry.transforms import fit_similarity, sample_similarity, transform_points

seeds = st.integers(0, 10_000)


def make_random_camera(rng):
    intrinsics = np.array([[rng.uniform(300, 3000), rng.normal(), 250], [0, rng.uniform(300, 3000), 310], [0, 0, 1]])
    rotation, centre = Rotation.random(rng=rng).as_matrix(), rng.normal(0, 500, 3)
    return intrinsics, rotation, centre, intrinsics @ np.c_[rotation, -rotation @ centre]


@given(seeds, st.sampled_from([1.0, -1.0, 1e-9, -3e7]))
def test_projection_decomposition_is_scale_invariant(seed, scale):
    *factors, projection = make_random_camera(np.random.default_rng(seed))
    cameras = Cameras.from_projections(scale * projection[None])
    for actual, expected in zip((cameras.intrinsics, cameras.rotations, cameras.centres), factors, strict=True):
        np.testing.assert_allclose(actual[0], expected, atol=1e-7)


@given(seeds)
def test_ray_points_project_to_source_pixel(seed):
    rng = np.random.default_rng(seed)
    cameras = Cameras.from_projections(make_random_camera(rng)[3][None])
    pixels = torch.from_numpy(rng.uniform(0, 600, (20, 2)))
    actual, depths = cameras.project_points(
        cameras.generate_rays(0, pixels).get_points(torch.from_numpy(rng.uniform(1, 900, 20)))
    )
    assert_close(actual[0], pixels)
    assert (depths > 0).all()


@given(seeds)
def test_projection_is_invariant_to_world_transform(seed):
    rng = np.random.default_rng(seed)
    cameras = Cameras.from_look_at(
        800 * angles_to_directions(rng.uniform(0, 360, 3), rng.uniform(-40, 40, 3)), np.zeros(3), 900, 512
    )
    points, transform = rng.normal(0, 80, (10, 3)), sample_similarity(rng, 2000, rng.uniform(0.001, 50))
    transformed_pixels = cameras.apply_transform(transform).project_points(
        torch.from_numpy(transform_points(transform, points))
    )[0]
    assert_close(transformed_pixels, cameras.project_points(torch.from_numpy(points))[0])


def test_frontal_camera_maps_x_to_image_right_and_y_to_image_top():
    cameras = Cameras.from_look_at(np.array([[0, 0, 100.0]]), np.zeros(3), focal=100, size=11)
    pixels, _ = cameras.project_points(torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0]], dtype=torch.float64))
    assert pixels[0].flatten().tolist() == pytest.approx([5, 5, 6, 5, 5, 4])


@given(seeds)
def test_fit_similarity_recovers_transform_and_excludes_reflections(seed):
    rng = np.random.default_rng(seed)
    points, transform = rng.normal(size=(6, 3)), sample_similarity(rng, 10, rng.uniform(0.1, 10))
    np.testing.assert_allclose(fit_similarity(points, transform_points(transform, points)), transform, atol=1e-9)
    assert np.linalg.det(fit_similarity(points, points * [-1, 1, 1])) > 0
