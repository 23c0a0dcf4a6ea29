"""Projection of the rest shape into each view, through the subject's motion and the camera."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from h3dnet.fitting.camera_model import CameraModel
from h3dnet.fitting.motion import Motion
from h3dnet.fitting.readings import Quadratic
from h3dnet.prior.shape_model import Points


@dataclass(frozen=True)
class ViewParameters:
    """The per-view unknowns: all camera offsets, followed by the free motion parameters."""

    camera_model: CameraModel
    motion: Motion | None = None
    frees_motion: bool = True

    def add_step(self, step: Float[Tensor, " unknown"]) -> "ViewParameters":
        camera_step, motion_step = step.tensor_split([self.camera_model.offsets.numel()])
        motion = self.motion.add_step(motion_step) if self.motion and self.frees_motion else self.motion
        return replace(self, camera_model=self.camera_model.add_step(camera_step), motion=motion)

    def compute_shifts(self, views: Int[Tensor, "*slot n"], points: Points) -> Float[Tensor, "*slot n 3"]:
        if not self.motion:
            return points.new_zeros(*views.shape, 3)
        return self.motion.compute_shifts(points)[views, torch.arange(len(points), device=points.device)]

    def linearise_projection(self, views: Int[Tensor, "slot n"], points: Points) -> tuple[Tensor, Tensor]:
        """Return each point's pixel in its `views`, and the pixel's Jacobian with respect to the point."""
        return self.camera_model.cameras.linearise_projection(views, points + self.compute_shifts(views, points))

    def compute_jacobians(self, views: Int[Tensor, " n"], points: Points) -> Float[Tensor, "n 3 unknown"]:
        """Return the displacements of `points` that are equivalent in `views` to a unit change of each unknown."""
        return self.scatter_blocks(views[None], self.compute_blocks(views[None], points))

    def compute_blocks(self, views: Int[Tensor, "slot n"], points: Points) -> Float[Tensor, "slot n 3 dof"]:
        """Return the Jacobian columns of each view's parameters only."""
        jacobians = self.camera_model.compute_point_jacobians(views, points)
        if self.motion and self.frees_motion:
            return torch.cat([jacobians, self.motion.compute_jacobians(views, points)], dim=3)
        return jacobians

    def scatter_blocks(self, views: Int[Tensor, "slot n"], blocks: Tensor) -> Float[Tensor, "n row unknown"]:
        """Scatter per-view `blocks` (slot x n x row x dof) into the columns of all unknowns, summed over slots."""
        indices, count = self.column_indices
        return scatter_columns(blocks, indices[views], count + 1)[..., :count]

    @cached_property
    def column_indices(self) -> tuple[Int[Tensor, "view dof"], int]:
        """The global index of each view's parameters, and the number of unknowns, which fixed parameters map to."""
        offsets = self.camera_model.offsets
        indices = torch.arange(count := offsets.numel(), device=offsets.device).view_as(offsets)
        if self.motion and self.frees_motion:
            free, total = self.motion.free, count + int(self.motion.free.sum())
            motion_indices = torch.where(free, count - 1 + free.flatten().cumsum(0).view_as(free), total)
            return torch.cat([indices, motion_indices], 1), total
        return indices, count

    def compute_prior_cost(self, camera_weight: float) -> Quadratic:
        precision, offsets = camera_weight * self.camera_model.compute_precision(), self.camera_model.offsets.flatten()
        if self.motion and self.frees_motion:
            precision = torch.block_diag(precision, self.motion.compute_precisions().diag().double())
            offsets = torch.cat([offsets, self.motion.coefficients[self.motion.free]])
        return Quadratic(precision, precision @ offsets)


def scatter_columns(
    blocks: Float[Tensor, "slot n row dof"], columns: Int[Tensor, "slot n dof"], width: int
) -> Float[Tensor, "n row width"]:
    dense = blocks.new_zeros(*blocks.shape[1:3], width)
    for indices, values in zip(columns, blocks, strict=True):
        dense.scatter_add_(2, indices[:, None].expand_as(values), values)
    return dense
