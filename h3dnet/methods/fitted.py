"""The fitting loop of the iterative methods, with checkpoints and logging."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, ClassVar, Protocol

from torch import Tensor

from h3dnet.errors import InputError
from h3dnet.fitting.loss_checks import get_tensor_versions
from h3dnet.fitting.overlay import render_overlay
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.schedule import Step, build_schedule
from h3dnet.methods.method import FitOptions, FittedHead, Method
from h3dnet.preprocess.observations import Observations
from h3dnet.prior.prior import Prior
from h3dnet.prior.shape_model import ShapeModel
from h3dnet.runs import settings
from h3dnet.runs.tensor_files import read_checkpoint, write_checkpoint
from h3dnet.runs.threads import parallel_map

MAX_LOG_RECORDS, CHECKPOINT_SECONDS = 500, 60.0
MIN_SCHEDULE_FRACTION = 0.25
"""The fraction of its steps after which a fit has reached the silhouettes."""
MAY_BE_ZERO = ("weight", "penalty", "tail", "margin", "margin_mm", "slack_mm", "slope", "rate", "_steps", "tolerance")
"""Suffixes of the settings that may be zero. All other settings must be positive."""


class Fitter(Protocol):
    shape: ShapeModel

    def run_step(self, step: Step) -> Mapping[str, Tensor]:
        """Update the parameters, and return each loss's value before the update."""

    def update_head(self, head: FittedHead) -> FittedHead:
        """Add the current estimates, other than the shape, to `head`."""

    def sample_preview(self) -> tuple[PosedViews, Tensor, Tensor, Tensor]:
        """Return the views, and the positions, normals and areas of surface samples."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None: ...


@dataclass
class FittingMethod(Method):
    prior: bool
    pixel_mm: float
    field: dict[str, Any]
    """A `ShapeModel` as the `_target_`, and its settings."""
    losses: dict[str, Any]
    weights: dict[str, float]
    """Of the losses and of `latent`. The default is 1."""
    stages: dict[str, Any]

    loss_type: ClassVar[type]
    network_kind: ClassVar[str]

    def __post_init__(self) -> None:
        instantiate = partial(settings.instantiate_config, self.loss_type)
        self.losses = {key: instantiate(loss, f"method.losses.{key}") for key, loss in self.losses.items()}
        settings.validate_weights(self.weights, [*self.losses, "latent"], "method.weights")
        settings.validate_positive({"method.pixel_mm": self.pixel_mm})
        field_type = settings.resolve_target(ShapeModel, self.field, "method.field")
        groups = vars(self) | {"field": settings.parse_config(field_type.Settings, self.field, "method.field.")}
        for name, group in (groups | {f"losses.{key}": loss for key, loss in self.losses.items()}).items():
            if is_dataclass(group) and is_builtin(group) and name not in ("size", "start"):
                settings.validate_config(group, MAY_BE_ZERO, f"method.{name}.")

    def get_weight(self, name: str) -> float:
        return self.weights.get(name, 1.0) if name in (*self.losses, "latent") else 0.0

    def count_steps(self, view_count: int) -> int:
        return sum(stage.steps for stage in self.stages.values())

    def get_pixel_size(self, view_count: int) -> float:
        return self.pixel_mm

    def open_prior(self, prior: Any) -> Prior:
        opened = super().open_prior(prior)
        if self.prior and opened.network.kind != self.network_kind:
            raise InputError(f"The prior was trained for another method than {self.name}.")
        return opened

    def create_fitter(self, views: PosedViews, prior: Prior, seed: int) -> Fitter:
        raise NotImplementedError

    def reconstruct(self, observations: Observations, options: FitOptions = FitOptions()) -> FittedHead:  # noqa: B008
        prior, pixel_mm = self.open_prior(options.prior), self.get_pixel_size(len(observations.scene))
        with options.logger.measure_time("place"):
            views = PosedViews.from_observations(observations, options.device, pixel_mm)
            fitter = self.create_fitter(views, prior, options.seed)
        warp = fitter.shape if self.prior and fitter.shape.has_warp else None
        return self.run_schedule(fitter, FittedHead(fitter.shape, views, prior.landmarks, warp), options)

    def run_schedule(self, fitter: Fitter, head: FittedHead, options: FitOptions) -> FittedHead:
        full_count, logger, checkpoint = self.count_steps(len(head.views)), options.logger, options.checkpoint
        steps = build_schedule(self.stages, full_count if options.steps is None else options.steps)
        start, saved_at = 0, time.monotonic()
        if checkpoint and checkpoint.exists():
            start, tensors = read_checkpoint(checkpoint)
            fitter.load_state_dict(tensors)
        for index, step in enumerate(logger.track_progress(steps[start:], "Fitting"), start):
            if checkpoint and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                write_checkpoint(checkpoint, index, fitter.state_dict())
                saved_at = time.monotonic()
            with logger.measure_time("fit"):
                losses = fitter.run_step(step)
            if index % (len(steps) // MAX_LOG_RECORDS + 1) == 0:
                logger.log_scalars("loss", {name: float(value) for name, value in losses.items()}, index)
            if step.is_last:
                logger.log_image("fit", lambda: render_overlay(*fitter.sample_preview()), index)
            if step.is_last and options.on_stage:
                options.on_stage(fitter.update_head(head))
        head.shape.requires_grad_(False)
        return replace(fitter.update_head(head), is_complete=len(steps) >= MIN_SCHEDULE_FRACTION * full_count)

    def add_losses(self, problem: Any, samples: Any, weights: Mapping[str, float]) -> None:
        """Evaluate builtin losses in parallel. Other losses run one at a time, and must not modify `samples`."""
        names = sorted(filter(weights.get, weights))  # Rounding must not depend on the order of the config.
        builtin = [name for name in names if is_builtin(self.losses[name])]
        results = dict(zip(builtin, parallel_map(lambda name: self.losses[name](samples), builtin), strict=True))
        for name in names:
            if name not in builtin:
                versions, results[name] = get_tensor_versions(samples), self.losses[name](samples)
                if not versions.items() <= get_tensor_versions(samples).items():
                    raise InputError(f"The loss {name} modified a tensor of the samples, which all losses share.")
            if results[name] is not None:
                problem.add_loss(name, weights[name], results[name], skip_checks=name in builtin)


def is_builtin(instance: object) -> bool:
    return type(instance).__module__.startswith("h3dnet.")
