"""Bundle adjustment: camera constraints from feature tracks, independent of the shape."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from h3dnet.fitting.readings import Quadratic, cauchy
from h3dnet.fitting.tracks import Tracks
from h3dnet.fitting.view_parameters import ViewParameters, scatter_columns
from h3dnet.geometry.arrays import Array

TRACK_WEIGHT_RANGE = (0.5, 6.0)
"""Minimum and maximum weight of one track."""


@dataclass
class BundleAdjustment:
    outlier_sigmas: float
    false_inlier_rate: float
    """Fraction of matches between different people's faces that are inliers by chance."""
    effective_inliers: int
    """Track errors are correlated, so the total weight is normalised to about this many inliers."""
    point_sigma_mm: float
    """Sigma of a weak prior that keeps poorly triangulated points near the surface."""

    def compute_cost(self, tracks: Tracks, parameters: ViewParameters) -> Quadratic:
        """Return the reprojection cost in the view parameters, with the points eliminated by Schur complement."""
        points, errors, jacobians, weights = self.triangulate_tracks(tracks, parameters)
        jacobians, (indices, count) = weights[..., None] * jacobians, parameters.column_indices
        view_blocks = jacobians @ parameters.compute_blocks(tracks.views, points)
        blocks = torch.cat([view_blocks, (weights * errors)[..., None]], dim=3)
        blocks, jacobians, indices = blocks.double(), jacobians.double(), pad(indices, (0, 1), value=count + 1)
        factors = torch.linalg.cholesky_ex(self._compute_hessians(stack_rows(jacobians))).L
        eliminated = torch.linalg.solve_triangular(factors, jacobians.mT, upper=False) @ blocks
        # Accumulate the Schur complement per view, because tracks with one reference view involve few unknowns.
        system, valid = blocks.new_zeros(count + 2, count + 2), jacobians.flatten(2).any(dim=2)
        for view, unknowns in enumerate(indices):
            direct = blocks[valid & (tracks.views == view)].flatten(0, 1)
            anchored = (tracks.views[0] == view).nonzero()[:, 0]
            system[unknowns[:, None], unknowns] += direct.T @ direct
            slot_views = tracks.views[:, anchored].where(valid[:, anchored], view)
            active, columns = indices[slot_views].unique(return_inverse=True)
            coupled = scatter_columns(eliminated[:, anchored], columns, len(active)).flatten(0, 1)
            system[active[:, None], active] -= coupled.T @ coupled
        inlier_count = self._score_inliers(errors).sum().clamp(min=1)
        system *= (self.effective_inliers / inlier_count).clamp(*TRACK_WEIGHT_RANGE)
        return Quadratic(system[:count, :count], system[:count, -1], float(system[-1, -1]) / 2)

    def count_inliers(self, tracks: Tracks, parameters: ViewParameters) -> Array:
        """Return, for each pair of views, the number of common inlier tracks in excess of the chance rate."""
        scores = self._score_inliers(self.triangulate_tracks(tracks, parameters)[1])
        valid = tracks.whitening.flatten(2).any(dim=2).float()
        membership = valid.new_zeros(len(parameters.camera_model.cameras), len(scores))
        membership.scatter_add_(0, tracks.views, valid)
        return ((membership * scores) @ membership.T).clamp(min=0).cpu().numpy()

    def _score_inliers(self, errors: Float[Tensor, "slot n 2"]) -> Float[Tensor, " n"]:
        return (errors.square().sum(dim=(0, 2)) < 1).float() - self.false_inlier_rate

    def triangulate_tracks(self, tracks: Tracks, parameters: ViewParameters) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the points, and per slot the whitened errors, their point Jacobians and square-root weights."""
        points, weights = tracks.points, torch.ones_like(tracks.pixels[..., :1])
        for remaining in (2, 1, 0):
            pixels, jacobians = parameters.linearise_projection(tracks.views, points)
            errors, jacobians = tracks.whitening @ (pixels - tracks.pixels)[..., None], tracks.whitening @ jacobians
            if remaining < 2:  # One wrong match corrupts the point, so down-weight the entire track.
                weights = cauchy(errors[..., 0].norm(dim=(0, 2)), self.outlier_sigmas)[None, :, None].expand_as(weights)
            if remaining:
                rhs = stack_rows(jacobians).mT @ stack_rows(errors)
                points = points - self.solve_points(stack_rows(jacobians), rhs)[..., 0]
        return points, errors[..., 0], jacobians, weights

    def solve_points(self, jacobians: Float[Tensor, "n row 3"], rhs: Float[Tensor, "n 3 column"]) -> Tensor:
        """Solve each point's 3x3 normal equations for `rhs`."""
        return torch.linalg.solve(self._compute_hessians(jacobians), rhs)

    def _compute_hessians(self, jacobians: Float[Tensor, "n row 3"]) -> Float[Tensor, "n 3 3"]:
        return jacobians.mT @ jacobians + torch.eye(3).to(jacobians) / self.point_sigma_mm**2


def stack_rows(blocks: Float[Tensor, "slot n 2 column"]) -> Float[Tensor, "n row column"]:
    return blocks.transpose(0, 1).flatten(1, 2)
