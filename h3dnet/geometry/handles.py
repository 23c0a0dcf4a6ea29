"""Topological handle removal: edits an SDF volume across the shortest non-contractible loops of its mesh."""

import igl
import numpy as np
import scipy.ndimage
import trimesh
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra, minimum_spanning_tree

from h3dnet.geometry.arrays import Array, Indices, smooth_min
from h3dnet.geometry.surface import build_kd_tree

HALF_THICKNESS, BLEND_WIDTH = 1.2, 2.0  # Half thickness and blend width of a patch, in cells.
FILL_SCALE_PER_VERTEX = 0.035  # Thickness scale of a tunnel fill, per vertex of its loop.
CUT_COST, THIN_LOOP_LENGTH = 5, 30
"""Cutting a handle costs CUT_COST times its loop length, unless the loop has fewer than THIN_LOOP_LENGTH vertices."""
REFINE_ITERATIONS, MIN_LOOP_DISTANCE = 3, 8.0
"""MIN_LOOP_DISTANCE is in cells, and separates the loops that are sealed in one pass."""


def compute_genus(mesh: trimesh.Trimesh) -> int:
    """Return the genus of a closed, connected `mesh` from its Euler characteristic."""
    return (len(mesh.faces) // 2 - len(mesh.vertices)) // 2 + 1


def seal_loop(volume: Array, loop: Array) -> None:
    """Edit `volume` in place across `loop` (in cells): fill the tunnel or cut the handle that the loop encloses."""
    disc, sign = _sample_disc(loop), 1 if _encloses_tunnel(volume, loop) else -1
    # A wide tunnel, such as the space under a ponytail, needs a fill that is thicker than a thin sheet.
    thickness_scale = max(FILL_SCALE_PER_VERTEX * len(loop), 1) if sign > 0 else 1
    half_thickness, blend = thickness_scale * HALF_THICKNESS, thickness_scale * BLEND_WIDTH
    margin = 2 * (half_thickness + blend)
    low = (disc.min(axis=0) - margin).clip(1).astype(int)
    high = np.minimum(disc.max(axis=0) + margin, np.subtract(volume.shape, 1)).astype(int)
    block = volume[low[0] : high[0], low[1] : high[1], low[2] : high[2]]
    nodes = np.indices(block.shape).reshape(3, -1).T + low
    distances = build_kd_tree(disc[:: int(thickness_scale)]).query(nodes, distance_upper_bound=margin)[0].clip(max=1e3)
    block[:] = sign * smooth_min(sign * block, distances.reshape(block.shape) - half_thickness, blend)


def _sample_disc(loop: Array) -> Array:
    centroid = loop.mean(axis=0)
    radii = np.linspace(0, 1, int(2 * np.linalg.norm(loop - centroid, axis=1).max()) + 2) ** 0.5
    return (centroid + radii[:, None, None] * (loop - centroid)).reshape(-1, 3)


def _encloses_tunnel(volume: Array, loop: Array) -> bool:
    return bool(scipy.ndimage.map_coordinates(volume, _sample_disc(loop).T, order=1).mean() > 0)


def find_short_loops(mesh: trimesh.Trimesh, volume: Array) -> list[Array]:
    """Return an approximately shortest loop, plus all thin loops that are MIN_LOOP_DISTANCE from the others."""
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    adjacent_faces = igl.triangle_triangle_adjacency(faces)[0]
    face_indices, corners = np.nonzero(adjacent_faces > np.arange(len(faces))[:, None])
    edges = np.c_[faces[face_indices, corners], faces[face_indices, (corners + 1) % 3]]
    sides = np.c_[face_indices, adjacent_faces[face_indices, corners]]  # The two faces adjacent to each edge.
    loops = _find_generator_loops(vertices, edges, sides, volume, 0)
    for _ in range(REFINE_ITERATIONS):  # Rooting each search on the previous loop shortens that loop.
        if len(loops[0]) >= THIN_LOOP_LENGTH:
            loops = _find_generator_loops(vertices, edges, sides, volume, int(loops[0][0]))
    selected = [vertices[loops[0]]]
    for loop in (vertices[indices] for indices in loops if len(indices) < THIN_LOOP_LENGTH):
        if build_kd_tree(np.concatenate(selected)).query(loop)[0].min() > MIN_LOOP_DISTANCE:
            selected.append(loop)
    return selected


def _find_generator_loops(vertices: Array, edges: Indices, sides: Indices, volume: Array, root: int) -> list[Indices]:
    """Return non-contractible loops by ascending cost, one per edge outside the tree-cotree decomposition."""
    lengths = np.linalg.norm(vertices[edges[:, 0]] - vertices[edges[:, 1]], axis=1) + 1e-6
    adjacency = coo_array((lengths, edges.T), shape=(len(vertices),) * 2)
    distances, parents = dijkstra(adjacency, directed=False, indices=root, return_predecessors=True)
    non_tree_edges = np.flatnonzero((parents[edges] != edges[:, ::-1]).all(axis=1))
    non_tree_edges = non_tree_edges[np.argsort(-distances[edges[non_tree_edges]].sum(axis=1) - lengths[non_tree_edges])]
    # Weights are ranks, so the cotree takes the edges of the longest loops and each weight identifies its edge.
    ranks = np.arange(1.0, len(non_tree_edges) + 1)
    dual = coo_array((ranks, sides[non_tree_edges].T), shape=(sides.max() + 1,) * 2)
    generator_edges = np.delete(non_tree_edges, minimum_spanning_tree(dual).data.astype(int) - 1)

    def trace_to_root(vertex: int) -> list[int]:
        path = [vertex]
        while path[-1] != root:
            path.append(parents[path[-1]])
        return path

    loops = []
    for start_path, end_path in (map(trace_to_root, edge) for edge in edges[generator_edges]):
        common_count = len(set(start_path) & set(end_path))
        loops.append(start_path[: len(start_path) - common_count + 1] + end_path[: len(end_path) - common_count][::-1])

    def compute_cost(loop: list[int]) -> int:
        return len(loop) * (1 if len(loop) < THIN_LOOP_LENGTH or _encloses_tunnel(volume, vertices[loop]) else CUT_COST)

    return list(map(np.array, sorted(loops, key=compute_cost)))
