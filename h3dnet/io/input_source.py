"""Detection of the input format: images, a video, a calibration or a scene directory."""

import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from filecmp import cmp
from itertools import chain
from pathlib import Path

import numpy as np

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras, sample_farthest_directions, triangulate_optical_axes
from h3dnet.io import layout
from h3dnet.io.capture import UNCALIBRATED_CAPTURE, Capture
from h3dnet.io.colmap import read_colmap, read_poses
from h3dnet.io.cues import get_cue_directory, list_cue_files
from h3dnet.io.frames import Frame, ImageFile
from h3dnet.io.images import IMAGE_SUFFIXES, check_total_pixels
from h3dnet.io.mask_files import find_mask, list_masks
from h3dnet.io.nerfstudio import read_transforms
from h3dnet.io.scene import SceneDirectory
from h3dnet.io.video import VIDEO_SUFFIXES, read_duration, read_frames
from h3dnet.io.view_sets import MAX_VIEWS, ViewSpec, parse_set_size, read_view_sets, validate_views
from h3dnet.runs import limits
from h3dnet.runs.ownership import reject_unfinished_swap

MAX_MOTION_CLIP_SECONDS = 4.5  # A shorter video with the same stem as an image is part of a Live Photo.
SUPPORTED_CALIBRATIONS = f"{layout.CAMERAS_FILE}, {layout.TRANSFORMS_FILE} or complete COLMAP model"
SFM_CAPTURE = Capture(unit_arbitrary=True)


@dataclass(frozen=True)
class InputSource:
    name: Path | str
    images: Mapping[int, ImageFile | Frame] = field(default_factory=dict)
    """Keyed by view number."""
    video: Path | None = None
    camera_files: Sequence[Path] = ()
    capture: Capture = UNCALIBRATED_CAPTURE
    """The capture properties that the input format implies."""
    yaws_deg: Sequence[float] = ()
    """The yaw angles to select, if a dataset's protocol prescribes them."""
    view_sets: Mapping[str, Sequence[int]] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    """Messages that name the used and the ignored files, if the directory was ambiguous."""
    scene: SceneDirectory | None = None
    focus: Array | None = None
    """The point that all cameras look at, including those of unselected views."""

    def get_prepared_scene(self) -> SceneDirectory | None:
        """Return the scene directory if it already has the cameras and masks that a fit needs, otherwise None."""
        if not self.scene:
            return None
        views = list(self.images)
        if self.scene.has_masks(views[:1]):
            return self.scene
        self.check_pixel_count(self.select_calibrated_views())  # Before the remaining masks are decoded.
        return self.scene if self.scene.has_masks(views[1:]) else None

    def select_calibrated_views(self) -> list[int]:
        """Return the views to prepare: a subset distributed evenly around the head, plus those in any view set."""
        views = list(self.images)
        subset = {views[index] for index in sample_farthest_directions(self.cameras.rotations[:, 2].numpy(), MAX_VIEWS)}
        return sorted(subset | set(views).intersection(chain(*self.view_sets.values())))

    def check_pixel_count(self, views: Iterable[int]) -> None:
        images = (self.images[view] for view in views)
        check_total_pixels((image.path for image in images if isinstance(image, ImageFile)), self.name)

    @property
    def cameras(self) -> Cameras:
        return Cameras.from_batches([image.camera for image in self.images.values() if image.camera])

    @property
    def files(self) -> list[Path]:
        paths = [*self.camera_files, self.video]
        for image in self.images.values():
            if isinstance(image, ImageFile):
                paths += [image.path, image.mask_path, image.valid_mask_path, *image.cue_paths.values()]
        return list(filter(None, paths))

    def iter_images(self, indices: Container[int] | None = None) -> Iterator[ImageFile | Frame]:
        """Yield the images in order: all of them, or only those at `indices`."""
        yield from (image for index, image in enumerate(self.images.values()) if indices is None or index in indices)
        if self.video:
            for time, image in read_frames(self.video, indices):
                yield Frame(f"{self.video.name} at {time:.1f} s", image)

    def exclude_image(self, path: Path | None) -> "InputSource":
        """Return the source without the image at `path`, which is not a view, and without any duplicate of it."""
        if not (path and path.is_file()):
            return self

        def is_duplicate(image: ImageFile | Frame) -> bool:
            return isinstance(image, ImageFile) and image.path.is_file() and cmp(image.path, path, shallow=False)

        remaining = {view: image for view, image in self.images.items() if not is_duplicate(image)}
        if len(remaining) < len(self.images) and (self.camera_files or not remaining):
            raise InputError(f"{path} should be an additional image, but {self.name} needs it as a view.")
        return replace(self, images=remaining if self.camera_files else dict(enumerate(remaining.values())))

    def restrict_views(self, views: ViewSpec) -> tuple["InputSource", ViewSpec]:
        """Apply `views` if it can be resolved without reading images. Return the source and the remaining selection."""
        selected = self.view_sets.get(str(parse_set_size(views)))
        if selected is None and self.camera_files and not isinstance(views, str):
            selected = views
        if selected is None:
            return self, views
        selected = validate_views(selected, self.images, f"views={views}", self.name)
        return replace(self, images={view: self.images[view] for view in selected}), "all"


