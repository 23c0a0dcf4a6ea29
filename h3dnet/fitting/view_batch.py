"""The immutable inputs of a fit: a scene's images, cropped to the head and stacked on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import skimage.measure
import torch
from jaxtyping import Bool, Float, Int, UInt8
from PIL import Image
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize

from h3dnet.errors import FitError
from h3dnet.fitting.filters import Stack, blur_images, downsample_images, upsample_images
from h3dnet.fitting.image_pyramid import ImagePyramid
from h3dnet.fitting.predicted_maps import PredictedMaps
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras, compute_pitches
from h3dnet.geometry.transforms import get_scale, transform_points
from h3dnet.preprocess.observations import REAR_YAW_DEG, Observations

CROP_RADIUS_MM, CROP_MARGIN_MM, FILL_BLUR_MM = 420.0, 30.0, 8.0
LATERAL_YAW_DEG = 70.0
LANDMARK_PITCH_DEG = 20.0
"""The anchors are calibrated on level views. At this pitch, the sigmas of the landmarks are doubled."""
IGNORED_DILATION = 6
"""In pixels. A mask boundary this close to an ignored region may be that region's boundary."""


class Silhouettes(NamedTuple):
    """Points in order along the boundaries of the valid masks."""

    views: Int[Tensor, " n"]
    pixels: Float[Tensor, "n 2"]
    lengths: Float[Tensor, " n"]
    """The boundary length that each point represents, in mm."""
    fill: Float[Tensor, " n"]
    """The fraction of each point's neighbourhood that is inside the mask."""


@dataclass(frozen=True)
class ViewBatch:
    """Pixel coordinates are those of the crops, and 3D coordinates are in the head frame."""

    observations: Observations
    initial_cameras: Cameras
    scene_from_crop: Float[Tensor, "view 3 3"]
    sizes: Int[Tensor, "view 2"]
    """Width and height of each crop. The stacks are padded by edge replication."""
    pixel_mm: Float[Tensor, " view"]
    """The size of a pixel at the head."""
    colours: Float[Tensor, "view 3 height width"]
    masks: Stack
    ignored: Stack | None
    """1 on the pixels that the scene ignores, and on occluders. None if there are neither."""
    predictions: PredictedMaps
    shows_body: Bool[Tensor, " view"]
    valid_masks: Bool[Tensor, " view"]
    pyramid: ImagePyramid

    @classmethod
    def from_observations(cls, observations: Observations, device: torch.device, pixel_mm: float) -> "ViewBatch":
        """Finer images are downsampled to about `pixel_mm`, which bounds the time and memory of a fit."""
        scene = observations.scene
        cameras = scene.cameras.apply_transform(np.linalg.inv(observations.head_pose.world_from_head))
        centres, depths = (tensor[:, 0] for tensor in cameras.project_points(cameras.centres.new_zeros(1, 3)))
        crops, matrices = [], []
        for index, (view, mask) in enumerate(zip(scene.views, scene.masks, strict=True)):
            layers = [scene.images[index], mask, *([scene.ignored.get(view, 0 * mask)] if scene.ignored else ())]
            scene_pixel_mm = float(depths[index] / cameras.focals[index])
            crop, matrix = _crop_layers(layers, centres[index].numpy(), scene_pixel_mm, pixel_mm)
            crops.append(crop.to(device))
            matrices.append(matrix)
        cameras = replace(cameras, intrinsics=torch.stack(matrices) @ cameras.intrinsics)
        stack, pixel_sizes = _stack_crops(crops), (depths / cameras.focals).to(device, torch.float32)
        scene_from_crop = torch.stack(matrices).inverse()
        predictions = PredictedMaps.from_predictions(
            observations.predict_views(device), scene_from_crop, stack[:, 3], pixel_sizes
        )
        ignored = stack[:, 4] if scene.ignored else None
        if predictions.occluded.any():
            occluded = upsample_images(predictions.occluded[:, 0], predictions.cell_size, stack.shape)
            ignored = occluded if ignored is None else ignored.maximum(occluded)
        return cls(
            observations,
            cameras.to(device, torch.float64),
            scene_from_crop,
            torch.tensor([crop.shape[:0:-1] for crop in crops], device=device),
            pixel_sizes,
            stack[:, :3],
            stack[:, 3],
            None if ignored is None else _dilate_masks(ignored),
            predictions,
            torch.tensor(observations.use_body, device=device),
            torch.tensor([view not in observations.invalid_mask_views for view in scene.views], device=device),
            ImagePyramid(stack[:, :3], stack[:, 3], pixel_sizes),
        )

    def select_views(self, views: slice) -> "ViewBatch":
        """Slice the tensors. `observations`, and what is derived from it, still covers all views."""
        names = "initial_cameras", "scene_from_crop", "sizes", "pixel_mm", "colours", "masks", "ignored", "shows_body"
        sliced = {name: value[views] for name in names if (value := getattr(self, name)) is not None}
        sliced |= {"pyramid": self.pyramid.select_views(views), "predictions": self.predictions.select_views(views)}
        return replace(self, **sliced, valid_masks=self.valid_masks[views])

    def to_crop_pixels(self, view: int, pixels: Array) -> Array:
        return np.linalg.solve(self.scene_from_crop[view].numpy(), np.c_[pixels, np.ones(len(pixels))].T).T[:, :2]

    @cached_property
    def frontal_view(self) -> int:
        return int(normalize(self.initial_cameras.centres, dim=1)[:, 2].argmax())

    @cached_property
    def is_rear(self) -> Bool[Tensor, " view"]:
        """Whether each view is behind the profile, where little of the face is visible."""
        return normalize(self.initial_cameras.centres, dim=1)[:, 2] < np.cos(np.radians(REAR_YAW_DEG))

    @cached_property
    def is_lateral(self) -> Bool[Tensor, " view"]:
        """Whether each view is a profile or a rear view, in which at most one eye is visible."""
        return normalize(self.initial_cameras.centres, dim=1)[:, 2] < np.cos(np.radians(LATERAL_YAW_DEG))

    @cached_property
    def cues(self) -> Mapping[str, Sequence[Float[Tensor, "channel height width"]]]:
        """The scene's named maps, uncropped."""
        cues = self.observations.scene.cues.items()
        return {name: [self.masks.new_tensor(array).movedim(2, 0) for array in arrays] for name, arrays in cues}

    @cached_property
    def landmarks(self) -> list[Float[Tensor, "n 7"]]:
        """For each view with a face: rows of (view, pixel, canonical point, sigma), in ascending order of sigma."""
        head_from_world, tables = np.linalg.inv(self.observations.head_pose.world_from_head), []
        for face in self.observations.head_pose.landmarks:
            points = transform_points(head_from_world, face.origin + 500 / get_scale(head_from_world) * face.directions)
            pixels = self.initial_cameras[[face.view]].project_points(self.masks.new_tensor(points, dtype=torch.double))
            pitch_deg = compute_pitches(self.initial_cameras.centres.cpu().numpy())[face.view]
            sigmas = face.sigmas * (1 + (pitch_deg / LANDMARK_PITCH_DEG) ** 2)
            table = np.column_stack([np.full(len(points), face.view), pixels[0][0].cpu(), face.anchors, sigmas])
            tables.append(self.masks.new_tensor(table[np.argsort(face.sigmas)]))
        return tables

    @cached_property
    def silhouettes(self) -> Silhouettes:
        rows = [np.zeros((0, 3))]
        for view, mask in enumerate(blur_images(self.masks, torch.ones_like(self.pixel_mm)).cpu().numpy()):
            width, height = self.sizes[view].tolist()
            contours = skimage.measure.find_contours(mask[:height, :width], 0.5) if self.valid_masks[view] else ()
            rows += [np.insert(contour, 0, view, axis=1) for contour in contours]
        table = self.masks.new_tensor(np.concatenate(rows))
        if self.ignored is not None:
            table = table[self.ignored[table.long().unbind(dim=1)] < 0.5]
        views = table[:, 0].long()
        fill = blur_images(downsample_images(self.masks, 4), FILL_BLUR_MM / 4 / self.pixel_mm)
        y, x = (table[:, 1:] / 4).long().T
        return Silhouettes(views, table[:, [2, 1]], 0.8 * self.pixel_mm[views], fill[views, y, x])


