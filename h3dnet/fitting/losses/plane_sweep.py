"""Moves each sample to the normal offset at which the plane sweep has a distinct NCC peak."""

from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples


class SweptHeights(SurfaceLoss):
    def __call__(self, samples: SurfaceSamples) -> Residuals:
        heights, confidence = samples.plane_sweep
        precisions = confidence * samples.areas / samples.settings.sweep.neighbourhood_mm**2
        return Residuals(((samples.advances - heights) * precisions.sqrt())[None], samples.reading)
