"""Subject motion: per-view expression, neck and shoulder pose, as displacements of the rest shape."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import warp as wp
from jaxtyping import Bool, Float, Int
from torch import Tensor

from h3dnet.fields.volume import sample_trilinear
from h3dnet.fitting.camera_model import to_rotation_matrices
from h3dnet.fitting.readings import cauchy
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.box import Box
from h3dnet.geometry.head_frame import NECK_PIVOT, compute_height_above_body, compute_non_face_weight
from h3dnet.prior.shape_model import Points, ShapeModel
from h3dnet.runs.kernels import define_kernel

POSE_DOFS = 7
"""Pitch, yaw and roll of the body relative to the head; lateral and forward translation; and two shoulder lifts."""
FACE_BOX, CELL_MM = Box((-90.0, -114.0, 12.0), (90.0, 102.0, 144.0)), 6.0
_PIVOT = wp.vec3(*NECK_PIVOT)


@dataclass
class MotionPrior:
    """A heavy-tailed prior on motion: most subjects are static, but a few turn or smile strongly."""

    rotation_sigmas: tuple[float, float, float]
    translation_sigma_mm: float
    """Of the body relative to the head, for hand-held captures. Rotations are in radians."""
    expression_sigma: float
    """In units of the expression code."""
    static_sigma_scale: tuple[float, float]
    """Factors on the pose and expression sigmas for calibrated scenes, or if the camera orbited a static subject."""
    tail: float
    """Growth of each variance with the parameter's square and with its group's mean square."""
    neutral_expression_margin: float
    """A view's expression replaces the rest expression if its norm is smaller by this margin."""
    expression_cauchy_scale_mm: float
    """Expression displacement at which a view's weight halves, because the true displacement is approximate."""

    def create_motion(self, shape: ShapeModel, expressive: Tensor, reference_view: int, is_static: bool) -> "Motion":
        """Only `expressive` views have free expressions. `reference_view` is fixed to the rest pose."""
        nodes = FACE_BOX.lattice(CELL_MM, expressive.device)
        falloff = smoothstep(FACE_BOX.compute_inner_distance(nodes), 0, 2 * CELL_MM)
        falloff *= 1 - compute_non_face_weight(nodes, 1.1, 1.4)
        modes = shape.expression_modes(nodes.view(-1, 3)).unflatten(0, falloff.shape) * falloff[..., None, None]
        pose_scale, expression_scale = self.static_sigma_scale if is_static else (1, 1)
        pose = pose_scale * nodes.new_tensor([*self.rotation_sigmas, *[self.translation_sigma_mm] * 4])
        sigmas = torch.cat([pose, pose.new_full(modes.shape[-1:], expression_scale * self.expression_sigma)])
        posed = torch.arange(len(expressive), device=nodes.device)[:, None] != reference_view
        free = torch.where(torch.arange(len(sigmas), device=nodes.device) < POSE_DOFS, posed, expressive[:, None])
        modes = modes.permute(4, 3, 0, 1, 2).contiguous()
        return Motion(self, modes, sigmas, free & posed.any(), 0 * sigmas * free)


