"""Untextured rendering of meshes and fields, and image previews with the background removed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import trimesh
from PIL import Image, ImageFilter
from torch.nn.functional import normalize

from h3dnet.fields.sdf import Sdf, sample_sdf
from h3dnet.geometry.arrays import Array, ImageArray, Indices
from h3dnet.geometry.box import Box
from h3dnet.geometry.cameras import Cameras, angles_to_directions, make_pixel_grid
from h3dnet.geometry.surface import Surface, SurfacePoints
from h3dnet.rendering.tracer import intersect_box, sphere_trace

CLAY_COLOUR = np.array([0.86, 0.82, 0.76])
KEY_LIGHT = np.array([-0.42, -0.5, -0.76])  # In camera axes: from the upper left.
PREVIEW_SIZE, PREVIEW_BLUR, PREVIEW_FADE = 400, 16, 0.5


class Fragments(NamedTuple):
    """The row-major indices of the pixels that a surface covers in one view, and the surface point at each."""

    pixels: Indices
    points: SurfacePoints
    shape: tuple[int, int]

    def to_image(self, values: Array, background: float = 0.0) -> Array:
        """Return an image with `values` at the covered pixels and `background` elsewhere."""
        image = np.full((self.shape[0] * self.shape[1], *values.shape[1:]), background)
        image[self.pixels] = values
        return image.reshape(*self.shape, *values.shape[1:])


def raycast_mesh(surface: Surface, cameras: Cameras, view: int, shape: tuple[int, int]) -> Fragments:
    rays = cameras.generate_rays(view, make_pixel_grid(*shape).to(cameras.centres))
    return Fragments(*surface.cast_rays(rays.origins.cpu().numpy(), rays.directions.cpu().numpy()), shape)


def shade_normals(normals: Array) -> Array:
    """Return shaded `CLAY_COLOUR` for `normals` in camera axes."""
    return np.outer(0.16 + 0.62 * (normals @ KEY_LIGHT).clip(min=0) + 0.22 * np.abs(normals[:, 2]), CLAY_COLOUR)


def to_uint8(image: Array) -> ImageArray:
    return (255 * image.clip(0, 1)).round().astype(np.uint8)


def shade_fragments(surface: Surface, fragments: Fragments, cameras: Cameras, view: int) -> Array:
    """Return shaded `CLAY_COLOUR` at each covered pixel, independent of the triangle winding order."""
    rotation = cameras.rotations[view].cpu().numpy()
    normals = trimesh.unitize(fragments.points.interpolate_values(surface.normals)) @ rotation.T
    return shade_normals(normals * np.where(normals[:, 2:] > 0, -1, 1))


def draw_mesh(surface: Surface, cameras: Cameras, view: int, shape: tuple[int, int]) -> ImageArray:
    fragments = raycast_mesh(surface, cameras, view, shape)
    return to_uint8(fragments.to_image(shade_fragments(surface, fragments, cameras, view), background=1.0))


def tile_images(images: Sequence[ImageArray], columns: int) -> ImageArray:
    """Arrange equally sized `images` in a grid with `columns` columns, padded with white."""
    padded = [*images, *[np.full_like(images[0], 255)] * (-len(images) % columns)]
    return np.vstack([np.hstack(padded[start : start + columns]) for start in range(0, len(padded), columns)])


def draw_field(sdf: Sdf, box: Box, cameras: Cameras, view: int, shape: tuple[int, int]) -> ImageArray:
    """Render `sdf`, whose unit is mm, by sphere tracing."""
    rays = cameras.generate_rays(view, make_pixel_grid(*shape).to(cameras.centres))
    depths, hit = sphere_trace(sdf, rays, *intersect_box(rays, box), steps=48, tolerance=0.3)
    normals = normalize(sample_sdf(sdf, rays.get_points(depths)[hit]).gradients, dim=1) @ cameras.rotations[view].T
    image = np.ones((len(hit), 3))
    image[hit.cpu().numpy()] = shade_normals(normals.cpu().numpy())
    return to_uint8(image.reshape(*shape, 3))


def build_orbit_cameras(yaws_deg: Sequence[float], size: int, height_mm: float = 480) -> Cameras:
    """Return horizontal cameras at `yaws_deg` in the head frame, whose images span `height_mm`."""
    target, distance = np.array([0, 90 - height_mm / 4, 20]), 1000
    centres = target + distance * angles_to_directions(np.array(yaws_deg), np.zeros(len(yaws_deg)))
    return Cameras.from_look_at(centres, target, size * distance / height_mm, size)


def make_preview(image: ImageArray, mask: ImageArray | None = None) -> ImageArray:
    """Return a thumbnail that is blank outside `mask`, or blurred for anonymity if `mask` is None."""
    scale = PREVIEW_SIZE / max(image.shape)
    size = max(round(scale * image.shape[1]), 1), max(round(scale * image.shape[0]), 1)
    thumbnail = Image.fromarray(image).resize(size, Image.Resampling.LANCZOS, reducing_gap=2)
    blank = Image.new("RGB", size, "lightblue")
    if mask is None:
        return np.array(Image.blend(thumbnail.filter(ImageFilter.GaussianBlur(PREVIEW_BLUR)), blank, PREVIEW_FADE))
    return np.array(Image.composite(thumbnail, blank, Image.fromarray(mask).resize(size)))
