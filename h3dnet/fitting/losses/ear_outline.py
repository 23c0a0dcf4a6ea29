"""Aligns each ear's rim with the skin boundary in the images, which constrains its position, size and angle."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fitting.filters import sample_stack
from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.readings import cauchy, locate_canonical_points
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.head_frame import SKIN

LEFT_RIM = [(87, 36, -3), (89, 32, -11), (89, 25, -16), (87, 17, -17), (88, 4, -13), (84, -9, -5), (78, -19, 5)]
"""Points on the canonical ear, from its top around its back to its lobe."""
LEFT_ROOT = (72.0, 5.0, 6.0)
WINDOW_MM = 4
"""Width of the windows compared on each side of an edge: skin inside, non-skin outside."""


@dataclass
class EarOutline(SurfaceLoss):
    search_radius_mm: int
    sigma_mm: float

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        views = samples.state.views
        lateral, _, frontal = normalize(views.cameras.centres, dim=1).T
        view_ids, side = ((torch.stack([lateral, -lateral], dim=1) > -0.15) & (frontal > -0.1)[:, None]).nonzero().T
        if not len(view_ids):
            return None
        mirror = torch.stack([1 - 2 * side, 1 + 0 * side, 1 + 0 * side], dim=1)[:, None]
        rim = (mirror * lateral.new_tensor(LEFT_RIM)).flatten(0, 1)
        roots = (mirror * lateral.new_tensor([LEFT_ROOT] * len(LEFT_RIM))).flatten(0, 1)
        view_ids = view_ids.repeat_interleave(len(LEFT_RIM))
        points, reading = locate_canonical_points(samples.shape, rim)
        directions = normalize(points.detach() - views.cameras.centres[view_ids], dim=1)
        outward = normalize(rim - roots - directions * ((rim - roots) * directions).sum(dim=1, keepdim=True), dim=1)

        edges, confidence = self._find_edges(views, view_ids, points.detach(), outward)
        residuals = ((points - edges) * outward).sum(dim=1) / self.sigma_mm
        return Residuals((residuals * (confidence * cauchy(residuals, 3)).sqrt())[None], reading)

    def _find_edges(
        self, views: PosedViews, view_ids: Tensor, points: Tensor, outward: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the position of the strongest skin boundary along `outward` from each point, and its confidence."""
        pixels, jacobians = views.parameters.linearise_projection(view_ids[None], points)
        offsets = torch.arange(-self.search_radius_mm - WINDOW_MM, self.search_radius_mm + WINDOW_MM).to(points) + 0.5
        slots = view_ids.expand(len(offsets), -1)
        pixels = pixels + offsets[:, None, None] * (jacobians @ outward[..., None])[..., 0]
        in_mask = sample_stack(views.batch.masks, slots, pixels[:, :, None])[..., 0]
        skin = views.batch.predictions.sample_parts(slots, pixels)[SKIN] * in_mask
        inner, outer = skin.unfold(0, 2 * WINDOW_MM, 1).unflatten(-1, (2, WINDOW_MM)).mean(dim=-1).unbind(dim=-1)
        edge_strengths, best = (inner - outer).max(dim=0)
        # Down-weight partly visible ears, whose skin boundary is the edge of the occluding hair.
        confidence = smoothstep(edge_strengths, 0.45, 0.7).view(-1, len(LEFT_RIM))
        confidence = confidence * smoothstep(confidence.mean(dim=1, keepdim=True), 0.3, 0.6)
        return points + (best - self.search_radius_mm)[:, None] * outward, confidence.flatten()
