"""Convert images, a video or another tool's calibration to a scene."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from h3dnet.datasets.sources import open_source
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.transforms import make_similarity
from h3dnet.io.capture import Capture
from h3dnet.io.frames import ImageFile
from h3dnet.io.images import list_images
from h3dnet.io.input_source import InputSource, Source
from h3dnet.io.layout import VIEWS_FILE
from h3dnet.io.problems import SURPLUS
from h3dnet.io.scene import SCENE_FILES, Scene, load_cues, write_scene
from h3dnet.predictors.backbone import load_backbone
from h3dnet.predictors.dense import hash_custom_predictor
from h3dnet.predictors.landmarks import track_face
from h3dnet.preprocess.calibrated_views import crop_calibrated_views
from h3dnet.preprocess.head_crops import CROP_CENTRE, CROP_RADIUS_MM, HeadCrop, to_scene
from h3dnet.preprocess.masks import ensure_mask
from h3dnet.preprocess.pnp import solve_pnp
from h3dnet.preprocess.reference_card import reject_card_images
from h3dnet.preprocess.registration import register_views
from h3dnet.preprocess.view_selection import select_uncalibrated_views
from h3dnet.prior.prior import Anchors, Prior, load_prior
from h3dnet.runs.devices import choose_device, use_device
from h3dnet.runs.files import hash_file, to_path, write_json
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.ownership import write_new_scene
from h3dnet.runs.records import hash_inputs, serialise_job
from h3dnet.runs.run import Run
from h3dnet.runs.threads import Task, parallel_map, use_thread_pool

PreparedScene = tuple[Scene, Array, dict[str, list[int]]]


def prepare(source: Source, folder: Path | str, *, device: str = "auto") -> list[str]:
    """Write images, a video, a COLMAP model or a transforms.json as a new scene. Return the warnings."""
    input_source = open_source(source)
    with write_new_scene(to_path(folder, "folder"), SCENE_FILES) as staged:
        write_prepared_scene(input_source, staged, device, logger := RunLogger())
    return logger.warnings


def write_prepared_scene(source: InputSource, directory: Path, device: str, logger: RunLogger) -> Capture:
    scene, world_from_head, view_sets = build_scene(source, device, logger)
    source_hashes = [hash_file(path) for path in source.files if path.is_file()]
    scene = replace(scene, capture=replace(scene.capture, sources=source_hashes))
    write_scene(scene, directory, world_from_head @ make_similarity(np.eye(3), np.array(CROP_CENTRE), CROP_RADIUS_MM))
    if view_sets:
        write_json(directory / VIEWS_FILE, view_sets)
    return scene.capture


def build_scene(source: InputSource, device_name: str, logger: RunLogger) -> PreparedScene:
    """Return the scene, its `world_from_head` and its view sets."""
    with use_device(device := choose_device(device_name)), use_thread_pool(device):
        return _build_scene(source, load_prior(), device, logger)


def _build_scene(source: InputSource, prior: Prior, device: torch.device, logger: RunLogger) -> PreparedScene:
    logger.log_warnings(*source.warnings)
    Task(load_backbone, device)  # Loads while faces are detected. An error recurs at its first use.
    world_from_head: Array = np.eye(4)
    if source.camera_files:
        faceless_crops: list[HeadCrop] = []
        crops, rejected, world_from_head = crop_calibrated_views(source, prior.anchors, logger)
    else:
        crops, faceless_crops, rejected = select_uncalibrated_views(source, prior.anchors, logger)
        if not source.video:
            crops, reference_card_records = reject_card_images(crops)
            rejected += reference_card_records
    masks_made = any(crop.mask is None for crop in [*crops, *faceless_crops])
    capture = replace(source.capture, masks_made=masks_made, records=[])
    mean_sdf = prior.network.make_sdf(torch.zeros(prior.network.size.code))
    registered, unregistered = register_views(faceless_crops, crops, mean_sdf, device)
    rejected += [] if source.video else unregistered
    crops = parallel_map(partial(ensure_mask, device=device), [*crops, *registered])
    view_ids = {crop.record.view: crop.record.view or 0 for crop in crops}
    if not source.camera_files:
        crops = [_refine_camera(crop, prior.anchors) if crop.face else crop for crop in crops]
        crops = sorted(crops, key=lambda crop: crop.record.view or 0)
        input_view_ids = dict(enumerate(source.images))
        view_ids = {input_view_ids.get(crop.record.view or 0): view for view, crop in enumerate(crops)}
        crops = [replace(crop, record=replace(crop.record, view=view)) for view, crop in enumerate(crops)]
    reported = [record for record in rejected if SURPLUS not in record.problems]
    logger.log_warnings(*(f"{record.name} was rejected: {record.problem_text}." for record in reported))
    crops = parallel_map(HeadCrop.hide_background, crops)
    scene = replace(to_scene(crops, replace(capture, records=rejected)), focus=source.focus)
    input_images = [source.images.get(view) for view in view_ids if view is not None]
    if len(files := [image for image in input_images if isinstance(image, ImageFile)]) == len(crops):
        scene = replace(scene, cues=load_cues(files, scene.masks, [crop.origin for crop in crops], source.name))
    view_sets = {name: [view_ids[view] for view in ids if view in view_ids] for name, ids in source.view_sets.items()}
    view_sets = {name: ids for name, ids in view_sets.items() if ids}
    return replace(scene, cameras=scene.cameras.apply_transform(world_from_head)), world_from_head, view_sets


def _refine_camera(crop: HeadCrop, anchors: Anchors) -> HeadCrop:
    """Re-estimate the landmarks and the camera with the background masked out, which makes them more accurate."""
    assert crop.mask is not None and crop.face
    face = track_face(crop.image, crop.mask, crop.face) or crop.face
    return replace(crop, face=face, camera=solve_pnp(face, crop.camera.intrinsics[0].numpy(), anchors))


@dataclass
class PrepareJob:
    input: Path
    out: Path
    device: str
    overwrite: bool


def run_prepare(job: PrepareJob) -> str:
    source = open_source(job.input)
    inputs = hash_inputs(source.files, job.input) | hash_custom_predictor()
    run = Run(job.out, "prepare", serialise_job(job), inputs, SCENE_FILES)
    with run.acquire_lock(job.overwrite, source.files):
        if run.is_finished:
            return f"Already finished: {job.out}"
        with run.stage_outputs() as staged:
            write_prepared_scene(source, staged, job.device, logger := RunLogger(progress=True))
            run.commit_outputs(staged, warnings=logger.warnings)
    return f"Prepared {len(list_images(job.out / 'image'))} views: {job.out}"
