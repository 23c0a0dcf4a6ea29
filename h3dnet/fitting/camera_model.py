"""Camera refinement: seven degrees of freedom per camera, as offsets from the initial calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import scipy.optimize
import torch
import warp as wp
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import pad

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.head_frame import FACE_CENTRE, FACE_FRONT
from h3dnet.geometry.transforms import make_similarity, transform_points
from h3dnet.preprocess.observations import EXACT_POSE_SIGMA, PoseSigma
from h3dnet.preprocess.pnp import ESTIMATED_FOCAL_SIGMA
from h3dnet.runs.kernels import define_kernel

DOFS = 7
"""Tilt, pan and roll about the camera; two orbit angles about the head; distance; and perspective (dolly zoom)."""
ORBIT_DOFS = slice(3, 5)
DIFF_STEP = 1e-5
MIN_FOCAL_SIGMA = 1e-4
FOCAL_TAIL = 4.0
"""Growth of the focal length's sigma per unit of its offset."""
_Projection: Any = wp.types.matrix((3, 4), float)


@dataclass(frozen=True)
class CameraModel:
    initial: Cameras
    """In double precision."""
    sigma: PoseSigma = EXACT_POSE_SIGMA
    lenses: Sequence[int] = (0,)
    focal_sigmas: Sequence[float] = (0.0,)
    """Views with equal `lenses` entries have one focal length, with this relative sigma."""
    updated_offsets: Float[Tensor, "view dof"] | None = None

    @cached_property
    def offsets(self) -> Float[Tensor, "view dof"]:
        zeros = self.initial.centres.new_zeros(len(self.initial), DOFS)
        return zeros if self.updated_offsets is None else self.updated_offsets

    @cached_property
    def cameras(self) -> Cameras:
        cameras = self.initial if self.updated_offsets is None else self.build_cameras(self.offsets)
        return cameras.to(self.offsets.device, torch.float32)

    @cached_property
    def _derivatives(self) -> Float[Tensor, "view dof 3 4"]:
        """Of the projection matrices."""
        steps = DIFF_STEP * pad(torch.eye(DOFS), (0, 0, 0, 1)).to(self.offsets)
        projections = self.build_cameras(self.offsets + steps[:, None]).projections
        return ((projections[:-1] - projections[-1]) / DIFF_STEP).float().transpose(0, 1).contiguous()

    def add_step(self, step: Float[Tensor, " dof"]) -> "CameraModel":
        offsets = self.offsets + step.view(-1, DOFS)
        offsets[:, -1].clamp_(-0.85, 3)
        return replace(self, updated_offsets=offsets)

    def compute_precision(self) -> Float[Tensor, "dof dof"]:
        (pointing, roll, orbit), offsets = np.radians(self.sigma[:3]), self.offsets
        sigmas = offsets.new_tensor([pointing, pointing, roll, orbit, orbit, self.sigma.distance, MIN_FOCAL_SIGMA])
        covariance = sigmas.square().repeat(len(offsets)).diag()
        # The prior on a focal length is Cauchy, reweighted at each step, so that the images can overrule EXIF.
        lenses, sigmas = offsets.new_tensor(self.lenses), offsets.new_tensor(self.focal_sigmas)
        sigmas = torch.hypot(sigmas, FOCAL_TAIL * offsets[:, -1] * (sigmas > 0)).clamp(max=ESTIMATED_FOCAL_SIGMA)
        covariance[DOFS - 1 :: DOFS, DOFS - 1 :: DOFS] += (lenses[:, None] == lenses) * sigmas[:, None] * sigmas
        return torch.linalg.inv(covariance)

    def compute_point_jacobians(self, views: Int[Tensor, "slot n"], points: Tensor) -> Float[Tensor, "slot n 3 dof"]:
        """Return the displacements of `points` that are equivalent in `views` to a unit change of each offset."""
        shifts = points.new_empty(*views.shape, DOFS, 3)
        axes = self.cameras.rotations / self.cameras.focals[:, None, None]
        _write_jacobians(len(points), self.cameras.projections, self._derivatives, axes, views, points, shifts)
        return shifts.mT

    def estimate_gauge_transform(self) -> Array:
        """Return the rigid transform that cancels the cameras' common motion and restores the input frame."""
        points = np.add(FACE_CENTRE, list(product((-50, 50), (-60, 60), (-10, 60))))
        initial = self.initial.to(torch.device("cpu"), torch.float64)
        refined = self.build_cameras(self.offsets).to(torch.device("cpu"), torch.float64)
        target = refined.project_points(torch.from_numpy(points))[0]

        def to_matrix(pose: Array) -> Array:
            return make_similarity(Rotation.from_rotvec(pose[:3] / 100).as_matrix(), pose[3:])

        def compute_residuals(pose: Array) -> Array:
            moved = torch.from_numpy(transform_points(to_matrix(pose), points))
            return (initial.project_points(moved)[0] - target).numpy().ravel()

        return to_matrix(scipy.optimize.least_squares(compute_residuals, np.zeros(6)).x)

    def build_cameras(self, offsets: Float[Tensor, "*trial view dof"]) -> Cameras:
        initial, pivot = self.initial, offsets.new_tensor(FACE_FRONT)
        rotation, orbit = (
            to_rotation_matrices(offsets[..., :3]),
            to_rotation_matrices(pad(offsets[..., ORBIT_DOFS], (0, 1))),
        )
        zoom = 1 / (1 + offsets[..., 6:])
        head = (initial.rotations @ (pivot - initial.centres)[..., None])[..., 0] * offsets[..., 5:6].exp()
        head = torch.cat([head[..., :2], head[..., 2:] * zoom], dim=-1)
        intrinsics = initial.intrinsics * pad(torch.cat([zoom, zoom], dim=-1), (0, 1), value=1.0)[..., None, :]
        rotations = rotation @ orbit @ initial.rotations
        return Cameras(intrinsics, rotations, pivot - (rotations.mT @ rotation @ head[..., None])[..., 0])


def to_rotation_matrices(vectors: Float[Tensor, "*view 3"]) -> Float[Tensor, "*view 3 3"]:
    identity = torch.eye(3).to(vectors).expand(*vectors.shape, 3)
    return torch.linalg.matrix_exp(torch.linalg.cross(identity, vectors[..., None, :]))


@define_kernel(4096)
def _write_jacobians(
    first: int,
    projections: wp.array[_Projection],
    derivatives: wp.array2d[_Projection],
    axes: wp.array[wp.mat33],
    views: wp.array2d[wp.int64],
    points: wp.array[wp.vec3],
    shifts: wp.array3d[wp.vec3],
) -> None:
    """`axes` are the camera rotation matrices divided by the focal lengths."""
    n = first + wp.tid()
    point = wp.vec4(points[n][0], points[n][1], points[n][2], 1.0)
    for slot in range(views.shape[0]):
        view = int(views[slot, n])
        projected = projections[view] @ point
        inverse_depth = 1.0 / wp.max(projected[2], 1.0)
        for dof in range(DOFS):
            derivative = derivatives[view, dof] @ point
            flow = derivative - projected * (derivative[2] * inverse_depth)
            shifts[slot, n, dof] = flow[0] * axes[view][0] + flow[1] * axes[view][1]
