"""Two-band decomposition of the input images, sampled at points of the head."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import trimesh
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate

from h3dnet.fitting.filters import blur_images
from h3dnet.geometry.arrays import Array, ImageArray, smoothstep
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.surface import Surface, SurfacePoints

BAND_SIGMA_MM, MIN_PIXEL_MM, LOG_OFFSET = 1.6, 0.2, 0.05
MAX_DETAIL, CAUCHY_SCALE = 0.15, 0.2  # In log colour. MAX_DETAIL clips specular highlights in the high band.


class ImageBands(NamedTuple):
    """An image's log colour in a high- and a low-frequency band, with its camera in the head frame."""

    high_band: Tensor
    low_band: Tensor
    camera: Cameras

    @classmethod
    def from_image(cls, image: ImageArray, camera: Cameras) -> "ImageBands":
        pixel_mm = float(camera.centres.norm() / camera.focals)
        factor = max(int(MIN_PIXEL_MM / pixel_mm), 1)
        pixels = torch.from_numpy(np.array(Image.fromarray(image).reduce(factor))).permute(2, 0, 1)[None]
        log_image, sigma = (pixels / 255).add_(LOG_OFFSET).log_(), BAND_SIGMA_MM / pixel_mm / factor
        stride, (height, width) = max(int(sigma / 1.5), 1), log_image.shape[2:]
        low_band = blur_images(avg_pool2d(log_image, stride, ceil_mode=True), torch.tensor([sigma / stride]))
        low_band = interpolate(low_band, scale_factor=stride, mode="bilinear")[..., :height, :width]
        camera = camera.scale_intrinsics(1 / factor).to(pixels.device, torch.float32)
        return cls(log_image.sub_(low_band).clamp_(max=MAX_DETAIL), low_band, camera)

    def sample_band(self, band: Tensor, points: Tensor) -> Tensor:
        grid = (2 * self.camera.project_points(points)[0] + 1) / points.new_tensor(band.shape[:1:-1]) - 1
        return grid_sample(band, grid[:, None], align_corners=False)[0, :, 0].T


def compute_view_weights(views: Sequence[ImageBands], head: Surface, samples: SurfacePoints, colours: Array) -> Array:
    """Return view x sample weights from viewing angle, occlusion and agreement with `colours`, which motion breaks."""
    points, normals = samples.interpolate_values(head.vertices), samples.interpolate_values(head.normals)
    expected, weights = np.log(samples.interpolate_values(colours) + LOG_OFFSET), np.zeros((len(views), len(points)))
    for weight, view in zip(weights, views, strict=True):
        directions = trimesh.unitize(view.camera.centres.numpy() - points)
        weight[:] = smoothstep((directions * normals).sum(axis=1), 0.15, 1) ** 3
        front_facing = np.flatnonzero(weight)
        weight[front_facing[head.cast_rays((points + normals)[front_facing], directions[front_facing])[0]]] = 0
        residuals = view.sample_band(view.low_band, torch.tensor(points).float()).numpy() - expected
        residuals -= np.median(residuals[weight >= weight.max() / 2], axis=0)
        weight /= (1 + np.square(residuals / CAUCHY_SCALE).mean(axis=1)) ** 2
    return np.square(weights) / (np.square(weights).sum(axis=0) + 1e-5)
