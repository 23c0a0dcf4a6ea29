"""Reader for the files of a reconstructed head that does not import torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import trimesh

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.landmarks import UNITS_MM, compute_guessed_unit_margin, fit_head_frame, infer_unit
from h3dnet.geometry.transforms import get_scale
from h3dnet.io.meshes import read_mesh
from h3dnet.migrations import migrate_content, migrate_size_notes
from h3dnet.runs.files import hash_file, read_json, wrap_read_errors
from h3dnet.runs.ownership import EARLIER_DIRECTORY, STATE_DIRECTORY, reject_unfinished_swap
from h3dnet.runs.provenance import LANDMARKS_FILE, MESH_FILE, get_recorded_head_ids, read_head_id, read_stamp
from h3dnet.runs.records import ATTEMPT_FILE, RUN_FILE, read_run, read_superseding_attempt

SKIN_FILE, FIELD_FILE = "skin.ply", "field.safetensors"
HEAD_FILES = (MESH_FILE, SKIN_FILE, LANDMARKS_FILE, FIELD_FILE)


@dataclass(frozen=True)
class SavedHead:
    mesh: trimesh.Trimesh
    skin: trimesh.Trimesh | None
    landmarks: dict[str, Array]
    metadata: dict[str, Any]
    has_field: bool
    head_id: str
    record: dict[str, Any]
    """The run.json of the `reconstruct` run that produced this head, or an empty dict."""

    @classmethod
    def from_directory(cls, directory: Path) -> "SavedHead":
        require_current_head(directory)
        mesh = read_mesh(directory / MESH_FILE)
        with wrap_read_errors(directory / MESH_FILE, "a run's mesh"):
            vertex_data = mesh.metadata["_ply_raw"]["vertex"]
            for name in ("confidence", *(vertex_data["properties"].keys() & {"part"})):
                mesh.vertex_attributes[name] = np.array(vertex_data["data"][name]).ravel()
        with wrap_read_errors(path := directory / LANDMARKS_FILE, "a run's landmarks"):
            points = read_json(path, "landmarks").items()
            landmarks = {name: np.asarray_chkfinite(point, float).reshape(3) for name, point in points}
            record = run if (run := read_run(directory)).get("command") == "reconstruct" else {}
            has_field = (directory / FIELD_FILE).exists() or FIELD_FILE in record.get("files", ())
            metadata = _estimate_size({}, landmarks) if has_field else _estimate_size(record, landmarks) | record
        if has_field:
            path = directory / FIELD_FILE
            with wrap_read_errors(path, "an h3dnet field"), safetensors.safe_open(path, "np") as file:
                metadata |= migrate_content(path, "field", json.loads(file.metadata()["h3dnet"]))["notes"]
        head_id = _identify_head(directory, metadata.get("head") if has_field else read_stamp(directory / MESH_FILE))
        field_hash = None if head_id in get_recorded_head_ids(record) else record.get("files", {}).get(FIELD_FILE)
        if field_hash and field_hash != hash_file(directory / FIELD_FILE):
            record = {}  # The head in this directory is not the output of this run.
        skin = read_mesh(directory / SKIN_FILE) if (directory / SKIN_FILE).exists() else None
        return cls(mesh, skin, landmarks, metadata, has_field, head_id, record)

    @property
    def mm_from_mesh(self) -> Array:
        """The 4 x 4 transform from mesh coordinates to the export frame, in millimetres."""
        return np.array(self.metadata["mm_from_mesh"], float).reshape(4, 4)


def require_current_head(directory: Path) -> None:
    """Raise InputError if the head in `directory` is partly replaced, or a later `reconstruct` did not complete."""
    reject_unfinished_swap(directory)
    if attempt := read_superseding_attempt(directory):
        outcome = f"failed ({attempt['error'].rstrip('.')})" if attempt.get("error") else "did not finish"
        has_earlier_head = (directory / MESH_FILE).exists() and (directory / ATTEMPT_FILE).exists()
        hint = f", or delete {ATTEMPT_FILE} there to use the earlier head" if has_earlier_head else ""
        raise InputError(f"The latest reconstruction in {directory} {outcome}: run it again{hint}.")


def _identify_head(directory: Path, field_head_id: str | None) -> str:
    """Return the head ID. A mesh saved by an external editor has no ID, and is assumed to belong to this head."""
    for name in (MESH_FILE, SKIN_FILE):
        if read_stamp(directory / name) not in (None, field_head_id):
            raise InputError(f"{directory} mixes two heads: its {name} has a different head ID from the other files.")
    return field_head_id or read_head_id(directory) or ""


def _estimate_size(record: dict[str, Any], landmarks: Mapping[str, Array]) -> dict[str, Any]:
    """Return `mm_from_mesh`, and `size_source` and `size_margin` if known, for a head that does not store them."""
    if not landmarks:
        return {"mm_from_mesh": np.eye(4)}
    unit_mm = UNITS_MM.get(infer_unit(estimate := get_scale(head_from_mesh := fit_head_frame(landmarks))) or "")
    margin = compute_guessed_unit_margin((unit_mm or estimate) / estimate)
    scale, notes = migrate_size_notes(record, landmarks, estimate, unit_mm, margin)
    return notes | {"mm_from_mesh": np.diag([*[scale / estimate] * 3, 1]) @ head_from_mesh}


def list_head_files(directory: Path) -> list[Path]:
    """Return the head and run files that exist in `directory`."""
    return [path for name in (*HEAD_FILES, RUN_FILE) if (path := directory / name).exists()]


def list_heads(root: Path) -> list[Path]:
    """Return `root` if it contains a head, otherwise the descendants with a head or an attempted reconstruction."""
    if (root / MESH_FILE).exists():
        return [root]
    if not root.is_dir():
        raise InputError(f"run={root} should be an output directory of reconstruct.")
    directories = {path.parent for name in (MESH_FILE, RUN_FILE) for path in root.rglob(name)} - {root}
    public = (path for path in sorted(directories) if STATE_DIRECTORY not in path.relative_to(root).parts)
    if not (heads := list(filter(_is_head_directory, public))):
        require_current_head(root)
        raise InputError(f"run={root} holds no finished head: there is no {MESH_FILE} in it or its subdirectories.")
    return heads


def _is_head_directory(directory: Path) -> bool:
    if EARLIER_DIRECTORY.fullmatch(directory.name) and (directory.parent / RUN_FILE).exists():
        return False
    with suppress(InputError):
        return (directory / MESH_FILE).exists() or read_run(directory).get("command") == "reconstruct"
    return True  # run.json is corrupt: list the directory so that its job reports the error.
