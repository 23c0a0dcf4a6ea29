"""IDR and H3D-Net as published: Adam optimisation of shape and colour networks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from h3dnet.errors import FitError, InputError
from h3dnet.fields.mlp import ColourMlp, FeatureMlp, SdfMlp
from h3dnet.fields.volume import Volume
from h3dnet.fitting.losses import PixelLoss
from h3dnet.fitting.pixel_samples import PixelSamples, Size, Tracing, trace_pixels
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.schedule import NeuralStage, Step
from h3dnet.fitting.surface_samples import sample_surface_rays
from h3dnet.geometry.head_frame import BOUNDS
from h3dnet.methods.fitted import FittingMethod
from h3dnet.methods.method import FittedHead
from h3dnet.prior.prior import Prior, get_builtin_prior_path
from h3dnet.prior.shape_model import build_shape
from h3dnet.runs.tensor_files import collect_state, restore_state

PREVIEW_MM = 5.0


@dataclass
class Neural(FittingMethod):
    """If `prior` is false, the SDF network is initialised to a sphere and also outputs the colour features."""

    stages: dict[str, NeuralStage]
    size: Size
    tracing: Tracing

    loss_type, network_kind = PixelLoss, SdfMlp.kind

    @property
    def prior_file(self) -> Path:
        return get_builtin_prior_path(f"h3dnet-{self.size.name}" if self.prior else "head")

    def count_steps(self, view_count: int) -> int:
        return self.size.steps or view_count * super().count_steps(view_count)

    def get_unused_options(self) -> dict[str, str]:
        return {}

    def create_fitter(self, views: PosedViews, prior: Prior, seed: int) -> "NeuralFitter":
        return NeuralFitter(self, views, prior, seed)


class ScalarLosses(dict[str, Tensor]):
    def add_loss(self, name: str, weight: float, loss: Tensor, skip_checks: bool = False) -> None:
        if not isinstance(loss, Tensor) or loss.ndim:
            raise InputError(f"The loss {name} must return one number as a scalar tensor, or None.")
        self[name] = weight * loss


class NeuralFitter:
    def __init__(self, method: Neural, views: PosedViews, prior: Prior, seed: int) -> None:
        self._method, self._views, self._generator = method, views, torch.Generator().manual_seed(seed)
        size, device = method.size, views.device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = prior.network if method.prior else SdfMlp(replace(size.sdf, features=size.features))
            self.shape = shape = build_shape(method.field, network, device)
            self._colour, self._features = ColourMlp(size.colour_width, size.colour_depth, size.features), None
            if not shape.feature_count:
                self._features = FeatureMlp(size.colour_width, size.colour_depth, size.sdf.frequencies, size.features)
        appearance = nn.ModuleList(filter(None, [self._colour, self._features])).to(device)
        self._weights = [parameter for parameter in shape.parameters() if parameter is not shape.latents]
        extras = [parameter for name, parameter in shape.named_parameters() if not name.startswith("network.")]
        self._trainable = nn.ModuleList([shape.network, appearance, nn.ParameterList(extras)])
        groups = [self._weights, appearance.parameters(), [shape.latents]]
        self._optimiser = torch.optim.Adam([{"params": group} for group in groups], fused=True)
        self.rates = [size.sdf_rate, size.colour_rate, size.code_rate]

    def run_step(self, step: Step) -> Mapping[str, Tensor]:
        method, stage = self._method, self._method.stages[step.stage]
        for parameter in self._weights:
            parameter.requires_grad_(stage.decoder)
        for group, rate in zip(self._optimiser.param_groups, self.rates, strict=True):
            group["lr"] = rate * stage.rate
        trace = trace_pixels(self.shape.sdf, self._views, method.size, method.tracing, self._generator)
        samples = PixelSamples(*trace, method.size.rays, self.shape, stage, self._render_colours)
        losses = ScalarLosses(latent=method.get_weight("latent") * self.shape.latents.square().sum())
        method.add_losses(losses, samples, {name: method.get_weight(name) for name in method.losses})
        if not (total := torch.stack([*losses.values()]).sum()).isfinite():
            raise FitError("The fit diverged: its losses are no longer finite.")
        self._optimiser.zero_grad()
        total.backward()
        self._optimiser.step()
        return {name: loss.detach() for name, loss in losses.items()}

    def update_head(self, head: FittedHead) -> FittedHead:
        return head

    def _render_colours(self, points: Tensor, directions: Tensor) -> Tensor:
        distances, features = self.shape.compute_sdf_and_features(points)
        (normals,) = torch.autograd.grad(distances.sum(), points, create_graph=True)
        return self._colour(points, normals, directions, self._features(points) if self._features else features)

    def sample_preview(self) -> tuple[PosedViews, Tensor, Tensor, Tensor]:
        rays, areas = sample_surface_rays(Volume.from_sdf(self.shape.sdf, BOUNDS, PREVIEW_MM, 2, self._views.device))
        return self._views, rays.origins, -rays.directions, areas

    def state_dict(self) -> dict[str, Tensor]:
        return collect_state(self._trainable, [self._optimiser]) | {"random": self._generator.get_state()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        restore_state(tensors, self._trainable, [self._optimiser])
        self._generator.set_state(tensors["random"])
