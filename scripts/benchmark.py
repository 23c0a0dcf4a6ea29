"""Measure accuracy, time and memory, with one subprocess per job. Run it on an idle machine."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from h3dnet.datasets.collections import list_scenes
from h3dnet.evaluation.metrics_file import read_scores
from h3dnet.reporting.formats import to_markdown
from h3dnet.reporting.tables import Table
from h3dnet.runs.records import read_run

ROOT = Path(__file__).resolve().parents[1]
SCORE_NAMES = ("face_mm", "face_normal_deg", "head_mm")
GROUND_TRUTH_FILES = ("full_head.obj", "landmarks.txt", "regions")
IDR_TIMED_STEPS, IDR_STEPS_PER_VIEW = 3, 2000
UNBATCHED_SUBJECT_COUNT = 3


class Job(NamedTuple):
    arguments: Sequence[str]
    """Python interpreter arguments. `{out}` expands to the job's output directory, and `{runs}` to its parent."""
    ground_truth_scene: Path | None = None
    """The scene to evaluate the output mesh against. Evaluation is not timed."""


class Case(NamedTuple):
    name: str
    jobs: Sequence[Job]
    heads_per_job: int = 1
    baseline_case: str | None = None
    """If set, the other checkout skips this case and reports its result for `baseline_case` instead."""


class JobMetrics(NamedTuple):
    seconds: float
    peak_memory_gb: float
    """The maximum resident set size of the job's largest process."""
    scores: Sequence[float] = ()


@dataclass
class Checkout:
    root: Path
    runs_directory: Path
    python: str = sys.executable

    def run_job(self, name: str, job: Job) -> JobMetrics | None:
        """Return the metrics of `job`, or None on a non-zero exit status, such as for an unsupported command."""
        shutil.rmtree(output_directory := self.runs_directory / name, ignore_errors=True)
        arguments = [
            argument.replace("{out}", str(output_directory)).replace("{runs}", str(self.runs_directory))
            for argument in job.arguments
        ]
        start_time = time.perf_counter()
        process = subprocess.Popen([self.python, *arguments], stdout=sys.stderr, cwd=self.root)
        _, status, usage = os.wait4(process.pid, 0)
        rss_units_per_gb = 1e9 if sys.platform == "darwin" else 1e9 / 1024
        metrics = JobMetrics(time.perf_counter() - start_time, usage.ru_maxrss / rss_units_per_gb)
        if status or not job.ground_truth_scene:
            return None if status else metrics
        scores_directory = f"{output_directory}-scores"
        evaluation = build_cli_job(
            "evaluate", f"scene={job.ground_truth_scene}", f"mesh={output_directory / 'mesh.ply'}"
        )
        arguments = [argument.replace("{out}", scores_directory) for argument in evaluation.arguments]
        subprocess.run([sys.executable, *arguments, "overwrite=true"], check=True, stdout=sys.stderr)
        scores = read_scores(Path(scores_directory))
        return metrics._replace(scores=[scores[score_name] for score_name in SCORE_NAMES])


def build_cli_job(*arguments: str) -> Job:
    return Job(["-m", "h3dnet", *arguments, "out={out}"])


def build_api_job(call: str) -> Job:
    return Job(["-c", f"import h3dnet; h3dnet.{call}"])


