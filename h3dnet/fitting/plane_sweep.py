"""Plane sweep along the normals, for surface outside the convergence basin of the photo-consistency loss."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from h3dnet.fields.spline import Spline
from h3dnet.fitting.filters import PyramidLevel
from h3dnet.fitting.patches import PatchMatcher
from h3dnet.fitting.visibility import SourceViews
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.head_frame import BOUNDS

CHUNK_SIZE = 512


@dataclass
class PlaneSweep:
    blur_mm: float
    step_mm: float
    neighbourhood_mm: float
    nms_radius_mm: float
    margins: tuple[float, float]
    """Confidence ramp on the margin of the best NCC over the best one beyond `nms_radius_mm`."""
    stride: int
    """Subsampling factor. Patches within a neighbourhood are redundant."""

    def search_offsets(
        self, patches: PatchMatcher, images: PyramidLevel, sources: SourceViews, surface: list[Tensor], radius_mm: float
    ) -> Float[Tensor, "2 hit"]:
        """Return the normal offset with the best pooled NCC at each of `sources.hits`, and its confidence in [0, 1].

        `surface` holds the positions, normals and areas of all samples.
        """
        (points, normals, areas), hits, spacing_mm = surface, sources.hits, patches.get_spacing(self.blur_mm)
        sources = sources.select_hits(slice(None, None, self.stride))
        heights, sums = torch.linspace(-radius_mm, radius_mm, 2 * round(radius_mm / self.step_mm) + 1).to(points), []
        for chunk in sources.split_hits(CHUNK_SIZE):
            textures = patches.sample_textures(images, chunk, normals[chunk.hits], spacing_mm, heights)
            weighted = textures * (chunk.weights[..., None, None] / patches.compute_contrast(textures))
            sums.append(weighted.sum(dim=0).square().sum(dim=-1) - weighted.square().sum(dim=(0, -1)))
        pairs = sources.weights.sum(dim=0).square() - sources.weights.square().sum(dim=0)
        areas = self.stride * areas[sources.hits, None]
        grid = Spline(BOUNDS, self.neighbourhood_mm).to(points.device)
        scores = (areas * torch.column_stack([torch.cat(sums), pairs])).T.contiguous()
        pooled = grid.sample_values(grid.splat_values(points[sources.hits], scores), points[hits]).T
        ncc = pooled[:, :-1] / (pooled[:, -1:] + 0.1 * self.neighbourhood_mm**2)

        peaks, best = ncc.max(dim=1)
        runner_up = ncc.masked_fill((heights - heights[best, None]).abs() < self.nms_radius_mm, -1).amax(dim=1)
        is_displaced = heights[best].abs() > 1.5 * self.step_mm
        return torch.stack([heights[best], smoothstep(peaks - runner_up.clamp(min=0), *self.margins) * is_displaced])
