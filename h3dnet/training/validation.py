"""Fitting error of a prior on held-out heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from h3dnet.fields.sdf import Decoder, sample_sdf
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.landmarks import is_on_face

FIT_ITERATIONS = 12


def fit_latent(network: Decoder, surface_points: Array) -> Tensor:
    """Estimate the maximum a posteriori latent for `surface_points` by iteratively reweighted Gauss-Newton."""
    points = next(network.parameters()).new_tensor(surface_points)
    face_mask = torch.from_numpy(is_on_face(surface_points)).to(points.device)
    latent, identity = points.new_zeros(network.size.code), torch.eye(network.size.code, device=points.device)
    for tolerance_mm in torch.logspace(1, 0, FIT_ITERATIONS).tolist():
        distances, jacobian = network.linearise_sdf(points, latent)
        tolerances = tolerance_mm * torch.where(face_mask, 0.5, 5.0)  # Hair and clothing have larger residuals.
        weighted_jacobian = jacobian.T / (tolerances * (tolerances + distances.abs()))
        hessian, gradient = weighted_jacobian @ jacobian + identity, weighted_jacobian @ distances + latent
        latent = latent - torch.linalg.solve(hessian, gradient)
    return latent


def compute_validation_errors(network: Decoder, point_sets: Sequence[Array]) -> dict[str, float]:
    """Fit a latent to half of every point set; return the other half's mean distance in mm to it and the mean head."""
    errors: dict[str, list[Tensor]] = {}
    for points in point_sets:
        fitted_latent = fit_latent(network, points[::2])
        test_points, face_mask = fitted_latent.new_tensor(points[1::2]), torch.from_numpy(is_on_face(points[1::2]))
        for label, latent in (("fitted", fitted_latent), ("mean_head", torch.zeros_like(fitted_latent))):
            _, sdf_values, gradients = sample_sdf(network.make_sdf(latent), test_points)
            # A field with small gradients underestimates distances, so divide by the gradient norm.
            distances = sdf_values.abs() / gradients.norm(dim=1).clamp(0.1, 1)
            errors.setdefault(f"{label}_face_mm", []).append(distances[face_mask].mean())
            errors.setdefault(f"{label}_head_mm", []).append(distances.mean())
    return {name: round(torch.stack(values).nanmean().item(), 3) for name, values in errors.items()}
