"""Builds workflow jobs from composed Hydra configs, plans sweeps and runs the jobs."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from h3dnet.cli.commands import COMMANDS
from h3dnet.cli.job_names import Labels, assign_directories, list_labels
from h3dnet.cli.process import tune_process
from h3dnet.errors import H3DNetError, InputError, serialise_error
from h3dnet.runs.batches import PartialBatchError, describe_error
from h3dnet.runs.configs import compose_config
from h3dnet.runs.provenance import MESH_FILE
from h3dnet.runs.records import RUN_FILE, read_run, serialise_job
from h3dnet.runs.resources import PACKAGE
from h3dnet.runs.run import JOB_INDEX, write_job_status
from h3dnet.runs.settings import parse_config

SWEEP_FAILURE = "Not every job of the sweep finished: h3dnet report lists the failed jobs."

# Registered on import, so that launcher worker processes also have the resolver.
OmegaConf.register_resolver("h3dnet_directory", lambda: str(PACKAGE), replace=True)


@dataclass(frozen=True)
class JobRunner:
    """Builds and runs the jobs of `command`. It must be picklable, because launchers send it to worker processes."""

    command: str
    swept_keys: tuple[str, ...] | None  # None outside a sweep.
    outputs: Mapping[Labels, Path] = field(default_factory=dict)  # Output directories of the sweep's jobs.

    @property
    def workflow(self) -> str:
        return COMMANDS[self.command].module

    def _import_member(self, name: str) -> Any:
        return getattr(import_module(f"h3dnet.workflows.{self.workflow}"), name)

    def build_job(self, config: DictConfig) -> Any:
        job = parse_config(self._import_member(f"{self.workflow.title()}Job"), config)
        return replace(job, out=self.outputs[list_labels(config, self.swept_keys or ())]) if self.outputs else job

    def run_job(self, job: Any, job_index: int) -> None:
        tune_process()
        JOB_INDEX.set(job_index)
        try:
            if summary := self._import_member(f"run_{self.workflow}")(job):
                print(summary, flush=True)
        except Exception as error:
            if not isinstance(error, PartialBatchError):
                self.record_failure(job, error)
            if self.swept_keys is None:
                raise
            raise H3DNetError(SWEEP_FAILURE) from error

    def mark_jobs_waiting(self, jobs: Sequence[Any]) -> None:
        """Record the status "waiting", so that a report can list jobs that never started."""
        for job in jobs:
            with suppress(OSError):  # The job reports this error when it runs.
                write_job_status(job.out, self.workflow, serialise_job(job), "waiting")

    def record_failure(self, job: Any, error: Exception) -> None:
        with suppress(InputError, OSError):  # Do not mask the original error.
            # An existing result stays current unless this job would have replaced it: out= may be mistyped.
            settings, has_result = serialise_job(job), any((job.out / name).exists() for name in (RUN_FILE, MESH_FILE))
            supersedes = has_result and (job.overwrite or read_run(job.out).get("settings") == settings)
            if self.swept_keys is not None or supersedes:
                keeps_result = has_result and not supersedes
                write_job_status(job.out, self.workflow, settings, "failed", keeps_result, **serialise_error(error))
        if self.swept_keys is not None:
            print(f"Failed: {job.out}: {describe_error(error)}", file=sys.stderr, flush=True)


def reject_unused_overrides(jobs: Sequence[Any], overrides: Sequence[str], is_sweep: bool) -> None:
    """Raise InputError for an override that affects no job. A job's unused options may be group prefixes ("size.")."""
    get_reasons: Any = cache(lambda index: getattr(jobs[index], "get_unused_options", dict)())

    def find_reason(index: int, name: str) -> str | None:
        return get_reasons(index).get(name) or get_reasons(index).get("".join(name.partition(".")[:2]))

    for name, _, value in (override.lstrip("+").partition("=") for override in overrides):
        if name.replace("/", ".").startswith(("hydra.launcher", "hydra.sweep", "hydra.mode")) and not is_sweep:
            raise InputError(f"{name}= requires a sweep: add -m.")
        is_unused = all(find_reason(index, name) for index in range(len(jobs)))
        if is_unused and value.lower() not in ("null", "false", "none"):
            raise InputError(f"{name}= cannot be used here, because {find_reason(0, name)}.")


def plan_sweep(command: str, overrides: Sequence[str]) -> tuple[JobRunner, list[Any]]:
    """Validate and return all jobs. Composition is slow, so jobs that differ only in scene share one config."""
    parsed = (parser := OverridesParser.create()).parse_overrides(list(overrides))
    runner = JobRunner(command, swept_keys := tuple(item.key_or_group for item in parsed if item.is_sweep_override()))
    choices, scenes = [[text] for text in overrides], list[str]()
    for index, override in enumerate(parsed):
        if override.is_sweep_override():
            choices[index] = [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
            if override.key_or_group == "scene":
                paths = [str(choice.value()) for choice in parser.parse_overrides(choices[index])]
                scenes = list(OmegaConf.create(paths))  # Unescapes the paths, as composing a config would.
                choices[index] = choices[index][:1]
    configs = [compose_config(command, combination) for combination in product(*choices)]
    planned = [(list_labels(config, swept_keys), runner.build_job(config)) for config in configs]
    if len(planned) > 1 and hasattr(planned[0][1], "get_unused_options"):
        for _, job in planned:
            job.get_unused_options()  # Validates the method config; reject_unused_overrides may stop at one job.
    if scenes:
        planned = [((path, *labels[1:]), replace(job, scene=Path(path))) for path in scenes for labels, job in planned]
    reject_unused_overrides([job for _, job in planned], overrides, is_sweep=True)
    directories = assign_directories({labels: job.out for labels, job in planned})
    jobs = [replace(job, out=directories[labels]) for labels, job in planned]
    directory, job_count = Counter(job.out for job in jobs).most_common(1)[0]
    if job_count > 1:
        raise InputError(f"{job_count} jobs would share {directory}: use unique scene and method names.")
    return replace(runner, outputs=directories), jobs
