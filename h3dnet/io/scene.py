"""Scenes in the layout of H3DS and IDR: image/, mask/ and cameras.npz."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras, triangulate_optical_axes
from h3dnet.io import cues, layout
from h3dnet.io.capture import CAPTURE_FILE, Capture, ImageRecord
from h3dnet.io.checks import check_cameras
from h3dnet.io.faces import FACES_FILE, Face, read_faces, write_faces
from h3dnet.io.frames import ImageFile
from h3dnet.io.images import IMAGE_SUFFIXES, check_total_pixels, list_images, normalise_coverage, read_coverage
from h3dnet.io.layout import CAMERAS_FILE, VIEWS_FILE
from h3dnet.io.mask_files import is_blank
from h3dnet.runs import limits
from h3dnet.runs.files import hash_file, open_npz
from h3dnet.runs.ownership import reject_unfinished_swap
from h3dnet.runs.records import read_run

IGNORE_DIRECTORY = "ignore"
SCENE_FILES = [
    *(f"{name}/[!.]*{suffix}" for name in ("image", "mask", IGNORE_DIRECTORY) for suffix in sorted(IMAGE_SUFFIXES)),
    *(f"{name}/[!.]*{suffix}" for name in (cues.NORMAL, cues.DEPTH) for suffix in sorted(cues.CUE_SUFFIXES)),
    *(f"{cues.CUES_DIRECTORY}/", CAMERAS_FILE, CAPTURE_FILE, FACES_FILE, VIEWS_FILE),
]
"""Glob patterns for all files of a scene."""


@dataclass(frozen=True)
class Scene:
    """Calibrated views of one head, in the input's world frame."""

    images: Sequence[ImageArray]
    """Height x width x RGB per view. Sizes may differ."""
    masks: Sequence[ImageArray]
    """Height x width per view, 255 on the subject."""
    cameras: Cameras
    views: Sequence[int]
    """The view numbers in the source directory."""
    capture: Capture = field(default_factory=Capture)
    faces: Mapping[int, Face] | None = None
    """The detected faces by view number, or None if face detection has not run."""
    ignored: Mapping[int, ImageArray] = field(default_factory=dict)
    """Optional masks by view number, 255 on the pixels to ignore."""
    focus: Array | None = None
    """The point that all cameras of the directory look at. It sets the world unit if the selected views cannot."""
    cues: Mapping[str, Sequence[Array]] = field(default_factory=dict)
    """By name, a float32 height x width x channels map per view, at any resolution. NaN means no value."""

    def __len__(self) -> int:
        return len(self.views)

    @property
    def records(self) -> list[ImageRecord]:
        return [self.capture.get_record(view) for view in self.views]

    def select_views(self, indices: Sequence[int]) -> "Scene":
        images, masks = [self.images[index] for index in indices], [self.masks[index] for index in indices]
        views = [self.views[index] for index in indices]
        cue_maps = {name: [maps[index] for index in indices] for name, maps in self.cues.items()}
        return replace(self, images=images, masks=masks, cameras=self.cameras[indices], views=views, cues=cue_maps)


