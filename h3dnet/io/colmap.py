"""Reader for COLMAP models in text or binary format."""

import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from h3dnet.errors import InputError
from h3dnet.geometry import lenses
from h3dnet.geometry.lenses import Distortion
from h3dnet.io.frames import ImageFile, build_pinhole
from h3dnet.io.mask_files import find_mask
from h3dnet.runs import limits
from h3dnet.runs.files import read_text, wrap_read_errors

_Model = tuple[int, int, Callable[[Sequence[float]], Distortion]]
"""The numbers of focal lengths and of coefficients, which surround the principal point, and a distortion factory."""


def _build_fisheye(coefficients: Sequence[float]) -> Distortion:
    return Distortion(coefficients, projection=torch.atan)


# Ordered by COLMAP's model ID.
MODELS: dict[str, _Model] = {
    "SIMPLE_PINHOLE": (1, 0, Distortion),
    "PINHOLE": (2, 0, Distortion),
    "SIMPLE_RADIAL": (1, 1, Distortion),
    "RADIAL": (1, 2, Distortion),
    "OPENCV": (2, 4, lambda k: Distortion(k[:2], k[2:])),
    "OPENCV_FISHEYE": (2, 4, _build_fisheye),
    "FULL_OPENCV": (2, 8, lambda k: Distortion([*k[:2], k[4]], k[2:4], k[5:])),
    "FOV": (2, 1, lambda k: Distortion(projection=lenses.make_fov_projection(*k))),
    "SIMPLE_RADIAL_FISHEYE": (1, 1, _build_fisheye),
    "RADIAL_FISHEYE": (1, 2, _build_fisheye),
    "THIN_PRISM_FISHEYE": (2, 8, lambda k: Distortion([*k[:2], *k[4:6]], k[2:4], (), (k[6:7], k[7:]), torch.atan)),
    "RAD_TAN_THIN_PRISM_FISHEYE": (2, 12, lenses.make_fisheye624_distortion),
    "SIMPLE_DIVISION": (1, 1, lambda k: Distortion(projection=lenses.make_division_projection(*k))),
    "DIVISION": (2, 1, lambda k: Distortion(projection=lenses.make_division_projection(*k))),
    "SIMPLE_FISHEYE": (1, 0, _build_fisheye),
    "FISHEYE": (2, 0, _build_fisheye),
    "EUCM": (2, 2, lambda k: Distortion(projection=lenses.make_eucm_projection(*k))),
}
IMAGE_DIRECTORIES = ("images", "image", "input", "rgb", "images_2", "images_4", "images_8", "")
MAX_NAME_BYTES = 4096
NUMERIC_LINE = re.compile(r"[-+.\deE\s]+")


class _Lens(NamedTuple):
    model: str
    width: int
    height: int
    values: list[float]


class _Pose(NamedTuple):
    values: list[float]
    """The camera-from-world transform: a quaternion (W first) and a translation."""
    camera_id: int
    name: str


def read_colmap(images_file: Path) -> list[ImageFile]:
    with wrap_read_errors(cameras_file := images_file.with_stem("cameras"), "COLMAP's cameras"):
        cameras = dict((_read_binary_lenses if cameras_file.suffix == ".bin" else _read_text_lenses)(cameras_file))
    if not (poses := read_poses(images_file)):
        raise InputError(f"{images_file} lists no images.")
    if unmatched := [pose for pose in poses if pose.camera_id not in cameras]:
        raise InputError(f"{cameras_file} lacks camera {unmatched[0].camera_id}, which {unmatched[0].name} refers to.")
    with wrap_read_errors(images_file, "COLMAP's images"):
        directory = _find_image_directory(images_file, [pose.name for pose in poses])
        return [_build_image(pose, cameras[pose.camera_id], directory, cameras_file) for pose in poses]


def read_poses(path: Path) -> list[_Pose]:
    with wrap_read_errors(path, "COLMAP's images"):
        poses = list((_read_binary_poses if path.suffix == ".bin" else _read_text_poses)(path))
    limits.VIEWS.check_size(len(poses), path)
    return sorted(poses, key=lambda pose: pose.name)


