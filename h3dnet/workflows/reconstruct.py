"""Reconstruct a head mesh from a scene's views."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from h3dnet.datasets.dataset import open_dataset
from h3dnet.datasets.sources import open_source
from h3dnet.errors import FitError, H3DNetError, InputError
from h3dnet.evaluation.metrics_file import DISTANCES_FILE, METRICS_FILE, format_scores, write_evaluation
from h3dnet.evaluation.scores import Evaluator, Scores, round_scores
from h3dnet.geometry.cameras import MIN_PARALLAX_DEG, compute_parallax, sample_farthest_directions
from h3dnet.io.capture import Capture
from h3dnet.io.input_source import InputSource, Source, open_input
from h3dnet.io.layout import list_calibrations
from h3dnet.io.saved_head import HEAD_FILES
from h3dnet.io.scene import SCENE_FILES, Scene, simulate_storage
from h3dnet.io.source_images import PREPARED_DIRECTORY
from h3dnet.io.view_sets import MAX_VIEWS, ViewSpec
from h3dnet.methods.method import FitOptions, FittedHead, Method, resolve_method
from h3dnet.postprocess.card_size import estimate_scale_from_card
from h3dnet.postprocess.exports import ExportSettings
from h3dnet.postprocess.measurements import MEASUREMENT_NAMES
from h3dnet.postprocess.meshing import MeshedHead, mesh_head, to_trimesh
from h3dnet.postprocess.page import PAGE_FILE, build_failure_page, write_page
from h3dnet.postprocess.sizes import ScaleReference
from h3dnet.postprocess.verification import diagnose_views, find_mesh_defect
from h3dnet.postprocess.view_filter import ViewFilter
from h3dnet.predictors.dense import hash_custom_predictor
from h3dnet.preprocess.reference_card import find_card
from h3dnet.prior.prior import Prior, load_prior
from h3dnet.runs.devices import choose_device, use_device
from h3dnet.runs.files import hash_file
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.plugin_sources import hash_plugin_sources
from h3dnet.runs.provenance import MESH_FILE
from h3dnet.runs.records import hash_inputs, serialise_job
from h3dnet.runs.run import Run
from h3dnet.runs.settings import validate_ranges
from h3dnet.runs.threads import use_thread_pool
from h3dnet.workflows.prepare import build_scene, write_prepared_scene
from h3dnet.workflows.reconstruction import EXPORTED, Reconstruction, build_reconstruction
from h3dnet.workflows.scenes import load_scene, select_views

EVENT_DIRECTORY = "tensorboard"
OUTPUTS = [*HEAD_FILES, *EXPORTED, METRICS_FILE, DISTANCES_FILE, f"{EVENT_DIRECTORY}/"]
RANGES = {"cell_mm": (0.75, 8.0), "pupils_mm": (35.0, 90.0)}


def reconstruct(
    scene: Scene | Source,
    method: Method | str = "fast",
    *,
    prior: Prior | Path | str | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str = "auto",
    cell_mm: float = 1.5,
    pupils_mm: float | None = None,
    known_mm: Mapping[str, float | None] | None = None,
    card: Path | str | np.ndarray | None = None,
    unit: str | None = None,
    logger: RunLogger | None = None,
    on_stage: Callable[[trimesh.Trimesh], None] | None = None,
    checkpoint: Path | None = None,
) -> Reconstruction:
    """Fit a head to a scene, or to any input that `prepare` reads. `on_stage` is called with every stage's mesh."""
    validate_ranges(RANGES, cell_mm=cell_mm, pupils_mm=pupils_mm)
    method, logger = resolve_method(method), logger or RunLogger()
    if steps is not None and (reason := method.get_unused_options().get("steps")):
        raise InputError(f"steps= cannot be used, because {reason}.")
    scale_reference = ScaleReference.from_options(pupils_mm, known_mm or {}, card is not None, unit)
    if card is not None:  # Detect the reference card before the fit, to fail early.
        detection = find_card(open_input([card]), load_prior().anchors)
        scale_reference = ScaleReference(card_estimator=partial(estimate_scale_from_card, detection))

    def emit_mesh(head: FittedHead) -> None:
        if on_stage:
            on_stage(to_trimesh((meshed := mesh_head(head, cell_mm)).surface, meshed.world_from_head))

    options = FitOptions(method.open_prior(prior), steps, seed, choose_device(device), logger, checkpoint, emit_mesh)
    view_filter = ViewFilter(scene if isinstance(scene, Scene) else _open_scene(scene, card, device, logger), logger)
    with use_device(options.device):
        try:
            head = _fit_inlier_views(method, options, view_filter, cell_mm)
        except FitError as error:
            error.image_records = view_filter.image_records
            raise
        if not head.fitted.views.observations.head_pose.scale_is_known and view_filter.scene.capture.has_world:
            units = "assumed to be mm" if view_filter.scene.focus is None else "estimated from the camera distances"
            warning = f"Views from one direction give no head size, so the mean is used. World units are {units}."
            logger.log_warnings(warning)
        if compute_parallax(head.fitted.views.cameras) < np.sin(np.radians(MIN_PARALLAX_DEG)):
            view_filter.flag_missing_parallax()
        with use_thread_pool(options.device), logger.measure_time("mesh"):
            return build_reconstruction(head, view_filter.image_records, scale_reference, logger.warnings)


