"""Initialisation of the hair code: every hairstyle's Gaussian is fitted separately, and the most probable is used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from h3dnet.fields.sdf import evaluate_sdf
from h3dnet.fitting.readings import compute_pseudo_huber_weight
from h3dnet.fitting.surface_samples import SurfaceSamples
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.head_frame import (
    BOUNDS,
    CLOTHES,
    FLOOR_MM,
    HAIR,
    SKIN,
    compute_ear_weight,
    compute_height_above_body,
    compute_non_face_weight,
)
from h3dnet.prior.hairstyles import Hairstyles
from h3dnet.prior.warped_head import WarpedHead
from h3dnet.rendering.tracer import intersect_box

MAX_RAYS, DEPTH_COUNT, MAX_POINTS, ITERATIONS = 500, 40, 800, 6
EAR_WEIGHT = 6


class _Constraints(NamedTuple):
    """Bounds on the minimum of the cover's SDF, view_ids is linear in the code, over each of n sets of points."""

    distances: Float[Tensor, "n point"]
    code_jacobian: Float[Tensor, "n point cover"]
    low: Float[Tensor, " n"]
    high: Float[Tensor, " n"]
    weights: Float[Tensor, " n"]

    def compute_residuals(self, codes: Float[Tensor, "style cover"]) -> tuple[Float[Tensor, "n style"], Tensor]:
        """Return the bound violations, and the index of the minimum in each set."""
        minima, indices = (self.distances[..., None] + self.code_jacobian @ codes.T).min(dim=1)
        return minima - minima.clamp(self.low[:, None], self.high[:, None]), indices


