"""Training examples: random renders of a subject and samples of its ground-truth surface."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import trimesh
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import interpolate

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras, angles_to_directions
from h3dnet.geometry.head_frame import FLOOR_MM
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import fit_similarity, sample_perturbation, transform_points
from h3dnet.io.scene import Scene
from h3dnet.methods.pixel2mesh.crops import CENTRE, FRAME_FROM_OBJECT, Crops, crop_views
from h3dnet.methods.pixel2mesh.shapes import compute_face_proximity
from h3dnet.runs.tensor_files import read_tensors, write_tensors
from h3dnet.synthetic.colouring import build_albedo, sample_skin_noise
from h3dnet.synthetic.population import Population
from h3dnet.synthetic.renderer import Albedo, Lighting, MeshRenderer, build_mesh_albedo, build_vertex_albedo

IMAGE_SIZE, CELL_MM = 208, 4.0
VIEW_COUNT = 7  # The first three approximate view set V3, frontal view first; the others have uniform yaw.
BUST_PROBABILITY, UNTEXTURED_PROBABILITY = 0.25, 0.2
FACE_DENSITY, FACE_WEIGHT = 4.0, 3.0
POSE_JITTER = (2.5, 2.0, 0.015)  # Perturbation of the head frame: degrees, mm and relative scale.


class Example(NamedTuple):
    crops: Crops
    target: Float[Tensor, "n 7"]  # Shuffled rows of point, normal and weight.

    def select_views(self, view_indices: list[int]) -> "Example":
        return Example(Crops(self.crops.pixels[view_indices], self.crops.cameras[view_indices]), self.target)

    def to_tensors(self) -> list[Tensor]:
        pixels, cameras = self.crops
        return [pixels, cameras.intrinsics, cameras.rotations, cameras.centres, self.target]

    @classmethod
    def from_tensors(cls, *tensors: Tensor) -> "Example":
        return cls(Crops(tensors[0], Cameras(*tensors[1:4])), tensors[4])

    def to_file(self, path: Path) -> None:
        tensors = {str(index): tensor for index, tensor in enumerate(self.to_tensors())}
        write_tensors(path, tensors, {"format": "example"})

    @classmethod
    def from_file(cls, path: Path) -> "Example":
        tensors, _ = read_tensors(path, "example")
        return cls.from_tensors(*(tensors[key] for key in sorted(tensors)))


def build_head_example(population: Population, index: int, point_count: int, rng: np.random.Generator) -> Example:
    subject, facekit = population[index], population.facekit
    mesh = subject.build_mesh(CELL_MM, rng.uniform(-190, -115) if rng.random() < BUST_PROBABILITY else FLOOR_MM)
    landmarks, is_textured = subject.skin.head.vertices[facekit.landmarks], rng.random() > UNTEXTURED_PROBABILITY
    albedo = build_albedo(subject, mesh.vertices, landmarks, rng) if is_textured else _sample_plain_albedo(mesh, rng)
    # As in head pose estimation, a similarity aligns the subject's landmarks with those of the mean face.
    head_from_subject = fit_similarity(landmarks[17:], facekit.neutral[facekit.landmarks][17:])
    surface = Surface(transform_points(head_from_subject, mesh.vertices), mesh.faces)
    return _render_example(surface, albedo, compute_face_proximity(surface.vertices), point_count, rng)


def build_object_example(mesh: trimesh.Trimesh, point_count: int, rng: np.random.Generator) -> Example:
    """Centre `mesh` and scale its longest side to one unit, without rotation, then render it."""
    vertices = (mesh.vertices - mesh.bounds.mean(axis=0)) / mesh.extents.max()
    surface = Surface(transform_points(FRAME_FROM_OBJECT, vertices), mesh.faces)
    albedo = build_mesh_albedo(mesh) or _sample_plain_albedo(mesh, rng)
    return _render_example(surface, albedo, np.zeros(len(vertices)), point_count, rng)


def _sample_plain_albedo(mesh: trimesh.Trimesh, rng: np.random.Generator) -> Albedo:
    return build_vertex_albedo(rng.uniform(0.2, 0.8) * rng.uniform(0.7, 1, 3) * sample_skin_noise(mesh.vertices, rng))


def _render_example(
    surface: Surface, albedo: Albedo, importance: Array, count: int, rng: np.random.Generator
) -> Example:
    """Render all views and sample `count` points, with density and weight increasing with per-vertex `importance`."""
    yaws, views = np.r_[rng.normal([0, -45, 45], 7), rng.uniform(-180, 180, VIEW_COUNT - 3)], range(VIEW_COUNT)
    look_at, distance = CENTRE + rng.normal([0, 10, 0], [8, 20, 8]), np.exp(rng.uniform(np.log(450), np.log(1800)))
    centres = look_at + distance * angles_to_directions(yaws, rng.normal(0, 9, VIEW_COUNT))
    cameras = Cameras.from_look_at(centres, look_at, IMAGE_SIZE * distance / rng.uniform(350, 520), IMAGE_SIZE)
    renderer = MeshRenderer(surface, albedo, Lighting.from_rng(rng))
    images, masks = zip(*(renderer.render_view(cameras, view, IMAGE_SIZE, rng) for view in views), strict=True)
    densities = surface.areas * (1 + (FACE_DENSITY - 1) * importance[surface.faces[:, 0]])
    samples = surface.sample_points(count, rng, densities)
    weights = (1 + (FACE_WEIGHT**2 - 1) * samples.interpolate_values(importance)) / FACE_WEIGHT
    normals = trimesh.unitize(samples.interpolate_values(surface.normals))
    rows = np.c_[samples.interpolate_values(surface.vertices), normals, weights]
    return Example(crop_views(Scene(images, masks, cameras, views), np.eye(4)), torch.tensor(rows).float())


def sample_view_indices(rng: np.random.Generator) -> list[int]:
    """Return view set V1, view set V3, or one view of V3 with one to four random views."""
    extra_views = rng.permutation(VIEW_COUNT)[: rng.integers(1, 5)].tolist()
    return [[0], [0, 1, 2], sorted({int(rng.integers(3)), *extra_views})][rng.choice(3, p=[0.25, 0.45, 0.3])]


def augment_example(example: Example, point_count: int, rng: np.random.Generator) -> Example:
    """Apply colour jitter, a random background, a random horizontal flip and pose jitter."""
    target = example.target.roll(int(rng.integers(len(example.target))), 0)[:point_count]
    pixels, cameras = example.crops.pixels.float(), example.crops.cameras
    noise = torch.tensor(rng.uniform(0, 255, (len(pixels), 3, *[rng.integers(1, 12)] * 2))).float()
    background = interpolate(noise, pixels.shape[2:], mode=str(rng.choice(["nearest", "bilinear"])))
    gain = torch.tensor(np.exp(rng.normal(0, 0.2) + rng.normal(0, 0.05, (3, 1, 1)))).float()
    pixels[:, :3] = torch.lerp(background * pixels[:, 4:5] / 255, gain * pixels[:, :3], pixels[:, 3:4] / 255)
    if rng.random() < 0.5:
        flip = target.new_tensor([-1, 1, 1])
        cameras = Cameras(cameras.intrinsics, flip[:, None] * cameras.rotations * flip, cameras.centres * flip)
        pixels, target = pixels.flip(3), target * target.new_tensor([-1, 1, 1, -1, 1, 1, 1])
    jitter = sample_perturbation(rng, *POSE_JITTER)
    linear, translation = target.new_tensor(jitter[:3, :3].T), target.new_tensor(jitter[:3, 3])
    columns = [target[:, :3] @ linear + translation, target[:, 3:6] @ linear / linear[0].norm(), target[:, 6:]]
    return Example(Crops(pixels.clamp(max=255), cameras.apply_transform(jitter)), torch.cat(columns, dim=1))
