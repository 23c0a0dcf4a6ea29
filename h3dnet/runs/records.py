"""Run records: run.json, and attempt.json for a later attempt that has not replaced the result."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from h3dnet.errors import InputError
from h3dnet.migrations import VERSIONS
from h3dnet.runs.files import hash_file, open_document, write_json
from h3dnet.runs.ownership import STATE_DIRECTORY

RUN_FILE, ATTEMPT_FILE = "run.json", f"{STATE_DIRECTORY}/attempt.json"


def write_record(path: Path, status: str, content: Mapping[str, object]) -> None:
    write_json(path, {"version": VERSIONS[RUN_FILE], "status": status, **content, "versions": _read_versions()})


@cache
def _read_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in ("h3dnet", "torch", "numpy")}


def read_run(directory: Path, name: str = RUN_FILE) -> dict[str, Any]:
    """Return the run record `name` in `directory`, or {} if the file does not exist."""
    if not (path := directory / name).exists():
        return {}
    with open_document(path, RUN_FILE, "a run record") as record:
        return {"status": record["status"], **record}


def read_superseding_attempt(directory: Path) -> dict[str, Any]:
    """Return the record of an unfinished `reconstruct` attempt to replace the head in `directory`, or {}."""
    record, attempt = read_run(directory), read_run(directory, ATTEMPT_FILE)
    is_same_job = all(attempt.get(key) == record.get(key) for key in ("command", "settings", "inputs"))
    latest = record if is_same_job or attempt.get("keeps_result") else attempt or record
    return latest if latest.get("command") == "reconstruct" and latest["status"] != "finished" else {}


def read_latest_attempt(directory: Path) -> dict[str, Any]:
    return read_run(directory, ATTEMPT_FILE) or read_run(directory)


def hash_inputs(files: Sequence[Path], root: Path) -> dict[str, str]:
    """Return the SHA-256 of `files` by path relative to `root`. Missing files are left for loaders to report."""
    return {Path(os.path.relpath(path, root)).as_posix(): hash_file(path) for path in files if path.is_file()}


def serialise_job(job: Any) -> dict[str, Any]:
    """Return the JSON-compatible settings that determine the result of `job`.

    Settings at their default value are omitted, so that adding a setting does not invalidate finished runs.
    """
    excluded = {"out", "overwrite"}
    for field in fields(job):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if not field.compare or getattr(job, field.name) == default:
            excluded.add(field.name)
    settings = {name: value for name, value in asdict(job).items() if name not in excluded}
    try:
        return json.loads(json.dumps(settings, allow_nan=False, default=lambda path: str(path.resolve())))
    except ValueError as error:
        raise InputError("Every numeric setting must be finite.") from error


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten_dict(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