Source = Path | str | Sequence[Path | str | np.ndarray]
"""A file, a directory, or a list of image paths or arrays."""


def open_input(source: Source) -> InputSource:
    if not isinstance(source, Path | str):
        return _open_list(source)
    if not (path := Path(source)).exists():
        raise InputError(f"{path} does not exist.")
    inputs = _open_file(path) if path.is_file() else _open_directory(path)
    return replace(inputs, focus=triangulate_optical_axes(inputs.cameras)) if inputs.camera_files else inputs


def _attach_cues(source: InputSource, root: Path) -> InputSource:
    """Pair cues with images by name. For images/a/img_1.jpg: depth/a/ and img_1.npy, img_1.jpg.npy or depth_1.npy."""
    images, warnings = dict(source.images), list(source.warnings)
    for name, files in list_cue_files(root).items():
        directory, paired = get_cue_directory(root, name), []
        by_stem = {path.relative_to(directory).with_suffix(""): path for path in files}
        for view, image in images.items():
            assert isinstance(image, ImageFile)
            stems = (image.name, image.path.stem, image.path.stem.replace("img_", f"{name}_"))
            parts = image.path.parts
            keys = (Path(*parts[start:-1], stem) for start in range(len(parts)) for stem in stems)
            if path := next(filter(None, map(by_stem.get, keys)), None):
                if path in paired:
                    raise InputError(f"{path} matches two images: give each a file, in the same subdirectories.")
                images[view] = replace(image, cue_paths={**image.cue_paths, name: path})
                paired.append(path)
        if not paired:
            cause = "the frames of a video cannot have cues" if source.video else "no file has the name of an image"
            raise InputError(f"{directory} cannot be used, because {cause}: pair its files with images, or move it.")
        warnings += layout.report_unused(paired, sorted({*files} - {*paired}), root)
    return replace(source, images=images, warnings=warnings)


def _open_directory(directory: Path) -> InputSource:
    reject_unfinished_swap(directory, "image")
    is_calibrated = layout.list_calibrations(directory)
    source = _open_calibrated(directory) if is_calibrated else _attach_cues(_open_uncalibrated(directory), directory)
    return replace(source, view_sets=read_view_sets(directory)) if source.images else source


def _open_calibrated(directory: Path) -> InputSource:
    if layout.list_camera_archives(directory):
        scene = SceneDirectory(directory)
        images, files = {view: scene.get_image(view) for view in scene.views}, scene.list_files([])
        return InputSource(directory, images, None, files, scene.capture, warnings=scene.warnings, scene=scene)
    if paths := layout.list_transforms_files(directory):
        if len(paths) > 1 and paths[0].name.lower() not in layout.DEFAULT_TRANSFORMS:
            raise InputError(f"{directory} holds {layout.format_paths(paths, directory)}: pass the path of one.")
        source, selected = _open_file(paths[0]), paths[0]
    else:
        selected = _find_largest_model(directory)
        camera_files = [selected, selected.with_stem("cameras")]
        images = dict(enumerate(read_colmap(selected)))
        root = Path(os.path.commonpath([selected.resolve(), images[0].path]))  # `directory` may be the model's.
        source = _attach_cues(InputSource(directory, images, None, camera_files, SFM_CAPTURE), root)
    unused = [path for path in layout.list_calibrations(directory) if path != selected]
    return replace(source, warnings=[*source.warnings, *layout.report_unused([selected], unused, directory)])


