"""Photo-consistency loss: the NCC of tangent-plane patches across views."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fields.sdf import evaluate_sdf
from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.patches import compute_tangents
from h3dnet.fitting.readings import cauchy
from h3dnet.geometry.head_frame import compute_non_face_weight

INDEPENDENT_PIXELS = 1.5
"""Patch samples that are closer than this have correlated errors, so low-resolution images have less weight."""


@dataclass
class PhotoConsistency(SurfaceLoss):
    """Approximates each patch's mismatch as a quadratic in its sample's displacement along the normal."""

    patch_radius: float
    """Effective patch radius for the curvature correction, in units of the patch's sample spacing."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        stage, patches, hits = samples.stage, samples.settings.patches, samples.sources.hits
        if not len(hits):
            return None
        (offsets, precisions, _), spacing_mm = samples.patch_matches, patches.get_spacing(stage.blur_mm)
        offsets = offsets.index_add(0, hits, _compute_sagitta(samples, self.patch_radius * spacing_mm))
        # Normalise for patch overlap, and down-weight samples for which the plane sweep found a better offset.
        precisions = precisions * (samples.areas / (patches.side * spacing_mm) ** 2 * cauchy(offsets, spacing_mm))
        pixel_mm = samples.state.views.batch.pixel_mm.median()
        precisions *= (1 - samples.plane_sweep[1]) * (spacing_mm / (INDEPENDENT_PIXELS * pixel_mm)).clamp(max=1) ** 2
        precisions *= 1 - (1 - stage.non_face_weight) * compute_non_face_weight(samples.hits.probe.points)
        return Residuals(((samples.advances - offsets) * precisions.sqrt())[None], samples.reading)


def _compute_sagitta(samples: SurfaceSamples, radius_mm: float) -> Float[Tensor, " n"]:
    """Return each sample's height above the surface at `radius_mm`. A planar patch matches too low by this amount."""
    points, distances, gradients = (tensor.detach()[samples.sources.hits] for tensor in samples.hits.probe)
    ring = radius_mm * points.new_tensor([[1, 0], [-0.5, 0.866], [-0.5, -0.866]])
    ring_points = points[:, None] + ring @ compute_tangents(normalize(gradients, dim=1))
    return (evaluate_sdf(samples.shape.sdf, ring_points).mean(dim=1) - distances) / gradients.norm(dim=1).clamp(min=0.5)
