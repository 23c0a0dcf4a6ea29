"""The residual grids as a linear map from their active coefficients to the field's jets at given points."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import warp as wp
from jaxtyping import Float
from torch import Tensor

from h3dnet.fields.spline import Spline
from h3dnet.fields.stencils import compute_jet_row
from h3dnet.runs.kernels import define_kernel
from h3dnet.runs.threads import parallel_map

Jets = Float[Tensor, "n 4"]
"""The field value followed by its gradient."""
INDEX_MASK = 0xFFFFFFF
"""Masking tells the compiler that an index is non-negative."""


class Grid:
    def __init__(self, spline: Spline, points: Float[Tensor, "n 3"], amplitudes: Float[Tensor, " n"]) -> None:
        rows, weights, slopes = spline.compute_taps(points)
        self._coefficients = spline.coefficients.view(-1)
        used = points.new_zeros(len(self._coefficients) // 8 + 1, dtype=torch.int64)
        _mark_active(len(points), rows, used.view(torch.uint8))
        words = used.nonzero()[:, 0]  # Active flags are sparse, so scan them eight bytes at a time.
        word, byte = used[words].view(torch.uint8).view(-1, 8).nonzero().T
        self._active = 8 * words[word] + byte
        compact_indices = torch.empty_like(self._coefficients, dtype=torch.int32)
        compact_indices[self._active] = torch.arange(len(self._active)).to(compact_indices)
        weights[:, 0] *= amplitudes[:, None]
        slopes[:, 0] *= amplitudes[:, None]
        self._taps = compact_indices.index_select(0, rows.view(-1)).view_as(rows), weights, slopes

    def __len__(self) -> int:
        return len(self._active)

    def get_coefficients(self) -> Tensor:
        return self._coefficients[self._active]

    def apply_update(self, step: Tensor) -> None:
        self._coefficients[self._active] += step

    def add_jets(self, coefficients: Tensor, jets: Jets) -> None:
        _add_jets(len(jets), *self._taps, coefficients, jets)

    def apply_transpose(self, jets: Jets, squared: bool) -> Tensor:
        (rows, *factors), sums = self._taps, jets.new_zeros(len(self))
        factors = [factor.square() for factor in factors] if squared else factors
        _apply_transpose(len(jets), rows, *factors, sums, jets)
        return sums


class GridSystem:
    def __init__(self, grids: Sequence[Grid], template: Jets) -> None:
        self._grids, self._template = grids, template
        self._ends = list(accumulate(map(len, grids)))[:-1]

    def get_coefficients(self) -> Tensor:
        return torch.cat([grid.get_coefficients() for grid in self._grids])

    def apply_update(self, step: Tensor) -> None:
        for grid, segment in zip(self._grids, step.tensor_split(self._ends), strict=True):
            grid.apply_update(segment)

    def compute_jets(self, coefficients: Tensor) -> Jets:
        jets = torch.zeros_like(self._template)
        for grid, segment in zip(self._grids, coefficients.tensor_split(self._ends), strict=True):
            grid.add_jets(segment, jets)
        return jets

    def apply_transpose(self, jets: Jets, squared: bool = False) -> Tensor:
        """Apply the transposed map to `jets`. With `squared`, square its entries, which gives a Hessian diagonal."""
        return torch.cat(parallel_map(lambda grid: grid.apply_transpose(jets, squared), self._grids))


@define_kernel(None)
def _mark_active(first: int, rows: wp.array2d[int], used: wp.array[wp.uint8]) -> None:
    n = first + wp.tid()
    for row in range(9):
        for offset in range(3):
            used[rows[n, row] + offset] = wp.uint8(1)


@define_kernel(8192)
def _add_jets(
    first: int,
    rows: wp.array2d[int],
    weights: wp.array[wp.mat33],
    slopes: wp.array[wp.mat33],
    coefficients: wp.array[float],
    jets: wp.array[wp.vec4],
) -> None:
    n = first + wp.tid()
    w, s, jet = weights[n], slopes[n], wp.vec4()
    for a in range(3):
        values, dz = wp.vec3(), wp.vec3()
        for b in range(3):
            index = rows[n, 3 * a + b] & INDEX_MASK
            row = wp.vec3(coefficients[index], coefficients[index + 1], coefficients[index + 2])
            values[b] = wp.dot(w[2], row)
            dz[b] = wp.dot(s[2], row)
        value = wp.dot(w[1], values)
        jet += wp.vec4(w[0, a] * value, s[0, a] * value, w[0, a] * wp.dot(s[1], values), w[0, a] * wp.dot(w[1], dz))
    jets[n] = jets[n] + jet


@define_kernel(None)
def _apply_transpose(
    first: int,
    rows: wp.array2d[int],
    weights: wp.array[wp.mat33],
    slopes: wp.array[wp.mat33],
    sums: wp.array[float],
    jets: wp.array[wp.vec4],
) -> None:
    n = first + wp.tid()
    w, s, jet = weights[n], slopes[n], jets[n]
    for a in range(3):
        for b in range(3):
            index, row = rows[n, 3 * a + b] & INDEX_MASK, compute_jet_row(w, s, a, b, jet)
            for c in range(3):
                wp.atomic_add(sums, index + c, row[c])


@define_kernel(1 << 17)
def multiply_blocks(
    first: int, matrices: wp.array[wp.mat44], jets: wp.array[wp.vec4], products: wp.array[wp.vec4]
) -> None:
    n = first + wp.tid()
    products[n] = matrices[n] @ jets[n]
