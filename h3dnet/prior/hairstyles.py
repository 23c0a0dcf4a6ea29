"""Hairstyle prior: a Gaussian mixture over the cover code, because a single Gaussian blurs distinct styles."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor


class Hairstyles(NamedTuple):
    codes: Float[Tensor, "example cover"]
    """Cover codes of the training subjects."""
    styles: Int[Tensor, " example"]

    def fit_gaussians(
        self, min_sigma: float
    ) -> tuple[Float[Tensor, "style cover"], Float[Tensor, "style cover cover"]]:
        """Return each style's mean and covariance square root, with sigma >= `min_sigma` in every direction."""
        groups = [self.codes[self.styles == style].double() for style in self.styles.unique()]
        covariances = torch.stack([torch.atleast_2d(group.T.cov(correction=0)) for group in groups])
        variances, axes = torch.linalg.eigh(covariances)
        roots = axes * (variances + min_sigma**2).sqrt()[:, None] @ axes.mT
        return torch.stack([group.mean(dim=0) for group in groups]).float(), roots.float()
