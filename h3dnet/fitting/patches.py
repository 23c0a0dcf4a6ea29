"""Patch matching: the NCC of square tangent-plane patches across source views."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fitting.filters import PyramidLevel
from h3dnet.fitting.lighting import subtract_view_mean
from h3dnet.fitting.ncc import compute_norms
from h3dnet.fitting.readings import cauchy
from h3dnet.fitting.visibility import SourceViews
from h3dnet.geometry.arrays import Array, smoothstep


class Matches(NamedTuple):
    """Surface points and the agreement in [0, 1] of their patches across views."""

    points: Float[Tensor, "n 3"]
    agreement: Float[Tensor, " n"]
    shared_tracks: Array
    """For each pair of views, the number of common inlier tracks in excess of the chance rate."""


@dataclass
class PatchMatcher:
    side: int
    min_spacing_mm: float
    spacing_per_blur: float
    noise_floor: float
    """Noise floor of the patch contrast, in log brightness."""
    view_cauchy_scale: float
    """Distance between a normalised patch and the mean patch at which the view's weight halves."""
    min_mismatch: float
    max_mismatch: float

    def get_spacing(self, blur_mm: float) -> float:
        return self.min_spacing_mm + self.spacing_per_blur * blur_mm

    def sample_textures(
        self, images: PyramidLevel, sources: SourceViews, normals: Tensor, spacing_mm: float, heights_mm: Tensor
    ) -> Float[Tensor, "slot n height texture"]:
        """Return the detrended patches, displaced along `normals` by each of `heights_mm`."""
        layout, basis = (tensor.to(normals.device) for tensor in _build_layout(self.side))
        axes = torch.cat([spacing_mm * compute_tangents(normals), normals[:, None]], dim=1).mT
        offsets = (layout + heights_mm[:, None, None] * layout.new_tensor([0, 0, 1])).flatten(0, 1)
        return sources.sample_images(images, axes, offsets).unflatten(-1, (len(heights_mm), -1)) @ basis

    def compute_contrast(self, patches: Float[Tensor, "*n texture"]) -> Float[Tensor, "*n 1"]:
        return compute_norms(patches.square().sum(dim=-1, keepdim=True), self.noise_floor)

    def compute_confidence(self, mismatch: Tensor) -> Tensor:
        return smoothstep(mismatch, self.max_mismatch, 0.0)

    def match_patches(
        self, images: PyramidLevel, sources: SourceViews, normals: Tensor, spacing_mm: float
    ) -> Float[Tensor, "3 n"]:
        """Return the normal offset that best aligns each point's patches, its precision, and the match confidence."""
        delta_mm = spacing_mm / 4
        heights = normals.new_tensor([-delta_mm, delta_mm])
        below, above = self.sample_textures(images, sources, normals, spacing_mm, heights).unbind(2)
        norm = self.compute_contrast((above + below) / 2)
        patches, slopes = (above + below) / (2 * norm), (above - below) / (2 * delta_mm * norm)

        errors = subtract_view_mean(patches.movedim(2, 0), sources.weights)
        weights = sources.weights * cauchy(torch.linalg.vecdot(errors, errors, dim=0).sqrt(), self.view_cauchy_scale)
        errors, jacobians = (subtract_view_mean(values.movedim(2, 0), weights) for values in (patches, slopes))
        pairs = (errors, errors), (errors, jacobians), (jacobians, jacobians)
        cost, gradient, hessian = ((weights * torch.linalg.vecdot(*pair, dim=0)).sum(dim=0) for pair in pairs)
        offsets = -gradient / hessian.clamp(min=1e-9)
        mismatch = (cost + gradient * offsets).clamp(min=0) / compute_effective_dof(weights)
        confidence = self.compute_confidence(mismatch)
        return torch.stack([offsets, confidence * hessian / (mismatch + self.min_mismatch), confidence])


def compute_effective_dof(weights: Float[Tensor, "slot n"]) -> Float[Tensor, " n"]:
    """Return the divisor that converts summed squared patch errors to a mismatch of about 1 - NCC."""
    total = weights.sum(dim=0).clamp(min=1e-9)
    return (total - weights.square().sum(dim=0) / total).clamp(min=1e-9)


def compute_tangents(normals: Float[Tensor, "n 3"]) -> Float[Tensor, "n 2 3"]:
    axis = torch.eye(3, device=normals.device)[normals.abs().argmin(dim=1)]
    tangent = normalize(torch.linalg.cross(normals, axis), dim=1)
    return torch.stack([tangent, torch.linalg.cross(normals, tangent)], dim=1)


@cache
def _build_layout(side: int) -> tuple[Float[Tensor, "sample 3"], Float[Tensor, "sample texture"]]:
    """Return a patch's sample offsets and a basis orthogonal to its quadratic trend, which is mostly shading."""
    u, v = torch.cartesian_prod(*[torch.arange(side) - (side - 1) / 2] * 2).T
    trend = torch.stack([torch.ones_like(u), u, v, u * u, u * v, v * v], dim=1)
    return torch.stack([u, v, 0 * u], dim=1), torch.linalg.svd(trend).U[:, trend.shape[1] :]