def _fit_inlier_views(method: Method, options: FitOptions, view_filter: ViewFilter, cell_mm: float) -> MeshedHead:
    logger, observations = options.logger, None
    while True:
        if not observations or observations.scene is not view_filter.scene:
            with logger.measure_time("place"), use_thread_pool(options.device):
                observations = method.observe_scene(view_filter.scene, options.prior)
        fitted = method.reconstruct(replace(observations, invalid_mask_views=set(view_filter.bad_masks)), options)
        with logger.measure_time("mesh"), use_thread_pool(options.device):
            head = mesh_head(fitted, cell_mm)
            # Uncalibrated cameras are initialised from feature tracks before the first step, which aligns the faces.
            matches = fitted.matches if fitted.is_complete or not observations.is_calibrated else None
            diagnostics = diagnose_views(head.appearance, matches, fitted.is_complete)
            if not view_filter.reject_outlier_views(diagnostics, observations.is_calibrated):
                break
        options = replace(options, checkpoint=None)
    # Without a warp the landmarks are only estimates, so their proportions are not validated.
    if head.landmarks and (defect := find_mesh_defect(head.surface, head.landmarks if fitted.warp else None)):
        raise FitError(f"The fit produced no valid head: {defect}.")
    return head


def _open_scene(source: Source, reference_card: object, device: str, logger: RunLogger) -> Scene:
    card_path = Path(reference_card) if isinstance(reference_card, Path | str) else None
    input_source = open_source(source).exclude_image(card_path)
    if directory := input_source.get_prepared_scene():
        logger.log_warnings(*input_source.warnings)
        return directory.load_views(select_views(directory, "all"))
    with logger.measure_time("prepare"):
        scene = simulate_storage(build_scene(input_source, device, logger)[0])  # Same pixels as in the CLI.
    return scene.select_views(sample_farthest_directions(scene.cameras.rotations[:, 2].numpy(), MAX_VIEWS))


@dataclass
class ReconstructJob:
    scene: Path
    out: Path
    views: Any
    method: Any
    prior: Path | None
    steps: int | None
    seed: int
    device: str
    cell_mm: float
    pupils_mm: float | None
    export: bool | None
    curve: bool
    overwrite: bool
    size: Any = field(compare=False)
    tag: str | None = field(compare=False)
    card: Path | None = None
    known_mm: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(MEASUREMENT_NAMES))
    unit: str | None = None
    triangles: int = ExportSettings.triangles
    texture_size: int = ExportSettings.texture_size
    cut_at_neck: bool = ExportSettings.cut_at_neck

    @property
    def export_settings(self) -> ExportSettings:
        return ExportSettings(self.triangles, self.texture_size, self.cut_at_neck)

    @property
    def reference_card_path(self) -> Path | None:
        """`card`, resolved against the scene directory first, so that one file name works for a batch of scenes."""
        return self.scene / self.card if self.card and (self.scene / self.card).is_file() else self.card

    def should_export(self, capture: Capture) -> bool:
        has_scale_reference = self.pupils_mm or self.card or any(self.known_mm.values())
        is_requested = bool(capture.wants_exports or has_scale_reference or self.export_settings != ExportSettings())
        return is_requested if self.export is None else self.export

    def get_unused_options(self) -> dict[str, str]:
        """Map the settings that would have no effect to the reason."""
        reasons = resolve_method(self.method).get_unused_options()
        with suppress(InputError, OSError):  # An invalid scene is reported when its job runs.
            is_calibrated = bool(list_calibrations(self.scene)) and Capture.from_directory(self.scene).has_world
            if not (is_calibrated and open_dataset(self.scene).has_ground_truth):
                reasons["curve"] = "it requires a ground-truth scan and cameras in the scan's frame"
        if self.export is False:
            reasons |= dict.fromkeys(vars(ExportSettings()), "export=false")
        return reasons


