"""Reader for the transforms.json of nerfstudio, instant-ngp and NeRF, whose cameras use OpenGL axes."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from h3dnet.errors import InputError
from h3dnet.geometry.lenses import Distortion, make_fisheye624_distortion
from h3dnet.io.frames import ImageFile, build_pinhole
from h3dnet.io.images import IMAGE_SUFFIXES, read_size
from h3dnet.io.mask_files import find_mask
from h3dnet.runs import limits
from h3dnet.runs.files import read_json, wrap_read_errors

MODELS = ("OPENCV", "OPENCV_FISHEYE", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "FISHEYE624")
UNSUPPORTED_LENSES = ("latlong", "equirectangular", "ftheta_p0", "orthographic")
COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")
"""The distortion coefficients, in the order of `distortion_params`."""


def read_transforms(path: Path) -> list[ImageFile]:
    with wrap_read_errors(path, "nerfstudio's cameras"):
        defaults = _normalise_keys(read_json(path, "nerfstudio's cameras", _strip_comments))
        if not defaults.get("frames"):
            raise InputError(f"{path} lists no frames.")
        limits.VIEWS.check_size(len(defaults["frames"]), path)
        entries = map(_normalise_keys, defaults["frames"])
        frames = [(frame, _find_file(path.parent, frame["file_path"])) for frame in entries]
        # Keep a missing image if its size is given, so that it is reported when read.
        usable = [(frame, file) for frame, file in frames if file.exists() or "w" in defaults | frame]
        images = [_build_image(frame, defaults, file, path) for frame, file in usable or frames]
        return sorted(images, key=lambda image: image.path)


def _strip_comments(text: str) -> str:
    """Remove the // and /* */ comments that instant-ngp allows in JSON."""
    return re.sub(r'(?s)("(?:\\.|[^"\\])*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', lambda match: match[1] or " ", text)


def _normalise_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in values.items() if value is not None}


def _find_file(root: Path, name: str, prefix: str = "images") -> Path:
    """Find the file `name`. NeRF omits the suffix, and a nerfstudio dataset may have only downscaled copies."""
    path = root / name.replace("\\", "/")
    suffixes = [""] if path.suffix.lower() in IMAGE_SUFFIXES else [".png", *sorted(IMAGE_SUFFIXES)]
    directories = [path.parent, *(root / f"{prefix}_{factor}" for factor in (2, 4, 8))]
    paths = [directory / f"{path.name}{suffix}" for directory in directories for suffix in suffixes]
    return next((candidate for candidate in paths if candidate.is_file()), paths[0])


def _build_image(entry: dict[str, Any], defaults: dict[str, Any], path: Path, source: Path) -> ImageFile:
    frame = defaults | entry
    width, height = (round(float(frame[side])) for side in "wh") if "w" in frame else read_size(path)
    if not (focals := _parse_focals(entry, width, height) or _parse_focals(defaults, width, height)):
        raise InputError(f"{source} gives {path.name} no focal length: it needs fl_x, or camera_angle_x.")
    principal_point = np.array([frame.get("cx", width / 2), frame.get("cy", height / 2)], float)
    pose = np.array(frame.get("transform_matrix_start") or frame["transform_matrix"], float)[:3].reshape(3, 4)
    rotation = (pose[:, :3] * [1, -1, -1]).T
    camera = build_pinhole(np.array(focals), principal_point, rotation, pose[:, 3], f"{path.name} in {source}")
    names = frame.get("fg_mask_path"), frame.get("mask_path")
    silhouette, valid_mask = (_find_file(source.parent, name, "masks") if name else None for name in names)
    if not silhouette and not valid_mask:
        silhouette = valid_mask = find_mask(source.parent, path.name)
    return ImageFile(path, silhouette, camera, _parse_distortion(frame, source), (height, width), valid_mask)


def _parse_focals(values: dict[str, Any], width: int, height: int) -> list[float]:
    """Return [fx, fy], using one value for both if the other is missing, or [] if both are missing."""
    focals = []
    for axis, size in (("x", width), ("y", height)):
        angle = np.radians(float(values.get(f"{axis}_fov", 0))) or float(values.get(f"camera_angle_{axis}", 0))
        if f"fl_{axis}" in values and f"{axis}_fov" not in values:
            focals.append(float(values[f"fl_{axis}"]))
        elif angle:
            focals.append(size / 2 / np.tan(angle / 2))
    return (2 * focals)[:2]


def _parse_distortion(frame: dict[str, Any], source: Path) -> Distortion:
    unsupported = (name for name in UNSUPPORTED_LENSES if frame.get(name) not in (None, False))
    model = next(unsupported, frame.get("camera_model", "OPENCV")).upper()
    if model not in MODELS:
        raise InputError(f"{source} has the camera model {model}, but h3dnet supports only {', '.join(MODELS)}.")
    values = frame.get("distortion_params") or [frame.get(name, 0) for name in COEFFICIENTS]
    coefficients = np.asarray_chkfinite(values, float).tolist()
    if len(coefficients) != (count := 12 if model == "FISHEYE624" else len(COEFFICIENTS)):
        raise InputError(f"{source} has {len(coefficients)} distortion_params, but {model} takes {count}.")
    if model == "FISHEYE624":
        return make_fisheye624_distortion(coefficients)
    if model == "OPENCV_FISHEYE" or frame.get("is_fisheye"):
        return Distortion(coefficients[:4], projection=torch.atan)
    return Distortion(coefficients[:4], coefficients[4:])
