"""The inputs of a reconstruction method, with their uncertainties."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from h3dnet.io.scene import Scene
from h3dnet.predictors.dense import BUST_WINDOW, FACE_WINDOW, Prediction, Window, predict_window
from h3dnet.predictors.eyes import Eye, find_eyes
from h3dnet.predictors.roi import normalise_image
from h3dnet.preprocess.head_pose import MAX_EXACT_RESIDUAL_MM, MAX_VIEWS, HeadPose, estimate_head_pose
from h3dnet.prior.prior import Anchors
from h3dnet.runs.threads import Memo, parallel_map


class PoseSigma(NamedTuple):
    """Standard deviations of the camera pose error."""

    pointing_deg: float
    roll_deg: float
    orbit_deg: float
    distance: float  # Relative to the camera distance.


EXACT_POSE_SIGMA = PoseSigma(0.03, 0.01, 0.01, 0.0002)
APPROXIMATE_POSE_SIGMA = PoseSigma(1, 1, 0.7, 0.01)
ESTIMATED_POSE_SIGMA = PoseSigma(2, 10, 12, 0.15)
REAR_YAW_DEG = 115.0
"""This yaw exceeds the range of neck rotation, so a camera beyond it has moved around a static subject."""
PREDICTED_MASK_SIGMA_MM = 0.2


@dataclass(frozen=True)
class Observations:
    scene: Scene  # The images, masks and cameras.
    head_pose: HeadPose  # The head pose and its landmark observations, with per-landmark sigmas.
    pose_sigma: PoseSigma
    mask_sigma_mm: float  # Silhouette error in addition to that of a calibrated scene.
    use_body: Sequence[bool]
    """Per view, whether the body is used. The head can rotate between hand-held images, so only one of them is."""
    invalid_mask_views: Collection[int] = ()  # The IDs of the views whose silhouettes are ignored.
    shows_head: bool = True  # False for other objects, which the dense predictor does not know.
    _predictions: Memo = field(default_factory=Memo, repr=False, compare=False)

    @classmethod
    def from_head_pose(cls, scene: Scene, head_pose: HeadPose) -> "Observations":
        capture, cosines = scene.capture, head_pose.compute_view_directions(scene.cameras.centres.numpy())[:, 2]
        sigma = APPROXIMATE_POSE_SIGMA if head_pose.max_residual_mm > MAX_EXACT_RESIDUAL_MM else EXACT_POSE_SIGMA
        sigma = ESTIMATED_POSE_SIGMA if capture.cameras_guessed else sigma
        is_static = not capture.subject_moves or cosines.min() < np.cos(np.radians(REAR_YAW_DEG))
        use_body = ((np.arange(len(scene)) == cosines.argmax()) | is_static).tolist()
        return cls(scene, head_pose, sigma, PREDICTED_MASK_SIGMA_MM * capture.masks_made, use_body)

    @cached_property
    def eyes(self) -> Mapping[int, list[Eye]]:
        """The eye landmarks of each view whose face landmarks were used, by view index."""
        scene, faces = self.scene, self.head_pose.faces
        indices = [landmarks.view for landmarks in self.head_pose.landmarks if scene.views[landmarks.view] in faces]
        return {i: find_eyes(normalise_image(scene.images[i], scene.masks[i]), faces[scene.views[i]]) for i in indices}

    def predict_views(self, device: torch.device) -> list[list[Prediction]]:
        """Return each view's predictions for the bust and the face. Of many views, only a few need the latter."""
        scene, face_views = self.scene, {landmarks.view for landmarks in self.head_pose.landmarks}
        cameras = scene.cameras.apply_transform(np.linalg.inv(self.head_pose.world_from_head))

        def predict_once(job: tuple[int, Window]) -> Prediction:
            image, camera = scene.images[job[0]], cameras[[job[0]]]
            return self._predictions.get_or_compute(
                (scene.views[job[0]], job[1]), lambda: predict_window(image, camera, job[1], device)
            )

        indices = range(len(scene)) if self.shows_head else ()
        jobs = [(index, BUST_WINDOW) for index in indices]
        is_photo_set = len(scene) <= MAX_VIEWS or not (self.is_calibrated or scene.records[0].track)
        jobs += [(index, FACE_WINDOW) for index in indices if index in face_views or is_photo_set]
        results = dict(zip(jobs, parallel_map(predict_once, jobs), strict=True))
        return [[results[job] for job in jobs if job[0] == index] for index in range(len(scene))]

    @property
    def is_calibrated(self) -> bool:
        """Whether the cameras are accurate enough that inconsistent views indicate a calibration error."""
        return self.pose_sigma != ESTIMATED_POSE_SIGMA

    @property
    def has_registered_views(self) -> bool:
        """Whether any camera was initialised without landmarks or calibration, and so has a larger initial error."""
        return not self.is_calibrated and len(self.head_pose.faces) < len(self.scene)


def build_observations(scene: Scene, anchors: Anchors) -> Observations:
    return Observations.from_head_pose(scene, estimate_head_pose(scene, anchors))
