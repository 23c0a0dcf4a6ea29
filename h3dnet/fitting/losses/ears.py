"""Keeps the ear rims solid. They are so thin that 1 mm of detail on each side would cut through them."""

from dataclasses import dataclass

from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import linearise_field


@dataclass
class Ears(SurfaceLoss):
    min_lateral_mm: float
    min_protrusion_mm: float
    core_mm: float
    max_thickening_mm: float
    """Thickening allowed where the residual grids fit hair next to an ear."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        network = samples.shape.network
        cores, depths = network.find_ear_interior(self.min_lateral_mm, self.min_protrusion_mm, self.core_mm)
        # These points move with the prior, so the field at them does not depend on the latents.
        reading = linearise_field(samples.shape, samples.shape.from_canonical(cores), linearised=False)
        distances = reading.probe.distances
        swelling = (distances - samples.shape.distances(reading.probe.points) + self.max_thickening_mm).clamp(max=0)
        thinning = (distances + depths.clamp(max=2 * self.core_mm)).clamp(min=0)
        return Residuals((thinning + swelling)[None], reading)
