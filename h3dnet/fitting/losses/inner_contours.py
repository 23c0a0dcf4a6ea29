"""Aligns the head's self-occlusion contours (nose against cheek, jaw, ear rim) with image edges."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from h3dnet.fields.sdf import evaluate_sdf, sample_sdf
from h3dnet.fitting.filters import sample_patches
from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.readings import cauchy
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.cameras import Rays
from h3dnet.geometry.head_frame import FEATURES_BOX, compute_eye_weight
from h3dnet.io.colour import BLACK_LEVEL
from h3dnet.rendering.tracer import RayProfile, find_closest_approach

MAX_COSINE, STEP_MM = 0.25, 0.3


@dataclass
class InnerContours(SurfaceLoss):
    search_radius_mm: float
    """Maximum distance between a model contour and its image edge."""
    pooling_radius_mm: float
    """Contour points within this distance pool their edge search and count as one observation."""
    depth_gap_mm: tuple[float, float]
    """Ramp (weight 0 to 1) on the SDF behind a contour, along the viewing ray."""
    contrast: tuple[float, float]
    """Ramp on the margin of the strongest edge over the second strongest, in log colour per mm."""
    sigma_pixels: float

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        view_ids, points, normals, ray_dirs, weights = self._find_contours(samples)
        if not len(points):
            return None
        affinity = (-(torch.cdist(points, points) / self.pooling_radius_mm).square()).exp()
        affinity *= view_ids[:, None] == view_ids
        affinity *= weights * (normals @ normals.T).clamp(min=0)
        heights, confidence = self._find_edges(samples.state.views, view_ids, points, normals, ray_dirs, affinity)
        points = points + heights[:, None] * normals
        _, distances, gradients = (reading := samples.read(points, view_ids)).probe
        if "cameras" in samples.stage.free:
            jacobian = -gradients.detach()[:, None] @ samples.state.views.parameters.compute_jacobians(view_ids, points)
            reading = reading._replace(view_jacobian=jacobian)
        sigma = self.sigma_pixels * samples.state.views.batch.pixel_mm[view_ids] + samples.stage.outline_mm
        weights = weights * confidence * cauchy(distances, 2 * sigma) / affinity.sum(dim=1).clamp(min=1)
        return Residuals((distances / sigma * weights.sqrt())[None], reading)

    def _find_contours(self, samples: SurfaceSamples) -> list[Tensor]:
        """Return the view indices, positions, normals, ray directions and weights of points where rays graze skin."""
        centres, shape = samples.state.views.cameras.centres, samples.shape
        outside_mask, outside_frame = samples.mask_distances
        cosines = (normalize(samples.points - centres[:, None], dim=2) * samples.normals).sum(dim=2)
        eligible = FEATURES_BOX.contains_points(samples.points) & (samples.areas > 0)
        candidates = (eligible & (cosines.abs() < MAX_COSINE) & (outside_mask < -3) & (outside_frame == 0)).nonzero()
        view_ids, hits = candidates[:: len(candidates) // samples.settings.max_subset_size + 1].T
        rays = Rays(samples.points[hits], normalize(samples.points[hits] - centres[view_ids], dim=1))
        radius = torch.full_like(samples.areas[hits], 4.0)
        depths = find_closest_approach(shape.sdf, rays, -radius, radius, 7)
        points, distances, gradients = sample_sdf(shape.sdf, rays.get_points(depths))
        normals, ray_dirs = normalize(gradients, dim=1), rays.directions
        rays = Rays(points := points - distances[:, None] * normals, ray_dirs)
        clearance = RayProfile.from_sdf(samples.volume, rays, -30 * radius, -4 * radius, 24).distances.amin(dim=0)
        depth_gaps = evaluate_sdf(shape.sdf, rays.get_points(3 * radius))
        weights = smoothstep(depth_gaps, *self.depth_gap_mm) * smoothstep(clearance, 0, 0.6)
        grazing = (normals * ray_dirs).sum(dim=1).abs() < MAX_COSINE / 2
        weights *= grazing * (1 - compute_eye_weight(shape.to_canonical(points)))
        weights *= smoothstep(shape.above_skin(points), 4, 2)
        return [tensor[weights > 0] for tensor in (view_ids, points, normals, ray_dirs, weights)]

    def _find_edges(
        self, views: PosedViews, view_ids: Tensor, points: Tensor, normals: Tensor, ray_dirs: Tensor, affinity: Tensor
    ) -> tuple[Float[Tensor, " n"], Float[Tensor, " n"]]:
        """Return the offset of the strongest image edge along each normal, and its confidence in [0, 1]."""
        pixels, jacobians = views.parameters.linearise_projection(view_ids[None], points)
        radius_mm = self.search_radius_mm + STEP_MM
        heights = torch.arange(-radius_mm, radius_mm + STEP_MM / 2, STEP_MM).to(points)
        layout = pad(torch.cartesian_prod(heights, points.new_tensor([-1.0, -0.33, 0.33, 1])), (0, 1))
        jacobians = jacobians @ torch.stack([normals, torch.linalg.cross(normals, ray_dirs), ray_dirs], dim=2)
        channels = views.batch.colours.unbind(dim=1)
        colours = torch.cat([sample_patches(image, view_ids[None], pixels, jacobians, layout) for image in channels])
        colours = (colours.unflatten(2, (len(heights), -1)).mean(dim=3) + 2 * BLACK_LEVEL).log()
        slopes = normalize(affinity, p=1, dim=1) @ (colours[..., 2:] - colours[..., :-2]) / (2 * STEP_MM)
        strengths, heights = slopes.square().mean(dim=0).sqrt(), heights[1:-1]
        peaks, best = strengths.max(dim=1)
        separation = (heights - heights[best, None]).abs()
        margins = peaks - strengths.masked_fill(separation < 1.3, 0).amax(dim=1)
        peak_weights = normalize((strengths - 0.7 * peaks[:, None]).clamp(min=0) * (separation < 1.3), p=1, dim=1)
        return peak_weights @ heights, smoothstep(margins, *self.contrast) * (best > 0) * (best < len(heights) - 1)
