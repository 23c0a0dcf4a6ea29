"""Tracks the source head of every output, so that a directory never mixes the outputs of two heads.

A head's ID is stamped in its PLY headers and listed under "head_ids" in the manifest and run.json of every derived
output. The ID of a head saved without a stamp is a prefix of the SHA-256 of its mesh.ply.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from h3dnet.errors import InputError
from h3dnet.runs.files import hash_file
from h3dnet.runs.ownership import MANIFEST_FILE, STATE_DIRECTORY, OutputDirectory, open_output, read_manifest
from h3dnet.runs.records import ATTEMPT_FILE, RUN_FILE, read_run

MESH_FILE, LANDMARKS_FILE, HEAD_GLB_FILE, RIG_GLB_FILE = "mesh.ply", "landmarks.json", "head.glb", "rig.glb"
MEASUREMENTS_CSV_FILE, RIG_DIRECTORY, MEASUREMENTS_DIRECTORY = "measurements.csv", "rig", "measurements"
DEFAULT_DIRECTORIES = (RIG_DIRECTORY, MEASUREMENTS_DIRECTORY)
DERIVED_FILES = (HEAD_GLB_FILE, RIG_GLB_FILE, MEASUREMENTS_CSV_FILE)
"""One marker file per type of derived output."""
HEAD_COMMANDS = ("reconstruct", "rig", "measure")
HEAD_ID_LENGTH, STAMP_PREFIX, PLY_HEADER_BYTES = 16, "comment h3dnet head ", 1024
LOCK_TIMEOUT_SECONDS = 60.0


def stamp_ply(content: bytes, head_id: str) -> bytes:
    return content.replace(b"\nelement ", f"\n{STAMP_PREFIX}{head_id}\nelement ".encode(), 1)


def read_stamp(ply_path: Path) -> str | None:
    with suppress(OSError), ply_path.open("rb") as file:
        match = re.search(rf"\n{STAMP_PREFIX}([0-9a-f]+)\n".encode(), file.read(PLY_HEADER_BYTES))
        return match[1].decode() if match else None
    return None


def read_head_id(directory: Path) -> str | None:
    """Return the ID of the head saved in `directory`, or None if there is no head."""
    if not all((directory / name).is_file() for name in (MESH_FILE, LANDMARKS_FILE)):
        return None
    return read_stamp(directory / MESH_FILE) or hash_file(directory / MESH_FILE)[:HEAD_ID_LENGTH]


def get_recorded_head_ids(record: Mapping[str, Any]) -> set[str]:
    """Return the "head_ids" of a run record, falling back to the hash of its output or input mesh.ply."""
    mesh_hash = record.get("files", {}).get(MESH_FILE) or record.get("inputs", {}).get(MESH_FILE, "")
    return set(record.get("head_ids", [mesh_hash[:HEAD_ID_LENGTH]] if mesh_hash else []))


def read_head_ids(directory: Path) -> set[str]:
    """Return the IDs of the source heads of all outputs in `directory`."""
    recorded = set(read_manifest(directory)[1]) or get_recorded_head_ids(_try_read_record(directory))
    return recorded | set(filter(None, [read_head_id(directory)]))


def validate_nested_heads(output_directory: Path, head_id: str, replaces_head: bool = False) -> None:
    """Raise InputError if DIR and DIR/rig or DIR/measurements would contain the outputs of different heads."""
    directory = output_directory.resolve()
    neighbours = [directory.parent] if directory.name in DEFAULT_DIRECTORIES else []
    if not replaces_head:  # Writing a new head deletes both subdirectories.
        neighbours += filter(_is_derived_directory, (directory / name for name in DEFAULT_DIRECTORIES))
    for neighbour in neighbours:
        if (head_ids := read_head_ids(neighbour)) and head_id not in head_ids:
            raise InputError(f"{neighbour} contains the outputs of another head: choose another directory.")


def remove_derived_outputs(directory: Path, new_head_ids: Collection[str]) -> None:
    """Delete the unmodified rigs, measurements and exports of the head in `directory` before it is replaced.

    Searches two levels below `directory`, and the default output directories of a batch.
    """
    directory = directory.resolve()
    old_ids, batch = read_head_ids(directory).difference(new_head_ids), directory.parent
    defaults = [directory / name for name in DEFAULT_DIRECTORIES]
    patterns = [f"{levels}/{name}" for levels in ("*", "*/*") for name in (RUN_FILE, STATE_DIRECTORY) if old_ids]
    candidates = {path.parent for pattern in patterns for path in directory.glob(pattern)}
    for candidate in sorted({*defaults, *candidates, batch / RIG_DIRECTORY / directory.name}, reverse=True):
        if _is_derived_directory(candidate):
            head_ids = read_head_ids(candidate)
            is_assumed_derived = candidate in defaults or (not head_ids and _has_source_run(candidate, directory))
            if head_ids & old_ids or (is_assumed_derived and head_ids.isdisjoint(new_head_ids)):
                discard_outputs(candidate)
    if old_ids and _is_derived_directory(table := batch / MEASUREMENTS_DIRECTORY) and _has_source_run(table, batch):
        with suppress(InputError, FileNotFoundError):  # Another job may be deleting the table concurrently.
            discard_outputs(table)


def discard_outputs(directory: Path) -> None:
    """Delete every unmodified file that h3dnet wrote to `directory`."""
    with open_output(directory, [], LOCK_TIMEOUT_SECONDS) as output:
        if record := _try_read_record(directory):
            output.import_hashes(record.get("files", {}), RUN_FILE)
        (directory / ATTEMPT_FILE).unlink(missing_ok=True)
        output.remove_owned_files()
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def write_head_outputs(
    directory: Path, outputs: Sequence[str], head_id: str, related_outputs: Sequence[str] = ()
) -> Iterator[Path]:
    """Yield a staging directory whose files replace `outputs` if the block succeeds.

    If `directory` contains a different head, its `related_outputs` are deleted; its other outputs raise InputError.
    """
    validate_nested_heads(directory, head_id, MESH_FILE in outputs)
    with open_output(directory, outputs) as output:
        is_same_head = head_id in (existing_ids := read_head_ids(directory))
        if not is_same_head:
            _reject_stale_outputs(output, related_outputs, existing_ids)
        output.reject_user_files(output.list_existing())
        with output.stage_outputs() as staged:
            yield staged
            output.replace_result(
                staged,
                head_ids=[head_id],
                stale_roots=() if is_same_head else related_outputs,
                before_swap=(lambda: remove_derived_outputs(directory, [head_id])) if MESH_FILE in outputs else None,
            )
        if MESH_FILE in outputs:
            (directory / ATTEMPT_FILE).unlink(missing_ok=True)


def _reject_stale_outputs(output: OutputDirectory, related: Sequence[str], existing_ids: Collection[str]) -> None:
    stale_names = [name for name in DERIVED_FILES if name in output.manifest or existing_ids]
    stale_names += [MESH_FILE] if read_head_id(output.path) else []
    stale_names += [RUN_FILE] if _try_read_record(output.path).get("command") in HEAD_COMMANDS else []
    for name in stale_names:
        if name not in (*output.roots, *related) and (output.path / name).exists():
            raise InputError(f"{output.path} contains another head's {name}: choose another directory.")


def _is_derived_directory(directory: Path) -> bool:
    """Return whether `directory` contains outputs of a head that is saved in another directory."""
    record = _try_read_record(directory)
    is_managed = record.get("command") in ("rig", "measure") or (directory / STATE_DIRECTORY / MANIFEST_FILE).exists()
    is_primary = record.get("command") not in (None, "rig", "measure") or (directory / MESH_FILE).exists()
    has_output = bool(record) or any((directory / name).exists() for name in DERIVED_FILES)
    return is_managed and has_output and not is_primary


def _has_source_run(directory: Path, source: Path) -> bool:
    return _try_read_record(directory).get("settings", {}).get("run") == str(source)


def _try_read_record(directory: Path) -> dict[str, Any]:
    """Return the content of run.json, or {} if the file is missing, corrupt or not written by h3dnet."""
    with suppress(InputError):
        return record if "h3dnet" in (record := read_run(directory)).get("versions", ()) else {}
    return {}