def generate_cases(scenes: Sequence[Path], options: argparse.Namespace) -> Iterator[Case]:
    input_copies = {scene: options.out / "without-scans" / scene.name for scene in scenes}
    ignore = shutil.ignore_patterns(*GROUND_TRUTH_FILES)
    for scene, destination in input_copies.items():
        shutil.copytree(scene, destination, ignore=ignore, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for views in options.views:
        jobs = [
            build_cli_job("reconstruct", f"scene={input_copies[scene]}", f"views={views}")._replace(
                ground_truth_scene=scene
            )
            for scene in scenes
        ]
        yield Case(views, jobs)
    if options.people:
        subjects = sorted(path for path in options.people.iterdir() if path.is_dir())
        stride = len(subjects) // UNBATCHED_SUBJECT_COUNT or 1
        yield Case("photos", [build_cli_job("reconstruct", f"scene={subject}") for subject in subjects[::stride]])
        batch_job = build_cli_job("reconstruct", f"scene={options.people}")
        yield Case("batch", [batch_job], len(subjects), baseline_case="photos")
    if options.clip:
        yield Case("clip", [build_cli_job("reconstruct", f"scene={options.clip}")])
    if options.commands:
        scene, run = scenes[0], f"{{runs}}/{options.views[0]}-0"
        yield Case("demo", [build_cli_job("demo")])
        yield Case(
            "pixel2mesh",
            [build_cli_job("reconstruct", f"scene={input_copies[scene]}", "views=V3", "method=pixel2mesh")],
        )
        yield Case("evaluate", [build_cli_job("evaluate", f"scene={scene}", f"mesh={run}/mesh.ply")])
        yield Case("synthesize", [build_cli_job("synthesize", f"mesh={scene / GROUND_TRUTH_FILES[0]}", "views=3")])
        yield Case("prepare", [build_cli_job("prepare", "input={runs}/synthesize-0/image")])
        yield Case("rig", [build_cli_job("rig", f"run={run}")])
        yield Case("measure", [build_cli_job("measure", f"run={run}")])
        yield Case("report", [build_cli_job("report", "runs={runs}/demo-0")])
        yield Case("h3dnet.reconstruct", [build_api_job(f"reconstruct(h3dnet.load_scene({str(scene)!r}, 'V3'))")])
        yield Case("h3dnet.load_run", [build_api_job(f"load_run(r'{run}').sdf([[0, 0, 0]] * 100_000)")])


def measure_case(case: Case, checkouts: Sequence[Checkout]) -> list[list[JobMetrics | None]]:
    """Return metrics by checkout and job. Checkouts are interleaved, so that load variation affects them equally."""
    metrics_by_job = [
        [checkout.run_job(f"{case.name}-{index}", job) for checkout in checkouts] for index, job in enumerate(case.jobs)
    ]
    return [list(metrics) for metrics in zip(*metrics_by_job, strict=True)]


def aggregate_metrics(job_metrics: Sequence[JobMetrics | None], heads_per_job: int) -> JobMetrics | None:
    """Return the mean time per head, the peak memory and the mean scores, or None if any job failed."""
    if len(successful := [metrics for metrics in job_metrics if metrics]) < len(job_metrics):
        return None
    scores = list(map(fmean, zip(*(metrics.scores for metrics in successful), strict=True)))
    seconds_per_head = fmean(metrics.seconds for metrics in successful) / heads_per_job
    return JobMetrics(seconds_per_head, max(metrics.peak_memory_gb for metrics in successful), scores)


def format_row(name: str, current: JobMetrics | None, *baselines: JobMetrics | None) -> list[str]:
    def format_cells(metrics: JobMetrics | None) -> list[str]:
        scores = " / ".join(f"{score:.3g}" for score in metrics.scores) if metrics else ""
        return [f"{metrics.seconds:.1f}", f"{metrics.peak_memory_gb:.2f}", scores] if metrics else ["failed", "", ""]

    ratios = [f"{current.seconds / baseline.seconds:.2f}" if current and baseline else "" for baseline in baselines]
    return [name, *(cell for metrics in (current, *baselines) for cell in format_cells(metrics)), *ratios]


def compare_with_idr(checkout: Checkout, scene: Path, views: str, job_seconds: float) -> None:
    overrides = "method=idr", f"views={views}", f"steps={IDR_TIMED_STEPS}", "cell_mm=8"
    if checkout.run_job("idr", build_cli_job("reconstruct", f"scene={scene}", *overrides)):
        record = read_run(checkout.runs_directory / "idr")
        step_seconds = record["seconds"]["fit"] / IDR_TIMED_STEPS
        step_count = IDR_STEPS_PER_VIEW * len(record["views"])
        print(f"One full-size step of method=idr takes {step_seconds:.1f} s.")
        print(f"One job at views={views} costs {job_seconds / step_seconds:.1f} of {step_count} idr steps.")


def parse_arguments() -> argparse.Namespace:
    def resolve_path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scenes", type=resolve_path, nargs="?", help="directory of scenes with scans (default: generate 12 scenes)"
    )
    parser.add_argument("--views", nargs="+", default=["V3", "V4", "V8", "V16", "V32"])
    parser.add_argument(
        "--people",
        type=resolve_path,
        help="directory with one image subdirectory per subject: times a subset individually, then all as a batch",
    )
    parser.add_argument("--clip", type=resolve_path, help="video file to reconstruct")
    parser.add_argument("--commands", action="store_true", help="also time the other commands and the Python API")
    parser.add_argument("--against", type=resolve_path, help="baseline checkout, with its own .venv")
    parser.add_argument(
        "--out", type=resolve_path, default="runs/benchmark", help="output directory; existing results are overwritten"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    scenes_directory = options.scenes or options.out / "scenes"
    if not options.scenes:
        subprocess.run([sys.executable, Path(__file__).with_name("generate_scenes.py"), scenes_directory], check=True)
    if not (scenes := list_scenes(scenes_directory).scenes):
        sys.exit(f"No scenes found in {scenes_directory}.")
    checkouts = [Checkout(ROOT, options.out / "this")]
    if options.against:
        checkouts.append(Checkout(options.against, options.out / "other", str(options.against / ".venv/bin/python")))
    for checkout in checkouts:  # Downloads models, compiles kernels and warms the page cache.
        checkout.run_job("warm-up", build_cli_job("demo"))

    results: dict[str, list[JobMetrics | None]] = {}
    for case in generate_cases(scenes, options):
        metrics_by_checkout = measure_case(case, checkouts[:1] if case.baseline_case else checkouts)
        aggregates = [aggregate_metrics(job_metrics, case.heads_per_job) for job_metrics in metrics_by_checkout]
        results[case.name] = aggregates + (results[case.baseline_case][1:] if case.baseline_case else [])
    columns = ["Seconds", "GB", " / ".join(SCORE_NAMES)]
    header = ["", *columns, *([f"Baseline: {column}" for column in columns] + ["Time ratio"]) * bool(options.against)]
    rows = [format_row(name, *aggregates) for name, aggregates in results.items()]
    print(to_markdown(Table("Means per head", [header, *rows])))
    if first_metrics := results[options.views[0]][0]:
        compare_with_idr(checkouts[0], scenes[0], options.views[0], first_metrics.seconds)
    sys.exit(not all(aggregates[0] for aggregates in results.values()))


if __name__ == "__main__":
    main()
