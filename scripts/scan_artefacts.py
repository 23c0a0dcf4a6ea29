"""Simulation of raw scan artefacts on synthetic heads, for testing training on scans."""

import numpy as np
import trimesh

from h3dnet.geometry.transforms import sample_similarity

HOLE_COUNT, HOLE_RADII_MM, NOISE_MM = 6, (8.0, 25.0), 0.15
UNITS_PER_MM = (1.0, 0.1, 0.001)


def simulate_raw_scan(mesh: trimesh.Trimesh, rng: np.random.Generator) -> trimesh.Trimesh:
    """Return `mesh` (in the head frame) with an open base, holes, vertex noise, and a random pose and unit."""
    centres = mesh.triangles_center
    face_mask = centres[:, 1] > rng.uniform(-240, -130)
    for hole_centre in rng.choice(centres[face_mask], HOLE_COUNT):
        face_mask &= np.linalg.norm(centres - hole_centre, axis=1) > rng.uniform(*HOLE_RADII_MM)
    vertices = mesh.vertices + rng.normal(0, NOISE_MM, mesh.vertices.shape)
    scan = trimesh.Trimesh(vertices, mesh.faces[face_mask], process=False)
    scan.remove_unreferenced_vertices()
    units_per_mm = rng.choice(UNITS_PER_MM)
    return scan.apply_transform(sample_similarity(rng, 1000 * units_per_mm, units_per_mm))
