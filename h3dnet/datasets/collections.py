"""Directories that contain several scenes or meshes."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from h3dnet.datasets import faw, h3ds
from h3dnet.errors import InputError
from h3dnet.io import layout
from h3dnet.io.capture import CAPTURE_FILE
from h3dnet.io.meshes import MESH_SUFFIXES

MIN_MESH_COUNT = 3


class SceneListing(NamedTuple):
    scenes: Sequence[Path] = ()
    notices: Sequence[str] = ()  # Messages that name the ignored entries.
    has_tags: bool = False


def list_scenes(root: Path, tag: str | None = None) -> SceneListing:
    """List the H3DS scenes, 3DFAW scans, or user scenes or captures in `root`. Empty if `root` is not a collection."""
    if not root.is_dir() or layout.list_calibrations(root):
        return SceneListing()
    if any(map(h3ds.is_scene, root.iterdir())):
        return SceneListing(h3ds.list_scenes(root, tag), has_tags=True)
    if scans := faw.list_scans(root, tag):
        return SceneListing(scans, has_tags=True)
    media, captures = [*layout.list_media(root), *layout.list_nested_images(root)], layout.list_nested_captures(root)
    scenes = list(filter(layout.list_camera_archives, captures))
    calibrated = [scene for scene in scenes if not (scene / CAPTURE_FILE).exists()]
    is_single_capture = media and not calibrated and (len(captures) == 1 or (not scenes and len(media) > len(captures)))
    if not captures or is_single_capture:
        return SceneListing()
    if media and len(calibrated) < 2:
        media_names, capture_names = (layout.format_paths(paths, root) for paths in (media, captures))
        contents = f"images ({media_names}) and capture directories ({capture_names})"
        raise InputError(f"{root} contains both {contents}: pass one directory, or move the images or the directories.")
    # A subject's directory without readable input is also listed, so that its job fails with its name.
    directories = layout.list_subdirectories(root)
    has_calibration = layout.list_calibration_candidates
    selected = [path for path in directories if not scenes or path in captures or has_calibration(path)]
    ignored = [*media, *(path for path in directories if path not in selected)]
    return SceneListing(selected, layout.report_unused(selected, ignored, root))


def find_scene_file(scene: Path, path: Path, suffixes: Collection[str]) -> Path:
    """Return `path` or, if `path` is a directory, the file in it that is named after `scene`."""
    if not path.is_dir():
        return path
    subject = faw.parse_subject_id(scene)
    stem = f"pred{subject}" if subject else scene.stem if scene.is_file() else scene.name
    files = [file for file in path.iterdir() if file.stem == stem and file.suffix.lower() in suffixes]
    if len(files) != 1:
        raise InputError(f"Expected one file named {stem} ({', '.join(sorted(suffixes))}) in {path}, not {len(files)}.")
    return files[0]


def list_meshes(root: Path) -> list[Path]:
    """List the mesh files under `root` recursively, excluding hidden files and directories."""
    if not root.is_dir():
        raise InputError(f"{root} is not a directory.")
    files = (path for path in root.rglob("*") if path.suffix.lower() in MESH_SUFFIXES and not path.is_dir())
    paths = sorted(path for path in files if not any(part.startswith(".") for part in path.relative_to(root).parts))
    if len(paths) < MIN_MESH_COUNT:
        raise InputError(f"{root} has {len(paths)} OBJ, PLY, STL or GLB files, but training needs {MIN_MESH_COUNT}.")
    return paths
