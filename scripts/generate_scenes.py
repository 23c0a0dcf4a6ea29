"""Generate scenes of held-out subjects from anny's face model, independent of ICT-FaceKit and of every prior.

    python scripts/generate_scenes.py OUT --people 12 --views 32

The images simulate specular highlights, about 1 pixel of blur, low-contrast texture and hard shadows. Between views
the head moves by about 1 mm, and its expression varies slightly.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import fast_simplification
import numpy as np
import torch
from scipy.spatial.distance import cdist
from tqdm import tqdm

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.box import Box
from h3dnet.geometry.surface import Surface, SurfacePoints
from h3dnet.geometry.transforms import sample_perturbation, transform_points
from h3dnet.predictors.detection import find_faces
from h3dnet.rendering.images import build_orbit_cameras, draw_mesh
from h3dnet.runs.files import remove_path
from h3dnet.synthetic.bodies import Bodies, sample_bodies
from h3dnet.synthetic.colouring import build_albedo
from h3dnet.synthetic.facekit import LANDMARKS
from h3dnet.synthetic.hair import Hair, Skull, SmoothNoise, compute_scalp_mask
from h3dnet.synthetic.outfit import Outfit
from h3dnet.synthetic.population import Skin, Subject, subdivide_surface
from h3dnet.synthetic.renderer import Albedo, Lighting, MeshRenderer
from h3dnet.workflows.synthesize import RenderSettings, render_scene

SCAN_TRIANGLE_COUNT = 70_000
BLUR_PIXELS, ALBEDO_NOISE_STRENGTH, HEAD_MOTION_MM, EXPRESSION_SIGMA_MM = 0.9, 0.6, 1.0, 0.3
EXPRESSION_LANDMARKS = [19, 24, 48, 54, 57]
"""Indices into the 68 landmarks: the brows, the mouth corners and the lower lip."""
BROW_EYE_LIP_POINTS = [
    70, 63, 105, 66, 107, 336, 296, 334, 293, 300, 33, 160, 158, 133, 153, 144, 362, 385, 387, 263, 373, 380,
    61, 39, 37, 0, 267, 269, 291, 405, 314, 17, 84, 181, 78, 82, 13, 312, 308,
]  # fmt: skip
DETECTOR_INDICES = dict(zip([*range(17, 27), *range(36, 65)], BROW_EYE_LIP_POINTS, strict=True))
"""Maps landmark indices to face detector point indices."""
DETECTOR_INDICES |= {8: 152, 27: 168, 30: 4, 33: 2}  # The chin and the nose.
IMAGE_SIZE = 512
SHAPE_NOISE_MM = 1.2
FACE_INTERIOR = Box((-44, -52, 45), (44, 60, 150))


class SolidSkin(Skin):
    """A skin SDF that fills anny's mouth and eye cavities, starting 1 mm behind the front surface."""

    def __call__(self, points: Array) -> tuple[Array, Array]:
        distances, _ = super().__call__(points)
        interior_indices = np.flatnonzero(FACE_INTERIOR.compute_inner_distance(torch.from_numpy(points)) > 0)
        front_z_samples = np.zeros((3, len(interior_indices)))
        for front_z, y_offset in zip(front_z_samples, (-2, 0, 2), strict=True):
            hit_indices, hits = self.head.cast_rays(
                points[interior_indices] * [1, 1, 0] + [0, y_offset, 300], np.array([0, 0, -1.0])
            )
            front_z[hit_indices] = hits.interpolate_values(self.head.vertices)[:, 2]
        # The median rejects a ray that passes between the lips.
        distances[interior_indices] = np.minimum(
            distances[interior_indices], points[interior_indices, 2] - np.median(front_z_samples, axis=0) + 1
        )
        return distances, points


