"""Parses a command's arguments and runs it as a single job, a batch or a Hydra sweep."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig, OmegaConf

from h3dnet.cli import arguments as syntax
from h3dnet.cli.batch import run_batch
from h3dnet.cli.jobs import JobRunner, plan_sweep, reject_unused_overrides
from h3dnet.cli.process import release_thread_limits
from h3dnet.datasets.collections import list_scenes
from h3dnet.errors import InputError
from h3dnet.runs.configs import build_search_path, compose_config, quote_value, translate_hydra_errors
from h3dnet.runs.resources import get_resource_path

CONFIG_GROUPS = {"method", "method/field", "size", "model", "ablation", "experiment"}
HYDRA_SWEEP_SETTINGS = ("hydra/", "hydra.launcher", "hydra.sweep", "hydra.callbacks", "hydra.job")


@translate_hydra_errors()
def launch_command(command: str, arguments: list[str]) -> None:
    arguments, defaults = _parse_arguments(command, arguments)
    values = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    experiment = OmegaConf.select(defaults, "hydra.sweeper.params") or {}
    preset = [f"{name}={value}" for name, value in experiment.items() if name not in values]
    is_sweep, options = bool(experiment or set(syntax.SWEEP_FLAGS).intersection(arguments)), _list_options(defaults)
    parsed = {item: syntax.to_override(item, options, is_sweep) for item in arguments if item not in syntax.SWEEP_FLAGS}
    paths = syntax.split_paths(values["scene"], is_sweep) if "scene" in values else []
    if scenes := _expand_scene_paths(paths, values.get("tag"), defaults.tag) if paths else []:
        parsed[f"scene={values['scene']}"] = syntax.build_override("scene", scenes)
    overrides, runner = [*parsed.values()], JobRunner(command, None)
    if any(override.startswith("-") for override in overrides):  # Hydra flags, such as --cfg.
        _run_with_hydra(runner, overrides)
    elif is_sweep or scenes:
        if scenes:
            print(f"Found {len(scenes)} scenes.", flush=True)
        has_launcher = defaults.hydra.runtime.choices["hydra/launcher"] != "basic"
        if scenes and not has_launcher and not _has_override(overrides, HYDRA_SWEEP_SETTINGS):
            # An explicitly selected method may use all CPU cores or most of the GPU memory.
            is_parallel = len(scenes) > 1 and not _has_override(overrides, ("method=", "experiment="))
            jobs = run_batch(command, preset + overrides, is_parallel)
        else:
            jobs = _run_hydra_sweep(command, overrides, preset)
        print(f"All {len(jobs)} jobs finished: {jobs[0].out.parent}")
    else:
        syntax.reject_multiple_values(overrides)
        job = runner.build_job(compose_config(command, overrides))
        reject_unused_overrides([job], overrides, is_sweep=False)
        runner.run_job(job, 0)


def _run_hydra_sweep(command: str, overrides: list[str], preset: list[str]) -> list[Any]:
    runner, jobs = plan_sweep(command, preset + overrides)
    runner.mark_jobs_waiting(jobs)
    if any(override.lstrip("+").startswith("hydra/launcher=") and "=basic" not in override for override in overrides):
        release_thread_limits()
    # Hydra has no option to skip composing every job up front, and plan_sweep has already validated the jobs.
    with patch.object(Sweeper, "validate_batch_is_legal"):
        _run_with_hydra(runner, ["--multirun", *overrides])
    return jobs


def _run_with_hydra(runner: JobRunner, arguments: list[str]) -> None:
    @hydra.main(config_path=str(get_resource_path("conf")), config_name=runner.command)
    def run_config(config: DictConfig) -> None:
        runner.run_job(runner.build_job(config), HydraConfig.get().job.num)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise errors, instead of printing them.
    sys.argv = ["h3dnet", *arguments]
    run_config()


def _parse_arguments(command: str, arguments: list[str]) -> tuple[list[str], DictConfig]:
    """Return `arguments` as name=value, and the default config of the config groups that they select."""
    directories, arguments = syntax.split_config_directories(arguments)
    arguments = [*build_search_path(directories), *arguments]
    search_overrides = [item for item in arguments if item.startswith("hydra.searchpath=")]
    defaults = compose_config(command, search_overrides, with_hydra=True)
    arguments = syntax.normalise_arguments(arguments, _list_options(defaults))
    values = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    if groups := values.keys() & CONFIG_GROUPS & _list_options(defaults):  # A sweep is checked by its first choices.
        selections = [f"{group}={quote_value(values[group].split(',')[0])}" for group in groups]
        defaults = compose_config(command, search_overrides + selections, with_hydra=True)
    return arguments, defaults


def _has_override(overrides: list[str], prefixes: tuple[str, ...]) -> bool:
    return any(override.lstrip("+").startswith(prefixes) for override in overrides)


def _list_options(defaults: DictConfig) -> set[str]:
    def iterate_keys(values: object, prefix: str) -> Iterator[str]:
        children = dict(enumerate(values)) if isinstance(values, list) else values
        for key, value in children.items() if isinstance(children, dict) else ():
            yield from (f"{prefix}{key}", *iterate_keys(value, f"{prefix}{key}."))

    keys = [*iterate_keys(OmegaConf.to_container(defaults), ""), *defaults.hydra.runtime.choices]
    return {name for name in keys if not name.startswith("hydra")}


def _expand_scene_paths(paths: list[Path], explicit_tag: str | None, default_tag: str | None) -> list[Path]:
    """Replace each directory of scenes in `paths` with its scenes. Return [] if `paths` has no such directory."""
    tag = None if explicit_tag == "null" else explicit_tag or default_tag
    listings = {path: list_scenes(path, tag) for path in paths}
    if tag and explicit_tag and all(path.exists() and not listing.has_tags for path, listing in listings.items()):
        raise InputError(f"tag={tag} cannot be used: it requires an H3DS or 3DFAW directory.")
    for warning in (warning for listing in listings.values() for warning in listing.notices):
        print(f"Warning: {warning}", file=sys.stderr)
    if not any(listing.scenes for listing in listings.values()):
        return []
    return [scene for path, listing in listings.items() for scene in listing.scenes or [path]]
