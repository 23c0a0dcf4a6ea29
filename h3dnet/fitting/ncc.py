"""Normalised cross-correlation of zero-mean signals, with a noise floor so that flat regions match nothing."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import conv2d


def compute_norms(energies: Tensor, noise_floor: float) -> Tensor:
    """Return the divisors of signals with these sums of squares. The NCC is the inner product of the quotients."""
    return (energies.clamp(min=0) + noise_floor**2).sqrt()


def compute_ncc_matrix(values: Float[Tensor, "view n"], weights: Float[Tensor, "view n"]) -> Float[Tensor, "view view"]:
    """Correlate each pair of views, weighted by the product of their `weights`."""
    norms = compute_norms((weights * values.square()) @ weights.T, 0.01)
    return (weights * values) @ (weights * values).T / (norms * norms.T)


def compute_ncc_maps(templates: Float[Tensor, "n t t"], images: Float[Tensor, "slot n s s"]) -> Tensor:
    """Correlate each template with its images at every shift."""
    side, templates = templates.shape[-1], templates - templates.mean(dim=(1, 2), keepdim=True)
    kernels = templates / compute_norms(templates.square().sum(dim=(1, 2), keepdim=True), 0.01)
    window = torch.eye(images.shape[-1]).to(images).unfold(1, side, 1).sum(dim=2)
    sums, squares = (window.T @ moment @ window for moment in (images, images.square()))
    return conv2d(images, kernels[:, None], groups=len(kernels)) / compute_norms(squares - (sums / side) ** 2, 0.15)