def run_reconstruct(job: ReconstructJob) -> str:
    start_time, method = time.perf_counter(), resolve_method(job.method)
    validate_ranges(RANGES, cell_mm=job.cell_mm, pupils_mm=job.pupils_mm)
    ScaleReference.from_options(job.pupils_mm, job.known_mm, bool(job.card), job.unit)  # Validates the size options.
    job.should_export(Capture())  # Validates the export options.
    prior_file, dataset = job.prior or method.prior_file, open_dataset(job.scene)
    truth_files = dataset.ground_truth_files if dataset.has_ground_truth else []
    source, requested_views = open_source(job.scene).exclude_image(job.reference_card_path).restrict_views(job.views)
    if directory := source.get_prepared_scene():
        views = select_views(directory, job.views)
    input_files = directory.list_files(views) if directory else source.files
    sources = [*input_files, *truth_files, *filter(None, [job.reference_card_path])]
    inputs = hash_inputs(sources, job.scene) | {"prior": hash_file(prior_file)} | hash_custom_predictor()
    inputs |= hash_plugin_sources(serialise_job(job)["method"])
    outputs = _list_outputs(job, prepares_scene=not directory)
    run = Run(job.out, "reconstruct", serialise_job(job), inputs, outputs, diagnostics=[PREPARED_DIRECTORY, PAGE_FILE])
    with run.acquire_lock(job.overwrite, [*sources, prior_file]):
        if run.is_finished:
            return f"Already finished: {job.out / MESH_FILE}"
        evaluator = Evaluator(dataset.load_ground_truth()) if truth_files else None  # An invalid scan fails early.
        with run.stage_outputs() as staged:
            with RunLogger(staged / EVENT_DIRECTORY, progress=True) as logger, _report_failure(staged):
                if directory:
                    logger.log_warnings(*source.warnings)
                    scene = directory.load_views(views)
                else:
                    scene = _write_and_reload_scene(staged, source, requested_views, job.device, logger)
                resolved_job = replace(job, method=method)
                head, scores = _write_reconstruction(staged, resolved_job, scene, evaluator, logger, run.checkpoint)
                names = {"scene": job.scene.resolve().name, "prior": job.prior and job.prior.name}
                names |= {"card": job.card.name} if job.card else {}
                logger.log_hparams(serialise_job(job) | names, {"final": scores, "seconds": logger.elapsed_seconds})
            seconds = round_scores(logger.elapsed_seconds | {"total": time.perf_counter() - start_time})
            run.commit_outputs(staged, head_ids=[head.head_id], **head.metadata, seconds=seconds)
    summary = format_scores(scores) if scores else "Finished"
    return f"{summary}: {job.out / (PAGE_FILE if (job.out / PAGE_FILE).exists() else MESH_FILE)}"


@contextmanager
def _report_failure(directory: Path) -> Iterator[None]:
    try:
        yield
    except H3DNetError as error:
        if error.image_records:
            write_page(directory, build_failure_page(error))
        raise


def _list_outputs(job: ReconstructJob, prepares_scene: bool) -> list[str]:
    """List the run's outputs. They include a previous run's prepared scene, unless that scene is the input."""
    if prepares_scene:
        return [*OUTPUTS, *(f"{PREPARED_DIRECTORY}/{name}" for name in SCENE_FILES)]
    is_input = job.scene.resolve().is_relative_to((job.out / PREPARED_DIRECTORY).resolve())
    return OUTPUTS if is_input else [*OUTPUTS, f"{PREPARED_DIRECTORY}/"]


def _write_and_reload_scene(out: Path, source: InputSource, views: ViewSpec, device: str, logger: RunLogger) -> Scene:
    """Reload the scene so that the stored files reproduce the head. Previews and focus are not stored."""
    with logger.measure_time("prepare"):
        capture = write_prepared_scene(source, out / PREPARED_DIRECTORY, device, logger)
    return replace(load_scene(out / PREPARED_DIRECTORY, views), capture=capture, focus=source.focus)


def _write_reconstruction(
    directory: Path, job: ReconstructJob, scene: Scene, evaluator: Evaluator | None, logger: RunLogger, checkpoint: Path
) -> tuple[Reconstruction, Scores]:
    stages: list[tuple[float, trimesh.Trimesh]] = []

    def record_stage(mesh: trimesh.Trimesh) -> None:
        stages.append((logger.elapsed_seconds["place"] + logger.elapsed_seconds["fit"], mesh))

    options = {name: getattr(job, name) for name in ("prior", "steps", "seed", "device", "cell_mm", "pupils_mm")}
    options |= {"known_mm": job.known_mm, "card": job.reference_card_path, "unit": job.unit}
    on_stage = record_stage if job.curve and scene.capture.has_world else None
    head = reconstruct(scene, job.method, logger=logger, on_stage=on_stage, checkpoint=checkpoint, **options)
    head.stage_mesh(directory)
    if job.should_export(scene.capture):
        with logger.measure_time("export"):
            head.stage_exports(directory, job.export_settings)
    if not evaluator:
        return head, {}
    with logger.measure_time("score"):
        assessment = evaluator.evaluate_mesh(head.mesh, None if scene.capture.has_world else head.landmarks)
        for seconds, mesh in stages:
            point = round_scores({"seconds": seconds, "face_mm": evaluator.compute_face_error(mesh)})
            assessment.scores.setdefault("curve", []).append(point)
    write_evaluation(directory, assessment)
    return head, assessment.scores
