from dataclasses import replace

import pytest
import torch

from h3dnet.fitting.camera_model import DOFS, CameraModel
from h3dnet.fitting.ncc import compute_ncc_maps
from h3dnet.fitting.readings import Quadratic
from h3dnet.fitting.tracks import Tracks
from h3dnet.preprocess.observations import ESTIMATED_POSE_SIGMA
from h3dnet.rendering.images import build_orbit_cameras
from tests.analytic import METHOD, SingleStageFit, SphereModel

BUNDLE, TEMPLATE_SIZE, RADIUS = METHOD.sampling.bundle, METHOD.tracker.template_size, METHOD.tracker.search_radius


def make_camera_fit(yaws):
    model = CameraModel(build_orbit_cameras(yaws, 1000), ESTIMATED_POSE_SIGMA, [0] * len(yaws), [1.5] * len(yaws))
    fit = SingleStageFit.from_shape(SphereModel(), free=["cameras"])
    fit.state = replace(fit.state, views=fit.state.views.replace_parameters(camera_model=model))
    return fit


def test_bundle_adjustment_recovers_focal_length_despite_outliers():
    fit = make_camera_fit([0.0, 40.0, -40.0])
    points = torch.randn(400, 3) * torch.tensor([35, 45, 20]) + torch.tensor([0, 10, 95])
    pixels = fit.state.views.cameras.project_points(points)[0] + 0.2 * torch.randn(3, 400, 2)
    pixels[1, :80] += 10 * torch.randn(80, 2)
    views, whitening = torch.arange(3)[:, None].expand(3, 400), 2 * torch.eye(2).expand(3, 400, 2, 2)
    tracks = Tracks(points + torch.randn(400, 3), views, pixels, whitening)
    sigmas = torch.tensor([1e-3, 1e-3, 0.01, 0.02, 0.02, 0.01, 0])
    fit.move_views((torch.randn(3, DOFS) * sigmas + 0.5 * torch.eye(DOFS)[-1]).flatten())
    assert BUNDLE.count_inliers(tracks, fit.state.views.parameters)[0, 1] < 100
    for scale in (8, 6, 4, 3, 2, 2, 1.5, 1.5):
        fit.solve_loss(replace(BUNDLE, outlier_sigmas=scale).compute_cost(tracks, fit.state.views.parameters), 2)
    assert fit.state.views.parameters.camera_model.offsets[:, -1].abs().max() < 0.05
    inlier_count = BUNDLE.count_inliers(tracks, fit.state.views.parameters)[0, 1]
    assert 260 < inlier_count + BUNDLE.false_inlier_rate * len(tracks.points) < 330


def test_ncc_peak_recovers_subsample_shift():
    side, shift = TEMPLATE_SIZE + 2 * RADIUS, torch.tensor([2.3, -3.6])
    positions = torch.cartesian_prod(*[torch.arange(side).float()] * 2)
    frequencies, phases = 0.6 * torch.randn(2, 40), 7 * torch.rand(40)
    angles = ((positions - offset) @ frequencies + phases for offset in (0, shift))
    reference, shifted = (angle.sin().sum(dim=1).view(1, side, side) for angle in angles)
    shifts, sqrt_precisions = METHOD.tracker.find_peaks(
        compute_ncc_maps(reference[:, RADIUS:-RADIUS, RADIUS:-RADIUS], shifted[None])
    )
    assert shifts[0, 0].tolist() == pytest.approx(shift.tolist(), abs=0.15)
    assert sqrt_precisions.det().abs() > 0.5


def test_shared_focal_constraint_does_not_damp_focal_update():
    fit, hessian = make_camera_fit([0.0, 40.0]), 100 * torch.eye(DOFS)[-1].repeat(2).diag().double()
    fit.solve_loss(Quadratic(hessian, -0.5 * hessian.diagonal()))
    assert fit.state.views.parameters.camera_model.offsets[:, -1].tolist() == pytest.approx([0.5, 0.5], abs=0.02)
