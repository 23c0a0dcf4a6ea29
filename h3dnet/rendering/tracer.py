"""A differentiable sphere tracer for any signed distance function."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fields.sdf import Sdf, SdfSamples, evaluate_sdf
from h3dnet.geometry.box import Box
from h3dnet.geometry.cameras import Rays

MIN_SLOPE = 0.1
"""The implicit gradient divides by the field's slope along the ray, which is zero for a tangent ray."""

Depths = Float[Tensor, " n"]


class Hits(NamedTuple):
    """Ray-surface intersections. `points` and `normals` are differentiable through the SDF evaluation."""

    points: Float[Tensor, "n 3"]
    normals: Float[Tensor, "n 3"]
    probe: SdfSamples


class RayProfile(NamedTuple):
    """SDF values at uniformly spaced depths along rays."""

    near: Depths
    spacing: Depths
    distances: Float[Tensor, "sample n"]

    @classmethod
    def from_sdf(cls, sdf: Sdf, rays: Rays, near: Tensor, far: Tensor, sample_count: int) -> "RayProfile":
        spacing = (far - near) / (sample_count - 1)
        depths = near + spacing * torch.arange(sample_count, device=near.device)[:, None]
        return cls(near, spacing, evaluate_sdf(sdf, rays.get_points(depths)))

    @property
    def depths(self) -> Float[Tensor, "sample n"]:
        return self.near + self.spacing * torch.arange(len(self.distances), device=self.near.device)[:, None]

    def find_minimum(self) -> Depths:
        """Return the depth of the minimum SDF value on each ray, refined by parabolic interpolation."""
        index = self.distances.argmin(dim=0, keepdim=True).clamp(1, len(self.distances) - 2)
        before, middle, after = (self.distances.gather(0, index + shift)[0] for shift in (-1, 0, 1))
        vertex = (before - after) / (2 * (before + after - 2 * middle).clamp(min=1e-9))
        return self.near + self.spacing * (index[0] + vertex.clamp(-1, 1))

    def find_first_inside(self) -> tuple[Depths, Bool[Tensor, " n"]]:
        """Return the depth of each ray's first sample inside the surface, and whether that sample exists."""
        exists, index = (self.distances < 0).max(dim=0)
        return self.near + self.spacing * index, exists


def intersect_box(rays: Rays, box: Box) -> tuple[Depths, Depths]:
    """Return each ray's entry and exit depths in `box`. Entry exceeds exit if there is no intersection."""
    corners = rays.origins.new_tensor([box.low, box.high])[:, None]
    depths = (corners - rays.origins) / torch.where(rays.directions == 0, 1e-12, rays.directions)
    return depths.amin(dim=0).amax(dim=-1).clamp(min=0), depths.amax(dim=0).amin(dim=-1)


@torch.no_grad()
def sphere_trace(
    sdf: Sdf, rays: Rays, near: Depths, far: Depths, steps: int, tolerance: float
) -> tuple[Depths, Bool[Tensor, " n"]]:
    """March from `near`. Return each ray's depth, and whether it converged to within `tolerance` of the surface.

    Steps are signed, so a ray that overshoots or starts just inside the surface still converges.
    """
    depths, converged = near.clone(), torch.zeros_like(near, dtype=torch.bool)
    active = (near < far).nonzero()[:, 0]
    for _ in range(steps):
        if not len(active):
            break
        distances = evaluate_sdf(sdf, rays.select_rays(active).get_points(depths[active]))
        depths[active] += distances
        is_close = distances.abs() < tolerance
        converged[active] = is_close
        active = active[~is_close & (depths[active] < far[active])]
    return depths, converged


def compute_hits(rays: Rays, probe: SdfSamples) -> Hits:
    """Return the surface intersections, from the SDF evaluated at the end points of sphere tracing.

    One Newton step per ray removes the residual, and has the exact hit's derivative (implicit function theorem).
    """
    slopes = (probe.gradients.detach() * rays.directions).sum(dim=-1).clamp(max=-MIN_SLOPE)
    points = probe.points - rays.directions * (probe.distances / slopes)[:, None]
    return Hits(points, normalize(probe.gradients, dim=-1), probe)


@torch.no_grad()
def find_closest_approach(sdf: Sdf, rays: Rays, near: Tensor, far: Tensor, sample_count: int) -> Depths:
    """Return the depth of the minimum of `sdf` on each ray, between `near` and `far`."""
    return RayProfile.from_sdf(sdf, rays, near, far, sample_count).find_minimum()


@torch.no_grad()
def find_crossings(sdf: Sdf, rays: Rays, outside: Depths, inside: Depths, iterations: int) -> Depths:
    """Return the depth of the zero crossing between the depths `outside` and `inside`, by the secant method."""
    above, below = (evaluate_sdf(sdf, rays.get_points(depths)) for depths in (outside, inside))
    for _ in range(iterations):
        depths = torch.lerp(outside, inside, (above / (above - below).clamp(min=1e-9)).clamp(0, 1))
        distances = evaluate_sdf(sdf, rays.get_points(depths))
        outside, above = torch.where(distances > 0, depths, outside), torch.where(distances > 0, distances, above)
        inside, below = torch.where(distances > 0, inside, depths), torch.where(distances > 0, below, distances)
    return depths
