"""Cameras from dense correspondences, for views without landmarks, such as profiles and rear views."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from h3dnet.fields.sdf import Sdf, sample_sdf
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras, make_pixel_grid
from h3dnet.geometry.parts import Part
from h3dnet.geometry.transforms import make_similarity
from h3dnet.io import problems
from h3dnet.io.capture import ImageRecord
from h3dnet.predictors.decoder import GEOMETRY_STRIDE, IMAGE_SIZE
from h3dnet.predictors.dense import BUST_WINDOW, CHIN_HEIGHT_MM, DenseSamples, Prediction, Window, predict_window
from h3dnet.preprocess.head_crops import HeadCrop
from h3dnet.preprocess.pnp import compute_camera_yaw, estimate_weak_perspective, refine_camera
from h3dnet.runs.threads import parallel_map

HEAD_WINDOW, SEARCH_SPAN_MM = Window((0.0, 10.0, 25.0), 380.0), 500.0
MAX_ITERATIONS, CONVERGED_SHIFT_MM = 3, 45.0
MAX_POINTS, MIN_POINTS = 800, 30
MIN_SUPPORT_MM2, MAX_SIGMA_MM = 12_000.0, 30.0
"""A valid camera has inliers that cover this area of the head. An inlier's residual is within its sigma."""


class Registration(NamedTuple):
    camera: Cameras
    support_mm2: float
    samples: DenseSamples  # Of the head's pixels.


def register_views(
    faceless: Sequence[HeadCrop], posed: Sequence[HeadCrop], mean_sdf: Sdf, device: torch.device
) -> tuple[list[HeadCrop], list[ImageRecord]]:
    """Return the crops of the uncropped `faceless` views that show a head, and the records of the others."""
    if not faceless:
        return [], []
    frontal = min(posed, key=lambda crop: abs(compute_camera_yaw(crop.camera)))
    frontal_camera = frontal.camera.crop_intrinsics(np.negative(frontal.origin).tolist())
    crops = parallel_map(lambda crop: _register_view(crop, frontal_camera, mean_sdf, device), faceless)
    failed = [view for view, crop in zip(faceless, crops, strict=True) if not crop]
    records = [view.mark_rejected(problems.NOT_REGISTERED if view.face else problems.NO_FACE) for view in failed]
    return list(filter(None, crops)), records


def _register_view(crop: HeadCrop, frontal_camera: Cameras, mean_sdf: Sdf, device: torch.device) -> HeadCrop | None:
    """Return `crop` with its camera, cropped to the head, or None if it shows no head.

    The search starts where `frontal_camera` sees the head, then in the entire image, then in the rotated image.
    """
    up = frontal_camera.rotations[0, :2, 1].numpy()
    roll = round(np.arctan2(up[0], -up[1]) / (np.pi / 2)) * np.pi / 2
    starts = [(replace(frontal_camera, intrinsics=crop.camera.intrinsics), BUST_WINDOW)]
    starts += [_frame_image(crop, roll + turns * np.pi / 2) for turns in (0, 1, -1, 2)]
    for camera, window in starts:
        registration = _track_head(crop, camera, window, device)
        if registration and registration.support_mm2 > MIN_SUPPORT_MM2:
            camera = _align_normals(registration, mean_sdf)
            return replace(crop, camera=camera, face=None).crop_to_head()  # The landmarks of a profile are unreliable.
    return None


def _align_normals(registration: Registration, mean_sdf: Sdf) -> Cameras:
    """Orbit the camera about the visible points, to the yaw at which the mean head has the predicted normals.

    The points of a profile are nearly coplanar, so their projections leave the yaw uncertain by about 10 degrees.
    """
    camera, _, (_, canonical, normals, sigmas) = registration
    expected = torch.nn.functional.normalize(sample_sdf(mean_sdf, canonical.T.contiguous()).gradients.detach(), dim=1)
    camera_from_head = Rotation.align_vectors(normals.T.numpy(), expected.numpy(), sigmas[1].pow(-2).numpy())[0]
    pivot = np.average(canonical.T.double().numpy(), axis=0, weights=sigmas[0].pow(-2).numpy())
    ray = pivot - camera.centres[0].numpy()
    x, _, z = camera_from_head.inv().apply(camera.rotations[0].numpy() @ ray)
    orbit = Rotation.from_euler("y", np.arctan2(x, z) - np.arctan2(ray[0], ray[2])).as_matrix()
    return camera.apply_transform(make_similarity(orbit, pivot - orbit @ pivot))


