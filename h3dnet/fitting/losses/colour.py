"""IDR's colour loss: L1 error between rendered and observed colour for rays that hit inside the mask."""

from torch import Tensor

from h3dnet.fields.sdf import SdfSamples
from h3dnet.fitting.losses import PixelLoss, PixelSamples
from h3dnet.rendering.tracer import compute_hits


class Colour(PixelLoss):
    def __call__(self, samples: PixelSamples) -> Tensor:
        shaded = samples.shaded.nonzero()[:, 0]
        rays = samples.rays.select_rays(shaded)
        points = compute_hits(rays, SdfSamples(*(tensor[shaded] for tensor in samples.probe))).points
        return (samples.render(points, rays.directions) - samples.colours[shaded]).abs().sum() / samples.pixel_count
