"""Eikonal losses: the gradient of a signed distance field has unit norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from h3dnet.fitting.losses import PixelLoss, PixelSamples, Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import compute_pseudo_huber_weight

UNMATCHED_SAMPLE_RATE = 0.35


@dataclass
class Eikonal(SurfaceLoss):
    """Evaluated on the surface, so that detail displaces the surface without opening holes."""

    scale: float

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        # The grids change little where fewer than two views see the surface, so subsample those points.
        probabilities = torch.full_like(samples.areas, UNMATCHED_SAMPLE_RATE).index_fill_(0, samples.sources.hits, 1)
        selected = samples.random("eikonal", len(probabilities)) < probabilities
        excess = samples.reading.probe.gradients.norm(dim=1) - 1
        weights = samples.areas / probabilities * selected * compute_pseudo_huber_weight(excess, self.scale)
        return Residuals((excess * weights.sqrt())[None], samples.reading)


class EikonalAnywhere(PixelLoss):
    def __call__(self, samples: PixelSamples) -> Tensor:
        return (samples.probe.gradients.norm(dim=1) - 1).square().mean()
