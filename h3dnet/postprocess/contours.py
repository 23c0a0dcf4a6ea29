"""Refinement of eyelid, lip and pupil points from the frontal image. The warp is too smooth to locate them exactly."""

import numpy as np
import torch

from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import compute_yaws
from h3dnet.geometry.keypoints import ANATOMICAL_KEYPOINTS, CONTOUR_KEYPOINTS
from h3dnet.prior.shape_model import ShapeModel

MAX_YAW_DEG, MAX_OFFSET_MM, EYE_PIVOT_DEPTH_MM = 25.0, 5.0, 10.0
LIP_LANDMARK_INDICES = {
    "upper_lip": 0, "lower_lip": 17, "upper_stomion": 13, "lower_stomion": 14,
    "right_lip_peak": 37, "right_upper_lip": 40, "right_lips": 61, "right_lower_lip": 84,
    "left_lip_peak": 267, "left_upper_lip": 270, "left_lips": 291, "left_lower_lip": 314,
    "right_upper_stomion": 81, "right_lower_stomion": 178, "left_upper_stomion": 311, "left_lower_stomion": 402,
}  # fmt: skip


def refine_contours(views: PosedViews, warp: ShapeModel) -> dict[str, Array]:
    """Return the warped contour points and pupils in the head frame, projected onto the rays of their detections."""
    canonical = CONTOUR_KEYPOINTS | {name: ANATOMICAL_KEYPOINTS[name] for name in ("left_pupil", "right_pupil")}
    warped = warp.from_canonical(views.to_tensor(np.array([*canonical.values()])))
    view, detections = views.select_view(index := views.batch.frontal_view), _get_detections(views)
    pixels, confidence = np.hsplit(np.array([detections.get(name, [0, 0, 0]) for name in canonical], float), [2])
    rays = view.cameras.generate_rays(0, warped.new_tensor(views.batch.to_crop_pixels(index, pixels)))
    posed = view.apply_motion(warped).view(-1, 3)
    offsets = rays.get_points(((posed - rays.origins) * rays.directions).sum(dim=1)) - posed
    # Assume that the eyes converge on the camera. A gaze shift moves both pupils equally and preserves their distance.
    offsets[-2:] += EYE_PIVOT_DEPTH_MM * (rays.directions[-2:] - rays.directions[-2:].mean(dim=0))
    offsets[-2:] -= offsets[-2:].mean(dim=0)
    weights = warped.new_tensor(confidence[:, 0]) * (offsets.norm(dim=1) < MAX_OFFSET_MM)
    weights[-2:] = weights[-2:].min()
    if view.motion:
        weights *= view.motion.compute_confidence(warped)[0]
    return dict(zip(canonical, torch.addcmul(warped, weights[:, None], offsets).cpu().double().numpy(), strict=True))


def _get_detections(views: PosedViews) -> dict[str, list[float]]:
    """Return [x, y, confidence] for each contour point and pupil in the most frontal view."""
    observations, view = views.observations, views.batch.frontal_view
    if view not in observations.eyes or abs(compute_yaws(views.cameras.centres.cpu().numpy())[view]) > MAX_YAW_DEG:
        return {}
    points = observations.head_pose.faces[observations.scene.views[view]].points
    detections = {name: [*points[index, :2], 1.0] for name, index in LIP_LANDMARK_INDICES.items()}
    for side, eye in zip(("right", "left"), observations.eyes[view], strict=True):
        lids = {"eye_outer": eye.upper_lid[0], "eye": eye.upper_lid[-1]}
        for name, lid in (("upper", eye.upper_lid), ("lower", eye.lower_lid)):
            lids |= {f"{name}_lid_outer": lid[3], f"{name}_lid_inner": lid[5]}
        detections |= {f"{side}_{name}": [*pixel, eye.confidence] for name, pixel in lids.items()}
        detections[f"{side}_pupil"] = [*eye.iris, eye.openness]
    return detections
