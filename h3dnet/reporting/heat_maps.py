"""Renderings of a scan, coloured by its distance from a mesh."""

from pathlib import Path

import matplotlib
import numpy as np

from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.landmarks import fit_head_frame
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import transform_points
from h3dnet.rendering.images import build_orbit_cameras, raycast_mesh, shade_fragments, tile_images, to_uint8

COLOUR_MAP = matplotlib.colormaps["viridis"]
YAWS_DEG, IMAGE_SIZE, HEIGHT_MM = (0.0, 70.0), 200, 340


class HeatMapRenderer:
    """Ray casts a scene's scan once, and renders a heat map for any number of results."""

    def __init__(self, scene: Path, scale_mm: float) -> None:
        scan, self._scale_mm = read_ground_truth(scene), scale_mm
        vertices = transform_points(fit_head_frame(scan.landmark_points), scan.mesh.vertices)
        self._scan = Surface(vertices, scan.mesh.faces)
        cameras = build_orbit_cameras(YAWS_DEG, IMAGE_SIZE, HEIGHT_MM)
        self._views = []
        for view in range(len(cameras)):
            fragments = raycast_mesh(self._scan, cameras, view, (IMAGE_SIZE, IMAGE_SIZE))
            self._views.append((fragments, 0.45 + 0.7 * shade_fragments(self._scan, fragments, cameras, view)[:, :1]))

    def draw_heat_map(self, distances: Array) -> ImageArray:
        if np.shape(distances) != (len(self._scan.vertices),):
            raise InputError("The scan's vertex count has changed since this run.")
        images = []
        for fragments, shading in self._views:
            colours = COLOUR_MAP(fragments.points.interpolate_values(distances) / self._scale_mm)[:, :3]
            images.append(to_uint8(fragments.to_image(colours * shading, 1.0)))
        return tile_images(images, len(images))