class SceneDirectory:
    """A scene on disk. Files are listed on construction, and images are decoded on demand."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"The scene {path} is not a directory.")
        reject_unfinished_swap(path, "image")
        self.path, self.capture = path, Capture.from_directory(path)
        self._reject_unrelated_media()
        self._cameras_file, self._projections = _choose_projections(path)
        unused = [file for file in layout.list_calibrations(path) if file != self._cameras_file]
        self.warnings = layout.report_unused([self._cameras_file], unused, path)
        self.views = sorted(self._projections)
        images = _index_images(path / "image")
        masks = _index_images(path / "mask") if (path / "mask").exists() else dict.fromkeys(images)
        if self.capture.records:  # `prepare` names files by view number, so a view's files may be deleted.
            self.views = [view for view in self.views if view in images]
            masks = {view: masks[view] for view in self.views if view in masks}
        if not len(images) == len(masks) == len(self.views) > 0:
            counts = f"{len(images)} images, {len(masks)} masks and {len(self._projections)} cameras"
            raise InputError(f"{path} has {counts}, and needs one of each for every view.")
        if unpaired := sorted(images.keys() - masks.keys()):
            raise InputError(f"{images[unpaired[0]]} has no mask with the same number.")
        has_ignore_masks = self.capture.records and (path / IGNORE_DIRECTORY).exists()
        self._ignored = _index_images(path / IGNORE_DIRECTORY) if has_ignore_masks else {}
        cue_files = {name: _index_files(files) for name, files in cues.list_cue_files(path).items()}
        unpaired_cues = [files[key] for files in cue_files.values() for key in files if key not in images]
        if unpaired_cues and not self.capture.records:
            raise InputError(f"{unpaired_cues[0]} has no image with the same number.")
        self._files = dict[int, ImageFile]()
        for view, key in zip(self.views, sorted(images), strict=True):
            cue_paths = {name: files[key] for name, files in cue_files.items() if key in files}
            self._files[view] = ImageFile(images[key], masks[key], cue_paths=cue_paths)

    def has_masks(self, views: Iterable[int]) -> bool:
        masks = (self._files[view].mask_path for view in views)
        return any(mask and not _is_blank_file(mask) for mask in masks)

    def list_files(self, views: Sequence[int], with_cues: bool = True) -> list[Path]:
        """Return the files that `load_views` reads for `views`."""
        metadata_files = [path for name in (CAPTURE_FILE, FACES_FILE) if (path := self.path / name).exists()]
        files = {view: self._files[view] for view in views}
        paths = (path for view, file in files.items() for path in (file.path, file.mask_path, self._ignored.get(view)))
        cue_files = (path for file in files.values() if with_cues for path in file.cue_paths.values())
        return [self._cameras_file, *metadata_files, *filter(None, paths), *cue_files]

    def get_cameras(self, views: Sequence[int]) -> Cameras:
        return Cameras.from_projections(np.stack([self._projections[view] for view in views]))

    def load_views(self, views: Sequence[int], with_cues: bool = True) -> Scene:
        files, images, masks = list(map(self.get_image, views)), [], []
        check_total_pixels((file.path for file in files), self.path)
        for file in files:
            frame = file.read_frame()
            if frame.mask is None:
                cause = f"{file.mask_path} is all white" if file.mask_path else f"{self.path / 'mask'} is missing"
                raise InputError(f"{cause}: run h3dnet prepare to generate masks.")
            images.append(frame.image)
            masks.append(frame.mask)
        ignored = {view: read_coverage(self._ignored[view])[0] for view in views if view in self._ignored}
        faces, focus = read_faces(self.path), triangulate_optical_axes(self.get_cameras(self.views))
        check_cameras(cameras := self.get_cameras(views), masks, [str(file.path) for file in files])
        cue_maps = load_cues(files, masks, [(0, 0)] * len(views), self.path) if with_cues else {}
        return Scene(images, masks, cameras, list(views), self.capture, faces, ignored, focus, cue_maps)

    def get_image(self, view: int) -> ImageFile:
        return replace(self._files[view], camera=self.get_cameras([view]))

    def _reject_unrelated_media(self) -> None:
        """Reject top-level media that are not inputs of the prepared scene: they may show a different subject."""
        if not self.capture.records or not (media := layout.list_media(self.path)):
            return
        hashes = self.capture.sources or read_run(self.path).get("inputs", {}).values()
        names = {record.name.partition(" at ")[0] for record in self.capture.records}
        if unused := [path for path in media if (hash_file(path) not in hashes if hashes else path.name not in names)]:
            raise InputError(
                f"{self.path} holds a prepared scene (image/, {CAMERAS_FILE}), and media that it was not made from "
                f"({layout.format_paths(unused, self.path)}): remove either the scene or the media."
            )


def load_cues(
    files: Sequence[ImageFile], masks: Sequence[ImageArray], origins: Sequence[tuple[int, int]], source: Path | str
) -> dict[str, list[Array]]:
    """Return `Scene.cues` for crops of `files`. A name is omitted if none of `files` has a map for it."""
    if value_count := sum(cues.count_cue_values(path) for file in files for path in file.cue_paths.values()):
        check_total_pixels((file.path for file in files), source, value_count)  # A value takes a pixel's memory.
    views, cue_maps = list(map(ImageFile.read_cues, files, masks, origins)), {}
    for name in sorted({name for maps in views for name in maps}):
        pairs = zip(files, views, strict=True)
        paths = {maps[name].shape[2]: file.cue_paths[name] for file, maps in pairs if name in maps}
        if len(paths) > 1:
            listing = ", ".join(f"{path} has {channel_count}" for channel_count, path in paths.items())
            raise InputError(f"The maps of {name} differ in channels: {listing}.")
        cue_maps[name] = [maps.get(name, np.full((1, 1, *paths), np.nan, np.float32)) for maps in views]
    return cue_maps


def write_cues(cue_maps: Mapping[str, Sequence[Array]], views: Sequence[int], directory: Path) -> None:
    for name, maps in cue_maps.items():
        (cue_directory := cues.get_cue_directory(directory, name)).mkdir(parents=True, exist_ok=True)
        for view, values in zip(views, maps, strict=True):
            if not np.isnan(values).all():
                np.save(cue_directory / f"{name}_{view:04d}.npy", values, allow_pickle=False)


def write_scene(scene: Scene, directory: Path, world_from_sphere: Array) -> None:
    """Write `scene`. `world_from_sphere` is the 4 x 4 `scale_mat` that other readers of the IDR layout expect."""
    matrices = {}
    for subdirectory in ("image", "mask"):
        (directory / subdirectory).mkdir(parents=True)
    projections = scene.cameras.projections
    for view, image, mask, projection in zip(scene.views, scene.images, scene.masks, projections, strict=True):
        (directory / "image" / f"img_{view:04d}.jpg").write_bytes(_encode_image(image))
        Image.fromarray(mask).save(directory / "mask" / f"mask_{view:04d}.png")
        matrices[f"world_mat_{view}"] = np.vstack([projection.numpy(), [0, 0, 0, 1]])
        matrices[f"scale_mat_{view}"] = world_from_sphere
    np.savez(directory / CAMERAS_FILE, allow_pickle=False, **matrices)
    for view, ignored in scene.ignored.items():
        (directory / IGNORE_DIRECTORY).mkdir(exist_ok=True)
        Image.fromarray(ignored).save(directory / IGNORE_DIRECTORY / f"ignore_{view:04d}.png")
    write_cues(scene.cues, scene.views, directory)
    if scene.capture.records:
        scene.capture.write_file(directory)
    if scene.faces is not None:
        write_faces(directory, scene.faces)


def simulate_storage(scene: Scene) -> Scene:
    """Return the exact result of `write_scene` followed by loading, without disk access."""
    images = [np.array(Image.open(BytesIO(_encode_image(image)), formats=["JPEG"])) for image in scene.images]
    masks = list(map(normalise_coverage, scene.masks))
    ignored = {view: normalise_coverage(mask) for view, mask in scene.ignored.items()}
    cameras = Cameras.from_projections(scene.cameras.projections.numpy())
    cue_maps = {name: [cues.normalise_cue(name, values) for values in maps] for name, maps in scene.cues.items()}
    return replace(scene, images=images, masks=masks, cameras=cameras, ignored=ignored, cues=cue_maps)


def _encode_image(image: ImageArray) -> bytes:
    Image.fromarray(image).save(content := BytesIO(), "JPEG", quality=98, subsampling=0)
    return content.getvalue()


def _index_images(directory: Path) -> dict[int, Path]:
    if not directory.is_dir():
        raise InputError(f"{directory} is missing: a scene has image/, mask/ and cameras.npz.")
    return _index_files(list_images(directory))


def _index_files(paths: Iterable[Path]) -> dict[int, Path]:
    """Return `paths`, keyed by the last number in their file names."""
    files: dict[int, Path] = {}
    for path in paths:
        if not (numbers := re.findall(r"\d+", path.stem)):
            raise InputError(f"{path} has no number in its name, so it cannot be paired with a camera.")
        if (duplicate := files.setdefault(int(numbers[-1]), path)) != path:
            raise InputError(f"{duplicate} and {path.name} have the same number.")
    return files


def _is_blank_file(mask: Path) -> bool:
    """Return False for a corrupt mask, which `load_views` reports if its view is selected."""
    with suppress(InputError):
        return is_blank(read_coverage(mask)[0])
    return False


def _choose_projections(directory: Path) -> tuple[Path, dict[int, Array]]:
    path, *other_paths = layout.list_camera_archives(directory) or [directory / CAMERAS_FILE]
    projections = _read_projections(path)
    for other_path in other_paths if path.name != CAMERAS_FILE else ():  # NeuS has two, which differ in scale_mat.
        matrices = _read_projections(other_path)
        has_same_views = matrices.keys() == projections.keys()
        if not (has_same_views and all(np.allclose(matrices[view], projections[view]) for view in matrices)):
            listing = layout.format_paths([path, other_path], directory)
            raise InputError(f"{directory} holds calibrations that differ ({listing}): rename one to {CAMERAS_FILE}.")
    return path, projections


def _read_projections(path: Path) -> dict[int, Array]:
    with open_npz(path, "the cameras") as archive:
        matches = list(filter(None, (re.fullmatch(r"world_mat_(\d+)", key) for key in archive)))
        limits.VIEWS.check_size(len(matches), path)
        matrices = {int(match[1]): archive[match[0]].astype(float) for match in matches}
    if not matrices:
        raise InputError(f"{path} has no world_mat_<view> arrays.")
    for view, matrix in matrices.items():
        is_valid = matrix.shape in ((3, 4), (4, 4)) and np.isfinite(matrix).all()
        if not is_valid or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
            raise InputError(f"world_mat_{view} in {path} is not a 3 x 4 or 4 x 4 projection matrix.")
    return {view: matrix[:3] for view, matrix in matrices.items()}
