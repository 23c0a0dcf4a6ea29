"""Rig a reconstructed head, or every head in a directory of runs."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from h3dnet.errors import InputError
from h3dnet.geometry.cameras import sample_farthest_directions
from h3dnet.io.saved_head import list_head_files, list_heads, require_current_head
from h3dnet.io.scene import Scene
from h3dnet.postprocess.exports import EXPORT_RANGES, ExportSettings
from h3dnet.postprocess.page import PAGE_FILE
from h3dnet.rigging.image_bands import ImageBands
from h3dnet.rigging.registration import register_template
from h3dnet.rigging.rig import GLB_FILE, RIG_FILES, Rig
from h3dnet.rigging.subject import Subject
from h3dnet.runs.batches import BatchFailures
from h3dnet.runs.devices import CPU, use_device
from h3dnet.runs.files import to_path
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.provenance import discard_outputs, read_head_ids, validate_nested_heads, write_head_outputs
from h3dnet.runs.records import hash_inputs, read_run, serialise_job
from h3dnet.runs.run import Run
from h3dnet.runs.settings import validate_ranges
from h3dnet.workflows.exporter import get_fitted_cameras
from h3dnet.workflows.measure import read_head
from h3dnet.workflows.reconstruction import Reconstruction, restore_reconstruction

MAX_VIEWS = 8


def rig(run: Path | str, folder: Path | str, *, texture_size: int = ExportSettings.texture_size) -> list[str]:
    """Rig the head that `reconstruct` or `save` wrote to `run`. Return the warnings."""
    validate_ranges(EXPORT_RANGES, texture_size=texture_size)
    if (run := to_path(run, "run")).resolve() == (folder := to_path(folder, "folder")).resolve():
        raise InputError(f"folder must differ from run, because the rig's {PAGE_FILE} would replace the run's.")
    head = restore_reconstruction(read_head(run, "rigged"), run)
    with write_head_outputs(folder, RIG_FILES, head.head_id) as staged:
        _write_rig(head, staged, texture_size, logger := RunLogger())
    return logger.warnings


def _write_rig(head: Reconstruction, directory: Path, texture_size: int, logger: RunLogger) -> None:
    if "part" not in head.mesh.vertex_attributes:
        logger.log_warnings("This run has no labels for hair and skin, so the rig covers both: rerun reconstruct.")
    with use_device(CPU):
        with ThreadPoolExecutor(1) as pool:  # Registration leaves one core free for loading images.
            views_future = pool.submit(_load_views, head)
            registered = register_template(subject := Subject.from_mesh(head.mesh, head.landmarks, head.field))
        try:
            views = views_future.result()
        except InputError as error:
            views = []
            logger.log_warnings(f"{error} The colour map is limited to the resolution of the vertex colours.")
        head_rig = Rig.from_subject(subject, registered, views, texture_size)
    mm_from_head = head.mm_from_mesh @ head.field.mesh_from_head
    head_rig.write_files(directory, mm_from_head, head.head_id, [head.size_note, *logger.warnings])


def _load_views(head: Reconstruction) -> list[ImageBands]:
    """Load up to MAX_VIEWS of the head's input images, selected by farthest-direction sampling."""

    def load_scene(indices: Iterable[int]) -> Scene:
        if not (scene := head.source_images.load_views([head.views[index] for index in indices])):
            raise InputError("The run's input images are missing.")
        return scene

    cameras = head.cameras or get_fitted_cameras(head.field, load_scene(range(len(head.views))))
    cameras = cameras.apply_transform(np.linalg.inv(head.field.mesh_from_head))
    order = np.argsort(cameras.rotations[:, 2, 2].numpy())  # The frontal view is first.
    indices = order[sample_farthest_directions(cameras.rotations[order, 2].numpy(), MAX_VIEWS)]
    images = load_scene(indices).images
    return [ImageBands.from_image(image, cameras[[index]]) for index, image in zip(indices, images, strict=True)]


@dataclass
class RigJob:
    run: Path
    out: Path
    texture_size: int
    overwrite: bool


def run_rig(job: RigJob) -> str:
    validate_ranges(EXPORT_RANGES, texture_size=job.texture_size)
    if (directories := list_heads(job.run)) == [job.run]:
        return _run_single_rig(job)
    failures = BatchFailures()
    for directory in directories:
        with failures.catch_errors((name := directory.relative_to(job.run)).as_posix()):
            try:
                require_current_head(directory)
            except InputError:
                if read_run(job.out / name).get("command") == "rig":
                    discard_outputs(job.out / name)  # The stale rig would be delivered with the current rigs.
                raise
            print(_run_single_rig(replace(job, run=directory, out=job.out / name)), flush=True)
    summary = f"Rigged {len(directories) - len(failures.errors)} of {len(directories)} heads: {job.out}"
    failures.raise_if_any(summary)
    return summary


def _run_single_rig(job: RigJob) -> str:
    saved, sources = read_head(job.run, "rigged"), list_head_files(job.run)
    validate_nested_heads(job.out, saved.head_id)
    run = Run(job.out, "rig", serialise_job(job), inputs := hash_inputs(sources, job.run), RIG_FILES)
    # A rerun that produced the same head changes only run.json, so its rig needs no overwrite=true.
    is_same_rig = read_head_ids(job.out) == {saved.head_id} and read_run(job.out).get("settings") == serialise_job(job)
    overwrite = job.overwrite or (is_same_rig and read_run(job.out)["inputs"] != inputs)
    with run.acquire_lock(overwrite, sources, saved.head_id):
        if run.is_finished:
            return f"Already finished: {job.out / GLB_FILE}"
        head = restore_reconstruction(saved, job.run)
        with run.stage_outputs() as staged:
            _write_rig(head, staged, job.texture_size, logger := RunLogger(progress=True))
            run.commit_outputs(staged, head_ids=[head.head_id], warnings=logger.warnings)
    return f"Rigged: {job.out / GLB_FILE}"
