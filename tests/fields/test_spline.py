import pytest
import scipy.ndimage
import torch
from torch.testing import assert_close

from h3dnet.fields.sdf import sample_sdf
from h3dnet.fields.spline import Spline
from h3dnet.geometry.box import Box


@pytest.fixture
def spline():
    field = Spline(Box((-4, -5, -6), (7, 8, 9)), 2.0).requires_grad_(False)
    field.coefficients.normal_()
    return field


def test_spline_values_match_scipy(spline):
    points = 8 * torch.rand(200, 3) - 3
    positions = (points - torch.tensor(spline.box.low)) / spline.cell
    expected = scipy.ndimage.map_coordinates(spline.coefficients, positions.T, order=2, prefilter=False)
    assert_close(spline(points), torch.from_numpy(expected))


def evaluate_reference(spline, coefficients, points):
    """Evaluate the spline densely, with every node's basis function at every point."""
    positions = (points - torch.tensor(spline.box.low)) / spline.cell
    bases = []
    for coordinates, count in zip(positions.T, coefficients.shape, strict=True):
        distances = (coordinates.clamp(1, count - 2)[:, None] - torch.arange(count)).abs()
        bases.append(torch.where(distances < 0.5, 0.75 - distances**2, (1.5 - distances).clamp(min=0) ** 2 / 2))
    return torch.einsum("xyz,nx,ny,nz->n", coefficients, *bases)


def test_first_and_second_derivatives_match_autograd_inside_and_outside_box(spline):
    points, cotangents = (8 * torch.randn(200, 3)).requires_grad_(), torch.randn(200, 3)
    coefficients = spline.coefficients.requires_grad_()

    def compute_derivatives(values):
        (gradients,) = torch.autograd.grad(values.sin().sum(), points, create_graph=True)
        return (
            values,
            gradients,
            *torch.autograd.grad((cotangents * gradients).sum() + values.sum(), [points, coefficients]),
        )

    assert_close(
        compute_derivatives(spline(points)),
        compute_derivatives(evaluate_reference(spline, coefficients, points)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_splat_jets_is_transpose_of_sample_jets(spline):
    points, jets, fields = 5 * torch.randn(50, 3), torch.randn(2, 50, 4), torch.randn(2, *spline.coefficients.shape)
    values, gradients = spline.sample_jets(fields, points)
    expected = (torch.cat([values[..., None], gradients], dim=2) * jets).sum()
    assert_close((spline.splat_jets(points, jets) * fields).sum(), expected, atol=1e-4, rtol=1e-4)


def test_non_finite_points_cause_no_out_of_bounds_reads(spline):
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    assert spline(torch.cartesian_prod(extremes, extremes, extremes)).abs().max() <= spline.coefficients.abs().max()


def test_prefiltered_spline_interpolates_node_values(spline):
    values = torch.randn_like(spline.coefficients)
    spline.coefficients.copy_(Spline.prefilter_coefficients(values))
    assert_close(spline(spline.compute_nodes()[1:-1, 1:-1, 1:-1].reshape(-1, 3)), values[1:-1, 1:-1, 1:-1].flatten())


def test_clear_boundary_makes_spline_zero_outside_box(spline):
    spline.clear_boundary()
    points = 12 * torch.randn(300, 3)
    assert spline(points[spline.box.compute_inner_distance(points) < 0]).abs().max() == 0


def test_local_spline_is_zero_outside_box_and_unchanged_inside(spline):
    local_spline = Spline(Box((-4, -5, -6), (7, 8, 9)), 2.0, local=True)
    local_spline.load_state_dict(spline.state_dict())
    points = 8 * torch.rand(50, 3) - 3
    assert_close(local_spline(points), spline(points))
    assert not sample_sdf(local_spline, points + torch.tensor([0, 30, 0])).distances.any()
