"""Pinhole cameras with OpenCV axes (+X right, +Y down, +Z forward) and pixel centres at integer coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.head_frame import FACE_CENTRE

MIN_PARALLAX_DEG = 8.0


class Rays(NamedTuple):
    origins: Float[Tensor, "*n 3"]
    directions: Float[Tensor, "*n 3"]  # Unit length.

    def get_points(self, depths: Float[Tensor, " *n"]) -> Float[Tensor, "*n 3"]:
        return self.origins + depths[..., None] * self.directions

    def select_rays(self, indices: Tensor) -> "Rays":
        return Rays(self.origins[indices], self.directions[indices])


@dataclass(frozen=True)
class Cameras:
    intrinsics: Float[Tensor, "view 3 3"]
    rotations: Float[Tensor, "view 3 3"]  # Camera from world.
    centres: Float[Tensor, "view 3"]

    @classmethod
    def from_projections(cls, projections: Array) -> "Cameras":
        """Decompose 3 x 4 `projections` K[R|t], each defined up to a non-zero scale factor."""
        factors = []
        for projection in projections:
            matrix = projection / np.abs(projection[:, :3]).max()
            matrix = matrix * np.sign(np.linalg.det(matrix[:, :3]))
            upper, rotation = scipy.linalg.rq(matrix[:, :3])
            signs = np.sign(np.diag(upper))
            centre = -np.linalg.solve(matrix[:, :3], matrix[:, 3])
            factors.append((upper * signs / abs(upper[2, 2]), signs[:, None] * rotation, centre))
        return cls(*(torch.from_numpy(np.stack(factor)) for factor in zip(*factors, strict=True)))

    @classmethod
    def from_look_at(cls, centres: Array, target: Array, focal: float | Array, size: int) -> "Cameras":
        """Build cameras at `centres` that face `target`, with +Y up, for square images of `size` pixels."""
        positions = torch.from_numpy(centres)
        forward = normalize(torch.from_numpy(target) - positions, dim=1)
        right = normalize(torch.linalg.cross(forward, positions.new_tensor([[0, 1, 0]])), dim=1)
        intrinsics = positions.new_zeros(len(positions), 3, 3)
        intrinsics[:, :2, 2], intrinsics[:, 2, 2] = (size - 1) / 2, 1
        intrinsics[:, 0, 0] = intrinsics[:, 1, 1] = positions.new_tensor(focal)
        return cls(intrinsics, torch.stack([right, torch.linalg.cross(forward, right), forward], dim=1), positions)

    @classmethod
    def from_single_view(cls, intrinsics: Array, rotation: Array, centre: Array) -> "Cameras":
        return cls(*(torch.from_numpy(array)[None] for array in (intrinsics, rotation, centre)))

    @classmethod
    def from_batches(cls, batches: Sequence["Cameras"]) -> "Cameras":
        return cls(*(torch.cat([getattr(batch, field.name) for batch in batches]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, views: Sequence[int] | slice) -> "Cameras":
        indices = views if isinstance(views, slice) else list(views)
        return Cameras(self.intrinsics[indices], self.rotations[indices], self.centres[indices])

    @property
    def focals(self) -> Float[Tensor, " view"]:
        return (self.intrinsics[:, 0, 0] * self.intrinsics[:, 1, 1]).sqrt()

    @property
    def projections(self) -> Float[Tensor, "view 3 4"]:
        return self.intrinsics @ torch.cat([self.rotations, -self.rotations @ self.centres[..., None]], dim=-1)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Cameras":
        return Cameras(*(tensor.to(device, dtype) for tensor in (self.intrinsics, self.rotations, self.centres)))

    def crop_intrinsics(self, offset: Sequence[int]) -> "Cameras":
        """Return the cameras for images cropped with their top left corner at the pixel `offset` (x, y)."""
        intrinsics = self.intrinsics.clone()
        intrinsics[:, :2, 2] -= intrinsics.new_tensor(offset)
        return Cameras(intrinsics, self.rotations, self.centres)

    def scale_intrinsics(self, scale_x: float, scale_y: float | None = None) -> "Cameras":
        """Return the cameras for images resized by `scale_x` and `scale_y`, which defaults to `scale_x`."""
        scale_y = scale_y or scale_x
        resize = [[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]]
        return Cameras(self.intrinsics.new_tensor(resize) @ self.intrinsics, self.rotations, self.centres)

    def apply_transform(self, new_from_world: Array) -> "Cameras":
        """Return the cameras in the coordinate frame defined by the 4 x 4 similarity `new_from_world`."""
        transform = self.centres.new_tensor(new_from_world)
        linear = transform[:3, :3]
        rotation = linear / linear[0].norm()
        return Cameras(self.intrinsics, self.rotations @ rotation.T, self.centres @ linear.T + transform[:3, 3])

    def project_points(
        self, points: Float[Tensor, "*view n 3"]
    ) -> tuple[Float[Tensor, "view n 2"], Float[Tensor, "view n"]]:
        """Return the pixel coordinates (x, y) of `points`, and their depths along each optical axis."""
        projections = self.projections
        homogeneous = projections[..., :3] @ points.mT + projections[..., 3:]
        depths = homogeneous[:, 2]
        return (homogeneous[:, :2] / depths[:, None].clamp(min=1e-9)).mT, depths

    def linearise_projection(
        self, views: Int[Tensor, "slot n"], points: Float[Tensor, "*slot n 3"]
    ) -> tuple[Float[Tensor, "slot n 2"], Float[Tensor, "slot n 2 3"]]:
        """Return the pixel of each point in each of its `views`, and the Jacobian d(pixel)/d(point)."""
        projections = self.projections.flatten(1).T[:, views].unflatten(0, (3, 4))  # Point axis last, for SIMD.
        x, y, z = points.unbind(dim=-1)
        x_column, y_column, z_column, translation = projections.unbind(dim=1)
        homogeneous = translation.addcmul(x_column, x).addcmul(y_column, y).addcmul(z_column, z)
        depths = homogeneous[2].clamp(min=1)
        pixels = homogeneous[:2] / depths
        jacobians = (projections[:2, :3] - pixels[:, None] * projections[2, :3]) / depths
        return pixels.movedim(0, -1), jacobians.movedim((0, 1), (-2, -1))

    def generate_rays(self, views: Tensor | int, pixels: Float[Tensor, "n 2"]) -> Rays:
        world_from_pixel = (self.rotations.mT @ torch.linalg.inv(self.intrinsics))[views]
        directions = (world_from_pixel[..., :2] * pixels[:, None]).sum(dim=-1) + world_from_pixel[..., 2]
        return Rays(self.centres[views].expand_as(directions), normalize(directions, dim=-1))


def make_pixel_grid(height: int, width: int) -> Float[Tensor, "n 2"]:
    """Return the (x, y) coordinates of all pixels in row-major order."""
    return torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).float()


def angles_to_directions(yaws_deg: Array, pitches_deg: Array) -> Array:
    """Return unit vectors for yaw angles about +Y. Yaw 0 is +Z, and positive pitch is upward."""
    yaw, pitch = np.radians(yaws_deg), np.radians(pitches_deg)
    return np.stack([np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)], axis=-1)


def compute_yaws(centres: Array) -> Array:
    """Return the yaw in degrees of head-frame camera `centres`, positive toward the subject's left."""
    x, _, z = (centres - FACE_CENTRE).T
    return np.degrees(np.arctan2(x, z))


