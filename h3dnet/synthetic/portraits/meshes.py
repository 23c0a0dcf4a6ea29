"""Meshes of triangles and line segments, with the vertex attributes that the portrait renderer reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import trimesh

from h3dnet.geometry.arrays import Array, Indices
from h3dnet.geometry.surface import Surface
from h3dnet.synthetic.portraits.materials import Material

TUBE_SIDES = 8


class PortraitMesh(NamedTuple):
    positions: Array  # In the head frame.
    normals: Array
    canonical: Array  # The corresponding points of the mean head on skin, and `positions` elsewhere.
    tints: Array  # RGB factors of the material's colour.
    opacities: Array  # Clamped to [0, 1] after interpolation, so a steep linear function gives a sharp boundary.
    primitives: Indices  # Three vertex indices per row. A line segment repeats its second index.
    materials: Indices  # One Material per primitive.

    @classmethod
    def from_triangles(
        cls,
        positions: Array,
        faces: Indices,
        material: Material | Indices,
        opacities: Array | float = 1.0,
        tints: Array | float = 1.0,
        canonical: Array | None = None,
    ) -> "PortraitMesh":
        """Build a mesh with smooth normals, without its invisible triangles and unreferenced vertices."""
        opacities, tints = np.broadcast_to(opacities, len(positions)), np.broadcast_to(tints, positions.shape)
        is_visible = (opacities[faces] > 0).any(axis=1)
        indices, primitives = np.unique(faces[is_visible], return_inverse=True)
        canonical = positions if canonical is None else canonical
        attributes = (values[indices] for values in (positions, Surface(positions, faces).normals, canonical, tints))
        materials = np.broadcast_to(material, len(faces))[is_visible]
        return cls._make([*attributes, opacities[indices], primitives.reshape(-1, 3), materials])

    @classmethod
    def from_strands(cls, points: Array, normals: Array, material: Material, tints: Array) -> "PortraitMesh":
        """Build line segments from `points` of shape (strand, point, 3). `normals` and `tints` broadcast to it."""
        starts = np.arange(points[..., 0].size).reshape(points.shape[:2])[:, :-1].ravel()
        normals, tints = (np.broadcast_to(values, points.shape).reshape(-1, 3) for values in (normals, tints))
        positions, primitives = points.reshape(-1, 3), np.c_[starts, starts + 1, starts + 1]
        materials = np.full(len(starts), material)
        return cls(positions, normals, positions, tints, np.ones(len(positions)), primitives, materials)

    @classmethod
    def from_grid(cls, points: Array, material: Material, opacities: Array | float = 1.0) -> "PortraitMesh":
        """Triangulate `points` of shape (row, column, 3)."""
        indices = np.arange(points[..., 0].size).reshape(points.shape[:2])
        quads = np.stack([indices[:-1, :-1], indices[:-1, 1:], indices[1:, 1:], indices[1:, :-1]], -1).reshape(-1, 4)
        faces = np.r_[quads[:, :3], quads[:, [0, 2, 3]]]
        return cls.from_triangles(points.reshape(-1, 3), faces, material, np.ravel(opacities))

    @classmethod
    def from_tube(cls, axis: Array, radii: Array | float, material: Material) -> "PortraitMesh":
        """Sweep a circle with `radii` along the polyline `axis`."""
        tangents = trimesh.unitize(np.gradient(axis, axis=0))
        first = trimesh.unitize(np.cross(tangents, np.linalg.svd(tangents)[2][-1]))
        angles = np.linspace(0, 2 * np.pi, TUBE_SIDES + 1)[:, None]
        circles = np.cos(angles) * first[:, None] + np.sin(angles) * np.cross(tangents, first)[:, None]
        return cls.from_grid(axis[:, None] + np.reshape(radii, (-1, 1, 1)) * circles, material)


def merge_meshes(meshes: Sequence[PortraitMesh]) -> PortraitMesh:
    offsets = np.cumsum([0, *(len(mesh.positions) for mesh in meshes[:-1])])
    shifted = [mesh._replace(primitives=mesh.primitives + offset) for mesh, offset in zip(meshes, offsets, strict=True)]
    columns = map(np.concatenate, zip(*shifted, strict=True))
    return PortraitMesh._make(column.astype(np.float32 if column.dtype.kind == "f" else np.int32) for column in columns)
