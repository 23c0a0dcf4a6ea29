"""Builds a report's tables as rows of plain text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from h3dnet.reporting import results as runs
from h3dnet.reporting.results import FINISHED, Result, group_results
from h3dnet.runs.batches import BatchFailures

SUMMARIES = {
    "Face / head error in mm, point to surface after rigid ICP": ("face_mm", "head_mm"),
    "H3DS's official face / head error in mm": ("h3ds.face_mm", "h3ds.head_mm"),
    "3DFAW's face error in mm / ARMSE in percent": ("3dfaw.face_mm", "3dfaw.armse_percent"),
    "F-score of the face at 1 mm / 2 mm, in percent": ("pixel2mesh.f_score_1mm", "pixel2mesh.f_score_2mm"),
    "Pixel2Mesh's F-score / chamfer distance of objects": ("pixel2mesh.f_score_tau", "pixel2mesh.chamfer"),
    "Fit / total time in seconds": ("seconds.fit", "seconds.total"),
}
TRAINING_COLUMNS = {
    "f_score_tau": "F-score",
    "f_score_2tau": "F-score, 2 tau",
    "chamfer": "Chamfer",
    "earth_movers": "Earth mover's",
    "hausdorff": "Hausdorff",
}


class Table(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]
    """The first row is the header."""


def build_summary_tables(results: Sequence[Result]) -> list[Table]:
    """Return a method x view set table per available pair of metrics, then a table of the jobs without a score."""
    names, cells = runs.get_scene_names(results), group_results(results, "method", "views")
    columns = sorted({result.views for result in results}, key=runs.get_natural_key)
    tables = []
    for title, metrics in SUMMARIES.items():
        if any(metrics[0] in result.values for result in results):
            rows = [
                [method, *(_format_cell(cells.get((method, views), []), metrics) for views in columns)]
                for method in group_results(results, "method")
            ]
            scenes = f"{len(names)} scenes" if len(names) > 1 else "1 scene"
            tables.append(Table(f"{title} (mean of {scenes})", [["Method", *columns], *rows]))
    failures = [_format_job(result, names) for result in results if result.status != FINISHED]
    header = ["Scene", "Method", "Views", "Seed", "Status", "Error"]
    return tables + ([Table("Jobs with no score", [header, *failures])] if failures else [])


def _format_job(result: Result, scene_names: Mapping[Path, str]) -> list[str]:
    return [scene_names[result.scene], result.method, result.views, str(result.seed), result.status, result.error]


def _format_cell(results: Sequence[Result], metrics: Sequence[str]) -> str:
    if not results:
        return "not run"
    means = (runs.compute_mean(results, metric) for metric in metrics)
    counts = Counter(result.status for result in results if result.status != FINISHED)
    failures = ", ".join(f"{count} of {len(results)} {status}" for status, count in sorted(counts.items()))
    return failures or " / ".join("n/a" if value is None else f"{value:.2f}" for value in means)


def build_job_table(results: Sequence[Result]) -> Table:
    names, metrics = runs.get_scene_names(results), dict.fromkeys(key for result in results for key in result.values)
    rows = [_format_job(result, names) + [str(result.values.get(key, "")) for key in metrics] for result in results]
    return Table("Every job", [["scene", "method", "views", "seed", "status", "error", *metrics], *rows])


def build_training_tables(root: Path, failures: BatchFailures) -> list[Table]:
    """Return one table of the Pixel2Mesh training runs under `root`, or an empty list if there are none."""
    rows = runs.parse_runs(root, failures, _format_training_run)
    header = ["Initial shape", "Ablation", "Steps", *TRAINING_COLUMNS.values()]
    return [Table("Pixel2Mesh on held-out subjects, at unit size", [header, *rows])] if rows else []


def _format_training_run(_: Path, record: Mapping[str, Any]) -> list[str] | None:
    if record.get("command") != "pretrain" or (settings := record["settings"])["network"]["kind"] != "pixel2mesh":
        return None
    scores = record.get("held_out")
    cells = [f"{scores[key]:.3g}" if scores else record["status"] for key in TRAINING_COLUMNS]
    return [settings["network"]["initial"], settings["ablation"], str(settings["steps"]), *cells]
