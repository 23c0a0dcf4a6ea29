"""An SDF sampled on a lattice around its surface, for fast approximate queries and marching cubes."""

from dataclasses import dataclass

import torch
import warp as wp
from jaxtyping import Bool, Float
from torch import Tensor

from h3dnet.errors import FitError
from h3dnet.fields.sdf import Sdf, evaluate_sdf
from h3dnet.fields.stencils import locate_cell
from h3dnet.geometry.box import Box
from h3dnet.runs.kernels import define_kernel

LIPSCHITZ_BOUND = 1.5  # A learned SDF may overestimate distance by this factor without loss of surface.
TETRAHEDRON = [[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]


@dataclass(frozen=True)
class Volume:
    values: Float[Tensor, "x y z"]
    origin: Float[Tensor, " 3"]
    cell: float

    @classmethod
    def from_sdf(cls, sdf: Sdf, box: Box, cell: float, levels: int, device: torch.device | None = None) -> "Volume":
        """Sample `sdf` exactly near its surface. Other values are interpolated from `levels` coarser lattices."""
        spacing = cell * 2**levels
        nodes = box.lattice(spacing, device)
        values = evaluate_sdf(sdf, nodes)
        indices = (values < LIPSCHITZ_BOUND * spacing).nonzero()
        if not values.isfinite().all() or not len(indices):
            raise FitError("The fit diverged: the SDF has no finite zero level set.")
        (x0, y0, z0), (x1, y1, z1) = indices.amin(dim=0).tolist(), (indices.amax(dim=0) + 1).tolist()
        volume = cls(values[x0:x1, y0:y1, z0:z1], nodes[x0, y0, z0], spacing)
        for _ in range(levels):
            volume = volume.upsample_grid()
            in_band = volume.compute_band_mask(LIPSCHITZ_BOUND)
            in_band[::2, ::2, ::2] = False
            indices = in_band.nonzero()
            volume.values[indices.unbind(dim=1)] = evaluate_sdf(sdf, volume.origin + volume.cell * indices)
        return volume

    def compute_band_mask(self, max_cells: float) -> Bool[Tensor, "x y z"]:
        return (self.values < max_cells * self.cell).logical_and_(self.values > -max_cells * self.cell)

    @property
    def box(self) -> Box:
        high = self.origin + self.cell * (self.origin.new_tensor(self.values.shape) - 1)
        return Box(tuple(self.origin.tolist()), tuple(high.tolist()))

    def crop_to_box(self, box: Box) -> "Volume":
        """Return the cells that intersect `box`, or the nearest cells if none does."""
        low, high = ((self.origin.new_tensor(corner) - self.origin) / self.cell for corner in (box.low, box.high))
        low = low.floor().clamp(min=0).minimum(low.new_tensor(self.values.shape) - 2)
        (x0, y0, z0), (x1, y1, z1) = low.int().tolist(), (high.maximum(low) + 2).int().tolist()
        return Volume(self.values[x0:x1, y0:y1, z0:z1], self.origin + self.cell * low, self.cell)

    def upsample_grid(self) -> "Volume":
        """Return the same trilinear field on a lattice with half the spacing."""
        fine = self.values.new_empty([2 * count - 1 for count in self.values.shape])
        fine[::2, ::2, ::2] = self.values
        torch.lerp(fine[::2, ::2, :-2:2], fine[::2, ::2, 2::2], 0.5, out=fine[::2, ::2, 1::2])
        torch.lerp(fine[::2, :-2:2], fine[::2, 2::2], 0.5, out=fine[::2, 1::2])
        torch.lerp(fine[:-2:2], fine[2::2], 0.5, out=fine[1::2])
        return Volume(fine, self.origin, self.cell / 2)

    def __call__(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
        return sample_trilinear(self.values[None], self.origin, self.cell, points)[0]

    def estimate_gradients(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
        """Estimate gradients by finite differences over a tetrahedron that spans half a cell."""
        corners, step = points.new_tensor(TETRAHEDRON), self.cell / 4
        return self((points[:, None] + step * corners).view(-1, 3)).view(-1, 4) @ corners / (4 * step)


def sample_trilinear(
    fields: Float[Tensor, "field x y z"], origin: Tensor, cell: float, points: Float[Tensor, "n 3"]
) -> Float[Tensor, "field n"]:
    """Interpolate `fields` at `points`, which are clamped to the lattice."""
    values = points.new_empty(len(fields), len(points))
    _sample_trilinear(len(points), fields, origin[None], 1 / cell, points, values)
    return values


@define_kernel(1 << 15)
def _sample_trilinear(
    start: int,
    fields: wp.array4d[float],
    origin: wp.array[wp.vec3],
    cells_per_mm: float,
    points: wp.array[wp.vec3],
    values: wp.array2d[float],
) -> None:
    index = start + wp.tid()
    position = (points[index] - origin[0]) * cells_per_mm
    i, x = locate_cell(position[0], fields.shape[1])
    j, y = locate_cell(position[1], fields.shape[2])
    k, z = locate_cell(position[2], fields.shape[3])
    for field in range(fields.shape[0]):
        planes = wp.vec2()
        for a in range(2):
            row = wp.lerp(fields[field, i + a, j, k], fields[field, i + a, j, k + 1], z)
            planes[a] = wp.lerp(row, wp.lerp(fields[field, i + a, j + 1, k], fields[field, i + a, j + 1, k + 1], z), y)
        values[field, index] = wp.lerp(planes[0], planes[1], x)
