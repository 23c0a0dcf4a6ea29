"""Losses on a scene's normal and depth maps. They use only the interface in docs/extending.md."""

from dataclasses import dataclass

import torch
from torch import Tensor

from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import cauchy


@dataclass
class NormalMaps(SurfaceLoss):
    outlier_scale: float
    """Cauchy scale of the distance between unit normals, which is about their angle in radians."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        if "normal" not in (views := samples.views).cues:
            return None
        # The maps have y up and z toward the camera, and camera axes have y down and z forward.
        axes = samples.points.new_tensor([[1], [-1], [-1]]) * views.cameras.rotations
        normals = views.sample("normal", samples.points) @ axes
        weights = (samples.seen * cauchy((normals - samples.normals).norm(dim=2), self.outlier_scale)).nan_to_num()
        return _compute_mean_residuals(samples, samples.hits.normals, normals, weights)


@dataclass
class DepthMaps(SurfaceLoss):
    """Each map is scaled to the surface by the median ratio of depths, so that its unit does not matter."""

    outlier_mm: float

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        if "depth" not in (views := samples.views).cues:
            return None
        ratios = views.sample("depth", samples.points)[..., 0] / views.project(samples.points)[1]
        ratios = ratios / ratios.masked_fill(samples.seen < 0.5, torch.nan).nanquantile(0.5, dim=1, keepdim=True)
        offsets = (ratios - 1) * ((samples.points - views.cameras.centres[:, None]) * samples.normals).sum(dim=2)
        weights = (samples.seen * cauchy(offsets, self.outlier_mm)).nan_to_num()
        return _compute_mean_residuals(samples, samples.advances[:, None], offsets[..., None], weights)


def _compute_mean_residuals(samples: SurfaceSamples, values: Tensor, targets: Tensor, weights: Tensor) -> Residuals:
    """The sum of weighted squared errors over the views has the gradient of the error to their weighted mean."""
    total = weights.sum(dim=0)
    mean = (weights[..., None] * targets.nan_to_num()).sum(dim=0) / total.clamp(min=1e-9)[:, None]
    return Residuals((values - mean).T * (total * samples.areas).sqrt(), samples.reading)
