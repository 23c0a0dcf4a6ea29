"""A batch of views under the current estimate of their cameras and of the subject's motion."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fitting.camera_model import CameraModel
from h3dnet.fitting.filters import sample_stack
from h3dnet.fitting.motion import Motion
from h3dnet.fitting.view_batch import ViewBatch
from h3dnet.fitting.view_parameters import ViewParameters
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.head_frame import is_on_body, make_skull_core_points
from h3dnet.preprocess.observations import Observations
from h3dnet.prior.shape_model import Points

UNOBSERVED_MM = 500.0
MAX_UNCOVERED_FRACTION = 0.04
"""Of the skull's core. A mask that excludes more may cover only the skin, without the hair."""


@dataclass(frozen=True)
class PosedViews:
    """Pixel coordinates are those of the batch's crops."""

    batch: ViewBatch
    parameters: ViewParameters

    @classmethod
    def from_observations(cls, observations: Observations, device: torch.device, pixel_mm: float) -> "PosedViews":
        batch, scene = ViewBatch.from_observations(observations, device, pixel_mm), observations.scene
        model = CameraModel(batch.initial_cameras, observations.pose_sigma, *scene.capture.get_lenses(scene.views))
        views = cls(batch, ViewParameters(model))
        if not observations.head_pose.landmarks:
            return views
        outside_mask, outside_frame = views.compute_mask_distances(views.to_tensor(make_skull_core_points()))
        covers_skull = ((outside_mask > 0) & (outside_frame == 0)).float().mean(dim=1) <= MAX_UNCOVERED_FRACTION
        return replace(views, batch=replace(batch, valid_masks=batch.valid_masks & covers_skull))

    def __len__(self) -> int:
        return len(self.batch.masks)

    @property
    def observations(self) -> Observations:
        return self.batch.observations

    @property
    def device(self) -> torch.device:
        return self.batch.masks.device

    @property
    def cameras(self) -> Cameras:
        return self.parameters.camera_model.cameras

    @property
    def motion(self) -> Motion | None:
        return self.parameters.motion

    def to_tensor(self, values: Any) -> Tensor:
        return self.batch.masks.new_tensor(values)

    def replace_parameters(self, **changes: Any) -> "PosedViews":
        return replace(self, parameters=replace(self.parameters, **changes))

    def select_view(self, view: int, camera_view: int | None = None) -> "PosedViews":
        """Return one view, with its own camera or that of `camera_view`."""
        views, source = slice(view, view + 1), view if camera_view is None else camera_view
        camera = self.cameras[[source]].to(self.device, torch.float64)
        recrop = self.batch.scene_from_crop[view].inverse() @ self.batch.scene_from_crop[source]
        model = CameraModel(replace(camera, intrinsics=recrop.to(self.device) @ camera.intrinsics))
        parameters = ViewParameters(model, self.motion and self.motion[views])
        return PosedViews(self.batch.select_views(views), parameters)

    def get_uncropped_cameras(self) -> Cameras:
        cameras = self.cameras.to(torch.device("cpu"), torch.float64)
        return replace(cameras, intrinsics=self.batch.scene_from_crop @ cameras.intrinsics)

    def apply_motion(self, points: Points) -> Float[Tensor, "*view n 3"]:
        return points + self.motion.compute_shifts(points) if self.motion else points

    def project_points(self, points: Points) -> tuple[Float[Tensor, "view n 2"], Float[Tensor, "view n"]]:
        """Return the pixels and depths of points on the rest shape."""
        return self.cameras.project_points(self.apply_motion(points))

    def sample_parts(self, points: Points, visibility: Float[Tensor, "view n"]) -> Float[Tensor, "part n"]:
        """Average the part probabilities over each point's three best views, scaled by its highest visibility."""
        weights, views = visibility.topk(min(3, len(visibility)), dim=0)
        probabilities = self.batch.predictions.sample_parts(
            views, self.parameters.linearise_projection(views, points)[0]
        )
        return (probabilities * normalize(weights.square(), p=1, dim=0)).sum(dim=1) * weights[0]

    def compute_mask_distances(self, points: Points) -> tuple[Float[Tensor, "view n"], Float[Tensor, "view n"]]:
        """Return each point's signed distance to each mask, and its distance to the observed region, in mm."""
        batch, (pixels, depths) = self.batch, self.project_points(points)
        clamped = torch.minimum(pixels.clamp(min=0), batch.sizes[:, None] - 1)
        views = torch.arange(len(self), device=points.device)[:, None].expand_as(depths)
        distances = sample_stack(batch.pyramid.mask_distances, views, clamped[:, :, None])[..., 0]
        mm_per_pixel = depths.clamp(min=1) / self.cameras.focals[:, None]
        unobserved = UNOBSERVED_MM * (~batch.shows_body[:, None] & is_on_body(points))
        if batch.ignored is not None:
            unobserved += UNOBSERVED_MM * sample_stack(batch.ignored, views, clamped[:, :, None])[..., 0]
        outside_frame = torch.add(*(pixels - clamped).abs().unbind(dim=-1)) * mm_per_pixel + unobserved
        return distances * mm_per_pixel / batch.pixel_mm[:, None], outside_frame
