"""Keeps the prior's cover above the skin where the images show hair, and below it where they show skin."""

from dataclasses import dataclass

from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import FieldLinearization, cauchy
from h3dnet.geometry.head_frame import HAIR, SKIN, compute_non_face_weight

SAMPLE_MM2 = 60.0


@dataclass
class Hairline(SurfaceLoss):
    hair_margin_mm: float
    skin_margin_mm: float
    outlier_mm: float
    """Cauchy scale. Plaster or paint makes hair look like skin, so silhouettes must be able to override this loss."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        candidates = (samples.random("hairline", len(samples.areas)) < samples.areas / SAMPLE_MM2).nonzero()[:, 0]
        parts = samples.state.views.sample_parts(samples.points[candidates], samples.seen[:, candidates])
        indices, parts = candidates[visible := parts.sum(dim=0) > 0.05], parts[:, visible]
        if not (cover := samples.shape.linearise_cover(points := samples.points[indices])):
            return None
        reading = FieldLinearization(cover[0][None].requires_grad_(), cover[1][:, None])
        heights, (skin, hair) = reading.values[0], parts[[SKIN, HAIR]]
        # Ignore hair labels on the face, which may be stubble or shadow.
        hair = hair * compute_non_face_weight(points).maximum((points[:, 1] > 55).float())
        too_low, too_high = (heights - self.hair_margin_mm).clamp(max=0), (heights + self.skin_margin_mm).clamp(min=0)
        residuals = too_low * (hair > skin) + too_high * (skin > hair)
        weights = (hair - skin).abs() * cauchy(residuals, self.outlier_mm)
        return Residuals((residuals * weights.sqrt())[None], reading)
