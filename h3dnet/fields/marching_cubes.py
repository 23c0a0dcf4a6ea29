"""Marching cubes that evaluates the field only near its surface."""

import numpy as np
import scipy.sparse
import skimage.measure
import torch
import trimesh
from torch import Tensor

from h3dnet.errors import FitError
from h3dnet.fields.sdf import Sdf
from h3dnet.fields.volume import Volume
from h3dnet.geometry.box import Box
from h3dnet.geometry.handles import compute_genus, find_short_loops, seal_loop
from h3dnet.geometry.head_frame import BOUNDS
from h3dnet.geometry.stretch import LatticeStretch

REFINEMENT_LEVELS = 3
UNIFORM = LatticeStretch(BOUNDS)
HEAD_STRETCH = LatticeStretch(Box((-95.0, -85.0, -125.0), (95.0, 160.0, 145.0)), doubling_mm=45)


def extract_mesh(
    sdf: Sdf,
    box: Box,
    cell: float,
    device: torch.device | None = None,
    max_handles: int = 0,
    stretch: LatticeStretch = UNIFORM,
) -> trimesh.Trimesh:
    """Return the largest closed component of `sdf`, with outward normals and up to `max_handles` handles removed."""

    def evaluate_on_lattice(points: Tensor) -> Tensor:
        return sdf(stretch.to_space(points)) / stretch.compute_cell_scale(points)

    baked = Volume.from_sdf(evaluate_on_lattice, stretch.to_lattice_box(box), cell, REFINEMENT_LEVELS, device)
    volume = baked.values.div_(cell).cpu().numpy()
    if not -np.inf < volume.min() < 0 < volume.max() < np.inf:
        raise FitError("The fit diverged: the SDF has no finite zero level set.")
    for axis in range(3):  # Closes the surface at the boundary of the box.
        np.moveaxis(volume, axis, 0)[[0, -1]] = np.moveaxis(volume, axis, 0)[[0, -1]].clip(min=1)
    mesh = _mesh_largest_component(volume)
    while 0 < compute_genus(mesh) <= max_handles:
        for loop in find_short_loops(mesh, volume):
            seal_loop(volume, loop)
        mesh, max_handles = _mesh_largest_component(volume), max_handles - 1
    vertices = stretch.to_space(torch.from_numpy(mesh.vertices * cell + baked.origin.cpu().numpy())).numpy()
    return trimesh.Trimesh(vertices, mesh.faces, process=False)


def _mesh_largest_component(volume: np.ndarray) -> trimesh.Trimesh:
    # A node on the surface would produce coincident vertices, which importers merge into a non-manifold mesh.
    volume[(volume < 2e-3) & (volume > -2e-3)] = 2e-3
    vertices, faces, _, _ = skimage.measure.marching_cubes(volume, 0.0)
    edges = (faces[:, :2].ravel(), faces[:, 1:].ravel())
    graph = scipy.sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(vertices),) * 2)
    _, labels = scipy.sparse.csgraph.connected_components(graph, directed=False)
    in_largest = labels == np.bincount(labels).argmax()
    faces = (in_largest.cumsum() - 1)[faces[in_largest[faces[:, 0]]]]
    return trimesh.Trimesh(vertices[in_largest].astype(np.float64), faces, process=False)
