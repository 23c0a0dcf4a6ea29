"""Reads the results in a directory of runs, including jobs without a score."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from h3dnet.evaluation.metrics_file import METRICS_FILE, read_scores
from h3dnet.runs.batches import BatchFailures
from h3dnet.runs.files import wrap_read_errors
from h3dnet.runs.ownership import STATE_DIRECTORY
from h3dnet.runs.privacy import build_display_names, strip_directories
from h3dnet.runs.records import RUN_FILE, flatten_dict, read_latest_attempt

FINISHED = "finished"
STATUSES = {"waiting": "missing", "running": "unfinished"}
PATH_KEYS = ("scene", "prior", "mesh", "landmarks", "card")
NON_VARIANT_KEYS = {"scene", "views", "seed", "device", "curve", "mesh", "landmarks", "face_only", "card"}


@dataclass(frozen=True)
class Result:
    scene: Path
    method: str
    views: str
    seed: int
    status: str
    """finished, failed, unfinished, unscored or missing."""
    directory: Path | None = None
    error: str = ""
    values: Mapping[str, float] = field(default_factory=dict)
    """Scores and timings, by dotted names such as h3ds.face_mm."""
    curve: Sequence[Mapping[str, float]] = ()
    view_count: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


def parse_runs[Item](root: Path, failures: BatchFailures, parse: Callable[[Path, dict], Item | None]) -> list[Item]:
    """Call `parse` with each directory under `root` and its latest record. Skip runs that are in `failures`."""
    items = list[Item]()
    for path in sorted(root.rglob(RUN_FILE), key=lambda path: path.parent):
        name = path.parent.relative_to(root).as_posix()
        if name not in failures.errors and STATE_DIRECTORY not in name.split("/"):
            with failures.catch_errors(name), wrap_read_errors(path, "the record of a run"):
                items += filter(None, [parse(path.parent, read_latest_attempt(path.parent))])
    return items


def read_results(root: Path, failures: BatchFailures | None = None) -> list[Result]:
    """Read each job's latest attempt. A method, view set and seed that is absent from any scene is `missing` there."""
    runs = parse_runs(root, failures or BatchFailures(), _read_result)
    priors = build_display_names(Path(result.settings["prior"]) for result in runs if result.settings.get("prior"))
    variants = {method: _find_variant_keys(group) for method, group in group_results(runs, "method").items()}
    results = [replace(result, method=_format_label(result, variants[result.method], priors)) for result in runs]
    present = {(result.scene, result.method, result.views, result.seed) for result in results}
    expected = {(scene, *key[1:]) for scene in {key[0] for key in present} for key in present}
    results += [Result(scene, method, views, seed, "missing") for scene, method, views, seed in expected - present]
    return sorted(results, key=lambda result: (result.method, get_natural_key(result.views), result.scene, result.seed))


def get_natural_key(text: str) -> list[tuple[str, int]]:
    """Return a key that sorts V8 before V16."""
    return [(letters, int(digits or 0)) for letters, digits in re.findall(r"(\D*)(\d*)", text)]


def group_results(results: Iterable[Result], *names: str) -> dict[Any, list[Result]]:
    groups: dict[Any, list[Result]] = {}
    for result in results:
        key = tuple(getattr(result, name) for name in names)
        groups.setdefault(key if len(key) > 1 else key[0], []).append(result)
    return groups


def compute_mean(results: Sequence[Result], name: str) -> float | None:
    """Average metric `name` with equal weight per scene. Return None if any job lacks it, to avoid a biased mean."""
    if not results or not all(name in result.values for result in results):
        return None
    return fmean(fmean(result.values[name] for result in group) for group in group_results(results, "scene").values())


def get_scene_names(results: Iterable[Result]) -> dict[Path, str]:
    return build_display_names(result.scene for result in results)


def _read_result(directory: Path, record: Mapping[str, Any]) -> Result | None:
    if record.get("command") not in ("reconstruct", "evaluate"):
        return None
    settings = flatten_dict(record["settings"])
    status = STATUSES.get(record["status"], record["status"])
    if status == FINISHED and not (directory / METRICS_FILE).exists():
        status = "unscored"
    scores = read_scores(directory) if status == FINISHED else {}
    name, size = settings.get("method.name") or settings["label"], settings.get("method.size.name")
    views = str(settings["views"])
    named_set = re.fullmatch(r"[vV](\d+)", views)
    paths = [Path(settings[key]) for key in PATH_KEYS if settings.get(key)]
    return Result(
        Path(settings["scene"]),
        f"{name} ({size}, unconverged)" if size == "small" else name,
        views.upper() if named_set else views,
        settings.get("seed", 0),
        status,
        directory,
        strip_directories(record.get("error", ""), [directory, *paths]),
        curve=scores.pop("curve", ()),
        values=flatten_dict(scores | {"seconds": record.get("seconds", {})}) if scores else {},
        view_count=int(named_set[1]) if named_set else len(record.get("views", ())) or None,
        settings={key: value for key, value in settings.items() if key not in NON_VARIANT_KEYS},
    )


def _find_variant_keys(group: Sequence[Result]) -> list[str]:
    """Return the setting keys that differ within `group` (runs of one method), including added losses."""
    variants, method_count = [], sum("method._target_" in run.settings for run in group)
    for key in dict.fromkeys(key for run in group for key in run.settings):
        values = [run.settings[key] for run in group if key in run.settings]
        is_extra_loss = re.fullmatch(r"method\.losses\.[^.]+\._target_", key) and len(values) < method_count
        if is_extra_loss or any(value != values[0] for value in values):
            variants.append(key)
    return variants


def _format_label(result: Result, variants: Sequence[str], priors: Mapping[Path, str]) -> str:
    """Return the method name with its `variants` settings, so that runs with different settings get separate rows."""
    values = {**result.settings, "prior": priors.get(Path(result.settings.get("prior") or ""))}
    values |= {key: value.rpartition(".")[2] for key, value in values.items() if key.endswith("._target_")}
    names = {key: key.removeprefix("method.").removesuffix("._target_") for key in variants if key in result.settings}
    return " ".join([result.method, *(f"{name}={values[key]}" for key, name in names.items())])
