"""Head crops from calibrated input images."""

from dataclasses import replace

import numpy as np

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras
from h3dnet.io import problems
from h3dnet.io.capture import ImageRecord
from h3dnet.io.checks import check_cameras
from h3dnet.io.input_source import InputSource
from h3dnet.io.scene import Scene
from h3dnet.preprocess.head_crops import HeadCrop
from h3dnet.preprocess.head_pose import estimate_head_pose
from h3dnet.prior.prior import Anchors
from h3dnet.runs.logger import RunLogger


def crop_calibrated_views(
    source: InputSource, anchors: Anchors, logger: RunLogger
) -> tuple[list[HeadCrop], list[ImageRecord], Array]:
    """Return the head crops, the records of the rejected images, and `world_from_head`."""
    uncropped, unreadable = _read_views(source, logger)
    if len(unreadable) >= len(uncropped):
        raise InputError(f"Too few images of {source.name} can be read: {unreadable[0].problem_text}.", unreadable)
    masks, cameras = list(map(_get_search_mask, uncropped)), Cameras.from_batches([crop.camera for crop in uncropped])
    check_cameras(cameras, masks, [crop.record.name for crop in uncropped])
    images, records = [crop.image for crop in uncropped], [crop.record for crop in uncropped]
    views, capture = [record.view or 0 for record in records], replace(source.capture, records=records)
    head_pose = estimate_head_pose(Scene(images, masks, cameras, views, capture, focus=source.focus), anchors)
    crops, rejected = [], [*(record for record in source.capture.records if record.view is None), *unreadable]
    for view, crop in zip(views, uncropped, strict=True):
        camera = crop.camera.apply_transform(np.linalg.inv(head_pose.world_from_head))
        if cropped := replace(crop, camera=camera, face=head_pose.faces.get(view)).crop_to_head():
            crops.append(cropped)
        else:
            rejected.append(crop.mark_rejected(problems.HEAD_NOT_IN_FRAME))
    return crops, rejected, head_pose.world_from_head


def _read_views(source: InputSource, logger: RunLogger) -> tuple[list[HeadCrop], list[ImageRecord]]:
    """Return the uncropped selected views, and the records of the unreadable ones."""
    source.check_pixel_count(views := source.select_calibrated_views())
    uncropped, unreadable = [], []
    for view in logger.track_progress(views, "Reading images"):
        image_file = source.images[view]
        record = source.capture.get_record(view) if source.capture.records else ImageRecord(image_file.name, view)
        try:
            frame = image_file.read_frame()
        except InputError as error:
            unreadable.append(record.mark_rejected(problems.from_read_error(error)))
            continue
        assert frame.camera
        uncropped.append(HeadCrop(record, frame.image, frame.mask, frame.camera, usable=frame.valid_mask))
    return uncropped, unreadable


def _get_search_mask(crop: HeadCrop) -> ImageArray:
    masks = (mask for mask in (crop.mask, crop.usable) if mask is not None)
    return next(masks, np.full(crop.image.shape[:2], 255, np.uint8))
