"""Foreground masks from the dense predictor, refined to the image's edges."""

from dataclasses import replace

import numpy as np
import scipy.ndimage
import torch
from PIL import Image

from h3dnet.geometry.arrays import ImageArray
from h3dnet.geometry.cameras import Cameras, make_pixel_grid
from h3dnet.geometry.parts import Part
from h3dnet.geometry.regions import compute_mask_sdf, resize_map
from h3dnet.io.mask_files import is_region_mask
from h3dnet.predictors.dense import BUST_WINDOW, predict_window
from h3dnet.preprocess.head_crops import HeadCrop
from h3dnet.preprocess.matting import refine_matte

MATTE_SIZE, MATTE_RADIUS_MM = 1024, 4.0  # The maximum image size for matting, and its approximate search radius.
GRID_SIZE = 320  # The predictions are sampled on a grid of at most this size.
BORDER_MM = 5.0  # The predictor labels the padding as background, so the mask is extended from inside this border.
MIN_SUBJECT_FRACTION = 0.85


def ensure_mask(crop: HeadCrop, device: torch.device) -> HeadCrop:
    if crop.mask is not None:
        return crop
    mask, usable = make_mask(crop.image, crop.camera, device), crop.usable
    if usable is not None and not is_region_mask(usable) and np.mean(mask[usable > 127] > 127) > MIN_SUBJECT_FRACTION:
        return replace(crop, mask=usable, usable=None)  # The ignored pixels are the background.
    return replace(crop, mask=mask)


def make_mask(image: ImageArray, camera: Cameras, device: torch.device) -> ImageArray:
    """Return the mask of the subject and of what occludes it. `camera` is in the head frame."""
    prediction = predict_window(image, camera, BUST_WINDOW, device)
    grid_shape = np.ceil(np.array(image.shape[:2]) * GRID_SIZE / max(image.shape)).astype(int)
    pixels = (make_pixel_grid(*grid_shape) + 0.5) * torch.tensor(image.shape[:2] / grid_shape).flip(0).float() - 0.5
    depth = camera.project_points(camera.centres.new_tensor([BUST_WINDOW.centre]))[1]
    pixels_per_mm, size = float(camera.focals / depth), torch.tensor(image.shape[1::-1])
    margin = BORDER_MM * pixels_per_mm
    samples = prediction.sample_pixels(pixels.clamp(min=margin).minimum(size - margin))
    log_odds = (samples.logits[Part.SKIN :].logsumexp(dim=0) - samples.logits[Part.BACKGROUND]).view(*grid_shape)

    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((MATTE_SIZE, MATTE_SIZE), Image.Resampling.BILINEAR)
    shape = np.array(thumbnail.size[::-1])
    labels, _ = scipy.ndimage.label(resize_map(log_odds.numpy(), shape // 2) > 0)
    # The subject is the component with the most precise correspondences, which is not always the largest.
    precisions = resize_map(samples.sigmas[0].view(*grid_shape).pow(-2).numpy(), shape // 2)
    subject = labels == 1 + np.bincount(labels.ravel(), precisions.ravel(), 2)[1:].argmax()
    distances = -2 * resize_map(compute_mask_sdf(scipy.ndimage.binary_fill_holes(subject)), shape)
    radius = max(MATTE_RADIUS_MM * pixels_per_mm * shape.max() / max(image.shape), 2)
    alpha = (255 * refine_matte(np.asarray(thumbnail), distances, radius)).astype(np.uint8)
    return np.array(Image.fromarray(alpha).resize(image.shape[1::-1], Image.Resampling.BILINEAR))
