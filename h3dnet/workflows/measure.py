"""Measure a reconstructed head, or every head in a directory of runs."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from h3dnet.errors import InputError
from h3dnet.geometry.landmarks import HEAD_SIZE_MARGIN
from h3dnet.io.problems import NO_PARALLAX
from h3dnet.io.saved_head import SavedHead, list_head_files, list_heads
from h3dnet.postprocess.measurements import MEASUREMENT_NAMES, NO_PARALLAX_MARGIN, UprightHead, measure_paths
from h3dnet.reporting.formats import encode_csv, to_terminal
from h3dnet.reporting.measurement_figure import draw_measurements
from h3dnet.reporting.tables import Table
from h3dnet.runs.batches import BatchFailures
from h3dnet.runs.files import to_path, write_bytes, write_json
from h3dnet.runs.privacy import strip_directories
from h3dnet.runs.provenance import MEASUREMENTS_CSV_FILE as CSV_FILE
from h3dnet.runs.provenance import validate_nested_heads
from h3dnet.runs.records import read_run, serialise_job
from h3dnet.runs.run import Run

JSON_FILE, IMAGE_FILE, HEADS_DIRECTORY = "measurements.json", "measurements.png", "heads"
VALUE_COLUMNS = [name + suffix for name in MEASUREMENT_NAMES for suffix in ("_mm", "_uncertainty_mm")]


def measure(run: Path | str) -> dict[str, dict[str, float]]:
    """Measure the head that `reconstruct` or `save` wrote to `run`. Return the contents of measurements.json."""
    return _measure_head(read_head(to_path(run, "run"), "measured"))


def read_head(directory: Path, action: str) -> SavedHead:
    if not (saved := SavedHead.from_directory(directory)).landmarks:
        raise InputError(f"{directory} contains a mesh without head landmarks: only heads can be {action}.")
    return saved


def _measure_head(saved: SavedHead, output_directory: Path | None = None) -> dict[str, dict[str, float]]:
    head = UprightHead.from_meshes(saved.mm_from_mesh, saved.mesh, saved.skin, saved.landmarks)
    attributes = dict[str, Any](saved.mesh.vertex_attributes)
    is_covered = attributes.get("part", np.ones(len(saved.mesh.vertices))) > 0
    margin = saved.metadata.get("size_margin", HEAD_SIZE_MARGIN)
    if NO_PARALLAX.code in saved.metadata.get("problems", ()) or len(saved.metadata.get("views", ())) == 1:
        margin = float(np.hypot(margin, NO_PARALLAX_MARGIN))
    values = measure_paths(head, attributes["confidence"], is_covered, margin)
    record = {name: value._asdict() for name, value in values.items()}
    if output_directory:
        write_bytes(output_directory / IMAGE_FILE, draw_measurements(head.skin, head.paths, values))
        write_json(output_directory / JSON_FILE, record)
    return record


@dataclass
class MeasureJob:
    run: Path
    out: Path
    overwrite: bool


def run_measure(job: MeasureJob) -> str:
    directories = list_heads(job.run)
    run = Run(job.out, "measure", serialise_job(job), {}, [JSON_FILE, IMAGE_FILE, CSV_FILE, f"{HEADS_DIRECTORY}/"])
    rows, head_ids, failures = [["run", "size_source", *VALUE_COLUMNS, "head", "error"]], [], BatchFailures()
    if not (is_batch := directories != [job.run]):
        validate_nested_heads(job.out, (saved := read_head(job.run, "measured")).head_id)
    # Measurements are derived data, so they replace those of the same runs without overwrite=true.
    overwrite = job.overwrite or read_run(job.out).get("settings") == serialise_job(job)
    sources = [path for directory in directories for path in list_head_files(directory)]
    with run.acquire_lock(overwrite, sources, None if is_batch else saved.head_id), run.stage_outputs() as staged:
        for directory in directories:
            name = directory.relative_to(job.run).as_posix() if is_batch else job.run.resolve().name
            with failures.catch_errors(name) if is_batch else nullcontext():
                saved = read_head(directory, "measured") if is_batch else saved
                record = _measure_head(saved, staged / HEADS_DIRECTORY / name if is_batch else staged)
                cells = [str(number) for value in record.values() for number in value.values()]
                size_source = saved.metadata.get("size_source", "unknown")
                rows.append([name, size_source, *cells, saved.head_id, ""])
                head_ids.append(saved.head_id)
            if name in failures.errors:
                rows.append([name, *[""] * (len(rows[0]) - 2), strip_directories(failures.errors[name], [directory])])
        write_bytes(staged / CSV_FILE, encode_csv(Table("", rows)))
        run.commit_outputs(staged, head_ids=head_ids)
    if is_batch:
        failures.raise_if_any(summary := f"Measured {len(head_ids)} of {len(directories)} heads: {job.out / CSV_FILE}")
        return summary
    table = [["", "mm", "uncertainty"], *([name, *map(str, value.values())] for name, value in record.items())]
    title = f"Size: {size_source}\n{saved.metadata.get('size', '')}".strip()
    return to_terminal(Table(title, table)) + f"Measured: {job.out / JSON_FILE}"
