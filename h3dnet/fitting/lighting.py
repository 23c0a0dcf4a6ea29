"""Robust least-squares fit of a lighting model that is linear in its coefficients."""

import torch
from jaxtyping import Float
from torch import Tensor

from h3dnet.fitting.readings import cauchy

ITERATIONS, RIDGE, MIN_ERROR = 3, 1e-2, 1e-3


def fit_lighting(
    basis: Float[Tensor, "term *view n"],
    values: Float[Tensor, "channel *view n"],
    weights: Tensor,
    outlier_scale: float = 2,
) -> tuple[Float[Tensor, "channel term"], Float[Tensor, ""]]:
    """Fit log brightness `values` by IRLS, and return the coefficients of `basis` and the mean absolute error.

    With a view axis, each point has its own albedo, which is eliminated by subtracting its mean over the views.
    The Cauchy scale is `outlier_scale` times the mean absolute error.
    """
    rows, robust_weights = torch.cat([basis, values]), weights
    for _ in range(ITERATIONS):
        centred = (subtract_view_mean(rows, robust_weights) if weights.ndim > 1 else rows).flatten(1)
        design, targets = centred.tensor_split([len(basis)])
        matrix, rhs = ((design * robust_weights.flatten()) @ centred.T).double().tensor_split([len(basis)], dim=1)
        coefficients = torch.linalg.solve(matrix + RIDGE * torch.eye(len(basis)).to(matrix), rhs).T.to(basis)
        errors = (coefficients @ design - targets).square().sum(dim=0).sqrt().view_as(weights)
        mean_error = (robust_weights * errors).sum() / robust_weights.sum().clamp(min=1e-9) + MIN_ERROR
        robust_weights = weights * cauchy(errors, outlier_scale * mean_error)
    return coefficients, mean_error


def subtract_view_mean(values: Float[Tensor, "*term view n"], weights: Float[Tensor, "view n"]) -> Tensor:
    return values - (weights * values).sum(dim=-2, keepdim=True) / weights.sum(dim=0).clamp(min=1e-9)
