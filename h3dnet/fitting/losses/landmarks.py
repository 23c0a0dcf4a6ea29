"""Aligns the prior's eyes, nose and mouth with detected landmarks. Photo-consistency alone allows tangential drift."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import FieldLinearization, cauchy, locate_canonical_points


@dataclass
class Landmarks(SurfaceLoss):
    per_view: int
    outlier_sigmas: float

    def __call__(self, samples: SurfaceSamples) -> Residuals:
        landmarks = samples.state.views.batch.landmarks
        rows = torch.cat([table[: 2 * self.per_view : 2] for table in landmarks])
        residuals, reading = compute_ray_residuals(samples, rows)
        weights = cauchy(residuals.norm(dim=1, keepdim=True), self.outlier_sigmas) / (3 * len(landmarks)) ** 0.5
        return Residuals((residuals * weights.sqrt()).T, reading)


def compute_ray_residuals(
    samples: SurfaceSamples, rows: Float[Tensor, "n 7"]
) -> tuple[Float[Tensor, "n 3"], FieldLinearization]:
    """Return point-to-ray residuals in sigmas. Each of `rows` is (view, pixel, canonical point, sigma)."""
    views, view_ids = samples.state.views, rows[:, 0].long()
    pixels, anchors, sigmas = rows[:, 1:].split([2, 3, 1], dim=1)
    rays = views.cameras.generate_rays(view_ids, pixels)
    points, reading = locate_canonical_points(samples.shape, anchors, view_ids)
    if "cameras" in samples.stage.free:
        reading = reading._replace(view_jacobian=-views.parameters.compute_jacobians(view_ids, points.detach()))
    points = points + views.parameters.compute_shifts(view_ids, points.detach())
    return torch.linalg.cross(points - rays.origins, rays.directions) / sigmas, reading
