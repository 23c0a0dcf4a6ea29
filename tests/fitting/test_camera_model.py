import torch
from torch.testing import assert_close

from h3dnet.fitting.camera_model import DOFS, CameraModel
from h3dnet.geometry.head_frame import FACE_FRONT
from h3dnet.preprocess.observations import APPROXIMATE_POSE_SIGMA
from h3dnet.rendering.images import build_orbit_cameras


def make_camera_model():
    return CameraModel(build_orbit_cameras([0.0, 40.0], 512), APPROXIMATE_POSE_SIGMA, [0, 0], [0.5, 0.5])


def test_point_jacobians_reproduce_camera_update():
    model, points = make_camera_model(), 60 * torch.randn(20, 3)
    model = model.add_step(0.02 * torch.randn(2 * DOFS))
    before, step = model.cameras, 1e-3 * torch.randn(2, DOFS)
    displaced = points + model.compute_point_jacobians(torch.ones(1, 20, dtype=torch.long), points)[0] @ step[1]
    model = model.add_step(step.flatten())
    assert_close(before.project_points(displaced)[0][1], model.cameras.project_points(points)[0][1], atol=0.03, rtol=0)
    assert (before.project_points(points)[0][1] - model.cameras.project_points(points)[0][1]).abs().max() > 0.3


def test_orbit_distance_and_perspective_preserve_pivot_projection():
    model, pivot = make_camera_model(), torch.tensor(FACE_FRONT[None]).float()
    before = model.cameras
    model = model.add_step(torch.tensor([0, 0, 0, 0.1, -0.2, 0.1, 0.4]).repeat(2))
    assert_close(model.cameras.project_points(pivot)[0], before.project_points(pivot)[0], atol=0.01, rtol=0)
    assert_close(model.cameras.focals, before.focals / 1.4)


def test_prior_couples_focal_lengths_of_shared_lens():
    equal, opposite = (torch.tensor([*[0] * 6, 0.1, *[0] * 6, second_offset]).double() for second_offset in (0.1, -0.1))
    precision = make_camera_model().compute_precision()
    assert equal @ precision @ equal < 1 < 1000 < opposite @ precision @ opposite
