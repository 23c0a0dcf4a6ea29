"""Closest-point, signed-distance, ray-cast and nearest-neighbour queries on triangle meshes."""

import os
from functools import cached_property
from typing import NamedTuple

import igl
import numpy as np
from scipy.spatial import KDTree

from h3dnet.geometry.arrays import Array, Indices
from h3dnet.runs.cpu_quota import get_thread_count

# libigl ignores OMP_NUM_THREADS and the CPU quota, and has no other setting.
os.environ.setdefault("IGL_NUM_THREADS", str(get_thread_count()))


class SurfacePoints(NamedTuple):
    """Points on a mesh, as the vertex indices of a triangle and barycentric weights."""

    corners: Indices
    weights: Array

    def interpolate_values(self, vertex_values: Array) -> Array:
        return np.einsum("nc,nc...->n...", self.weights, vertex_values[self.corners])


class Surface:
    """A triangle mesh with an AABB tree."""

    def __init__(self, vertices: Array, faces: Indices) -> None:
        self.vertices = np.array(vertices, dtype=np.float64, order="C")
        self.faces = np.array(faces, dtype=np.int64, order="C")

    @cached_property
    def _tree(self) -> igl.AABB:
        tree = igl.AABB()
        tree.init(self.vertices, self.faces)
        return tree

    @cached_property
    def areas(self) -> Array:
        return igl.doublearea(self.vertices, self.faces) / 2

    @cached_property
    def normals(self) -> Array:
        """Unit vertex normals, which are zero at unreferenced vertices."""
        return np.nan_to_num(igl.per_vertex_normals(self.vertices, self.faces))

    def find_closest_points(self, points: Array) -> tuple[Array, Indices]:
        """Return the closest surface point to each of `points`, and its triangle index."""
        queries = np.ascontiguousarray(points, dtype=np.float64)
        _, triangles, nearest = self._tree.squared_distance(self.vertices, self.faces, queries)
        return nearest, triangles

    def compute_distances(self, points: Array) -> Array:
        return np.linalg.norm(points - self.find_closest_points(points)[0], axis=1)

    def locate_points(self, points: Array) -> SurfacePoints:
        """Return the closest surface point to each of `points` in barycentric form."""
        nearest, triangles = self.find_closest_points(points)
        corners = self.faces[triangles]
        weights = igl.barycentric_coordinates(nearest, *(self.vertices[corner] for corner in corners.T))
        return SurfacePoints(corners, np.where(np.isfinite(weights).all(axis=1, keepdims=True), weights, 1 / 3))

    def sample_points(self, count: int, rng: np.random.Generator, weights: Array | None = None) -> SurfacePoints:
        """Sample `count` points, with triangle probabilities proportional to `weights` (default: triangle areas)."""
        weights = self.areas if weights is None else weights
        triangles = rng.choice(len(weights), size=count, p=weights / weights.sum())
        return SurfacePoints(self.faces[triangles], rng.dirichlet(np.ones(3), count))

    def compute_signed_distances(self, points: Array) -> tuple[Array, SurfacePoints]:
        """Return the signed distances of `points` (negative inside) and their closest surface points."""
        nearest = self.locate_points(points)
        offsets = points - nearest.interpolate_values(self.vertices)
        # Winding numbers are robust to holes and to self-intersections, which occur at the lips.
        signs = 0.5 - igl.fast_winding_number(self.vertices, self.faces, np.ascontiguousarray(points))
        return np.copysign(np.linalg.norm(offsets, axis=1), signs), nearest

    def compute_ambient_visibility(self, vertex_indices: Indices) -> Array:
        """Return the unoccluded fraction of the hemisphere above each vertex in `vertex_indices`."""
        directions = np.random.default_rng(0).normal(size=(128, 3))
        directions = np.concatenate([directions, -directions])
        origins = self.vertices[vertex_indices] + 0.05 * self.normals[vertex_indices]
        hit_indices = np.concatenate([self.cast_rays(origins, direction)[0] for direction in directions])
        hit_counts = np.bincount(hit_indices, minlength=len(vertex_indices))
        return 2 * (1 - hit_counts / len(directions))

    def cast_rays(self, origins: Array, directions: Array) -> tuple[Indices, SurfacePoints]:
        """Return the indices of the rays that hit the mesh, and their first intersections."""
        # libigl skips a triangle if its area times the direction's length is tiny, as for a scan in metres.
        directions = directions / max(float(self.areas.mean()), 1e-30)
        origins, directions = (np.array(v, np.float64, order="C") for v in np.broadcast_arrays(origins, directions))
        triangles, _, uv = self._tree.intersect_ray_first(self.vertices, self.faces, origins, directions)
        hit_indices = np.flatnonzero(triangles >= 0)
        weights = np.c_[1 - uv[hit_indices].sum(axis=1), uv[hit_indices]]
        return hit_indices, SurfacePoints(self.faces[triangles[hit_indices]], weights)


def build_kd_tree(points: Array) -> KDTree:
    # With the default options, queries far from the surface are many times slower.
    return KDTree(points, compact_nodes=False, balanced_tree=False)
