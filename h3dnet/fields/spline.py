"""Scalar fields stored as quadratic B-splines: like trilinear grids, but with continuous normals."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import scipy.ndimage
import torch
import warp as wp
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from h3dnet.fields import stencils
from h3dnet.geometry.box import Box, Point
from h3dnet.geometry.head_frame import BOUNDS
from h3dnet.runs.devices import register_self_test

Points = Float[Tensor, "n 3"]
Fields = Float[Tensor, "field x y z"]
Values = Float[Tensor, "field n"]


class Taps(NamedTuple):
    """The 3 x 3 x 3 support of each point, with per-axis basis weights and their derivatives."""

    rows: Int[Tensor, "n 9"]  # Flat index of the first coefficient of each row along z.
    weights: Float[Tensor, "n axis 3"]
    derivatives: Float[Tensor, "n axis 3"]


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, spline: "Spline", fields: Fields, points: Points) -> Values:
        values, context.gradients = spline.sample_jets(fields, points)
        context.spline = spline
        context.save_for_backward(fields, points)
        return values

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[None, Tensor | None, Tensor]:
        spline, (fields, points) = context.spline, context.saved_tensors
        # The gradients need an autograd graph only for double backward.
        gradients = _Gradients.apply(spline, fields, points) if torch.is_grad_enabled() else context.gradients
        grad_fields = spline.splat_values(points, grad_outputs[0]) if fields.requires_grad else None
        grad_points = grad_outputs[0][..., None] * gradients
        return None, grad_fields, grad_points.sum(dim=0) if len(fields) > 1 else grad_points[0]


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, spline: "Spline", fields: Fields, points: Points) -> Float[Tensor, "field n 3"]:
        context.spline = spline
        context.save_for_backward(fields, points)
        return spline.sample_jets(fields, points)[1]

    @staticmethod
    @once_differentiable
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[None, Tensor | None, Tensor]:
        spline, (fields, points) = context.spline, context.saved_tensors
        hessians = points.new_zeros(len(fields), len(points), 3, 3)
        stencils.sample_hessians(len(points), fields, spline.frame, points, hessians)
        grad_fields = spline.splat_jets(points, pad(grad_outputs[0], (1, 0))) if fields.requires_grad else None
        return None, grad_fields, (hessians * grad_outputs[0][:, :, None]).sum(dim=(0, 3))


class Spline(nn.Module):
    """A smooth field over `box`. Outside `box`, it is clamped to its boundary value or, if `local`, is zero."""

    def __init__(self, box: Box, cell: float, local: bool = False) -> None:
        super().__init__()
        self.box, self.cell, self._local = box.add_margin(cell), cell, local
        self.coefficients = nn.Parameter(torch.zeros(self.box.get_lattice_shape(cell)))

    @property
    def frame(self) -> stencils.GridFrame:
        return _build_frame(self.box.low, self.cell, self._local)

    def compute_nodes(self) -> Float[Tensor, "x y z 3"]:
        return self.box.lattice(self.cell, self.coefficients.device)

    def compute_taps(self, points: Points) -> Taps:
        taps = Taps(points.new_empty(len(points), 9, dtype=torch.int32), *points.new_empty(2, len(points), 3, 3))
        stencils.compute_taps(len(points), wp.vec3i(*self.coefficients.shape), self.frame, points, *taps)
        return taps

    def forward(self, points: Points) -> Float[Tensor, " n"]:
        return self.sample_values(self.coefficients[None], points).squeeze(0)

    def sample_values(self, fields: Fields, points: Points) -> Values:
        """Evaluate the coefficient grids `fields`, which share this lattice, at `points`."""
        if torch.is_grad_enabled() and (points.requires_grad or fields.requires_grad):
            return _Values.apply(self, fields, points)
        values = points.new_zeros(len(fields), len(points))
        stencils.sample_values(len(points), fields, self.frame, points, values)
        return values

    def sample_jets(self, fields: Fields, points: Points) -> tuple[Values, Float[Tensor, "field n 3"]]:
        """Return the jets (values and gradients) of `fields` at `points`."""
        outputs = points.new_zeros(len(fields), len(points)), points.new_zeros(len(fields), *points.shape)
        stencils.sample_jets(len(points), fields, self.frame, points, *outputs)
        return outputs

    def splat_jets(self, points: Points, jets: Float[Tensor, "field n 4"]) -> Fields:
        """Apply the transpose of `sample_jets`."""
        fields = points.new_zeros(len(jets), *self.coefficients.shape)
        stencils.splat_jets(len(jets) * len(points), fields, self.frame, points, jets)
        return fields

    def splat_values(self, points: Points, values: Values) -> Fields:
        """Accumulate each row of per-point `values` into a coefficient grid, weighted by the B-spline basis."""
        return self.splat_jets(points, pad(values[..., None], (0, 3)))

    @torch.no_grad()
    def clear_boundary(self) -> None:
        """Set the boundary coefficients to zero, which makes the field zero outside the box."""
        for axis in range(3):
            slices = self.coefficients.movedim(axis, 0)
            slices[:3], slices[-3:] = 0, 0

    @staticmethod
    def prefilter_coefficients(values: Float[Tensor, "*field x y z"]) -> Float[Tensor, "*field x y z"]:
        """Return the coefficients of the spline that interpolates `values` at the nodes."""
        for _ in range(3):
            filtered = values.flatten(-2).mT @ _build_prefilter(values.shape[-3], values.device).T
            values = filtered.unflatten(-2, values.shape[-2:])
        return values


@register_self_test
def splat_and_read_spline(values: Float[Tensor, "n 4"]) -> Float[Tensor, "1 n 3"]:
    """Exercise atomic accumulation and spline sampling."""
    spline, points = Spline(Box((0, 0, 0), (1, 1, 1)), 0.25), values[:, :3]
    return spline.sample_jets(spline.splat_jets(points, values[None]), points)[1]


@lru_cache(64)
def _build_frame(origin: Point, cell: float, local: bool) -> stencils.GridFrame:
    frame = stencils.GridFrame()
    frame.origin, frame.cells_per_mm, frame.is_local = wp.vec3(*origin), 1 / cell, local
    return frame


@cache
def _build_prefilter(node_count: int, device: torch.device) -> Float[Tensor, "node node"]:
    basis = torch.eye(node_count, device=device)
    basis[1:-1] = 0.75 * basis[1:-1] + 0.125 * (basis[2:] + basis[:-2])
    return torch.linalg.inv(basis).hardshrink(1e-8)  # Subnormal numbers are slow.


def build_local_sums(points: Points, values: Values, cell: float) -> Callable[[Tensor], Tensor]:
    """Return a function that maps head-frame positions to the kernel-weighted sum of each row of per-point `values`."""
    grid = Spline(BOUNDS, cell).to(points.device)
    return partial(grid.sample_values, grid.splat_values(points, values))


def blur_grid(values: Tensor, sigma: float | Sequence[float]) -> Tensor:
    """Apply a Gaussian filter to the grid `values`. `sigma` is in cells."""
    return values.new_tensor(scipy.ndimage.gaussian_filter(values.cpu().numpy(), sigma))
