"""Mesh decimation and UV unwrapping."""

from typing import NamedTuple

import fast_simplification
import numpy as np
import scipy.ndimage
import torch
import trimesh
import warp as wp
import xatlas
from PIL import Image, ImageDraw

from h3dnet.geometry.arrays import Array, Indices
from h3dnet.geometry.head_frame import magnify_face
from h3dnet.geometry.surface import Surface, SurfacePoints
from h3dnet.runs.kernels import define_kernel

GUTTER, MAX_CHARTS, PACKING_RESOLUTION = 4, 300, 512


class Atlas(NamedTuple):
    surface: Surface
    vertex_map: Indices
    """The surface vertex index of each atlas vertex. Atlas vertices are duplicated along seams."""
    faces: Indices
    texel_coords: Array
    """Atlas vertex positions, in texels from the top left corner."""
    size: int

    @classmethod
    def from_surface(cls, surface: Surface, triangle_count: int, size: int) -> "Atlas":
        """Decimate and unwrap `surface`, with the highest triangle and texel density in the face region."""
        magnified = Surface(magnify_face(surface.vertices), surface.faces)
        target_count = min(triangle_count, len(surface.faces) - 2)
        vertices, faces = fast_simplification.simplify(magnified.vertices, magnified.faces, target_count=target_count)
        layout, charting, packing = xatlas.Atlas(), xatlas.ChartOptions(), xatlas.PackOptions()
        layout.add_mesh(vertices, faces)
        # Packing small charts once on a coarse grid is three times faster, with the same texture utilisation.
        charting.max_chart_area, charting.max_iterations = magnified.areas.sum() / MAX_CHARTS, 0
        packing.resolution = min(size, PACKING_RESOLUTION)
        packing.padding, packing.bilinear = -(-GUTTER * packing.resolution // size), False
        layout.generate(charting, packing)
        vertex_indices, uv_faces, uv = layout[0]
        decimated = Surface(magnify_face(vertices, inverse=True), faces)
        return cls(decimated, vertex_indices.astype(int), uv_faces.astype(int), size * uv.astype(float), size)

    @property
    def tangents(self) -> Array:
        """The unit surface direction of increasing u at each atlas vertex."""
        edges = np.diff(self.surface.vertices[self.vertex_map[self.faces]], axis=1)
        uv_edges = np.diff(self.texel_coords[self.faces], axis=1)
        sums, normals = np.zeros((len(self.vertex_map), 3)), self.surface.normals[self.vertex_map]
        np.add.at(sums, self.faces, (np.linalg.pinv(uv_edges) @ edges)[:, :1])
        return trimesh.unitize(sums - normals * (sums * normals).sum(axis=1, keepdims=True))

    def rasterise_texels(self) -> tuple[Indices, SurfacePoints]:
        """Return the row-major indices of the covered texels, and their surface points."""
        triangles = self.texel_coords[self.faces]
        draw = ImageDraw.Draw(index_image := Image.new("I", (self.size, self.size), -1))
        for index, triangle in enumerate(triangles.reshape(-1, 6).tolist()):
            draw.polygon(triangle, index)
        texels = np.flatnonzero((face_indices := np.asarray(index_image)) >= 0)
        edges = (triangles[:, 1:] - triangles[:, :1]).transpose(0, 2, 1)
        inputs = texels, face_indices.ravel()[texels], self.vertex_map[self.faces].astype(np.int32)
        frames = (np.float32(array) for array in (triangles[:, 0], _invert_matrices(edges)))
        points = SurfacePoints(np.empty((len(texels), 3), np.int32), np.empty((len(texels), 3), np.float32))
        _compute_barycentrics(len(texels), self.size, *map(torch.from_numpy, (*inputs, *frames, *points)))
        return texels, points

    def dilate_texels(self, texels: Indices, values: np.ndarray) -> np.ndarray:
        """Return an image with `values` at `texels`. Other texels copy a nearby value, so filtering shows no seams."""
        indices = np.full((self.size, self.size), -1, np.int32)
        indices.reshape(-1)[texels] = np.arange(len(texels))
        padded = np.pad(indices, (0, self.size % 2), "edge")
        blocks = np.maximum.reduce([padded[::2, ::2], padded[::2, 1::2], padded[1::2, ::2], padded[1::2, 1::2]])
        nearest = scipy.ndimage.distance_transform_edt(blocks < 0, return_distances=False, return_indices=True)
        dilated = blocks[tuple(nearest)].repeat(2, axis=0).repeat(2, axis=1)[: self.size, : self.size]
        np.copyto(indices, dilated, where=indices < 0)
        return values.take(indices, axis=0)


def _invert_matrices(matrices: Array) -> Array:
    """Invert 2 x 2 `matrices` with damping, so that a singular matrix gives nearly zero."""
    (a, b), (c, d) = matrices.transpose(1, 2, 0)
    determinants = a * d - b * c
    return (np.array([[d, -b], [-c, a]]) * determinants / (determinants**2 + 1e-6)).transpose(2, 0, 1)


@define_kernel(1 << 16)
def _compute_barycentrics(
    start: int,
    size: int,
    texels: wp.array[wp.int64],
    triangles: wp.array[int],
    faces: wp.array[wp.vec3i],
    origins: wp.array[wp.vec2],
    inverses: wp.array[wp.mat22],
    corners: wp.array[wp.vec3i],
    weights: wp.array[wp.vec3],
) -> None:
    n = start + wp.tid()
    texel, triangle = int(texels[n]), triangles[n]
    local = inverses[triangle] @ (wp.vec2(float(texel % size) + 0.5, float(texel // size) + 0.5) - origins[triangle])
    u, v = wp.clamp(local[0], -1.0, 2.0), wp.clamp(local[1], -1.0, 2.0)
    corners[n] = faces[triangle]
    weights[n] = wp.vec3(1.0 - u - v, u, v)
