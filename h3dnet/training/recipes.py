"""The auto-decoder and per-architecture training recipes. Hidden layers use Muon, which converges faster than Adam."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.optim import Adam, Muon, Optimizer

from h3dnet.fields.head import COVER_DEPTH_MM, Layers
from h3dnet.fields.sdf import Decoder, Sdf
from h3dnet.geometry.head_frame import compute_non_face_weight

Losses = dict[str, Tensor]
LossFunction = Callable[[Tensor, Tensor], Losses]  # Takes latents and a batch of samples.
LATENT_WEIGHT = 0.02


class AutoDecoder(nn.Module):
    def __init__(self, network: Decoder, latents: Float[Tensor, "head latent"], loss_function: LossFunction) -> None:
        super().__init__()
        self.network, self.codes, self.loss_function = network, nn.Parameter(latents), loss_function

    def forward(self, indices: Int[Tensor, " head"], samples: Float[Tensor, "head point column"]) -> Losses:
        latents = self.codes.index_select(0, indices)
        return self.loss_function(latents, samples) | {"code": LATENT_WEIGHT * latents.square().mean()}


def compute_charbonnier(squared_errors: Tensor, epsilon_mm: float) -> Tensor:
    return (squared_errors + epsilon_mm**2).sqrt() - epsilon_mm


def compute_face_weights(points: Tensor) -> Tensor:
    """Return loss weights that fall from 1 on the face to 0.15 on the shoulders."""
    return 1 - 0.85 * compute_non_face_weight(points, 1.6, 2.7)


def compute_scan_losses(network: Decoder, latents: Tensor, samples: Tensor) -> Losses:
    """Rows of `samples` hold a surface point, its normal, and the offset to an off-surface point."""
    surface_points, normals, offsets = samples[..., :3], samples[..., 3:6], samples[..., 6:9]
    point_count, weights = surface_points.shape[1], compute_face_weights(surface_points)
    points = torch.cat([surface_points, (surface_points + offsets)[:, : point_count // 3]], dim=1).requires_grad_()
    distances = network.distances(points, latents)
    (gradients,) = torch.autograd.grad(distances.sum(), points, create_graph=True)
    # The winding order of a scan is unknown, so the sign of a normal is ignored.
    cosines = nn.functional.cosine_similarity(gradients[:, :point_count], normals, dim=-1).abs()
    return {
        "surface": 2 * (weights * compute_charbonnier(distances[:, :point_count].square(), 0.3)).mean(),
        "normal": 2 * (weights * (1 - cosines)).mean(),
        "eikonal": (gradients.norm(dim=-1) - 1).square().mean(),
    }


@dataclass
class Recipe:
    """The base recipe, which trains a plain MLP."""

    network: Any
    pretrained: Decoder | None = None  # The source of the initial weights; also used to fit the initial latents.

    def initialise_network(self, canonical_sdf: Sdf | None, learns_canonical: bool) -> None:
        """Hook before the first step. `canonical_sdf` is the mean head if the network is untrained, else None."""

    def apply_constraints(self) -> None:
        """Hook after every optimiser step."""

    def finalise_network(self) -> None:
        """Hook after the last optimiser step."""

    def build_optimisers(self, latents: Tensor, lr_scale: float) -> list[Optimizer]:
        network = self.network
        matrices = [tensor for tensor in network.hidden[1:].parameters() if tensor.shape[1:] > (1,)]
        adam_params = [tensor for tensor in network.parameters() if tensor not in {*matrices, network.conditioning}]
        groups = _build_param_groups(lr_scale, ([latents], 2e-3), (adam_params, 2e-3), ([network.conditioning], 2e-4))
        return [Adam(groups, fused=True), Muon(matrices, lr=8e-3 * lr_scale, weight_decay=0)]

    def compute_sdf_losses(self, latents: Tensor, points: Tensor, target: Layers) -> Losses:
        """Regress the union of the layers in `target`, because a plain MLP has a single output."""
        errors = compute_charbonnier((self.network.distances(points, latents) - target.distances).square(), 0.2)
        weights = compute_face_weights(target.canonical_points) / (1 + target.distances.abs() / 8)
        return {"distance": 4 * (weights * errors).mean()}


class ExpandedMlpRecipe(Recipe):
    def build_optimisers(self, latents: Tensor, lr_scale: float) -> list[Optimizer]:
        """Use Adam only: at the published width, a Muon step takes many seconds on a CPU without bfloat16."""
        groups = _build_param_groups(lr_scale, ([latents], 2e-2), ([*self.network.parameters()], 3e-4))
        return [Adam(groups, fused=True)]


class WarpRecipe(Recipe):
    def initialise_network(self, canonical_sdf: Sdf | None, learns_canonical: bool) -> None:
        for grid in (self.network.coarse, self.network.fine):
            grid.requires_grad_(learns_canonical)
        if canonical_sdf:
            self.network.set_canonical(canonical_sdf)

    def apply_constraints(self) -> None:
        for grid in (self.network.fine, self.network.eyelids):
            grid.clear_boundary()
        # Cover latents must not deform the skin.
        self.network.modes.data[self.network.size.cover_code, :, [0, 1, 2, 4]] = 0

    def finalise_network(self) -> None:
        if not self.pretrained:
            self.network.smooth_eyelids()

    def build_optimisers(self, latents: Tensor, lr_scale: float) -> list[Optimizer]:
        network, gradient_mask = self.network, torch.ones_like(latents[0])
        gradient_mask[network.size.expression_code] = 0  # Trainable expression latents would encode identity.
        latents.register_hook(lambda gradient: gradient * gradient_mask)
        weights, biases = ([layer.get_parameter(name) for layer in network.trunk] for name in ("weight", "bias"))
        grids = [grid.coefficients for grid in (network.coarse, network.fine, network.eyelids)]
        adam_params = [network.waves, network.mean, *biases]
        groups = _build_param_groups(lr_scale, (adam_params, 3e-3), ([network.modes], 7e-4), ([latents], 2e-3))
        # Grid gradients are sparse. A large epsilon prevents Adam from amplifying noise in rarely sampled cells.
        groups.append({"params": [grid for grid in grids if grid.requires_grad], "lr": 5e-3 * lr_scale, "eps": 5e-5})
        return [Adam(groups, betas=(0.9, 0.99), fused=True), Muon(weights, lr=3e-2 * lr_scale, weight_decay=0)]

    def compute_sdf_losses(self, latents: Tensor, points: Tensor, target: Layers) -> Losses:
        layers, (canonical, skin, cover) = self.network(points, latents), target
        face_weights = compute_face_weights(canonical)
        weights = face_weights / (1 + skin.abs() / 8)
        # The hinge keeps a hidden cover layer far enough under the skin that no probable latent exposes it.
        hinge = (skin + 0.7 * COVER_DEPTH_MM - layers.cover).relu() * (cover > skin + 0.9 * COVER_DEPTH_MM)
        return {
            "skin": 2 * (weights * compute_charbonnier((layers.skin - skin).square(), 0.2)).mean(),
            "warp": (weights * compute_charbonnier((layers.canonical_points - canonical).square().sum(-1), 0.5)).mean(),
            "cover": 0.3 * (compute_charbonnier((layers.cover - cover).square(), 2) + face_weights * hinge).mean(),
        }


RECIPES = {"plain": Recipe, "warp": WarpRecipe}


def _build_param_groups(lr_scale: float, *groups: tuple[list[Tensor], float]) -> list[dict[str, Any]]:
    return [{"params": params, "lr": base_lr * lr_scale} for params, base_lr in groups]
