"""IDR's mask loss: cross-entropy between soft occupancy and the mask, for rays that have no colour loss."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from h3dnet.fields.mlp import UNIT_MM
from h3dnet.fitting.losses import PixelLoss, PixelSamples


class Mask(PixelLoss):
    def __call__(self, samples: PixelSamples) -> Tensor:
        sharpness, unshaded = samples.stage.sharpness, (~samples.shaded).nonzero()[:, 0]
        logits = -sharpness * samples.probe.distances[unshaded] / UNIT_MM
        targets = samples.in_mask[unshaded].to(logits)
        return binary_cross_entropy_with_logits(logits, targets, reduction="sum") / (sharpness * samples.pixel_count)
