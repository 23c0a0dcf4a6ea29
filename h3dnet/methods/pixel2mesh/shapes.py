"""Initial meshes for Pixel2Mesh."""

import igl
import numpy as np
import torch
import trimesh
from torch import Tensor

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.head_frame import compute_non_face_weight, magnify_face
from h3dnet.geometry.surface import Surface
from h3dnet.methods.pixel2mesh.crops import CENTRE

RADII_MM = {
    "sphere": (130, 130, 130),
    "vertical_ellipsoid": (100, 200, 100),
    "horizontal_ellipsoid": (100, 100, 200),
    "noisy_ellipsoid": (100, 100, 200),
}
NOISE_MM = 6.0


def compute_face_proximity(points: Array) -> Array:
    """Return 1 on the face, decreasing to 0 away from it. It weights the sampling density and the losses."""
    return 1 - compute_non_face_weight(torch.from_numpy(points), 0.9, 1.7).numpy()


def build_initial_mesh(name: str, vertex_count: int, mean_head: trimesh.Trimesh) -> tuple[Tensor, Tensor]:
    """Return vertices and faces. For `name` mean_head, the vertex density is highest on the face."""
    if name == "mean_head":
        magnified = magnify_face(mean_head.vertices)
        coarse, faces = _decimate_mesh(magnified, mean_head.faces, vertex_count)
        vertices = Surface(magnified, mean_head.faces).locate_points(coarse).interpolate_values(mean_head.vertices)
    elif name in RADII_MM:
        sphere = trimesh.creation.icosphere(5)
        vertices, faces = _decimate_mesh(sphere.vertices * RADII_MM[name], sphere.faces, vertex_count)
        noise = np.random.default_rng(0).normal(0, NOISE_MM * (name == "noisy_ellipsoid"), vertices.shape)
        vertices = vertices + CENTRE + noise
    else:
        raise InputError(f"network.initial={name} is unknown: use {', '.join(RADII_MM)} or mean_head.")
    return torch.tensor(vertices).float().contiguous(), torch.tensor(faces).contiguous()


def _decimate_mesh(vertices: Array, faces: np.ndarray, vertex_count: int) -> tuple[Array, np.ndarray]:
    return igl.decimate(np.asfortranarray(vertices), np.asfortranarray(faces, np.int32), 2 * vertex_count - 4)[:2]