def build_subject(bodies: Bodies, index: int, rng: np.random.Generator) -> Subject:
    vertices = bodies.vertices[index]
    # anny's default faces have low variance, so add a smooth random displacement.
    vertices = vertices + SHAPE_NOISE_MM * np.column_stack(
        [SmoothNoise.from_rng(rng, (30, 30, 30))(vertices) for _ in range(3)]
    )
    surface = subdivide_surface(Surface(vertices, bodies.faces))
    hair = Hair(Skull(vertices[compute_scalp_mask(vertices)]), rng)
    return Subject(SolidSkin(surface, surface), hair, Outfit(rng), np.zeros(0), np.zeros(0))


def locate_landmarks(bodies: Bodies) -> SurfacePoints:
    """Locate the 68 landmarks on a rendering of anny's mean face. Only those in DETECTOR_INDICES are valid."""
    mean_surface = subdivide_surface(Surface(bodies.vertices.mean(axis=0), bodies.faces))
    camera = build_orbit_cameras([0.0], IMAGE_SIZE, 320)
    image = draw_mesh(mean_surface, camera, 0, (IMAGE_SIZE, IMAGE_SIZE))
    point_indices = [DETECTOR_INDICES.get(index, 0) for index in range(68)]
    pixels = torch.from_numpy(find_faces(image)[0].points[point_indices, :2])
    nearest = np.full((68, 3), -np.inf)
    for y_offset in (0, -2, 2):  # A single ray may pass between the lips or the eyelids.
        hit_indices, hits = mean_surface.cast_rays(
            *(tensor.numpy() for tensor in camera.generate_rays(0, pixels + torch.tensor([0, y_offset])))
        )
        is_nearer = (points := hits.interpolate_values(mean_surface.vertices))[:, 2] > nearest[hit_indices, 2] + 2
        nearest[hit_indices[is_nearer]] = points[is_nearer]
    return mean_surface.locate_points(nearest)


def generate_renderers(
    surface: Surface, albedo: Albedo, landmarks: Array, rng: np.random.Generator
) -> Iterator[MeshRenderer]:
    lighting = replace(Lighting.from_rng(rng), ambient=rng.uniform(0.1, 0.3), specular=rng.uniform(0.08, 0.2))
    lighting = replace(lighting, shadows=True, blur_pixels=BLUR_PIXELS)
    expression_weights = np.exp(-cdist(surface.vertices, landmarks[EXPRESSION_LANDMARKS], "sqeuclidean") / (2 * 14**2))
    while True:
        deformed = surface.vertices + expression_weights @ rng.normal(
            0, EXPRESSION_SIGMA_MM, (len(EXPRESSION_LANDMARKS), 3)
        )
        transformed = transform_points(sample_perturbation(rng, 0.15, HEAD_MOTION_MM / np.sqrt(3)), deformed)
        yield MeshRenderer(Surface(transformed, surface.faces), albedo, lighting)


def generate_scenes(output_directory: Path, subject_count: int, view_count: int) -> None:
    bodies = sample_bodies(64, np.random.default_rng(1))
    landmark_locations = locate_landmarks(bodies)
    for index in tqdm(range(subject_count), "Generating scenes", disable=None):
        if (output_directory / str(index)).exists():
            continue
        rng = np.random.default_rng([1, index])
        subject = build_subject(bodies, index, rng)
        mesh = subject.build_mesh(1.5)
        surface = Surface(*fast_simplification.simplify(mesh.vertices, mesh.faces, target_count=SCAN_TRIANGLE_COUNT))
        landmarks = landmark_locations.interpolate_values(subject.skin.head.vertices)
        albedo = build_albedo(subject, surface.vertices, landmarks, rng, ALBEDO_NOISE_STRENGTH)
        renderers = generate_renderers(surface, albedo, landmarks, rng)
        remove_path(temporary_directory := output_directory / ".partial")
        render_scene(
            surface,
            {name: landmarks[landmark_index] for name, landmark_index in LANDMARKS.items()},
            renderers,
            temporary_directory,
            RenderSettings(view_count, IMAGE_SIZE, index),
        )
        temporary_directory.rename(output_directory / str(index))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--people", type=int, default=12, choices=range(1, 65), metavar="1..64")
    parser.add_argument("--views", type=int, default=32)
    options = parser.parse_args()
    generate_scenes(options.out, options.people, options.views)
