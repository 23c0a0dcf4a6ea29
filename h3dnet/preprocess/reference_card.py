"""Detection of an ID-1 reference card on the forehead: an approximate camera and the card's edge pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import map_coordinates

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras
from h3dnet.io.capture import ImageRecord
from h3dnet.io.input_source import InputSource
from h3dnet.io.problems import SHOWS_CARD
from h3dnet.preprocess.card_outline import Outline, find_outline
from h3dnet.preprocess.head_crops import HeadCrop
from h3dnet.preprocess.pnp import compute_camera_yaw
from h3dnet.preprocess.view_selection import select_uncalibrated_views
from h3dnet.prior.prior import Anchors
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.threads import parallel_map

FOREHEAD_POINT, CELL_MM = np.array([0, 85.0, 108]), 0.4
"""The origin, in the head frame, of the search plane in front of the mean head's forehead, and its resolution."""
MAX_CARD_YAW_DEG = 20.0


class CardDetection(NamedTuple):
    name: str
    image: ImageArray
    camera: Cameras  # Approximate, in the head frame.
    focal_sigma: float
    sides: list[Array]  # The edge pixels of each side, in the order of SIDE_NORMALS.
    corners: Array  # In the search plane, anticlockwise from the top right.


def find_card(source: InputSource, anchors: Anchors) -> CardDetection:
    """Detect the reference card in `source`, which holds a single image."""
    try:
        (crop, *_), _, _ = select_uncalibrated_views(replace(source, name="card="), anchors, RunLogger())
        name = next(source.iter_images()).name
    except InputError as error:
        raise InputError(str(error)) from None  # Drop the preview image, so that no report includes it.
    if not (outline := _find_card_outline(crop)):
        raise InputError(f"No card was found on the forehead in {name}: hold it flat and level, with 4 edges visible.")
    sides = [_project_plane_points(crop.camera, side) for side in outline.sides]
    return CardDetection(name, crop.image, crop.camera, crop.record.focal_sigma, sides, outline.corners)


def reject_card_images(crops: Sequence[HeadCrop]) -> tuple[list[HeadCrop], list[ImageRecord]]:
    """Return the retained crops and the records of crops with a card. A single frontal crop is never rejected."""
    frontal = [crop for crop in crops if abs(compute_camera_yaw(crop.camera)) < MAX_CARD_YAW_DEG]
    outlines = parallel_map(_find_card_outline, frontal) if len(frontal) > 1 else []
    rejected = [crop.record for crop, outline in zip(frontal, outlines, strict=False) if outline]
    if len(rejected) == len(crops):
        return list(crops), []
    retained = [crop for crop in crops if crop.record not in rejected]
    return retained, [record.mark_rejected(SHOWS_CARD) for record in rejected]


def _find_card_outline(crop: HeadCrop) -> Outline | None:
    pixel_mm = float((crop.camera.centres - torch.from_numpy(FOREHEAD_POINT)).norm() / crop.camera.focals)
    downscale = max(int(CELL_MM / pixel_mm), 1)
    log_image = 0.6 * np.log(np.array(Image.fromarray(crop.image).reduce(downscale)) / 255 + 0.15)
    camera = crop.camera.scale_intrinsics(1 / downscale)

    def sample_colours(points: Array) -> Array:
        pixels = _project_plane_points(camera, points).reshape(-1, 2).T[::-1]
        channels = [map_coordinates(log_image[..., channel], pixels, order=1, mode="nearest") for channel in range(3)]
        return np.stack(channels, axis=-1).reshape(*points.shape[:-1], 3)

    return find_outline(sample_colours, max(pixel_mm, CELL_MM))


def _project_plane_points(camera: Cameras, points: Array) -> Array:
    """Project `points` in the search plane to pixels."""
    head_points = FOREHEAD_POINT + np.pad(points.reshape(-1, 2), [(0, 0), (0, 1)])
    return camera.project_points(torch.from_numpy(head_points))[0][0].numpy().reshape(points.shape)
