"""Images cropped around the head, each with its camera in the head frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from h3dnet.geometry.arrays import ImageArray
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.regions import compute_mask_sdf
from h3dnet.io.capture import Capture, ImageRecord
from h3dnet.io.faces import Face
from h3dnet.io.images import FILL_COLOUR
from h3dnet.io.problems import Problem
from h3dnet.io.scene import Scene
from h3dnet.rendering.images import make_preview

CROP_CENTRE, CROP_RADIUS_MM = (0.0, -15.0, 20.0), 265.0
MIN_VISIBLE_MM = 60.0
BACKGROUND_MARGIN_MM, MARGIN_CELLS = 15.0, 12
"""The width of the background that is kept around the mask, and the resolution at which that is measured."""


@dataclass(frozen=True)
class HeadCrop:
    record: ImageRecord
    image: ImageArray
    mask: ImageArray | None
    camera: Cameras
    face: Face | None = None
    usable: ImageArray | None = None  # 0 at ignored pixels, or None if no pixel is ignored.
    origin: tuple[int, int] = (0, 0)  # The left and top of `image` in the uncropped image.

    def crop_to_head(self, radius_mm: float = CROP_RADIUS_MM) -> "HeadCrop | None":
        """Crop to `radius_mm` around CROP_CENTRE. Return None if the head is outside the image."""
        pixel, depth = self.camera.project_points(self.camera.centres.new_tensor([CROP_CENTRE]))
        pixels_per_mm, size = (self.camera.focals / depth).item(), self.image.shape[1::-1]
        # Aligning the corner with the JPEG block grid minimises recompression loss.
        left, top = corner = (pixel[0, 0].numpy() - radius_mm * pixels_per_mm).clip(0, size).astype(int) // 16 * 16
        right, bottom = (pixel[0, 0].numpy() + radius_mm * pixels_per_mm).clip(0, size).astype(int)
        if depth <= 0 or min(right - left, bottom - top) < MIN_VISIBLE_MM * pixels_per_mm:
            return None
        window = np.s_[top:bottom, left:right]
        mask, usable = (None if array is None else np.array(array[window]) for array in (self.mask, self.usable))
        image, camera = np.array(self.image[window]), self.camera.crop_intrinsics((left, top))
        face = self.face and self.face.shift_origin(corner)
        return HeadCrop(self.record, image, mask, camera, face, usable, tuple(corner + self.origin))

    def hide_background(self) -> "HeadCrop":
        """Fill the pixels beyond BACKGROUND_MARGIN_MM of the mask with the margin's mean colour, which a fit uses."""
        assert self.mask is not None
        depth = self.camera.project_points(self.camera.centres.new_tensor([CROP_CENTRE]))[1]
        margin = BACKGROUND_MARGIN_MM * (self.camera.focals / depth).item()
        cell_size = max(int(margin / MARGIN_CELLS), 1)
        subject = np.asarray(Image.fromarray(255 * (self.mask > 127).astype(np.uint8)).reduce(cell_size)) > 0
        if (in_margin := compute_mask_sdf(subject) < margin / cell_size - 1).all():
            return self
        image = Image.fromarray(self.image)
        margin_colours = np.asarray(image.reduce(cell_size))[in_margin & ~subject]
        fill_colour = tuple(map(int, margin_colours.mean(axis=0))) if margin_colours.size else FILL_COLOUR
        fill = Image.new("RGB", image.size, fill_colour)
        pixel_mask = in_margin.repeat(cell_size, axis=0).repeat(cell_size, axis=1)[: image.height, : image.width]
        return replace(self, image=np.array(Image.composite(image, fill, Image.fromarray(pixel_mask))))

    def mark_rejected(self, problem: Problem) -> ImageRecord:
        return replace(self.record.mark_rejected(problem), preview=make_preview(self.image, self.mask))


def to_scene(crops: Sequence[HeadCrop], capture: Capture) -> Scene:
    """Build a scene from `crops`, which have masks and view IDs. Their records join those that `capture` rejected."""
    by_view = {crop.record.view or 0: crop for crop in crops}
    images, masks = [crop.image for crop in crops], [crop.mask for crop in crops if crop.mask is not None]
    capture = replace(capture, records=[*(crop.record for crop in crops), *capture.records])
    faces = {view: crop.face for view, crop in by_view.items() if crop.face}
    usable = {view: crop.usable for view, crop in by_view.items() if crop.usable is not None}
    ignored = {view: 255 - mask for view, mask in usable.items() if mask.min() < 255}
    cameras = Cameras.from_batches([crop.camera for crop in crops])
    return Scene(images, masks, cameras, [*by_view], capture, faces, ignored)
