"""A z-buffer rasteriser for densely sampled surfaces."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import max_pool2d


def rasterise_points(
    pixels: Float[Tensor, "view n 2"], depths: Float[Tensor, "view n"], width: int, height: int, radius: int
) -> Float[Tensor, "view height width"]:
    """Return the minimum depth of square splats with a side of 2 * `radius` + 1 pixels, or infinity where empty."""
    margin = radius + 1  # Points outside the image are clamped into a border that no output pixel depends on.
    rows, columns = height + 2 * margin, width + 2 * margin
    x, y = (pixels + (margin + 0.5)).unbind(dim=-1)
    indices = y.clamp(0, rows - 1).long() * columns + x.clamp(0, columns - 1).long()
    buffer = depths.new_full((len(depths), rows * columns), -torch.inf).scatter_reduce_(1, indices, -depths, "amax")
    return -max_pool2d(buffer.view(-1, rows, columns), 2 * radius + 1, stride=1)[:, 1:-1, 1:-1]


def rasterise_silhouette(pixels: Float[Tensor, "n 2"], width: int, height: int, radius: int) -> Bool[Tensor, "h w"]:
    """Return the morphological closing of the points' pixels, which fills gaps of up to 2 * `radius` pixels."""
    padding = 2 * radius
    depths = rasterise_points(pixels[None] + radius, 0 * pixels[None, :, 0], width + padding, height + padding, radius)
    return max_pool2d(depths, padding + 1, stride=1)[0].isfinite()
