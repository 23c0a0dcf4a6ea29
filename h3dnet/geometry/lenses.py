"""The lens distortion models of OpenCV, COLMAP and nerfstudio."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from h3dnet.geometry.arrays import ImageArray
from h3dnet.geometry.cameras import make_pixel_grid

CHUNK_ROWS = 256

Projection = Callable[[Tensor], Tensor]
"""Maps a pinhole radius, in focal lengths, to the radius under another projection model."""


def make_fov_projection(omega: float) -> Projection | None:
    return (lambda radii: (2 * math.tan(omega / 2) * radii).atan() / omega) if omega else None


def make_division_projection(k: float) -> Projection:
    return lambda radii: 2 * radii / (1 + (1 - 4 * k * radii.square()).clamp(min=0).sqrt())


def make_eucm_projection(alpha: float, beta: float) -> Projection:
    return lambda radii: radii / (alpha * (1 + beta * radii.square()).sqrt() + 1 - alpha)


class Distortion(NamedTuple):
    """Distortion coefficients. Each polynomial lists the coefficients of r^2, r^4 and so on."""

    radial: Sequence[float] = ()
    tangential: Sequence[float] = (0.0, 0.0)
    denominator: Sequence[float] = ()
    prism: tuple[Sequence[float], Sequence[float]] = ((), ())  # One polynomial for x and one for y.
    projection: Projection | None = None
    radial_first: bool = False  # Apply the tangential and prism terms after the radial terms.

    def distort_points(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distorted coordinates of directions (x, y, 1), in focal lengths from the principal point."""
        if self.projection:
            radii = x.hypot(y).clamp(min=1e-9)
            x, y = (coordinate * self.projection(radii) / radii for coordinate in (x, y))
        r2 = x * x + y * y
        gain = (1 + _evaluate_polynomial(self.radial, r2)) / (1 + _evaluate_polynomial(self.denominator, r2))
        u, v = (gain * x, gain * y) if self.radial_first else (x, y)
        (p1, p2), r2 = self.tangential, u * u + v * v
        return (
            gain * x + 2 * p1 * u * v + p2 * (r2 + 2 * u * u) + _evaluate_polynomial(self.prism[0], r2),
            gain * y + 2 * p2 * u * v + p1 * (r2 + 2 * v * v) + _evaluate_polynomial(self.prism[1], r2),
        )

    def undistort_image(self, image: ImageArray, intrinsics: Tensor) -> ImageArray:
        """Resample `image` to a pinhole camera with the same `intrinsics`."""
        if not any([self.projection, *self.radial, *self.tangential, *self.denominator]):
            return image
        (fx, _, cx), (_, fy, cy), _ = intrinsics.tolist()
        height, width = image.shape[:2]
        source, chunks = torch.from_numpy(np.atleast_3d(image)).permute(2, 0, 1)[None].float(), []
        for top in range(0, height, CHUNK_ROWS):
            columns, rows = make_pixel_grid(min(CHUNK_ROWS, height - top), width).T
            x, y = self.distort_points((columns - cx) / fx, (rows + top - cy) / fy)
            grid = torch.stack([(2 * (fx * x + cx) + 1) / width - 1, (2 * (fy * y + cy) + 1) / height - 1], dim=1)
            chunk = grid_sample(source, grid[None, None], "bicubic", "border", align_corners=False)[0, :, 0]
            chunks.append(chunk.T.round().clamp(0, 255).byte().numpy())
        return np.concatenate(chunks).reshape(image.shape)


def make_fisheye624_distortion(coefficients: Sequence[float]) -> Distortion:
    """Build Project Aria's model from `coefficients`: 6 radial, 2 tangential (x first) and 4 thin-prism."""
    tangential, prism = (coefficients[7], coefficients[6]), (coefficients[8:10], coefficients[10:])
    return Distortion(coefficients[:6], tangential, (), prism, torch.atan, radial_first=True)


def _evaluate_polynomial(coefficients: Sequence[float], r2: Tensor) -> Tensor | float:
    return sum((coefficient * r2**power for power, coefficient in enumerate(coefficients, 1)), 0.0)
