"""Tests of Levenberg-Marquardt and its linear solver."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from h3dnet.errors import FitError
from h3dnet.fields.sdf import evaluate_sdf
from h3dnet.fitting.optim.normal_equations import solve_conjugate_gradients
from h3dnet.fitting.readings import Residuals, linearise_field
from h3dnet.geometry.head_frame import compute_face_radii
from h3dnet.geometry.landmarks import is_on_face
from h3dnet.prior.shape_model import build_shape
from tests.analytic import CENTRE, GRIDS, METHOD, RADIUS, RADIUS_OFFSET, SingleStageFit, SphereModel
from tests.shapes import extract_head_mesh, sample_latent

POLE = CENTRE[None] + torch.tensor([0, 0, RADIUS])


@pytest.fixture
def fit(prior):
    shape = build_shape(METHOD.field, prior.network, torch.device("cpu"))
    return replace(SingleStageFit.from_shape(shape), latent_weight=1.0)


@pytest.fixture(scope="module")
def face_points(prior):
    vertices = extract_head_mesh(prior, sample_latent(prior, 1)).vertices
    return torch.tensor(vertices[is_on_face(vertices)]).float()


def fit_to_points(fit, points, step_count, weight=1.0, linearised=True):
    """Minimise the SDF at `points`, and return its mean magnitude."""
    for _ in range(step_count):
        reading = linearise_field(fit.shape, points, linearised)
        fit.solve_loss(Residuals(reading.probe.distances[None], reading), weight)
    return evaluate_sdf(fit.shape.sdf, points).abs().mean()


@pytest.mark.parametrize("latent", [0, 2, 4, 6, 7, 30])
def test_latent_jacobian_matches_finite_differences(fit, face_points, latent):
    shape, points = fit.shape, face_points[compute_face_radii(face_points) < 1]
    jacobian, distances = shape.linearise(points.clone(), None, None)[2], []
    for delta in (0.01, -0.01):
        shape.apply_update(delta * torch.eye(len(shape.latents))[latent] - shape.latents)
        distances.append(evaluate_sdf(shape.sdf, points))
    expected = (distances[0] - distances[1]) / 0.02
    assert (jacobian[:, latent] - expected).abs().mean() < 0.02 * expected.abs().mean()


def test_hair_residuals_do_not_move_face(fit, face_points):
    crown = torch.tensor([[x, 175.0, z] for x in (-30, 0, 30) for z in (-60, -30, 0)])
    core = face_points[compute_face_radii(face_points) < 0.8]
    initial, initial_error = evaluate_sdf(fit.shape.sdf, core), evaluate_sdf(fit.shape.sdf, crown).mean()
    assert fit_to_points(fit, crown, 4, weight=10.0) < initial_error / 5
    assert (evaluate_sdf(fit.shape.sdf, core) - initial).abs().max() < 0.05


def test_latents_converge_to_sampled_face(fit, face_points):
    assert evaluate_sdf(fit.shape.sdf, face_points).abs().mean() > 0.75
    fit_to_points(fit, face_points, 1)
    assert fit.summary.termination == "max_steps"
    assert fit_to_points(fit, face_points, 4) < 0.15
    assert (fit.summary.termination, fit.summary.accepted_steps) == ("converged", 5)
    assert fit.summary.final_cost < 0.1 * fit.summary.initial_cost


def test_grids_fit_bump_outside_prior(fit, prior):
    vertices = extract_head_mesh(prior, 0 * sample_latent(prior, 0)).vertices
    points = vertices[is_on_face(vertices)]
    heights = 3 * np.exp(-np.square(points - [0, 65, 105]).sum(axis=1) / 300)
    points, fit.stage.free = torch.tensor(points + np.outer(heights, [0, 0, 1])).float(), GRIDS
    fit_to_points(fit, points, 3, weight=30.0, linearised=False)
    assert evaluate_sdf(fit.shape.sdf, points)[heights > 1.5].abs().max() < 0.3
    assert not fit.shape.latents.any()


def test_final_cost_matches_reevaluated_objective(fit, face_points):
    fit.stage.free = ["latents", *GRIDS]
    initial = evaluate_sdf(fit.shape.sdf, face_points).square() / 2
    fit_to_points(fit, face_points, 1)
    final = evaluate_sdf(fit.shape.sdf, face_points).square() / 2
    parameters = fit.shape.latents, *(grid.coefficients for grid in fit.shape.detail.grids)
    robust_costs = torch.where(final > initial, initial + 2 * ((1 + final - initial).sqrt() - 1), final)
    expected = robust_costs.sum() + sum(values.square().sum() / 2 for values in parameters)
    assert fit.summary.final_cost == pytest.approx(float(expected), rel=0.01)


class SaturatingSphere(SphereModel):
    """Newton's method on an arctangent overshoots, and diverges from a start beyond 1.39."""

    def distances(self, points, views=None):
        return (points - CENTRE).norm(dim=1) - RADIUS - 10 * self.latents[..., RADIUS_OFFSET].atan()


def test_overshooting_step_is_rejected_and_damped():
    fit = SingleStageFit.from_shape(SaturatingSphere())
    fit.shape.latents[RADIUS_OFFSET] = 2
    errors = [fit_to_points(fit, POLE, step_count) for step_count in (0, *[1] * 6)]
    assert fit.summary.rejected_steps > 0
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.01 * errors[0]


def test_wrong_jacobian_terminates_without_moving_shape():
    fit = SingleStageFit.from_shape(SphereModel())
    reading = linearise_field(fit.shape, POLE + 5, True)
    reading = reading._replace(latent_jacobian=-reading.latent_jacobian(torch.arange(1)))
    fit.solve_loss(Residuals(reading.probe.distances[None], reading))
    assert (fit.summary.termination, fit.summary.accepted_steps) == ("no_progress", 0)
    assert not fit.shape.latents.any()


def test_non_finite_loss_raises_fit_error(fit, face_points):
    with pytest.raises(FitError, match="diverged"):
        fit_to_points(fit, face_points, 1, weight=torch.nan)


def test_conjugate_gradients_match_direct_solve():
    factor, rhs = torch.randn(12, 12).double(), torch.randn(12).double()
    matrix = factor @ factor.T + torch.eye(12)
    assert_close(solve_conjugate_gradients(matrix.mv, rhs, matrix.diagonal(), 30), torch.linalg.solve(matrix, rhs))
