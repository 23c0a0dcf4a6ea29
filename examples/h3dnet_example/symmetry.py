"""Where no camera sees the head well, its two sides meet half way."""

from dataclasses import dataclass

from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import cauchy


@dataclass
class Symmetry(SurfaceLoss):
    sigma_mm: float

    def __call__(self, samples: SurfaceSamples) -> Residuals:
        # The mirror image is a constant of this step, so each residual depends on its own sample alone.
        gaps = samples.shape.sdf(samples.points * samples.points.new_tensor([-1, 1, 1]))
        trust = samples.areas / 100 * (1 - samples.seen.amax(dim=0)) * cauchy(gaps, self.sigma_mm)
        return Residuals(((samples.advances + gaps / 2) / self.sigma_mm * trust.sqrt())[None], samples.reading)
