"""Stretched lattices, whose cell size is uniform over the head and increases away from it."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from h3dnet.geometry.box import Box

Points = Float[Tensor, "*n 3"]


@dataclass(frozen=True)
class LatticeStretch:
    """Maps between lattice coordinates, in which cells are uniform, and space. The map is the identity in `core`."""

    core: Box
    doubling_mm: float = math.inf
    """The distance outside `core` at which the cell size doubles. It triples at 2.7 times that distance."""

    def to_space(self, lattice_points: Points) -> Points:
        offset = self._compute_core_offset(lattice_points)
        return torch.addcmul(lattice_points, offset, offset.abs(), value=0.75 / self.doubling_mm)

    def to_lattice(self, points: Points) -> Points:
        offset = self._compute_core_offset(points)
        return points - offset + 2 * offset / (1 + (1 + offset.abs() * (3 / self.doubling_mm)).sqrt())

    def compute_cell_scale(self, lattice_points: Points) -> Float[Tensor, " *n"]:
        """Return the ratio of the longest cell side at `lattice_points` to the cell size in `core`."""
        x, y, z = self._compute_core_offset(lattice_points).abs().unbind(dim=-1)
        return 1 + x.maximum(y).maximum(z) * (1.5 / self.doubling_mm)

    def to_lattice_box(self, box: Box) -> Box:
        low, high = self.to_lattice(torch.tensor([box.low, box.high], dtype=torch.float64)).tolist()
        return Box(tuple(low), tuple(high))

    def _compute_core_offset(self, points: Points) -> Points:
        return points - points.clamp(points.new_tensor(self.core.low), points.new_tensor(self.core.high))
