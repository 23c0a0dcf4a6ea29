"""The versions of all stored formats, and the steps that upgrade released versions. Readers see only the current one.

A step holds literal copies of the names and values that it needs, so later changes to the code cannot alter it.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from h3dnet.errors import InputError

Content = dict[str, Any]  # A JSON document, or the header of a safetensors file.


def _upgrade_capture_v1(capture: Content) -> Content:
    """Add the flags that `cameras_guessed` implied, and a code for every problem description."""
    codes = {"no face found": "no_face", "two people of similar size": "several_faces", "blurred": "blurred"}
    codes |= {"the face is too small": "face_too_small", "turned too far to show both eyes": "turned_too_far"}
    for entry in capture["shots"]:
        problems = {codes[text]: text} if (text := str(entry["problem"] or "")) in codes else {}
        if text.endswith("does not see the head."):  # The descriptions without a fixed text contained paths.
            problems = {"head_not_in_frame": "its camera does not see the head"}
        entry["problems"] = problems or ({"unreadable": "it cannot be read"} if text else {})
        entry["focal_sigma"] = entry["focal_doubt"]
    flags = dict.fromkeys(("subject_moves", "unit_arbitrary", "wants_exports"), capture["cameras_guessed"])
    return flags | {"has_world": not capture["cameras_guessed"], "masks_made": False} | capture


def _upgrade_field_v1(header: Content) -> Content:
    """Replace each model's class path with its registered name, and rename two settings."""
    builtin_names = {"WarpedHead": "warped_head", "MlpHead": "mlp_head"}
    for model in header["models"].values():
        module, _, class_name = (settings := model["field"]).pop("_target_").rpartition(".")
        if (package := module.partition(".")[0]) == "h3dnet":
            model["name"] = builtin_names[class_name]
        else:
            model |= {"name": f"{package}:{class_name}", "module": module}
        if "second_code_radii" in settings:  # WarpedHead or a subclass.
            settings["cover_blend_mm"] = settings.pop("cover_reach_mm")
        for level in model["detail"]["levels"] if model["detail"] else ():
            level["non_face_mm"] = level.pop("elsewhere_mm")
    return header


def _upgrade_run_v1(record: Content) -> Content:
    """Upgrade the settings of the baseline methods. `checkpoint_key` is the hash of the identity as it was stored."""
    identity = {key: record.get(key) for key in ("command", "settings", "inputs")}
    record["checkpoint_key"] = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    if not isinstance(method := record.get("settings", {}).get("method"), dict):
        return record
    # Release 0.1.0 had a solver name in place of `_target_`, and constants in place of the other added settings.
    if (solver := "" if "_target_" in method else method.pop("solver", "")) == "adam":
        losses = {"colour": "colour.Colour", "mask": "mask.Mask", "eikonal": "eikonal.EikonalAnywhere"}
        method["losses"] = {name: {"_target_": f"h3dnet.fitting.losses.{path}"} for name, path in losses.items()}
        method["tracing"] = {"marching_steps": 10, "tolerance_mm": 0.15, "secant_rounds": 4}
        method["field"] = {"_target_": "h3dnet.prior.mlp_head.MlpHead"}
    if target := {"adam": "neural.Neural", "forward": "pixel2mesh.method.ForwardPass"}.get(solver):
        method |= {"_target_": f"h3dnet.methods.{target}", "pixel_mm": 0.6}
    if "secant_rounds" in method.get("tracing", ()):
        method["tracing"]["secant_iterations"] = method["tracing"].pop("secant_rounds")
    return record


UPGRADE_STEPS: dict[str, Sequence[Callable[[Content], Content]]] = {
    "prior": [dict],  # Version 2 added only optional tensors and settings.
    "Pixel2Mesh model": [],
    "predictor": [],
    "checkpoint": [],
    "example": [],
    "field": [_upgrade_field_v1],
    "run.json": [_upgrade_run_v1],
    "capture.json": [_upgrade_capture_v1],
    "metrics.json": [],
    "files.json": [],
}
"""For every format, the steps from version 1 to 2, from 2 to 3, and so on."""
VERSIONS = {file_format: len(steps) + 1 for file_format, steps in UPGRADE_STEPS.items()}


def migrate_content(path: Path, file_format: str, content: Content) -> Content:
    """Return `content`, read from `path`, at the current version. Raise InputError for an unknown version."""
    version, current = content["version"], VERSIONS[file_format]
    if not 1 <= version <= current:
        raise InputError(f"{path} has format version {version}, outside 1 to {current}: upgrade h3dnet.")
    for upgrade in UPGRADE_STEPS[file_format][version - 1 :]:
        content = upgrade(content)
    return content | {"version": current}


def migrate_size_notes(
    record: Content, landmarks: Mapping[str, Any], estimate_mm: float, unit_mm: float | None, unit_margin: float
) -> tuple[float, Content]:
    """Return the mm per mesh unit and the size notes of a 0.1.0 head. `estimate_mm` assumes the mean head's size."""
    text, inputs = record.get("size"), record.get("inputs", ())
    if (pupils_mm := record.get("settings", {}).get("pupils_mm")) and "left_eye_outer" in landmarks:
        left, right = ((landmarks[f"{side}_eye"] + landmarks[f"{side}_eye_outer"]) / 2 for side in ("left", "right"))
        return pupils_mm / float(np.linalg.norm(left - right)), {"size_source": "pupils", "size_margin": 0.04}
    if unit_mm and ("calibration's" in text if text else "cameras.npz" in inputs and "capture.json" not in inputs):
        return unit_mm, {"size_source": "calibration", "size_margin": unit_margin}
    return unit_mm if unit_mm and (not text or abs(estimate_mm - 1) < 0.05) else estimate_mm, {}


def list_unhashed_files(record_path: Path, record: Content, unlisted: list[str]) -> list[str]:
    """Return the files among `unlisted` that a run of release 0.1.0, which recorded no hashes, wrote."""
    if record["status"] != "finished":  # Only pretrain wrote its outputs in place, after run.json.
        return unlisted if record.get("command") == "pretrain" else []
    outputs = [name for name in unlisted if name.partition("/")[0] in record.get("outputs", ())]
    return [name for name in outputs if (record_path.parent / name).stat().st_mtime <= record_path.stat().st_mtime]
