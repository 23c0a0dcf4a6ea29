"""H3D-Net warm start: distil another method's field into the MLP, then optimise it through the sphere tracer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import smooth_l1_loss
from torch.optim.lr_scheduler import OneCycleLR

from h3dnet.fields.sdf import Sdf, evaluate_sdf
from h3dnet.fields.volume import Volume
from h3dnet.fitting.surface_samples import sample_surface_rays
from h3dnet.geometry.head_frame import BOUNDS, compute_non_face_weight
from h3dnet.methods.method import FitOptions, FittedHead, Method
from h3dnet.methods.neural import Neural
from h3dnet.preprocess.observations import Observations
from h3dnet.prior.shape_model import ShapeModel
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.settings import instantiate_config


@dataclass
class Distillation:
    steps: int
    batch_size: int
    pool_size: int
    rate: float
    non_face_density: float
    """Sampling density off the face, relative to the face."""
    offset_sigmas_mm: list[float]
    """Sigmas of the sample offsets from the surface, assigned cyclically."""

    def __call__(self, student: ShapeModel, teacher: Sdf, rates: list[float], seed: int, logger: RunLogger) -> None:
        """Train `student` to match `teacher`. `rates` are the learning rates of its weights and its latents."""
        device, generator = student.latents.device, torch.Generator().manual_seed(seed)
        rays, areas = sample_surface_rays(Volume.from_sdf(teacher, BOUNDS, 4.0, 2, device))
        density = (areas * (1 - (1 - self.non_face_density) * compute_non_face_weight(rays.origins))).cpu()
        sigmas = torch.tensor(self.offset_sigmas_mm).repeat(self.pool_size)[: self.pool_size, None]
        points = rays.origins[torch.multinomial(density, self.pool_size, replacement=True, generator=generator)]
        points = points + (sigmas * torch.randn(self.pool_size, 3, generator=generator)).to(device)
        targets = evaluate_sdf(teacher, points)

        weights = [parameter for parameter in student.requires_grad_().parameters() if parameter is not student.latents]
        groups = [{"params": weights}, {"params": [student.latents]}]
        optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        max_rates = [self.rate * rate for rate in rates]
        scheduler = OneCycleLR(optimiser, max_rates, self.steps + 1, pct_start=0.1, cycle_momentum=False)
        for _ in logger.track_progress(range(self.steps), "Distilling"):
            batch = torch.randint(self.pool_size, (self.batch_size,), generator=generator).to(device)
            errors = smooth_l1_loss(student.sdf(points[batch]), targets[batch], reduction="none", beta=0.2)
            optimiser.zero_grad()
            (errors / (1 + targets[batch].abs() / 2)).mean().backward()
            optimiser.step()
            scheduler.step()


@dataclass
class WarmStart(Neural):
    """Stage lengths are in steps, not epochs."""

    start: Any
    """The initial method, run with its builtin prior. Its cameras and warp are reused."""
    distillation: Distillation
    shape_rate: float
    """Scales the learning rates of the SDF network and its code, which start close to the optimum."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.start = replace(instantiate_config(Method, self.start, "method.start"))

    def count_steps(self, view_count: int) -> int:
        return sum(stage.steps for stage in self.stages.values())

    def reconstruct(self, observations: Observations, options: FitOptions = FitOptions()) -> FittedHead:  # noqa: B008
        prior = self.open_prior(options.prior)
        with options.logger.measure_time("fit"):
            initial = self.start.reconstruct(observations, FitOptions(seed=options.seed, device=options.device))
            fitter = self.create_fitter(initial.views, prior, options.seed)
            self.distillation(fitter.shape, initial.shape.sdf, fitter.rates[::2], options.seed, options.logger)
        fitter.rates[::2] = [self.shape_rate * rate for rate in fitter.rates[::2]]
        return self.run_schedule(fitter, replace(initial, shape=fitter.shape), options)
