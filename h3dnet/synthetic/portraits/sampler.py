"""Random portraits of random people, with the labels that the dense predictor learns."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from h3dnet.geometry.arrays import ImageArray
from h3dnet.geometry.cameras import Cameras, angles_to_directions
from h3dnet.geometry.parts import Part
from h3dnet.io.images import FILL_COLOUR
from h3dnet.predictors.decoder import GEOMETRY_STRIDE, IMAGE_SIZE, PART_STRIDE
from h3dnet.synthetic.portraits import accessories
from h3dnet.synthetic.portraits.faces import FaceModel
from h3dnet.synthetic.portraits.grooming import Groomer
from h3dnet.synthetic.portraits.imaging import develop_image, sample_background
from h3dnet.synthetic.portraits.materials import Material, sample_log_uniform, sample_materials
from h3dnet.synthetic.portraits.meshes import PortraitMesh, merge_meshes
from h3dnet.synthetic.portraits.renderer import SUPERSAMPLING, PortraitRenderer, Render

PROBABILITIES = {
    "clothes": 0.92, "hat": 0.12, "headscarf": 0.03, "beard": 0.3, "spectacles": 0.27, "hand": 0.08, "bust": 0.04,
    "bystander": 0.1, "cropped": 0.4,
}  # fmt: skip
OCCLUDER_DILATION = 2  # In subpixels. Without it, wire frames are narrower than a label's pixel.


class Portrait(NamedTuple):
    image: ImageArray
    parts: Tensor  # Shape (Part, row, column) at PART_STRIDE: the fraction of each pixel that shows each part.
    geometry: Tensor  # Shape (6, row, column) at GEOMETRY_STRIDE: canonical coordinates and camera-frame normals.
    camera: Cameras


def sample_portraits(model: FaceModel, count: int, rng: np.random.Generator) -> Iterator[Portrait]:
    """Yield `count` portraits of one random person, each with its own camera, colours, lighting and background."""
    flags = {name: rng.random() < probability for name, probability in PROBABILITIES.items()}
    renderer, previous = PortraitRenderer(_build_person(model, flags, rng), rng), None
    for _ in range(count):
        camera, materials = _sample_camera(rng), sample_materials(rng, allows_statue=not flags["spectacles"])
        render = renderer.render_view(camera, IMAGE_SIZE, materials, rng)
        subject_colours = materials[[Material.SKIN, Material.HAIR, Material.SHIRT], 1:4]
        background = torch.from_numpy(sample_background(IMAGE_SIZE, subject_colours, rng)).permute(2, 0, 1)
        if previous and rng.random() < PROBABILITIES["bystander"]:
            background = _composite(
                previous, background, int(rng.choice([-1, 1]) * rng.uniform(0.35, 0.55) * IMAGE_SIZE)
            )
        shadow = _get_coverage(render).roll(rng.integers(-25, 25, 2).tolist(), (1, 2))
        for _ in range(2):
            shadow = avg_pool2d(avg_pool2d(shadow, (1, 15), 1, (0, 7)), (15, 1), 1, (7, 0))
        background = background * (1 - (rng.random() < 0.25) * rng.uniform(0.1, 0.7) * shadow)
        image, parts = develop_image(_composite(render, background).permute(1, 2, 0).numpy(), rng), render.parts.clone()
        if rng.random() < PROBABILITIES["cropped"]:
            is_outside = _sample_frame(rng)
            image[is_outside], parts[is_outside.repeat(SUPERSAMPLING, 0).repeat(SUPERSAMPLING, 1)] = FILL_COLOUR, 0
        previous = render
        yield Portrait(image, _count_parts(parts), _sample_geometry(render, camera), camera)


def _build_person(model: FaceModel, flags: dict[str, bool], rng: np.random.Generator) -> PortraitMesh:
    person = model.sample_person(rng)
    groomer, vertices = Groomer(model, person, rng), person.head.vertices
    meshes = [*person.meshes, *groomer.build_brows()]
    if flags["headscarf"]:
        meshes.append(accessories.build_headscarf(person, model.neutral[: len(vertices)], rng))
    else:
        hat, edge = accessories.build_hat(person, rng) if flags["hat"] else ([], None)
        meshes += [*hat, *groomer.build_hair(edge), *(groomer.build_beard() if flags["beard"] else ())]
    if flags["clothes"]:
        meshes += accessories.build_clothes(person, rng)
    if flags["spectacles"]:
        half_width_mm = person.skull.compute_radii(np.array([[1.0, 0, 0]]))[0] + 2
        meshes += accessories.build_spectacles(vertices[model.landmarks], half_width_mm, rng)
    if flags["hand"]:
        meshes.append(accessories.build_hand(rng))
    mesh = merge_meshes(meshes)
    if flags["bust"]:  # A sculpture, a mannequin or a scan ends below the neck.
        depths = mesh.positions[:, 1] - rng.uniform(-220, -110) - rng.uniform(0, 1) * np.abs(mesh.positions[:, 0])
        mesh = mesh._replace(opacities=np.minimum(mesh.opacities, depths).astype(np.float32))
    return mesh


def _sample_camera(rng: np.random.Generator) -> Cameras:
    yaws = rng.normal(0, 40), rng.choice([-1, 1]) * rng.normal(85, 17), rng.uniform(-180, 180)
    yaw = rng.choice(yaws, p=[0.53, 0.27, 0.2])
    pitch = rng.normal(0, 13) if rng.random() < 0.8 else rng.uniform(-55, 65)
    span_mm = sample_log_uniform(rng, *((250, 620) if rng.random() < 0.9 else (620, 1400)))
    target = np.array([0, 10 - 0.06 * span_mm, 25]) + rng.normal(0, span_mm * (0.05 if rng.random() < 0.8 else 0.13), 3)
    distance = max(sample_log_uniform(rng, 300, 2500), 0.8 * span_mm)
    centre = target + distance * angles_to_directions(np.array([yaw]), np.array([pitch]))
    camera = Cameras.from_look_at(centre, target, IMAGE_SIZE * distance / span_mm, IMAGE_SIZE)
    roll = Rotation.from_euler("z", rng.normal(0, 7 if rng.random() < 0.85 else 25), degrees=True).as_matrix()
    return replace(camera, rotations=torch.from_numpy(roll) @ camera.rotations)


def _sample_frame(rng: np.random.Generator) -> np.ndarray:
    """Return the mask of the pixels outside a random, slightly rotated image frame."""
    y, x = np.indices((IMAGE_SIZE, IMAGE_SIZE)) / IMAGE_SIZE - 0.5
    angle, limits = rng.normal(0, 0.06), np.where(rng.random(4) < 0.5, rng.uniform(0.22, 0.5, 4), 1)
    x, y = x + angle * y, y - angle * x
    return (x < -limits[0]) | (x > limits[1]) | (y < -limits[2]) | (y > limits[3])


def _get_coverage(render: Render) -> Tensor:
    return avg_pool2d((render.parts > 0).float()[None], SUPERSAMPLING)


def _composite(render: Render, background: Tensor, shift: int = 0) -> Tensor:
    """Return `render` over `background`, shifted right by `shift` pixels."""
    is_inside = (torch.arange(IMAGE_SIZE) - shift - (IMAGE_SIZE - 1) / 2).abs() < IMAGE_SIZE / 2
    radiance, coverage = (layer.roll(shift, 2) * is_inside for layer in (render.radiance, _get_coverage(render)))
    return radiance + (1 - coverage) * background


def _count_parts(parts: Tensor) -> Tensor:
    if (is_occluder := parts == Part.OCCLUDER).any():
        dilated = max_pool2d(is_occluder.float()[None], 2 * OCCLUDER_DILATION + 1, 1, OCCLUDER_DILATION)[0]
        parts = parts.masked_fill(dilated > 0, Part.OCCLUDER)
    stride, size = SUPERSAMPLING * PART_STRIDE, IMAGE_SIZE // PART_STRIDE
    cells = torch.arange(len(parts)) // stride
    counts = ((parts * size + cells[:, None]) * size + cells).flatten().bincount(minlength=len(Part) * size**2)
    return counts.view(len(Part), size, size) / stride**2


def _sample_geometry(render: Render, camera: Cameras) -> Tensor:
    """Average the four subpixels at the centre of each cell. A cell is NaN unless all four show the subject."""
    stride = SUPERSAMPLING * GEOMETRY_STRIDE
    centres = (torch.arange(len(render.parts)) % stride - (stride - 1) / 2).abs() < 1
    parts, canonical, normals = (
        values[centres][:, centres] for values in (render.parts, render.canonical, render.normals)
    )
    values = torch.cat([canonical, normals @ camera.rotations[0].T.float()], dim=-1)
    values[(parts == Part.BACKGROUND) | (parts == Part.OCCLUDER)] = torch.nan
    return avg_pool2d(values.permute(2, 0, 1), 2)
