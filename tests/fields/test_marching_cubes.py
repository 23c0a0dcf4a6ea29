import numpy as np
import pytest
import torch
import trimesh

from h3dnet import FitError
from h3dnet.fields.marching_cubes import extract_mesh
from h3dnet.geometry.box import Box
from h3dnet.geometry.stretch import LatticeStretch
from tests.shapes import make_sphere_sdf, make_torus_sdf

BOX = Box((-60, -60, -60), (60, 60, 60))


def test_torus_mesh_is_watertight_outward_facing_and_accurate():
    mesh = extract_mesh(make_torus_sdf(30, 9), BOX, 1.0)
    assert mesh.is_watertight
    assert mesh.euler_number == 0
    assert mesh.volume == pytest.approx(2 * np.pi**2 * 30 * 81, rel=0.01)
    assert make_torus_sdf(30, 9)(torch.tensor(mesh.vertices)).abs().max() < 0.02


def test_stretched_lattice_reduces_vertex_count_only_outside_core():
    stretch = LatticeStretch(Box((-60, 0, -60), (60, 60, 60)), doubling_mm=10)
    uniform, mesh = (extract_mesh(make_sphere_sdf(50), BOX, 1.0, **options) for options in ({}, {"stretch": stretch}))
    assert mesh.is_watertight
    assert np.abs(np.linalg.norm(mesh.vertices, axis=1) - 50).max() < 0.1
    assert (mesh.vertices[:, 1] > 0).sum() == pytest.approx((uniform.vertices[:, 1] > 0).sum(), rel=0.03)
    assert (mesh.vertices[:, 1] < 0).sum() < 0.7 * (uniform.vertices[:, 1] < 0).sum()


def test_sdf_is_evaluated_only_near_surface():
    batch_sizes = []
    extract_mesh(lambda points: batch_sizes.append(len(points)) or make_sphere_sdf(50)(points), BOX, 1.0)
    assert sum(batch_sizes) < 0.1 * 120**3


def test_extract_mesh_returns_largest_component():
    mesh = extract_mesh(
        lambda points: make_sphere_sdf(20)(points).minimum(make_sphere_sdf(8, (40, 0, 0))(points)), BOX, 1.0
    )
    np.testing.assert_allclose(mesh.bounds, [[-20] * 3, [20] * 3], atol=0.05)


def test_mesh_clipped_by_box_is_watertight_after_vertex_merge():
    mesh = extract_mesh(make_sphere_sdf(40, (50, 0, 0)), BOX, 1.0)  # The sphere also passes through lattice nodes.
    assert trimesh.Trimesh(mesh.vertices.astype(np.float32), mesh.faces).is_watertight


def evaluate_sphere_with_nan(points):
    return torch.where(
        (points - points.new_tensor([21, 1, 1])).norm(dim=1) < 0.1, torch.nan, make_sphere_sdf(21)(points)
    )


@pytest.mark.parametrize(
    "sdf",
    [make_sphere_sdf(-1), make_sphere_sdf(500), evaluate_sphere_with_nan, lambda points: points[:, 0] * torch.nan],
)
def test_sdf_without_valid_surface_raises_fit_error(sdf):
    with pytest.raises(FitError, match="diverged"):
        extract_mesh(sdf, BOX, 1.0)


def evaluate_sphere_with_tunnels(points):
    holes = torch.stack([(points[:, :2] - points.new_tensor([x, 0])).norm(dim=1) - 4 for x in (-15, 15)]).amin(dim=0)
    return make_sphere_sdf(40)(points).maximum(-holes)


def evaluate_sphere_with_handle(points):
    return make_sphere_sdf(30, (-20, 0, 0))(points).minimum(
        make_torus_sdf(22, 4)(points - points.new_tensor([15, 0, 0]))
    )


@pytest.mark.parametrize(
    ("sdf", "handle_count", "gains_volume"),
    [(evaluate_sphere_with_tunnels, 2, True), (evaluate_sphere_with_handle, 1, False)],
)
def test_handle_removal_fills_narrow_tunnel_and_cuts_thin_handle(sdf, handle_count, gains_volume):
    before, after = (extract_mesh(sdf, BOX, 1.5, max_handles=limit) for limit in (0, 4))
    assert (before.euler_number, after.euler_number) == (2 - 2 * handle_count, 2)
    assert after.is_watertight
    assert (after.volume > before.volume) == gains_volume
    assert after.volume == pytest.approx(before.volume, rel=0.02)


def test_handle_removal_fills_tunnel_under_thick_handle():
    def evaluate_sphere_with_thick_handle(points):
        return make_sphere_sdf(30, (-20, 0, 0))(points).minimum(
            make_torus_sdf(22, 9)(points - points.new_tensor([12, 0, 0]))
        )

    before, after = (extract_mesh(evaluate_sphere_with_thick_handle, BOX, 1.5, max_handles=limit) for limit in (0, 4))
    assert (before.euler_number, after.euler_number) == (0, 2)
    assert after.volume > before.volume
