"""Consistency checks between cameras and masks: all mask centroids must triangulate to one point."""

from collections.abc import Sequence

import numpy as np
import torch
import trimesh

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras, triangulate_rays

MIN_FOCAL = 0.1
"""The minimum focal length, as a fraction of the image's longer side."""
MAX_RESIDUAL = 2.0
"""The maximum distance from a mask's centroid to the triangulated point, in radii of that mask."""
MAX_CENTRE_OFFSET = 0.04
"""The offset of the principal point from the centre, as a fraction of the image size, that suggests a resize."""


def check_cameras(cameras: Cameras, masks: Sequence[ImageArray], names: Sequence[str]) -> None:
    for focal, mask, name in zip(cameras.focals.tolist(), masks, names, strict=True):
        if focal < MIN_FOCAL * max(mask.shape):
            raise InputError(f"The intrinsics of {name} have a focal length of {focal:.3g}: it should be in pixels.")
    centroids, radii = (np.array(values) for values in zip(*map(_measure_mask, masks), strict=True))
    rays = cameras.generate_rays(torch.arange(len(masks)), torch.from_numpy(centroids))
    origins, directions, radii_rad = rays.origins.numpy(), rays.directions.numpy(), radii / cameras.focals.numpy()
    if (target := triangulate_rays(origins, directions)) is None:
        return
    behind = np.einsum("nd,nd->n", target - origins, directions) <= 0
    if behind.mean() > 0.5:
        raise InputError(
            "The cameras face away from the subject: use OpenCV's axes (+Y down, +Z forward), not OpenGL's."
        )
    residuals = np.arccos((trimesh.unitize(target - origins) * directions).sum(axis=1).clip(-1, 1)) / radii_rad
    if residuals.max() > MAX_RESIDUAL:
        index = int(behind.argmax() if behind.any() else residuals.argmax())
        cause = "faces away from the subject" if behind.any() else "does not project the subject onto its mask"
        raise InputError(f"The camera of {names[index]} {cause}{diagnose_calibration(cameras, masks)}.")


def diagnose_calibration(cameras: Cameras, masks: Sequence[ImageArray]) -> str:
    """Return the likely cause of inconsistent `cameras` as a clause to append to an error message, or ""."""
    centres = cameras.intrinsics[:, :2, 2].numpy() / [mask.shape[::-1] for mask in masks]
    # Resizing shifts all principal points along the image diagonal, which cropping rarely does.
    is_resized = np.ptp(centres) < 2 * MAX_CENTRE_OFFSET and abs(centres.mean() - 0.5) > MAX_CENTRE_OFFSET
    return "; the intrinsics seem to be for a different image size" if is_resized else ""


def _measure_mask(mask: ImageArray) -> tuple[Array, float]:
    """Return the centroid and the radius of `mask`, in pixels."""
    stride = max(mask.shape) // 256 + 1
    pixels = stride * np.argwhere(mask[::stride, ::stride] > 127)[:, ::-1]
    pixels = pixels if len(pixels) else np.argwhere(mask > 127)[:, ::-1]
    return pixels.mean(axis=0), float(np.sqrt(2 * pixels.var(axis=0).sum())) + 1
