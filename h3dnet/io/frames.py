"""Images on disk or in memory, with their optional masks and cameras."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.lenses import Distortion
from h3dnet.io import cues
from h3dnet.io.exif import list_focal_hypotheses, read_exif
from h3dnet.io.images import Orientation, fill_masked, open_image, read_stored_image
from h3dnet.io.mask_files import fills_border, has_same_aspect, is_blank, is_region_mask, read_mask
from h3dnet.runs import limits


@dataclass(frozen=True)
class Frame:
    """A decoded image."""

    name: str
    image: ImageArray
    mask: ImageArray | None = None
    valid_mask: ImageArray | None = None
    """0 on the pixels to ignore, or None if all pixels are valid."""
    camera: Cameras | None = None

    @classmethod
    def from_array(cls, name: str, pixels: np.ndarray) -> "Frame":
        """Build a frame from grey, RGB or RGBA `pixels`, either uint8 or floats from 0 to 1."""
        limits.IMAGE.check_size(math.prod(pixels.shape[:2]), name)
        if pixels.dtype.kind == "f" and pixels.size and 0 <= pixels.min() <= pixels.max() <= 1:
            pixels = (255 * pixels).round().astype(np.uint8)
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
            raise InputError(f"{name} should be height x width x RGB, as uint8 or as floats from 0 to 1.")
        if not pixels.size:
            raise InputError(f"{name} is empty.")
        channels = np.atleast_3d(pixels)
        colours = np.ascontiguousarray(channels[..., :3] if channels.shape[2] >= 3 else channels[..., [0, 0, 0]])
        alpha = np.array(channels[..., 3]) if channels.shape[2] == 4 else None
        return cls(name, fill_masked(colours, alpha), _extract_silhouette(alpha, name))

    def read_focal_hypotheses(self) -> tuple[float, ...]:
        return ()

    def read_frame(self) -> "Frame":
        return self


@dataclass(frozen=True)
class ImageFile:
    path: Path
    mask_path: Path | None = None
    camera: Cameras | None = None
    distortion: Distortion = field(default_factory=Distortion)
    shape: tuple[int, int] | None = None
    """The image height and width at which `camera` was calibrated."""
    valid_mask_path: Path | None = None
    """A mask that is black on the pixels to ignore. If it equals `mask_path`, `is_region_mask` decides its role."""
    cue_paths: Mapping[str, Path] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.name

    def read_focal_hypotheses(self) -> tuple[float, ...]:
        """Return the focal lengths in pixels that are consistent with the image's EXIF tags."""
        with open_image(self.path, "an image") as image:
            return list_focal_hypotheses(read_exif(image), image.size)

    def read_frame(self) -> Frame:
        """Decode and undistort the image and its masks, and scale the camera to the image size."""
        colours, alpha, orientation = read_stored_image(self.path)
        may_resize = bool(self.shape or not self.camera)  # Otherwise the calibrated image size is unknown.
        paths = self.mask_path, self.valid_mask_path
        masks = {path: read_mask(path, colours, orientation, may_resize) for path in set(paths) if path}
        mask, valid = (masks[path] if path and not is_blank(masks[path]) else None for path in paths)
        if mask is not None and self.mask_path == self.valid_mask_path:
            mask, valid = (None, valid) if is_region_mask(mask) else (mask, None)
        if mask is not None and fills_border(mask):
            raise InputError(f"{self.mask_path} looks inverted: the subject should be white, and the background black.")
        orientation = self._resolve_orientation(colours.shape, orientation)
        layers = fill_masked(colours, valid), _extract_silhouette(alpha, self.path) if mask is None else mask, valid
        image, mask, valid = (layer if layer is None else orientation.to_upright(layer) for layer in layers)
        assert image is not None
        if not (camera := self.camera):
            return Frame(self.name, image, mask, valid)
        camera = camera.scale_intrinsics(*np.divide(image.shape[:2], self.shape or image.shape[:2])[::-1])
        undistort, intrinsics = self.distortion.undistort_image, camera.intrinsics[0]
        mask, valid = (layer if layer is None else undistort(layer, intrinsics) for layer in (mask, valid))
        return Frame(self.name, undistort(image, intrinsics), mask, valid, camera)

    def read_cues(self, mask: ImageArray, origin: tuple[int, int]) -> dict[str, Array]:
        """Read the cues of the crop of `read_frame` whose mask is `mask` and whose left and top are `origin`."""
        if not self.cue_paths:
            return {}
        colours, _, orientation = read_stored_image(self.path)
        applied_orientation, maps = self._resolve_orientation(colours.shape, orientation), {}
        shape = np.array(colours.shape[1::-1] if applied_orientation.transposes else colours.shape[:2])
        for name, path in self.cue_paths.items():
            values = cues.orient_cue(name, cues.read_cue(name, path, colours, orientation), applied_orientation)
            if self.distortion != Distortion() or (shape != mask.shape).any():
                counts = (values.shape[:2] / shape * mask.shape).round().clip(1).astype(int)
                grid = (np.indices(list(counts)).T + 0.5) / counts * mask.shape + origin[::-1]
                values = cues.normalise_cue(name, cues.resample_cue(values, self._distort_grid(grid / shape).T))
            if name == cues.NORMAL:
                cues.check_normal_axes(values, mask, path)
            maps[name] = values
        return maps

    def _distort_grid(self, grid: Array) -> Array:
        """Map rows and columns from 0 to 1, on the last axis, from the undistorted image to the distorted one."""
        if not (self.camera and self.shape):
            return grid
        (fx, _, cx), (_, fy, cy), _ = self.camera.intrinsics[0].tolist()
        rows, columns = torch.from_numpy(grid * self.shape - 0.5).unbind(-1)
        x, y = self.distortion.distort_points((columns - cx) / fx, (rows - cy) / fy)
        return (np.dstack([fy * y + cy, fx * x + cx]) + 0.5) / self.shape

    def _resolve_orientation(self, shape: tuple[int, ...], orientation: Orientation) -> Orientation:
        """Return the orientation to apply. SfM tools ignore EXIF, unless the calibrated size indicates otherwise."""
        if not self.shape:
            return orientation
        if has_same_aspect(shape, self.shape):
            return Orientation()
        if orientation.transposes and has_same_aspect(shape[1::-1], self.shape):
            return orientation
        sizes = f"{shape[1]} x {shape[0]}, and its intrinsics are for {self.shape[1]} x {self.shape[0]}"
        raise InputError(f"{self.path} is {sizes}: the aspect ratios differ.")


