import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from h3dnet.fields.sdf import sample_sdf
from h3dnet.geometry.box import Box
from h3dnet.geometry.cameras import Rays
from h3dnet.rendering.tracer import compute_hits, find_closest_approach, intersect_box, sphere_trace
from tests.shapes import make_sphere_sdf, make_torus_sdf

BOX = Box((-3, -3, -3), (3, 3, 3))


def make_downward_rays(xy):
    origins = torch.nn.functional.pad(xy.double(), (0, 1), value=5)
    return Rays(origins, origins.new_tensor([0, 0, -1]).expand_as(origins))


def trace_rays(sdf, rays):
    return sphere_trace(sdf, rays, *intersect_box(rays, BOX), steps=400, tolerance=1e-11)


@pytest.mark.parametrize(
    ("sdf", "major_radius", "minor_radius"), [(make_sphere_sdf(1.2), 0, 1.2), (make_torus_sdf(1.5, 0.5), 1.5, 0.5)]
)
def test_depths_and_hit_mask_match_analytic_shapes(sdf, major_radius, minor_radius):
    xy = 8 * torch.rand(2000, 2, dtype=torch.float64) - 4
    offsets = (xy.norm(dim=1) - major_radius).abs()
    non_grazing = (offsets - minor_radius).abs() > 0.02
    depths, hit = trace_rays(sdf, make_downward_rays(xy[non_grazing]))
    assert hit.equal(offsets[non_grazing] < minor_radius)
    assert_close(depths[hit], 5 - (minor_radius**2 - offsets[non_grazing][hit] ** 2).sqrt())


def test_ray_starting_inside_converges_to_surface():
    rays = make_downward_rays(torch.tensor([[0.3, 0.0]]))
    depths, hit = sphere_trace(make_sphere_sdf(1), rays, torch.tensor([4.2]).double(), torch.tensor([9.0]), 30, 1e-9)
    assert hit.item()
    assert depths.item() == pytest.approx(5 - 0.91**0.5)


def make_ellipsoid(parameters):
    """Return a field with non-unit gradient norm, so that the hit's derivative depends on the field's slope."""
    return lambda points: 0.6 * (((points - parameters[:3]) / parameters[3:]).norm(dim=-1) - 1)


PARAMETERS = torch.tensor([0.1, -0.2, 0.3, 1.0, 1.3, 0.8], dtype=torch.float64)
OBLIQUE_RAYS = Rays(
    torch.tensor([[1.0, 2, 5]] * 3).double(),
    normalize(torch.tensor([[-1, -2, -5], [-0.6, -2, -5], [-1, -2.7, -5]]).double()),
)


def compute_hit_points(parameters):
    depths, hit = trace_rays(sdf := make_ellipsoid(parameters), OBLIQUE_RAYS)
    assert hit.all()
    return compute_hits(OBLIQUE_RAYS, sample_sdf(sdf, OBLIQUE_RAYS.get_points(depths), differentiable=True)).points


def test_hit_points_pass_gradcheck():
    assert torch.autograd.gradcheck(compute_hit_points, PARAMETERS.clone().requires_grad_())


def test_hit_jacobian_matches_finite_differences():
    def trace_points(parameters):
        return OBLIQUE_RAYS.get_points(trace_rays(make_ellipsoid(parameters), OBLIQUE_RAYS)[0])

    differences = [
        (trace_points(PARAMETERS + step) - trace_points(PARAMETERS - step)) / 2e-4
        for step in 1e-4 * torch.eye(6).double()
    ]
    jacobian = torch.autograd.functional.jacobian(compute_hit_points, PARAMETERS)
    assert_close(jacobian, torch.stack(differences, dim=-1), atol=1e-5, rtol=0)


def test_grazing_ray_has_bounded_gradient():
    radius = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    rays = make_downward_rays(torch.tensor([[1.0, 0.0]]))
    hits = compute_hits(
        rays, sample_sdf(make_sphere_sdf(radius), rays.get_points(torch.tensor([5.0])), differentiable=True)
    )
    assert torch.autograd.grad(hits.points[0, 2], radius)[0].item() == pytest.approx(10)


def test_closest_approach_depth_matches_sphere_centre():
    rays = make_downward_rays(torch.tensor([[2.0, 0], [0, 1.4]]))
    depths = find_closest_approach(make_sphere_sdf(1, (0, 0, 0.37)), rays, *intersect_box(rays, BOX), sample_count=20)
    assert depths.tolist() == pytest.approx([4.63, 4.63], abs=0.01)
