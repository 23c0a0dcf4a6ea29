"""The head frame, in which priors are defined: millimetres, +X to the subject's left, +Y up, +Z forward.

The origin lies between the ears. The mean nose tip is at (0, 4, 131) and the crown at y = 145.
"""

from collections.abc import Callable

import numpy as np
import torch
import trimesh
from torch import Tensor

from h3dnet.geometry.arrays import Array, smoothstep
from h3dnet.geometry.box import Box

BOUNDS = Box((-280.0, -270.0, -230.0), (280.0, 240.0, 190.0))
"""Contains any head, including hair and shoulders."""

HEAD_BOX = Box((-112.0, -110.0, -40.0), (112.0, 130.0, 156.0))
"""The front and sides of the head, which a fit samples most densely."""

FEATURES_BOX = Box((-104.0, -96.0, -32.0), (104.0, 84.0, 144.0))
"""The face and ears, which need finer grids than the rest."""

EYES_BOX = Box((-57.0, 18.0, 72.0), (57.0, 54.0, 112.0))

FACIAL_FEATURES = [((32, 42), (28, 21)), ((0, -9), (20, 8)), ((0, -35), (32, 15))]
"""The (x, y) centres and radii, on the left half, of the eye with its brow, the nostrils and the lips."""

FACE_FRONT = np.array([0, 5.0, 95])
FACE_CENTRE = (0.0, 10.0, 50.0)  # The origin for yaw angles, and the pivot for camera rotations.

SKULL_CENTRE = np.array([0, 40.0, 15])

NECK_PIVOT = np.array([0.0, -50.0, -5.0])

PARTS = ("skin", "hair", "clothes")
SKIN, HAIR, CLOTHES = range(len(PARTS))

FLOOR_MM = -255.0  # The y coordinate, below the shoulders, at which meshes are clipped.


def clip_below_shoulders(sdf: Callable[[Tensor], Tensor], floor_mm: float = FLOOR_MM) -> Callable[[Tensor], Tensor]:
    return lambda points: sdf(points).maximum(floor_mm - points[:, 1])


def make_skull_core_points() -> Array:
    """Return points on an ellipsoid that is contained in any skull."""
    return (0, 45, 20) + (52, 68, 64) * trimesh.creation.icosphere(2).vertices.view(np.ndarray)


def compute_face_radii(points: Tensor) -> Tensor:
    """Return the normalised radius in the face ellipsoid (< 1 inside). Evaluation protocols define other regions."""
    x, y, z = points.unbind(dim=-1)
    return ((x / 74).square() + ((y - 2) / 92).square() + ((z - 105) / 78).square() + 1e-12).sqrt()


def compute_non_face_weight(points: Tensor, start: float = 0.95, end: float = 1.4) -> Tensor:
    """Return 0 on the face, where the prior is reliable, rising to 1 where hair or clothes are possible."""
    return smoothstep(compute_face_radii(points), start, end)


def compute_skin_weight(points: Tensor) -> Tensor:
    """Return 1 for face `points` on plain skin, falling to 0 on FACIAL_FEATURES."""
    centres, radii = points.new_tensor(FACIAL_FEATURES).unbind(dim=1)
    mirrored_xy = points[:, None, :2].clone()
    mirrored_xy[..., 0].abs_()
    return smoothstep(((mirrored_xy - centres) / radii).norm(dim=2).amin(dim=1), 0.9, 1.2)


def compute_eye_weight(points: Tensor) -> Tensor:
    """Return 1 on the eyes and eyelids, falling to 0 at the brows."""
    offsets = torch.cat([points[:, :1].abs(), points[:, 1:]], dim=1) - points.new_tensor([32.0, 35.5, 92])
    return smoothstep((offsets / points.new_tensor([19, 9, 25])).norm(dim=1), 1.4, 0.9)


def compute_height_above_body(points: Tensor) -> Tensor:
    """Return the height above the chin-to-nape plane, which is lowered behind the neck to include hanging hair."""
    return points[:, 1] + 72 + 0.4 * points[:, 2].clamp(min=-40) + 0.7 * (-50 - points[:, 2]).clamp(0, 55)


def is_on_body(points: Tensor) -> Tensor:
    """Return a mask of the `points` that do not move with head rotation."""
    return compute_height_above_body(points) < 0


def compute_neck_height[Values: (Array, Tensor)](points: Values) -> Values:
    """Return the coordinate along the neck, whose level sets are lower at the front than at the back."""
    return points[..., 1] + 0.35 * points[..., 2]


def compute_ear_weight[Values: (Array, Tensor)](points: Values) -> Values:
    x, y, z = points.T
    return smoothstep(((y - 8) / 36) ** 2 + ((z - 4) / 26) ** 2, 1.3, 0.7) * (abs(x) > 60)


def compute_part_priors(points: Tensor) -> Tensor:
    """Return the prior probability of each of PARTS (rows) at `points` (columns) of a hairless head."""
    x, y, z = points.T
    core_offsets = (points - points.new_tensor([0, 12, 110])) / points.new_tensor([66, 52, 66])
    face_core = smoothstep(core_offsets.norm(dim=1), 1.3, 1)
    ears = compute_ear_weight(points)
    scalp = smoothstep(y - 0.95 * z.clamp(-60, 100) - 5 - 0.3 * (z - 50).clamp(0, 40), -30, 15) * (1 - ears)
    neck_height = compute_neck_height(points)
    throat = smoothstep(neck_height, -50, -70) * smoothstep(z, -35, -15) * smoothstep(x.abs(), 85, 65)
    hair = (1 - 0.95 * face_core.maximum(throat)) * (0.15 + 0.25 * ears + 0.72 * scalp)
    clothes = 0.9 * smoothstep(neck_height - 0.3 * (x.abs() - 60).clamp(min=0) * (y < -60), -80, -175) + 1e-4
    return torch.stack([(1 - hair) * (1 - clothes), hair * (1 - 0.85 * clothes), clothes])


def magnify_face(points: Array, inverse: bool = False) -> Array:
    """Warp `points` radially to magnify the face, so that uniform sampling in the warped space is denser on it."""
    offsets, radii = points - FACE_FRONT, np.linspace(0, 2000, 4001)
    warped_radii = radii * (1 + 240 / np.cbrt(radii**3 + 70**3))
    lengths = np.linalg.norm(offsets, axis=1, keepdims=True).clip(min=1e-9)
    source, target = (warped_radii, radii) if inverse else (radii, warped_radii)
    return FACE_FRONT + offsets / lengths * np.interp(lengths, source, target)
