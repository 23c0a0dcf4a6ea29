"""Axis-aligned bounding boxes and their lattices."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Point = tuple[float, float, float]


@dataclass(frozen=True)
class Box:
    low: Point
    high: Point

    def get_lattice_shape(self, cell_size: float) -> tuple[int, ...]:
        """Return the node count per axis of the lattice that starts at `low` and covers `high`."""
        return tuple(math.ceil((high - low) / cell_size) + 1 for low, high in zip(self.low, self.high, strict=True))

    def lattice(self, cell_size: float, device: torch.device | None = None) -> Float[Tensor, "x y z 3"]:
        axes = [
            start + cell_size * torch.arange(count, device=device, dtype=torch.float32)
            for start, count in zip(self.low, self.get_lattice_shape(cell_size), strict=True)
        ]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)

    def add_margin(self, margin: float) -> "Box":
        (x0, y0, z0), (x1, y1, z1) = self.low, self.high
        return Box((x0 - margin, y0 - margin, z0 - margin), (x1 + margin, y1 + margin, z1 + margin))

    def compute_inner_distance(self, points: Float[Tensor, "*n 3"]) -> Float[Tensor, " *n"]:
        """Return the distance from each point to the box boundary: positive inside, negative outside."""
        return torch.minimum(points - points.new_tensor(self.low), points.new_tensor(self.high) - points).amin(-1)

    def contains_points(self, points: Float[Tensor, "*n 3"]) -> Bool[Tensor, " *n"]:
        x, y, z = ((points[..., axis] > self.low[axis]) & (points[..., axis] < self.high[axis]) for axis in range(3))
        return x & y & z