def _dilate_masks(masks: Stack) -> Stack:
    side = 2 * IGNORED_DILATION + 1
    return max_pool2d(max_pool2d(masks, (1, side), 1, (0, IGNORED_DILATION)), (side, 1), 1, (IGNORED_DILATION, 0))


def _crop_layers(
    layers: Sequence[ImageArray], centre: Array, pixel_mm: float, min_pixel_mm: float
) -> tuple[UInt8[Tensor, "channel height width"], Tensor]:
    """Crop an image and its masks around the subject. Also return the matrix from image pixels to crop pixels."""
    factor, spans = max(1, round(min_pixel_mm / pixel_mm)), []
    for axis, position in enumerate(centre):
        occupied = layers[1].max(axis=axis) > 127
        indices = np.flatnonzero(occupied & (np.abs(np.arange(len(occupied)) - position) * pixel_mm < CROP_RADIUS_MM))
        if not len(indices):
            raise FitError(f"A mask has no pixel within {CROP_RADIUS_MM:g} mm of the head: check the cameras.")
        margin = int(CROP_MARGIN_MM / pixel_mm) + 2 * factor
        spans.append(slice(max(int(indices[0]) - margin, 0), indices[-1] + margin))
    bands = [band for layer in layers for band in Image.fromarray(layer[spans[1], spans[0]]).reduce(factor).split()]
    x, y = ((0.5 - span.start) / factor - 0.5 for span in spans)
    matrix = torch.tensor([[1 / factor, 0, x], [0, 1 / factor, y], [0, 0, 1]], dtype=torch.float64)
    return torch.from_numpy(np.stack([np.asarray(band) for band in bands])), matrix


def _stack_crops(crops: Sequence[Tensor]) -> Float[Tensor, "view channel height width"]:
    stack = torch.empty(len(crops), *np.max([crop.shape for crop in crops], axis=0).tolist(), device=crops[0].device)
    for crop, padded in zip(crops, stack, strict=True):
        _, rows, columns = crop.shape
        padded[:, :rows, :columns] = crop
        padded[:, :rows, columns:] = padded[:, :rows, columns - 1 : columns]
        padded[:, rows:] = padded[:, rows - 1 : rows]
    return stack.div_(255)
