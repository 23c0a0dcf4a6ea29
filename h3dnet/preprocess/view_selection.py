"""View selection for uncalibrated input: every image is analysed once, and the selected images are read again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from statistics import median_high

import numpy as np
from PIL import Image

from h3dnet.errors import InputError
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras, compute_pitches
from h3dnet.io import problems
from h3dnet.io.capture import ImageRecord
from h3dnet.io.faces import Face
from h3dnet.io.frames import Frame, ImageFile
from h3dnet.io.input_source import InputSource
from h3dnet.predictors.detection import find_faces
from h3dnet.predictors.landmarks import measure_expression, measure_sharpness
from h3dnet.predictors.litert import load_model
from h3dnet.predictors.model_files import DETECTOR, LANDMARKER
from h3dnet.preprocess import frame_selection
from h3dnet.preprocess.frame_selection import FrameQuality
from h3dnet.preprocess.head_crops import HeadCrop
from h3dnet.preprocess.pnp import IntrinsicsEstimator, compute_camera_yaw, solve_pnp
from h3dnet.prior.prior import Anchors
from h3dnet.rendering.images import make_preview
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.threads import get_worker_count, parallel_map

AMBIGUITY_RATIO, CENTRE_FALLOFF = 0.65, 0.4
MIN_FACE_PIXELS, THUMBNAIL_SIZE = 14.0, 24
MIN_PRESENCE, MAX_YAW_DEG = 3.0, 61.0
"""Below MIN_PRESENCE or above MAX_YAW_DEG, landmarks only indicate that a face is present."""
MAX_IMAGES = 16  # Larger image sets are subsampled like video frames.
REJECT_SHARPNESS, REJECT_FRACTION, BLUR_WARNING_SHARPNESS = 0.12, 0.5, 0.1
"""An image is rejected if its sharpness is below both REJECT_SHARPNESS and REJECT_FRACTION of the median."""

ViewSelection = tuple[list[HeadCrop], list[HeadCrop], list[ImageRecord]]
"""Crops with cameras from landmarks; uncropped faceless views, whose cameras have intrinsics only; rejected images."""


@dataclass(frozen=True)
class _Analysis:
    record: ImageRecord
    faces: Sequence[Face] = ()  # The subject's face is first.
    camera: Cameras | None = None
    quality: FrameQuality | None = None
    contrast: float = 0.0
    shape: tuple[int, ...] = ()
    face_sharpness: float | None = None  # None if the landmarks of the subject's face are unreliable.
    thumbnail: Array = field(default_factory=lambda: np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)))

    def to_record(self, default_problem: problems.Problem) -> ImageRecord:
        return self.record if self.record.problems else self.record.add_problems(default_problem)


def select_uncalibrated_views(source: InputSource, anchors: Anchors, logger: RunLogger) -> ViewSelection:
    if len(source.images) <= MAX_IMAGES:  # All images will be held in memory.
        source.check_pixel_count(source.images)
    for name in (DETECTOR, LANDMARKER):  # Load first: a download error is not an image error.
        load_model(name)
    estimator = IntrinsicsEstimator(anchors)
    analyses, image_sources = list[_Analysis](), iter(logger.track_progress(source.iter_images(), "Finding faces"))
    while batch := list(islice(image_sources, get_worker_count())):  # Batching limits memory use.
        detections = parallel_map(partial(_detect_subject, exhaustive=not source.video), batch)
        analyses += [_add_camera(*pair, estimator) for pair in zip(batch, detections, strict=True)]
    faces = [analysis.faces[0] if analysis.faces else None for analysis in analyses]
    posed_faces = [analysis.faces[0] if analysis.camera else None for analysis in analyses]
    tracks = frame_selection.assign_tracks(posed_faces, [analysis.thumbnail for analysis in analyses])
    crops, faceless, indices = [], [], _select_indices(analyses, source)
    for index, image_source in zip(indices, source.iter_images(indices), strict=True):
        analysis, frame = analyses[index], image_source.read_frame()
        image, mask = frame.image, frame.mask
        record = replace(analysis.record, view=index, track=tracks[index] if source.video else 0, preview=None)
        if analysis.camera:
            uncropped = HeadCrop(record, image, mask, analysis.camera, faces[index])
            crops.append(uncropped.crop_to_head() or uncropped)
        else:
            intrinsics, lens, sigma = estimator.get_intrinsics(image_source.read_focal_hypotheses(), analysis.shape)
            record = replace(record, lens=lens, focal_sigma=sigma)
            camera = Cameras.from_single_view(intrinsics, np.eye(3), np.zeros(3))
            faceless.append(HeadCrop(record, image, mask, camera, faces[index]))
    unselected = [analysis for index, analysis in enumerate(analyses) if index not in indices]
    if not indices:
        records = [view.to_record(problems.TURNED_TOO_FAR if view.faces else problems.NO_FACE) for view in unselected]
        causes = "; ".join(f"{record.name}: {record.problem_text}" for record in records[:3])
        raise InputError(f"{source.name} has no usable image ({causes}).", records[: 3 if source.video else None])
    # Unselected video frames are not reported, because the user did not supply them individually.
    return crops, faceless, [] if source.video else [analysis.to_record(problems.SURPLUS) for analysis in unselected]


def _detect_subject(image_source: ImageFile | Frame, exhaustive: bool) -> _Analysis:
    try:
        frame = image_source.read_frame()
    except InputError as error:
        return _Analysis(ImageRecord(image_source.name).add_problems(problems.from_read_error(error)))
    image, mask, size = frame.image, frame.mask, np.array(frame.image.shape[1::-1])
    record = ImageRecord(image_source.name, preview=make_preview(image, mask) if exhaustive else None)

    def compute_prominence(face: Face) -> float:
        return face.size * np.exp(-np.square((face.centre - size / 2) / (CENTRE_FALLOFF * size.max())).sum())

    faces = sorted(find_faces(image, mask, exhaustive), key=compute_prominence, reverse=True)
    if len(faces) > 1 and compute_prominence(faces[1]) > AMBIGUITY_RATIO * compute_prominence(faces[0]):
        return _Analysis(record.add_problems(problems.SEVERAL_FACES))
    if faces and faces[0].size < MIN_FACE_PIXELS:
        return _Analysis(record.add_problems(problems.FACE_TOO_SMALL))
    contrast = float(np.abs(np.diff(image[::4, :, 1].astype(np.int16))).mean())
    sharpness = measure_sharpness(image, faces[0]) if faces and faces[0].presence > MIN_PRESENCE else None
    thumbnail = np.asarray(Image.fromarray(image[::4, ::4]).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE)), float)
    return _Analysis(record, faces, None, None, contrast, image.shape[:2], sharpness, thumbnail)


def _add_camera(image_source: ImageFile | Frame, analysis: _Analysis, estimator: IntrinsicsEstimator) -> _Analysis:
    if analysis.face_sharpness is None:
        return analysis
    face = analysis.faces[0]
    intrinsics, lens, sigma = estimator.get_intrinsics(image_source.read_focal_hypotheses(), analysis.shape, face)
    camera = solve_pnp(face, intrinsics, estimator.anchors)
    if abs(yaw := compute_camera_yaw(camera)) >= MAX_YAW_DEG:
        return analysis
    pitch = compute_pitches(camera.centres.numpy())[0]
    quality = FrameQuality(yaw, pitch, analysis.face_sharpness, face.size, face.score, measure_expression(face))
    return replace(
        analysis, record=replace(analysis.record, lens=lens, focal_sigma=sigma), camera=camera, quality=quality
    )


def _select_indices(analyses: list[_Analysis], source: InputSource) -> list[int]:
    """Return the indices of the selected images, and add the BLURRED problem to the affected `analyses`."""
    posed_indices = [index for index, analysis in enumerate(analyses) if analysis.quality]
    qualities = [analysis.quality for analysis in analyses if analysis.quality]
    faceless = [index for index, view in enumerate(analyses) if not view.quality and not view.record.problems]
    if not posed_indices:
        return []
    ranks = list(range(len(posed_indices)))
    if source.yaws_deg:
        yaws = np.array([quality.yaw_deg for quality in qualities])
        ranks, faceless = sorted({int(np.abs(yaws - yaw).argmin()) for yaw in source.yaws_deg}), []
    elif source.video or len(analyses) > MAX_IMAGES:
        ranks = frame_selection.select_best_per_pose_bin(qualities)
        contrasts = [analyses[index].contrast for index in faceless]
        faceless = [faceless[rank] for rank in frame_selection.select_faceless_frames(contrasts, qualities)]
    selected = faceless
    min_sharpness = min(REJECT_SHARPNESS, REJECT_FRACTION * median_high(qualities[rank].sharpness for rank in ranks))
    for rank in ranks:
        index, sharpness = posed_indices[rank], qualities[rank].sharpness
        if (is_rejected := sharpness < min_sharpness) or sharpness < BLUR_WARNING_SHARPNESS:
            analyses[index] = replace(analyses[index], record=analyses[index].record.add_problems(problems.BLURRED))
        if not is_rejected:
            selected.append(index)
    return sorted(selected)
