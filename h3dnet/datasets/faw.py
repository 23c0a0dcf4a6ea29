"""The files of the 3DFAW challenge: meshID.obj and predID.obj, each with a VertexLandmarksID.txt in its directory."""

import re
from pathlib import Path

from h3dnet.errors import InputError

PAPER_TAG, PAPER_SUBJECTS = "h3d-net", ("313", "315", "316", "318", "320", "321", "323", "325", "338", "345")
PAPER_YAWS_DEG = (-30.0, 0.0, 30.0)
_CORE_NAMES = {13: "nose_tip", 16: "nose_base", 22: "right_eye", 25: "left_eye", 31: "right_lips", 37: "left_lips"}
OUTER_EYES = {19: "right_eye_outer", 28: "left_eye_outer"}
LANDMARK_NAMES = [(_CORE_NAMES | OUTER_EYES).get(index, f"point_{index}") for index in range(51)]


def parse_subject_id(path: Path) -> str | None:
    match = re.fullmatch(r"(?:mesh|pred)(\d+)\.obj", path.name, re.IGNORECASE)
    return match[1] if match else None


def get_landmark_path(mesh_path: Path) -> Path:
    return mesh_path.with_name(f"VertexLandmarks{parse_subject_id(mesh_path)}.txt")


def find_video(scan: Path) -> Path:
    subject = parse_subject_id(scan)
    name = re.compile(rf"iphone[ _-]?{subject}\.mov", re.IGNORECASE)
    for pattern, directory in (("*", scan.parent), ("*/*", scan.parent), ("*/*", scan.absolute().parent.parent)):
        if matches := [path for path in sorted(directory.glob(pattern)) if name.fullmatch(path.name)]:
            return matches[0]
    raise InputError(f"{scan} has no iPhone_{subject}.MOV in its directory, a subdirectory or a sibling.")


def list_scans(root: Path, tag: str | None) -> list[Path]:
    """List the scans in `root` or its subdirectories. PAPER_TAG lists all PAPER_SUBJECTS, so that missing ones fail."""
    paths = sorted([*root.glob("mesh*.obj"), *root.glob("*/mesh*.obj")])
    scans = {subject: path for path in paths if (subject := parse_subject_id(path))}
    if not scans or not tag:
        return list(scans.values())
    if tag != PAPER_TAG:
        raise InputError(f"tag={tag} is not a 3DFAW tag: use {PAPER_TAG}.")
    return [scans.get(subject, root / f"mesh{subject}.obj") for subject in PAPER_SUBJECTS]
