import numpy as np
import pytest
import torch
import trimesh
from torch.testing import assert_close

from h3dnet.geometry.cameras import Cameras
from h3dnet.methods.pixel2mesh.graph import Graph
from h3dnet.methods.pixel2mesh.network import Deformation, pool_features
from h3dnet.training.pixel2mesh.objective import MESH_TO_TARGET_WEIGHT, compute_mesh_losses

FX, FY, CX, CY = 20.0, 24.0, 7.0, 5.5
CAMERA = Cameras(torch.tensor([[[FX, 0, CX], [0, FY, CY], [0, 0, 1]]]), torch.eye(3)[None], torch.zeros(1, 3))
SPHERE = trimesh.creation.icosphere(3, 50)
VERTICES, FACES = torch.tensor(SPHERE.vertices).float(), torch.tensor(SPHERE.faces)


def test_pool_features_matches_supplement_equations_1_and_2():
    features = torch.randn(1, 2, 12, 16)
    points = torch.rand(30, 3) * torch.tensor([0.8, 0.8, 1]) + torch.tensor([-0.4, -0.4, 2])
    for (camera_x, camera_y, camera_z), pooled in zip(
        points.tolist(), pool_features([features], CAMERA, points)[0].T, strict=True
    ):
        x, y = camera_x / camera_z * FX + CX, camera_y / camera_z * FY + CY
        x1, y1, grid = int(x), int(y), features[0].permute(2, 1, 0)
        x2, y2 = x1 + 1, y1 + 1
        expected = (x2 - x) * (y2 - y) * grid[x1, y1] + (x - x1) * (y2 - y) * grid[x2, y1]
        assert_close(pooled, expected + (x2 - x) * (y - y1) * grid[x1, y2] + (x - x1) * (y - y1) * grid[x2, y2])


def test_pool_features_samples_same_position_at_all_scales():
    ramp = torch.arange(16.0).expand(1, 1, 12, 16)
    pooled = pool_features([ramp, torch.nn.functional.avg_pool2d(ramp, 4)], CAMERA, torch.tensor([[0.1, 0, 2]]))
    assert pooled.flatten().tolist() == pytest.approx([8, 8])


def test_pool_features_is_zero_outside_image_and_behind_camera():
    points = torch.tensor([[9.0, 0, 1], [0, 0, -2], [0, 0, 0], [1e20, 1, 1e-20]])
    assert not pool_features([torch.ones(1, 1, 12, 16)], CAMERA, points).any()


def test_unpooling_matches_trimesh_subdivision():
    graph = Graph(VERTICES, FACES)
    subdivided, expected = (
        trimesh.Trimesh(graph.unpool_vertices(VERTICES), graph.subdivide_faces(), process=False),
        SPHERE.subdivide(),
    )
    assert subdivided.is_watertight
    assert subdivided.is_winding_consistent
    assert (len(subdivided.vertices), subdivided.volume) == (len(expected.vertices), pytest.approx(expected.volume))


def test_average_neighbours_and_gradient_match_dense_matrix():
    matrix = torch.tensor(trimesh.smoothing.laplacian_calculation(SPHERE).toarray()).float()
    values, weights = torch.randn(len(VERTICES), 4, requires_grad=True), torch.randn(len(VERTICES), 4)
    means = Graph(VERTICES, FACES).average_neighbours(values)
    assert_close(means, matrix @ values)
    assert_close(torch.autograd.grad((means * weights).sum(), values)[0], matrix.T @ weights)


def test_mesh_losses_match_analytic_values_for_scaled_sphere():
    target = torch.cat([VERTICES, VERTICES / 50, torch.ones(len(VERTICES), 1)], dim=1)
    graph, scaled_vertices = Graph(VERTICES, FACES), 1.1 * VERTICES
    losses = compute_mesh_losses([Deformation(graph, scaled_vertices + 7, scaled_vertices)], target)
    assert losses["chamfer"] == pytest.approx((1 + MESH_TO_TARGET_WEIGHT) * 5 * 1.1**0.5, rel=0.01)
    assert losses["edge"] == pytest.approx(np.log(1.1) ** 2, rel=0.1)
    assert losses["laplacian"] < 1e-9
    noisy_vertices = scaled_vertices + 4 * torch.randn_like(scaled_vertices)
    assert losses["normal"] < 0.01
    assert compute_mesh_losses([Deformation(graph, scaled_vertices, noisy_vertices)], target)["normal"] > 0.1
