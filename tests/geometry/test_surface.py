import numpy as np
import pytest
import trimesh

from h3dnet.geometry.surface import Surface

SPHERE = trimesh.creation.icosphere(subdivisions=4, radius=10)


def test_signed_distance_matches_analytic_sphere():
    points = np.random.default_rng(0).normal(0, 8, (300, 3))
    distances, _ = Surface(SPHERE.vertices, SPHERE.faces).compute_signed_distances(points)
    np.testing.assert_allclose(distances, np.linalg.norm(points, axis=1) - 10, atol=0.02)


def test_ray_cast_returns_first_intersection_and_omits_non_intersecting_rays():
    surface = Surface(SPHERE.vertices, SPHERE.faces)
    hit_indices, intersections = surface.cast_rays(np.array([[11.0, 0, 50], [6.0, 0, 50]]), np.array([0, 0, -1.0]))
    assert hit_indices.tolist() == [1]
    np.testing.assert_allclose(intersections.interpolate_values(surface.vertices), [[6, 0, 8]], atol=0.02)


@pytest.mark.parametrize("radius", [1e-4, 1e-2, 1e3])
def test_ray_cast_is_watertight_at_any_scale(radius):
    sphere, directions = trimesh.creation.icosphere(4, radius), np.random.default_rng(0).normal(size=(500, 3))
    assert len(Surface(sphere.vertices, sphere.faces).cast_rays(np.zeros(3), trimesh.unitize(directions))[0]) == 500
