"""Rotated square regions of interest (ROIs) and image normalisation for the face models."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.transforms import make_rotation_2d

INPUT_SIZE = 192  # The side of an ROI crop, in pixels.


class RotatedRoi(NamedTuple):
    centre: Array
    side: float
    roll: float = 0.0  # In radians, from the image x axis toward the y axis.

    def to_image(self, points: Array) -> Array:
        """Transform `points` from crop pixels to image pixels. An optional third column of depths is scaled equally."""
        scale = self.side / INPUT_SIZE
        pixels = self.centre + scale * (points[:, :2] - INPUT_SIZE / 2) @ make_rotation_2d(self.roll).T
        return np.column_stack([pixels, scale * points[:, 2:]])

    def from_image(self, points: Array) -> Array:
        return (points[:, :2] - self.centre) @ make_rotation_2d(self.roll) * INPUT_SIZE / self.side + INPUT_SIZE / 2

    def crop_image(self, image: Image.Image) -> Array:
        """Return the ROI of `image` resampled to INPUT_SIZE, with values in [0, 1]."""
        downscale, radius = max(int(self.side / INPUT_SIZE), 1), 0.75 * self.side
        low = (self.centre - radius).clip(0, np.subtract(image.size, 1)).astype(int)
        high = (self.centre + radius).clip(low + 1, image.size).astype(int)
        region = image.reduce(downscale, (*low.tolist(), *high.tolist()))
        linear, corner = make_rotation_2d(self.roll) * self.side / INPUT_SIZE, self.to_image(np.zeros((1, 2)))[0] - low
        affine = (np.column_stack([linear, corner]) / downscale).ravel().tolist()
        cropped = region.transform((INPUT_SIZE, INPUT_SIZE), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
        return np.asarray(cropped) / 255


def normalise_image(image: ImageArray, mask: ImageArray | None) -> Image.Image:
    """Normalise the exposure of `image`, and fill the pixels outside `mask` with grey to remove bystanders."""
    step = max(image.shape) // 256 + 1
    samples = image[::step, ::step]
    samples = samples[mask[::step, ::step] > 127] if mask is not None and mask[::step, ::step].max() > 127 else samples
    gain = 215 / max(np.percentile(samples, 98), 1)
    subject = Image.fromarray(image).point(lambda value: min(255, round(value * gain)))
    if mask is None:
        return subject
    return Image.composite(subject, Image.new("RGB", subject.size, (96, 96, 96)), Image.fromarray(mask))
