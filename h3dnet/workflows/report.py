"""Build tables, plots and heat maps from a directory of runs."""

from dataclasses import dataclass
from pathlib import Path

from h3dnet.errors import InputError
from h3dnet.reporting.formats import encode_csv, to_latex, to_markdown, to_terminal
from h3dnet.reporting.page import make_page
from h3dnet.reporting.plots import plot_error_by_time, plot_error_by_views
from h3dnet.reporting.results import read_results
from h3dnet.reporting.tables import Table, build_job_table, build_summary_tables, build_training_tables
from h3dnet.runs.batches import BatchFailures
from h3dnet.runs.privacy import strip_directories
from h3dnet.runs.records import RUN_FILE, read_run, serialise_job
from h3dnet.runs.run import Run
from h3dnet.runs.settings import validate_positive

PAGE_FILE = "report.html"
PLOTS = {"error_vs_views.png": plot_error_by_views, "error_vs_time.png": plot_error_by_time}


@dataclass
class ReportJob:
    runs: Path
    out: Path
    scale_mm: float
    overwrite: bool


def run_report(job: ReportJob) -> str:
    validate_positive({"scale_mm": job.scale_mm})
    results = read_results(job.runs, failures := BatchFailures())
    tables = build_summary_tables(results) + build_training_tables(job.runs, failures)
    if failures.errors:
        rows = [[name, strip_directories(error, [job.runs / name])] for name, error in failures.errors.items()]
        tables.append(Table("Runs that cannot be read", [["Run", "Error"], *rows]))
    if not tables:
        raise InputError(f"runs={job.runs} contains no runs of reconstruct, evaluate or Pixel2Mesh training.")
    plots = {name: plot(results) for name, plot in PLOTS.items() if results}
    texts = {
        "report.md": "\n".join(map(to_markdown, tables)),
        "report.tex": "\n".join(map(to_latex, tables)),
        PAGE_FILE: make_page(results, tables, plots, job.scale_mm),
    }
    files = plots | {name: text.encode(errors="replace") for name, text in texts.items()}
    files["report.csv"] = encode_csv(build_job_table(results))
    run = Run(job.out, "report", serialise_job(job), {}, [*files, *PLOTS])
    record_paths = [result.directory / RUN_FILE for result in results if result.directory]
    # A report is derived data, so it replaces a previous report without overwrite=true.
    overwrite = job.overwrite or read_run(job.out).get("command") == "report"
    with run.acquire_lock(overwrite, record_paths), run.stage_outputs() as staged:
        for name, content in files.items():
            (staged / name).write_bytes(content)
        run.commit_outputs(staged)
    print(*map(to_terminal, tables), sep="\n")
    failures.raise_if_any(summary := f"Report: {job.out / PAGE_FILE}")
    return summary
