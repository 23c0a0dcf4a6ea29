"""The default method: Levenberg-Marquardt on the prior's latents, the cameras and coarse-to-fine residual grids."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from h3dnet.errors import InputError
from h3dnet.fields.head import HeadNetwork, HeadSize
from h3dnet.fitting.hairstyle import HairInitialiser
from h3dnet.fitting.hull import Hull, build_skin_free_space
from h3dnet.fitting.losses import SurfaceLoss
from h3dnet.fitting.motion import MotionPrior
from h3dnet.fitting.optim.levenberg_marquardt import LevenbergMarquardt, SolverSummary
from h3dnet.fitting.optim.problem import Problem
from h3dnet.fitting.patches import Matches
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.schedule import FastStage, Step
from h3dnet.fitting.state import FitState
from h3dnet.fitting.surface_samples import SurfaceSampler, SurfaceSamples
from h3dnet.fitting.tracks import Tracker, Tracks
from h3dnet.methods.fitted import FittingMethod
from h3dnet.methods.method import FitOptions, FittedHead
from h3dnet.preprocess.observations import EXACT_POSE_SIGMA, Observations
from h3dnet.prior.detail import MIN_CELL_MM, Detail, GridLevel, HullClip
from h3dnet.prior.prior import Prior
from h3dnet.prior.shape_model import build_shape
from h3dnet.prior.warped_head import WarpedHead
from h3dnet.runs.settings import validate_positive, validate_weights
from h3dnet.runs.threads import Task, use_thread_pool

ELLIPSOID_CENTRE, ELLIPSOID_RADII = (0.0, 15.0, 10.0), (80.0, 130.0, 108.0)
TRACK_LOSSES = {"tracks", "reprojection"}


@dataclass
class Fast(FittingMethod):
    """If `prior` is false, the initial shape is an ellipsoid."""

    stages: dict[str, FastStage]
    camera_init: dict[str, FastStage]
    """Stages that align the face and the cameras, before the hairstyle is chosen and `stages` begin."""
    grids: dict[str, GridLevel]
    camera_weight: float
    """Weight of the camera prior. It balances photo-consistency, which is weighted above its noise level."""
    solver: LevenbergMarquardt
    sampling: SurfaceSampler
    tracker: Tracker
    motion_prior: MotionPrior
    hull: Hull
    hull_clip: HullClip
    hair_init: HairInitialiser

    loss_type, network_kind = SurfaceLoss, HeadNetwork.kind

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive({"method.camera_weight": self.camera_weight})
        groups = "latents", "cameras", "motion", *self.grids
        for name, stage in (self.camera_init | self.stages).items():
            prefix = f"method.{'stages' if name in self.stages else 'camera_init'}.{name}."
            if not stage.spacing_mm >= MIN_CELL_MM:
                raise InputError(f"{prefix}spacing_mm={stage.spacing_mm} must be at least {MIN_CELL_MM}.")
            if not set(stage.free) <= set(groups) or ("motion" in stage.free and "cameras" not in stage.free):
                raise InputError(f"{prefix}free={stage.free} must be among {', '.join(groups)}; motion needs cameras.")
            validate_weights(dict.fromkeys(stage.losses, 1.0) | stage.weights, self.losses, f"{prefix}weights")
            if name in self.stages:
                validate_positive({"blur_mm": stage.blur_mm, "outline_mm": stage.outline_mm}, prefix)

    def get_pixel_size(self, view_count: int) -> float:
        """Few views need pore-level detail, whereas many views at that resolution would exhaust the memory."""
        return self.pixel_mm * min(max(view_count / 3, 1), 3) ** 0.5

    def get_stage_weights(self, name: str) -> dict[str, float]:
        stages = self.camera_init | self.stages
        unlisted = set(self.losses).difference(*(stage.losses for stage in stages.values()))
        losses = *stages[name].losses, *(unlisted if name in self.stages else ())
        return {loss: self.get_weight(loss) * stages[name].weights.get(loss, 1) for loss in losses}

    def reconstruct(self, observations: Observations, options: FitOptions = FitOptions()) -> FittedHead:  # noqa: B008
        is_shortened = options.steps is not None and options.steps < self.count_steps(len(observations.scene))
        method = replace(self, camera_init={}) if is_shortened and observations.pose_sigma == EXACT_POSE_SIGMA else self
        with use_thread_pool(options.device):
            return FittingMethod.reconstruct(method, observations, options)

    def create_fitter(self, views: PosedViews, prior: Prior, seed: int) -> "FastFitter":
        return FastFitter(self, views, prior, seed)


class FastFitter:
    def __init__(self, method: Fast, views: PosedViews, prior: Prior, seed: int) -> None:
        self._method, self._seed, self._summaries = method, seed, dict[str, SolverSummary]()
        self._has_uncertain_cameras = views.observations.pose_sigma != EXACT_POSE_SIGMA
        self._prefetch_filters(views)
        self.shape = build_shape(method.field, prior.network if method.prior else _build_ellipsoid(), views.device)
        self.shape.detail = self._detail = Detail([*method.grids.values()], method.hull_clip).to(views.device)
        self.shape.requires_grad_(False)
        hull = method.hull.carve(self._detail.hull, views)
        self.state = FitState(self.shape, views, hull, Tracks.create_empty(views.device))
        if method.prior:
            self._initialise_views()
            self._initialise_hair(prior)

    def _prefetch_filters(self, views: PosedViews) -> None:
        """Filter the images on an idle core, in the order in which the fit uses them."""
        method, batch = self._method, views.batch
        for blur_mm in method.tracker.select_scales(batch, wide_search=True):
            Task(method.tracker.get_texture, batch, blur_mm)
        Task(lambda: batch.silhouettes)
        for stage in method.stages.values():
            Task(batch.pyramid.get_brightness, stage.blur_mm)

    def _initialise_views(self) -> None:
        method, views = self._method, self.state.views
        face_views = [face.view for face in views.observations.head_pose.landmarks]
        expressive = torch.tensor([view in face_views for view in range(len(views))], device=views.device)
        is_static = all(views.observations.use_body)
        motion = method.motion_prior.create_motion(self.shape, expressive, views.batch.frontal_view, is_static)
        self.state = replace(self.state, views=views.replace_parameters(motion=motion))
        for name, stage in method.camera_init.items():
            for index in range(stage.steps):
                self.run_step(Step(name, index, index + 1 == stage.steps))
        self._update_hull()

    def _initialise_hair(self, prior: Prior) -> None:
        """Choose the initial hairstyle, using samples of the bald head."""
        method, views = self._method, self.state.views
        stage = replace(next(iter((method.camera_init | method.stages).values())), free=[])
        samples = method.sampling.sample_surface(self.state, stage, f"{self._seed} parts")
        self.state = replace(self.state, skin_free_space=build_skin_free_space(views))
        if prior.hairstyles and isinstance(self.shape, WarpedHead):
            method.hair_init.initialise_shape(self.shape, replace(samples, state=self.state), prior.hairstyles)

    def _update_hull(self) -> None:
        if self._has_uncertain_cameras:
            self.state = replace(self.state, visual_hull=self._method.hull.carve(self._detail.hull, self.state.views))

    def _begin_stage(self, stage: FastStage, grids: list[int]) -> None:
        views = self.state.views.replace_parameters(frees_motion="motion" in stage.free)
        if grids and "latents" in stage.free and views.motion:
            motion, change = views.motion.rebase_expression(self.shape.expression)
            self.shape.expression.add_(change)
            self.shape.apply_update(torch.zeros_like(self.shape.latents))
            views = views.replace_parameters(motion=motion)
        self.state = replace(self.state, views=views)
        if grids and "latents" in stage.free:
            self._update_hull()
        self._detail.levels_in_use = max([self._detail.levels_in_use, *(level + 1 for level in grids)])

    def run_step(self, step: Step) -> Mapping[str, Tensor]:
        method, summary = self._method, self._summaries.get(step.stage)
        if summary and summary.termination != "max_steps":
            return {}
        stage, weights = (method.camera_init | method.stages)[step.stage], method.get_stage_weights(step.stage)
        if len(self.state.views) == 1:  # The camera of a single view only defines the coordinate frame.
            stage = replace(stage, free=[group for group in stage.free if group not in ("cameras", "motion")])
        grids = [level for level, name in enumerate(method.grids) if name in stage.free]
        if not summary:
            self._begin_stage(stage, grids)
        previous = self.samples if summary and stage.reuse_rays else None
        seed = f"{self._seed} {step.stage} {step.stage_step}"
        samples = method.sampling.sample_surface(self.state, stage, seed, previous)
        if stage.match_tracks and not step.stage_step and any(map(weights.get, TRACK_LOSSES)):
            is_wide = stage.wide_search or self.state.views.observations.has_registered_views
            batch, has_grids, sources = self.state.views.batch, self._detail.levels_in_use > 0, samples.sources
            if step.stage in method.camera_init:  # Until silhouettes have aligned a profile, its matches are false.
                sources = sources._replace(weights=sources.weights * ~batch.is_lateral[sources.views])
            geometry = sources.take_best(method.sampling.max_search_views), samples.points, samples.normals
            tracks = method.tracker.find_tracks(batch, *geometry, is_wide, has_grids)
            samples = replace(samples, state=replace(self.state, tracks=tracks))
        self.samples: SurfaceSamples = samples
        latents, parameters = self.shape.latents[: None if "latents" in stage.free else 0], self.state.views.parameters
        view_prior = parameters.compute_prior_cost(method.camera_weight) if "cameras" in stage.free else None
        method.add_losses(problem := Problem(latents, method.get_weight("latent"), view_prior, grids), samples, weights)
        result = method.solver.run_step(problem, samples.state, summary or SolverSummary(), stage.spacing_mm)
        self.state, self._summaries[step.stage] = result
        return problem.costs

    def update_head(self, head: FittedHead) -> FittedHead:
        method, state, matches = self._method, self.state, None
        if method.get_weight("matching"):
            inlier_counts = method.sampling.bundle.count_inliers(state.tracks, state.views.parameters)
            matches = Matches(self.samples.hits.probe.points, self.samples.patch_matches[2], inlier_counts)
        summaries = {name: asdict(summary) for name, summary in self._summaries.items()}
        return replace(head, views=state.views, matches=matches, solver_summary=summaries)

    def sample_preview(self) -> tuple[PosedViews, Tensor, Tensor, Tensor]:
        return self.state.views, self.samples.points, self.samples.normals, self.samples.areas

    def state_dict(self) -> dict[str, Tensor]:
        return self.state.state_dict()

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self.state = self.state.restore_tensors(tensors)


def _build_ellipsoid() -> HeadNetwork:
    """Return a network whose SDF is a head-sized ellipsoid for every code."""

    def compute_sdf(points: Tensor) -> Tensor:
        offsets = points - points.new_tensor(ELLIPSOID_CENTRE)
        radii = (offsets / points.new_tensor(ELLIPSOID_RADII)).norm(dim=1)
        return offsets.norm(dim=1) * (1 - 1 / radii.clamp(min=1e-6))

    with torch.random.fork_rng(devices=[]):
        network = HeadNetwork(HeadSize(code=1, width=1, depth=1, frequencies=1, coarse_cell_mm=8, fine_cell_mm=4))
    network.set_canonical(compute_sdf)
    return network
