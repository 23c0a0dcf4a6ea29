"""Random pixel batches, and the points where their rays hit or pass closest to the surface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from h3dnet.fields.mlp import MlpSize
from h3dnet.fields.sdf import Sdf, SdfSamples, sample_sdf
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.schedule import NeuralStage
from h3dnet.geometry.cameras import Rays
from h3dnet.geometry.head_frame import BOUNDS, FLOOR_MM
from h3dnet.prior.shape_model import ShapeModel
from h3dnet.rendering.tracer import RayProfile, find_crossings, intersect_box, sphere_trace


@dataclass
class Tracing:
    marching_steps: int
    tolerance_mm: float
    secant_iterations: int


@dataclass
class Size:
    name: str
    sdf: MlpSize
    """Ignored with a prior, whose network is used instead."""
    colour_width: int
    colour_depth: int
    features: int
    rays: int
    samples: int
    """Number of samples on each ray for which sphere tracing does not converge."""
    steps: int | None
    """Total step count, independent of the view count. None uses the published number of epochs."""
    sdf_rate: float
    colour_rate: float
    code_rate: float


class PixelSamples(NamedTuple):
    rays: Rays
    colours: Float[Tensor, "n 3"]
    """In [-1, 1]."""
    in_mask: Bool[Tensor, " n"]
    shaded: Bool[Tensor, " n"]
    """Rays inside the mask that hit the surface. These get the colour loss, and all others the mask loss."""
    probe: SdfSamples
    """Differentiable field values at each ray's hit or closest approach, followed by those at random points."""
    pixel_count: int
    """Number of sampled pixels, including those whose rays were discarded."""
    shape: ShapeModel
    stage: NeuralStage
    render: Callable[[Tensor, Tensor], Tensor]
    """Maps surface points and view directions to colours."""


def trace_pixels(
    sdf: Sdf, views: PosedViews, size: Size, tracing: Tracing, generator: torch.Generator
) -> tuple[Rays, Tensor, Tensor, Tensor, SdfSamples]:
    draws = torch.rand(size.rays, 6, generator=generator).to(views.device)
    view_ids = (draws[:, 0] * len(views)).long()
    pixels = (draws[:, 1:3] * views.batch.sizes[view_ids]).long()
    rays = views.cameras.generate_rays(view_ids, pixels.float())
    near, far = intersect_box(rays, BOUNDS)
    # Discard rays that pass below FLOOR_MM: they may hit parts of the body that the field does not model.
    valid = ((near < far) & (rays.get_points((near + far) / 2)[:, 1] > FLOOR_MM)).nonzero()[:, 0]
    rays, near, far, view_ids = rays.select_rays(valid), near[valid], far[valid], view_ids[valid]
    x, y = pixels[valid].T
    in_mask = views.batch.masks[view_ids, y, x] > 0.5

    ends = torch.where(in_mask, far, near)
    depths, shaded = sphere_trace(sdf, rays, near, ends, tracing.marching_steps, tracing.tolerance_mm)
    unresolved = (~shaded).nonzero()[:, 0]
    profile = RayProfile.from_sdf(sdf, rays.select_rays(unresolved), near[unresolved], far[unresolved], size.samples)
    depths[unresolved] = profile.find_minimum()
    inside, crosses = profile.find_first_inside()
    crosses &= in_mask[unresolved]
    recovered, inside = unresolved[crosses], inside[crosses]
    outside = inside - profile.spacing[crosses]
    depths[recovered] = find_crossings(sdf, rays.select_rays(recovered), outside, inside, tracing.secant_iterations)
    shaded[recovered] = True

    random_points = torch.lerp(draws.new_tensor(BOUNDS.low), draws.new_tensor(BOUNDS.high), draws[::2, 3:])
    field = sample_sdf(sdf, torch.cat([rays.get_points(depths), random_points]), differentiable=True)
    return rays, 2 * views.batch.colours[view_ids, :, y, x] - 1, in_mask, shaded, field
