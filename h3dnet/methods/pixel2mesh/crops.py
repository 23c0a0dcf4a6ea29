"""The network input: every view warped to an upright virtual camera centred on the subject."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
import torch
from jaxtyping import UInt8
from PIL import Image
from torch import Tensor

from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.transforms import make_similarity
from h3dnet.io.scene import Scene

CROP_SIZE, SPAN_MM, CENTRE = 176, 440.0, np.array([0, -25.0, 20])
CHANNELS = 6  # RGB, mask, validity (inside the source image), and signed distance to the mask boundary.
SDF_SCALE_PIXELS = 8.0
FRAME_FROM_OBJECT = make_similarity(np.eye(3), CENTRE, 300.0)  # Maps a unit-size object to the extent of a head.


class Crops(NamedTuple):
    pixels: UInt8[Tensor, "view channel height width"]
    cameras: Cameras


def crop_views(scene: Scene, frame_from_world: Array) -> Crops:
    source = scene.cameras.apply_transform(frame_from_world)
    centres = source.centres.numpy()
    focal_lengths = CROP_SIZE / SPAN_MM * np.linalg.norm(centres - CENTRE, axis=1)
    cameras = Cameras.from_look_at(centres, CENTRE, focal_lengths, CROP_SIZE)
    homographies = source.intrinsics @ source.rotations @ cameras.rotations.mT @ torch.linalg.inv(cameras.intrinsics)
    factors = (source.focals / cameras.focals).round().clamp(min=1).int().tolist()
    crops = [_warp_view(*view) for view in zip(scene.images, scene.masks, homographies.numpy(), factors, strict=True)]
    return Crops(torch.from_numpy(np.stack(crops)), cameras.to(torch.device("cpu"), torch.float32))


def _warp_view(image: ImageArray, mask: ImageArray, image_from_crop: Array, downscale: int) -> ImageArray:
    # Pillow's pixel centres are at half-integer coordinates.
    pixel_shift = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    warp = np.diag([1, 1, downscale]) @ pixel_shift @ image_from_crop @ np.linalg.inv(pixel_shift)
    options = (CROP_SIZE, CROP_SIZE), Image.Transform.PERSPECTIVE, tuple(warp.flat[:8] / warp[2, 2])
    colours, alpha, validity = (
        np.asarray(Image.fromarray(array).reduce(downscale).transform(*options, Image.Resampling.BILINEAR))
        for array in (image, mask, np.full_like(mask, 255))
    )
    # Pixels outside the source image are unknown, so the image border is not a mask boundary.
    edt = scipy.ndimage.distance_transform_edt
    distances = edt(alpha < 128) - edt((alpha >= 128) | (validity < 255)) * (alpha >= 128)
    mask_sdf = (127.5 + 127.5 * np.tanh(distances / SDF_SCALE_PIXELS) * (validity > 0)).astype(np.uint8)
    return np.dstack([colours, alpha, validity, mask_sdf]).transpose(2, 0, 1)