def _find_image_directory(images_file: Path, names: Sequence[str]) -> Path:
    for root in images_file.resolve().parents[:4]:
        for directory in (root / name for name in IMAGE_DIRECTORIES if (root / name).is_dir()):
            if any((directory / name).is_file() for name in names):
                return directory
    raise InputError(f"{images_file} names {names[0]}, but no images/ directory beside or above the model has it.")


def _build_image(pose: _Pose, lens: _Lens, directory: Path, source: Path) -> ImageFile:
    focal_count, coefficient_count, build_distortion = _get_model(lens.model, source)
    if len(lens.values) != (count := focal_count + 2 + coefficient_count) or not np.isfinite(lens.values).all():
        raise InputError(f"{source} should give camera {pose.camera_id} the {count} finite parameters of {lens.model}.")
    focals, principal_point, coefficients = np.split(np.array(lens.values), [focal_count, focal_count + 2])
    rotation = Rotation.from_quat(pose.values[:4], scalar_first=True).as_matrix()
    centre = -rotation.T @ pose.values[4:]
    camera = build_pinhole(focals[[0, -1]], principal_point, rotation, centre, f"{pose.name} in {source.parent}")
    mask, distortion = find_mask(directory.parent, pose.name), build_distortion(coefficients.tolist())
    return ImageFile(directory / pose.name, mask, camera, distortion, (lens.height, lens.width), mask)


def _get_model(name: str, source: Path) -> _Model:
    if name not in MODELS:
        raise InputError(f"{source} has the camera model {name}: run COLMAP's image_undistorter first.")
    return MODELS[name]


def _read_lines(path: Path) -> Iterator[str]:
    return (line for line in map(str.strip, read_text(path).splitlines()) if line and not line.startswith("#"))


def _read_text_lenses(path: Path) -> Iterator[tuple[int, _Lens]]:
    for line in _read_lines(path):
        with _expect_layout("CAMERA_ID MODEL WIDTH HEIGHT PARAMS", line):
            camera_id, model, *values = line.split()
            width, height, *parameters = map(float, values)
            yield int(camera_id), _Lens(model.upper(), round(width), round(height), parameters)


def _read_text_poses(path: Path) -> Iterator[_Pose]:
    for line in _read_lines(path):
        # Skip 2D point lines, which are numeric triples. An image without points has a blank line, which is optional.
        if len(line.split()) % 3 or not NUMERIC_LINE.fullmatch(line):
            with _expect_layout("IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME", line):
                _, qw, qx, qy, qz, tx, ty, tz, camera_id, name = line.split(maxsplit=9)
                yield _Pose(list(map(float, (qw, qx, qy, qz, tx, ty, tz))), int(camera_id), name.replace("\\", "/"))


@contextmanager
def _expect_layout(layout: str, line: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{line[:40]!r} should be {layout}, with spaces as separators and decimal points") from error


def _read_struct(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _read_count(file: BinaryIO, path: Path) -> int:
    limits.VIEWS.check_size(count := _read_struct(file, "Q")[0], path)
    return count


def _read_binary_lenses(path: Path) -> Iterator[tuple[int, _Lens]]:
    with path.open("rb") as file:
        for _ in range(_read_count(file, path)):
            camera_id, model_id, width, height = _read_struct(file, "IiQQ")
            name = dict(enumerate(MODELS)).get(model_id, str(model_id))
            focal_count, coefficient_count, _ = _get_model(name, path)
            parameters = _read_struct(file, f"{focal_count + 2 + coefficient_count}d")
            yield camera_id, _Lens(name, width, height, list(parameters))


def _read_binary_poses(path: Path) -> Iterator[_Pose]:
    with path.open("rb") as file:
        for _ in range(_read_count(file, path)):
            _, *values, camera_id = _read_struct(file, "I7dI")
            start, name = file.tell(), file.read(MAX_NAME_BYTES).partition(b"\0")[0]
            file.seek(start + len(name) + 1)
            file.seek(struct.calcsize("<ddQ") * _read_struct(file, "Q")[0], 1)
            yield _Pose(values, camera_id, os.fsdecode(name).replace("\\", "/"))