def _extract_silhouette(alpha: ImageArray | None, source: Path | str) -> ImageArray | None:
    if alpha is not None and not alpha.any():
        raise InputError(f"{source} is fully transparent.")
    return alpha if alpha is not None and np.mean(alpha < 128) > 0.05 and not is_region_mask(alpha) else None


def build_pinhole(focals: Array, principal_point: Array, rotation: Array, centre: Array, source: str) -> Cameras:
    """Build one camera from a format whose pixel centres are at half-integer coordinates."""
    cx, cy = principal_point - 0.5
    intrinsics = np.array([[focals[0], 0, cx], [0, focals[1], cy], [0, 0, 1]], float)
    if not all(np.isfinite(array).all() and np.abs(array).max() < 1e12 for array in (intrinsics, rotation, centre)):
        raise InputError(f"{source} has a camera with non-finite parameters.")
    if min(focals) <= 0:
        raise InputError(f"{source} has intrinsics whose focal length is not positive.")
    rotation = rotation / (np.linalg.norm(rotation[0]) or 1)  # Blender includes the object scale in the pose.
    if np.abs(rotation @ rotation.T - np.eye(3)).max() > 1e-2 or np.linalg.det(rotation) < 0:
        raise InputError(f"{source} has a pose whose rotation is reflected or not orthonormal.")
    return Cameras(*(torch.tensor(array)[None] for array in (intrinsics, rotation, centre)))
