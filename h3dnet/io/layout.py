"""Discovery of images, videos and calibrations in a directory by file name."""

import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from h3dnet.errors import InputError, format_list
from h3dnet.io.images import IMAGE_SUFFIXES, list_images
from h3dnet.io.video import AMBIGUOUS_VIDEO_SUFFIXES, VIDEO_SUFFIXES, list_videos
from h3dnet.runs.files import wrap_read_errors
from h3dnet.runs.ownership import MANIFEST_FILE, STATE_DIRECTORY, read_manifest
from h3dnet.runs.records import RUN_FILE

CAMERAS_FILE, TRANSFORMS_FILE, VIEWS_FILE = "cameras.npz", "transforms.json", "views.json"
DEFAULT_TRANSFORMS = (TRANSFORMS_FILE, "transforms_train.json")
IMAGE_DIRECTORIES = ("images", "image")
CAPTURE_PARTS = re.compile(
    r"(images?|masks?|fg_masks|depths?|normals?|ignore)(_\d+)?|cues|sparse|colmap|dense|input", re.IGNORECASE
)
"""The names of subdirectories that are part of a capture, and not separate captures."""
MODEL_DIRECTORIES = [
    ("", "sparse/", "sparse/*/", "[0-9]/"),
    ("colmap*/", "colmap*/[0-9]/", "colmap*/sparse/", "colmap*/sparse/*/", "sparse?*/", "sparse?*/[0-9]/"),
    ("dense/sparse/", "dense/*/sparse/", "distorted/sparse/*/"),
]
"""Glob patterns by priority: a row is searched only if the previous rows match no COLMAP model."""
CALIBRATION_NAME = re.compile(
    r"(cam(era)?s?|calib(ration)?|[ie][nx]trinsics?|poses?|transforms?|sfm|bundle)([^a-z].*)?\.\w+|.*\.(npz|nvm|sfm|cam)\b.*",
    re.IGNORECASE,
)
CALIBRATION_DIRECTORIES = ("sparse", "cams", "pose", "poses", "calib", "calibration", "intrinsics")


def list_camera_archives(directory: Path) -> list[Path]:
    """Return the IDR projection archives: cameras.npz first, then those with other names, as in NeuS."""
    other_paths = (path for path in sorted(directory.glob("[!.]*.[nN][pP][zZ]")) if path.name != CAMERAS_FILE)
    return [*directory.glob(CAMERAS_FILE), *filter(_has_projections, other_paths)]


def list_transforms_files(directory: Path) -> list[Path]:
    """Return the transforms*.json files, with DEFAULT_TRANSFORMS first."""
    paths = (path for path in directory.glob("*") if re.fullmatch(r"transforms.*\.json", path.name, re.IGNORECASE))
    return sorted(paths, key=lambda path: (path.name.lower() not in DEFAULT_TRANSFORMS, path.name.lower()))


def list_colmap_models(directory: Path) -> list[Path]:
    """Return the images file of every model. As in COLMAP, images.bin takes precedence over images.txt."""
    for prefixes in MODEL_DIRECTORIES:
        patterns = [f"{prefix}images.{suffix}" for suffix in ("txt", "bin") for prefix in prefixes]
        paths = (path for pattern in patterns for path in directory.glob(pattern))
        if models := {path.parent: path for path in paths if path.with_stem("cameras").is_file()}:
            return sorted(models.values())
    return []


def list_calibrations(directory: Path) -> list[Path]:
    """Return the calibrations in supported formats, in order of precedence."""
    return [*list_camera_archives(directory), *list_transforms_files(directory), *list_colmap_models(directory)]


def list_calibration_candidates(directory: Path) -> list[Path]:
    """Return the paths whose names suggest a calibration, whether or not the format is supported."""
    return [
        path
        for path in sorted(directory.glob("[!.]*"))
        if path.suffix.lower() not in IMAGE_SUFFIXES | VIDEO_SUFFIXES
        and (path.name in CALIBRATION_DIRECTORIES if path.is_dir() else CALIBRATION_NAME.fullmatch(path.name))
    ]


def list_media(directory: Path) -> list[Path]:
    """Return the images and videos directly in `directory`, except textures and plots that h3dnet wrote."""
    generated = {*read_manifest(directory)[0], *(["head.jpg"] if (directory / "head.mtl").exists() else [])}
    media = [path for path in [*list_images(directory), *list_videos(directory)] if path.name not in generated]
    return media if media or list_nested_images(directory) else list_videos(directory, AMBIGUOUS_VIDEO_SUFFIXES)


def list_nested_images(directory: Path) -> list[Path]:
    """Return the images in images/ or image/, whichever has more."""
    return max((list_images(directory / name) for name in IMAGE_DIRECTORIES), key=len)


def has_capture(directory: Path) -> bool:
    """An unreadable `directory` counts as a capture, so that its job reports the error and other jobs continue."""
    with suppress(InputError, OSError):
        return bool(list_media(directory) or list_nested_images(directory) or list_calibrations(directory))
    return True


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories, except hidden ones and the output directories of runs and sweeps."""
    return sorted(path for path in directory.glob("[!.]*") if path.is_dir() and not _is_output_directory(path))


def _is_output_directory(path: Path) -> bool:
    has_record = (path / RUN_FILE).exists() or (path / STATE_DIRECTORY / MANIFEST_FILE).exists()
    return (has_record or any(path.glob(f"*/{RUN_FILE}"))) and not has_capture(path)


def list_nested_captures(directory: Path) -> list[Path]:
    paths = list_subdirectories(directory)
    return [path for path in paths if not CAPTURE_PARTS.fullmatch(path.name) and has_capture(path)]


def format_paths(paths: Iterable[Path], root: Path) -> str:
    """Join the first three of `paths`, relative to `root`, for use in a message."""
    return format_list([path.relative_to(root).as_posix() + ("/" if path.is_dir() else "") for path in paths], 3)


def report_unused(used: Iterable[Path], unused: list[Path], root: Path) -> list[str]:
    """Return a warning that names the `used` and `unused` paths, or no warning if `unused` is empty."""
    return [f"Used {format_paths(used, root)}, and not {format_paths(unused, root)}."] if unused else []


def _has_projections(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with suppress(InputError), wrap_read_errors(path, "the cameras"), zipfile.ZipFile(path) as archive:
        return any(name.startswith("world_mat_") for name in archive.namelist())
    return True  # The archive is corrupt: the error is reported when it is read.
