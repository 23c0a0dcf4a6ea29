"""The dense predictor's outputs for a batch of views, resampled on a grid over their crops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from h3dnet.fitting.filters import PyramidLevel, Stack, blur_images, downsample_images, sample_stack
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.cameras import make_pixel_grid
from h3dnet.geometry.head_frame import HAIR, compute_height_above_body
from h3dnet.geometry.parts import Part
from h3dnet.predictors.dense import DenseSamples, Prediction, sample_predictions

Maps = Float[Tensor, "view channel height width"]
CELL_MM, DENSITY_BLUR_MM, UNKNOWN_SIGMA = 2.0, 5.0, 1e3
BEARD_SKIN_FRACTION = 0.55  # A beard belongs to the face's surface, but says nothing of the height of the cover.
OCCLUDER_PROBABILITY = 0.35
TRANSPARENT_PROBABILITIES = (0.3, 0.05)  # Ramp of the background's probability over which hair becomes opaque.


class PredictedMaps(NamedTuple):
    parts: Maps
    """The probability of each of PARTS, given that the pixel shows the subject. Headwear counts as hair."""
    opacity: Maps
    """Falls from 1 to 0 where the background shows through hair."""
    density: Maps
    """The local mean of `opacity` within the mask."""
    occluded: Maps
    """1 where an object in front of the subject is probable, else 0."""
    canonical: Maps
    normals: Maps
    """With the axes of each view's camera."""
    sigmas: Maps
    """Of `canonical` and of `normals`. They are UNKNOWN_SIGMA where the pixel does not show skin."""
    cell_size: int
    """In pixels."""

    @classmethod
    def from_predictions(
        cls, predictions: Sequence[Sequence[Prediction]], scene_from_crop: Tensor, masks: Stack, pixel_mm: Tensor
    ) -> "PredictedMaps":
        """A view without `predictions` is labelled as skin of unknown geometry."""
        cell_size = max(round(CELL_MM / float(pixel_mm.mean())), 1)
        inside = ((coverage := downsample_images(masks, cell_size)[:, None]) > 0.98).float()
        cells = pad(cell_size * (make_pixel_grid(*inside.shape[2:]) + 0.5) - 0.5, (0, 1), value=1)
        pairs = zip(predictions, cells @ scene_from_crop[:, :2].float().mT, strict=True)
        samples = zip(*(_sample_view(*pair) for pair in pairs), strict=True)
        logits, canonical, normals, sigmas = (
            torch.stack(rows).unflatten(2, inside.shape[2:]).to(masks) for rows in samples
        )

        probabilities, conditional = logits.softmax(dim=1), logits[:, Part.SKIN : Part.OCCLUDER].softmax(dim=1)
        *skin_parts, hair, beard, clothing = conditional.unbind(dim=1)
        heights = compute_height_above_body(canonical.movedim(1, 3).flatten(0, 2)).view_as(clothing)
        headwear, bare_skin = clothing * smoothstep(heights, 20, 50), torch.stack(skin_parts).sum(dim=0)
        skin = bare_skin + BEARD_SKIN_FRACTION * beard
        parts = torch.stack([skin, hair + headwear + (1 - BEARD_SKIN_FRACTION) * beard, clothing - headwear], dim=1)
        background = max_pool2d(probabilities[:, Part.BACKGROUND, None], 3, 1, 1)
        opacity = 1 - parts[:, HAIR, None] * (1 - smoothstep(background, *TRANSPARENT_PROBABILITIES))
        core = -max_pool2d(-inside, 3, 1, 1)
        blur_cells = DENSITY_BLUR_MM / cell_size / pixel_mm
        sums, counts = blur_images(torch.cat([opacity * core, core], dim=1), blur_cells).split(1, dim=1)
        occluded = (probabilities[:, Part.OCCLUDER, None] > OCCLUDER_PROBABILITY) * (coverage > 0).float()
        sigmas = sigmas.masked_fill(bare_skin[:, None] * inside * (1 - occluded) < 0.5, UNKNOWN_SIGMA)
        return cls(parts, opacity, sums / (counts + 1e-4), occluded, canonical, normals, sigmas, cell_size)

    def sample_parts(self, views: Int[Tensor, "slot n"], pixels: Tensor) -> Float[Tensor, "part slot n"]:
        return self.sample_maps(self.parts, views, pixels)

    def sample_maps(self, maps: Maps, views: Tensor, pixels: Tensor) -> Float[Tensor, "channel slot n"]:
        channels = (PyramidLevel(channel, self.cell_size) for channel in maps.unbind(dim=1))
        return torch.stack([sample_stack(channel, views, pixels[:, :, None])[..., 0] for channel in channels])

    def select_views(self, views: slice) -> "PredictedMaps":
        return PredictedMaps._make([*(maps[views] for maps in self[:-1]), self.cell_size])


def _sample_view(predictions: Sequence[Prediction], pixels: Float[Tensor, "n 2"]) -> DenseSamples:
    if predictions:
        return sample_predictions(predictions, pixels)
    logits = 30.0 * (torch.arange(len(Part)) == Part.SKIN)[:, None].expand(-1, len(pixels))
    zeros = torch.zeros(3, len(pixels))
    return DenseSamples(logits, zeros, zeros, zeros[:2] + UNKNOWN_SIGMA)
