"""Detail applied on top of a shape model: visual hull clipping and residual grids."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from h3dnet.errors import InputError
from h3dnet.fields.spline import Spline
from h3dnet.geometry.arrays import smooth_max
from h3dnet.geometry.head_frame import BOUNDS, compute_non_face_weight

MIN_CELL_MM = 1.0
"""Memory grows with the inverse cube of the cell size."""


@dataclass
class GridLevel:
    """A residual grid's cell size, and the prior sigmas of its displacement on and off the face."""

    cell_mm: float
    face_mm: float
    non_face_mm: float


@dataclass
class HullClip:
    cell_mm: float
    blend_mm: float
    slack_mm: float = 0
    """Extra margin until a grid is active, so that mask losses reach the latents before clipping hides the error."""


class Detail(nn.Module):
    def __init__(self, levels: Sequence[GridLevel], cut: HullClip) -> None:
        super().__init__()
        if not min(cut.cell_mm, *(level.cell_mm for level in levels), MIN_CELL_MM) >= MIN_CELL_MM:
            raise InputError(f"Every cell_mm in method.levels and method.cut must be {MIN_CELL_MM} or more.")
        self.levels, self.cut, self.levels_in_use = levels, cut, 0
        self.grids = nn.ModuleList(Spline(BOUNDS, level.cell_mm) for level in levels)
        self.hull = Spline(BOUNDS, cut.cell_mm)
        """Clips geometry that the masks exclude, such as the shoulders of a bust."""

    def compute_amplitudes(self, points: Float[Tensor, "n 3"]) -> list[Float[Tensor, " n"]]:
        """Return each active grid's displacement in mm per unit coefficient at `points`."""
        non_face, levels = compute_non_face_weight(points), self.levels[: self.levels_in_use]
        return [level.face_mm + non_face * (level.non_face_mm - level.face_mm) for level in levels]

    def forward(self, points: Float[Tensor, "n 3"], distances: Float[Tensor, " n"]) -> Float[Tensor, " n"]:
        slack = 0 if self.levels_in_use else self.cut.slack_mm
        distances = smooth_max(distances, self.hull(points) - slack, self.cut.blend_mm)
        for amplitude, grid in zip(self.compute_amplitudes(points), self.grids, strict=False):
            distances = torch.addcmul(distances, amplitude, grid(points))
        return distances

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.levels_in_use)

    def set_extra_state(self, state: Tensor) -> None:
        self.levels_in_use = int(state)
