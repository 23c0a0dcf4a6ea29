"""The reconstructed head that a rig is registered to."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
import trimesh

from h3dnet.fields.sdf import evaluate_sdf
from h3dnet.geometry.arrays import Array, BoolMask, smoothstep
from h3dnet.geometry.head_frame import HAIR, SKIN, compute_face_radii
from h3dnet.geometry.landmarks import Landmarks
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import transform_points
from h3dnet.postprocess.field import Field

MIN_Y_MM, MAX_BROW_THICKNESS_MM = -180.0, 3.0


@dataclass(frozen=True)
class Subject:
    """A mesh in the head frame, with per-vertex colours, confidence and part labels."""

    surface: Surface
    colours: Array
    confidence: Array
    labels: np.ndarray
    field: Field
    contours: Landmarks

    @classmethod
    def from_mesh(cls, mesh: trimesh.Trimesh, landmarks: Landmarks, field: Field) -> "Subject":
        assert isinstance(mesh.visual, trimesh.visual.ColorVisuals)
        head_from_mesh, attributes = np.linalg.inv(field.mesh_from_head), dict[str, Any](mesh.vertex_attributes)
        surface = Surface(transform_points(head_from_mesh, mesh.vertices), mesh.faces)
        contours = {name: transform_points(head_from_mesh, point) for name, point in landmarks.items()}
        contours.update(field.contours)
        labels = attributes.get("part", np.full(len(mesh.vertices), SKIN))
        return cls(surface, mesh.visual.vertex_colors[:, :3] / 255, attributes["confidence"], labels, field, contours)

    @cached_property
    def head_surface(self) -> Surface:
        """The hair and the faces above MIN_Y_MM, with the same vertex indices as `surface`, for faster queries."""
        vertices, faces = self.surface.vertices, self.surface.faces
        is_included = (vertices[:, 1] > MIN_Y_MM) | (self.labels == HAIR)
        return Surface(vertices, faces[is_included[faces].any(axis=1)])

    @cached_property
    def skin_mask(self) -> BoolMask:
        """The vertices that the rig's skin is fitted to. Includes brows and beards, which move with the face."""
        mask, points = self.labels == SKIN, self.surface.vertices
        indices = np.flatnonzero(~mask & (compute_face_radii(torch.from_numpy(points)) < 1.2).numpy())
        x, y, z = points[indices].T
        heights = evaluate_sdf(self.field.warp.above_skin, torch.from_numpy(points[indices]).float()).numpy()
        is_beard = (y < 0) & (np.abs(x) < 62) & (z > 45) & (self.labels[indices] == HAIR)
        mask[indices] = is_beard | ((heights < MAX_BROW_THICKNESS_MM) & (y < 72))
        return mask

    @cached_property
    def skin_weights(self) -> Array:
        """Weights that fall from 1 on exposed skin to 0 at the hairline, where hair already offsets the surface."""
        return smoothstep(self.smooth_values(self.skin_mask * 1.0, 12), 0.5, 0.98)

    def smooth_values(self, values: Array, iterations: int = 2) -> Array:
        """Average per-vertex `values` over each vertex and its neighbours, `iterations` times."""
        for _ in range(iterations):
            values = self._smoothing_matrix @ values
        return values

    @cached_property
    def _smoothing_matrix(self) -> scipy.sparse.csr_array:
        vertex_count, faces = len(self.colours), self.head_surface.faces
        rows, columns = (np.r_[indices.ravel(), :vertex_count] for indices in (faces, np.roll(faces, 1, axis=1)))
        return scipy.sparse.csr_array((1 / np.bincount(rows)[rows], (rows, columns)))

    @cached_property
    def hair(self) -> Surface:
        is_hair = (self.labels == HAIR) & ~self.skin_mask
        return Surface(self.surface.vertices, self.surface.faces[is_hair[self.surface.faces].any(axis=1)])