@dataclass
class HairInitialiser:
    outline_mm: float
    """The pseudo-Huber scale of the residuals."""
    outline_weight: float
    parts_weight: float
    """The total weights of the silhouettes and of the part labels, relative to the code's prior."""
    occluded_mm: float
    occluded_cost: float
    """The cost of a style that can extend `occluded_mm` behind the bald head and neck."""
    min_sigma: float

    def initialise_shape(self, shape: WarpedHead, samples: SurfaceSamples, hairstyles: Hairstyles) -> None:
        means, covariance_roots = (
            tensor.to(samples.points.device) for tensor in hairstyles.fit_gaussians(self.min_sigma)
        )
        constraints = [self._constrain_silhouettes(shape, samples), self._constrain_labels(shape, samples)]
        codes, costs = self._fit_codes(means, covariance_roots, constraints)
        # The back of the head is unobserved, so a ponytail or a bun needs clear evidence.
        best = (
            costs + self.occluded_cost * self._compute_occluded_extent(shape, samples, means, covariance_roots)
        ).argmin()
        shape.set_hairstyle(codes[best], covariance_roots[best])

    def _fit_codes(
        self, means: Tensor, covariance_roots: Tensor, constraints: Sequence[_Constraints]
    ) -> tuple[Tensor, Tensor]:
        """Return each style's most probable code, by Gauss-Newton, and its cost."""
        latents, identity = torch.zeros_like(means), torch.eye(means.shape[1], device=means.device)
        for remaining in reversed(range(ITERATIONS + 1)):
            codes, costs = means + (covariance_roots @ latents[..., None])[..., 0], latents.square().sum(dim=1) / 2
            hessian, gradient = torch.zeros_like(covariance_roots), torch.zeros_like(means)
            for constraint in constraints:
                residuals, nearest = constraint.compute_residuals(codes)
                costs = costs + constraint.weights @ (1 / compute_pseudo_huber_weight(residuals, self.outline_mm) - 1)
                robust_weights = compute_pseudo_huber_weight(residuals, self.outline_mm)
                weights = constraint.weights[:, None] * (residuals != 0) * robust_weights / self.outline_mm**2
                for style in range(len(means) if remaining else 0):
                    indices = weights[:, style].nonzero()[:, 0]
                    jacobian = constraint.code_jacobian[indices, nearest[indices, style]]
                    weighted = jacobian.T * weights[indices, style]
                    hessian[style] += weighted @ jacobian
                    gradient[style] += weighted @ residuals[indices, style]
            if remaining:
                gradient = latents + (gradient[:, None] @ covariance_roots)[:, 0]
                latents = latents - 0.7 * torch.linalg.solve(
                    identity + covariance_roots.mT @ hessian @ covariance_roots, gradient
                )
        return codes, costs

    def _constrain_silhouettes(self, shape: WarpedHead, samples: SurfaceSamples) -> _Constraints:
        """A silhouette ray labelled as hair is tangent to the cover, and one labelled as skin does not intersect it."""
        views = samples.state.views
        assert samples.state.skin_free_space
        view_ids, pixels, _, fill = (rows[:: len(rows) // MAX_RAYS + 1] for rows in views.batch.silhouettes)
        rays = views.cameras.generate_rays(view_ids, pixels)
        near, far = intersect_box(rays, BOUNDS)
        depths = torch.lerp(near, far, torch.linspace(0, 1, DEPTH_COUNT, device=near.device)[:, None])
        points = rays.get_points(depths).transpose(0, 1)
        cover = shape.linearise_cover_sdf(points.flatten(0, 1))
        distances, code_jacobian = (tensor.unflatten(0, (-1, DEPTH_COUNT)) for tensor in cover)
        skin = evaluate_sdf(shape.above_skin, points).amin(dim=1)
        probabilities = views.batch.predictions.sample_parts(view_ids[None], pixels[None])[:, 0]
        hair = probabilities[HAIR] > 0.5
        penalties = (evaluate_sdf(samples.state.visual_hull, points) - 8).clamp(min=0)
        penalties += 20 * evaluate_sdf(samples.state.skin_free_space, points)
        distances = distances + hair[:, None] * (2 * penalties + (FLOOR_MM - points[..., 1]).clamp(min=0))
        weights = (near < far) * (hair | (probabilities[CLOTHES] < 0.5)) * smoothstep(fill, 0.3, 0.45)
        weights = self.outline_weight * normalize(weights, p=1, dim=0)
        return _Constraints(distances, code_jacobian, skin.clamp(max=0) - 2, torch.where(hair, 0, torch.inf), weights)

    def _constrain_labels(self, shape: WarpedHead, samples: SurfaceSamples) -> _Constraints:
        """The cover is above the bald head where the images show hair, and below it where they show skin."""
        skin, hair = samples.parts[[SKIN, HAIR]]
        region_weights = 0.3 + compute_non_face_weight(samples.points) + EAR_WEIGHT * compute_ear_weight(samples.points)
        weights = samples.areas * (hair - skin).abs() * region_weights
        indices = weights.nonzero()[:, 0]
        indices = indices[:: len(indices) // MAX_POINTS + 1]
        (distances, code_jacobian), covered = shape.linearise_cover_sdf(samples.points[indices]), (hair > skin)[indices]
        weights = self.parts_weight * normalize(weights[indices], p=1, dim=0)
        bounds = torch.where(covered, -torch.inf, 3), torch.where(covered, -2, torch.inf)
        return _Constraints(distances[:, None], code_jacobian[:, None], *bounds, weights)

    def _compute_occluded_extent(
        self, shape: WarpedHead, samples: SurfaceSamples, means: Tensor, covariance_roots: Tensor
    ) -> Tensor:
        """Return, from 0 to 1 per style, whether it can extend `occluded_mm` behind the head."""
        points, normals = samples.points, samples.normals
        back = (points[:, 0].abs() < 60) & (normals[:, 2] < -0.5) & (compute_height_above_body(points) > 10)
        distances, code_jacobian = shape.linearise_cover_sdf((points + self.occluded_mm * normals)[back])
        nearest = distances + means @ code_jacobian.T - 1.5 * (code_jacobian @ covariance_roots).norm(dim=2)
        return smoothstep(pad(nearest, (0, 1)).amin(dim=1), 0, -10)
