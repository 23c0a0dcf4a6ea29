"""A supersampled renderer of portrait meshes under random lighting, with per-pixel labels."""

from typing import NamedTuple

import numpy as np
import torch
import trimesh
from torch import Tensor
from torch.nn.functional import avg_pool2d

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras
from h3dnet.synthetic.portraits import kernels
from h3dnet.synthetic.portraits.materials import sample_log_uniform
from h3dnet.synthetic.portraits.meshes import PortraitMesh

SUPERSAMPLING, STRAND_WIDTH_MM = 2, 0.7
SHADOW_CENTRE, SHADOW_SPAN_MM = (0.0, -90.0, 0.0), 720.0
AMBIENT_MAP_SIZE, SHADOW_MAP_SIZE = 160, 400


class Render(NamedTuple):
    radiance: Tensor  # Shape (3, size, size): linear RGB, premultiplied by coverage.
    parts: Tensor  # One Part per subpixel.
    canonical: Tensor  # Shape (subpixel row, subpixel column, 3), as is `normals`, which is in the head frame.
    normals: Tensor


class PortraitRenderer:
    def __init__(self, mesh: PortraitMesh, rng: np.random.Generator) -> None:
        self._mesh = PortraitMesh._make(map(torch.from_numpy, mesh))
        self._noise = torch.from_numpy(1.6 * rng.standard_normal((*[kernels.NOISE_SIZE] * 3, 4), np.float32))
        directions = (
            trimesh.creation.icosahedron().vertices @ trimesh.transformations.euler_matrix(*rng.random(3))[:3, :3]
        )
        self._ambient_directions = torch.tensor(trimesh.unitize(directions)).float()
        visibility = [self._compute_visibility(direction, AMBIENT_MAP_SIZE, 2.5) for direction in directions]
        cosines = (torch.as_tensor(self._mesh.normals) @ self._ambient_directions.T + 0.2).relu()
        self._ambient_transfer = (
            (0.2 + 0.8 * torch.stack(visibility, 1)) * cosines / cosines.sum(1, True).clamp(min=0.1)
        )

    def render_view(self, camera: Cameras, size: int, materials: Array, rng: np.random.Generator) -> Render:
        mesh, subpixel_count = self._mesh, SUPERSAMPLING * size
        camera = camera.scale_intrinsics(SUPERSAMPLING).to(torch.device("cpu"), torch.float32)
        pixels, depths = camera.project_points(torch.as_tensor(mesh.positions))
        screen = torch.cat([pixels[0], depths.T], dim=1)
        line_width = max(round(STRAND_WIDTH_MM * float(camera.focals / camera.centres.norm())), 1)
        indices = self._rasterise(screen, subpixel_count, line_width)[1]

        lights, ambient = _sample_lights(trimesh.unitize(camera.centres[0].numpy()), self._ambient_directions, rng)
        key_shadow = self._compute_visibility(lights[0, :3], SHADOW_MAP_SIZE, sample_log_uniform(rng, 1, 9))
        occlusion = self._ambient_transfer.sum(dim=1)
        shadows = torch.stack([key_shadow, occlusion, occlusion], dim=1)
        outputs, parts = torch.zeros(3, *indices.shape, 3), torch.zeros_like(indices)
        kernels.shade_pixels(
            indices.numel(), indices, screen, mesh.primitives, mesh.materials, mesh.positions, mesh.normals,
            mesh.canonical, mesh.tints, self._ambient_transfer @ ambient, shadows, torch.from_numpy(materials),
            self._noise, torch.from_numpy(lights).float(), camera.centres[0].tolist(), outputs, parts,
        )  # fmt: skip
        radiance = avg_pool2d(outputs[:1].permute(0, 3, 1, 2), SUPERSAMPLING)[0].nan_to_num().clamp(min=0)
        return Render(radiance, parts, outputs[1], outputs[2])

    def _rasterise(self, screen: Tensor, size: int, line_width: int) -> tuple[Tensor, Tensor]:
        mesh, depths = self._mesh, torch.full((size, size), 1e9)
        indices = torch.full((size, size), -1, dtype=torch.int32)
        arguments = screen, mesh.opacities, mesh.primitives, line_width, depths, indices
        kernels.rasterise_primitives(len(mesh.primitives), *arguments)
        return depths, indices

    def _compute_visibility(self, direction: Array, size: int, radius: float) -> Tensor:
        """Return each vertex's visibility from the distant light in `direction`, by an orthographic shadow map."""
        rotation = Cameras.from_look_at(np.array([direction], float), np.zeros(3), 1.0, size).rotations[0].float()
        positions, normals = torch.as_tensor(self._mesh.positions), torch.as_tensor(self._mesh.normals)
        linear = rotation.T * torch.tensor([size / SHADOW_SPAN_MM, size / SHADOW_SPAN_MM, 1])
        screen = torch.addmm(
            torch.tensor([size / 2, size / 2, 5e3]) - torch.tensor(SHADOW_CENTRE) @ linear, positions, linear
        )
        depths, visibility = self._rasterise(screen, size, 1)[0], torch.empty(len(screen))
        receivers = screen.addmm(normals, linear, alpha=SHADOW_SPAN_MM / size)  # The offset prevents self-shadowing.
        kernels.compute_visibility(len(screen), receivers, depths, radius, visibility)
        return visibility


def _sample_lights(to_camera: Array, ambient_directions: Tensor, rng: np.random.Generator) -> tuple[Array, Tensor]:
    """Return the direction and colour of the key, fill and rim lights, and the ambient colour per direction."""
    key = rng.choice([1.0, 0.0, -1.0], p=[0.7, 0.22, 0.08]) * to_camera + rng.normal([0, 0.45, 0], [0.55, 0.35, 0.55])
    directions = trimesh.unitize([key, to_camera + rng.normal(0, 0.45, 3), rng.normal([0, 0.4, 0], 0.5) - to_camera])
    ambient, key_strength, fill = rng.dirichlet([1.5, 2.0, 1.0]) * 1.2
    strengths = np.array([key_strength, fill, (rng.random() < 0.25) * rng.exponential(0.8)])
    colours = strengths[:, None] * np.exp(rng.normal(0, 0.1, (3, 1)) * [1, 0, -1.4] + rng.normal(0, 0.025, (3, 3)))
    sky = (0.5 * ambient_directions[:, 1:2] + torch.from_numpy(rng.normal(0, 0.4, (len(ambient_directions), 1)))).exp()
    tint = torch.from_numpy(np.exp(rng.normal(0, 0.08) * np.array([1, 0, -1.4])))
    return np.c_[directions, colours], (ambient * tint * sky / sky.mean()).float()
