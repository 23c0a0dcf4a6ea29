"""Soft visibility of surface points, and the source views that are compared at each point."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from h3dnet.fitting.filters import PyramidLevel, sample_patches
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.arrays import smoothstep
from h3dnet.rendering.rasteriser import rasterise_points

GRAZING_COSINE, FRONTAL_COSINE = 0.15, 0.75
EDGE_MM = 4.0


class SourceViews(NamedTuple):
    """The source views of the hits that are visible in at least two views."""

    hits: Int[Tensor, " n"]
    views: Int[Tensor, "slot n"]
    weights: Float[Tensor, "slot n"]
    """From 0 (occluded or grazing) to 1 (fronto-parallel)."""
    pixels: Float[Tensor, "slot n 2"]
    pixel_jacobians: Float[Tensor, "slot n 2 3"]
    """In pixels per mm of point displacement."""

    def select_hits(self, indices: slice | Tensor) -> "SourceViews":
        return SourceViews(self.hits[indices], *(tensor[:, indices] for tensor in self[1:]))

    def take_first(self, count: int) -> "SourceViews":
        """Keep the first `count` views of each hit, which preserves their angular spread."""
        return SourceViews(self.hits, *(tensor[:count] for tensor in self[1:]))

    def take_best(self, count: int) -> "SourceViews":
        """Keep the `count` views with the highest weights for each hit, in descending order."""
        slots = self.weights.topk(min(count, len(self.weights)), dim=0).indices
        return SourceViews(self.hits, *(tensor[slots, torch.arange(len(self.hits)).to(slots)] for tensor in self[1:]))

    def project_axes(self, axes: Float[Tensor, "n 3 axis"]) -> Float[Tensor, "slot n 2 axis"]:
        x, y, z = self.pixel_jacobians[..., None].unbind(dim=3)
        return (x * axes[:, None, 0]).addcmul_(y, axes[:, None, 1]).addcmul_(z, axes[:, None, 2])

    def sample_images(
        self, images: PyramidLevel, axes: Float[Tensor, "n 3 3"], layout: Tensor
    ) -> Float[Tensor, "slot n sample"]:
        """Sample `images` at the `layout` offsets along each hit's `axes`. Views with zero weight yield zeros."""
        views = self.views.masked_fill(self.weights == 0, -1)
        return sample_patches(images, views, self.pixels, self.project_axes(axes), layout)

    def split_hits(self, size: int) -> Iterator["SourceViews"]:
        return (self.select_hits(slice(start, start + size)) for start in range(0, len(self.hits), size))


def compute_visibility(
    views: PosedViews, points: Tensor, normals: Tensor, spacing_mm: float, outside: tuple[Tensor, Tensor] | None = None
) -> Float[Tensor, "view n"]:
    """Return visibility in [0, 1]. `points` are also the occluders: they must cover the surface at `spacing_mm`."""
    outside_mask, outside_frame = outside or views.compute_mask_distances(points)
    centres = views.cameras.centres
    cosines = (centres @ normals.T - (points * normals).sum(dim=1)) / torch.cdist(centres, points)
    # On a slanted surface, neighbours within the same cells are closer to the camera than the point itself.
    slant = (1 - cosines.square()).clamp(min=0).sqrt() / cosines.clamp(min=GRAZING_COSINE)
    tolerance = spacing_mm * (0.6 + 1.3 * slant)
    unoccluded = smoothstep(_compute_occlusion_depths(views, points, 0.6 * spacing_mm) / tolerance, 1.5, 1.0)
    unoccluded *= views.motion.compute_confidence(points) if views.motion else 1
    weights = unoccluded * smoothstep(cosines, GRAZING_COSINE, FRONTAL_COSINE)
    return weights * smoothstep(outside_mask, -1, -4) * (outside_frame == 0)


def compute_edge_clearance(view: PosedViews, points: Tensor, indices: Tensor) -> Float[Tensor, " k"]:
    """Return 0 for `points[indices]` next to an occluding contour (ear, chin), whose position may be inaccurate."""
    return smoothstep(_compute_occlusion_depths(view, points, EDGE_MM)[0, indices], 6 * EDGE_MM, 3 * EDGE_MM)


def _compute_occlusion_depths(views: PosedViews, points: Tensor, cell_mm: float) -> Float[Tensor, "view n"]:
    """Return each point's depth behind the nearest point within about `cell_mm` of it in the image."""
    pixels, depths = views.project_points(points)
    scales = views.batch.pixel_mm[:, None] / cell_mm
    sizes, cells = (views.batch.sizes * scales).amax(dim=0).ceil(), pixels * scales[:, None] - 0.5
    width, height = sizes.int().tolist()
    x, y = cells.round().clamp(min=0).minimum(sizes - 1).long().unbind(dim=-1)
    return depths - rasterise_points(cells, depths, width, height, radius=1).flatten(1).gather(1, y * width + x)
