"""Losses on the dense predictor's correspondences and normals, weighted by their predicted sigmas."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fields.spline import build_local_sums
from h3dnet.fitting.camera_model import DOFS, ORBIT_DOFS
from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.losses.landmarks import compute_ray_residuals
from h3dnet.fitting.predicted_maps import UNKNOWN_SIGMA
from h3dnet.fitting.readings import cauchy
from h3dnet.fitting.view_batch import LANDMARK_PITCH_DEG, ViewBatch
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.cameras import compute_pitches

OUTLIER_SIGMAS = 2.0
PIXEL_RAMP_MM = (0.6, 1.6)
"""Ramp (weight 0 to 1) on the pixel size. Finer images resolve far more texture than the predictor sees."""


def _compute_resolution_weight(batch: ViewBatch) -> Tensor:
    return smoothstep(batch.pixel_mm.median(), *PIXEL_RAMP_MM)


@dataclass
class Correspondences(SurfaceLoss):
    """A skin pixel's ray passes through the point of the head that has the pixel's canonical coordinates."""

    point_count: int
    """Over all views."""
    track_scale: float
    """The number of inlier tracks at which a view's weight halves, because they are far more accurate."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        batch, maps = samples.state.views.batch, samples.state.views.batch.predictions
        view_weights = self._compute_view_weights(samples) * (maps.cell_size * batch.pixel_mm).square()
        if maps.sigmas.min() >= UNKNOWN_SIGMA or not view_weights.any():
            return None
        precisions = (view_weights[:, None, None] / maps.sigmas[:, 0].square()).flatten()
        # Systematic sampling in proportion to precision gives every sample the same precision.
        stride = precisions.sum() / self.point_count
        quantiles = stride * (torch.arange(self.point_count).to(stride) + 0.5)
        cells = torch.searchsorted(precisions.cpu().double().cumsum(0).to(stride), quantiles)
        height, width = maps.sigmas.shape[2:]
        views, rows, columns = cells // (height * width), cells // width % height, cells % width
        pixels = maps.cell_size * (torch.stack([columns, rows], dim=1) + 0.5) - 0.5
        sigmas = maps.sigmas[views, 0, rows, columns]
        table = torch.column_stack([views, pixels, maps.canonical[views, :, rows, columns], sigmas])
        residuals, reading = compute_ray_residuals(samples, table)
        if isinstance(jacobian := reading.view_jacobian, Tensor):
            # The visible points of a profile are nearly coplanar, so they must not change the yaw of its camera.
            yaw_axes = normalize(batch.initial_cameras.rotations[:, :2, 1], dim=1).float() * batch.is_lateral[:, None]
            orbit_columns = jacobian[..., : DOFS * len(yaw_axes)].unflatten(2, (-1, DOFS))[..., ORBIT_DOFS]
            orbit_columns -= (orbit_columns * yaw_axes).sum(dim=3, keepdim=True) * yaw_axes
        weights = cauchy(residuals.norm(dim=1), OUTLIER_SIGMAS) * stride * sigmas.square() / len(batch.masks)
        return Residuals(residuals.T * weights.sqrt(), reading)

    def _compute_view_weights(self, samples: SurfaceSamples) -> Float[Tensor, " view"]:
        """Predictions are biased toward the mean face, so they have weight only where other evidence is weak."""
        views, batch = samples.state.views, samples.state.views.batch
        indices = [rows.view for rows in views.observations.head_pose.landmarks]
        weights = torch.ones_like(batch.pixel_mm)
        if len(indices) < 3 and not views.observations.is_calibrated:  # Two views leave the bas-relief ambiguity.
            return weights
        pitches_deg = views.to_tensor(compute_pitches(batch.initial_cameras.centres.cpu().numpy()))
        weights[indices] = smoothstep(pitches_deg[indices].abs(), LANDMARK_PITCH_DEG / 2, 2 * LANDMARK_PITCH_DEG)
        if not (weights := weights.maximum(_compute_resolution_weight(batch))).any():
            return weights
        inlier_counts = samples.settings.bundle.count_inliers(samples.state.tracks, views.parameters).diagonal()
        return weights * cauchy(views.to_tensor(inlier_counts.copy()), self.track_scale)


@dataclass
class PredictedNormals(SurfaceLoss):
    """Predicted normals are smoother than a face, so only the local mean of their difference to the surface counts."""

    cell_mm: float
    """Of the grid on which the differences are averaged."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        views, maps = samples.state.views, samples.state.views.batch.predictions
        if not (strength := _compute_resolution_weight(views.batch)):
            return None
        visibility, view_ids = samples.seen.topk(min(3, len(views)), dim=0)
        pixels = views.parameters.linearise_projection(view_ids, samples.points)[0]
        normals = maps.sample_maps(maps.normals, view_ids, pixels).movedim(0, 2)
        errors = (normals[..., None] * views.cameras.rotations[view_ids]).sum(dim=2) - samples.normals
        sigmas = maps.sample_maps(maps.sigmas[:, 1:], view_ids, pixels)[0]
        weights = samples.areas * visibility / sigmas.square() * cauchy(errors.norm(dim=2), OUTLIER_SIGMAS * sigmas)
        values = torch.cat([(weights[..., None] * errors).sum(dim=0).T, weights.sum(dim=0)[None]])
        sums = build_local_sums(samples.points, values, self.cell_mm)(samples.points)
        changes = (samples.hits.normals - samples.normals).T
        # The errors of different views are correlated, so a point has the weight of its best view.
        scales = (strength * weights.amax(dim=0)).sqrt()
        return Residuals((changes - sums[:3] / (sums[3] + 1e-9)) * scales, samples.reading)
