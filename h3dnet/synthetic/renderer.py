"""Mesh rendering with Blinn-Phong shading, shadows, blur and sensor noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.ndimage
import trimesh

from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.surface import Surface, SurfacePoints
from h3dnet.io.cues import DEPTH, NORMAL
from h3dnet.rendering.images import raycast_mesh, to_uint8

Albedo = Callable[[SurfacePoints], Array]  # Returns linear RGB at surface points.

GAMMA = 2.2
SPECULAR_EXPONENT, EXPOSURE_JITTER, NOISE_SIGMA = 24, 0.1, 0.004


@dataclass(frozen=True)
class Lighting:
    # The direction in camera coordinates and the intensity of every light.
    lights: tuple[tuple[float, float, float, float], ...] = ((-0.45, -0.45, -0.77, 0.55), (0.55, -0.15, -0.82, 0.3))
    ambient: float = 0.3
    specular: float = 0.04
    shadows: bool = True
    blur_pixels: float = 0.5
    axes: Array | None = None  # For world-fixed lights, the camera rotation that their directions refer to.

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> "Lighting":
        directions = trimesh.unitize(rng.normal([0, -0.3, -1], [0.6, 0.4, 0.2], (2, 3)))
        lights = tuple(map(tuple, np.c_[directions, rng.uniform([0.3, 0], [0.8, 0.4])].tolist()))
        return cls(lights, rng.uniform(0.1, 0.5), rng.uniform(0, 0.15), rng.random() < 0.3, rng.uniform(0.3, 0.6))


def build_vertex_albedo(colours: Array) -> Albedo:
    return lambda samples: samples.interpolate_values(colours)


def build_mesh_albedo(mesh: trimesh.Trimesh) -> Albedo | None:
    """Build the albedo from the texture or vertex colours of `mesh`. Return None if it has neither."""
    visual = mesh.visual
    if isinstance(visual, trimesh.visual.ColorVisuals):
        return build_vertex_albedo((visual.vertex_colors[:, :3] / 255) ** GAMMA) if visual.defined else None
    if not isinstance(visual, trimesh.visual.TextureVisuals) or visual.uv is None:
        return None
    texture = getattr(visual.material, "image", None) or getattr(visual.material, "baseColorTexture", None)
    # trimesh substitutes a 2 x 2 placeholder for a missing texture file.
    if texture is None or max(texture.size) <= 2:
        return None
    uv, sample_texture = np.asarray(visual.uv), trimesh.visual.uv_to_interpolated_color
    return lambda samples: (sample_texture(samples.interpolate_values(uv), texture)[:, :3] / 255) ** GAMMA


def render_cues(surface: Surface, cameras: Cameras, view: int, shape: tuple[int, int]) -> dict[str, Array]:
    """Return the smooth normal map and the depth map, in world units, of one view. Back faces are NaN."""
    fragments, rotation = raycast_mesh(surface, cameras, view, shape), cameras.rotations[view].numpy()
    offsets = fragments.points.interpolate_values(surface.vertices) - (centre := cameras.centres[view].numpy())
    winding = np.sign(np.linalg.det((surface.vertices - surface.vertices.mean(axis=0))[surface.faces]).sum()) or 1
    normals = winding * trimesh.unitize(fragments.points.interpolate_values(surface.normals))
    is_back_face = winding * np.linalg.det(surface.vertices[fragments.points.corners] - centre) > 0
    normals[is_back_face] = offsets[is_back_face] = np.nan  # The inside of an open scan is not part of the head.
    values = {NORMAL: normals @ rotation.T * [1, -1, -1], DEPTH: offsets @ rotation[2:].T}
    return {name: fragments.to_image(values[name], np.nan).astype(np.float32) for name in values}


@dataclass(frozen=True)
class MeshRenderer:
    """Renders a surface whose coordinates are in mm."""

    surface: Surface
    albedo: Albedo
    lighting: Lighting = Lighting()

    def render_view(
        self, cameras: Cameras, view: int, size: int, rng: np.random.Generator
    ) -> tuple[ImageArray, ImageArray]:
        """Return the image and its foreground mask, both `size` pixels square."""
        fragments = raycast_mesh(self.surface, cameras, view, (size, size))
        points = fragments.points.interpolate_values(self.surface.vertices)
        view_directions = trimesh.unitize(cameras.centres[view].numpy() - points)
        normals = trimesh.unitize(fragments.points.interpolate_values(self.surface.normals))
        normals *= np.where((normals * view_directions).sum(axis=1, keepdims=True) < -0.2, -1, 1)  # Flip back faces.
        diffuse, highlights = np.full(len(points), self.lighting.ambient), np.zeros(len(points))
        axes = cameras.rotations[view].numpy() if self.lighting.axes is None else self.lighting.axes
        for *direction, intensity in self.lighting.lights:
            light_direction = np.array(direction) @ axes
            irradiance = intensity * (normals @ light_direction).clip(min=0)
            if self.lighting.shadows:
                irradiance[self.surface.cast_rays(points + 0.5 * normals, light_direction)[0]] = 0
            diffuse += irradiance
            half_vectors = trimesh.unitize(light_direction + view_directions)
            highlights += irradiance * (normals * half_vectors).sum(axis=1).clip(min=0) ** SPECULAR_EXPONENT
        radiance = self.albedo(fragments.points) * diffuse[:, None] + self.lighting.specular * highlights[:, None]
        image = fragments.to_image(radiance.clip(min=0), background=0.45) * (1 + EXPOSURE_JITTER * rng.uniform(-1, 1))
        image = scipy.ndimage.gaussian_filter(image, self.lighting.blur_pixels, axes=(0, 1)) ** (1 / GAMMA)
        mask = fragments.to_image(np.ones(len(points)))
        return to_uint8(image + rng.normal(0, NOISE_SIGMA, image.shape)), to_uint8(mask)
