"""The prior's mean head, bent by Gaussian bumps on a lattice."""

from dataclasses import dataclass

import torch
from torch import Tensor

from h3dnet.fields.sdf import Decoder
from h3dnet.geometry.box import Box
from h3dnet.prior.shape_model import ShapeModel

HEAD = Box((-80, -120, -80), (80, 120, 140))


class BentHead(ShapeModel):
    has_warp = True
    centres: Tensor

    @dataclass
    class Settings(ShapeModel.Settings):
        spacing_mm: float
        sigma_mm: float

    def __init__(self, network: Decoder, settings: Settings) -> None:
        centres = HEAD.lattice(settings.spacing_mm).view(-1, 3)
        super().__init__(network, settings, latents=centres.numel())
        self.register_buffer("centres", centres)

    def to_canonical(self, points: Tensor, views: Tensor | None = None) -> Tensor:
        bumps = (-((points[:, None] - self.centres) / self.settings.spacing_mm).square().sum(dim=2)).exp()
        moves = self.settings.sigma_mm * self.latents.unflatten(-1, (-1, 3))
        return points + torch.sum(bumps[..., None] * moves, dim=1)

    def distances(self, points: Tensor, views: Tensor | None = None) -> Tensor:
        return self.network.distances(self.to_canonical(points, views), points.new_zeros(self.network.size.code))