@dataclass(frozen=True)
class Motion:
    settings: MotionPrior
    modes: Float[Tensor, "mode 3 x y z"]
    sigmas: Float[Tensor, " dof"]
    free: Bool[Tensor, "view dof"]
    coefficients: Float[Tensor, "view dof"]
    """The pose parameters followed by the expression coefficients."""

    def __getitem__(self, views: slice) -> "Motion":
        return replace(self, free=self.free[views], coefficients=self.coefficients[views])

    def add_step(self, step: Float[Tensor, " unknown"]) -> "Motion":
        change = torch.zeros_like(self.coefficients).masked_scatter(self.free, step)
        return replace(self, coefficients=self.coefficients + change)

    def rebase_expression(self, rest_expression: Float[Tensor, " mode"]) -> tuple["Motion", Float[Tensor, " mode"]]:
        """Make the most neutral view's expression the rest expression. Return the new motion and the change."""
        expressions, expressive = self.coefficients[:, POSE_DOFS:], self.free[:, POSE_DOFS:]
        norms = (rest_expression + expressions).norm(dim=1)
        is_more_neutral = norms.min() < rest_expression.norm() - self.settings.neutral_expression_margin
        change = expressions[norms.argmin()] * is_more_neutral
        coefficients = torch.cat([self.coefficients[:, :POSE_DOFS], expressions - change * expressive], dim=1)
        return replace(self, coefficients=coefficients), change

    def compute_precisions(self) -> Float[Tensor, " unknown"]:
        """Return the prior precisions of the free parameters, reweighted at their current values."""
        groups = (self.coefficients / self.sigmas).square().tensor_split([POSE_DOFS], dim=1)
        scales = [1 + self.settings.tail * (group + group.mean(dim=1, keepdim=True)) for group in groups]
        return 1 / (self.sigmas.square() * torch.cat(scales, dim=1))[self.free]

    def compute_shifts(self, points: Points) -> Float[Tensor, "view n 3"]:
        shifts, weights = self.compute_expression_shifts(points), _compute_skinning_weights(points)
        _add_body_shifts(len(points), points, weights, self._rotations, self.coefficients[:, 3:POSE_DOFS], shifts)
        return shifts

    def compute_expression_shifts(self, points: Points) -> Float[Tensor, "view n 3"]:
        shifts, (views, volumes) = points.new_zeros(len(self.coefficients), *points.shape), self._expressions
        if len(views):
            inside = FACE_BOX.contains_points(points).nonzero()[:, 0]
            shifts[views[:, None], inside] = _sample_volumes(volumes, points[inside]).mT
        return shifts

    def compute_confidence(self, points: Points) -> Float[Tensor, "view n"]:
        return cauchy(self.compute_expression_shifts(points).norm(dim=-1), self.settings.expression_cauchy_scale_mm)

    def compute_jacobians(self, views: Int[Tensor, "*slot n"], points: Points) -> Float[Tensor, "*slot n 3 dof"]:
        """Return the Jacobian of each point's displacement in `views` with respect to that view's parameters."""
        body, left, right = _compute_skinning_weights(points).T
        offsets = (self._rotations[views] * (points - points.new_tensor(NECK_PIVOT))[:, None]).sum(dim=-1)
        jacobians = points.new_zeros(*views.shape, 3, len(self.sigmas))
        for axis, unit in enumerate(torch.eye(3, device=points.device)):
            jacobians[..., axis] = torch.linalg.cross(unit.expand_as(offsets), offsets * body[:, None])
        jacobians[..., 0, 3], jacobians[..., 2, 4] = body, body
        jacobians[..., 1, 5], jacobians[..., 1, 6] = body * left, body * right
        jacobians[..., POSE_DOFS:] = _sample_volumes(self.modes, points).permute(2, 1, 0)
        return jacobians

    @cached_property
    def _rotations(self) -> Float[Tensor, "view 3 3"]:
        return to_rotation_matrices(self.coefficients[:, :3])

    @cached_property
    def _expressions(self) -> tuple[Tensor, Float[Tensor, "batch 3 x y z"]]:
        views = self.coefficients[:, POSE_DOFS:].any(dim=1).nonzero()[:, 0]
        return views, torch.tensordot(self.coefficients[views, POSE_DOFS:], self.modes, dims=1)


def _compute_skinning_weights(points: Points) -> Float[Tensor, "n 3"]:
    """Return the weights of the body (0 on the head, 1 on the shoulders), left shoulder and right shoulder."""
    shoulders = (smoothstep(side * points[:, 0], 40, 180) for side in (1, -1))
    return torch.stack([smoothstep(compute_height_above_body(points), 10, -65), *shoulders], dim=1)


def _sample_volumes(volumes: Float[Tensor, "batch 3 x y z"], points: Points) -> Float[Tensor, "batch 3 n"]:
    values = sample_trilinear(volumes.flatten(0, 1), points.new_tensor(FACE_BOX.low), CELL_MM, points)
    return values.view(len(volumes), 3, len(points))


@define_kernel(1 << 15)
def _add_body_shifts(
    first: int,
    points: wp.array[wp.vec3],
    weights: wp.array[wp.vec3],
    rotations: wp.array[wp.mat33],
    translations: wp.array[wp.vec4],
    shifts: wp.array2d[wp.vec3],
) -> None:
    n = first + wp.tid()
    offset, weight = points[n] - _PIVOT, weights[n]
    if weight[0] > 0.0:
        for view in range(rotations.shape[0]):
            shift = translations[view]
            moved = rotations[view] @ offset + wp.vec3(shift[0], weight[1] * shift[2] + weight[2] * shift[3], shift[1])
            shifts[view, n] = shifts[view, n] + weight[0] * (moved - offset)