def _frame_image(crop: HeadCrop, roll: float) -> tuple[Cameras, Window]:
    """Return a camera and a window that covers its entire image, with the head's axis at `roll` from the vertical."""
    intrinsics = crop.camera.intrinsics[0].numpy()
    rotation = Rotation.from_euler("xz", [np.pi, roll]).as_matrix()
    centre = np.array([0, 0, intrinsics[0, 0] * SEARCH_SPAN_MM / max(crop.image.shape)])
    return Cameras.from_single_view(intrinsics, rotation, centre), Window((0.0, 0.0, 0.0), SEARCH_SPAN_MM)


def _track_head(crop: HeadCrop, camera: Cameras, window: Window, device: torch.device) -> Registration | None:
    """Alternate prediction and PnP until the window that was predicted is centred on the head."""
    for _ in range(MAX_ITERATIONS):
        if not (registration := solve_dense_pnp(predict_window(crop.image, camera, window, device), camera)):
            return None
        corners = camera.centres.new_tensor(HEAD_WINDOW.centre) + camera.centres.new_tensor([[0, 120, 0], [0, -120, 0]])
        (before, _), (after, depths) = (view.project_points(corners) for view in (camera, registration.camera))
        shift_mm = float(((after - before).norm(dim=2) * depths).max() / camera.focals)
        if shift_mm < CONVERGED_SHIFT_MM and window.centre != (0, 0, 0):
            break
        camera, window = registration.camera, HEAD_WINDOW
    return registration


def solve_dense_pnp(prediction: Prediction, camera: Cameras) -> Registration | None:
    """Fit the pose of `camera` to the head pixels of `prediction`. Return None if there are too few."""
    size, intrinsics = IMAGE_SIZE // GEOMETRY_STRIDE, camera.intrinsics[0].numpy()
    cells = GEOMETRY_STRIDE * (make_pixel_grid(size, size) + 0.5) - 0.5
    homogeneous = torch.linalg.solve(prediction.window_from_image, torch.nn.functional.pad(cells, (0, 1), value=1).T)
    samples = prediction.sample_pixels(pixels := (homogeneous[:2] / homogeneous[2]).T)
    is_subject = samples.logits.softmax(dim=0)[[Part.BACKGROUND, Part.OCCLUDER]].sum(dim=0) < 0.2
    is_head = is_subject & (samples.sigmas[0] < MAX_SIGMA_MM) & (samples.canonical[1] > CHIN_HEIGHT_MM)
    indices = is_head.nonzero()[:, 0]
    if len(indices) < MIN_POINTS:
        return None
    indices = indices[:: (stride := len(indices) // MAX_POINTS + 1)]
    points, sigmas = samples.canonical.T[indices].double().numpy(), samples.sigmas[0, indices].double().numpy()
    targets: Array = pixels[indices].double().numpy()
    fitted = refine_camera(estimate_weak_perspective(points, targets, sigmas, intrinsics), points, targets, sigmas)
    projected, depths = (tensor[0].numpy() for tensor in fitted.project_points(torch.from_numpy(points)))
    mm_per_pixel = np.median(depths) / intrinsics[0, 0]
    inlier_count = (mm_per_pixel * np.linalg.norm(projected - targets, axis=1) < sigmas).sum()
    cell_mm = mm_per_pixel * float((pixels[size**2 // 2 + size // 2] - pixels[size**2 // 2 + size // 2 + 1]).norm())
    head_samples = DenseSamples._make(rows[:, indices] for rows in samples)
    return Registration(fitted, float(stride * inlier_count * cell_mm**2), head_samples)