def compute_pitches(centres: Array) -> Array:
    """Return the pitch in degrees of head-frame camera `centres`, positive upward."""
    x, y, z = (centres - FACE_CENTRE).T
    return np.degrees(np.arctan2(y, np.hypot(x, z)))


def compute_orthogonal_projectors(directions: Array) -> Array:
    """Return the matrices that project onto the plane orthogonal to each of the unit `directions`."""
    return np.eye(3) - directions[:, :, None] * directions[:, None]


def triangulate_rays(origins: Array, directions: Array) -> Array | None:
    """Return the least-squares intersection of the rays, or None if they are nearly parallel."""
    projectors = compute_orthogonal_projectors(directions)
    if np.linalg.eigvalsh(projectors.sum(axis=0))[0] < 1 - np.cos(np.radians(MIN_PARALLAX_DEG)):
        return None
    return np.linalg.solve(projectors.sum(axis=0), np.einsum("nij,nj->i", projectors, origins))


def compute_parallax(cameras: Cameras) -> float:
    """Return the sine of the best triangulation angle at the face between two cameras in the head frame."""
    directions = normalize(cameras.centres - cameras.centres.new_tensor(FACE_CENTRE), dim=1)
    return float((1 - (directions @ directions.T).square().min()).clamp(min=0).sqrt())


def triangulate_optical_axes(cameras: Cameras) -> Array | None:
    """Return the intersection of the optical axes, or None if they are nearly parallel."""
    return triangulate_rays(cameras.centres.numpy(), cameras.rotations[:, 2].numpy())


def sample_farthest_directions(directions: Array, count: int) -> list[int]:
    """Return the indices of at most `count` unit `directions`, selected by farthest point sampling."""
    indices, max_cosines = [0], directions @ directions[0]
    while len(indices) < min(count, len(directions)):
        max_cosines[indices] = np.inf
        indices.append(int(max_cosines.argmin()))
        max_cosines = np.maximum(max_cosines, directions @ directions[indices[-1]])
    return sorted(indices)
