"""Silhouette loss: rays through a mask's boundary are tangent to the surface, with a per-ray sigma."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import cauchy, compute_pseudo_huber_weight
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.cameras import Rays
from h3dnet.geometry.head_frame import FLOOR_MM, HAIR, compute_height_above_body, compute_non_face_weight, is_on_body
from h3dnet.rendering.tracer import RayProfile, find_closest_approach, intersect_box


def compute_mask_sigmas(samples: SurfaceSamples, hair: Float[Tensor, " n"]) -> Float[Tensor, " n"]:
    """Return the mask sigmas, doubled where `hair` is 1, because the prior is weaker there and deforms more."""
    observations = samples.state.views.observations
    motion_mm = samples.settings.hair_motion_mm * (not all(observations.use_body))
    return (samples.stage.outline_mm + observations.mask_sigma_mm) * (1 + hair) + motion_mm * hair


@dataclass
class Silhouette(SurfaceLoss):
    max_rays: int
    hair_height_mm: tuple[float, float]
    """Ramp (0 to 1) on a ray's height above the skin, for classifying the ray as hair."""
    moving_body_weight: float
    """Weight of the body's silhouette in views where the body may have moved."""
    sparse_density: tuple[float, float]
    """Ramp on the hair density that identifies sparse hair which the mask labels as solid."""
    neck_mm: tuple[float, float]
    """Ramp on a ray's height above the body, for classifying the ray as shoulder."""
    midline_mm: tuple[float, float]
    profile_weight: float
    """Weight factor near the face's midline, for hand-held profile views."""
    hull_margin_mm: float
    hull_penalty: float
    """Per mm by which a contact point lies outside the visual hull and its margin."""
    hair_outlier_sigmas: float
    """Cauchy scale, in sigmas, for moving hair while the residual grids are optimised."""
    exclusion_penalty_mm: float
    """Distance penalty for a hair ray's contact point on the body or in front of visible skin."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        views, edges, shape = samples.state.views, samples.state.views.batch.silhouettes, samples.shape
        if not (count := len(edges.lengths)):
            return None
        stride = max(round(1.5 * samples.stage.spacing_mm / float(edges.lengths.mean())), count // self.max_rays + 1)
        indices = torch.arange(int(stride * samples.random("silhouette", 1)), count, stride, device=views.device)
        rays = views.cameras.generate_rays(edges.views[indices], edges.pixels[indices])
        near, far = intersect_box(rays, samples.volume.box)
        view_ids, pixels, lengths, _ = (tensor[indices[near < far]] for tensor in edges)
        rays, near, far = rays.select_rays(near < far), near[near < far], far[near < far]
        maps = views.batch.predictions
        hair_label = smoothstep(maps.sample_parts(view_ids[None], pixels[None])[HAIR, 0], 0.5, 0.9)
        sparseness = smoothstep(
            maps.sample_maps(maps.density, view_ids[None], pixels[None])[0, 0], *self.sparse_density
        )
        points = self._find_contacts(samples, view_ids, hair_label, rays, near, far)

        heights = shape.above_skin(points)
        hair_layer = smoothstep(heights, *self.hair_height_mm) * hair_label.maximum(~is_on_body(points))
        hair = compute_non_face_weight(points).maximum(hair_layer)
        _, distances, gradients = (reading := samples.read(points, view_ids, hair=hair_layer)).probe
        if "cameras" in samples.stage.free:
            # Hair moves between views, so it does not constrain cameras that see the face.
            camera_weights = (1 - hair * ~views.batch.is_rear[view_ids])[:, None, None]
            jacobian = -gradients.detach()[:, None] @ views.parameters.compute_jacobians(view_ids, points)
            jacobian[..., : views.parameters.camera_model.offsets.numel()] *= camera_weights
            reading = reading._replace(view_jacobian=jacobian)
        sigmas = compute_mask_sigmas(samples, hair)
        weights = compute_pseudo_huber_weight(distances, sigmas) * stride * lengths * (points[:, 1] > FLOOR_MM)
        # The SDF is uninformative deep inside the surface, so those rays have little weight.
        weights *= cauchy(distances.clamp(max=0), 3 * sigmas)
        weights *= cauchy(self._compute_hull_excess(samples, points), self.hull_margin_mm)
        # A rotated shoulder appears next to the neck and would add spurious geometry there.
        neck = smoothstep(compute_height_above_body(points), *self.neck_mm) * hair_layer
        static = ((1 - neck) * ~is_on_body(points)).maximum(hair_label * smoothstep(heights, 15, 30))
        moving = self.moving_body_weight * cauchy(distances, 3 * sigmas) * compute_non_face_weight(points, 1.5, 1.8)
        weights *= torch.where(views.batch.shows_body[view_ids], 1, static + (1 - static) * moving)
        if views.observations.scene.capture.subject_moves:
            on_midline = smoothstep(shape.to_canonical(points, view_ids)[:, 0].abs(), *self.midline_mm)
            weights *= (1 + (self.profile_weight - 1) * (1 - hair) * on_midline) * (1 - hair * sparseness)
            if shape.detail and shape.detail.levels_in_use:
                # Residuals beyond hair_outlier_sigmas indicate motion between views: down-weight them.
                weights *= cauchy(hair * distances, self.hair_outlier_sigmas * sigmas)
                weights *= 1 - hair_label * _compute_hair_exclusion(samples, points)
        return Residuals((distances / sigmas * weights.sqrt())[None], reading)

    def _find_contacts(
        self, samples: SurfaceSamples, view_ids: Tensor, hair: Tensor, rays: Rays, near: Tensor, far: Tensor
    ) -> Float[Tensor, "n 3"]:
        """Return each ray's closest approach to the rest shape, penalising points outside the visual hull."""

        def compute_cost(points: Tensor) -> Tensor:
            return samples.volume(points) + self.hull_penalty * self._compute_hull_excess(samples, points)

        cell = samples.volume.cell
        profile = RayProfile.from_sdf(compute_cost, rays, near, far, round(300 / cell))
        exclusion = _compute_hair_exclusion(samples, rays.get_points(profile.depths).flatten(0, 1))
        profile.distances.add_(self.exclusion_penalty_mm * hair * exclusion.view_as(profile.distances))
        depths = profile.find_minimum()
        shifts = samples.state.views.parameters.compute_shifts(view_ids, rays.get_points(depths))
        rays = rays._replace(origins=rays.origins - shifts)
        return rays.get_points(find_closest_approach(samples.shape.sdf, rays, depths - cell, depths + cell, 5))

    def _compute_hull_excess(self, samples: SurfaceSamples, points: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
        return (samples.state.visual_hull(points) - self.hull_margin_mm).clamp(min=0)


def _compute_hair_exclusion(samples: SurfaceSamples, points: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
    """Return 1 where hair must not be added: on the body, or in front of skin that a view shows."""
    on_shoulders, free_space = smoothstep(compute_height_above_body(points), 0, -20), samples.state.skin_free_space
    return on_shoulders.maximum(free_space(points).clamp(max=1)) if free_space else on_shoulders