def _find_largest_model(directory: Path) -> Path:
    """Return the model with the most images. COLMAP numbers models in order of creation, not of size."""
    names = {model: [pose.name for pose in read_poses(model)] for model in layout.list_colmap_models(directory)}
    largest = max(names, key=lambda model: len(names[model]))
    ties = [model for model in names if len(names[model]) == len(names[largest]) and names[model] != names[largest]]
    if ties:
        models = layout.format_paths([largest.parent, ties[0].parent], directory)
        raise InputError(f"{directory} holds COLMAP models of equal size ({models}): pass the path of one.")
    return largest


def _open_uncalibrated(directory: Path) -> InputSource:
    if unsupported := layout.list_calibration_candidates(directory):
        raise InputError(
            f"{unsupported[0]} seems to be a calibration, but is not a {SUPPORTED_CALIBRATIONS}: "
            "convert it, or remove it to have the cameras estimated."
        )
    media, nested = layout.list_media(directory), layout.list_nested_images(directory)
    videos = [path for path in media if path.suffix.lower() not in IMAGE_SUFFIXES]
    smaller_set, stills = sorted([nested, [path for path in media if path not in videos]], key=len)
    if len(smaller_set) > 1:
        listing = f"{layout.format_paths(smaller_set, directory)}; and {layout.format_paths(stills, directory)}"
        raise InputError(f"{directory} holds two sets of images ({listing}): remove one set.")
    if not stills and not videos:
        raise InputError(f"{directory} holds no images, no video and no {SUPPORTED_CALIBRATIONS}.")
    unused = [*smaller_set, *layout.list_nested_captures(directory)]
    if len(videos) == 1 and (len(stills) == 1 or all(_is_thumbnail(still, videos[0]) for still in stills)):
        warnings = layout.report_unused(videos, [*stills, *unused], directory)
        return InputSource(directory, video=videos[0], warnings=warnings)
    stems = {path.stem for path in stills}
    if not all(video.stem in stems and read_duration(video) < MAX_MOTION_CLIP_SECONDS for video in videos):
        listing = " and ".join(layout.format_paths(paths, directory) for paths in (videos, stills) if paths)
        raise InputError(f"{directory} holds {listing}: pass one video, or move the images to a separate directory.")
    limits.VIEWS.check_size(len(stills), directory)
    images = {view: ImageFile(path, find_mask(directory, path.name)) for view, path in enumerate(stills)}
    unused += sorted({*list_masks(directory)} - {image.mask_path for image in images.values()})
    return InputSource(directory, images, warnings=layout.report_unused(stills, [*videos, *unused], directory))


def _is_thumbnail(still: Path, video: Path) -> bool:
    return still.stem.startswith(video.stem) and not still.stem.removeprefix(video.stem)[:1].isalnum()


def _open_list(items: object) -> InputSource:
    item_type = Path | str | np.ndarray
    if not isinstance(items, Sequence) or not items or not all(isinstance(item, item_type) for item in items):
        raise InputError("The input should be a scene, a path, or a list of image paths or arrays.")
    limits.VIEWS.check_size(len(items), "The list")
    images = {
        index: Frame.from_array(f"picture {index}", item) if isinstance(item, np.ndarray) else ImageFile(Path(item))
        for index, item in enumerate(items)
    }
    source = InputSource("The list", images)
    if missing := [path for path in source.files if not path.is_file()]:
        raise InputError(f"{missing[0]} is not a file.")
    return source


def _open_file(path: Path) -> InputSource:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return InputSource(path, {0: ImageFile(path)})
    if path.suffix.lower() == ".json":
        images = dict(enumerate(read_transforms(path)))
        return _attach_cues(InputSource(path, images, None, [path], SFM_CAPTURE), path.parent)
    if path.suffix.lower() not in VIDEO_SUFFIXES:  # Opening the file checks that it has a video stream.
        read_duration(path, f"an image, a video or a {layout.TRANSFORMS_FILE}")
    return InputSource(path, video=path)
